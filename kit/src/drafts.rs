//! Terse builders: each starts as a small valid object, which JSON patches adjust.

use std::marker::PhantomData;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Secret};
use k8s_openapi::api::storage::v1::{CSINode, StorageClass, VolumeAttachment};
use kube::api::PostParams;
use serde_json::{Value, json};

use crate::{Object, Rig, in_parallel};

/// An object that has not been sent yet.
#[must_use]
pub struct Draft<'a, K> {
    rig: &'a Rig,
    value: Value,
    kind: PhantomData<K>,
}

impl<K: Object> Draft<'_, K> {
    /// Applies a JSON merge patch: objects merge, null removes, and anything else replaces.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.value, patch);
        self
    }

    pub fn spec(self, patch: Value) -> Self {
        self.with(json!({"spec": patch}))
    }

    pub fn annotate(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    pub fn label(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"labels": {key: value}}}))
    }

    /// Puts it in another namespace than the rig's.
    pub fn within(self, namespace: &str) -> Self {
        self.with(json!({"metadata": {"namespace": namespace}}))
    }

    pub async fn create(self) -> Result<K> {
        let (api, object) = self.finish()?;
        api.create(&PostParams::default(), &object).await.with_context(|| format!("cannot create {}", K::kind(&())))
    }

    /// Creates it, or replaces the one of its name.
    pub async fn put(self) -> Result<K> {
        let (api, object) = self.finish()?;
        let name = object.meta().name.as_deref().unwrap_or_default();
        Ok(match api.create(&PostParams::default(), &object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                api.replace(name, &PostParams::default(), &object).await?
            }
            other => other?,
        })
    }

    fn finish(self) -> Result<(kube::Api<K>, K)> {
        let api = self.rig.api_in(self.value["metadata"]["namespace"].as_str().unwrap_or(&self.rig.name));
        Ok((api, serde_json::from_value(self.value)?))
    }
}

impl Draft<'_, PersistentVolumeClaim> {
    pub fn class(self, name: &str) -> Self {
        self.spec(json!({"storageClassName": name}))
    }

    pub fn size(self, quantity: &str) -> Self {
        self.spec(json!({"resources": {"requests": {"storage": quantity}}}))
    }

    /// Chooses a node, as the scheduler does.
    pub fn on_node(self, name: &str) -> Self {
        self.annotate("volume.kubernetes.io/selected-node", name)
    }
}

impl Draft<'_, StorageClass> {
    pub fn parameters(self, parameters: Value) -> Self {
        self.with(json!({"parameters": parameters}))
    }
}

/// Applies a JSON merge patch to `target`.
pub fn merge(target: &mut Value, patch: Value) {
    let Value::Object(patch) = patch else { return *target = patch };
    let mut fields = if let Value::Object(fields) = target.take() { fields } else { serde_json::Map::new() };
    for (key, value) in patch {
        if value.is_null() {
            fields.remove(&key);
        } else {
            merge(fields.entry(key).or_insert(Value::Null), value);
        }
    }
    *target = fields.into();
}

/// Names are taken as given. Make those of cluster-wide objects with [`Rig::scoped`].
impl Rig {
    /// An object with nothing but a name.
    pub fn draft<K: Object>(&self, name: &str) -> Draft<'_, K> {
        Draft { rig: self, value: json!({"metadata": {"name": name}}), kind: PhantomData }
    }

    pub fn namespace(&self, name: &str) -> Draft<'_, Namespace> {
        self.draft(name)
    }

    /// A class of the rig's driver that binds at once and deletes.
    pub fn class(&self, name: &str) -> Draft<'_, StorageClass> {
        self.draft(name).with(json!({"provisioner": self.driver.name()}))
    }

    /// A claim for 1Gi of the rig's class, as a user writes it.
    pub fn user_claim(&self, name: &str) -> Draft<'_, PersistentVolumeClaim> {
        self.draft(name).spec(json!({"accessModes": ["ReadWriteOnce"]})).class(&self.name).size("1Gi")
    }

    /// The same with the annotations that the controller manager would add, so that it is picked up without one.
    pub fn claim(&self, name: &str) -> Draft<'_, PersistentVolumeClaim> {
        self.user_claim(name)
            .annotate("volume.kubernetes.io/storage-provisioner", self.driver.name())
            .annotate("volume.beta.kubernetes.io/storage-provisioner", self.driver.name())
    }

    /// Creates the claims `<prefix>-0` and onward.
    pub async fn claims(&self, prefix: &str, count: usize) -> Result<Vec<PersistentVolumeClaim>> {
        in_parallel((0..count).map(|n| self.claim(&format!("{prefix}-{n}")).create())).await
    }

    pub fn secret(&self, name: &str, data: Value) -> Draft<'_, Secret> {
        self.draft(name).with(json!({"stringData": data}))
    }

    /// A PV of the rig's driver that no claim has asked for.
    pub fn static_volume(&self, name: &str, handle: &str) -> Draft<'_, PersistentVolume> {
        self.draft(name).spec(json!({
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "csi": {"driver": self.driver.name(), "volumeHandle": handle},
        }))
    }

    /// Makes a volume in the backend and a PV for it. Returns the handle.
    pub async fn seed_volume(&self, name: &str) -> Result<String> {
        let handle = self.driver.ledger().seed(name)?;
        self.static_volume(name, &handle).create().await?;
        Ok(handle)
    }

    /// The label under which the rig's nodes give their zone.
    pub fn zone_key(&self) -> String {
        format!("{}/zone", self.driver.name())
    }

    /// A Ready node.
    pub fn node(&self, name: &str, zone: &str) -> Draft<'_, Node> {
        let status = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        self.draft(name).label(&self.zone_key(), zone).with(status)
    }

    /// The record by which a kubelet says that the rig's driver knows its node as `id`.
    pub fn csi_node(&self, name: &str, id: &str) -> Draft<'_, CSINode> {
        let driver = json!({"name": self.driver.name(), "nodeID": id, "topologyKeys": [self.zone_key()]});
        self.draft(name).spec(json!({"drivers": [driver]}))
    }

    /// Creates a Ready node, whose ID is `id-<its name>`, and its CSINode. Returns its name, which is scoped.
    pub async fn add_node(&self, name: &str, zone: &str) -> Result<String> {
        let name = self.scoped(name);
        self.node(&name, zone).create().await?;
        self.csi_node(&name, &format!("id-{name}")).create().await?;
        Ok(name)
    }

    /// An attachment called `<volume>.<node>`.
    pub fn attachment(&self, volume: &str, node: &str) -> Draft<'_, VolumeAttachment> {
        self.draft(&format!("{volume}.{node}")).spec(json!({
            "attacher": self.driver.name(),
            "nodeName": node,
            "source": {"persistentVolumeName": volume},
        }))
    }
}
