//! The driver's gRPC face: routes each method on the socket to the backend.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tonic::Status;

use super::{Backend, DriverOptions, Reply, Request};
use crate::csi::{self, controller_service_capability, plugin_capability};

type Response = http::Response<tonic::body::Body>;

pub(super) fn bind(socket: &Path) -> Result<UnixListener> {
    // A socket's file outlives its listener. If it cannot be removed, binding says so.
    let _ = std::fs::remove_file(socket);
    UnixListener::bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))
}

pub(super) async fn serve(listener: UnixListener, backend: Arc<Backend>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        backend.connections.fetch_add(1, Ordering::Relaxed);
        let caller = stream.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0).unsigned_abs();
        let backend = backend.clone();
        let service = hyper::service::service_fn(move |request| {
            let exchange = Exchange { backend: backend.clone(), caller, request };
            async move { Ok::<_, Infallible>(exchange.route().await) }
        });
        let mut server = http2::Builder::new(TokioExecutor::new());
        // As in Go's gRPC server, which real drivers use, calls in flight are not limited.
        server.max_concurrent_streams(None).max_pending_accept_reset_streams(100_000);
        connections.spawn(server.serve_connection(TokioIo::new(stream), service));
        while connections.try_join_next().is_some() {}
    }
}

struct Exchange {
    backend: Arc<Backend>,
    caller: u32,
    request: http::Request<Incoming>,
}

/// Passes a call to the backend. A reply of another kind than the call's becomes an empty response.
macro_rules! forward {
    ($exchange:expr, $kind:ident) => {
        $exchange.call(Request::$kind, |reply| match reply {
            Reply::$kind(response) => response,
            _ => Default::default(),
        })
    };
}

impl Exchange {
    async fn route(self) -> Response {
        let backend = self.backend.clone();
        let options = &backend.options;
        let path = self.request.uri().path().to_owned();
        let done = |_| csi::Empty {};
        match path.trim_start_matches("/csi.v1.") {
            "Identity/GetPluginInfo" => {
                let vendor_version = env!("CARGO_PKG_VERSION").to_owned();
                self.fixed(csi::GetPluginInfoResponse { name: options.name.clone(), vendor_version }).await
            }
            "Identity/GetPluginCapabilities" => self.fixed(plugin_capabilities(options)).await,
            "Identity/Probe" => {
                let ready = |reply| Some(csi::BoolValue { value: matches!(reply, Reply::Probe(true)) });
                self.call(|_: csi::Empty| Request::Probe, move |reply| csi::ProbeResponse { ready: ready(reply) }).await
            }
            "Controller/ControllerGetCapabilities" => self.fixed(controller_capabilities(options)).await,
            "Controller/CreateVolume" => forward!(self, Create).await,
            "Controller/DeleteVolume" => self.call(Request::Delete, done).await,
            "Controller/ControllerPublishVolume" => forward!(self, Publish).await,
            "Controller/ControllerUnpublishVolume" => self.call(Request::Unpublish, done).await,
            "Controller/ListVolumes" => forward!(self, List).await,
            "Controller/GetCapacity" => forward!(self, Capacity).await,
            "Node/NodeGetInfo" => {
                let segment = options.topology.then(|| csi::Topology { segments: options.node_segment.clone() });
                self.fixed(csi::NodeGetInfoResponse { node_id: options.node_id.clone(), accessible_topology: segment })
                    .await
            }
            "Node/NodeGetCapabilities" => self.fixed(csi::Empty {}).await,
            "Node/NodePublishVolume" => self.call(Request::Mount, done).await,
            "Node/NodeUnpublishVolume" => self.call(Request::Unmount, done).await,
            _ => Status::unimplemented(path).into_http(),
        }
    }

    async fn fixed(self, response: impl Message + Clone + 'static) -> Response {
        unary(self.request, move |_: csi::Empty| std::future::ready(Ok(response.clone()))).await
    }

    async fn call<In: Message + Default + 'static, Out: Message + 'static>(
        self,
        wrap: impl Fn(In) -> Request,
        unwrap: impl Fn(Reply) -> Out + Copy,
    ) -> Response {
        let Self { backend, caller, request } = self;
        unary(request, move |message| {
            let reply = backend.clone().handle(wrap(message), caller);
            async move { reply.await.map(unwrap) }
        })
        .await
    }
}

async fn unary<In, Out, Answer>(request: http::Request<Incoming>, answer: impl Fn(In) -> Answer) -> Response
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    Answer: Future<Output = Result<Out, Status>>,
{
    let service = tower::service_fn(move |request: tonic::Request<In>| {
        let answer = answer(request.into_inner());
        async move { answer.await.map(tonic::Response::new) }
    });
    tonic::server::Grpc::new(tonic_prost::ProstCodec::default()).unary(service, request).await
}

fn plugin_capabilities(options: &DriverOptions) -> csi::GetPluginCapabilitiesResponse {
    use plugin_capability::service::Type;
    let services = [Some(Type::ControllerService), options.topology.then_some(Type::VolumeAccessibilityConstraints)];
    let capabilities = services
        .into_iter()
        .flatten()
        .map(|service| csi::PluginCapability { service: Some(plugin_capability::Service { r#type: service.into() }) });
    csi::GetPluginCapabilitiesResponse { capabilities: capabilities.collect() }
}

fn controller_capabilities(options: &DriverOptions) -> csi::ControllerGetCapabilitiesResponse {
    let capabilities = options.capabilities.iter().map(|&capability| csi::ControllerServiceCapability {
        rpc: Some(controller_service_capability::Rpc { r#type: capability.into() }),
    });
    csi::ControllerGetCapabilitiesResponse { capabilities: capabilities.collect() }
}
