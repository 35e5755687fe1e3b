//! How hard the sidecar pushes: bounded concurrency, a rate limit on request, backoff, and a deadline on every call.

use std::collections::BTreeMap;

use crate::harness::*;

#[tokio::test]
async fn calls_in_flight_are_bounded_by_the_workers() -> Result<()> {
    let rig = Rig::new("workers").await?;
    let slow = rig.driver.on(Rpc::Create, Fault::Hang);
    rig.claims("data", 10).await?;
    let _sutler = hasty(&rig).args(&["--worker-threads=3", "--timeout=5m"]).start().await?;

    slow.caught(3).await?;
    throughout(QUIET, "three calls are in flight", async || Ok(slow.hits() == 3)).await?;
    slow.lift();
    rig.has_volumes(10).await.map(drop)
}

#[tokio::test]
async fn a_rate_limit_applies_when_it_is_asked_for() -> Result<()> {
    let rig = Rig::new("qps").await?;
    let proxy = rig.proxy().await?;
    let _sutler = sutler(&rig).via(&proxy).args(&["--kube-api-qps=10", "--kube-api-burst=2"]).start().await?;

    let start = Instant::now();
    rig.claims("data", 30).await?;
    rig.has_volumes(30).await?;
    let saves = proxy.requests(|request| request.is("create", "persistentvolumes"));
    let last = saves.last().context("no PV was saved")?.at - start;
    assert!(last >= Duration::from_millis(2700), "30 requests at 10 a second took only {last:?}");
    Ok(())
}

#[tokio::test]
async fn a_429_slows_the_sidecar_down_and_is_survived() -> Result<()> {
    let rig = Rig::new("throttled").await?;
    let proxy = rig.proxy().await?;
    let _sutler = hasty(&rig).via(&proxy).start().await?;
    let is_save = |request: &ApiRequest| request.is("create", "persistentvolumes");

    let busy = proxy.on(is_save, ApiFault::Refuse(429));
    let claim = rig.claim("data").create().await?;
    busy.caught(4).await?;
    busy.lift();
    rig.bound(&claim).await?;
    for pair in proxy.requests(is_save).windows(2) {
        let gap = pair[1].at - pair[0].at;
        assert!(gap >= Duration::from_millis(900), "it was asked to wait a second, and waited {gap:?}");
    }
    assert_eq!(rig.driver.ledger().created, 1);
    Ok(())
}

#[tokio::test]
async fn a_call_that_hangs_in_the_driver_is_given_up_and_repeated() -> Result<()> {
    let rig = Setup::new("csi-deadline").attaching().start().await?;
    let hangs =
        [Rpc::Create, Rpc::Publish, Rpc::Unpublish, Rpc::Delete].map(|rpc| rig.driver.on(rpc, Fault::Hang).times(1));
    let _sutler = hasty(&rig).args(&["--roles=provisioner,attacher", "--timeout=1s"]).start().await?;

    let volume = rig.provision("data").await?;
    let attachment = rig.attachment(&volume.name_any(), &rig.add_node("a", "east").await?).create().await?;
    rig.attached(&attachment).await?;
    rig.remove::<VolumeAttachment>(&attachment.name_any()).await?;
    rig.delete::<PersistentVolumeClaim>("data").await?;
    nothing_is_left(&rig).await?;
    assert!(hangs.iter().all(|hang| hang.hits() == 1));
    Ok(())
}

#[tokio::test]
async fn a_request_that_hangs_in_the_api_server_is_given_up_and_repeated() -> Result<()> {
    async fn survives(matches: fn(&ApiRequest) -> bool) -> Result<()> {
        let rig = Rig::new("api-deadline").await?;
        let proxy = rig.proxy().await?;
        let hang = proxy.on(matches, ApiFault::Hang).times(1);
        let _sutler = hasty(&rig).via(&proxy).spawn()?;
        rig.provision("data").await?;
        rig.delete::<PersistentVolumeClaim>("data").await?;
        nothing_is_left(&rig).await?;
        assert_eq!(hang.hits(), 1);
        Ok(())
    }
    tokio::try_join!(
        survives(|request| request.resource == "persistentvolumeclaims"),
        survives(|request| request.is_journal() && request.is_write()),
        survives(|request| request.is("create", "persistentvolumes")),
        survives(|request| request.is("delete", "persistentvolumes")),
    )?;
    Ok(())
}

#[tokio::test]
async fn a_thousand_failing_claims_back_off_with_jitter_and_let_a_good_one_pass() -> Result<()> {
    const FAILING: usize = 1000;
    let rig = Setup::new("backoff").own_plane(PlaneOptions::bare()).start().await?;
    let good_class = rig.class(&rig.scoped("good")).parameters(json!({"good": "yes"})).create().await?.name_any();
    let failing = rig.driver.script(|call| call.create()?.parameters.is_empty().then(|| Fault::fail(Code::Internal)));
    rig.claims("bad", FAILING).await?;
    let _sutler = sutler(&rig).arg("--retry-interval-start=4s").start().await?;
    failing.caught(FAILING).await?;

    let start = Instant::now();
    rig.claim("good").class(&good_class).create().await?;
    rig.has_volumes(1).await?;
    measured("a good claim among 1,000 failing ones, to its PV", start.elapsed());

    let attempts = eventually("every claim was tried three times", async || {
        let mut attempts = BTreeMap::<String, Vec<Instant>>::new();
        for call in rig.driver.calls(Rpc::Create).iter().filter(|call| call.code == Some(Code::Internal)) {
            attempts.entry(call.subject().to_owned()).or_default().push(call.at);
        }
        Ok((attempts.values().filter(|times| times.len() >= 3).count() == FAILING).then_some(attempts))
    })
    .await?;
    let gaps = |retry: usize| {
        let mut gaps: Vec<_> = attempts.values().map(|times| times[retry] - times[retry - 1]).collect();
        gaps.sort();
        gaps
    };
    let (first, second) = (gaps(1), gaps(2));
    assert!(first[0] >= Duration::from_secs(2), "a retry came after {:?}", first[0]);
    assert!(second[0] >= Duration::from_secs(4), "a second retry came after {:?}", second[0]);
    let spread = second[FAILING * 9 / 10] - second[FAILING / 10];
    assert!(spread >= Duration::from_millis(400), "the delays differ by only {spread:?}");
    Ok(())
}
