//! An attach whose outcome is unknown is settled before the detach, so that it cannot land afterwards.

use sutler_kit::Rule;

use crate::disk::*;
use crate::harness::*;

/// Lets the queued attach land once the sidecar has repeated it, and checks that the detach came after.
async fn settles(rig: &Rig, disk: &Disk<'_>, queued: Rule) -> Result<()> {
    rig.driver.called(Rpc::Publish, rig.driver.count(Rpc::Publish) + 3).await?;
    assert_eq!(rig.driver.count(Rpc::Unpublish), 0);
    queued.lift();
    disk.detached().await?;
    let publishes = disk.calls(Rpc::Publish);
    assert_eq!(publishes.last().and_then(|call| call.code), Some(Code::Ok));
    assert!(publishes.iter().all(|call| call.node() == disk.node_id));
    Ok(())
}

#[tokio::test]
async fn an_attach_that_timed_out_is_repeated_to_the_recorded_node_before_the_detach() -> Result<()> {
    let rig = attacher_setup("settle").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let queued = rig.driver.on(Rpc::Publish, Fault::Late);
    let _sutler = attacher(&rig).arg("--timeout=1s").start().await?;
    disk.request().await?;
    disk.error("attachError").await?;

    disk.withdraw().await?;
    disk.replace_node().await?;
    settles(&rig, &disk, queued).await
}

#[tokio::test]
async fn an_attach_that_a_dead_leader_left_in_flight_is_settled_by_the_next() -> Result<()> {
    for next_pod in ["a", "b"] {
        let rig = attacher_setup("settle-next").start().await?;
        let disk = Disk::new(&rig, "a").await?;
        let queued = rig.driver.on(Rpc::Publish, Fault::Late);
        let launch = attacher(&rig).args(SHORT_LEASE);
        let first = in_pod(&rig, "a", launch.clone())?;
        let sutler = first.start().await?;
        disk.request().await?;
        queued.caught(1).await?;
        sutler.kill();

        disk.withdraw().await?;
        let _next = if next_pod == "a" { first } else { in_pod(&rig, next_pod, launch)? }.start().await?;
        settles(&rig, &disk, queued).await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_old_definite_error_does_not_vouch_for_a_later_attempt() -> Result<()> {
    let rig = attacher_setup("settle-later").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    rig.driver.on(Rpc::Publish, Fault::fail(Code::Internal)).times(1);
    let queued = rig.driver.on(Rpc::Publish, Fault::Late);
    let sutler = attacher(&rig).start().await?;
    disk.request().await?;
    queued.caught(1).await?;
    sutler.kill();

    disk.withdraw().await?;
    let _sutler = attacher(&rig).start().await?;
    settles(&rig, &disk, queued).await
}

#[tokio::test]
async fn only_the_four_uncertain_codes_keep_the_detach_waiting() -> Result<()> {
    let rig = attacher_setup("settle-codes").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let mut codes = [Code::Cancelled, Code::DeadlineExceeded, Code::Unavailable, Code::Aborted].into_iter().cycle();
    let unknown = rig.driver.script(move |call| (call.rpc == Rpc::Publish).then(|| codes.next().map(Fault::fail))?);
    rig.driver.on(Rpc::Publish, Fault::fail(Code::ResourceExhausted));
    let _sutler = attacher(&rig).start().await?;
    disk.request().await?;
    unknown.caught(1).await?;

    disk.withdraw().await?;
    unknown.caught(unknown.hits() + 6).await?;
    assert_eq!(rig.driver.count(Rpc::Unpublish), 0);
    unknown.lift();
    disk.detached().await?;
    assert_eq!(rig.driver.count(Rpc::Unpublish), 1);
    Ok(())
}

#[tokio::test]
async fn the_happy_path_costs_no_more_writes_than_stock() -> Result<()> {
    let rig = attacher_setup("happy").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let proxy = rig.proxy().await?;
    let _sutler = attacher(&rig).via(&proxy).start().await?;
    disk.attach().await?;
    disk.withdraw().await?;
    disk.detached().await?;

    let writes: Vec<_> = proxy.requests(ApiRequest::is_write).into_iter().map(|write| write.resource).collect();
    assert_eq!(writes, ["persistentvolumes", "volumeattachments", "volumeattachments/status", "volumeattachments"]);
    assert_eq!(rig.driver.count(Rpc::Publish), 1);
    Ok(())
}

/// Checks that a detach which is waiting on an attach that never settles goes ahead, and says so, after `reason`.
async fn gives_up(limit: &str, reason: impl AsyncFnOnce(&Rig, &Disk) -> Result<()>) -> Result<Duration> {
    let rig = attacher_setup("give-up").start().await?;
    let disk = Disk::new(&rig, "a").await?;
    let node_id = disk.node_id.clone();
    let unknown = rig
        .driver
        .script(move |call| (call.rpc == Rpc::Publish && call.node() == node_id).then(|| Fault::fail(Code::Aborted)));
    let _sutler = attacher(&rig).arg(format!("--attach-settle-limit={limit}")).start().await?;
    let attachment = disk.request().await?;
    unknown.caught(1).await?;

    let withdrawn = Instant::now();
    disk.withdraw().await?;
    unknown.caught(unknown.hits() + 2).await?;
    reason(&rig, &disk).await?;
    disk.detached().await?;
    rig.event(&attachment, "AttachUnsettled", "").await?;
    Ok(disk.calls(Rpc::Unpublish).first().context("no unpublish")?.at - withdrawn)
}

#[tokio::test]
async fn settling_stops_at_its_limit() -> Result<()> {
    let waited = gives_up("6s", async |_, _| Ok(())).await?;
    // The time of a deletion is recorded in whole seconds.
    assert!(waited >= Duration::from_secs(5), "it gave up after {waited:?}");
    Ok(())
}

#[tokio::test]
async fn settling_stops_when_the_node_is_gone_or_out_of_service() -> Result<()> {
    gives_up("1h", async |rig, disk| rig.delete::<Node>(&disk.node).await).await?;
    gives_up("1h", async |_, disk| disk.mark_out_of_service().await).await.map(drop)
}

#[tokio::test]
async fn settling_stops_when_a_single_node_volume_is_wanted_elsewhere() -> Result<()> {
    let wanted_elsewhere = async |rig: &Rig, disk: &Disk| {
        let elsewhere = rig.attachment(&disk.volume, &rig.add_node("b", "east").await?).create().await?;
        rig.attached(&elsewhere).await.map(drop)
    };
    gives_up("1h", wanted_elsewhere).await.map(drop)
}
