//! Staying up: the peers restart, refuse and talk nonsense, and the sidecar goes on.

use crate::harness::*;

/// One whole life, which shows that claims, PVs and the journal are all still followed.
async fn still_works(rig: &Rig, claim: &str) -> Result<()> {
    rig.provision(claim).await?;
    rig.delete_all::<PersistentVolumeClaim>().await?;
    nothing_is_left(rig).await
}

#[tokio::test]
async fn a_driver_that_restarts_in_the_middle_of_a_call_is_survived() -> Result<()> {
    let rig = Rig::new("driver-restart").await?;
    let sutler = hasty(&rig).arg("--leader-election").start().await?;
    rig.driver.on(Rpc::Create, Fault::HangAfter).times(1);
    let claim = rig.claim("in-flight").create().await?;
    rig.driver.holds(1).await?;

    rig.driver.stop().await;
    sutler.metric_until("sutler_driver_connected", &[], |connected| connected == 0.0).await?;
    rig.driver.listen()?;
    rig.bound(&claim).await?;
    still_works(&rig, "after").await?;
    assert_eq!(rig.driver.ledger().created, 2);
    Ok(())
}

#[tokio::test]
async fn an_api_server_that_restarts_is_survived() -> Result<()> {
    let rig = Setup::new("api-restart").own_plane(PlaneOptions::default()).start().await?;
    let _sutler = hasty(&rig).args(SHORT_LEASE).start().await?;
    let slow = rig.driver.on(Rpc::Create, Fault::HangAfter);
    let claim = rig.claim("in-flight").create().await?;
    slow.caught(1).await?;

    slow.lift();
    rig.plane.restart_apiserver().await?;
    rig.bound(&claim).await?;
    still_works(&rig, "after").await?;
    assert_eq!(rig.driver.ledger().created, 2);
    Ok(())
}

#[tokio::test]
async fn what_an_expired_watch_missed_is_found_by_listing_again() -> Result<()> {
    let rig = Rig::new("expired").await?;
    let proxy = rig.proxy().await?;
    let _sutler = sutler(&rig).via(&proxy).args(NO_RETRY).start().await?;
    let old = rig.provision("old").await?.name_any();

    proxy.lag("persistentvolumeclaims");
    proxy.lag("persistentvolumes");
    rig.delete::<PersistentVolumeClaim>("old").await?;
    rig.released(&old).await?;
    let claim = rig.claim("new").create().await?;
    proxy.expire_watches();

    let new = rig.bound(&claim).await?;
    rig.gone::<PersistentVolume>(&old).await?;
    assert_eq!(rig.driver.volume_names(), [new.name_any()]);
    Ok(())
}

#[tokio::test]
async fn every_kind_of_request_may_be_refused_or_lose_its_answer() -> Result<()> {
    async fn survives(fault: ApiFault) -> Result<()> {
        let rig = Setup::new("refusals").attaching().start().await?;
        let proxy = rig.proxy().await?;
        // The first request of each kind meets the fault.
        let mut seen = std::collections::HashSet::new();
        let rule = proxy.script(move |request| {
            // A read never conflicts, and a delete only if the object was replaced, which this one was not.
            let can_conflict = request.is_write() && request.verb != "delete";
            let applies = can_conflict || !matches!(fault, ApiFault::Refuse(409));
            (applies && seen.insert((request.verb, request.resource.clone(), request.is_journal()))).then_some(fault)
        });
        let sutler = hasty(&rig).via(&proxy).args(SHORT_LEASE).arg("--roles=provisioner,attacher").start().await?;

        let volume = rig.provision("data").await?.name_any();
        let attachment = rig.attachment(&volume, &rig.add_node("a", "east").await?).create().await?;
        rig.attached(&attachment).await?;
        rig.remove::<VolumeAttachment>(&attachment.name_any()).await?;
        rig.delete::<PersistentVolumeClaim>("data").await?;
        nothing_is_left(&rig).await?;
        assert!(rule.hits() >= 6, "only {} requests met {fault:?}", rule.hits());
        assert_eq!(rig.driver.ledger().created, 1);
        sutler.ensure_running()
    }
    for fault in [ApiFault::Refuse(409), ApiFault::Refuse(429), ApiFault::Refuse(500), ApiFault::CutAfter] {
        survives(fault).await.with_context(|| format!("{fault:?}"))?;
    }
    Ok(())
}

#[tokio::test]
async fn an_odd_reply_fails_only_its_own_claim() -> Result<()> {
    let rig = Rig::new("odd-replies").await?;
    let sutler = hasty(&rig).start().await?;
    let garbles = [
        Fault::Garble(|reply| reply.volume = None),
        Fault::Garble(|reply| reply.volume.iter_mut().for_each(|volume| volume.volume_id.clear())),
        Fault::Garble(|reply| reply.volume.iter_mut().for_each(|volume| volume.capacity_bytes = -1)),
        Fault::Garble(|reply| reply.volume.iter_mut().for_each(|volume| volume.capacity_bytes = 1)),
    ];
    for (n, garble) in garbles.into_iter().enumerate() {
        let is_odd = |call: &Call| Some(call.create()?.capacity_range?.required_bytes == 7 << 20);
        let odd = rig.driver.script(move |call| is_odd(call)?.then(|| garble.clone()));
        let claim = rig.claim(&format!("odd-{n}")).size("7Mi").create().await?;
        odd.caught(2).await?;
        assert!(rig.events(&claim).await?.iter().all(|event| event.reason.as_deref() != Some("ProvisioningSucceeded")));
        rig.provision(&format!("good-{n}")).await?;
        assert_eq!(rig.volumes().await?.len(), 2 * n + 1, "a PV was saved from odd reply {n}");
        odd.lift();
        rig.bound(&claim).await?;
    }
    still_works(&rig, "after").await?;
    sutler.ensure_running()
}

#[tokio::test]
async fn an_odd_object_fails_alone() -> Result<()> {
    let rig = Rig::new("odd-objects").await?;
    // A size beyond 64 bits must arrive as the largest one, and not wrapped around to one that the driver would serve.
    let is_vast = |call: &Call| Some(call.create()?.capacity_range?.required_bytes == i64::MAX);
    rig.driver.script(move |call| is_vast(call)?.then(|| Fault::fail(Code::OutOfRange)));
    let odd = [
        rig.claim("vast").size("9e30").create().await?,
        rig.claim("selective").spec(json!({"selector": {"matchLabels": {"a": "b"}}})).create().await?,
    ];
    rig.claim("classless").class("no-such-class").create().await?;
    // It says that this driver made it, but it has no handle to delete.
    let stranger = rig.scoped("stranger");
    let spec = json!({
        "csi": null, "hostPath": {"path": "/nowhere"}, "persistentVolumeReclaimPolicy": "Delete",
        "claimRef": {"namespace": rig.name, "name": "gone", "uid": "gone"},
    });
    let draft = rig.static_volume(&stranger, "").spec(spec);
    draft.annotate("pv.kubernetes.io/provisioned-by", rig.driver.name()).create().await?;

    let sutler = hasty(&rig).start().await?;
    for claim in &odd {
        rig.event(claim, "ProvisioningFailed", "").await?;
    }
    let volume = rig.provision("good").await?;
    assert_eq!(rig.driver.volume_names(), [volume.name_any()]);
    assert_eq!(rig.driver.count(Rpc::Delete), 0);
    sutler.ensure_running()
}
