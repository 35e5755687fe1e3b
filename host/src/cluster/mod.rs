//! The Kubernetes side: requests, caches and events.

pub mod api;
pub mod cache;
pub mod events;
mod pace;
mod store;
mod watch;

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;

use self::{api::Api, cache::Cache, events::Events};
use crate::{
    csi::Secrets,
    objects::{Attachment, CsiNode, Index, Kind, Node, Object, SecretRef, Text, Volume},
};

pub const LEASE: Kind = Kind::new("coordination.k8s.io/v1", "Lease", "leases");
const SECRET: Kind = Kind::new("v1", "Secret", "secrets");

/// What the roles of one process share. A cache is filled only while a role that leads is subscribed to it.
pub struct Cluster {
    pub api: Api,
    pub events: Events,
    pub volumes: Arc<Cache<Volume>>,
    pub attachments: Arc<Cache<Attachment>>,
    /// By name, attachments that went before their volumes were detached. They outlast a term.
    pub vanished: Mutex<HashMap<Text, Arc<Attachment>>>,
    pub nodes: Arc<Cache<Node>>,
    pub csi_nodes: Arc<Cache<CsiNode>>,
}

impl Cluster {
    pub fn new(api: Api, driver: &Text, identity: &str) -> Self {
        Self {
            events: Events::new(api.background(), identity),
            volumes: Cache::new(&api, driver),
            attachments: Cache::new(&api, driver),
            vanished: Mutex::default(),
            nodes: Cache::new(&api, driver),
            csi_nodes: Cache::new(&api, driver),
            api,
        }
    }

    pub fn attachments_with_vanished(&self, index: Index, value: &Text) -> Vec<Arc<Attachment>> {
        let mut found = self.attachments.find(index, value);
        found.extend(
            self.vanished.lock().values().filter(|gone| gone.indexes().contains(&Some((index, value)))).cloned(),
        );
        found
    }

    /// Reads a secret afresh, so that a rotation takes effect at the next attempt.
    pub async fn secrets(&self, reference: Option<&SecretRef>) -> Result<Secrets> {
        let Some(SecretRef { namespace, name }) = reference else { return Ok(Secrets::default()) };
        let secret: Option<Secret> = self.api.at(SECRET, namespace).get(name).await?;
        let data =
            secret.with_context(|| format!("secret {namespace}/{name} does not exist"))?.data.unwrap_or_default();
        let text = |(key, value): (String, k8s_openapi::ByteString)| match String::from_utf8(value.0) {
            Ok(value) => Ok((key, value)),
            Err(_) => anyhow::bail!("key {key} of secret {namespace}/{name} is not UTF-8, which CSI requires"),
        };
        data.into_iter().map(text).collect::<Result<_>>().map(Secrets::new)
    }
}
