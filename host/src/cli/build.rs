//! `sutler build`: compiles a Rust plugin with cargo, and wraps the module as a component.

use std::{
    env, fmt, fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Output;

const TARGET: &str = "wasm32-unknown-unknown";

#[derive(clap::Args)]
pub struct Arguments {
    /// The plugin's project
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// The folder to put the component in [default: the project]
    #[arg(long, value_name = "DIR")]
    out_dir: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Built {
    module: PathBuf,
    bytes: usize,
    /// What pins the module in `policy.yaml`.
    digest: String,
}

/// One of the messages that cargo prints.
#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    filenames: Vec<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let manifest = self.dir.join("Cargo.toml").canonicalize();
        let manifest = manifest.with_context(|| {
            format!("there is no Cargo.toml in {}; `sutler new` makes a project", self.dir.display())
        })?;
        let cargo = cargo(&self.dir)?
            .args(["build", "--lib", "--release", "--target", TARGET, "--message-format=json-render-diagnostics"])
            .stderr(Stdio::inherit())
            .output()
            .context("cannot run cargo")?;
        ensure!(cargo.status.success(), "the plugin did not compile");

        let messages = cargo.stdout.split(|byte| *byte == b'\n');
        let module = messages
            .filter_map(|line| serde_json::from_slice::<Artifact>(line).ok())
            .filter(|artifact| artifact.manifest_path.canonicalize().is_ok_and(|path| path == manifest))
            .flat_map(|artifact| artifact.filenames)
            .find(|file| file.extension().is_some_and(|extension| extension == "wasm"))
            .context("cargo made no module; Cargo.toml needs `crate-type = [\"cdylib\"]` under [lib]")?;
        let component = wit_component::ComponentEncoder::default()
            .validate(true)
            .module(&fs::read(&module)?)
            .and_then(|mut encoder| encoder.encode())
            .context("cannot make a component of the module; a plugin can import nothing but the SDK's functions")?;
        ensure!(exports_anything(&component)?, "the module has no hooks; name the plugin in `sutler_sdk::export!`");

        // Cargo spells the package's dashes as underscores.
        let name = module.file_name().unwrap_or_default().to_string_lossy().replace('_', "-");
        let folder = self.out_dir.unwrap_or(self.dir);
        let module = folder.join(name);
        let written = fs::create_dir_all(&folder).and_then(|()| fs::write(&module, &component));
        written.with_context(|| format!("cannot write {}", module.display()))?;
        let digest = format!("sha256:{:x}", Sha256::digest(&component));
        self.output.print(&Built { module, bytes: component.len(), digest })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn exports_anything(component: &[u8]) -> Result<bool> {
    let wit = wit_component::decode(component)?;
    Ok(wit.resolve().worlds.iter().any(|(_, world)| !world.exports.is_empty()))
}

/// The user's own cargo if it has the target, else the conda-forge one that `make build` also uses.
fn cargo(project: &Path) -> Result<Command> {
    let in_project = |program: &Path| {
        let mut command = Command::new(program);
        command.current_dir(project);
        command
    };
    let rustc = env::var_os("RUSTC").map_or("rustc".into(), PathBuf::from);
    let libraries = in_project(&rustc).args(["--print", "target-libdir", "--target", TARGET]).output();
    if libraries.is_ok_and(|output| Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir()) {
        return Ok(in_project("cargo".as_ref()));
    }
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let prefix = cache.unwrap_or_default().join("sutler/rust-wasm");
    let bin = prefix.join("bin");
    if !(bin.is_absolute() && bin.join("cargo").is_file()) {
        bail!(
            "found no Rust toolchain with the target {TARGET}. Run one of:\n  rustup target add {TARGET}\n  \
             micromamba create --channel conda-forge --prefix {} rust=1.96.0 rust-std-{TARGET}=1.96.0",
            prefix.display()
        );
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let mut command = in_project(&bin.join("cargo"));
    command.env("RUSTC", bin.join("rustc"));
    command.env("PATH", env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?);
    Ok(command)
}

impl fmt::Display for Built {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Built {} ({} KiB), {}", self.module.display(), self.bytes.div_ceil(1024), self.digest)
    }
}
