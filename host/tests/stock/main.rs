//! Sutler beside the stock sidecars. `make test-stock STOCK=DIR` runs these, with `csi-provisioner` and `csi-attacher`
//! from that folder.

#[path = "../e2e/cases/mod.rs"]
pub mod cases;
#[path = "../e2e/harness.rs"]
pub mod harness;

mod differential;
mod swap;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

fn stock_folder() -> Result<PathBuf> {
    let folder = std::env::var_os("STOCK").filter(|folder| !folder.is_empty());
    let folder = sutler_kit::workspace().join(folder.context("set STOCK to the folder of the stock binaries")?);
    for name in ["csi-provisioner", "csi-attacher"] {
        ensure!(folder.join(name).is_file(), "there is no {name} in {}", folder.display());
    }
    Ok(folder)
}
