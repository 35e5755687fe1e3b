//! The finalizers that protect data sources, and what is lost without an optional API or permission.
//! The checks on a source are in `cases/sources.yaml`.

use kube::api::{Api, DynamicObject, Patch};

use crate::cases::fixtures::{self, SNAPSHOTS};
use crate::harness::*;

const CLONING: &str = "provisioner.storage.kubernetes.io/cloning-protection";
const RESTORING: &str = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
const CAPABILITIES: &[Capability] =
    &[Capability::CloneVolume, Capability::CreateDeleteSnapshot, Capability::ModifyVolume];

async fn rig(label: &str, grants: &[&'static str]) -> Result<Rig> {
    Setup::new(label).on(&fixtures::extended_plane().await?).capabilities(CAPABILITIES).grants(grants).start().await
}

fn snapshots(rig: &Rig, namespace: &str) -> Api<DynamicObject> {
    fixtures::api(&rig.client, SNAPSHOTS, "VolumeSnapshot", Some(namespace))
}

async fn snapshot_is_protected(rig: &Rig, name: &str) -> Result<bool> {
    Ok(snapshots(rig, &rig.name).get(name).await?.finalizers().contains(&RESTORING.into()))
}

async fn original_is_protected(rig: &Rig) -> Result<bool> {
    Ok(rig.get::<PersistentVolumeClaim>("original").await?.finalizers().contains(&CLONING.into()))
}

#[tokio::test]
async fn an_original_is_kept_until_its_last_clone_is_made() -> Result<()> {
    let rig = rig("cloning", &[]).await?;
    let clone = fixtures::original(&rig, "original", &Value::Null).await?;
    let _sutler = hasty(&rig).arg("--timeout=5m").start().await?;
    let slow = rig.driver.on(Rpc::Create, Fault::Hang).times(1);
    let first = rig.claim("first").spec(clone.clone()).create().await?;
    slow.caught(1).await?;
    assert!(original_is_protected(&rig).await?, "the finalizer comes before the call");

    rig.bound(&rig.claim("second").spec(clone.clone()).create().await?).await?;
    rig.delete::<PersistentVolumeClaim>("original").await?;
    rig.event(&rig.claim("third").spec(clone).create().await?, "ProvisioningFailed", "being deleted").await?;
    rig.remove::<PersistentVolumeClaim>("third").await?;
    throughout(QUIET, "the original is protected", async || original_is_protected(&rig).await).await?;
    slow.lift();
    rig.bound(&first).await?;
    rig.gone::<PersistentVolumeClaim>("original").await
}

#[tokio::test]
async fn a_snapshot_is_kept_until_it_is_restored() -> Result<()> {
    let rig = rig("restoring", &["snapshots"]).await?;
    let restore = fixtures::snapshot(&rig, "nightly", &Value::Null).await?;
    let _sutler = hasty(&rig).start().await?;
    let unsure = rig.driver.on(Rpc::Create, Fault::fail_after(Code::Aborted));
    let claim = rig.claim("data").spec(restore).create().await?;
    unsure.caught(1).await?;
    snapshots(&rig, &rig.name).delete("nightly", &<_>::default()).await?;
    throughout(QUIET, "the snapshot is protected", async || snapshot_is_protected(&rig, "nightly").await).await?;

    unsure.lift();
    rig.bound(&claim).await?;
    until("the snapshot is gone", async || Ok(snapshots(&rig, &rig.name).get_opt("nightly").await?.is_none())).await
}

#[tokio::test]
async fn no_finalizer_outlives_a_claim_that_is_served_or_withdrawn() -> Result<()> {
    let rig = rig("withdrawn", &["snapshots"]).await?;
    let restore = fixtures::snapshot(&rig, "nightly", &Value::Null).await?;
    let clone = fixtures::original(&rig, "original", &Value::Null).await?;
    let _sutler = hasty(&rig).arg("--snapshot-orphan-sweep-interval=0").start().await?;
    let unprotected =
        async || Ok(!snapshot_is_protected(&rig, "nightly").await? && !original_is_protected(&rig).await?);

    for code in [Code::InvalidArgument, Code::Internal, Code::Unavailable] {
        let failing = rig.driver.on(Rpc::Create, Fault::fail(code));
        for (name, spec) in [("restore", &restore), ("clone", &clone)] {
            rig.event(&rig.claim(name).spec(spec.clone()).create().await?, "ProvisioningFailed", "scripted").await?;
            rig.remove::<PersistentVolumeClaim>(name).await?;
        }
        failing.lift();
        until(&format!("the finalizers are gone after {code:?}"), unprotected).await?;
    }
    for (name, spec) in [("restore", restore), ("clone", clone)] {
        rig.bound(&rig.claim(name).spec(spec).create().await?).await?;
    }
    until("the finalizers are gone after success", unprotected).await
}

#[tokio::test]
async fn finalizers_that_a_predecessor_left_are_removed_but_not_another_drivers() -> Result<()> {
    let rig = rig("leftovers", &["snapshots"]).await?;
    let left = |finalizer| json!({"metadata": {"finalizers": [finalizer]}});
    let foreign = json!({"snapshot": left(RESTORING), "content": {"spec": {"driver": "other.example.com"}}});
    fixtures::snapshot(&rig, "foreign", &foreign).await?;
    fixtures::snapshot(&rig, "ours", &json!({"snapshot": left(RESTORING)})).await?;
    fixtures::original(&rig, "original", &json!({"claim": left(CLONING)})).await?;

    let _sutler = sutler(&rig).arg("--snapshot-orphan-sweep-interval=300ms").start().await?;
    until("the original is free", async || Ok(!original_is_protected(&rig).await?)).await?;
    until("our snapshot is free", async || Ok(!snapshot_is_protected(&rig, "ours").await?)).await?;
    throughout(QUIET, "the other is protected", async || snapshot_is_protected(&rig, "foreign").await).await
}

#[tokio::test]
async fn a_source_in_another_namespace_waits_for_its_grant_and_is_let_go_afterwards() -> Result<()> {
    let rig = rig("granted", &["snapshots", "cross-namespace"]).await?;
    let far = rig.namespace(&rig.scoped("far")).create().await?.name_any();
    let restore = fixtures::snapshot(&rig, "nightly", &json!({"snapshot": {"metadata": {"namespace": far}}})).await?;
    let flags = ["--feature-gates=CrossNamespaceVolumeDataSource=true", "--snapshot-orphan-sweep-interval=0"];
    let _sutler = hasty(&rig).args(&flags).start().await?;
    let claim = rig.claim("data").spec(restore).create().await?;
    rig.event(&claim, "ProvisioningFailed", "ReferenceGrant").await?;
    let finalizers = async || anyhow::Ok(snapshots(&rig, &far).get("nightly").await?.finalizers().to_vec());
    assert!(finalizers().await?.is_empty(), "a claim with no grant cannot pin a snapshot");

    let grant = json!({
        "apiVersion": "gateway.networking.k8s.io/v1beta1",
        "kind": "ReferenceGrant",
        "metadata": {"namespace": far, "name": "grant"},
        "spec": {
            "from": [{"group": "", "kind": "PersistentVolumeClaim", "namespace": rig.name}],
            "to": [{"group": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot"}],
        },
    });
    fixtures::create(&rig.client, grant).await?;
    rig.bound(&claim).await?;
    until("the snapshot is free", async || Ok(finalizers().await?.is_empty())).await
}

#[tokio::test]
async fn a_restore_waits_for_its_snapshot_and_needs_only_to_read_it() -> Result<()> {
    let rig = rig("read-only", &[]).await?;
    let kinds = ["volumesnapshots", "volumesnapshotcontents"];
    let rules = json!([{"apiGroups": ["snapshot.storage.k8s.io"], "resources": kinds, "verbs": ["get"]}]);
    rig.grant_rules("old-role", true, &rules).await?;
    let restore = fixtures::snapshot(&rig, "nightly", &json!({"snapshot": {"status": {"readyToUse": false}}})).await?;
    let _sutler = hasty(&rig).start().await?;
    let claim = rig.claim("data").spec(restore).create().await?;
    rig.event(&claim, "ProvisioningFailed", "not ready").await?;

    let ready = Patch::Merge(json!({"status": {"readyToUse": true}}));
    snapshots(&rig, &rig.name).patch("nightly", &<_>::default(), &ready).await?;
    rig.bound(&claim).await.map(drop)
}

#[tokio::test]
async fn a_volume_that_comes_back_without_its_content_is_deleted_and_made_again() -> Result<()> {
    let rig = rig("hollow", &[]).await?;
    let clone = fixtures::original(&rig, "original", &Value::Null).await?;
    let _sutler = hasty(&rig).start().await?;
    let hollow = Fault::Garble(|reply| reply.volume.iter_mut().for_each(|volume| volume.content_source = None));
    rig.driver.on(Rpc::Create, hollow).times(1);

    let volume = rig.bound(&rig.claim("data").spec(clone).create().await?).await?;
    assert_eq!((handle_of(&volume), rig.driver.volume_names().len()), ("vol-000002".into(), 1));
    Ok(())
}

#[tokio::test]
async fn each_missing_permission_costs_only_its_feature_until_it_is_granted() -> Result<()> {
    let rig = rig("optional", &[]).await?;
    let far = rig.namespace(&rig.scoped("far")).create().await?.name_any();
    let gold = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "VolumeAttributesClass",
        "metadata": {"name": rig.scoped("gold")},
        "driverName": rig.driver.name(),
        "parameters": {"iops": "9000"},
    });
    fixtures::create(&rig.client, gold).await?;
    rig.secret("key", json!({"token": "t"})).create().await?;
    rig.class(&rig.scoped("secret")).parameters(provisioner_secret(&rig, "key")).create().await?;
    let remote = fixtures::original(&rig, "remote", &json!({"claim": {"metadata": {"namespace": far}}})).await?;
    let features = [
        ("snapshots", "get volumesnapshots", fixtures::snapshot(&rig, "nightly", &Value::Null).await?),
        ("attributes-classes", "get volumeattributesclasses", json!({"volumeAttributesClassName": rig.scoped("gold")})),
        ("secrets", "get secrets", json!({"storageClassName": rig.scoped("secret")})),
        ("cross-namespace", "list referencegrants", remote),
    ];
    let _sutler = hasty(&rig).arg("--feature-gates=CrossNamespaceVolumeDataSource=true").start().await?;

    for (feature, permission, spec) in features {
        let claim = rig.claim(feature).spec(spec).create().await?;
        rig.event(&claim, "ProvisioningFailed", &format!("missing permission to {permission}")).await?;
        rig.provision(&format!("beside-{feature}")).await?;
        rig.grant(&[feature]).await?;
        match feature {
            "cross-namespace" => rig.event(&claim, "ProvisioningFailed", "no ReferenceGrant").await.map(drop)?,
            _ => rig.bound(&claim).await.map(drop)?,
        }
    }
    Ok(())
}

#[tokio::test]
async fn each_missing_api_costs_only_its_feature_until_it_is_installed() -> Result<()> {
    let apiserver_args = vec![
        "--feature-gates=CrossNamespaceVolumeDataSource=true".into(),
        "--runtime-config=storage.k8s.io/v1/volumeattributesclasses=false".into(),
    ];
    let setup = Setup::new("absent").own_plane(PlaneOptions { apiserver_args, ..<_>::default() });
    let grants = ["snapshots", "cross-namespace", "attributes-classes"];
    let rig = setup.capabilities(CAPABILITIES).grants(&grants).start().await?;
    let _sutler = hasty(&rig).arg("--feature-gates=CrossNamespaceVolumeDataSource=true").start().await?;

    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "nightly"});
    let restore = rig.claim("restore").spec(json!({"dataSource": source})).create().await?;
    let remote = json!({"dataSourceRef": {"kind": "PersistentVolumeClaim", "namespace": "far", "name": "original"}});
    let remote = rig.claim("remote").spec(remote).create().await?;
    let tuned = rig.claim("tuned").spec(json!({"volumeAttributesClassName": "gold"})).create().await?;
    rig.event(&restore, "ProvisioningFailed", "VolumeSnapshot").await?;
    rig.event(&remote, "ProvisioningFailed", "referencegrants").await?;
    rig.event(&tuned, "ProvisioningFailed", "VolumeAttributesClass gold").await?;
    rig.provision("plain").await?;

    fixtures::define_optional_kinds(&rig.client).await?;
    fixtures::snapshot(&rig, "nightly", &Value::Null).await?;
    rig.bound(&restore).await.map(drop)
}
