//! An HTTP proxy between one sidecar and the API server, which records its requests and can fail them.
//!
//! It speaks plain HTTP on loopback and adds the sidecar's credentials itself, as Go clients send none in the clear.

mod request;
mod watches;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use http::header;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use request::ApiRequest;
use watches::Watches;

use crate::plane::{client_config, write_kubeconfig};
use crate::script::{Rule, Script};

type Response = http::Response<UnsyncBoxBody<Bytes, anyhow::Error>>;

#[derive(Clone, Copy, Debug)]
pub enum ApiFault {
    /// Closes the connection without passing the request on.
    Cut,
    /// Passes the request on, then closes the connection in place of the answer.
    CutAfter,
    /// Holds the request until the rule is lifted. It is lost if the client gives up first.
    Hang,
    /// Passes the request on, and holds the answer until the rule is lifted.
    HangAfter,
    /// Answers with this status code. A 429 asks for a second's pause.
    Refuse(u16),
    Delay(Duration),
}

/// A proxy that listens until it is dropped.
pub struct Proxy {
    shared: Arc<Shared>,
    kubeconfig: PathBuf,
    _server: JoinSet<()>,
}

struct Shared {
    upstream: Client,
    requests: Mutex<Vec<ApiRequest>>,
    script: Script<ApiRequest, ApiFault>,
    watches: watch::Sender<Watches>,
}

impl Proxy {
    /// Starts a proxy that acts as the user of the kubeconfig `upstream`.
    pub async fn start(upstream: &Path) -> Result<Self> {
        let mut config = client_config(upstream).await?;
        config.default_retry = false;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let kubeconfig = upstream.with_file_name(format!("proxy-{}.kubeconfig", address.port()));
        let cluster = json!({"server": format!("http://{address}")});
        write_kubeconfig(&kubeconfig, cluster, json!({}), &config.default_namespace)?;

        let shared = Arc::new(Shared {
            upstream: Client::try_from(config)?,
            requests: Mutex::default(),
            script: Script::default(),
            watches: watch::Sender::default(),
        });
        let mut server = JoinSet::new();
        server.spawn(serve(listener, shared.clone()));
        Ok(Self { shared, kubeconfig, _server: server })
    }

    /// A kubeconfig that leads through the proxy.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Meets every request that `matches` with `fault`.
    pub fn on(&self, matches: impl Fn(&ApiRequest) -> bool + Send + 'static, fault: ApiFault) -> Rule {
        self.script(move |request| matches(request).then_some(fault))
    }

    /// Lets `choose` pick the fault, if any, for each request.
    pub fn script(&self, choose: impl FnMut(&ApiRequest) -> Option<ApiFault> + Send + 'static) -> Rule {
        self.shared.script.add(choose)
    }

    /// Breaks the open watches, and meets every request with `fault` until the rule is lifted.
    pub fn outage(&self, fault: ApiFault) -> Rule {
        let rule = self.on(|_| true, fault);
        self.shared.watches.send_modify(|watches| watches.cuts += 1);
        rule
    }

    /// Holds back the watch events of a resource, such as `persistentvolumes`, until [`Proxy::catch_up`].
    pub fn lag(&self, resource: &str) {
        self.shared.watches.send_modify(|watches| watches.lagging.push(resource.to_owned()));
    }

    pub fn catch_up(&self) {
        self.shared.watches.send_modify(|watches| watches.lagging.clear());
    }

    /// Ends every open watch with "410 Gone". Events that were held back are lost, so the client must list again.
    pub fn expire_watches(&self) {
        self.shared.watches.send_modify(|watches| {
            watches.expiries += 1;
            watches.lagging.clear();
        });
    }

    /// The requests so far that `matches`, in order of arrival, those that met a fault included.
    pub fn requests(&self, matches: impl Fn(&ApiRequest) -> bool) -> Vec<ApiRequest> {
        self.shared.requests.lock().iter().filter(|request| matches(request)).cloned().collect()
    }

    pub fn count(&self, matches: impl Fn(&ApiRequest) -> bool) -> usize {
        self.shared.requests.lock().iter().filter(|request| matches(request)).count()
    }
}

async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        // Only speed depends on it.
        let _ = stream.set_nodelay(true);
        let shared = shared.clone();
        let service = hyper::service::service_fn(move |request| shared.clone().relay(request));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        while connections.try_join_next().is_some() {}
    }
}

impl Shared {
    /// Answers one request. An error closes the connection.
    async fn relay(self: Arc<Self>, request: http::Request<Incoming>) -> Result<Response> {
        let (head, body) = request.into_parts();
        let request = ApiRequest::parse(&head, body.collect().await?.to_bytes());
        self.requests.lock().push(request.clone());
        let Some((fault, rule)) = self.script.consult(&request) else { return self.forward(head, request).await };
        match fault {
            ApiFault::Cut => bail!("scripted cut"),
            ApiFault::CutAfter => {
                self.forward(head, request).await?;
                bail!("scripted cut")
            }
            ApiFault::Hang => {
                rule.lifted().await;
                self.forward(head, request).await
            }
            ApiFault::HangAfter => {
                let response = self.forward(head, request).await;
                rule.lifted().await;
                response
            }
            ApiFault::Refuse(code) => refusal(code),
            ApiFault::Delay(delay) => {
                tokio::time::sleep(delay).await;
                self.forward(head, request).await
            }
        }
    }

    async fn forward(&self, mut head: http::request::Parts, request: ApiRequest) -> Result<Response> {
        for name in [header::HOST, header::ACCEPT_ENCODING, header::AUTHORIZATION] {
            head.headers.remove(name);
        }
        let controls = self.watches.subscribe();
        let since = controls.borrow().clone();
        let response = self.upstream.send(http::Request::from_parts(head, request.body.into())).await?;
        Ok(if request.verb == "watch" && response.status().is_success() {
            watches::relay(response, request.resource, since, controls)
        } else {
            response.map(|body| body.map_err(anyhow::Error::from).boxed_unsync())
        })
    }
}

fn status(code: u16) -> serde_json::Value {
    let reason = match code {
        403 => "Forbidden",
        409 => "Conflict",
        410 => "Expired",
        429 => "TooManyRequests",
        503 => "ServiceUnavailable",
        _ => "InternalError",
    };
    json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure",
        "code": code, "reason": reason, "message": "scripted refusal",
    })
}

fn refusal(code: u16) -> Result<Response> {
    let mut response = http::Response::builder().status(code).header(header::CONTENT_TYPE, "application/json");
    if code == 429 {
        response = response.header(header::RETRY_AFTER, "1");
    }
    Ok(response.body(Full::from(status(code).to_string()).map_err(anyhow::Error::from).boxed_unsync())?)
}
