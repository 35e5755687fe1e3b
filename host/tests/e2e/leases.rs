//! One leader at a time, and as little time as possible with none.

use sutler_kit::Proxy;

use crate::harness::*;

/// The process that made the latest volume.
fn last_creator(rig: &Rig) -> Option<u32> {
    rig.driver.calls(Rpc::Create).last().map(|call| call.caller)
}

async fn leads(sidecar: &Sidecar, expected: bool) -> Result<()> {
    sidecar.metric_until("sutler_leader", &[("role", "provisioner")], |leader| (leader == 1.0) == expected).await
}

#[tokio::test]
async fn a_stock_holder_is_respected_while_it_renews_whatever_its_clock_says() -> Result<()> {
    let rig = Rig::new("skew").await?;
    let claim = rig.claim("data").create().await?;
    let mut renewals = 0;
    let mut renew = async |year: u32| {
        renewals += 1;
        let time = format!("{year}-01-01T00:00:00.{renewals:06}Z");
        let spec = json!({"holderIdentity": "stock-pod", "leaseDurationSeconds": 4, "renewTime": time});
        rig.draft::<Lease>(&rig.provisioner_lease()).create().await.ok();
        rig.patch::<Lease>(&rig.provisioner_lease(), json!({"spec": spec})).await
    };
    renew(2001).await?;
    let _sutler = sutler(&rig).args(SHORT_LEASE).start().await?;

    throughout(Duration::from_secs(7), "the holder with the slow clock keeps its Lease", async || {
        renew(2001).await?;
        Ok(rig.driver.count(Rpc::Create) == 0)
    })
    .await?;

    let last_renewal = Instant::now();
    renew(2999).await?;
    rig.bound(&claim).await?;
    assert!(rig.driver.calls(Rpc::Create)[0].at - last_renewal >= Duration::from_secs(4));
    assert_eq!(json!(rig.get::<Lease>(&rig.provisioner_lease()).await?)["spec"]["leaseTransitions"], 1);
    Ok(())
}

#[tokio::test]
async fn the_identity_starts_with_the_pods_name_and_events_carry_it() -> Result<()> {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname")?;
    for (pod, start) in [(Some("csi-controller-0"), "csi-controller-0"), (None, host.trim())] {
        let rig = Rig::new("identity").await?;
        let launch = sutler(&rig).arg("--leader-election");
        let _sutler = pod.into_iter().fold(launch, |launch, pod| launch.env("POD_NAME", pod)).start().await?;
        let event = rig.event(&rig.claim("data").create().await?, "ProvisioningSucceeded", "").await?;

        let holder = rig.holder(&rig.provisioner_lease()).await?.context("no holder")?;
        assert!(holder.starts_with(start), "{holder}");
        assert_eq!(event.source.and_then(|source| source.component), Some(holder));
    }
    Ok(())
}

#[tokio::test]
async fn a_container_restarted_in_its_pod_does_not_wait_out_its_own_lease() -> Result<()> {
    let rig = Rig::new("resume").await?;
    let launch = in_pod(&rig, "a", sutler(&rig).args(LONG_LEASE))?;
    let sutler = launch.start().await?;
    rig.provision("before").await?;
    sutler.kill();

    let claim = rig.claim("after").create().await?;
    let start = Instant::now();
    let _sutler = launch.spawn()?;
    rig.bound(&claim).await?;
    measured("from restarting a killed leader to its first create", rig.driver.calls(Rpc::Create)[1].at - start);
    Ok(())
}

#[tokio::test]
async fn two_live_processes_with_one_host_name_never_both_act() -> Result<()> {
    let rig = Rig::new("twins").await?;
    let launch = hasty(&rig).args(LONG_LEASE).arg("--leader-election-retry-period=200ms");
    let first = launch.start().await?;
    leads(&first, true).await?;
    let second = launch.start().await?;
    rig.claims("data", 10).await?;
    rig.has_volumes(10).await?;
    assert!(rig.driver.calls(Rpc::Create).iter().all(|call| call.caller == first.pid()));

    first.pause()?;
    let claim = rig.claim("waiting").create().await?;
    throughout(QUIET, "a silent holder is not taken for dead", async || Ok(rig.driver.count(Rpc::Create) == 10))
        .await?;
    first.kill();
    rig.bound(&claim).await?;
    assert_eq!(last_creator(&rig), Some(second.pid()));
    Ok(())
}

