//! The order in which the sidecar comes up: the driver, the Lease, the caches, and only then the work.

use crate::harness::*;

#[tokio::test]
async fn nothing_is_taken_until_the_driver_is_there_and_ready() -> Result<()> {
    let rig = Rig::new("probe").await?;
    let claim = rig.claim("data").create().await?;
    rig.driver.stop().await;
    let warming_up = rig.driver.on(Rpc::Probe, Fault::Answer(Reply::Probe(false)));
    let sutler = sutler(&rig).arg("--leader-election").spawn()?;
    throughout(QUIET, "it waits for the socket", async || sutler.ensure_running().map(|()| true)).await?;

    rig.driver.listen()?;
    warming_up.caught(2).await?;
    assert_eq!(rig.holder(&rig.provisioner_lease()).await?, None);
    assert!(!matches!(sutler.http("/readyz").await, Ok((200, _))));
    assert_eq!(rig.driver.count(Rpc::Create), 0);

    warming_up.lift();
    rig.bound(&claim).await?;
    sutler.ready().await
}

#[tokio::test]
async fn one_election_in_the_chosen_namespace_serves_every_claim() -> Result<()> {
    let rig = Rig::new("election").await?;
    let tenant = rig.namespace(&rig.scoped("tenant")).create().await?.name_any();
    let proxy = rig.proxy().await?;
    let launch = sutler(&rig).via(&proxy).arg("--leader-election").env("POD_NAMESPACE", &tenant);
    let _sutler = launch.start().await?;

    rig.provision("here").await?;
    rig.bound(&rig.claim("there").within(&tenant).create().await?).await?;
    assert!(rig.holder(&rig.provisioner_lease()).await?.is_some());
    assert_eq!(proxy.count(|request| request.is_election() && request.name != rig.provisioner_lease()), 0);
    // Some charts grant neither verb.
    assert_eq!(proxy.count(|request| request.is("patch", "leases") || request.is("delete", "leases")), 0);
    Ok(())
}

#[tokio::test]
async fn the_election_can_be_off() -> Result<()> {
    let rig = Rig::new("unelected").await?;
    let _sutler = sutler(&rig).start().await?;
    rig.provision("data").await?;
    assert!(rig.find::<Lease>(&rig.provisioner_lease()).await?.is_none());
    Ok(())
}

#[tokio::test]
async fn no_volume_is_made_before_the_caches_are_synced() -> Result<()> {
    let rig = Rig::new("sync").await?;
    let claim = rig.claim("data").create().await?;
    let proxy = rig.proxy().await?;
    let slow = proxy.on(|request| request.resource == "persistentvolumes", ApiFault::Hang);
    let sutler = hasty(&rig).via(&proxy).spawn()?;

    slow.caught(1).await?;
    throughout(QUIET, "it waits for the PVs", async || Ok(rig.driver.count(Rpc::Create) == 0)).await?;
    assert_ne!(sutler.http("/readyz").await?.0, 200);
    slow.lift();
    rig.bound(&claim).await.map(drop)
}
