//! A cache that lags behind the API server never causes a call that the truth would not.

use sutler_kit::Proxy;

use crate::harness::*;

async fn behind_proxy(label: &str) -> Result<(Rig, Proxy, Sidecar)> {
    let rig = Rig::new(label).await?;
    let proxy = rig.proxy().await?;
    let sutler = hasty(&rig).via(&proxy).start().await?;
    Ok((rig, proxy, sutler))
}

/// Returns a PV that the sidecar has seen Released, and keeps failing to delete until the rule is lifted.
///
/// The failure is in reading the PV, so that no delete is in flight while the test changes it.
async fn about_to_be_deleted(rig: &Rig, proxy: &Proxy) -> Result<(PersistentVolume, sutler_kit::Rule)> {
    let volume = rig.provision("data").await?;
    let unreadable = proxy.on(|request| request.is("get", "persistentvolumes"), ApiFault::Refuse(500));
    rig.delete::<PersistentVolumeClaim>("data").await?;
    unreadable.caught(1).await?;
    proxy.lag("persistentvolumes");
    Ok((volume, unreadable))
}

async fn no_delete_follows(rig: &Rig) -> Result<()> {
    throughout(QUIET, "no volume is deleted", async || Ok(rig.driver.count(Rpc::Delete) == 0)).await
}

#[tokio::test]
async fn a_claim_that_still_looks_pending_gets_no_second_volume_after_the_first_is_deleted() -> Result<()> {
    let (rig, proxy, _sutler) = behind_proxy("lag-claim").await?;
    let slow = rig.driver.on(Rpc::Create, Fault::Hang);
    let claim = rig.claim("data").create().await?;
    slow.caught(1).await?;
    proxy.lag("persistentvolumeclaims");
    // An edit from before the binding, which the sidecar hears of only after the delete.
    rig.patch::<PersistentVolumeClaim>("data", json!({"metadata": {"labels": {"edited": "yes"}}})).await?;
    slow.lift();
    rig.bound(&claim).await?;
    rig.delete::<PersistentVolumeClaim>("data").await?;
    nothing_is_left(&rig).await?;

    // A new class wakes the claims that name it.
    set_parameters(&rig, json!({"edited": "yes"})).await?;
    let one_create = async || Ok(rig.driver.count(Rpc::Create) == 1);
    throughout(QUIET, "there is one create", one_create).await?;
    proxy.catch_up();
    throughout(QUIET, "there is still one create", one_create).await
}

#[tokio::test]
async fn a_pv_that_is_not_cached_yet_is_not_made_again() -> Result<()> {
    let (rig, proxy, _sutler) = behind_proxy("lag-new-pv").await?;
    proxy.lag("persistentvolumes");
    let slow = rig.driver.on(Rpc::Create, Fault::Hang);
    let claim = rig.claim("data").create().await?;
    slow.caught(1).await?;
    proxy.lag("persistentvolumeclaims");
    slow.lift();
    rig.bound(&claim).await?;

    set_parameters(&rig, json!({"edited": "yes"})).await?;
    throughout(QUIET, "there is one create", async || Ok(rig.driver.count(Rpc::Create) == 1)).await
}

#[tokio::test]
async fn a_pv_that_is_still_cached_is_not_deleted_twice() -> Result<()> {
    let (rig, proxy, _sutler) = behind_proxy("lag-delete").await?;
    let volume = rig.provision("data").await?.name_any();
    let slow = rig.driver.on(Rpc::Delete, Fault::Hang);
    rig.delete::<PersistentVolumeClaim>("data").await?;
    slow.caught(1).await?;
    proxy.lag("persistentvolumes");
    rig.patch::<PersistentVolume>(&volume, json!({"metadata": {"labels": {"edited": "yes"}}})).await?;
    slow.lift();
    rig.gone::<PersistentVolume>(&volume).await?;

    proxy.catch_up();
    throughout(QUIET, "there is one delete", async || Ok(rig.driver.count(Rpc::Delete) == 1)).await
}

#[tokio::test]
async fn a_pv_that_was_just_set_to_retain_is_kept() -> Result<()> {
    let (rig, proxy, _sutler) = behind_proxy("lag-retain").await?;
    let (volume, unreadable) = about_to_be_deleted(&rig, &proxy).await?;
    let retain = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
    rig.patch::<PersistentVolume>(&volume.name_any(), retain).await?;
    unreadable.lift();

    no_delete_follows(&rig).await?;
    assert!(rig.get::<PersistentVolume>(&volume.name_any()).await?.metadata.deletion_timestamp.is_none());
    Ok(())
}

/// In a backlog the PVs are not read one by one.
#[tokio::test]
async fn a_pv_that_was_set_to_retain_in_a_backlog_is_kept() -> Result<()> {
    const VOLUMES: usize = 40;
    let (rig, proxy, sutler) = behind_proxy("lag-backlog").await?;
    let claims = rig.claims("data", VOLUMES).await?;
    let volumes = in_parallel(claims.iter().map(|claim| rig.bound(claim))).await?;
    journal_is_empty(&rig).await?;
    let is_read =
        |request: &ApiRequest| request.resource == "persistentvolumes" && matches!(request.verb, "get" | "list");
    let checks = proxy.on(is_read, ApiFault::Hang);
    in_parallel(claims.iter().map(async |claim| rig.delete::<PersistentVolumeClaim>(&claim.name_any()).await)).await?;
    sutler.metric_until("sutler_queue_depth", &[("operation", "delete")], |depth| depth == VOLUMES as f64).await?;

    proxy.lag("persistentvolumes");
    let retain = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
    let kept: Vec<_> = volumes.iter().step_by(2).map(ResourceExt::name_any).collect();
    in_parallel(kept.iter().map(|name| rig.patch::<PersistentVolume>(name, retain.clone()))).await?;
    checks.lift();

    rig.has_volumes(kept.len()).await?;
    throughout(QUIET, "the others stay", async || Ok(rig.driver.count(Rpc::Delete) == VOLUMES - kept.len())).await?;
    assert!(kept.iter().all(|name| rig.driver.ledger().named(name).is_some()));
    Ok(())
}

#[tokio::test]
async fn a_pv_that_was_made_again_under_its_name_is_kept() -> Result<()> {
    let (rig, proxy, _sutler) = behind_proxy("lag-remade").await?;
    let (volume, unreadable) = about_to_be_deleted(&rig, &proxy).await?;
    let name = volume.name_any();
    rig.patch::<PersistentVolume>(&name, json!({"metadata": {"finalizers": null}})).await?;
    rig.remove::<PersistentVolume>(&name).await?;
    let again = rig.static_volume(&name, &handle_of(&volume)).spec(json!({"persistentVolumeReclaimPolicy": "Delete"}));
    again.create().await?;
    unreadable.lift();

    no_delete_follows(&rig).await?;
    assert!(rig.get::<PersistentVolume>(&name).await?.metadata.deletion_timestamp.is_none());
    Ok(())
}
