//! Relays a watch, which can be made to lag, to expire or to break.

use anyhow::{Result, bail};
use futures::{TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame};
use kube::client::Body;
use serde_json::json;
use tokio::sync::watch;

use super::{Response, status};

/// What the test has asked of the watches. A count that rises ends those that are open.
#[derive(Clone, Default)]
pub(super) struct Watches {
    pub lagging: Vec<String>,
    pub expiries: u64,
    pub cuts: u64,
}

struct Relay {
    upstream: Body,
    resource: String,
    since: Watches,
    controls: watch::Receiver<Watches>,
    /// JSON events are passed on as whole lines, so that one of our own can follow.
    json: bool,
    held: Vec<u8>,
    expired: bool,
}

pub(super) fn relay(
    response: http::Response<Body>,
    resource: String,
    since: Watches,
    controls: watch::Receiver<Watches>,
) -> Response {
    let content_type = response.headers().get(http::header::CONTENT_TYPE);
    let json = content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
    response.map(|upstream| {
        let relay = Relay { upstream, resource, since, controls, json, held: Vec::new(), expired: false };
        let chunks = stream::try_unfold(relay, |mut relay| async { Ok(relay.next().await?.zip(Some(relay))) });
        StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
    })
}

impl Relay {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        while !self.expired {
            let asked = self.controls.borrow_and_update().clone();
            if asked.cuts > self.since.cuts {
                bail!("scripted cut");
            }
            if asked.expiries > self.since.expiries {
                self.expired = true;
                return Ok(self.json.then(|| format!("{}\n", json!({"type": "ERROR", "object": status(410)})).into()));
            }
            if asked.lagging.contains(&self.resource) {
                self.controls.changed().await?;
                continue;
            }
            let whole = self.held.iter().rposition(|&byte| byte == b'\n' || !self.json);
            if let Some(last) = whole {
                return Ok(Some(self.held.drain(..=last).collect()));
            }
            tokio::select! {
                changed = self.controls.changed() => changed?,
                frame = self.upstream.frame() => match frame {
                    Some(frame) => self.held.extend_from_slice(&frame?.into_data().unwrap_or_default()),
                    None => break,
                },
            }
        }
        Ok(None)
    }
}
