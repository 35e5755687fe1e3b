//! The journal: a create is replayed unchanged until its outcome is known, and forgotten as soon as it is.

use crate::harness::*;

#[tokio::test]
async fn claims_deleted_while_the_sidecar_is_dead_leak_nothing() -> Result<()> {
    let rig = Rig::new("leak").await?;
    let launch = hasty(&rig).arg("--timeout=5m");
    let slow = rig.driver.on(Rpc::Create, Fault::Late);
    let sutler = launch.start().await?;
    rig.claims("data", 20).await?;
    slow.caught(20).await?;
    sutler.kill();

    rig.delete_all::<PersistentVolumeClaim>().await?;
    until("the pending claims are gone", async || Ok(rig.list::<PersistentVolumeClaim>().await?.is_empty())).await?;
    slow.lift();
    rig.driver.holds(20).await?;

    let _sutler = launch.start().await?;
    nothing_is_left(&rig).await?;
    assert_eq!(rig.driver.ledger().created, 20);
    Ok(())
}

#[tokio::test]
async fn an_uncertain_create_is_replayed_unchanged_whatever_changes_around_it() -> Result<()> {
    let rig =
        Setup::new("replay").topology().capabilities(&[Capability::CloneVolume]).grants(&["policy"]).start().await?;
    let (east, west) = (rig.add_node("a", "east").await?, rig.add_node("b", "west").await?);
    set_parameters(&rig, json!({"tier": "old"})).await?;
    rig.set_naming_policy("old-{claim}").await?;
    let launch = hasty(&rig).policy().args(SHORT_LEASE).arg("--extra-create-metadata");
    let (pod_a, pod_b) = (in_pod(&rig, "a", launch.clone())?, in_pod(&rig, "b", launch)?);
    let first = pod_a.start().await?;
    rig.provision("source").await?;

    let mut codes = [Code::DeadlineExceeded, Code::Unavailable, Code::Aborted, Code::Cancelled].into_iter().cycle();
    let unknown = rig.driver.script(move |call| call.create().and(codes.next()).map(Fault::fail_after));
    let clone = json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "source"}});
    let claim = rig.claim("copy").size("2Gi").on_node(&east).spec(clone).create().await?;
    let replayed = async || unknown.caught(unknown.hits() + 2).await;
    replayed().await?;

    rename(&rig, &first, "new-{claim}").await?;
    replayed().await?;
    let edit = json!({"labels": {"team": "new"}, "annotations": {"volume.kubernetes.io/selected-node": west}});
    rig.patch::<PersistentVolumeClaim>("copy", json!({"metadata": edit})).await?;
    set_parameters(&rig, json!({"tier": "new"})).await?;
    rig.add_node("c", "north").await?;
    rig.delete::<Node>(&east).await?;
    replayed().await?;

    first.kill();
    let restarted = pod_a.start().await?;
    replayed().await?;
    let successor = pod_b.start().await?;
    restarted.kill();
    replayed().await?;
    unknown.lift();

    let volume = rig.bound(&claim).await?;
    let calls = &rig.driver.calls(Rpc::Create)[1..];
    let request = calls[0].create().context("not a create")?;
    assert!(request.name.starts_with("old-copy-"), "{}", request.name);
    assert!(request.volume_content_source.is_some() && request.accessibility_requirements.is_some());
    for call in calls {
        assert_eq!(call.create(), Some(request));
    }
    assert_eq!(calls.last().map(|call| call.caller), Some(successor.pid()));
    assert_eq!(volume.name_any(), request.name);
    assert_eq!(rig.driver.ledger().created, 2);
    Ok(())
}

