//! Compiling a module in a short-lived child process.
//!
//! A large module takes hundreds of MiB and many seconds, and a hostile one has no bound. The child reads
//! standard input and writes standard output, so it needs no file. It fails alone, and its memory goes with it.

use std::{
    io::{Read, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::{io::AsyncWriteExt, process::Command};
use wasmtime::{Engine, component::Component};

use super::{engine, headroom, source};

/// The hidden subcommand that runs [`compile_child`].
pub const COMPILE_COMMAND: &str = "compile-module";

const MAX_CPU_SECONDS: u64 = 300;
/// A container with a small CPU quota takes many times its CPU time.
const MAX_WAIT: Duration = Duration::from_secs(15 * 60);
const MAX_MEMORY: u64 = 2 << 30;

/// Machine code that this program's own child made.
pub struct Compiled(Vec<u8>);

impl Compiled {
    #[allow(unsafe_code)]
    pub fn into_component(self) -> Result<Component> {
        // SAFETY: the bytes must be the unchanged output of `precompile_component`. Only `run` makes a `Compiled`,
        // from the private pipe of a `compile_child` that succeeded. Wasmtime checks the version and settings.
        Ok(unsafe { Component::deserialize(&engine::shared()?.engine, self.0) }?)
    }
}

pub fn own_binary() -> Result<PathBuf> {
    // This link still leads to the running program after its file is replaced.
    let link = Path::new("/proc/self/exe");
    Ok(if link.exists() { link.into() } else { std::env::current_exe()? })
}

pub async fn run(compiler: &Path, stored: Vec<u8>) -> Result<Compiled> {
    let mut child = Command::new(compiler)
        .arg(COMPILE_COMMAND)
        .env_remove("RUST_BACKTRACE")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .context("starting the compiler")?;
    let mut input = child.stdin.take().context("the compiler has no input")?;
    // A child that stops reading has failed, and its own words say why.
    let feed = async move { drop(input.write_all(&stored).await) };
    let ((), output) = tokio::time::timeout(MAX_WAIT, futures::future::join(feed, child.wait_with_output()))
        .await
        .map_err(|_| anyhow!("compiling took more than {} minutes", MAX_WAIT.as_secs() / 60))?;
    let output = output.context("waiting for the compiler")?;

    let said = String::from_utf8_lossy(&output.stderr);
    match output.status.signal().and_then(Signal::from_named_raw) {
        None if output.status.success() => Ok(Compiled(output.stdout)),
        _ if said.contains("memory allocation of") || said.contains("out of memory") => {
            bail!("compiling it needs more memory than the container has to spare; raise its memory limit")
        }
        Some(Signal::XCPU | Signal::KILL) => bail!("the compiler was stopped for using too much time or memory"),
        Some(_) => bail!("the compiler crashed ({}): {said}", output.status),
        None => bail!("{}", said.trim().trim_start_matches("sutler: ")),
    }
}

/// The child's whole life: a stored module in, machine code out.
pub fn compile_child() -> Result<()> {
    // The rest of the headroom is for the sidecar, which holds the module and then the result.
    lower(Resource::Data, headroom::bytes().map_or(MAX_MEMORY, |spare| MAX_MEMORY.min(spare / 3 * 2)))?;
    lower(Resource::Cpu, MAX_CPU_SECONDS)?;
    lower(Resource::Core, 0)?;

    let mut stored = Vec::new();
    std::io::stdin().take(source::MAX_MODULE_BYTES).read_to_end(&mut stored)?;
    let mut module = Vec::new();
    source::unpack(&std::mem::take(&mut stored), &mut module)?;
    match module[..] {
        [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => {
            bail!("it is a core module, not a component; `sutler build` makes one")
        }
        [0, b'a', b's', b'm', ..] => {}
        _ => bail!("it is not WebAssembly"),
    }
    let code = Engine::new(&engine::config())?
        .precompile_component(&module)
        .map_err(|error| anyhow!("it is not a valid component: {error:#}"))?;
    let mut output = std::io::stdout().lock();
    output.write_all(&code)?;
    Ok(output.flush()?)
}

fn lower(resource: Resource, to: u64) -> Result<()> {
    let limit = getrlimit(resource);
    let current = Some(limit.current.map_or(to, |current| current.min(to)));
    setrlimit(resource, Rlimit { current, ..limit }).with_context(|| format!("limiting the compiler's {resource:?}"))
}
