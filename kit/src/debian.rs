//! Unpacks Debian packages into the tool cache, for the programs that conda-forge lacks.
//!
//! Nothing is installed: that would need root, and the packages would start their services.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::output_of;

/// The package that holds `program`, if it is one that comes from Debian.
pub(crate) fn package_of(program: &str) -> Option<&'static str> {
    match program {
        "promtool" => Some("prometheus"),
        "umoci" => Some("umoci"),
        "containerd" | "ctr" => Some("containerd"),
        "runc" => Some("runc"),
        "busybox" => Some("busybox-static"),
        _ => None,
    }
}

/// The path of `program` in the cache, where `package` is unpacked on first use.
pub(crate) fn provide(cache: &Path, package: &str, program: &str) -> Result<PathBuf> {
    let debian = cache.join("debian");
    fs::create_dir_all(&debian).with_context(|| format!("cannot create {}", debian.display()))?;
    let lock = fs::File::create(debian.join("lock"))?;
    lock.lock()?;

    let root = debian.join(package);
    if !root.exists() {
        eprintln!("Unpacking Debian's {package} into {}", root.display());
        unpack(&debian, package, &root).with_context(|| format!("cannot fetch {program}; put it on PATH instead"))?;
    }
    let mut paths = ["usr/sbin", "usr/bin", "bin"].into_iter().map(|folder| root.join(folder).join(program));
    paths.find(|path| path.is_file()).with_context(|| format!("{package} has no {program} here; put it on PATH"))
}

fn unpack(debian: &Path, package: &str, root: &Path) -> Result<()> {
    let draft = tempfile::tempdir_in(debian)?;
    let draft = draft.path();
    // Package lists of our own, since the system's may be empty or stale and only root can refresh them.
    fs::create_dir_all(draft.join("lists/partial"))?;
    for action in [&["update"][..], &["download", package]] {
        output_of(
            Command::new("apt-get")
                .arg(format!("--option=Dir::State::Lists={}", draft.join("lists").display()))
                .arg(format!("--option=Dir::Cache={}", draft.display()))
                .args(action)
                .current_dir(draft),
        )?;
    }
    output_of(Command::new("sh").args(["-c", "dpkg-deb --extract ./*.deb root"]).current_dir(draft))?;
    // Renamed into place, so that an interrupted attempt is not taken for a whole one.
    Ok(fs::rename(draft.join("root"), root)?)
}
