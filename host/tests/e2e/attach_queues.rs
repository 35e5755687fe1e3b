//! The attacher neither starves its own work nor floods the driver.

use sutler_kit::csi::ListVolumesResponse;

use crate::disk::*;
use crate::harness::*;

/// Makes `count` volumes and attaches them all to one node.
async fn attach_many(rig: &Rig, prefix: &str, count: usize) -> Result<Vec<VolumeAttachment>> {
    let node = rig.add_node(prefix, "east").await?;
    in_parallel((0..count).map(async |n| {
        let volume = rig.scoped(&format!("{prefix}-{n}"));
        rig.seed_volume(&volume).await?;
        rig.attached(&rig.attachment(&volume, &node).create().await?).await
    }))
    .await
}

#[tokio::test]
async fn five_hundred_hanging_detaches_do_not_delay_new_attaches() -> Result<()> {
    let rig = attacher_setup("hanging").own_plane(PlaneOptions::bare()).start().await?;
    // No detach ends, even by its deadline, so an attach that waited for one would never be served.
    let sutler = sutler(&rig).args(&["--roles=attacher", "--timeout=1h"]).start().await?;
    attach_many(&rig, "old", 500).await?;
    let hanging = rig.driver.on(Rpc::Unpublish, Fault::Hang);
    rig.delete_all::<VolumeAttachment>().await?;
    let detach = [("operation", "detach")];
    sutler.metric_until("sutler_queue_depth", &detach, |depth| depth + hanging.hits() as f64 >= 500.0).await?;
    sutler.metric_until("sutler_queue_oldest_seconds", &detach, |age| age > 0.0).await?;

    let start = Instant::now();
    attach_many(&rig, "new", 10).await?;
    measured("10 attaches behind 500 hanging detaches", start.elapsed());
    sutler.metric_until("sutler_queue_depth", &[("operation", "attach")], |depth| depth == 0.0).await?;
    hanging.lift();
    until("only the new ones are attached", async || Ok(rig.driver.ledger().publications().len() == 10)).await
}

#[tokio::test]
async fn its_own_writes_never_defeat_the_backoff() -> Result<()> {
    let rig = attacher_setup("own-writes").start().await?;
    let (attaching, detaching) = (Disk::new(&rig, "a").await?, Disk::new(&rig, "b").await?);
    let _sutler = attacher(&rig).args(NO_RETRY).start().await?;
    detaching.attach().await?;
    rig.driver.script(|call| call.is_effect().then(|| Fault::fail(Code::Internal)));

    attaching.request().await?;
    detaching.withdraw().await?;
    attaching.error("attachError").await?;
    detaching.error("detachError").await?;
    let calls = || (attaching.calls(Rpc::Publish).len(), detaching.calls(Rpc::Unpublish).len());
    throughout(QUIET, "each was tried once", async || Ok(calls() == (1, 1))).await
}

#[tokio::test]
async fn its_own_writes_repeat_no_call_when_they_are_seen_late() -> Result<()> {
    let rig = attacher_setup("own-echo").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let proxy = rig.proxy().await?;
    let _sutler = attacher(&rig).via(&proxy).start().await?;

    let slow = proxy.on(|request| request.is("patch", "volumeattachments"), ApiFault::Hang);
    let attachment = disk.request().await?;
    slow.caught(1).await?;
    proxy.lag("volumeattachments");
    slow.lift();
    rig.attached(&attachment).await?;
    proxy.catch_up();

    let slow = rig.driver.on(Rpc::Unpublish, Fault::Hang);
    disk.withdraw().await?;
    slow.caught(1).await?;
    proxy.lag("volumeattachments");
    slow.lift();
    disk.detached().await?;
    // A change to the node wakes its attachments, and this one still looks undone.
    disk.replace_node().await?;
    let calls = || (rig.driver.count(Rpc::Publish), rig.driver.count(Rpc::Unpublish));
    throughout(QUIET, "each call was made once", async || Ok(calls() == (1, 1))).await
}

#[tokio::test]
async fn an_empty_or_broken_listing_causes_no_flood() -> Result<()> {
    const ATTACHED: usize = 40;
    const PASSES: usize = 8;
    let listing = [Capability::ListVolumes, Capability::ListVolumesPublishedNodes];
    let rig = attacher_setup("listing").capabilities(&listing).start().await?;
    let _sutler = attacher(&rig).arg("--reconcile-sync=200ms").start().await?;
    attach_many(&rig, "disk", ATTACHED).await?;
    let answer = |entries, token: &str| {
        Fault::Answer(Reply::List(ListVolumesResponse { entries, next_token: token.to_owned() }))
    };

    for fault in [
        Fault::fail(Code::Internal),
        answer(Vec::new(), ""),
        answer(vec![Default::default(); ATTACHED], ""),
        answer(Vec::new(), "the-same-page-for-ever"),
    ] {
        let (before, start) = (rig.driver.count(Rpc::Publish), Instant::now());
        let broken = rig.driver.on(Rpc::List, fault.clone());
        until("several passes went by", async || Ok(broken.hits() >= PASSES && start.elapsed() > QUIET)).await?;
        broken.lift();
        let (repeats, passes) = (rig.driver.count(Rpc::Publish) - before, start.elapsed().as_millis() / 200 + 1);
        assert!(repeats <= ATTACHED, "{repeats} publishes followed {fault:?}");
        assert!(broken.hits() as u128 <= 3 * passes, "{} listings followed {fault:?}", broken.hits());
    }
    Ok(())
}

#[tokio::test]
async fn a_csinode_or_pv_that_arrives_late_wakes_its_attachment() -> Result<()> {
    let rig = attacher_setup("late").start().await?;
    let (no_node, no_volume) = (Disk::new(&rig, "a").await?, Disk::new(&rig, "b").await?);
    rig.delete::<CSINode>(&no_node.node).await?;
    rig.remove::<PersistentVolume>(&no_volume.volume).await?;
    let _sutler = attacher(&rig).args(NO_RETRY).start().await?;

    let waiting = no_node.request().await?;
    no_node.error("attachError").await?;
    rig.csi_node(&no_node.node, &no_node.node_id).create().await?;
    rig.attached(&waiting).await?;

    let waiting = no_volume.request().await?;
    no_volume.error("attachError").await?;
    rig.static_volume(&no_volume.volume, &no_volume.handle).create().await?;
    rig.attached(&waiting).await.map(drop)
}
