//! What `deploy/` ships agrees with the sidecar and with itself.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::Value;
use sutler_kit::{Setup, output_of, tools, until, workspace};

use crate::harness::*;

/// The words of a file that are names of metrics.
fn metrics_in(file: &str) -> Result<BTreeSet<String>> {
    const PREFIXES: [&str; 6] = ["sutler_", "csi_", "controller_", "workqueue_", "leader_election_", "process_"];
    let text = fs::read_to_string(workspace().join(file))?;
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    Ok(words.filter(|word| PREFIXES.iter().any(|prefix| word.starts_with(prefix))).map(String::from).collect())
}

#[tokio::test]
async fn the_sidecar_serves_every_metric_that_the_alerts_and_the_dashboard_use() -> Result<()> {
    let mut missing = BTreeSet::new();
    for file in ["deploy/chart/monitoring/alerts.yaml", "deploy/chart/monitoring/dashboard.json"] {
        let used = metrics_in(file)?;
        assert!(used.contains("sutler_leader"), "{file} was not understood");
        missing.extend(used);
    }

    let rig = Setup::new("monitoring").attaching().grants(&["policy"]).start().await?;
    rig.set_naming_policy("{claim}").await?;
    let sidecar = sutler(&rig).policy().args(&["--roles=provisioner,attacher", "--leader-election"]).start().await?;
    // As with stock, a class's counters of failures appear with its first failure.
    let _faults =
        [Rpc::Create, Rpc::Delete].map(|rpc| rig.driver.on(rpc, Fault::Fail(Code::Internal, "once".into())).times(1));
    rig.provision("data").await?;
    rig.remove::<PersistentVolumeClaim>("data").await?;

    let served = until("every metric is served", async || {
        let page = sidecar.metrics().await?.0;
        missing.retain(|name| !page.lines().any(|line| line.split(['{', ' ']).next() == Some(name)));
        Ok(missing.is_empty())
    })
    .await;
    served.map_err(|error| error.context(format!("missing: {missing:?}")))
}

#[tokio::test]
async fn a_sidecar_that_has_never_reached_its_driver_can_be_alerted_on() -> Result<()> {
    let rig = Rig::new("unreached").await?;
    rig.driver.stop().await;
    let sidecar = sutler(&rig).spawn()?;
    sidecar.logged("waiting for the driver").await?;

    assert!(sidecar.metrics().await?.0.lines().any(|line| line == "sutler_driver_connected 0"));
    Ok(())
}

/// The name, kind and rules of each role in a stream of YAML documents.
fn roles_in(yaml: &str) -> Result<BTreeSet<String>> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(yaml)?;
    let roles = objects.into_iter().filter(|object| object["rules"].is_array()).map(|mut role| {
        role.sort_all_objects();
        format!("{} {} {}", role["metadata"]["name"], role["kind"], role["rules"])
    });
    Ok(roles.collect())
}

#[test]
fn the_chart_grants_exactly_the_rules_that_these_tests_run_under() -> Result<()> {
    let mut tested = BTreeSet::new();
    for file in fs::read_dir(workspace().join("deploy/chart/rbac"))? {
        tested.extend(roles_in(&fs::read_to_string(file?.path())?)?);
    }
    let mut helm = Command::new(tools::find("helm")?);
    helm.args(["template", "sutler", "deploy/chart", "--values=deploy/test/everything.yaml"]).current_dir(workspace());

    assert!(!tested.is_empty());
    assert_eq!(roles_in(&output_of(&mut helm)?)?, tested);
    Ok(())
}
