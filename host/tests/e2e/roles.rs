//! Both roles in one process: they share what they can, and neither depends on the other.

use crate::disk::*;
use crate::harness::*;

const BOTH: &str = "--roles=provisioner,attacher";

/// Claims a volume and attaches it, and returns the attachment.
async fn provision_and_attach(rig: &Rig) -> Result<VolumeAttachment> {
    let volume = rig.provision("data").await?.name_any();
    rig.attached(&rig.attachment(&volume, &rig.add_node("a", "east").await?).create().await?).await
}

#[tokio::test]
async fn both_roles_share_their_watches_and_hold_a_lease_each() -> Result<()> {
    let rig = Setup::new("both").attaching().start().await?;
    let proxy = rig.proxy().await?;
    let _sutler = sutler(&rig).via(&proxy).args(&[BOTH, "--leader-election"]).start().await?;
    provision_and_attach(&rig).await?;

    assert!(
        rig.holder(&rig.provisioner_lease()).await?.is_some() && rig.holder(&rig.attacher_lease()).await?.is_some()
    );
    // The role that came second may have replaced a watch, so count those that are open, by how many come back.
    let watches = || ["persistentvolumes", "volumeattachments"].map(|kind| proxy.count(|r| r.is("watch", kind)));
    let one_more = watches().map(|count| count + 1);
    proxy.expire_watches();
    until("the watches are back", async || Ok(watches() == one_more)).await?;
    throughout(QUIET, "there is one of each", async || Ok(watches() == one_more)).await?;
    assert_eq!(rig.driver.connections(), 1);
    // The PV was made with the attacher's finalizer on it.
    assert_eq!(proxy.count(|request| request.is("patch", "persistentvolumes")), 0);
    Ok(())
}

#[tokio::test]
async fn a_process_that_holds_one_lease_does_only_that_roles_work() -> Result<()> {
    for taken in ["provisioner", "attacher"] {
        let rig = Setup::new("split").attaching().start().await?;
        let launch = hasty(&rig).args(LONG_LEASE);
        let single = in_pod(&rig, "a", launch.clone().arg(format!("--roles={taken}")))?.start().await?;
        single.logged("became leader").await?;
        let both = in_pod(&rig, "b", launch.arg(BOTH))?.start().await?;

        let attachment = provision_and_attach(&rig).await?;
        rig.delete::<PersistentVolumeClaim>("data").await?;
        rig.delete::<VolumeAttachment>(&attachment.name_any()).await?;
        nothing_is_left(&rig).await?;
        for call in rig.driver.record().iter().filter(|call| call.is_effect()) {
            let role = if matches!(call.rpc, Rpc::Create | Rpc::Delete) { "provisioner" } else { "attacher" };
            assert_eq!(call.caller, if role == taken { single.pid() } else { both.pid() }, "{:?}", call.rpc);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_role_whose_caches_cannot_sync_does_not_stop_the_other() -> Result<()> {
    let rig = Setup::new("independent").attaching().start().await?;
    let proxy = rig.proxy().await?;
    let launch = hasty(&rig).via(&proxy).args(&[BOTH, "--leader-election"]);

    let no_claims = proxy.on(|request| request.resource == "persistentvolumeclaims", ApiFault::Refuse(403));
    let sutler = launch.spawn()?;
    Disk::new(&rig, "a").await?.attach().await?;
    no_claims.caught(1).await?;
    drop(sutler);
    no_claims.lift();

    let no_nodes = proxy.on(|request| request.resource == "csinodes", ApiFault::Hang);
    let _sutler = launch.spawn()?;
    rig.provision("data").await?;
    no_nodes.caught(1).await
}

#[tokio::test]
async fn a_missing_policy_or_a_lost_lease_stops_only_the_provisioner() -> Result<()> {
    let rig = Setup::new("half").attaching().grants(&["policy"]).start().await?;
    let proxy = rig.proxy().await?;
    let sutler = hasty(&rig).via(&proxy).policy().args(SHORT_LEASE).arg(BOTH).spawn()?;
    let claim = rig.claim("data").create().await?;
    let disk = Disk::new(&rig, "a").await?;
    disk.attach().await?;
    assert_eq!(rig.driver.count(Rpc::Create), 0);
    rig.set_policy("plugins: []", &[]).await?;
    rig.bound(&claim).await?;

    let lease = rig.provisioner_lease();
    proxy.on(move |request| request.name == lease, ApiFault::Cut);
    sutler.metric_until("sutler_leader", &[("role", "provisioner")], |leader| leader == 0.0).await?;
    disk.withdraw().await?;
    disk.detached().await
}

#[tokio::test]
async fn a_flag_with_two_stock_meanings_can_be_set_for_each_role() -> Result<()> {
    let rig = Setup::new("two-meanings").attaching().start().await?;
    let provisioner = ["--timeout=1h", "--worker-threads=3", "--default-fstype=ext4"];
    let attacher = ["--attacher-deadline=1s", "--attacher-workers=1", "--attacher-fstype=xfs"];
    let _sutler = hasty(&rig).arg(BOTH).args(&provisioner).args(&attacher).start().await?;
    let slow_creates = rig.driver.on(Rpc::Create, Fault::Hang);
    let slow_publishes = rig.driver.on(Rpc::Publish, Fault::Hang);

    rig.claims("data", 4).await?;
    for name in ["a", "b"] {
        Disk::new(&rig, name).await?.request().await?;
    }
    slow_publishes.caught(3).await?;
    slow_creates.caught(3).await?;
    let publishes = rig.driver.calls(Rpc::Publish);
    assert!(publishes[2].at - publishes[0].at >= Duration::from_millis(1200), "two publishes ran at once");
    assert_eq!(slow_creates.hits(), 3);
    assert!(json!(*publishes[0].request).to_string().contains("xfs"));
    assert!(json!(rig.driver.creates()[0]).to_string().contains("ext4"));
    Ok(())
}

#[tokio::test]
async fn a_binary_called_csi_attacher_is_an_attacher() -> Result<()> {
    let rig = attacher_setup("argv0").start().await?;
    let link = rig.dir().join("csi-attacher");
    std::os::unix::fs::symlink(binary(), &link)?;
    let _sutler = rig.sidecar(link).arg("--leader-election").start().await?;
    Disk::new(&rig, "a").await?.attach().await?;
    assert!(rig.find::<Lease>(&rig.provisioner_lease()).await?.is_none());
    Ok(())
}