#[tokio::test]
async fn the_holders_name_is_no_proof_of_its_death() -> Result<()> {
    let rig = Rig::new("namesake").await?;
    let launch = hasty(&rig).args(LONG_LEASE).arg("--leader-election-retry-period=200ms");
    let (here, elsewhere) = (in_pod(&rig, "a", launch.clone())?, in_pod(&rig, "b", launch)?.env("POD_NAME", "a"));
    // The second folder has a lock file too, but with another token than the holder's.
    let earlier = elsewhere.start().await?;
    leads(&earlier, true).await?;
    earlier.terminate()?;
    earlier.exited().await?;
    let holder = here.start().await?;
    leads(&holder, true).await?;
    holder.kill();

    rig.claim("data").create().await?;
    let _namesake = elsewhere.start().await?;
    throughout(2 * QUIET, "the namesake waits", async || Ok(rig.driver.count(Rpc::Create) == 0)).await
}

#[tokio::test]
async fn on_sigterm_the_leader_finishes_its_calls_and_hands_over() -> Result<()> {
    let rig = Rig::new("handover").await?;
    let proxy = rig.proxy().await?;
    let launch = sutler(&rig).args(LONG_LEASE);
    let leader = in_pod(&rig, "a", launch.clone().via(&proxy))?.start().await?;
    leads(&leader, true).await?;
    let standby = in_pod(&rig, "b", launch)?.start().await?;

    let slow = rig.driver.on(Rpc::Create, Fault::Delay(Duration::from_millis(700))).times(1);
    let in_flight = rig.claim("in-flight").create().await?;
    slow.caught(1).await?;
    leader.terminate()?;
    assert!(leader.exited().await?.success());
    let next = rig.claim("next").create().await?;
    rig.bound(&in_flight).await?;
    rig.bound(&next).await?;

    let release = proxy.requests(|request| request.is_election() && request.is_write()).pop().context("no release")?;
    assert_eq!(release.json()["spec"]["holderIdentity"].as_str().unwrap_or_default(), "");
    assert_eq!(proxy.count(|request| request.is_effect() && request.at > release.at), 0);
    let first = rig.driver.calls(Rpc::Create).into_iter().find(|call| call.caller == standby.pid()).context("idle")?;
    assert!(first.at > release.at);
    measured("from the release to the standby's first create", first.at - release.at);
    assert_eq!(rig.driver.ledger().created, 2);
    Ok(())
}

#[tokio::test]
async fn on_sigterm_a_call_that_does_not_end_is_parked_for_the_next_leader() -> Result<()> {
    let rig = Rig::new("parked").await?;
    let launch = hasty(&rig).args(LONG_LEASE).arg("--timeout=10m");
    let leader = in_pod(&rig, "a", launch.clone())?.start().await?;
    let stuck = rig.driver.on(Rpc::Create, Fault::HangAfter).times(1);
    rig.claim("data").create().await?;
    stuck.caught(1).await?;
    let _standby = in_pod(&rig, "b", launch)?.start().await?;
    rig.remove::<PersistentVolumeClaim>("data").await?;

    leader.terminate()?;
    assert!(leader.exited().await?.success());
    nothing_is_left(&rig).await
}

/// A leader that keeps calling the driver, since its one claim keeps failing.
async fn busy_leader(rig: &Rig) -> Result<(Sidecar, Proxy, sutler_kit::Rule)> {
    let proxy = rig.proxy().await?;
    let leader = in_pod(rig, "a", hasty(rig).args(SHORT_LEASE).via(&proxy))?.start().await?;
    let failing = rig.driver.on(Rpc::Create, Fault::fail(Code::Unavailable));
    rig.claim("data").create().await?;
    failing.caught(2).await?;
    Ok((leader, proxy, failing))
}

