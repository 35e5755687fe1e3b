//! The HTTP endpoint: metrics, health and readiness.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use http::{Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus::TextEncoder;
use tokio::net::TcpListener;

use super::Readiness;

pub async fn serve(address: &str, metrics_path: &str, readiness: Arc<Readiness>) -> Result<()> {
    // As in Go, no host means all of them: IPv6 and IPv4, or just the latter where that is all there is.
    let bound = match address.strip_prefix(':').map(str::parse::<u16>) {
        Some(port) => {
            let port = port.with_context(|| format!("{address} has no port"))?;
            TcpListener::bind(&[([0u16; 8], port).into(), ([0u8; 4], port).into()][..] as &[std::net::SocketAddr]).await
        }
        None => TcpListener::bind(address).await,
    };
    let listener = bound.with_context(|| format!("cannot listen on {address}"))?;
    let metrics_path: Arc<str> = metrics_path.into();
    tokio::spawn(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (metrics_path, readiness) = (metrics_path.clone(), readiness.clone());
            let service = service_fn(move |request: http::Request<_>| {
                std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &metrics_path, &readiness)))
            });
            tokio::spawn(
                http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
            );
        }
    });
    Ok(())
}

fn answer(path: &str, metrics_path: &str, readiness: &Readiness) -> Response<String> {
    let (status, body) = match path {
        _ if path == metrics_path => match TextEncoder::new().encode_to_string(&prometheus::gather()) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        },
        // A leader that cannot renew stands by, which a restart would not improve on. To answer is to be healthy.
        "/healthz/leader-election" => (StatusCode::OK, "ok".into()),
        "/readyz" => match readiness.problems().join("\n") {
            problems if problems.is_empty() => (StatusCode::OK, "ok".into()),
            problems => (StatusCode::SERVICE_UNAVAILABLE, problems + "\n"),
        },
        _ => (StatusCode::NOT_FOUND, "not found\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, http::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}
