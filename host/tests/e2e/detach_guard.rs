//! A disk that a healthy node has mounted is not detached from it.

use crate::disk::*;
use crate::harness::*;

/// Sets the node's lists of volumes, as the kubelet (in use) and the controller manager (attached) do.
async fn report(rig: &Rig, disk: &Disk<'_>, in_use: bool, attached: bool) -> Result<()> {
    let name = format!("kubernetes.io/csi/{}^{}", rig.driver.name(), disk.handle);
    let status = json!({
        "volumesInUse": in_use.then_some([&name]),
        "volumesAttached": attached.then(|| [json!({"name": name, "devicePath": ""})]),
    });
    rig.patch_status::<Node>(&disk.node, status).await.map(drop)
}

/// Attaches a disk that its node reports in use, deletes the attachment, and waits for the hold to show.
async fn held<'a>(rig: &'a Rig, name: &str, listed_as_attached: bool) -> Result<Disk<'a>> {
    let disk = Disk::new(rig, name).await?;
    report(rig, &disk, true, listed_as_attached).await?;
    disk.attach().await?;
    disk.withdraw().await?;
    disk.error("detachError").await?;
    assert!(disk.calls(Rpc::Unpublish).is_empty());
    Ok(disk)
}

#[tokio::test]
async fn a_disk_under_a_running_pod_is_held_until_it_is_unmounted() -> Result<()> {
    let rig = attacher_setup("held").start().await?;
    let launch = attacher(&rig).args(NO_RETRY).arg("--detach-hold-limit=1s");
    let sutler = launch.start().await?;
    let disk = held(&rig, "a", true).await?;

    let message = disk.error("detachError").await?["message"].to_string();
    assert!(message.contains("sutler.io/release") && message.contains("pods"), "{message}");
    rig.event(&rig.get::<VolumeAttachment>(&disk.attachment).await?, "DetachHeld", "sutler.io/release").await?;
    sutler.metric_until("sutler_detach_held", &[], |held| held == 1.0).await?;

    sutler.kill();
    let sutler = launch.start().await?;
    throughout(2 * QUIET, "the hold outlasts a restart and the limit", async || Ok(disk.is_published())).await?;
    report(&rig, &disk, false, true).await?;
    disk.detached().await?;
    sutler.metric_until("sutler_detach_held", &[], |held| held == 0.0).await
}

#[tokio::test]
async fn a_disk_that_is_only_in_use_is_held_up_to_the_limit() -> Result<()> {
    let rig = attacher_setup("limited").start().await?;
    let _sutler = attacher(&rig).args(NO_RETRY).arg("--detach-hold-limit=6s").start().await?;
    let before_deletion = Instant::now();
    let disk = held(&rig, "a", false).await?;
    disk.detached().await?;

    let waited = disk.calls(Rpc::Unpublish)[0].at - before_deletion;
    // The time of a deletion is recorded in whole seconds.
    assert!(waited >= Duration::from_secs(5), "it was held for only {waited:?}");
    Ok(())
}

#[tokio::test]
async fn a_hold_ends_at_once_for_an_unhealthy_node_or_on_release() -> Result<()> {
    let rig = attacher_setup("released").start().await?;
    let _sutler = attacher(&rig).args(NO_RETRY).start().await?;

    for (name, ready) in [("not-ready", "False"), ("silent", "Unknown")] {
        let disk = held(&rig, name, true).await?;
        rig.patch_status::<Node>(&disk.node, json!({"conditions": [{"type": "Ready", "status": ready}]})).await?;
        disk.detached().await?;
    }

    let disk = held(&rig, "gone", true).await?;
    rig.delete::<Node>(&disk.node).await?;
    disk.detached().await?;

    let disk = held(&rig, "tainted", true).await?;
    disk.mark_out_of_service().await?;
    disk.detached().await?;

    let disk = held(&rig, "annotated", true).await?;
    let release = json!({"metadata": {"annotations": {"sutler.io/release": "true"}}});
    rig.patch::<VolumeAttachment>(&disk.attachment, release).await?;
    disk.detached().await
}

#[tokio::test]
async fn a_detach_that_has_begun_is_not_held() -> Result<()> {
    let rig = attacher_setup("begun").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let _sutler = attacher(&rig).arg("--detach-hold-limit=1h").start().await?;
    disk.attach().await?;
    let failing = rig.driver.on(Rpc::Unpublish, Fault::fail(Code::Unavailable));
    disk.withdraw().await?;
    failing.caught(1).await?;

    // A pod comes back and wants the volume, which it can have only after this detach.
    report(&rig, &disk, true, false).await?;
    failing.caught(failing.hits() + 3).await?;
    failing.lift();
    disk.detached().await
}

#[tokio::test]
async fn without_the_permission_to_read_nodes_it_starts_only_with_the_guard_off() -> Result<()> {
    let rig = attacher_setup("unguarded").only_grants(&["attacher"]).start().await?;
    let refused = attacher(&rig).spawn()?;
    assert!(!refused.exited().await?.success());
    for word in ["nodes", "list", "watch", "--detach-guard=false"] {
        assert!(refused.log().contains(word), "the refusal does not say {word}");
    }

    let _sutler = attacher(&rig).arg("--detach-guard=false").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    report(&rig, &disk, true, true).await?;
    disk.attach().await?;
    disk.withdraw().await?;
    disk.detached().await
}
