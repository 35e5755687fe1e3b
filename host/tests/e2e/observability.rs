//! What dashboards, probes and log collectors that were set up for the stock sidecars find.

use std::collections::BTreeSet;

use crate::harness::*;

/// Each family that both sidecars serve, with the names of its labels.
const STOCK_METRICS: &[(&str, &str)] = &[
    ("controller_persistentvolume_delete_duration_seconds_bucket", "class le"),
    ("controller_persistentvolume_delete_failed_total", "class"),
    ("controller_persistentvolume_delete_total", "class"),
    ("controller_persistentvolumeclaim_provision_duration_seconds_bucket", "class le source"),
    ("controller_persistentvolumeclaim_provision_failed_total", "class source"),
    ("controller_persistentvolumeclaim_provision_total", "class source"),
    ("csi_sidecar_operations_seconds_bucket", "driver_name grpc_status_code le method_name"),
    ("leader_election_master_status", "name"),
    ("process_cpu_seconds_total", ""),
    ("process_resident_memory_bytes", ""),
    ("process_start_time_seconds", ""),
    ("workqueue_adds_total", "name"),
    ("workqueue_depth", "name"),
    ("workqueue_longest_running_processor_seconds", "name"),
    ("workqueue_queue_duration_seconds_bucket", "le name"),
    ("workqueue_retries_total", "name"),
    ("workqueue_unfinished_work_seconds", "name"),
    ("workqueue_work_duration_seconds_bucket", "le name"),
];

/// Each series of a metrics page, without its value.
fn series(page: &str) -> BTreeSet<&str> {
    page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| Some(line.rsplit_once(' ')?.0)).collect()
}

fn shape(series: &str) -> (&str, String) {
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    let labels: BTreeSet<_> = labels.split(',').filter_map(|label| Some(label.split_once('=')?.0)).collect();
    (name, Vec::from_iter(labels).join(" "))
}

#[tokio::test]
async fn the_metrics_have_the_stock_names_labels_and_values() -> Result<()> {
    let rig = Setup::new("metrics").attaching().start().await?;
    let sutler = hasty(&rig).args(&["--roles=provisioner,attacher", "--leader-election"]).start().await?;
    rig.driver.on(Rpc::Create, Fault::fail(Code::Cancelled)).times(1);
    rig.driver.on(Rpc::Delete, Fault::fail(Code::NotFound)).times(1);
    let volume = rig.provision("data").await?.name_any();
    let attachment = rig.attached(&rig.attachment(&volume, &rig.add_node("a", "east").await?).create().await?).await?;
    rig.remove::<VolumeAttachment>(&attachment.name_any()).await?;
    rig.delete::<PersistentVolumeClaim>("data").await?;
    let class = [("class", rig.name.as_str())];
    sutler
        .metric_until("controller_persistentvolume_delete_duration_seconds_count", &class, |count| count > 0.0)
        .await?;

    let metrics = sutler.metrics().await?;
    let shapes: BTreeSet<_> = series(&metrics.0).into_iter().map(shape).collect();
    let missing = STOCK_METRICS.iter().filter(|(name, labels)| !shapes.contains(&(*name, labels.to_string())));
    assert_eq!(Vec::from_iter(missing), Vec::<&(&str, &str)>::new());
    for counter in ["claim_provision_total", "claim_provision_failed_total", "_delete_total", "_delete_failed_total"] {
        assert_eq!(metrics.sum(&format!("controller_persistentvolume{counter}"), &class), 1.0, "{counter}");
    }
    for (method, code) in [
        ("CreateVolume", "Canceled"),
        ("CreateVolume", "OK"),
        ("ControllerPublishVolume", "OK"),
        ("ControllerUnpublishVolume", "OK"),
        ("DeleteVolume", "NotFound"),
        ("DeleteVolume", "OK"),
    ] {
        let method = format!("/csi.v1.Controller/{method}");
        let labels =
            [("driver_name", rig.driver.name()), ("method_name", &method), ("grpc_status_code", code), ("le", "600")];
        assert_eq!(metrics.sum("csi_sidecar_operations_seconds_bucket", &labels), 1.0, "{method} {code}");
    }
    for queue in ["claims", "volumes", "csi-attacher-va"] {
        assert!(metrics.sum("workqueue_adds_total", &[("name", queue)]) > 0.0, "{queue}");
    }
    assert_eq!(metrics.sum("leader_election_master_status", &[("name", "")]), 1.0);
    Ok(())
}

