//! A large cluster in which all is well: what it costs to start there, to list it again and to keep checking it.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use serde_json::{Value, json};
use sutler_kit::driver::Rpc;

use crate::cluster::{ATTACHMENTS, CLAIMS, Cluster, VOLUMES};
use crate::contender::{Contender, Running};
use crate::phase::{wait, watch};
use crate::population::claim_name;
use crate::report::Figures;

pub async fn start_and_relist(cluster: &Cluster, who: &Contender) -> Result<Figures> {
    let (running, first) = first_volume(cluster, || who.spawn(&cluster.rig)).await?;
    running.at_rest().await?;
    let (start_cpu, resident) = (running.cpu()?, running.resident_mib()?);

    // An API server that has restarted cannot resume a watch from before its last write, so each kind is listed again.
    // The pause keeps the sidecar from backing off meanwhile.
    running.0.iter().try_for_each(|sidecar| sidecar.pause())?;
    cluster.rig.namespace(&unique("namespace")).create().await?;
    cluster.rig.plane.restart_apiserver().await?;
    let resume = || running.0.iter().try_for_each(|sidecar| sidecar.resume()).map(|()| running);
    let (running, again) = first_volume(cluster, resume).await?;
    running.at_rest().await?;

    let mut figures = vec![
        ("Peak memory", "MiB", running.peak_mib()?),
        ("Memory at rest, before the relist", "MiB", resident),
        ("Start to first new volume", "s", first),
        ("CPU to start", "s", start_cpu),
        ("Relist to first new volume", "s", again),
        ("CPU to relist", "s", running.cpu()? - start_cpu),
    ];
    if who.is_sutler() {
        figures.extend(commands(cluster, who).await?);
    }
    Ok(figures)
}

fn unique(prefix: &str) -> String {
    format!("{prefix}-{}", fastrand::u64(..))
}

/// The seconds from `go` to the PV of a claim that is waiting. It is then attached, to be sure of the attacher too.
async fn first_volume(cluster: &Cluster, go: impl FnOnce() -> Result<Running>) -> Result<(Running, f64)> {
    let (claim, wire) = (unique("new"), &cluster.wire);
    wire.create(CLAIMS, cluster.claim(&claim)).await?;
    let mut changes = pin!(watch(cluster, VOLUMES).await?);
    let started = Instant::now();
    let running = go()?;
    let change = tokio::select! {
        change = changes.try_next() => change?.context("the API server ended the watch")?,
        Err(error) = wait("a PV is made", &running, async || Ok(false)) => return Err(error),
    };
    let seconds = started.elapsed().as_secs_f64();
    let volume = serde_json::from_str::<Value>(&change)?["object"].take();
    ensure!(volume["spec"]["claimRef"]["name"] == claim, "the sidecar has changed an old PV: {volume}");

    let name = volume["metadata"]["name"].as_str().context("a PV has no name")?;
    wire.patch(CLAIMS, &claim, json!({"spec": {"volumeName": name}})).await?;
    wire.create(ATTACHMENTS, cluster.attachment(0, name)).await?;
    cluster.rig.attached(&cluster.rig.get::<VolumeAttachment>(name).await?).await?;
    wire.set_status(VOLUMES, name, json!({"phase": "Bound"})).await?;
    Ok((running, seconds))
}

/// Times the commands that read the cluster.
async fn commands(cluster: &Cluster, who: &Contender) -> Result<Figures> {
    let (driver, policy) = (cluster.rig.driver.name(), "configmap/sutler-policy");
    let mut figures = Figures::new();
    for (figure, args) in [
        ("`sutler status`", &["status"][..]),
        ("`sutler preflight swap-in`", &["preflight", "swap-in", "--driver", driver, "--service-account", "sidecar"]),
        ("`sutler explain`", &["explain", policy, "--claim", &claim_name(0)]),
        ("`sutler diff`", &["diff", policy, "--against", policy, "--driver", driver]),
        ("`sutler preflight rollback`", &["preflight", "rollback", "--driver", driver]),
    ] {
        let mut command = tokio::process::Command::new(&who.binaries[0]);
        command.env_clear().args(args).args(["--namespace", &cluster.rig.name]);
        command.arg("--kubeconfig").arg(cluster.rig.plane.kubeconfig());
        let started = Instant::now();
        let output = command.output().await?;
        // With 1 a command answers no, which takes it as long as yes.
        ensure!(matches!(output.status.code(), Some(0 | 1)), "{figure}: {}", String::from_utf8_lossy(&output.stderr));
        figures.push((figure, "s", started.elapsed().as_secs_f64()));
    }
    Ok(figures)
}

pub async fn reconcile(cluster: &Cluster, who: &Contender) -> Result<Figures> {
    const PASSES: usize = 5;
    const GAP: Duration = Duration::from_secs(1);
    let driver = &cluster.rig.driver;
    let (lists, publishes) = (driver.count(Rpc::List), driver.count(Rpc::Publish));
    let running = who.spawn_with(&cluster.rig, &[], &[&format!("--reconcile-sync={}s", GAP.as_secs())])?;
    let pass = async |n| {
        wait("the volumes are listed", &running, async || Ok(driver.count(Rpc::List) >= lists + n)).await?;
        anyhow::Ok((Instant::now(), running.cpu()?))
    };
    // The first passes share the processor with the start.
    let ((from, cpu_from), (to, cpu_to)) = (pass(4).await?, pass(4 + PASSES).await?);
    Ok(vec![
        ("CPU a pass", "ms", 1e3 * (cpu_to - cpu_from) / PASSES as f64),
        ("From one pass to the next, with `--reconcile-sync=1s`", "s", (to - from).as_secs_f64() / PASSES as f64),
        ("Peak memory", "MiB", running.peak_mib()?),
        ("Needless publishes", "", (driver.count(Rpc::Publish) - publishes) as f64),
    ])
}
