//! Finds the programs that the kit runs, and installs those that are missing into a cache folder.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::debian;

pub(crate) const WASM_TARGET: &str = "wasm32-unknown-unknown";

/// conda-forge packages that are installed together, into one folder of the cache.
struct Bundle<'a> {
    folder: &'a str,
    packages: &'a [&'a str],
    /// What a person can do in place of installing micromamba.
    advice: &'a str,
}

const KUBERNETES_PROGRAMS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"];

const KUBERNETES: Bundle = Bundle {
    folder: "kubernetes",
    packages: &["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"],
    advice: "put etcd, kube-apiserver, kube-controller-manager and kubectl on PATH or in the folder that \
             KUBEBUILDER_ASSETS names",
};

const RUST_WASM: Bundle = Bundle {
    folder: "rust-wasm",
    packages: &["rust=1.96.0", "rust-std-wasm32-unknown-unknown=1.96.0"],
    advice: "run `rustup target add wasm32-unknown-unknown`",
};

/// The path of `program`: from `KUBEBUILDER_ASSETS` or `PATH`, else from conda-forge or Debian.
pub fn find(program: &str) -> Result<PathBuf> {
    let assets = env::var_os("KUBEBUILDER_ASSETS").map(|folder| Path::new(&folder).join(program));
    if let Some(path) = assets.filter(|path| path.is_file()).or_else(|| which::which(program).ok()) {
        return Ok(path);
    }
    if KUBERNETES_PROGRAMS.contains(&program) {
        return KUBERNETES.provide(program);
    }
    if let Some(package) = debian::package_of(program) {
        return debian::provide(&cache()?, package, program);
    }
    let package = match program {
        "helm" => "kubernetes-helm",
        same => same,
    };
    Bundle { folder: program, packages: &[package], advice: &format!("put {program} on PATH") }.provide(program)
}

/// A `cargo` that can build for WebAssembly: the installed one if it has the target, else conda-forge's.
pub fn wasm_cargo() -> Result<Command> {
    let libraries = Command::new("rustc").args(["--print", "target-libdir", "--target", WASM_TARGET]).output();
    if libraries.is_ok_and(|output| Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir()) {
        return Ok(Command::new("cargo"));
    }
    let cargo = RUST_WASM.provide("cargo")?;
    let bin = cargo.with_file_name("");
    let path = env::var_os("PATH").unwrap_or_default();
    let mut command = Command::new(cargo);
    command.env("RUSTC", bin.join("rustc"));
    command.env("PATH", env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?);
    Ok(command)
}

fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("there is no folder to install tools into: set HOME or XDG_CACHE_HOME")?.join("sutler"))
}

impl Bundle<'_> {
    fn provide(&self, program: &str) -> Result<PathBuf> {
        let cache = cache()?;
        fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
        // Tests ask from many threads and processes at once.
        let lock = File::create(cache.join(format!("{}.lock", self.folder)))?;
        lock.lock()?;

        let prefix = cache.join(self.folder);
        let path = prefix.join("bin").join(program);
        // An interrupted installation leaves this file, so that its remains are not taken for a whole one.
        let unfinished = cache.join(format!("{}.unfinished", self.folder));
        if path.is_file() && !unfinished.exists() {
            return Ok(path);
        }
        let Ok(micromamba) = which::which("micromamba") else {
            bail!(
                "a tool is missing. Either {}, or install micromamba, which will fetch it from conda-forge",
                self.advice
            );
        };
        eprintln!("Installing {} from conda-forge into {}", self.packages.join(", "), prefix.display());
        File::create(&unfinished)?;
        if prefix.exists() {
            fs::remove_dir_all(&prefix)?;
        }
        let status = Command::new(micromamba)
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"])
            .arg(&prefix)
            .args(self.packages)
            .stdout(std::io::stderr())
            .status()?;
        ensure!(status.success() && path.is_file(), "micromamba could not install {program}. Instead, {}", self.advice);
        fs::remove_file(unfinished)?;
        Ok(path)
    }
}
