//! Topology while nodes change. What is sent for nodes that stay as they are is in `cases/topology.yaml`.

use crate::harness::*;

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// The zones of the requisite topology of the last create.
fn last_requisite(rig: &Rig) -> Vec<String> {
    let requirement = rig.driver.creates().pop().and_then(|request| request.accessibility_requirements);
    requirement.into_iter().flat_map(|wanted| wanted.requisite).flat_map(|place| place.segments.into_values()).collect()
}

fn zone_of(volume: &PersistentVolume) -> Value {
    json!(volume.spec)["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"][0]["values"][0].take()
}

async fn choose(rig: &Rig, claim: &str, node: &str) -> Result<()> {
    rig.patch::<PersistentVolumeClaim>(claim, json!({"metadata": {"annotations": {SELECTED_NODE: node}}}))
        .await
        .map(drop)
}

async fn handed_back(rig: &Rig, claim: &str) -> Result<()> {
    let has_no_node = |claim: &PersistentVolumeClaim| !claim.annotations().contains_key(SELECTED_NODE);
    rig.wait_for(claim, "is handed back to the scheduler", has_no_node).await.map(drop)
}

async fn late_class(rig: &Rig) -> Result<String> {
    let class = rig.class(&rig.scoped("late")).with(json!({"volumeBindingMode": "WaitForFirstConsumer"}));
    Ok(class.create().await?.name_any())
}

#[tokio::test]
async fn a_label_that_comes_late_wakes_the_claim() -> Result<()> {
    let rig = Setup::new("late-label").topology().start().await?;
    let node = rig.scoped("a");
    rig.draft::<Node>(&node).create().await?;
    rig.csi_node(&node, "a").create().await?;
    let _sutler = sutler(&rig).args(NO_RETRY).start().await?;
    let chosen = rig.claim("chosen").on_node(&node).create().await?;
    let immediate = rig.claim("immediate").create().await?;
    rig.event(&chosen, "ProvisioningFailed", &rig.zone_key()).await?;
    rig.event(&immediate, "ProvisioningFailed", "topology").await?;
    assert_eq!(rig.driver.count(Rpc::Create), 0);

    rig.patch::<Node>(&node, json!({"metadata": {"labels": {rig.zone_key(): "east"}}})).await?;
    assert_eq!(zone_of(&rig.bound(&chosen).await?), "east");
    assert_eq!(zone_of(&rig.bound(&immediate).await?), "east");
    Ok(())
}

#[tokio::test]
async fn a_claim_whose_node_has_vanished_goes_back_to_the_scheduler() -> Result<()> {
    let rig = Setup::new("vanished").topology().start().await?;
    let (class, survivor) = (late_class(&rig).await?, rig.add_node("b", "west").await?);
    let _sutler = sutler(&rig).args(NO_RETRY).start().await?;
    let claim = rig.claim("data").class(&class).on_node(&rig.scoped("gone")).create().await?;
    handed_back(&rig, "data").await?;
    assert_eq!(rig.driver.count(Rpc::Create), 0);

    choose(&rig, "data", &survivor).await?;
    assert_eq!(zone_of(&rig.bound(&claim).await?), "west");
    Ok(())
}

#[tokio::test]
async fn a_node_that_vanishes_during_an_uncertain_create_changes_nothing() -> Result<()> {
    let rig = Setup::new("vanishing").topology().start().await?;
    let (class, node) = (late_class(&rig).await?, rig.add_node("a", "east").await?);
    rig.add_node("b", "west").await?;
    let _sutler = hasty(&rig).start().await?;
    let unsure = rig.driver.on(Rpc::Create, Fault::fail_after(Code::Unavailable));
    let claim = rig.claim("data").class(&class).on_node(&node).create().await?;
    unsure.caught(1).await?;

    rig.remove::<CSINode>(&node).await?;
    rig.remove::<Node>(&node).await?;
    unsure.caught(unsure.hits() + 3).await?;
    assert!(rig.get::<PersistentVolumeClaim>("data").await?.annotations().contains_key(SELECTED_NODE));
    unsure.lift();
    assert_eq!(zone_of(&rig.bound(&claim).await?), "east");
    let creates = rig.driver.creates();
    assert!(creates.iter().all(|request| *request == creates[0]));
    Ok(())
}

#[tokio::test]
async fn a_full_zone_sends_the_claim_back_and_the_next_choice_is_served() -> Result<()> {
    let rig = Setup::new("full-zone").topology().start().await?;
    let (full, free) = (rig.add_node("a", "east").await?, rig.add_node("b", "west").await?);
    let class = late_class(&rig).await?;
    let _sutler = sutler(&rig).args(NO_RETRY).arg("--strict-topology").start().await?;
    rig.driver.on(Rpc::Create, Fault::fail(Code::ResourceExhausted)).times(1);
    let claim = rig.claim("data").class(&class).on_node(&full).create().await?;
    handed_back(&rig, "data").await?;

    choose(&rig, "data", &free).await?;
    assert_eq!(zone_of(&rig.bound(&claim).await?), "west");
    assert_eq!((last_requisite(&rig), rig.driver.count(Rpc::Create)), (vec!["west".into()], 2));
    Ok(())
}

#[tokio::test]
async fn the_clusters_segments_follow_its_nodes() -> Result<()> {
    let rig = Setup::new("segments").topology().start().await?;
    let east = rig.add_node("a", "east").await?;
    let _sutler = sutler(&rig).start().await?;
    let mut claims = 0..;
    let mut offers = async |zones: &[&str]| {
        until(&format!("a new claim is offered {zones:?}"), async || {
            rig.provision(&format!("data-{}", claims.next().unwrap_or(0))).await?;
            Ok(last_requisite(&rig) == zones)
        })
        .await
    };
    offers(&["east"]).await?;
    let west = rig.add_node("b", "west").await?;
    offers(&["east", "west"]).await?;
    rig.patch::<Node>(&west, json!({"metadata": {"labels": {rig.zone_key(): "north"}}})).await?;
    offers(&["east", "north"]).await?;
    rig.remove::<Node>(&east).await?;
    offers(&["north"]).await
}
