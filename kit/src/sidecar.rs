//! Runs a sidecar, Sutler or stock, and reads its HTTP endpoints.

use std::ffi::OsString;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::{POLICY_CONFIGMAP, Process, Proxy, free_port, until};

/// A sidecar's command line, which can be run any number of times.
#[derive(Clone)]
#[must_use]
pub struct Launch {
    binary: PathBuf,
    dir: PathBuf,
    kubeconfig: PathBuf,
    args: Vec<OsString>,
    env: Vec<(String, String)>,
    quiet: bool,
}

impl Launch {
    pub(crate) fn new(binary: &Path, dir: &Path, kubeconfig: PathBuf, quiet: bool) -> Self {
        Self { binary: binary.to_owned(), dir: dir.to_owned(), kubeconfig, args: Vec::new(), env: Vec::new(), quiet }
    }

    /// Adds an argument. Of a repeated flag, the last one counts.
    pub fn arg(mut self, arg: impl Into<OsString>) -> Self {
        self.args.push(arg.into());
        self
    }

    pub fn args(self, args: &[&str]) -> Self {
        args.iter().fold(self, Self::arg)
    }

    /// Sets a variable. The sidecar inherits none.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Reaches the API server through `proxy`.
    pub fn via(self, proxy: &Proxy) -> Self {
        Self { kubeconfig: proxy.kubeconfig().to_owned(), ..self }
    }

    /// Reads the policy that [`crate::Rig::set_policy`] writes. It needs the `policy` grant.
    pub fn policy(self) -> Self {
        let namespace = self.dir.file_name().unwrap_or_default().display().to_string();
        self.arg(format!("--policy-configmap={namespace}/{POLICY_CONFIGMAP}"))
    }

    /// Starts it, and does not wait.
    pub fn spawn(&self) -> Result<Sidecar> {
        let port = free_port()?;
        let mut command = Command::new(&self.binary);
        command.env_clear().envs(self.env.iter().cloned());
        command.arg(format!("--kubeconfig={}", self.kubeconfig.display()));
        command.arg(format!("--http-endpoint=127.0.0.1:{port}")).args(&self.args);
        let log = tempfile::Builder::new().prefix("sidecar-").suffix(".log").tempfile_in(&self.dir)?.keep()?.1;
        Ok(Sidecar { process: Process::spawn(command, &log)?, port, quiet: self.quiet })
    }

    /// Starts it, and waits until it is ready.
    pub async fn start(&self) -> Result<Sidecar> {
        let sidecar = self.spawn()?;
        sidecar.ready().await?;
        Ok(sidecar)
    }
}

/// A running sidecar. Its log and the ways to signal it are those of [`Process`].
pub struct Sidecar {
    process: Process,
    port: u16,
    quiet: bool,
}

impl Deref for Sidecar {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Sidecar {
    /// Waits until `/readyz` answers 200. A stock sidecar has no such path, so its 404 will do.
    pub async fn ready(&self) -> Result<()> {
        until("the sidecar is ready", async || {
            self.ensure_running()?;
            Ok(matches!(self.http("/readyz").await, Ok((200 | 404, _))))
        })
        .await
    }

    /// The status and body of a GET.
    pub async fn http(&self, path: &str) -> Result<(u16, String)> {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = http::Request::get(path).header(http::header::HOST, "localhost").body(Empty::<Bytes>::new())?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status.as_u16(), String::from_utf8(body.collect().await?.to_bytes().into())?))
    }

    pub async fn metrics(&self) -> Result<Metrics> {
        Ok(Metrics(self.http("/metrics").await?.1))
    }

    /// Waits until `holds` is true of [`Metrics::sum`].
    pub async fn metric_until(&self, name: &str, labels: &[(&str, &str)], holds: impl Fn(f64) -> bool) -> Result<()> {
        until(&format!("the metric {name}{labels:?} has the expected value"), async || {
            self.ensure_running()?;
            Ok(self.metrics().await.is_ok_and(|metrics| holds(metrics.sum(name, labels))))
        })
        .await
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        if !self.quiet {
            eprintln!("--- the last lines from sidecar {} ---\n{}", self.pid(), self.log_tail(25));
        }
    }
}

/// The text of a `/metrics` page.
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the series of this name that have all these labels; zero if there are none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.0
            .lines()
            .filter_map(|line| line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' '])))
            .filter(|rest| labels.iter().all(|(key, value)| rest.contains(&format!("{key}=\"{value}\""))))
            .filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }
}
