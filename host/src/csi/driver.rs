//! The connection to the driver's socket. It is made again whenever it breaks.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::{
    net::UnixStream,
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tonic::{Request, Status, body::Body, codegen::BoxFuture};

use super::{
    CallError, Capability, Outcome, Secrets,
    error::go_name,
    proto::{
        Empty, controller_client::ControllerClient, identity_client::IdentityClient, node_client::NodeClient,
        plugin_capability::service::Type as Service,
    },
};
use crate::{
    metrics,
    objects::{Map, Text, in_tree_plugin},
};

/// How long the socket may stay away at the start, as with the stock sidecars.
const PATIENCE: Duration = Duration::from_secs(30);

/// What the driver says about itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Info {
    pub name: Text,
    pub has_topology: bool,
    capabilities: Vec<Capability>,
    /// This node's segment, in a node deployment.
    pub local_segment: Option<Map>,
}

impl Info {
    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }
}

pub struct Driver {
    pub info: Info,
    dialer: Dialer,
    link: Mutex<Link>,
    connected: watch::Sender<bool>,
}

struct Dialer {
    socket: PathBuf,
    deadline: Duration,
    on_node: bool,
}

/// One HTTP/2 connection.
#[derive(Clone)]
pub(super) struct Link {
    sender: http2::SendRequest<Body>,
    /// For metrics; `None` until the driver has said.
    name: Option<Text>,
}

impl tower::Service<http::Request<Body>> for Link {
    type Response = http::Response<hyper::body::Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, hyper::Error>;

    fn poll_ready(&mut self, context: &mut std::task::Context<'_>) -> std::task::Poll<hyper::Result<()>> {
        self.sender.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(self.sender.send_request(request))
    }
}

fn origin() -> http::Uri {
    http::Uri::from_static("http://localhost")
}

impl Link {
    /// The library reports an answer past its size limit as `OutOfRange`, which would pass for the driver's refusal.
    pub(super) fn controller(&self) -> ControllerClient<Self> {
        ControllerClient::with_origin(self.clone(), origin()).max_decoding_message_size(usize::MAX)
    }

    /// Makes one call within `deadline`, and records it.
    pub(super) async fn call<Q, A>(
        &self,
        method: &'static str,
        deadline: Duration,
        secrets: &Secrets,
        message: Q,
        send: impl AsyncFnOnce(Request<Q>) -> Result<tonic::Response<A>, Status>,
    ) -> Result<A, CallError> {
        let mut request = Request::new(message);
        request.set_timeout(deadline);
        let started = Instant::now();
        let answer = match timeout(deadline, send(request)).await {
            Ok(Ok(answer)) => Ok(answer.into_inner()),
            // A driver that is cut off by the deadline reports that under any code.
            Ok(Err(status)) if started.elapsed() < deadline => Err(CallError::new(&status, secrets)),
            _ => Err(CallError::new(&Status::deadline_exceeded("context deadline exceeded"), secrets)),
        };
        let code = go_name(answer.as_ref().err().and_then(CallError::code).unwrap_or(tonic::Code::Ok));
        let seconds = started.elapsed().as_secs_f64();
        tracing::trace!(method, code, seconds, "called the driver");
        // The label set is fixed by the first use, and it depends on the name.
        match self.name.as_deref() {
            Some(name) if in_tree_plugin(name).is_some() => {
                metrics::CALLS_OF_MIGRATION_DRIVER.with_label_values(&[name, method, &code, "false"]).observe(seconds);
            }
            Some(name) => metrics::CALLS.with_label_values(&[name, method, &code]).observe(seconds),
            None => {}
        }
        answer
    }
}

impl Driver {
    /// Waits for the driver to be ready. The future that is returned with it keeps it connected, and ends only if
    /// the driver comes back as a different one.
    pub async fn connect(
        socket: PathBuf,
        deadline: Duration,
        on_node: bool,
    ) -> Result<(Arc<Self>, impl Future<Output = anyhow::Error>)> {
        let dialer = Dialer { socket, deadline, on_node };
        let (link, info, mut connection) = dialer.dial_until(Some(PATIENCE)).await?;
        let driver = Arc::new(Self { info, dialer, link: Mutex::new(link), connected: watch::Sender::new(true) });
        let kept = driver.clone();
        let keep = async move {
            let gauge = metrics::DRIVER_CONNECTED.with_label_values(metrics::UNLABELLED);
            loop {
                gauge.set(1);
                connection.join_next().await;
                gauge.set(0);
                kept.connected.send_replace(false);
                tracing::error!("lost the connection to the driver");
                match kept.dialer.dial_until(None).await {
                    Ok((link, info, next)) if info == kept.info => (*kept.link.lock(), connection) = (link, next),
                    Ok(_) => return anyhow::anyhow!("the driver's name or capabilities changed; restarting to follow"),
                    Err(error) => return error,
                }
                kept.connected.send_replace(true);
                tracing::info!("connected to the driver again");
            }
        };
        Ok((driver, keep))
    }

