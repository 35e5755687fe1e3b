//! Where the journal is kept: who can write it, which format it has, and how large it gets.

use crate::harness::*;

#[tokio::test]
async fn without_the_permission_to_write_it_no_volume_is_made() -> Result<()> {
    let rig = Setup::new("unwritable").only_grants(&["provisioner"]).start().await?;
    let read = json!([{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get"]}]);
    rig.grant_rules("read-leases", false, &read).await?;
    let claim = rig.claim("data").create().await?;
    let sutler = hasty(&rig).spawn()?;

    let names_the_rule = |line: &str| line.contains("create") && line.contains("leases");
    until("the log names the permission", async || Ok(sutler.log().lines().any(names_the_rule))).await?;
    throughout(QUIET, "no create is sent", async || Ok(rig.driver.count(Rpc::Create) == 0)).await?;
    rig.grant(&["leases"]).await?;
    rig.bound(&claim).await.map(drop)
}

#[tokio::test]
async fn a_journal_of_a_later_format_is_left_alone_and_stops_provisioning() -> Result<()> {
    let rig = Rig::new("format").await?;
    let sutler = hasty(&rig).start().await?;
    rig.provision("first").await?;
    sutler.kill();
    let page = journal_pages(&rig).await?.pop().context("no page")?;
    assert_eq!(page.annotations()["sutler.io/format"], "1");
    let later = json!({"metadata": {"annotations": {"sutler.io/format": "2"}}});
    let page = rig.patch::<Lease>(&page.name_any(), later).await?;

    rig.claim("second").create().await?;
    let sutler = hasty(&rig).spawn()?;
    sutler.logged("format").await?;
    throughout(QUIET, "no create is sent", async || Ok(rig.driver.count(Rpc::Create) == 1)).await?;
    assert_eq!(rig.get::<Lease>(&page.name_any()).await?, page);
    Ok(())
}

#[tokio::test]
async fn a_new_leader_fences_the_journal_write_that_the_old_one_left_in_flight() -> Result<()> {
    let rig = Rig::new("fence").await?;
    let proxy = rig.proxy().await?;
    let old = in_pod(&rig, "old", hasty(&rig).args(SHORT_LEASE).via(&proxy))?.start().await?;
    rig.provision("first").await?;
    journal_is_empty(&rig).await?;

    let is_page_write = |request: &ApiRequest| request.is_journal() && request.is_write();
    let held = proxy.on(is_page_write, ApiFault::Hang);
    rig.claim("withdrawn").create().await?;
    held.caught(1).await?;
    old.kill();
    rig.remove::<PersistentVolumeClaim>("withdrawn").await?;
    // With nothing to enter, only the fencing can change the page.
    let new = in_pod(&rig, "new", hasty(&rig).args(SHORT_LEASE))?.start().await?;
    new.logged("became leader").await?;
    journal_is_taken_over(&rig).await?;

    let late = proxy.requests(is_page_write).pop().context("no write")?;
    let outcome =
        rig.api::<Lease>().replace(&late.name, &Default::default(), &serde_json::from_slice(&late.body)?).await;
    assert!(matches!(&outcome, Err(kube::Error::Api(status)) if status.is_conflict()), "{outcome:?}");
    Ok(())
}

#[tokio::test]
async fn nothing_that_a_tenant_can_write_is_taken_for_an_entry() -> Result<()> {
    let rig = Rig::new("forgery").await?;
    let tenant = rig.namespace(&rig.scoped("tenant")).create().await?.name_any();
    let slow = rig.driver.on(Rpc::Create, Fault::Hang);
    let sutler = hasty(&rig).start().await?;
    let victim = rig.claim("victim").create().await?;
    slow.caught(1).await?;
    let page = journal_pages(&rig).await?.pop().context("no page")?;
    slow.lift();
    let victims_volume = rig.bound(&victim).await?;
    sutler.kill();

    // The real entry, made out to the tenant's claim, wherever the tenant can put it.
    let claim = rig.claim("data").within(&tenant).create().await?;
    let (victim_uid, uid) = (victim.uid().context("no UID")?, claim.uid().context("no UID")?);
    let forged = json!(page.annotations()).to_string().replace(&format!("\\\"{victim_uid}"), &format!("\\\"{uid}"));
    assert!(forged.contains(&uid) && forged.contains(&victims_volume.name_any()));
    let marks = json!({"metadata": {"labels": page.labels(), "annotations": serde_json::from_str::<Value>(&forged)?}});
    rig.draft::<Lease>(&page.name_any()).within(&tenant).with(marks.clone()).create().await?;
    let patch = kube::api::Patch::Merge(marks);
    rig.api_in::<PersistentVolumeClaim>(&tenant).patch("data", &Default::default(), &patch).await?;

    let _sutler = hasty(&rig).start().await?;
    let volume = rig.bound(&claim).await?;
    assert_eq!(volume.name_any(), format!("pvc-{uid}"));
    assert_ne!(handle_of(&volume), handle_of(&victims_volume));
    Ok(())
}

#[tokio::test]
async fn ten_thousand_claims_on_a_dead_driver_fit_and_crowd_out_no_other_namespace() -> Result<()> {
    const CLAIMS: usize = 10_000;
    let rig = Setup::new("crowd").own_plane(PlaneOptions::bare()).start().await?;
    let tenant = rig.namespace(&rig.scoped("tenant")).create().await?.name_any();
    let class = rig.class(&rig.scoped("good")).parameters(json!({"good": "yes"})).create().await?.name_any();
    rig.claims("stuck", CLAIMS).await?;
    let dead = rig.driver.script(|call| call.create()?.parameters.is_empty().then(|| Fault::fail(Code::Unavailable)));
    let sutler = sutler(&rig).args(&["--retry-interval-start=5s", "--retry-interval-max=10s"]).start().await?;

    // The journal has stopped growing once the driver has heard every entry twice and nothing new.
    let entries = eventually("the journal stops growing", async || {
        let before = sutler.metrics().await?.sum("sutler_journal_entries", &[]) as usize;
        dead.caught(dead.hits() + before.max(1)).await?;
        let after = sutler.metrics().await?.sum("sutler_journal_entries", &[]) as usize;
        Ok((before == after).then_some(after))
    })
    .await?;
    println!("measured: {CLAIMS} waiting claims hold {entries} entries on {} pages", journal_pages(&rig).await?.len());
    assert!(entries < CLAIMS, "the journal grows with the backlog");

    let start = Instant::now();
    rig.claim("data").within(&tenant).class(&class).create().await?;
    rig.has_volumes(1).await?;
    measured("another namespace's claim behind 10,000 stuck ones, to its PV", start.elapsed());

    dead.lift();
    let made = async || Ok((rig.driver.ledger().created > CLAIMS).then_some(()));
    sutler_kit::eventually_within(Duration::from_secs(600), "every claim has its volume", made).await?;
    journal_is_empty(&rig).await?;
    let saved = rig.api::<PersistentVolume>().list_metadata(&Default::default()).await?.items.len();
    assert_eq!((saved, rig.driver.ledger().created), (CLAIMS + 1, CLAIMS + 1));
    Ok(())
}

#[tokio::test]
async fn a_requisite_topology_of_5000_nodes_is_stored_once_and_replayed() -> Result<()> {
    const CLAIMS: usize = 10;
    let rig = Setup::new("wide").own_plane(PlaneOptions::bare()).topology().start().await?;
    let name = |n| format!("ip-10-0-{}-{}.eu-central-1.compute.internal", n / 250, n % 250);
    rig.add_node("first", &name(0)).await?;
    in_parallel((1..5000).map(|n| rig.node(&name(n), &name(n)).create())).await?;
    let launch = hasty(&rig).arg("--timeout=5m");
    let slow = rig.driver.on(Rpc::Create, Fault::Hang);
    let sutler = launch.start().await?;
    let size = async || anyhow::Ok(json!(journal_pages(&rig).await?).to_string().len());

    rig.claims("first", 1).await?;
    slow.caught(1).await?;
    let for_one = size().await?;
    rig.claims("rest", CLAIMS - 1).await?;
    slow.caught(CLAIMS).await?;
    let for_all = size().await?;
    assert!(for_all < 2 * for_one, "one entry takes {for_one} bytes and {CLAIMS} take {for_all}");

    sutler.kill();
    slow.times(CLAIMS);
    rig.delete::<Node>(&name(1)).await?;
    let _sutler = launch.start().await?;
    rig.has_volumes(CLAIMS).await?;
    let requests = rig.driver.creates();
    let (sent, replayed) = requests.split_at(CLAIMS);
    assert_eq!(sent[0].accessibility_requirements.as_ref().map(|wanted| wanted.requisite.len()), Some(5000));
    assert!(replayed.len() == CLAIMS && replayed.iter().all(|request| sent.contains(request)));
    Ok(())
}
