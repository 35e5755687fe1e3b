//! Child processes and scratch folders that never outlive this process, however it ends.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, mpsc};
use std::{io, thread};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::wait::eventually;

/// A running program whose output goes to a file. Dropping it kills the program.
pub struct Process {
    name: String,
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    /// Starts `command`, with its output appended to the file `log`.
    pub fn spawn(mut command: Command, log: &Path) -> Result<Self> {
        let name = Path::new(command.get_program()).file_name().unwrap_or_default().to_string_lossy().into_owned();
        let output = File::options().create(true).append(true).open(log)?;
        // In a group of its own, Ctrl-C reaches only us, and we stop things in order.
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).process_group(0);
        let child = spawn_tied(command).with_context(|| format!("cannot start {name}"))?;
        Ok(Self { name, child: Mutex::new(child), log: log.to_owned() })
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// Everything that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The last lines that it has printed.
    pub fn log_tail(&self, lines: usize) -> String {
        let log = self.log();
        let all: Vec<_> = log.lines().collect();
        all[all.len().saturating_sub(lines)..].join("\n")
    }

    /// Waits until it has printed `text`.
    pub async fn logged(&self, text: &str) -> Result<()> {
        crate::until(&format!("{} logs {text:?}", self.name), async || {
            let running = self.ensure_running();
            if self.log().contains(text) { Ok(true) } else { running.map(|()| false) }
        })
        .await
    }

    /// Fails, with the end of its log, if it has exited.
    pub fn ensure_running(&self) -> Result<()> {
        match self.child.lock().try_wait()? {
            Some(status) => bail!("{} stopped ({status}):\n{}", self.name, self.log_tail(20)),
            None => Ok(()),
        }
    }

    /// Waits until it exits.
    pub async fn exited(&self) -> Result<ExitStatus> {
        eventually(&format!("{} exits", self.name), async || Ok(self.child.lock().try_wait()?)).await
    }

    /// Sends SIGKILL, and returns once it is dead.
    pub fn kill(&self) {
        let mut child = self.child.lock();
        // Either fails only if it is dead already.
        let _ = child.kill();
        let _ = child.wait();
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) -> Result<()> {
        self.signal(Signal::TERM)
    }

    /// Sends SIGINT, as Ctrl-C does.
    pub fn interrupt(&self) -> Result<()> {
        self.signal(Signal::INT)
    }

    /// Freezes it, as a stalled node would.
    pub fn pause(&self) -> Result<()> {
        self.signal(Signal::STOP)
    }

    pub fn resume(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    /// A memory figure of `/proc/<pid>/status`, such as `VmRSS` or `VmHWM`, in KiB.
    pub fn memory_kib(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let figure = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
        Ok(figure.with_context(|| format!("{} has no {field}", self.name))?.parse()?)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        // Once it is reaped, its ID may be another process's.
        self.ensure_running()?;
        Ok(kill_process(Pid::from_child(&self.child.lock()), signal)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs `command` to its end and returns its output. A failure carries what it printed as errors.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    if !output.status.success() {
        bail!("{command:?} failed ({}): {}", output.status, String::from_utf8_lossy(&output.stderr));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Starts a child that the kernel kills when this process dies.
///
/// The kernel does so when the *thread* that started it ends, so all children come from one thread that never does.
fn spawn_tied(mut command: Command) -> Result<Child> {
    type Order = (Command, mpsc::Sender<io::Result<Child>>);
    static PARENT: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (orders, inbox) = mpsc::channel::<Order>();
        thread::spawn(move || inbox.iter().try_for_each(|(mut command, reply)| reply.send(command.spawn())));
        orders
    });

    // SAFETY: between fork and exec the closure makes one system call, and neither allocates nor takes a lock.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
    }
    let (reply, child) = mpsc::channel();
    PARENT.send((command, reply))?;
    Ok(child.recv()??)
}

/// A temporary folder that goes even when no destructor runs, as with a static or after `kill -9`.
pub(crate) struct Scratch {
    pub path: PathBuf,
    /// Removes the folder when its input, which only we hold, closes.
    janitor: Child,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        let path = tempfile::Builder::new().prefix("sutler-").tempdir()?.keep();
        let janitor = Command::new("sh")
            // The second try is for children that were still dying, and writing, during the first.
            .args(["-c", r#"read -r _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#])
            .arg(&path)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self { path, janitor })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.janitor.wait();
    }
}

/// A free loopback port, below the range from which the kernel numbers outgoing connections.
pub fn free_port() -> Result<u16> {
    const FIRST: u32 = 12_000;
    const COUNT: u32 = 20_000;
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..COUNT)));
    (0..COUNT)
        .map(|_| (FIRST + NEXT.fetch_add(1, Ordering::Relaxed) % COUNT) as u16)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .context("no loopback port is free")
}
