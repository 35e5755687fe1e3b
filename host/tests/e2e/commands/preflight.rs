//! `sutler preflight`, both ways.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::CSIDriver;

use super::*;

#[tokio::test]
async fn swap_in_names_missing_permissions_and_in_tree_volumes() -> Result<()> {
    let setup = Setup::new("swap-in").only_grants(&["provisioner"]);
    let rig = setup.driver(|driver| driver.name = "cinder.csi.openstack.org".into()).start().await?;
    let desk = Desk::on(&rig)?;
    let check = format!("preflight swap-in -n {} --driver {}", rig.name, rig.driver.name());
    desk.sutler(&format!("{check}x")).await?.exits(2).says(&["no CSIDriver or StorageClass"]);
    desk.sutler(&check).await?.exits(2).says(&["give --service-account"]);
    desk.sutler(&format!("{check} --service-account none")).await?.exits(2).says(&["no service account none"]);

    let pod = json!({"serviceAccountName": "sidecar", "containers": [{"name": "a", "image": "example.com/csi-provisioner:v6"}]});
    rig.draft::<Pod>("controller").spec(pod).create().await?;
    rig.draft::<CSIDriver>(rig.driver.name()).spec(json!({"attachRequired": true})).create().await?;
    set_parameters(&rig, provisioner_secret(&rig, "login")).await?;
    desk.sutler(&check).await?.exits(1).says(&[
        &format!("ok       Permissions of {}/sidecar to provision", rig.name),
        &format!("update leases.coordination.k8s.io in namespace {}", rig.name),
        "patch volumeattachments/status.storage.k8s.io",
        "get secrets named login",
        "watch nodes",
        "NOT safe",
    ]);
    rig.grant(&["leases", "attacher", "secrets"]).await?;
    desk.sutler(&check).await?.exits(1).says(&["list nodes"]);
    desk.sutler(&format!("{check} --detach-guard=false")).await?.exits(0);
    rig.grant(&["detach-guard"]).await?;

    let reads = ["get volumesnapshotcontents", "get volumeattributesclasses"];
    let before = desk.sutler(&check).await?.exits(0).out;
    assert!(!reads.iter().any(|read| before.contains(read)), "{before}");
    let snapshot = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "nightly"});
    rig.claim("restored").spec(json!({"dataSource": snapshot, "volumeAttributesClassName": "gold"})).create().await?;
    desk.sutler(&check).await?.exits(0).says(&reads);
    rig.grant(&["snapshots", "attributes-classes"]).await?;
    let passed = format!("ok       Permissions of {}/sidecar to restore snapshots", rig.name);
    desk.sutler(&check).await?.exits(0).says(&[&passed]);

    let old = rig.scoped("old");
    rig.class(&old).with(json!({"provisioner": "kubernetes.io/cinder"})).create().await?;
    desk.sutler(&check).await?.exits(0).says(&["warning  In-tree classes", "list namespaces", "It is safe to swap in"]);
    rig.static_volume(&old, "").spec(json!({"csi": null, "cinder": {"volumeID": "a"}})).create().await?;
    rig.claim("waiting").class(&old).create().await?;
    let report = desk.sutler(&format!("{check} -o json")).await?.exits(1).json()?;
    let blockers: Vec<_> =
        report["findings"].as_array().into_iter().flatten().filter(|f| f["level"] == "blocker").collect();
    assert_eq!(blockers.len(), 1, "{report}");
    assert_eq!(blockers[0]["objects"], json!([format!("PV {old}"), format!("claim {}/waiting", rig.name)]));
    Ok(())
}

#[tokio::test]
async fn rollback_waits_for_the_journal_bindings_and_deferred_deletions() -> Result<()> {
    let rig = Setup::new("rollback").grants(&["policy"]).start().await?;
    let desk = Desk::on(&rig)?;
    let check = format!("preflight rollback -n {} --driver {}", rig.name, rig.driver.name());
    desk.sutler(&check).await?.exits(2).says(&["found no journal"]);

    let policy = "plugins: [{name: keep, module: retention.wasm, settings: {gracePeriod: 1h}}]";
    rig.set_policy(policy, &[("retention.wasm", &sutler_kit::plugins::component("retention")?)]).await?;
    let sidecar = hasty(&rig).policy().start().await?;
    let deferred = rig.provision("old").await?;
    rig.remove::<PersistentVolumeClaim>("old").await?;
    rig.event(&deferred, "VolumeDeleteDeferred", "").await?;
    let stuck = rig.driver.on(Rpc::Create, Fault::fail(Code::Unavailable));
    let open = rig.claim("open").create().await?;
    stuck.caught(1).await?;
    desk.sutler(&check).await?.exits(1).says(&[
        "BLOCKER  Open journal entries",
        &format!("claim {}/open", rig.name),
        &format!("BLOCKER  Deferred deletions\n           {}", deferred.name_any()),
        "warning  Draining",
    ]);

    sidecar.kill();
    stuck.lift();
    let _draining = hasty(&rig).policy().arg("--drain").start().await?;
    rig.bound(&open).await?;
    journal_is_empty(&rig).await?;
    rig.patch::<PersistentVolume>(&deferred.name_any(), json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}))
        .await?;
    desk.sutler(&check).await?.exits(0).says(&["ok       Draining", "It is safe to roll back"]);
    Ok(())
}

#[tokio::test]
async fn rollback_waits_until_a_volume_that_a_plugin_named_is_bound() -> Result<()> {
    // With no controller manager, nothing binds.
    let rig = Setup::new("unbound").own_plane(PlaneOptions::bare()).grants(&["policy"]).start().await?;
    rig.set_naming_policy("{claim}").await?;
    let _sutler = sutler(&rig).policy().start().await?;
    rig.claim("data").create().await?;
    let name = rig.has_volumes(1).await?[0].name_any();
    journal_is_empty(&rig).await?;
    let (desk, check) = (Desk::on(&rig)?, format!("preflight rollback --driver {}", rig.driver.name()));
    desk.sutler(&check).await?.exits(1).says(&["BLOCKER  PVs that a plugin named", &name]);
    rig.patch_status::<PersistentVolume>(&name, json!({"phase": "Bound"})).await?;
    desk.sutler(&check).await?.exits(0);
    Ok(())
}
