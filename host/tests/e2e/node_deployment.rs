//! `--node-deployment`: a provisioner, a driver and a journal on each node, with no permission to read Nodes.

use k8s_openapi::api::storage::v1::CSIStorageCapacity;
use sutler_kit::Driver;
use sutler_kit::driver::DriverOptions;

use crate::harness::*;

const KEY: &str = "example.com/node";

/// One node's driver, and the command line of the provisioner beside it.
fn node(rig: &Rig, name: &str, capacity: i64) -> Result<(Driver, Launch)> {
    let options = DriverOptions {
        name: rig.driver.name().into(),
        capabilities: vec![Capability::CreateDeleteVolume, Capability::GetCapacity],
        topology: true,
        node_segment: [(KEY.into(), name.into())].into(),
        capacity,
        ..<_>::default()
    };
    std::fs::create_dir(rig.dir().join(name))?;
    let driver = Driver::start(&rig.dir().join(name).join("csi.sock"), options)?;
    // CSI wants a volume's ID to be unique across all of a driver's nodes.
    driver.ledger().created = 1000 * name.bytes().map(usize::from).sum::<usize>();
    let flags = ["--node-deployment", "--node-deployment-base-delay=200ms", "--node-deployment-max-delay=400ms"];
    let launch =
        hasty(rig).args(&flags).env("NODE_NAME", name).arg(format!("--csi-address={}", driver.socket().display()));
    Ok((driver, launch))
}

#[tokio::test]
async fn each_node_makes_and_deletes_only_its_own_volumes() -> Result<()> {
    let rig = Rig::new("per-node").await?;
    let ((a, on_a), (b, on_b)) = (node(&rig, "a", 1 << 40)?, node(&rig, "b", 1 << 40)?);
    let (_on_a, _on_b) = (on_a.start().await?, on_b.start().await?);
    rig.claim("elsewhere").on_node("c").create().await?;
    let here = rig.bound(&rig.claim("here").on_node("a").create().await?).await?;
    let there = rig.bound(&rig.claim("there").on_node("b").create().await?).await?;
    assert_eq!((a.volume_names(), b.volume_names()), (vec![here.name_any()], vec![there.name_any()]));
    let spec = json!(here.spec);
    let term = json!({"matchExpressions": [{"key": KEY, "operator": "In", "values": ["a"]}]});
    assert_eq!(spec["nodeAffinity"]["required"]["nodeSelectorTerms"], json!([term]));
    let identity = spec["csi"]["volumeAttributes"]["storage.kubernetes.io/csiProvisionerIdentity"].to_string();
    assert!(identity.ends_with(&format!("{}-a\"", rig.driver.name())), "{identity}");

    rig.delete::<PersistentVolumeClaim>("here").await?;
    rig.gone::<PersistentVolume>(&here.name_any()).await?;
    assert_eq!((a.volume_names().len(), b.volume_names().len(), b.count(Rpc::Delete)), (0, 1, 0));
    Ok(())
}

#[tokio::test]
async fn an_immediate_claim_goes_to_one_node_that_is_allowed_and_has_room() -> Result<()> {
    let rig = Rig::new("competing").await?;
    let nodes =
        [node(&rig, "a", 1 << 40)?, node(&rig, "b", 1 << 40)?, node(&rig, "full", 1)?, node(&rig, "shy", 1 << 40)?];
    let [(a, on_a), (b, on_b), (full, on_full), (shy, on_shy)] = nodes;
    let launches = [on_a, on_b, on_full, on_shy.arg("--node-deployment-immediate-binding=false")];
    let _sutlers = in_parallel(launches.iter().map(Launch::start)).await?;

    for claim in rig.claims("data", 8).await? {
        rig.bound(&claim).await?;
    }
    assert_eq!(a.count(Rpc::Create) + b.count(Rpc::Create), 8);
    assert_eq!((full.count(Rpc::Create), shy.count(Rpc::Create)), (0, 0));

    let only_b = json!({"allowedTopologies": [{"matchLabelExpressions": [{"key": KEY, "values": ["b"]}]}]});
    let class = rig.class(&rig.scoped("only-b")).with(only_b).create().await?.name_any();
    for n in 0..4 {
        let volume = rig.bound(&rig.claim(&format!("picky-{n}")).class(&class).create().await?).await?;
        assert!(b.volume_names().contains(&volume.name_any()));
    }
    Ok(())
}

#[tokio::test]
async fn a_nodes_journal_is_replayed_by_that_node_alone() -> Result<()> {
    let rig = Rig::new("node-journal").await?;
    let ((a, on_a), (b, on_b)) = (node(&rig, "a", 1 << 40)?, node(&rig, "b", 1 << 40)?);
    let doomed = on_a.start().await?;
    let unanswered = a.on(Rpc::Create, Fault::HangAfter);
    rig.claim("lost").on_node("a").create().await?;
    unanswered.caught(1).await?;
    doomed.kill();
    unanswered.lift();
    rig.remove::<PersistentVolumeClaim>("lost").await?;

    let _on_b = on_b.start().await?;
    rig.bound(&rig.claim("other").on_node("b").create().await?).await?;
    until("only the dead node's entry is open", async || Ok(journal(&rig).await?.len() == 1)).await?;
    assert!(journal_pages(&rig).await?.len() >= 2);
    assert_eq!((a.volume_names().len(), b.count(Rpc::Create)), (1, 1));

    let _on_a = on_a.start().await?;
    journal_is_empty(&rig).await?;
    a.holds(0).await?;
    assert_eq!((b.volume_names().len(), b.count(Rpc::Delete)), (1, 0));
    Ok(())
}

#[tokio::test]
async fn each_node_publishes_its_own_capacity() -> Result<()> {
    let rig = Setup::new("node-capacity").grants(&["capacity"]).start().await?;
    let nodes = [node(&rig, "a", 1 << 30)?, node(&rig, "b", 2 << 30)?];
    let flags = ["--enable-capacity", "--capacity-ownerref-level=-1", "--capacity-for-immediate-binding"];
    let launches = nodes.each_ref().map(|(_, launch)| launch.clone().args(&flags).env("NAMESPACE", &rig.name));
    let _sutlers = in_parallel(launches.iter().map(Launch::start)).await?;

    let published = async || {
        let describe = |object: CSIStorageCapacity| {
            let manager = object.labels().get("csi.storage.k8s.io/managed-by");
            json!([manager, json!(object.node_topology)["matchLabels"][KEY], object.capacity]).to_string()
        };
        let mut seen: Vec<_> = rig.list().await?.into_iter().map(describe).collect();
        seen.sort();
        Ok(seen == [r#"["external-provisioner-a","a","1Gi"]"#, r#"["external-provisioner-b","b","2Gi"]"#])
    };
    until("each node has its object", published).await?;
    throughout(QUIET, "neither removes the other's", published).await
}
