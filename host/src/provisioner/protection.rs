//! The finalizers that keep a snapshot or a claim from going while a volume is filled from it.
//! Each is removed as soon as no claim waits for that.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use anyhow::{Context, Result};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    Provisioner,
    source::{self, SNAPSHOT, SNAPSHOT_FINALIZER, Snapshot},
};
use crate::{
    cluster::api::{self, Resource},
    csi::Capability,
    flags::Flags,
    objects::{CLONE_FINALIZER, Claim, Index, Object, Text},
    plan::{Source, SourceKind},
    queue::{Lane, Next, Queue},
};

pub struct Protection {
    /// The sources whose finalizers may have done their job, as `<kind>/<namespace>/<name>`.
    queue: Queue,
    /// Keep the removal for one claim from overtaking the addition for the next.
    locks: [Mutex<()>; 64],
    hasher: RandomState,
}

impl Protection {
    pub fn new(flags: &Flags) -> Self {
        let workers = flags.provisioner.cloning_protection_threads.max(1);
        Self {
            queue: Queue::new("cloning", flags.backoff(), &[Lane { operation: "unprotect", workers, tasks: workers }]),
            locks: std::array::from_fn(|_| Mutex::default()),
            hasher: RandomState::new(),
        }
    }

    pub fn review(&self, source: &Source) {
        self.add(source.kind, &source.namespace, &source.name);
    }

    /// A claim has stopped waiting, for whatever reason.
    pub fn source_released(&self, claim: &Claim) {
        if let Some(source) = claim.source()
            && let Ok(Some(kind)) = source::kind(source)
        {
            self.add(kind, claim.namespace_of(source), &source.name);
        }
    }

    pub fn claim_seen(&self, claim: &Claim) {
        if claim.metadata.has_finalizer(CLONE_FINALIZER) {
            self.add(SourceKind::PersistentVolumeClaim, &claim.metadata.namespace, &claim.metadata.name);
        }
    }

    fn add(&self, kind: SourceKind, namespace: &Text, name: &str) {
        self.queue.add(&format!("{kind:?}/{namespace}/{name}").into(), namespace);
    }

    fn lock(&self, namespace: &str, name: &str) -> &Mutex<()> {
        &self.locks[self.hasher.hash_one((namespace, name)) as usize % self.locks.len()]
    }
}

/// A source as it is now, whole, since the stock role can only replace it.
struct Live {
    resource: Resource,
    object: Value,
    finalizer: &'static str,
}

impl Live {
    fn is_protected(&self) -> bool {
        self.object["metadata"]["finalizers"].as_array().is_some_and(|all| all.contains(&json!(self.finalizer)))
    }

    async fn set_protected(mut self, name: &str, protected: bool) -> api::Result<()> {
        let mut all = self.object["metadata"]["finalizers"].as_array().cloned().unwrap_or_default();
        all.retain(|other| other != self.finalizer);
        all.extend(protected.then(|| json!(self.finalizer)));
        self.object["metadata"]["finalizers"] = all.into();
        match self.resource.update::<IgnoredAny>(name, &self.object).await {
            // Many roles predate the snapshot's finalizer.
            Err(error) if error.is_forbidden() && self.finalizer == SNAPSHOT_FINALIZER => Ok(()),
            result => result.map(drop),
        }
    }
}

impl Provisioner {
    async fn live_source(&self, kind: SourceKind, namespace: &str, name: &str) -> api::Result<Option<Live>> {
        let api = &self.cluster().api;
        Ok(match kind {
            SourceKind::VolumeSnapshot => {
                let resource = api.at(SNAPSHOT, namespace);
                resource.get(name).await?.map(|object| Live { resource, object, finalizer: SNAPSHOT_FINALIZER })
            }
            SourceKind::PersistentVolumeClaim => {
                let resource = api.at(Claim::KIND, namespace);
                resource.find(name).await?.map(|object| Live { resource, object, finalizer: CLONE_FINALIZER })
            }
        })
    }

