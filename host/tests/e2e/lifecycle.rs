//! A volume's ordinary life: claimed, bound, released and deleted.

use crate::harness::*;

const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";

#[tokio::test]
async fn a_claim_is_bound_and_its_deletion_empties_the_backend() -> Result<()> {
    let rig = Rig::new("life").await?;
    let _sutler = sutler(&rig).arg("--leader-election").start().await?;

    let volume = rig.provision("data").await?;
    assert_eq!(rig.driver.volume_names(), [volume.name_any()]);

    rig.delete::<PersistentVolumeClaim>("data").await?;
    nothing_is_left(&rig).await?;
    assert_eq!((rig.driver.count(Rpc::Create), rig.driver.count(Rpc::Delete)), (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_volume_has_the_stock_fields_finalizer_and_event() -> Result<()> {
    let rig = Rig::new("fields").await?;
    let class = rig.class(&rig.scoped("fast")).parameters(json!({"tier": "fast", "csi.storage.k8s.io/fstype": "xfs"}));
    let class = class.with(json!({"mountOptions": ["noatime"]})).create().await?.name_any();
    let _sutler = sutler(&rig).start().await?;

    let claim = rig.claim("data").class(&class).size("1536Mi").create().await?;
    let volume = rig.bound(&claim).await?;
    let name = format!("pvc-{}", claim.uid().context("no UID")?);
    assert_eq!(volume.name_any(), name);
    assert!(volume.finalizers().contains(&FINALIZER.to_owned()));
    for (key, value) in [
        ("pv.kubernetes.io/provisioned-by", rig.driver.name()),
        ("volume.kubernetes.io/provisioner-deletion-secret-name", ""),
        ("volume.kubernetes.io/provisioner-deletion-secret-namespace", ""),
    ] {
        assert_eq!(volume.annotations().get(key).map(String::as_str), Some(value), "{key}");
    }

    let mut spec = json!(volume.spec);
    let identity = spec["csi"]["volumeAttributes"]["storage.kubernetes.io/csiProvisionerIdentity"].take();
    assert!(identity.as_str().is_some_and(|identity| identity.ends_with(rig.driver.name())), "{identity}");
    assert!(spec["claimRef"]["resourceVersion"].take().is_string());
    let expected = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1536Mi"},
        "claimRef": {
            "apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "namespace": rig.name, "name": "data", "uid": claim.uid(), "resourceVersion": null,
        },
        "csi": {
            "driver": rig.driver.name(), "fsType": "xfs", "volumeHandle": "vol-000001",
            "volumeAttributes": {"tier": "fast", "storage.kubernetes.io/csiProvisionerIdentity": null},
        },
        "mountOptions": ["noatime"],
        "persistentVolumeReclaimPolicy": "Delete",
        "storageClassName": class,
        "volumeMode": "Filesystem",
    });
    assert_eq!(spec, expected);
    rig.event(&claim, "ProvisioningSucceeded", &name).await?;
    Ok(())
}

#[tokio::test]
async fn slow_and_failed_calls_are_told_in_the_stock_events() -> Result<()> {
    let rig = Rig::new("events").await?;
    let _sutler = hasty(&rig).start().await?;

    let broken = rig.driver.on(Rpc::Create, Fault::Fail(Code::Internal, "the array is on fire".into()));
    let claim = rig.claim("data").create().await?;
    let failed = rig.event(&claim, "ProvisioningFailed", "the array is on fire").await?;
    assert_eq!(failed.type_.as_deref(), Some("Warning"));
    rig.event(&claim, "Provisioning", "").await?;
    broken.lift();
    let volume = rig.bound(&claim).await?;

    let broken = rig.driver.on(Rpc::Delete, Fault::Fail(Code::NotFound, "no such shelf".into()));
    rig.delete::<PersistentVolumeClaim>("data").await?;
    rig.event(&volume, "VolumeFailedDelete", "no such shelf").await?;
    broken.lift();
    nothing_is_left(&rig).await
}

#[tokio::test]
async fn a_pv_deleted_before_its_claim_still_loses_its_volume() -> Result<()> {
    let rig = Rig::new("pv-first").await?;
    let _sutler = hasty(&rig).start().await?;
    let volume = rig.provision("data").await?;

    rig.delete::<PersistentVolume>(&volume.name_any()).await?;
    throughout(QUIET, "a bound volume is kept", async || Ok(rig.driver.count(Rpc::Delete) == 0)).await?;
    rig.delete::<PersistentVolumeClaim>("data").await?;
    nothing_is_left(&rig).await
}

#[tokio::test]
async fn a_retained_volume_is_never_deleted() -> Result<()> {
    let rig = Rig::new("retain").await?;
    let class = rig.class(&rig.scoped("keep")).with(json!({"reclaimPolicy": "Retain"})).create().await?.name_any();
    let _sutler = hasty(&rig).start().await?;
    let claim_first = rig.bound(&rig.claim("claim-first").class(&class).create().await?).await?.name_any();
    let pv_first = rig.bound(&rig.claim("pv-first").class(&class).create().await?).await?.name_any();
    let edited = rig.provision("edited").await?.name_any();
    rig.patch::<PersistentVolume>(&edited, json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}})).await?;

    rig.delete::<PersistentVolume>(&pv_first).await?;
    rig.delete_all::<PersistentVolumeClaim>().await?;
    for name in [claim_first, edited] {
        rig.released(&name).await?;
        rig.delete::<PersistentVolume>(&name).await?;
    }
    rig.has_volumes(0).await?;
    assert_eq!((rig.driver.count(Rpc::Delete), rig.driver.volume_names().len()), (0, 3));
    Ok(())
}

