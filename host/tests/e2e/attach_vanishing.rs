//! The API server looks for finalizers when a delete begins, and misses one that is added before it ends. An attachment
//! that vanishes so is still detached, whoever sees it go.

use crate::disk::*;
use crate::harness::*;

#[tokio::test]
async fn an_attachment_deleted_just_as_it_gets_its_finalizer_strands_no_disk() -> Result<()> {
    let rig = attacher_setup("vanishing").start().await?;
    let proxy = rig.proxy().await?;
    let _sutler = attacher(&rig).via(&proxy).start().await?;
    let mut vanished = 0;
    for n in 0..60 {
        let disk = Disk::new(&rig, &format!("d{n}")).await?;
        let held = proxy.on(|request| request.is("patch", "volumeattachments"), ApiFault::Hang);
        disk.request().await?;
        held.caught(1).await?;
        held.lift();
        tokio::time::sleep(Duration::from_micros(n % 6 * 600)).await;
        let outcome = rig.api::<VolumeAttachment>().delete(&disk.attachment, &Default::default()).await?;
        let unmarked =
            |seen: &VolumeAttachment| !seen.finalizers().is_empty() && seen.metadata.deletion_timestamp.is_none();
        vanished += usize::from(outcome.left().as_ref().is_some_and(unmarked));
        rig.gone::<VolumeAttachment>(&disk.attachment).await?;
    }
    println!("{vanished} attachments vanished with their finalizer on");
    let last = Disk::new(&rig, "last").await?;
    last.attach().await?;
    let stray = async || anyhow::Ok(rig.driver.ledger().publications().len() == 1);
    let clean = sutler_kit::eventually_within(Duration::from_secs(20), "no other disk is published", async || {
        Ok(stray().await?.then_some(()))
    });
    clean.await.with_context(|| format!("{:?}", rig.driver.ledger().publications()))
}

/// Removes an attachment as the end of such a delete does.
async fn vanish(rig: &Rig, attachment: &str) -> Result<()> {
    rig.plane.etcd.erase(&format!("volumeattachments/{attachment}")).await?;
    rig.gone::<VolumeAttachment>(attachment).await
}

async fn has_a_checkpoint(rig: &Rig) -> Result<()> {
    let has_one = |lease: &Lease| lease.annotations().contains_key("sutler.io/checkpoint");
    rig.wait_for(&rig.attacher_lease(), "has a checkpoint", has_one).await.map(drop)
}

#[tokio::test]
async fn an_attachment_that_vanishes_unseen_is_detached_by_the_next_leaders() -> Result<()> {
    let rig = attacher_setup("unseen").start().await?;
    let (disk, bystander) = (Disk::new(&rig, "a").await?, Disk::new(&rig, "b").await?);
    let launch = attacher(&rig).args(SHORT_LEASE);
    let (in_a, in_b) = (in_pod(&rig, "a", launch.clone())?, in_pod(&rig, "b", launch)?);
    let first = in_a.start().await?;
    disk.attach().await?;
    bystander.attach().await?;
    has_a_checkpoint(&rig).await?;
    first.kill();
    vanish(&rig, &disk.attachment).await?;

    // The second leader renews its Lease for a while and dies too, with the disk still on the node.
    let refused = rig.driver.on(Rpc::Unpublish, Fault::fail(Code::Unavailable));
    let second = in_a.start().await?;
    refused.caught(8).await?;
    second.kill();
    refused.lift();

    let _third = in_b.start().await?;
    until("the disk is off the node", async || Ok(!disk.is_published())).await?;
    assert!(bystander.is_published() && bystander.calls(Rpc::Unpublish).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_provisioner_elsewhere_waits_until_a_vanished_attachment_is_detached() -> Result<()> {
    let rig = Setup::new("vanish-delete").attaching().start().await?;
    let launch = hasty(&rig).args(SHORT_LEASE);
    let _attacher = in_pod(&rig, "a", launch.clone().arg("--roles=attacher"))?.start().await?;
    let provisioner = in_pod(&rig, "b", launch)?;
    let witness = provisioner.start().await?;
    let volume = rig.provision("data").await?;
    let attachment = rig.attachment(&volume.name_any(), &rig.add_node("a", "east").await?).create().await?;
    rig.attached(&attachment).await?;
    has_a_checkpoint(&rig).await?;

    let refused = rig.driver.on(Rpc::Unpublish, Fault::fail(Code::Unavailable));
    vanish(&rig, &attachment.name_any()).await?;
    rig.delete::<PersistentVolumeClaim>("data").await?;
    rig.event(&volume, "VolumeFailedDelete", "still attached").await?;

    // Its successor never saw the attachment.
    witness.kill();
    let successor = provisioner.start().await?;
    successor.logged("still attached").await?;
    assert_eq!(rig.driver.count(Rpc::Delete), 0);

    refused.lift();
    nothing_is_left(&rig).await?;
    assert_eq!(rig.driver.count(Rpc::Delete), 1);
    Ok(())
}