#[tokio::test]
async fn nothing_that_a_tenant_names_becomes_a_label() -> Result<()> {
    let rig = Setup::new("labels").grants(&["policy"]).start().await?;
    rig.set_naming_policy("{claim}").await?;
    let sutler = hasty(&rig).policy().start().await?;
    let source = json!({"apiGroup": "example.com", "kind": "Tenants", "name": "tenants"});
    let populated = rig.claim("tenants-populated").spec(json!({"dataSource": source, "dataSourceRef": source}));
    rig.event(&populated.create().await?, "Provisioning", "populator").await?;
    rig.claim("tenants-classless").class("tenants-class").create().await?;
    rig.provision("tenants-data").await?;
    sutler.metric_until("sutler_policy_decisions_total", &[("plugin", "naming")], |count| count > 0.0).await?;

    let page = sutler.metrics().await?.0;
    assert_eq!(series(&page).into_iter().find(|series| series.to_lowercase().contains("tenants")), None);
    Ok(())
}

#[tokio::test]
async fn a_leader_and_a_standby_are_healthy_ready_and_scraped() -> Result<()> {
    let rig = Rig::new("probes").await?;
    let launch = sutler(&rig).args(LONG_LEASE).arg("--metrics-path=/stats");
    let leader = in_pod(&rig, "one", launch.clone())?.start().await?;
    leader.logged("became leader").await?;
    let standby = in_pod(&rig, "two", launch)?.start().await?;

    for (sidecar, leads) in [(&leader, 1), (&standby, 0)] {
        let (status, body) = sidecar.http("/healthz/leader-election").await?;
        assert_eq!((status, body.trim()), (200, "ok"));
        let gauge = format!("leader_election_master_status{{name=\"\"}} {leads}");
        until(&gauge, async || Ok(sidecar.http("/stats").await?.1.contains(&gauge))).await?;
        for unknown in ["/", "/healthz", "/metrics"] {
            assert_eq!(sidecar.http(unknown).await?.0, 404, "{unknown}");
        }
    }

    rig.driver.stop().await;
    until("the leader is not ready without its driver", async || Ok(leader.http("/readyz").await?.0 == 503)).await?;
    assert_eq!(leader.http("/healthz/leader-election").await?.0, 200);
    Ok(())
}

#[tokio::test]
async fn each_log_line_is_one_record_whatever_a_driver_says() -> Result<()> {
    for format in ["json", "text"] {
        let rig = Rig::new("logs").await?;
        let sutler = hasty(&rig).args(&["-v=5", "--leader-election", "--logging-format", format]).start().await?;
        rig.driver.on(Rpc::Create, Fault::Fail(Code::Internal, "first \"line\"\nforged line".into())).times(1);
        let volume = rig.provision("data").await?.name_any();
        sutler.terminate()?;
        assert!(sutler.exited().await?.success());

        let log = sutler.log();
        assert!(log.contains("forged line") && log.contains(&volume), "{log}");
        for line in log.lines() {
            assert!(!line.starts_with("forged"), "{log}");
            assert_eq!(
                serde_json::from_str::<Value>(line).is_ok_and(|record| record.is_object()),
                format == "json",
                "{line}"
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn each_missing_permission_is_named_by_verb_and_resource() -> Result<()> {
    let rig = Setup::new("denied").attaching().topology().only_grants(&["leases"]).start().await?;
    let node = rig.add_node("a", "east").await?;
    let sutler = hasty(&rig).args(&["--roles=provisioner,attacher", "--detach-guard=false"]).spawn()?;
    let mut rules = Vec::new();
    let mut lacks = async |verb: &str, group: &str, resource: &str| {
        sutler.logged(&format!("missing permission to {verb} {resource}")).await?;
        rules.push(json!({"apiGroups": [group], "resources": [resource], "verbs": [verb]}));
        rig.grant_rules("found", true, &json!(rules)).await
    };
    let (core, storage) = ("", "storage.k8s.io");

    for verb in ["list", "watch"] {
        for resource in ["persistentvolumeclaims", "persistentvolumes", "nodes"] {
            lacks(verb, core, resource).await?;
        }
        for resource in ["storageclasses", "csinodes", "volumeattachments"] {
            lacks(verb, storage, resource).await?;
        }
    }
    let claim = rig.claim("data").create().await?;
    lacks("create", core, "persistentvolumes").await?;
    lacks("create", core, "events").await?;
    let volume = rig.bound(&claim).await?.name_any();
    let attachment = rig.attachment(&volume, &node).create().await?;
    lacks("patch", storage, "volumeattachments").await?;
    lacks("patch", storage, "volumeattachments/status").await?;
    rig.remove::<VolumeAttachment>(&rig.attached(&attachment).await?.name_any()).await?;
    rig.delete::<PersistentVolumeClaim>("data").await?;
    for verb in ["get", "patch", "delete"] {
        lacks(verb, core, "persistentvolumes").await?;
    }
    nothing_is_left(&rig).await
}

#[tokio::test]
async fn an_election_without_its_permission_says_so() -> Result<()> {
    let rig = Setup::new("no-lease").only_grants(&["provisioner"]).start().await?;
    let sutler = hasty(&rig).args(SHORT_LEASE).spawn()?;
    sutler.logged("missing permission to get leases").await?;
    rig.grant(&["leases"]).await?;
    rig.provision("data").await.map(drop)
}