    pub(super) async fn protect_source(&self, Source { kind, namespace, name, .. }: &Source) -> Result<()> {
        let _only = self.protection.lock(namespace, name).lock().await;
        let live = self.live_source(*kind, namespace, name).await?;
        let live = live.with_context(|| format!("{kind:?} {namespace}/{name} has gone"))?;
        if !live.is_protected() {
            live.set_protected(name, true).await?;
        }
        Ok(())
    }

    /// Removes finalizers that have done their job, until `stop`.
    pub(super) async fn protect(self: Arc<Self>, stop: &CancellationToken) {
        let review = |key: Text| {
            let this = self.clone();
            async move {
                this.unprotect(&key).await.map_or_else(
                    |error| {
                        tracing::warn!(
                            source = &*key,
                            error = format!("{error:#}"),
                            "cannot remove the protection finalizer"
                        );
                        Next::Retry
                    },
                    |()| Next::Done,
                )
            }
        };
        tokio::join!(self.protection.queue.run(stop, review), stop.run_until_cancelled(self.sweep_snapshots()));
    }

    async fn unprotect(&self, key: &str) -> Result<()> {
        let (kind, (namespace, name)) =
            key.split_once('/').and_then(|(kind, rest)| Some((kind, rest.split_once('/')?))).context("no key")?;
        let kind: SourceKind = serde_json::from_value(json!(kind))?;
        let _only = self.protection.lock(namespace, name).lock().await;
        if self.is_needed(kind, namespace, name) {
            return Ok(());
        }
        let live = match self.live_source(kind, namespace, name).await {
            // A source that we cannot even read is not one that we have protected.
            Err(error) if matches!(error.code, Some(400 | 403)) => None,
            live => live?,
        };
        let Some(live) = live.filter(Live::is_protected) else { return Ok(()) };
        // Every driver's provisioner uses these finalizers, and only the source's own knows who needs it.
        let is_ours = match kind {
            SourceKind::VolumeSnapshot => {
                let content = self.content_of(&serde_json::from_value(live.object.clone())?).await?;
                content.is_none_or(|content| *content.spec.driver == *self.driver)
            }
            SourceKind::PersistentVolumeClaim => {
                let claim: Claim = serde_json::from_value(live.object.clone())?;
                let volume = self.cluster().volumes.get(&claim.spec.volume_name);
                volume.map_or(claim.is_for(&self.driver), |volume| volume.handle(&self.driver).is_some())
            }
        };
        if is_ours && !self.is_needed(kind, namespace, name) {
            api::found(live.set_protected(name, false).await)?;
        }
        Ok(())
    }

    fn is_needed(&self, kind: SourceKind, namespace: &str, name: &str) -> bool {
        let names_it = |claim: &Arc<Claim>| {
            claim
                .source()
                .is_some_and(|s| source::kind(s).ok() == Some(Some(kind)) && **claim.namespace_of(s) == *namespace)
                && self.unserved_claim(&claim.metadata.uid).is_some()
        };
        self.claims.find(Index::Source, &name.into()).iter().any(names_it)
    }

    /// Finds the snapshots whose claims went while no provisioner was watching.
    async fn sweep_snapshots(&self) {
        let interval = self.flags().snapshot_orphan_sweep_interval;
        while self.can(Capability::CreateDeleteSnapshot) && !interval.is_zero() {
            let review = |Snapshot { metadata: meta, .. }: Snapshot| {
                if meta.has_finalizer(SNAPSHOT_FINALIZER) {
                    self.protection.add(SourceKind::VolumeSnapshot, &meta.namespace, &meta.name);
                }
            };
            if let Err(error) = self.cluster().api.at(SNAPSHOT, "").each(review).await {
                tracing::debug!(error = error.to_string(), "cannot sweep snapshots");
            }
            sleep(interval).await;
        }
    }
}
