//! Finds the snapshot or claim that a new volume is filled from, and checks that the claim may use it.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::Provisioner;
use crate::{
    csi::Capability,
    objects::{Claim, DataSource, Kind, Meta, Object, Phase, VolumeMode, quantity::Bytes},
    plan::{Source, SourceKind},
};

const SNAPSHOT_GROUP: &str = "snapshot.storage.k8s.io";
pub const SNAPSHOT: Kind = Kind::new("snapshot.storage.k8s.io/v1", "VolumeSnapshot", "volumesnapshots");
const CONTENT: Kind = Kind::new("snapshot.storage.k8s.io/v1", "VolumeSnapshotContent", "volumesnapshotcontents");
const GRANT: Kind = Kind::new("gateway.networking.k8s.io/v1beta1", "ReferenceGrant", "referencegrants");
pub const SNAPSHOT_FINALIZER: &str = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
const ALLOW_MODE_CHANGE: &str = "snapshot.storage.kubernetes.io/allow-volume-mode-change";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    pub metadata: Meta,
    status: SnapshotStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SnapshotStatus {
    bound_volume_snapshot_content_name: String,
    ready_to_use: bool,
    restore_size: Option<Bytes>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Content {
    metadata: Meta,
    pub spec: ContentSpec,
    status: ContentStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentSpec {
    pub driver: String,
    volume_snapshot_ref: Meta,
    source_volume_mode: Option<VolumeMode>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContentStatus {
    snapshot_handle: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Grant {
    spec: GrantSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GrantSpec {
    from: Vec<GrantSide>,
    to: Vec<GrantSide>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GrantSide {
    group: String,
    kind: String,
    namespace: String,
    name: String,
}

impl Grant {
    fn allows(&self, namespace: &str, source: &DataSource) -> bool {
        let group = source.api_group.as_deref().unwrap_or_default();
        self.spec
            .from
            .iter()
            .any(|from| from.group.is_empty() && from.kind == Claim::KIND.kind && from.namespace == namespace)
            && (self.spec.to.iter()).any(|to| {
                to.group == group && to.kind == source.kind && (to.name.is_empty() || *to.name == *source.name)
            })
    }
}

/// What a source is to the driver; `None` for one that is left to a populator.
pub fn kind(source: &DataSource) -> Result<Option<SourceKind>> {
    match (source.kind.as_str(), source.api_group.as_deref().unwrap_or_default()) {
        ("VolumeSnapshot", SNAPSHOT_GROUP) => Ok(Some(SourceKind::VolumeSnapshot)),
        ("VolumeSnapshot", group) => bail!("a VolumeSnapshot's API group is {SNAPSHOT_GROUP}, not {group:?}"),
        ("PersistentVolumeClaim", _) => Ok(Some(SourceKind::PersistentVolumeClaim)),
        _ => Ok(None),
    }
}

impl Provisioner {
    pub(super) async fn resolve_source(&self, claim: &Claim) -> Result<Option<Source>> {
        let Some(source) = claim.source() else { return Ok(None) };
        let Some(kind) = kind(source)? else { return Ok(None) };
        let (namespace, name) = (claim.namespace_of(source), &source.name);
        let handle = async {
            if *namespace != claim.metadata.namespace {
                let gate = self.sidecar.flags.gates().cross_namespace_sources;
                ensure!(gate, "another namespace needs the feature gate CrossNamespaceVolumeDataSource");
                let grants: Vec<Grant> = self.cluster().api.at(GRANT, namespace).list().await?;
                let allowed = grants.iter().any(|grant| grant.allows(&claim.metadata.namespace, source));
                ensure!(allowed, "no ReferenceGrant in its namespace allows that");
            }
            match kind {
                SourceKind::VolumeSnapshot => self.snapshot_handle(claim, namespace, name).await,
                SourceKind::PersistentVolumeClaim => self.clone_handle(claim, namespace, name).await,
            }
        };
        let handle =
            handle.await.with_context(|| format!("cannot fill the volume from {kind:?} {namespace}/{name}"))?;
        Ok(Some(Source { kind, namespace: namespace.clone(), name: name.clone(), handle }))
    }

    pub(super) async fn content_of(&self, snapshot: &Snapshot) -> Result<Option<Content>> {
        match snapshot.status.bound_volume_snapshot_content_name.as_str() {
            "" => Ok(None),
            name => Ok(self.cluster().api.at(CONTENT, "").get(name).await?),
        }
    }

    async fn snapshot_handle(&self, claim: &Claim, namespace: &str, name: &str) -> Result<String> {
        ensure!(
            self.can(Capability::CreateDeleteSnapshot),
            "the driver does not have the capability CREATE_DELETE_SNAPSHOT"
        );
        let snapshot: Snapshot =
            self.cluster().api.at(SNAPSHOT, namespace).get(name).await?.context("it does not exist")?;
        let meta = &snapshot.metadata;
        ensure!(!meta.is_deleting() || meta.has_finalizer(SNAPSHOT_FINALIZER), "it is being deleted");
        let content = self.content_of(&snapshot).await?.context("it is not bound to a VolumeSnapshotContent")?;
        let back = &content.spec.volume_snapshot_ref;
        let refers_back = (&back.uid, &back.namespace, &back.name) == (&meta.uid, &meta.namespace, &meta.name);
        ensure!(refers_back, "its VolumeSnapshotContent is bound to another snapshot");
        ensure!(*content.spec.driver == *self.driver, "it belongs to the driver {}", content.spec.driver);
        ensure!(snapshot.status.ready_to_use, "it is not ready to use");
        ensure_fits(claim, snapshot.status.restore_size.map_or(0, |size| size.0))?;
        if self.flags().prevent_volume_mode_conversion
            && content.spec.source_volume_mode.is_some_and(|mode| mode != claim.spec.volume_mode)
        {
            let allowed = content.metadata.annotation(ALLOW_MODE_CHANGE).map(crate::flags::go::boolean);
            ensure!(
                allowed == Some(Ok(true)),
                "changing its volume mode needs {ALLOW_MODE_CHANGE}=true on its content"
            );
        }
        content.status.snapshot_handle.context("its VolumeSnapshotContent has no handle yet")
    }

    async fn clone_handle(&self, claim: &Claim, namespace: &str, name: &str) -> Result<String> {
        ensure!(self.can(Capability::CloneVolume), "the driver does not have the capability CLONE_VOLUME");
        let source: Claim =
            self.cluster().api.at(Claim::KIND, namespace).find(name).await?.context("it does not exist")?;
        ensure!(!source.is_unbound(), "it is not bound");
        ensure!(!source.metadata.is_deleting(), "it is being deleted");
        ensure_fits(claim, source.requested_bytes())?;
        let volume = self.cluster().volumes.get(&source.spec.volume_name);
        let handle = volume.as_ref().and_then(|volume| volume.handle(&self.driver));
        let (volume, handle) = volume.as_ref().zip(handle).context("its PV is missing or belongs to another driver")?;
        // A tenant can write any PV's name into a claim, so the PV must agree.
        let is_its_own = volume.spec.claim_ref.uid == source.metadata.uid && volume.status.phase == Phase::Bound;
        ensure!(is_its_own, "its PV is not bound to it");
        ensure!(volume.spec.volume_mode == claim.spec.volume_mode, "it has another volume mode");
        Ok(handle.to_string())
    }
}

fn ensure_fits(claim: &Claim, source_bytes: i64) -> Result<()> {
    let (request, source) = (Bytes(claim.requested_bytes()), Bytes(source_bytes));
    ensure!(request.0 >= source.0, "it holds {source}, and the claim requests only {request}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_grant_must_match_on_both_sides() {
        let source = json!({"apiGroup": SNAPSHOT_GROUP, "kind": "VolumeSnapshot", "name": "nightly"});
        let source: DataSource = serde_json::from_value(source).unwrap();
        for (from, group, name, allowed) in [
            ("shop", SNAPSHOT_GROUP, "", true),
            ("shop", SNAPSHOT_GROUP, "nightly", true),
            ("shop", SNAPSHOT_GROUP, "weekly", false),
            ("shop", "", "", false),
            ("other", SNAPSHOT_GROUP, "", false),
        ] {
            let grant = json!({"spec": {
                "from": [{"group": "", "kind": "PersistentVolumeClaim", "namespace": from}],
                "to": [{"group": group, "kind": "VolumeSnapshot", "name": name}],
            }});
            assert_eq!(serde_json::from_value::<Grant>(grant).unwrap().allows("shop", &source), allowed);
        }
    }
}
