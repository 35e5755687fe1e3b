//! Storage capacity tracking.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::CSIStorageCapacity;
use sutler_kit::csi::{GetCapacityResponse, Int64Value};

use crate::harness::*;

/// A driver with 10Gi, and a class `<rig>-late` that waits for its consumer.
async fn rig(label: &str) -> Result<Rig> {
    let setup = Setup::new(label).topology().capabilities(&[Capability::GetCapacity]).grants(&["capacity"]);
    let rig = setup.driver(|driver| driver.capacity = 10 << 30).start().await?;
    add_class(&rig, "late").await?;
    Ok(rig)
}

async fn add_class(rig: &Rig, name: &str) -> Result<()> {
    let class = rig.class(&rig.scoped(name)).parameters(json!({"pool": name, "csi.storage.k8s.io/fstype": "xfs"}));
    class.with(json!({"volumeBindingMode": "WaitForFirstConsumer"})).create().await.map(drop)
}

/// No poll comes within a test's patience, so each refresh had another cause.
fn tracking(rig: &Rig) -> Launch {
    let flags = ["--enable-capacity", "--capacity-ownerref-level=-1", "--capacity-poll-interval=1h"];
    hasty(rig).args(&flags).env("NAMESPACE", &rig.name)
}

/// Waits until the objects are these, each written as `<class> <zone> <capacity>`.
async fn published(rig: &Rig, expected: &[&str]) -> Result<Vec<CSIStorageCapacity>> {
    let describe = |object: &CSIStorageCapacity| {
        let object = json!(object);
        let zone = &object["nodeTopology"]["matchLabels"][rig.zone_key()];
        let words = [&object["storageClassName"], zone, &object["capacity"]].map(|word| word.as_str().unwrap_or("?"));
        words.join(" ").replace(&rig.scoped(""), "").replace(&rig.name, "immediate")
    };
    let mut seen = Vec::new();
    let objects = eventually(&format!("the capacities are {expected:?}"), async || {
        let objects = rig.list().await?;
        seen = objects.iter().map(describe).collect();
        seen.sort();
        Ok((seen == expected).then_some(objects))
    })
    .await;
    objects.with_context(|| format!("saw {seen:?}"))
}

#[tokio::test]
async fn there_is_one_object_for_each_class_and_segment_as_they_come_and_go() -> Result<()> {
    let rig = rig("capacity").await?;
    let east = rig.add_node("a", "east").await?;
    rig.node(&rig.scoped("driverless"), "south").create().await?;
    let sutler = tracking(&rig).start().await?;
    let object = published(&rig, &["late east 10Gi"]).await?.remove(0);
    let labels = json!({
        "csi.storage.k8s.io/drivername": rig.driver.name(),
        "csi.storage.k8s.io/managed-by": "external-provisioner",
    });
    assert_eq!(json!(object.labels()), labels);
    assert!(object.name_any().starts_with("csisc-") && object.owner_references().is_empty());
    let question = json!({"Capacity": {
        "volume_capabilities": [],
        "parameters": {"pool": "late", "csi.storage.k8s.io/fstype": "xfs"},
        "accessible_topology": {"segments": {rig.zone_key(): "east"}},
    }});
    assert_eq!(json!(*rig.driver.calls(Rpc::Capacity)[0].request), question);

    rig.add_node("twin", "west").await?;
    rig.add_node("b", "west").await?;
    add_class(&rig, "more").await?;
    published(&rig, &["late east 10Gi", "late west 10Gi", "more east 10Gi", "more west 10Gi"]).await?;
    for (gauge, value) in [("desired_goal", 4.0), ("desired_current", 4.0), ("obsolete", 0.0)] {
        sutler.metric_until(&format!("csistoragecapacities_{gauge}"), &[], |now| now == value).await?;
    }

    rig.delete::<CSINode>(&east).await?;
    rig.delete::<StorageClass>(&rig.scoped("more")).await?;
    let last = published(&rig, &["late west 10Gi"]).await?.remove(0);
    rig.delete::<CSIStorageCapacity>(&last.name_any()).await?;
    published(&rig, &["late west 10Gi"]).await.map(drop)
}

#[tokio::test]
async fn a_create_and_a_delete_refresh_the_capacity() -> Result<()> {
    let rig = rig("refresh").await?;
    let node = rig.add_node("a", "east").await?;
    let _sutler = tracking(&rig).arg("--capacity-for-immediate-binding").start().await?;
    published(&rig, &["immediate east 10Gi", "late east 10Gi"]).await?;

    rig.bound(&rig.claim("data").class(&rig.scoped("late")).size("10Gi").on_node(&node).create().await?).await?;
    published(&rig, &["immediate east 0", "late east 0"]).await?;
    rig.delete::<PersistentVolumeClaim>("data").await?;
    published(&rig, &["immediate east 10Gi", "late east 10Gi"]).await.map(drop)
}

