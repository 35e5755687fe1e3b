//! Hundreds of volumes at once: each costs exactly one call of each kind, and next to nothing in the journal.

use crate::harness::*;

#[tokio::test]
async fn a_hundred_claims_at_once_get_their_volumes_under_default_flags() -> Result<()> {
    let rig = Setup::new("hundred").own_plane(PlaneOptions::default()).start().await?;
    let _sutler = sutler(&rig).arg("--leader-election").start().await?;
    rig.provision("first").await?;

    let start = Instant::now();
    rig.claims("data", 100).await?;
    rig.driver.holds(101).await?;
    rig.has_volumes(101).await?;
    measured("100 claims, from creating the first to seeing the last PV", start.elapsed());
    assert_eq!(rig.driver.count(Rpc::Create), 101);
    Ok(())
}

#[tokio::test]
async fn each_of_300_volumes_costs_one_call_of_each_kind() -> Result<()> {
    const VOLUMES: usize = 300;
    let rig = Setup::new("exact").own_plane(PlaneOptions::default()).attaching().start().await?;
    let node = rig.add_node("a", "east").await?;
    let claims = rig.claims("data", VOLUMES).await?;
    let proxy = rig.proxy().await?;
    // A call that a loaded machine lets time out would rightly be repeated.
    let _sutler = sutler(&rig).via(&proxy).args(&["--roles=provisioner,attacher", "--timeout=2m"]).start().await?;

    let volumes = in_parallel(claims.iter().map(|claim| rig.bound(claim))).await?;
    journal_is_empty(&rig).await?;
    let journal_writes = proxy.count(|request| request.is_journal() && request.is_write());
    println!("measured: journal writes for {VOLUMES} volumes: {journal_writes}");
    assert!(journal_writes * 10 <= VOLUMES, "{journal_writes} journal writes");

    let attachments =
        in_parallel(volumes.iter().map(|volume| rig.attachment(&volume.name_any(), &node).create())).await?;
    in_parallel(attachments.iter().map(|attachment| rig.attached(attachment))).await?;

    // The claims go first, so that every delete has a detach to wait for.
    rig.delete_all::<PersistentVolumeClaim>().await?;
    rig.delete_all::<VolumeAttachment>().await?;
    nothing_is_left(&rig).await?;
    throughout(QUIET, "each volume had one call of each kind", async || {
        let counts = [Rpc::Create, Rpc::Publish, Rpc::Unpublish, Rpc::Delete].map(|rpc| rig.driver.count(rpc));
        ensure!(counts == [VOLUMES; 4], "create, publish, unpublish and delete were called {counts:?} times");
        Ok(true)
    })
    .await?;
    assert!(rig.driver.ledger().deletes_while_published.is_empty());
    Ok(())
}