#[tokio::test]
async fn a_leader_that_cannot_renew_stops_calling_and_comes_back_unaided() -> Result<()> {
    async fn rides_out(fault: ApiFault) -> Result<()> {
        let rig = Rig::new("cut-off").await?;
        let (leader, proxy, failing) = busy_leader(&rig).await?;
        let outage = proxy.on(ApiRequest::is_election, fault);
        leads(&leader, false).await?;
        // A call that was sent just before may still be on its way.
        let silent_from = Instant::now() + Duration::from_millis(500);
        let silent = async || Ok(rig.driver.calls(Rpc::Create).iter().all(|call| call.at < silent_from));
        throughout(2 * QUIET, "no call is started", silent).await?;

        // Nobody took it, so it must not wait for the Lease to expire, however long that is.
        rig.patch::<Lease>(&rig.provisioner_lease(), json!({"spec": {"leaseDurationSeconds": 600}})).await?;
        failing.lift();
        outage.lift();
        let start = Instant::now();
        rig.has_volumes(1).await?;
        measured(&format!("from the end of an outage ({fault:?}) to the next PV"), start.elapsed());
        leader.ensure_running()
    }
    tokio::try_join!(rides_out(ApiFault::Hang), rides_out(ApiFault::Cut))?;
    Ok(())
}

#[tokio::test]
async fn a_partitioned_leader_has_stopped_before_its_successor_starts() -> Result<()> {
    let rig = Rig::new("partition").await?;
    let (leader, proxy, failing) = busy_leader(&rig).await?;
    let successor = in_pod(&rig, "b", hasty(&rig).args(SHORT_LEASE))?.start().await?;
    let partition = proxy.outage(ApiFault::Hang);
    until("the successor works", async || Ok(last_creator(&rig) == Some(successor.pid()))).await?;
    partition.lift();
    failing.caught(failing.hits() + 5).await?;

    let mut callers: Vec<_> = rig.driver.calls(Rpc::Create).iter().map(|call| call.caller).collect();
    callers.dedup();
    assert_eq!(callers, [leader.pid(), successor.pid()]);
    successor.kill();
    failing.lift();
    rig.has_volumes(1).await?;
    assert_eq!(last_creator(&rig), Some(leader.pid()));
    Ok(())
}

#[tokio::test]
async fn a_leader_that_was_paused_past_its_deadline_wakes_as_a_standby() -> Result<()> {
    let rig = Rig::new("paused").await?;
    let (leader, _proxy, failing) = busy_leader(&rig).await?;
    let successor = in_pod(&rig, "b", hasty(&rig).args(SHORT_LEASE))?.start().await?;
    // It sleeps with a retry pending, which is overdue when it wakes.
    leader.pause()?;
    until("the successor works", async || Ok(last_creator(&rig) == Some(successor.pid()))).await?;

    let woke = Instant::now();
    leader.resume()?;
    leads(&leader, false).await?;
    failing.caught(failing.hits() + 3).await?;
    assert!(!rig.driver.calls(Rpc::Create).iter().any(|call| call.at > woke && call.caller == leader.pid()));
    leader.ensure_running()
}

#[tokio::test]
async fn neither_a_rate_limit_nor_looping_plugins_nor_hung_requests_starve_renewal() -> Result<()> {
    let rig = Setup::new("starved").grants(&["policy"]).start().await?;
    let rogue = sutler_kit::plugins::component("rogue")?;
    rig.set_policy("plugins: [{name: rogue, module: rogue.wasm}]", &[("rogue.wasm", &rogue)]).await?;
    let proxy = rig.proxy().await?;
    let limits = ["--kube-api-qps=3", "--kube-api-burst=20", "--leader-election-renew-deadline=4s"];
    let sutler = hasty(&rig).via(&proxy).policy().args(SHORT_LEASE).args(&limits).start().await?;
    sutler.logged("provisioner started").await?;
    let before = (rig.holder(&rig.provisioner_lease()).await?, sutler.log().matches("standing by").count());

    let hung = proxy.on(|request| request.is("create", "persistentvolumes"), ApiFault::Hang);
    rig.claims("plain", 40).await?;
    in_parallel((0..20).map(|n| rig.claim(&format!("loop-{n}")).annotate("rogue", "loop").create())).await?;
    hung.caught(1).await?;
    let renewals = || proxy.count(|request| request.is_election() && request.is_write());
    let enough = renewals() + 16;
    until("it has renewed for two deadlines", async || Ok(renewals() >= enough)).await?;
    assert_eq!((rig.holder(&rig.provisioner_lease()).await?, sutler.log().matches("standing by").count()), before);
    Ok(())
}
