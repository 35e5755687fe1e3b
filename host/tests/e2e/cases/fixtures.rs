//! A control plane with the optional APIs, and the data sources that claims are filled from.

use std::sync::Arc;

use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use sutler_kit::{ControlPlane, merge};
use tokio::sync::OnceCell;

use crate::harness::*;

pub const SNAPSHOTS: &str = "snapshot.storage.k8s.io/v1";
const GRANTS: &str = "gateway.networking.k8s.io/v1beta1";

/// A shared control plane that also serves snapshots, ReferenceGrants and sources in other namespaces.
pub async fn extended_plane() -> Result<Arc<ControlPlane>> {
    static PLANE: OnceCell<Arc<ControlPlane>> = OnceCell::const_new();
    let start = async || {
        let gates = "--feature-gates=CrossNamespaceVolumeDataSource=true,MutableCSINodeAllocatableCount=true";
        let plane = ControlPlane::start(PlaneOptions { apiserver_args: vec![gates.into()], ..<_>::default() }).await?;
        define_optional_kinds(&plane.client().await?).await.map(|()| plane)
    };
    PLANE.get_or_try_init(start).await.cloned()
}

/// Defines the kinds with no schema and no status subresource, so that a test can stand in for their controllers.
pub async fn define_optional_kinds(client: &kube::Client) -> Result<()> {
    for (api_version, kind, scope) in [
        (SNAPSHOTS, "VolumeSnapshot", "Namespaced"),
        (SNAPSHOTS, "VolumeSnapshotContent", "Cluster"),
        (GRANTS, "ReferenceGrant", "Namespaced"),
    ] {
        let ApiResource { group, version, plural, .. } = resource(api_version, kind);
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": format!("{plural}.{group}"),
                "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
            },
            "spec": {
                "group": group,
                "scope": scope,
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        });
        create(client, definition).await?;
        let objects = api(client, api_version, kind, None);
        until(&format!("{plural} are served"), async || Ok(objects.list(&<_>::default()).await.is_ok())).await?;
    }
    Ok(())
}

fn resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

pub fn api(client: &kube::Client, api_version: &str, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource(api_version, kind)),
        None => Api::all_with(client.clone(), &resource(api_version, kind)),
    }
}

/// Creates an object of any kind.
pub async fn create(client: &kube::Client, object: Value) -> Result<DynamicObject> {
    let object: DynamicObject = serde_json::from_value(object)?;
    let types = object.types.as_ref().context("the object has no kind")?;
    let objects = api(client, &types.api_version, &types.kind, object.metadata.namespace.as_deref());
    objects.create(&<_>::default(), &object).await.with_context(|| format!("cannot create {}", object.name_any()))
}

/// Merges `patch`, if there is one, into `object`.
pub fn patched(mut object: Value, patch: &Value) -> Value {
    merge(&mut object, or_empty(patch));
    object
}

/// A patch that was left out changes nothing.
pub fn or_empty(patch: &Value) -> Value {
    if patch.is_null() { json!({}) } else { patch.clone() }
}

/// Creates a ready snapshot of 1Gi with the handle `snapshot-<name>`, as changed by `patches.snapshot` and
/// `patches.content`. Returns the claim spec that restores it.
pub async fn snapshot(rig: &Rig, name: &str, patches: &Value) -> Result<Value> {
    let snapshot = json!({
        "apiVersion": SNAPSHOTS,
        "kind": "VolumeSnapshot",
        "metadata": {"namespace": rig.name, "name": name},
        "spec": {"source": {"volumeSnapshotContentName": rig.scoped(name)}},
        "status": {"boundVolumeSnapshotContentName": rig.scoped(name), "readyToUse": true, "restoreSize": "1Gi"},
    });
    let snapshot = create(&rig.client, patched(snapshot, &patches["snapshot"])).await?;
    let content = json!({
        "apiVersion": SNAPSHOTS,
        "kind": "VolumeSnapshotContent",
        "metadata": {"name": rig.scoped(name)},
        "spec": {
            "driver": rig.driver.name(),
            "sourceVolumeMode": "Filesystem",
            "volumeSnapshotRef": {"namespace": snapshot.namespace(), "name": name, "uid": snapshot.uid()},
        },
        "status": {"snapshotHandle": format!("snapshot-{name}")},
    });
    create(&rig.client, patched(content, &patches["content"])).await?;
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name});
    Ok(spec_for(rig, source, snapshot.namespace()))
}

/// Creates a Bound claim of 1Gi with the handle `volume-<name>`, as changed by `patches.claim` and `patches.volume`.
/// Returns the claim spec that clones it.
pub async fn original(rig: &Rig, name: &str, patches: &Value) -> Result<Value> {
    let namespace = patches["claim"]["metadata"]["namespace"].as_str().unwrap_or(&rig.name);
    let spec = json!({"storageClassName": rig.name, "claimRef": {"namespace": namespace, "name": name}});
    let volume = rig.static_volume(&rig.scoped(name), &format!("volume-{name}"));
    volume.spec(spec).with(or_empty(&patches["volume"])).create().await?;
    let claim = rig.claim(name).spec(json!({"volumeName": rig.scoped(name)}));
    let claim = claim.with(or_empty(&patches["claim"])).create().await?;
    rig.bound(&claim).await?;
    Ok(spec_for(rig, json!({"kind": "PersistentVolumeClaim", "name": name}), claim.namespace()))
}

fn spec_for(rig: &Rig, source: Value, namespace: Option<String>) -> Value {
    match namespace {
        Some(other) if other != rig.name => json!({"dataSourceRef": patched(source, &json!({"namespace": other}))}),
        _ => json!({"dataSource": source}),
    }
}
