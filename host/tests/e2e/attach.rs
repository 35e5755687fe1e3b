//! The attacher does what the stock one does: the same requests, finalizers and status.

use crate::disk::*;
use crate::harness::*;

fn finalizer(rig: &Rig) -> String {
    format!("external-attacher/{}", rig.provisioner_lease())
}

#[tokio::test]
async fn an_attachment_gets_the_stock_requests_finalizers_and_status() -> Result<()> {
    let rig =
        attacher_setup("attach").capabilities(&[Capability::PublishReadonly]).grants(&["secrets"]).start().await?;
    rig.secret("login", json!({"password": "open"})).create().await?;
    let (node, name) = (rig.add_node("a", "east").await?, rig.scoped("disk"));
    let handle = rig.driver.ledger().seed("disk")?;
    let csi = json!({
        "readOnly": true,
        "volumeAttributes": {"shelf": "7"},
        "controllerPublishSecretRef": {"namespace": rig.name, "name": "login"},
    });
    rig.static_volume(&name, &handle).spec(json!({"csi": csi, "mountOptions": ["noatime"]})).create().await?;
    let _sutler = attacher(&rig).args(&["--leader-election", "--default-fstype=xfs"]).start().await?;

    let attachment = rig.attached(&rig.attachment(&name, &node).create().await?).await?;
    let (node_id, secrets) = (format!("id-{node}"), json!({"password": "open"}));
    let capability = json!({
        "access_mode": {"mode": 1},
        "access_type": {"Mount": {"fs_type": "xfs", "mount_flags": ["noatime"]}},
    });
    let publish = json!({"Publish": {
        "volume_id": handle, "node_id": node_id, "volume_capability": capability,
        "readonly": true, "secrets": secrets, "volume_context": {"shelf": "7"},
    }});
    assert_eq!(json!(*rig.driver.calls(Rpc::Publish)[0].request), publish);
    assert_eq!(
        json!(attachment.status),
        json!({"attached": true, "attachmentMetadata": {"device": "/dev/vol-000001"}})
    );
    assert_eq!(attachment.finalizers(), [finalizer(&rig)]);
    assert_eq!(attachment.annotations()["csi.alpha.kubernetes.io/node-id"], node_id);
    assert!(rig.holder(&rig.attacher_lease()).await?.is_some());

    rig.delete::<PersistentVolume>(&name).await?;
    let pinned = async || Ok(rig.get::<PersistentVolume>(&name).await?.finalizers().contains(&finalizer(&rig)));
    throughout(QUIET, "the PV outlives its attachment", pinned).await?;
    rig.remove::<VolumeAttachment>(&attachment.name_any()).await?;
    let unpublish = json!({"Unpublish": {"volume_id": handle, "node_id": node_id, "secrets": secrets}});
    assert_eq!(json!(*rig.driver.calls(Rpc::Unpublish)[0].request), unpublish);
    rig.gone::<PersistentVolume>(&name).await
}

#[tokio::test]
async fn failures_show_in_the_status_and_are_retried() -> Result<()> {
    let rig = attacher_setup("attach-errors").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let proxy = rig.proxy().await?;
    let _sutler = attacher(&rig).via(&proxy).start().await?;

    let full = rig.driver.on(Rpc::Publish, Fault::Fail(Code::ResourceExhausted, "no free slot".into()));
    let attachment = disk.request().await?;
    let error = disk.error("attachError").await?;
    assert_eq!(error["message"], "rpc error: code = ResourceExhausted desc = no free slot");
    // The API server stores the code only behind a feature gate, so it is looked for in the request.
    let written = proxy.requests(|request| request.is("patch", "volumeattachments/status"));
    assert_eq!(written[0].json()["status"]["attachError"]["errorCode"], 8);
    assert!(error["time"].is_string());
    full.lift();
    assert_eq!(json!(rig.attached(&attachment).await?.status)["attachError"], Value::Null);

    let lost = rig.driver.on(Rpc::Unpublish, Fault::Fail(Code::NotFound, "no such node".into()));
    disk.withdraw().await?;
    assert_eq!(disk.error("detachError").await?["message"], "rpc error: code = NotFound desc = no such node");
    lost.lift();
    disk.detached().await
}

#[tokio::test]
async fn a_pv_that_is_being_deleted_is_not_attached() -> Result<()> {
    let rig = attacher_setup("terminating").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    rig.patch::<PersistentVolume>(&disk.volume, json!({"metadata": {"finalizers": ["example.com/hold"]}})).await?;
    rig.delete::<PersistentVolume>(&disk.volume).await?;
    let _sutler = attacher(&rig).start().await?;

    disk.request().await?;
    assert!(disk.error("attachError").await?["message"].to_string().contains("delet"));
    assert_eq!(rig.driver.count(Rpc::Publish), 0);
    Ok(())
}

