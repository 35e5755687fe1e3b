//! Where the API server is, and the HTTP client that reaches it.

use std::path::Path;

use anyhow::{Context, Result};
use http::header;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig},
};
use tower::{BoxError, ServiceBuilder};

/// The client's settings: from a kubeconfig, or else the pod's service account.
pub async fn configure(kubeconfig: Option<&Path>, master: Option<http::Uri>) -> Result<Config> {
    let mut config = match (kubeconfig, &master) {
        (Some(path), _) => {
            let file = Kubeconfig::read_from(path).with_context(|| format!("cannot read {}", path.display()))?;
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        (None, Some(url)) => Config::new(url.clone()),
        (None, None) => Config::incluster().context("not running in a pod, and no --kubeconfig was given")?,
    };
    config.cluster_url = master.unwrap_or(config.cluster_url);
    Ok(config)
}

pub(super) fn build(mut config: Config) -> Result<Client> {
    config.headers.push((header::USER_AGENT, concat!("sutler/", env!("CARGO_PKG_VERSION")).try_into()?));
    if config.proxy_url.is_some() {
        // The library would retry for minutes, far past any deadline of ours.
        config.default_retry = false;
        return Ok(config.try_into()?);
    }
    // The library's own client leaves Nagle's algorithm on, which holds each connection's first request for 40 ms.
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.enforce_http(false);
    tcp.set_connect_timeout(config.connect_timeout);
    let https = config.rustls_https_connector_with_connector(tcp)?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(https));
    Ok(Client::new(service, config.default_namespace))
}