#[tokio::test]
async fn a_poll_writes_only_what_has_changed_and_survives_the_drivers_errors() -> Result<()> {
    let rig = rig("poll").await?;
    rig.add_node("a", "east").await?;
    let proxy = rig.proxy().await?;
    rig.driver.on(Rpc::Capacity, Fault::fail(Code::Unavailable)).times(2);
    let _sutler = tracking(&rig).via(&proxy).arg("--capacity-poll-interval=200ms").start().await?;
    published(&rig, &["late east 10Gi"]).await?;
    rig.driver.called(Rpc::Capacity, rig.driver.count(Rpc::Capacity) + 3).await?;
    assert_eq!(proxy.count(|request| request.is_write() && request.resource == "csistoragecapacities"), 1);

    let answer =
        GetCapacityResponse { available_capacity: 3 << 30, maximum_volume_size: Some(Int64Value { value: 1 << 30 }) };
    rig.driver.on(Rpc::Capacity, Fault::Answer(Reply::Capacity(answer)));
    assert_eq!(json!(published(&rig, &["late east 3Gi"]).await?[0].maximum_volume_size), "1Gi");
    Ok(())
}

#[tokio::test]
async fn a_predecessors_objects_are_adopted_or_removed_and_others_are_left() -> Result<()> {
    let rig = rig("adoption").await?;
    rig.add_node("a", "east").await?;
    for (name, zone, manager) in [
        ("one", "east", "external-provisioner"),
        ("two", "east", "external-provisioner"),
        ("obsolete", "gone", "external-provisioner"),
        ("foreign", "west", "someone-else"),
    ] {
        let topology = json!({"matchLabels": {rig.zone_key(): zone}});
        let object = json!({"storageClassName": rig.scoped("late"), "nodeTopology": topology, "capacity": "1Gi"});
        let draft = rig.draft::<CSIStorageCapacity>(name).with(object).label("csi.storage.k8s.io/managed-by", manager);
        draft.label("csi.storage.k8s.io/drivername", rig.driver.name()).create().await?;
    }

    let _sutler = tracking(&rig).start().await?;
    let objects = published(&rig, &["late east 10Gi", "late west 1Gi"]).await?;
    let names: BTreeSet<_> = objects.iter().map(ResourceExt::name_any).collect();
    assert!(names.contains("one") || names.contains("two"), "{names:?}");
    Ok(())
}

#[tokio::test]
async fn the_owner_is_found_by_walking_up_from_the_pod() -> Result<()> {
    let rig = rig("owner").await?;
    rig.add_node("a", "east").await?;
    let owned_by = |kind, uid| {
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": "driver", "uid": uid, "controller": true});
        json!({"metadata": {"ownerReferences": [owner]}})
    };
    let (labels, spec) = (json!({"app": "driver"}), json!({"containers": [{"name": "driver", "image": "driver"}]}));
    let template =
        json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}});
    let set = rig.draft::<ReplicaSet>("driver").with(owned_by("Deployment", Some("top".into()))).spec(template);
    let set = set.create().await?;
    let pod = rig.draft::<Pod>("driver-1").with(owned_by("ReplicaSet", set.uid())).spec(spec);
    let pod = pod.spec(json!({"serviceAccountName": "sidecar"})).create().await?;

    for (level, kind, uid) in
        [(0, "Pod", pod.uid()), (1, "ReplicaSet", set.uid()), (2, "Deployment", Some("top".into()))]
    {
        let launch = tracking(&rig).env("POD_NAME", "driver-1").arg(format!("--capacity-ownerref-level={level}"));
        let _sutler = launch.start().await?;
        until(&format!("the {kind} is the owner"), async || {
            let owners = json!(published(&rig, &["late east 10Gi"]).await?[0].owner_references());
            Ok((&owners[0]["kind"], &owners[0]["uid"], &owners[1]) == (&json!(kind), &json!(uid), &Value::Null))
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn without_its_permission_only_capacity_is_missing() -> Result<()> {
    let rig = Setup::new("uncounted").topology().capabilities(&[Capability::GetCapacity]).start().await?;
    rig.add_node("a", "east").await?;
    let sutler = tracking(&rig).arg("--capacity-for-immediate-binding").spawn()?;
    sutler.logged("missing permission to list csistoragecapacities").await?;
    rig.provision("data").await?;

    rig.grant(&["capacity"]).await?;
    until("the capacity is published", async || Ok(rig.list::<CSIStorageCapacity>().await?.len() == 1)).await
}