#[tokio::test]
async fn an_inline_volume_is_attached_without_a_pv() -> Result<()> {
    let rig = attacher_setup("inline").start().await?;
    let node = rig.add_node("a", "east").await?;
    let handle = rig.driver.ledger().seed("inline")?;
    let _sutler = attacher(&rig).start().await?;

    let inline =
        json!({"accessModes": ["ReadWriteOnce"], "csi": {"driver": rig.driver.name(), "volumeHandle": handle}});
    let source = json!({"source": {"persistentVolumeName": null, "inlineVolumeSpec": inline}});
    let attachment = rig.attached(&rig.attachment("inline", &node).spec(source).create().await?).await?;
    assert_eq!(rig.driver.ledger().publications(), [(handle, format!("id-{node}"))]);
    rig.remove::<VolumeAttachment>(&attachment.name_any()).await?;
    assert!(rig.driver.ledger().publications().is_empty());
    Ok(())
}

#[tokio::test]
async fn for_a_driver_that_does_not_attach_attachments_are_only_marked() -> Result<()> {
    let rig = Setup::new("trivial").only_grants(&["attacher"]).start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let _sutler = attacher(&rig).start().await?;

    assert!(disk.attach().await?.finalizers().is_empty());
    assert!(!rig.get::<PersistentVolume>(&disk.volume).await?.finalizers().contains(&finalizer(&rig)));
    assert_eq!(rig.driver.count(Rpc::Publish), 0);
    Ok(())
}

#[tokio::test]
async fn an_attachment_that_the_backend_has_lost_is_published_again() -> Result<()> {
    let listing = [Capability::ListVolumes, Capability::ListVolumesPublishedNodes];
    let rig = attacher_setup("reconcile").capabilities(&listing).start().await?;
    let disks = [Disk::new(&rig, "a").await?, Disk::new(&rig, "b").await?, Disk::new(&rig, "c").await?];
    let _sutler = attacher(&rig).args(&["--reconcile-sync=300ms", "--max-entries=2"]).start().await?;
    in_parallel(disks.iter().map(Disk::attach)).await?;

    // This one is on the second page.
    rig.driver.ledger().volumes.get_mut(&disks[2].handle).context("no volume")?.nodes.clear();
    until("it is published again", async || Ok(disks[2].is_published())).await?;
    rig.driver.called(Rpc::List, rig.driver.count(Rpc::List) + 6).await?;
    assert_eq!(disks.each_ref().map(|disk| disk.calls(Rpc::Publish).len()), [1, 1, 2]);
    assert!(rig.driver.calls(Rpc::List).iter().all(|call| json!(*call.request)["List"]["max_entries"] == 2));
    Ok(())
}

#[tokio::test]
async fn an_unpublish_goes_to_the_node_id_that_was_published_to() -> Result<()> {
    let rig = attacher_setup("replaced").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let sutler = attacher(&rig).start().await?;
    disk.attach().await?;
    sutler.kill();

    disk.replace_node().await?;
    disk.withdraw().await?;
    let _sutler = attacher(&rig).start().await?;
    disk.detached().await?;
    assert!(disk.calls(Rpc::Unpublish).iter().all(|call| call.node() == disk.node_id));
    Ok(())
}

#[tokio::test]
async fn a_node_replaced_during_an_uncertain_attach_strands_no_disk() -> Result<()> {
    let rig = attacher_setup("replaced-early").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let unknown = rig.driver.on(Rpc::Publish, Fault::fail_after(Code::DeadlineExceeded));
    let _sutler = attacher(&rig).start().await?;
    disk.request().await?;
    until("the disk is on the old node", async || Ok(disk.is_published())).await?;

    disk.replace_node().await?;
    unknown.caught(unknown.hits() + 3).await?;
    unknown.lift();
    disk.withdraw().await?;
    disk.detached().await?;
    assert!(rig.driver.ledger().publications().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_volume_is_not_deleted_before_its_last_detach() -> Result<()> {
    let rig = Setup::new("last-detach").attaching().start().await?;
    let _sutler = hasty(&rig).arg("--roles=provisioner,attacher").start().await?;
    let claim = rig.claim("data").spec(json!({"accessModes": ["ReadWriteMany"]})).create().await?;
    let volume = rig.bound(&claim).await?.name_any();
    let mut attachments = Vec::new();
    for node in ["a", "b"] {
        attachments
            .push(rig.attached(&rig.attachment(&volume, &rig.add_node(node, "east").await?).create().await?).await?);
    }

    rig.delete::<PersistentVolumeClaim>("data").await?;
    rig.released(&volume).await?;
    rig.remove::<VolumeAttachment>(&attachments[0].name_any()).await?;
    let slow = rig.driver.on(Rpc::Unpublish, Fault::Hang);
    rig.delete::<VolumeAttachment>(&attachments[1].name_any()).await?;
    slow.caught(1).await?;
    throughout(QUIET, "the delete waits", async || Ok(rig.driver.count(Rpc::Delete) == 0)).await?;
    slow.lift();
    nothing_is_left(&rig).await
}