#[tokio::test]
async fn the_finalizers_of_others_are_untouched() -> Result<()> {
    const THEIRS: &str = "example.com/backup";
    let rig = Setup::new("finalizers").attaching().start().await?;
    let proxy = rig.proxy().await?;
    let _sutler = hasty(&rig).via(&proxy).arg("--roles=provisioner,attacher").start().await?;
    let volume = rig.provision("data").await?;
    let attachment = rig.attachment(&volume.name_any(), &rig.add_node("a", "east").await?).create().await?;
    rig.attached(&attachment).await?;

    add_finalizer::<VolumeAttachment>(&rig, &attachment.name_any(), THEIRS).await?;
    rig.delete::<VolumeAttachment>(&attachment.name_any()).await?;
    let only_theirs = |now: &VolumeAttachment| now.finalizers() == [THEIRS];
    rig.wait_for(&attachment.name_any(), "has only their finalizer", only_theirs).await?;
    rig.patch::<VolumeAttachment>(&attachment.name_any(), json!({"metadata": {"finalizers": null}})).await?;

    // This one is added while the sidecar's own write is on its way, so that write knows nothing of it.
    let held = proxy.on(|request| request.is_write() && request.resource == "persistentvolumes", ApiFault::Hang);
    rig.delete::<PersistentVolumeClaim>("data").await?;
    held.caught(1).await?;
    add_finalizer::<PersistentVolume>(&rig, &volume.name_any(), THEIRS).await?;
    held.lift();
    let only_theirs =
        |now: &PersistentVolume| now.metadata.deletion_timestamp.is_some() && now.finalizers() == [THEIRS];
    rig.wait_for(&volume.name_any(), "has only their finalizer", only_theirs).await?;
    assert!(rig.driver.volume_names().is_empty());
    Ok(())
}

/// Puts a finalizer first, which also moves the others.
async fn add_finalizer<K: sutler_kit::Object>(rig: &Rig, name: &str, finalizer: &str) -> Result<()> {
    let finalizers = [&[finalizer.to_owned()], rig.get::<K>(name).await?.finalizers()].concat();
    rig.patch::<K>(name, json!({"metadata": {"finalizers": finalizers}})).await.map(drop)
}

#[tokio::test]
async fn the_claims_and_volumes_of_another_driver_are_left_alone() -> Result<()> {
    let (rig, other) = (Rig::new("mine").await?, Rig::new("theirs").await?);
    let theirs = hasty(&other).start().await?;
    let released = other.provision("old").await?.name_any();
    drop(theirs);
    other.delete::<PersistentVolumeClaim>("old").await?;
    other.released(&released).await?;
    other.claim("new").create().await?;

    let _sutler = hasty(&rig).start().await?;
    let volume = rig.provision("data").await?;
    assert_eq!(rig.driver.volume_names(), [volume.name_any()]);
    assert_eq!(rig.driver.count(Rpc::Delete), 0);
    assert!(other.get::<PersistentVolume>(&released).await?.metadata.deletion_timestamp.is_none());
    Ok(())
}
