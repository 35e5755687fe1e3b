//! Builds the crates under `plugins/` into WebAssembly components.
//!
//! Bundled plugins land in `target/plugins/`. The hostile ones under `plugins/fixtures/` land in `target/fixtures/`,
//! so that no image or chart can pick them up.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use crate::tools::{WASM_TARGET, wasm_cargo};
use crate::workspace;

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    manifest_path: PathBuf,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    crate_types: Vec<String>,
}

/// Builds the bundled plugins, once per process, and returns the folder that holds them.
pub fn bundled() -> Result<PathBuf> {
    static BUILT: OnceLock<Result<PathBuf>> = OnceLock::new();
    build_once(&BUILT, "plugins", "target/plugins")
}

/// Builds the test fixtures, once per process, and returns the folder that holds them.
pub fn fixtures() -> Result<PathBuf> {
    static BUILT: OnceLock<Result<PathBuf>> = OnceLock::new();
    build_once(&BUILT, "plugins/fixtures", "target/fixtures")
}

/// The component built from `plugins/<name>` or `plugins/fixtures/<name>`.
pub fn component(name: &str) -> Result<Vec<u8>> {
    let folder = if workspace().join("plugins/fixtures").join(name).is_dir() { fixtures()? } else { bundled()? };
    fs::read(folder.join(format!("{name}.wasm"))).with_context(|| format!("there is no plugin called {name}"))
}

fn build_once(built: &OnceLock<Result<PathBuf>>, sources: &str, output: &str) -> Result<PathBuf> {
    let output = workspace().join(output);
    let result = built.get_or_init(|| build(&workspace().join(sources), &output).map(|()| output));
    result.as_ref().cloned().map_err(|error| anyhow!("{error:#}"))
}

fn build(sources: &Path, output: &Path) -> Result<()> {
    let listing =
        wasm_cargo()?.current_dir(workspace()).args(["metadata", "--no-deps", "--format-version=1"]).output()?;
    ensure!(listing.status.success(), "cargo metadata failed: {}", String::from_utf8_lossy(&listing.stderr));
    let Metadata { packages } = serde_json::from_slice(&listing.stdout)?;
    let plugins: Vec<_> = packages
        .iter()
        .filter_map(|package| {
            let folder = package.manifest_path.parent().filter(|folder| folder.parent() == Some(sources))?;
            let library = package.targets.iter().find(|target| target.crate_types.iter().any(|t| t == "cdylib"))?;
            Some((package, library, folder.file_name()?))
        })
        .collect();
    ensure!(!plugins.is_empty(), "no member of the workspace is in {}", sources.display());

    // A target folder of its own: this may be another compiler, and it may run inside `cargo test`.
    let target = workspace().join("target/wasm");
    let status = wasm_cargo()?
        .current_dir(workspace())
        .args(["build", "--quiet", "--profile=plugin", "--target", WASM_TARGET, "--target-dir"])
        .arg(&target)
        .args(plugins.iter().map(|(package, ..)| format!("--package={}", package.name)))
        .status()?;
    ensure!(status.success(), "the crates in {} did not compile", sources.display());

    fs::create_dir_all(output)?;
    for (package, library, name) in plugins {
        let module = target.join(WASM_TARGET).join("plugin").join(library.name.replace('-', "_") + ".wasm");
        let component = wit_component::ComponentEncoder::default()
            .validate(true)
            .module(&fs::read(module)?)
            .and_then(|mut encoder| encoder.encode())
            .with_context(|| format!("cannot make a component of {}", package.name))?;
        // Renamed into place, since another process may be reading the one before.
        let draft = output.join(format!(".{}", std::process::id()));
        fs::write(&draft, component)?;
        fs::rename(draft, output.join(name).with_extension("wasm"))?;
    }
    Ok(())
}
