//! A sidecar under measurement, and what its processes cost according to `/proc`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use sutler_kit::{Launch, Rig, Sidecar};

pub struct Contender {
    pub name: &'static str,
    /// Sutler, or the stock provisioner and attacher.
    pub binaries: Vec<PathBuf>,
    args: &'static [&'static str],
}

impl Contender {
    /// Both roles in one process, with the journal, the detach guard and the naming plugin.
    pub fn sutler(binary: &Path, args: &'static [&'static str]) -> Self {
        Self { name: "Sutler", binaries: vec![binary.to_owned()], args }
    }

    pub fn stock(name: &'static str, folder: &Path, args: &'static [&'static str]) -> Self {
        Self { name, binaries: vec![folder.join("csi-provisioner"), folder.join("csi-attacher")], args }
    }

    pub fn is_sutler(&self) -> bool {
        self.binaries.len() == 1
    }

    pub fn spawn(&self, rig: &Rig) -> Result<Running> {
        self.spawn_with(rig, &[], &[])
    }

    /// Starts it with more flags for each role.
    pub fn spawn_with(&self, rig: &Rig, provisioner: &[&str], attacher: &[&str]) -> Result<Running> {
        let launch = |index: usize| rig.sidecar(&self.binaries[index]).args(self.args).env("NAMESPACE", &rig.name);
        let launches = if self.is_sutler() {
            vec![launch(0).policy().arg("--roles=provisioner,attacher").args(provisioner).args(attacher)]
        } else {
            vec![launch(0).args(provisioner), launch(1).args(attacher)]
        };
        launches.iter().map(Launch::spawn).collect::<Result<_>>().map(Running)
    }
}

/// A contender's processes. Each figure is their sum.
pub struct Running(pub Vec<Sidecar>);

impl Running {
    pub fn ensure_running(&self) -> Result<()> {
        self.0.iter().try_for_each(|sidecar| sidecar.ensure_running())
    }

    /// Seconds of CPU so far, those of finished children (such as the plugin compiler) included.
    pub fn cpu(&self) -> Result<f64> {
        let mut ticks = 0.0;
        for sidecar in &self.0 {
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", sidecar.pid()))?;
            let (_name, fields) = stat.rsplit_once(") ").context("cannot read /proc/<pid>/stat")?;
            // utime, stime, cutime and cstime.
            ticks += fields.split(' ').skip(11).take(4).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
        }
        Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.memory_mib("VmRSS")
    }

    pub fn peak_mib(&self) -> Result<f64> {
        self.memory_mib("VmHWM")
    }

    fn memory_mib(&self, field: &str) -> Result<f64> {
        Ok(self.0.iter().map(|sidecar| sidecar.memory_kib(field)).sum::<Result<u64>>()? as f64 / 1024.0)
    }

    /// Waits for a second in which it uses next to no CPU.
    pub async fn at_rest(&self) -> Result<()> {
        crate::phase::wait("the sidecar is at rest", self, async || {
            let before = self.cpu()?;
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok(self.cpu()? - before < 0.025)
        })
        .await
    }
}