#[tokio::test]
async fn a_definite_refusal_settles_the_entry_so_that_fixing_the_class_heals_the_claim() -> Result<()> {
    let rig = Rig::new("refused").await?;
    let _sutler = hasty(&rig).start().await?;
    for code in [Code::InvalidArgument, Code::OutOfRange, Code::ResourceExhausted] {
        set_parameters(&rig, json!({"tier": "bad"})).await?;
        // The first attempt is uncertain, so that the refusal answers a replay.
        let mut answers = std::iter::once(Code::Unavailable).chain(std::iter::repeat(code));
        let refusing = rig.driver.script(move |call| {
            call.create()
                .filter(|request| request.parameters["tier"] == "bad")
                .and_then(|_| answers.next())
                .map(Fault::fail)
        });
        let claim = rig.claim(&format!("code-{}", code as u8)).create().await?;
        refusing.caught(2).await?;

        set_parameters(&rig, json!({"tier": "good"})).await?;
        let volume = rig.bound(&claim).await?;
        assert_eq!(json!(volume)["spec"]["csi"]["volumeAttributes"]["tier"], "good", "{code:?}");
        refusing.lift();
    }
    Ok(())
}

#[tokio::test]
async fn a_definite_refusal_frees_the_name_so_that_fixing_the_policy_heals_the_claim() -> Result<()> {
    let rig = Setup::new("renamed").grants(&["policy"]).start().await?;
    rig.set_naming_policy("bad-{claim}").await?;
    rig.driver.script(|call| call.subject().starts_with("bad-").then(|| Fault::fail(Code::InvalidArgument)));
    let sutler = sutler(&rig).policy().args(NO_RETRY).start().await?;
    let claim = rig.claim("data").create().await?;
    rig.event(&claim, "ProvisioningFailed", "InvalidArgument").await?;
    journal_is_empty(&rig).await?;

    rename(&rig, &sutler, "good-{claim}").await?;
    assert!(rig.bound(&claim).await?.name_any().starts_with("good-data-"));
    Ok(())
}

#[tokio::test]
async fn a_claim_is_rescheduled_on_resource_exhausted_but_never_while_uncertain() -> Result<()> {
    const SELECTED: &str = "volume.kubernetes.io/selected-node";
    let rig = Setup::new("reschedule").topology().start().await?;
    let (east, west) = (rig.add_node("a", "east").await?, rig.add_node("b", "west").await?);
    let class = rig.class(&rig.scoped("late")).with(json!({"volumeBindingMode": "WaitForFirstConsumer"}));
    let class = class.create().await?.name_any();
    let unknown = rig.driver.on(Rpc::Create, Fault::fail(Code::Unavailable));
    let full = rig.driver.on(Rpc::Create, Fault::fail(Code::ResourceExhausted));
    let _sutler = hasty(&rig).start().await?;

    let claim = rig.claim("data").class(&class).on_node(&east).create().await?;
    unknown.caught(2).await?;
    rig.delete::<CSINode>(&east).await?;
    unknown.caught(unknown.hits() + 3).await?;
    assert!(rig.get::<PersistentVolumeClaim>("data").await?.annotations().contains_key(SELECTED));

    unknown.lift();
    let unscheduled = |claim: &PersistentVolumeClaim| !claim.annotations().contains_key(SELECTED);
    rig.wait_for("data", "is back with the scheduler", unscheduled).await?;
    full.lift();
    rig.patch::<PersistentVolumeClaim>("data", json!({"metadata": {"annotations": {SELECTED: west}}})).await?;
    let affinity = json!(rig.bound(&claim).await?)["spec"]["nodeAffinity"].to_string();
    assert!(affinity.contains("west"), "{affinity}");
    Ok(())
}

#[tokio::test]
async fn another_final_error_pins_the_name_and_lets_the_rest_be_planned_again() -> Result<()> {
    let rig = Setup::new("pinned").grants(&["policy"]).start().await?;
    set_parameters(&rig, json!({"tier": "bad"})).await?;
    rig.set_naming_policy("old-{claim}").await?;
    let broken =
        rig.driver.script(|call| (call.create()?.parameters["tier"] == "bad").then(|| Fault::fail(Code::Internal)));
    let sutler = hasty(&rig).policy().start().await?;
    let claim = rig.claim("data").create().await?;
    broken.caught(1).await?;

    rename(&rig, &sutler, "new-{claim}").await?;
    set_parameters(&rig, json!({"tier": "good"})).await?;
    let name = rig.bound(&claim).await?.name_any();
    assert!(name.starts_with("old-data-"), "{name}");
    assert!(rig.driver.creates().iter().all(|request| request.name == name));
    Ok(())
}

