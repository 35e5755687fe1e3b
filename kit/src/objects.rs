//! Reads and changes any kind of object, in the rig's namespace if the kind has namespaces.

use std::fmt::Debug;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Event, PersistentVolume};
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Rig;

/// A built-in kind of Kubernetes object.
pub trait Object: Resource<DynamicType = (), Scope: Scope> + Clone + Debug + Serialize + DeserializeOwned {}

impl<K: Resource<DynamicType = (), Scope: Scope> + Clone + Debug + Serialize + DeserializeOwned> Object for K {}

/// Whether a kind has namespaces.
pub trait Scope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> Api<K>;
}

impl Scope for NamespaceResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> Api<K> {
        Api::namespaced(client, namespace)
    }
}

impl Scope for ClusterResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, _: &str) -> Api<K> {
        Api::all(client)
    }
}

impl Rig {
    pub fn api<K: Object>(&self) -> Api<K> {
        self.api_in(&self.name)
    }

    pub fn api_in<K: Object>(&self, namespace: &str) -> Api<K> {
        K::Scope::api(self.client.clone(), namespace)
    }

    pub async fn get<K: Object>(&self, name: &str) -> Result<K> {
        self.api().get(name).await.with_context(|| format!("cannot get {} {name}", K::kind(&())))
    }

    pub async fn find<K: Object>(&self, name: &str) -> Result<Option<K>> {
        Ok(self.api().get_opt(name).await?)
    }

    pub async fn list<K: Object>(&self) -> Result<Vec<K>> {
        Ok(self.api().list(&ListParams::default()).await?.items)
    }

    /// Applies a JSON merge patch.
    pub async fn patch<K: Object>(&self, name: &str, patch: Value) -> Result<K> {
        Ok(self.api().patch(name, &PatchParams::default(), &Patch::Merge(patch)).await?)
    }

    /// Applies a JSON merge patch to the status, given without the enclosing `status` key.
    pub async fn patch_status<K: Object>(&self, name: &str, status: Value) -> Result<K> {
        let patch = Patch::Merge(serde_json::json!({"status": status}));
        Ok(self.api().patch_status(name, &PatchParams::default(), &patch).await?)
    }

    /// Asks for deletion, which finalizers may hold up.
    pub async fn delete<K: Object>(&self, name: &str) -> Result<()> {
        let deleted = self.api::<K>().delete(name, &DeleteParams::default()).await;
        deleted.map(drop).with_context(|| format!("cannot delete {} {name}", K::kind(&())))
    }

    /// Asks for the deletion of every object of a kind: in the whole cluster, if it has no namespaces.
    pub async fn delete_all<K: Object>(&self) -> Result<()> {
        self.api::<K>().delete_collection(&DeleteParams::default(), &ListParams::default()).await?;
        Ok(())
    }

    /// The PVs of the rig's driver.
    pub async fn volumes(&self) -> Result<Vec<PersistentVolume>> {
        let mut volumes = self.list::<PersistentVolume>().await?;
        let ours = |volume: &PersistentVolume| Some(volume.spec.as_ref()?.csi.as_ref()?.driver == self.driver.name());
        volumes.retain(|volume| ours(volume) == Some(true));
        Ok(volumes)
    }

    /// The events about an object, whoever sent them.
    pub async fn events<K: Object>(&self, object: &K) -> Result<Vec<Event>> {
        let uid = object.meta().uid.as_deref().context("the object was never created")?;
        let api = self.api_in::<Event>(object.meta().namespace.as_deref().unwrap_or("default"));
        Ok(api.list(&ListParams::default().fields(&format!("involvedObject.uid={uid}"))).await?.items)
    }
}
