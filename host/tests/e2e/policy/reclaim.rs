//! The `reclaim` hook: a volume goes only once policy has said so.

use sutler::objects::{DEFERRED_ANNOTATION, Timestamp};

use super::*;

const ROGUE: [&str; 1] = ["name: rogue, module: rogue"];

/// Provisions a claim, gives its PV `acts` for the rogue plugin, and deletes the claim.
async fn release(rig: &Rig, claim: &str, acts: &str) -> Result<PersistentVolume> {
    let name = rig.provision(claim).await?.name_any();
    let volume = rig.patch(&name, json!({"metadata": {"annotations": {"rogue": acts}}})).await?;
    rig.delete::<PersistentVolumeClaim>(claim).await?;
    Ok(volume)
}

#[tokio::test]
async fn a_kept_volume_becomes_retain() -> Result<()> {
    let (rig, _sidecar) = start("keep", &ROGUE).await?;
    let kept = release(&rig, "kept", "keep:under legal hold").await?;
    rig.event(&kept, "VolumeKept", "under legal hold").await?;
    assert_eq!(reclaim_policy(&rig.get(&kept.name_any()).await?), "Retain");

    rig.gone::<PersistentVolume>(&release(&rig, "plain", "").await?.name_any()).await?;
    rig.delete::<PersistentVolume>(&kept.name_any()).await?;
    rig.gone::<PersistentVolume>(&kept.name_any()).await?;
    assert_eq!(rig.driver.volume_names(), [kept.name_any()]);
    Ok(())
}

#[tokio::test]
async fn a_deferral_counts_from_its_start_across_a_restart() -> Result<()> {
    let (rig, sidecar) = start("defer", &ROGUE).await?;
    let volume = release(&rig, "data", "grace:3600").await?;
    let name = volume.name_any();
    rig.event(&volume, "VolumeDeleteDeferred", "in its grace period").await?;
    let mark =
        async || anyhow::Ok(rig.get::<PersistentVolume>(&name).await?.annotations()[DEFERRED_ANNOTATION].clone());
    let marked = mark().await?;

    sidecar.kill();
    let sidecar = sutler(&rig).policy().start().await?;
    sidecar.metric_until("sutler_policy_decisions_total", &[("verdict", "defer")], |count| count >= 1.).await?;
    assert_eq!((mark().await?, rig.driver.count(Rpc::Delete)), (marked.clone(), 0));

    let since: Timestamp = marked.split(' ').next().unwrap().parse()?;
    let due = Timestamp::now().as_second() + 3;
    let grace = format!("grace:{}", due - since.as_second());
    rig.patch::<PersistentVolume>(&name, json!({"metadata": {"annotations": {"rogue": grace}}})).await?;
    rig.driver.holds(0).await?;
    assert!(Timestamp::now().as_second() >= due);
    rig.gone::<PersistentVolume>(&name).await
}

#[tokio::test]
async fn a_fault_leaves_the_volume_until_the_policy_is_mended() -> Result<()> {
    let rig = prepare("stuck", &ROGUE).await?;
    let _sidecar =
        sutler(&rig).policy().args(&["--retry-interval-start=1h", "--retry-interval-max=1h"]).start().await?;
    let volume = release(&rig, "data", "panic:cannot tell").await?;
    assert_has(rig.event(&volume, "PolicyFault", "cannot tell").await?.message.unwrap(), "plugin rogue");
    assert_eq!(rig.driver.count(Rpc::Delete), 0);

    write(&rig, &["name: rogue, module: rogue, mode: shadow"]).await?;
    rig.gone::<PersistentVolume>(&volume.name_any()).await?;
    assert!(rig.driver.volume_names().is_empty());
    Ok(())
}