#[tokio::test]
async fn already_exists_brings_back_the_request_that_left_a_disk_behind() -> Result<()> {
    let rig = Rig::new("exists").await?;
    set_parameters(&rig, json!({"tier": "old"})).await?;
    let broken = rig
        .driver
        .script(|call| (call.create()?.parameters["tier"] == "old").then(|| Fault::fail_after(Code::Internal)));
    let _sutler = hasty(&rig).start().await?;
    let claim = rig.claim("data").create().await?;
    broken.caught(1).await?;

    set_parameters(&rig, json!({"tier": "new"})).await?;
    let clashed = |call: &Call| call.code == Some(Code::AlreadyExists);
    until("the new plan meets the old disk", async || Ok(rig.driver.record().iter().any(clashed))).await?;
    broken.lift();
    assert_eq!(json!(rig.bound(&claim).await?)["spec"]["csi"]["volumeAttributes"]["tier"], "old");
    assert_eq!(rig.driver.ledger().created, 1);
    Ok(())
}

#[tokio::test]
async fn a_disk_left_by_a_final_error_is_removed_after_its_claim() -> Result<()> {
    let rig = Rig::new("debris").await?;
    let broken = rig.driver.on(Rpc::Create, Fault::fail_after(Code::Internal));
    let _sutler = hasty(&rig).start().await?;
    rig.claim("data").create().await?;
    rig.driver.holds(1).await?;

    rig.remove::<PersistentVolumeClaim>("data").await?;
    broken.lift();
    nothing_is_left(&rig).await
}

#[tokio::test]
async fn a_settled_entry_is_durably_gone_before_its_volume_is_deleted() -> Result<()> {
    let rig = Rig::new("settled").await?;
    let proxy = rig.proxy().await?;
    let _sutler = hasty(&rig).via(&proxy).start().await?;
    rig.provision("timed").await?;
    journal_is_empty(&rig).await?;
    let last = |matches: fn(&ApiRequest) -> bool| proxy.requests(matches).pop().context("no such request");
    let saved = last(|request| request.is("create", "persistentvolumes"))?.at;
    measured("from saving a PV to dropping its entry", last(|request| request.is_journal())?.at - saved);

    let slow = rig.driver.on(Rpc::Create, Fault::Hang);
    let claim = rig.claim("data").create().await?;
    slow.caught(1).await?;
    let unwritable = proxy.on(|request| request.is_journal() && request.is_write(), ApiFault::Refuse(500));
    slow.lift();
    let volume = rig.bound(&claim).await?.name_any();
    rig.delete::<PersistentVolumeClaim>("data").await?;
    rig.released(&volume).await?;
    throughout(QUIET, "the delete waits for the journal", async || Ok(rig.driver.count(Rpc::Delete) == 0)).await?;

    unwritable.lift();
    rig.driver.called(Rpc::Delete, 1).await?;
    assert_eq!(journal(&rig).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn an_entry_from_a_journal_untouched_for_an_hour_keeps_its_disk() -> Result<()> {
    let rig = Rig::new("stale").await?;
    let slow = rig.driver.on(Rpc::Create, Fault::HangAfter);
    let sutler = hasty(&rig).start().await?;
    rig.claim("data").create().await?;
    rig.driver.holds(1).await?;
    sutler.kill();
    slow.lift();
    rig.remove::<PersistentVolumeClaim>("data").await?;
    for page in journal_pages(&rig).await? {
        rig.patch::<Lease>(&page.name_any(), json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})).await?;
    }

    let _sutler = hasty(&rig).start().await?;
    let volume = rig.released(&rig.driver.volume_names()[0]).await?;
    assert_eq!(json!(volume)["spec"]["persistentVolumeReclaimPolicy"], "Retain");
    rig.event(&volume, "VolumeRetained", "").await?;
    journal_is_empty(&rig).await?;
    assert_eq!(rig.driver.count(Rpc::Delete), 0);
    Ok(())
}
