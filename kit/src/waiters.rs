//! Waits for the states that tests care about.

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;

use crate::{Object, Rig, eventually, until};

impl Rig {
    /// Waits until the object exists and `holds` is true of it.
    pub async fn wait_for<K: Object>(&self, name: &str, what: &str, holds: impl Fn(&K) -> bool) -> Result<K> {
        self.wait_in(&self.name, name, what, holds).await
    }

    async fn wait_in<K: Object>(&self, space: &str, name: &str, what: &str, holds: impl Fn(&K) -> bool) -> Result<K> {
        let mut last = None;
        let found = eventually(&format!("{} {name} {what}", K::kind(&())), async || {
            last = self.api_in::<K>(space).get_opt(name).await?;
            Ok(last.take_if(|object| holds(object)))
        })
        .await;
        found.with_context(|| format!("last seen as {}", serde_json::json!(last)))
    }

    /// Waits until the object does not exist.
    pub async fn gone<K: Object>(&self, name: &str) -> Result<()> {
        until(&format!("{} {name} is gone", K::kind(&())), async || Ok(self.find::<K>(name).await?.is_none())).await
    }

    /// Deletes an object and waits until it is gone.
    pub async fn remove<K: Object>(&self, name: &str) -> Result<()> {
        self.delete::<K>(name).await?;
        self.gone::<K>(name).await
    }

    /// Waits until the claim is Bound, and returns its PV.
    pub async fn bound(&self, claim: &PersistentVolumeClaim) -> Result<PersistentVolume> {
        let is_bound = |claim: &PersistentVolumeClaim| {
            claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"))
        };
        let claim =
            self.wait_in(&claim.namespace().unwrap_or_default(), &claim.name_any(), "is Bound", is_bound).await?;
        self.get(&claim.spec.and_then(|spec| spec.volume_name).context("a Bound claim names no volume")?).await
    }

    /// Creates a plain claim, waits until it is Bound, and returns its PV.
    pub async fn provision(&self, name: &str) -> Result<PersistentVolume> {
        self.bound(&self.claim(name).create().await?).await
    }

    /// Waits until the PV of this name is Released.
    pub async fn released(&self, name: &str) -> Result<PersistentVolume> {
        let is_released = |volume: &PersistentVolume| {
            volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Released"))
        };
        self.wait_for(name, "is Released", is_released).await
    }

    /// Waits until the rig's driver has exactly `count` PVs.
    pub async fn has_volumes(&self, count: usize) -> Result<Vec<PersistentVolume>> {
        let what = format!("there are {count} PVs");
        eventually(&what, async || Ok(Some(self.volumes().await?).filter(|volumes| volumes.len() == count))).await
    }

    pub async fn attached(&self, attachment: &VolumeAttachment) -> Result<VolumeAttachment> {
        let is_attached = |now: &VolumeAttachment| now.status.as_ref().is_some_and(|status| status.attached);
        self.wait_for(&attachment.name_any(), "is attached", is_attached).await
    }

    /// Waits for an event about the object with this reason, whose message contains `text`.
    pub async fn event<K: Object>(&self, object: &K, reason: &str, text: &str) -> Result<Event> {
        let mut seen = Vec::new();
        let found = eventually(&format!("{} has a {reason} event that says {text:?}", object.name_any()), async || {
            seen = self.events(object).await?;
            let says = |event: &Event| event.message.as_deref().unwrap_or_default().contains(text);
            Ok(seen.iter().find(|event| event.reason.as_deref() == Some(reason) && says(event)).cloned())
        })
        .await;
        found.with_context(|| format!("saw {:?}", seen.iter().map(|e| (&e.reason, &e.message)).collect::<Vec<_>>()))
    }

    /// Who holds a Lease in the rig's namespace, if anyone.
    pub async fn holder(&self, lease: &str) -> Result<Option<String>> {
        let holder = self.find::<Lease>(lease).await?.and_then(|lease| lease.spec?.holder_identity);
        Ok(holder.filter(|holder| !holder.is_empty()))
    }
}
