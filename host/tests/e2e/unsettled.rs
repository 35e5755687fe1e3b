//! Entries that cannot be settled: they stay, they show, and only an operator drops them.

use crate::harness::*;

async fn status_entries(rig: &Rig) -> Result<Vec<Value>> {
    let mut status: Value = serde_json::from_str(&command(rig, &["status", "-o", "json"]).await?)?;
    Ok(serde_json::from_value(status["journals"][0]["entries"].take())?)
}

#[tokio::test]
async fn a_stuck_entry_shows_everywhere_and_stays_until_it_is_dismissed() -> Result<()> {
    let rig = Rig::new("stuck").await?;
    let aborting = rig.driver.on(Rpc::Create, Fault::fail_after(Code::Aborted));
    let sutler = hasty(&rig).start().await?;
    let claim = rig.claim("data").create().await?;
    rig.driver.holds(1).await?;
    let name = rig.driver.volume_names().remove(0);

    rig.event(&claim, "ProvisioningUnsettled", &name).await?;
    sutler.metric_until("sutler_journal_unsettled_entries", &[], |entries| entries == 1.0).await?;
    sutler.metric_until("sutler_journal_oldest_unsettled_seconds", &[], |age| age > 0.0).await?;
    assert!(command(&rig, &["status"]).await?.contains(&name));

    rig.remove::<PersistentVolumeClaim>("data").await?;
    rig.event(&journal_pages(&rig).await?[0], "ProvisioningUnsettled", &name).await?;
    aborting.caught(aborting.hits() + 3).await?;
    let entries = status_entries(&rig).await?;
    assert_eq!((entries.len(), &entries[0]["volume"]), (1, &json!(name)));

    let told = command(&rig, &["dismiss", "--volume", &name]).await?;
    assert!(told.contains(&name) && told.contains("orphan"), "{told}");
    sutler.metric_until("sutler_journal_entries", &[], |entries| entries == 0.0).await?;
    aborting.lift();
    throughout(
        QUIET,
        "it is forgotten",
        async || Ok(journal(&rig).await?.is_empty() && rig.volumes().await?.is_empty()),
    )
    .await
}

#[tokio::test]
async fn an_entry_whose_secret_is_gone_waits_for_it() -> Result<()> {
    let rig = Setup::new("secretless").grants(&["secrets"]).start().await?;
    set_parameters(&rig, provisioner_secret(&rig, "login")).await?;
    rig.secret("login", json!({"password": "first"})).create().await?;
    let unknown = rig.driver.on(Rpc::Create, Fault::fail_after(Code::Unavailable));
    let sutler = hasty(&rig).start().await?;
    let claim = rig.claim("data").create().await?;
    rig.driver.holds(1).await?;

    sutler.kill();
    unknown.lift();
    rig.delete::<Secret>("login").await?;
    let sutler = hasty(&rig).start().await?;
    rig.event(&claim, "ProvisioningUnsettled", "login").await?;
    rig.remove::<PersistentVolumeClaim>("data").await?;
    sutler.metric_until("sutler_journal_unsettled_entries", &[], |entries| entries == 1.0).await?;
    throughout(QUIET, "the entry stays", async || Ok(journal(&rig).await?.len() == 1)).await?;

    rig.secret("login", json!({"password": "second"})).create().await?;
    nothing_is_left(&rig).await?;
    assert_eq!(rig.driver.creates().pop().context("no create")?.secrets["password"], "second");
    Ok(())
}

#[tokio::test]
async fn an_entry_whose_source_is_gone_stays() -> Result<()> {
    let rig = Setup::new("sourceless").capabilities(&[Capability::CloneVolume]).start().await?;
    let _sutler = hasty(&rig).start().await?;
    let source = rig.provision("source").await?;
    let unknown = rig.driver.on(Rpc::Create, Fault::fail_after(Code::Unavailable));
    let missing = rig.driver.on(Rpc::Create, Fault::fail(Code::NotFound));
    rig.claim("copy").spec(json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "source"}})).create().await?;
    rig.driver.holds(2).await?;

    rig.delete_all::<PersistentVolumeClaim>().await?;
    rig.gone::<PersistentVolume>(&source.name_any()).await?;
    unknown.lift();
    missing.caught(3).await?;
    assert_eq!(status_entries(&rig).await?[0]["volume"], rig.driver.volume_names()[0]);
    missing.lift();
    nothing_is_left(&rig).await
}

#[tokio::test]
async fn dismissing_a_policy_replans_the_claims_pinned_to_it() -> Result<()> {
    let rig = Setup::new("dismiss").grants(&["policy"]).start().await?;
    rig.set_naming_policy("old-{claim}").await?;
    rig.driver.script(|call| call.subject().starts_with("old-").then(|| Fault::fail_after(Code::Aborted)));
    let other = rig.driver.script(|call| call.subject().starts_with("new-other").then(|| Fault::fail(Code::Aborted)));
    let sutler = hasty(&rig).policy().start().await?;
    let claims = rig.claims("data", 3).await?;
    rig.driver.holds(3).await?;
    let orphans = rig.driver.volume_names();
    let digest = status_entries(&rig).await?[0]["policy"].as_str().context("no digest")?.to_owned();

    rename(&rig, &sutler, "new-{claim}").await?;
    rig.event(&claims[0], "ProvisioningUnsettled", &digest).await?;
    rig.claim("other").create().await?;
    other.caught(1).await?;

    let told = command(&rig, &["dismiss", "--policy", &digest]).await?;
    assert!(orphans.iter().all(|name| told.contains(name)) && !told.contains("new-other"), "{told}");
    for claim in &claims {
        assert!(rig.bound(claim).await?.name_any().starts_with("new-data-"));
    }
    rig.event(&claims[0], "JournalEntryDismissed", &orphans[0]).await?;
    until("only the other policy's entry is left", async || {
        Ok(matches!(&journal(&rig).await?[..], [entry] if entry.contains("new-other")))
    })
    .await
}