    pub fn connected(&self) -> watch::Receiver<bool> {
        self.connected.subscribe()
    }

    /// Calls `wake` each time the driver comes back.
    pub async fn on_reconnect(&self, wake: impl Fn()) {
        let mut connected = self.connected();
        while connected.changed().await.is_ok() {
            if *connected.borrow_and_update() {
                wake();
            }
        }
    }

    /// Waits until the driver has been away for `time`.
    pub async fn away_for(&self, time: Duration) {
        let mut connected = self.connected();
        loop {
            let _ = connected.wait_for(|connected| !connected).await;
            if timeout(time, connected.wait_for(|connected| *connected)).await.is_err() {
                return;
            }
        }
    }

    pub(super) fn link(&self) -> Link {
        self.link.lock().clone()
    }
}

/// The task that drives a connection; it ends when the connection does, and the other way round.
type Connection = JoinSet<hyper::Result<()>>;

impl Dialer {
    /// With `patience`, gives up on a socket that stays away that long and on a driver that answers with an error.
    async fn dial_until(&self, patience: Option<Duration>) -> Result<(Link, Info, Connection)> {
        let (started, mut logged) = (Instant::now(), None::<Instant>);
        loop {
            let (error, hopeless) = match UnixStream::connect(&self.socket).await {
                Ok(stream) => match self.greet(stream).await {
                    Ok(ready) => return Ok(ready),
                    Err(error) => {
                        let passing = error.is::<NotReady>()
                            || error.is::<hyper::Error>()
                            || error.downcast_ref().is_some_and(|e: &CallError| e.outcome() == Outcome::Unknown);
                        (error, !passing && patience.is_some())
                    }
                },
                Err(error) => {
                    let error = anyhow::Error::new(error).context(describe(&self.socket));
                    (error, patience.is_some_and(|patience| started.elapsed() > patience))
                }
            };
            if hopeless {
                return Err(error);
            }
            if logged.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
                tracing::warn!(error = format!("{error:#}"), "waiting for the driver");
                logged = Some(Instant::now());
            }
            sleep((started.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(1))).await;
        }
    }

    async fn greet(&self, stream: UnixStream) -> Result<(Link, Info, Connection)> {
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        let connection = JoinSet::from_iter([connection]);
        let mut link = Link { sender, name: None };
        let mut identity = IdentityClient::with_origin(link.clone(), origin());

        let probe = self.ask(&link, "/csi.v1.Identity/Probe", async |r| identity.probe(r).await).await?;
        if probe.ready.is_some_and(|ready| !ready.value) {
            bail!(NotReady);
        }
        let plugin = self.ask(&link, "/csi.v1.Identity/GetPluginInfo", async |r| identity.get_plugin_info(r).await);
        let name: Text = plugin.await?.name.into();
        ensure!(!name.is_empty(), "the driver gives no name");
        link.name = Some(name.clone());

        let method = "/csi.v1.Identity/GetPluginCapabilities";
        let services = self.ask(&link, method, async |r| identity.get_plugin_capabilities(r).await).await?.capabilities;
        let offers = |service| services.iter().filter_map(|c| c.service).any(|s| s.r#type() == service);
        let has_topology = offers(Service::VolumeAccessibilityConstraints);
        let mut info = Info { name, has_topology, capabilities: Vec::new(), local_segment: None };
        if offers(Service::ControllerService) {
            let method = "/csi.v1.Controller/ControllerGetCapabilities";
            let answer = self.ask(&link, method, async |r| link.controller().controller_get_capabilities(r).await);
            info.capabilities = answer.await?.capabilities.iter().filter_map(|c| Some(c.rpc?.r#type())).collect();
            info.capabilities.sort();
        }
        if self.on_node {
            let mut node = NodeClient::with_origin(link.clone(), origin());
            let answer = self.ask(&link, "/csi.v1.Node/NodeGetInfo", async |r| node.node_get_info(r).await).await?;
            info.local_segment = Some(answer.accessible_topology.unwrap_or_default().segments);
        }
        Ok((link, info, connection))
    }

    async fn ask<A>(
        &self,
        link: &Link,
        method: &'static str,
        send: impl AsyncFnOnce(Request<Empty>) -> Result<tonic::Response<A>, Status>,
    ) -> Result<A> {
        link.call(method, self.deadline, &Secrets::default(), Empty {}, send).await.context(method)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the driver says that it is not ready")]
struct NotReady;

/// Many drivers' sockets are root's alone, so a failure to connect says whose this one is.
fn describe(socket: &Path) -> String {
    let cannot = format!("cannot connect to {}", socket.display());
    let Some((path, found)) = socket.ancestors().find_map(|path| Some((path, path.metadata().ok()?))) else {
        return cannot;
    };
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let (owner, group, mode) = (found.uid(), found.gid(), found.mode() & 0o7777);
    format!("{cannot} as {uid}:{gid} ({} has owner {owner}:{group} and mode {mode:04o})", path.display())
}
