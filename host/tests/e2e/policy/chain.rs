//! Running plugins: what they see and change, the sandbox's limits, and how their verdicts combine.

use std::time::Duration;

use sutler::{
    objects::{Map, Node, Timestamp},
    plan::{
        Name, Reclaim,
        topology::{Segments, Topology},
    },
    policy::Verdict,
};

use super::*;

const ROGUE: &str = "name: rogue, module: rogue";

fn zones(count: usize) -> Topology {
    let segment =
        |n| Map::from([("zone".into(), format!("z{n}")), ("example.com/node".into(), format!("node-{n:04}"))]);
    Topology::starting_at(Segments::new((0..count).map(segment)), 0)
}

fn reclaim(policy: &Policy, annotations: serde_json::Value) -> (Result<(), Refusal>, Vec<Step>) {
    let volume = object(json!({
        "metadata": {"name": "pv-1", "labels": {"tier": "gold"}, "annotations": annotations},
        "spec": {
            "capacity": {"storage": "2"},
            "storageClassName": "fast",
            "claimRef": {"namespace": "shop", "name": "data", "uid": "uid-1"},
            "csi": {"driver": "d", "volumeHandle": "vol-7", "volumeAttributes": {"pool": "a"}},
        },
    }));
    policy.reclaim(&Arc::new(Reclaim { driver: "d".into(), volume, now: Timestamp::from_second(1000).unwrap() }))
}

#[tokio::test]
async fn every_input_reaches_a_plugin() -> Result<()> {
    let policy = load(&[ROGUE]).await?;
    let mut request = request("echo");
    Arc::make_mut(&mut request.claim).spec.data_source = object(json!({"kind": "VolumeSnapshot", "name": "nightly"}));
    Arc::make_mut(&mut request.class).parameters.extend([
        ("csi.storage.k8s.io/node-stage-secret-name".into(), "key".into()),
        ("csi.storage.k8s.io/node-stage-secret-namespace".into(), "vault".into()),
    ]);
    request.node = Some(Arc::new(Node::with_labels("n1", Map::from([("rack".into(), "7".into())]))));
    request.mutable_parameters.insert("iops".into(), "3000".into());
    request.topology = Some(zones(1));
    let seen = decide(&policy, request).1.remove(0).log.remove(0);
    for part in [
        r#"namespace: "shop", name: "data", uid: "uid-1", labels: {}, annotations: {"rogue": "echo"}"#,
        r#"["ReadWriteOnce"], block: false, requested: 1073741824, limit: Some(4294967296)"#,
        r#"namespace: Metadata { name: "shop", labels: {"team": "web"}"#,
        r#"class: Metadata { name: "fast""#,
        r#"Node { name: "n1", labels: {"rack": "7"} }"#,
        r#"kind: "VolumeSnapshot", namespace: "shop", name: "nightly""#,
        r#"mutable_parameters: {"iops": "3000"}, requisite_topology: [{"example.com/node": "node-0000", "zone": "z0"}]"#,
        r#"driver: "disk.example.com", now: 1000"#,
        r#"name: "pvc-uid-1", exact_name: false, parameters: {"type": "gp3"}"#,
        r#"secrets: {"node-stage": SecretRef { namespace: "vault", name: "key" }}"#,
    ] {
        assert_has(&seen, part);
    }

    let (_, steps) = reclaim(&policy, json!({"rogue": "echo", "sutler.io/deferred": "1970-01-01T00:10:00Z uid-1"}));
    for part in [
        r#"name: "pv-1", driver: "d", handle: "vol-7", class: "fast", size: 2, labels: {"tier": "gold"}"#,
        r#"attributes: {"pool": "a"}, claim: ClaimRef { namespace: "shop", name: "data", uid: "uid-1" }"#,
        "deferred_since: Some(600), now: 1000",
    ] {
        assert_has(&steps[0].log[0], part);
    }
    Ok(())
}

#[tokio::test]
async fn every_plan_field_can_be_changed_and_is_traced() -> Result<()> {
    let policy = load(&["name: rogue, module: rogue, grants: [exactNames, secrets, reclaimPolicy]"]).await?;
    let mut request = request(
        "name:n;exact;size:2147483648;fs-type:xfs;mount-option:ro;reverse-topology;retain;\
         parameter:type=io2;label:l=1;annotation:a=2;secret:provisioner=key",
    );
    request.topology = Some(zones(5000));
    let (plan, steps) = decide(&policy, request);
    assert!(plan?.preferred.iter().eq((0..5000).rev()));
    let mut changes: Vec<_> = steps[0].changes.iter().map(ToString::to_string).collect();
    assert_has(changes.remove(5), r#"and 4997 more" -> "example.com/node=node-4999,zone=z4999; "#);
    let expected = [
        r#"name: "pvc-uid-1" -> "n""#,
        r#"exactName: "false" -> "true""#,
        r#"size: "1Gi" -> "2Gi""#,
        r#"fsType: none -> "xfs""#,
        r#"mountOptions: none -> "ro""#,
        r#"reclaimPolicy: "Delete" -> "Retain""#,
        r#"parameters.type: "gp3" -> "io2""#,
        r#"labels.l: none -> "1""#,
        r#"annotations.a: none -> "2""#,
        r#"secrets.provisioner: none -> "default/key""#,
    ];
    assert_eq!(changes, expected);
    Ok(())
}

#[tokio::test]
async fn each_fault_is_named_and_spoils_no_other_call() -> Result<()> {
    let policy = load(&[ROGUE]).await?;
    let more = [
        ("exact", "grant for exact names"),
        ("retain", "needs the grant"),
        ("secret:provisioner=key", "grant for secrets"),
        ("secret:other=key", "not a purpose"),
        ("size:1", "less than the claim's request"),
        ("size:18446744073709551615", "more than CSI can ask for"),
        ("prefer:zone=elsewhere", "not in the requisite"),
    ];
    // More at once than the pool has room for.
    std::thread::scope(|scope| {
        for (act, expected) in FAULTS.into_iter().chain(more) {
            let policy = &policy;
            scope.spawn(move || {
                let outcome = decide(policy, request(act)).0;
                let Err(Refusal::Fault { plugin, cause }) = outcome else { panic!("{act}: {outcome:?}") };
                assert_eq!(plugin, "rogue");
                assert_has(cause, expected);
                assert_eq!(decide(policy, request("count")).0.unwrap().labels["calls"], "0");
            });
        }
    });
    Ok(())
}

#[tokio::test]
async fn limits_are_set_per_plugin() -> Result<()> {
    let policy = load(&["name: a, module: rogue, limits: {time: 100ms, memory: 4Mi, log: 100, output: 1Ki}"]).await?;
    for (act, expected) in [
        ("loop", "time limit of 100ms"),
        ("allocate", "memory limit of 4Mi"),
        ("log:one;log:two", "log limit of 100"),
        (&format!("deny:{}", "x".repeat(2000)), "output limit of 1Ki"),
    ] {
        assert_has(decide(&policy, request(act)).0.unwrap_err(), expected);
    }
    Ok(())
}

#[tokio::test]
async fn plugins_run_in_order_until_one_refuses() -> Result<()> {
    let policy = load(&[
        "name: naming, module: naming",
        "name: other-class, module: rogue, classes: [slow], settings: {act: trap}",
        "name: shadow-change, module: rogue, mode: shadow, settings: {act: 'name:never'}",
        "name: shadow-fault, module: rogue, mode: shadow, settings: {act: trap}",
        "name: last, module: rogue, namespaces: [sh*], settings: {act: 'size:2000000000'}",
    ])
    .await?;
    let (plan, steps) = decide(&policy, request(""));
    let plan = plan?;
    assert_eq!((plan.name, plan.size), (Name::Chosen("shop-data".into()), 2_000_000_000));
    assert_eq!(steps.iter().map(|step| step.verdict.name()).collect::<Vec<_>>(), ["allow", "allow", "fault", "allow"]);
    assert_eq!(steps[1].changes[0].to_string(), r#"name: "shop-data" -> "never""#);

    let policy = load(&["name: first, module: rogue", "name: second, module: rogue"]).await?;
    let (denied, steps) = decide(&policy, request("deny:no\nway"));
    assert_eq!((denied, steps.len()), (Err(Refusal::Denied { plugin: "first".into(), reason: "no way".into() }), 1));
    for (until, seconds) in [(1060, 60), (u64::MAX, 365 * 24 * 3600)] {
        let deferred = decide(&policy, request(&format!("defer-until:{until}"))).0;
        assert!(matches!(deferred, Err(Refusal::Deferred { after, .. }) if after.as_secs() == seconds));
    }
    Ok(())
}

#[tokio::test]
async fn a_volume_is_deleted_only_if_no_plugin_objects() -> Result<()> {
    let deferred = |plugin: &str, seconds| Refusal::Deferred {
        plugin: plugin.into(),
        reason: "in its grace period".into(),
        after: Duration::from_secs(seconds),
    };
    for (first, second, expected) in [
        ("", "", Ok(())),
        ("grace:60", "", Err(deferred("a", 60))),
        ("grace:60", "grace:10", Err(deferred("a", 60))),
        ("grace:60", "grace:90", Err(deferred("b", 90))),
        ("grace:60", "keep:mine", Err(Refusal::Denied { plugin: "b".into(), reason: "mine".into() })),
        ("", "flood", Err(Refusal::Fault { plugin: "b".into(), cause: "it passed its log limit of 16Ki".into() })),
    ] {
        let policy = load(&[
            "name: no-hook, module: foreign",
            "name: shadow, module: rogue, mode: shadow, settings: {act: 'keep:all'}",
            "name: elsewhere, module: rogue, namespaces: [bank], settings: {act: 'keep:all'}",
            &format!("name: a, module: rogue, classes: [fast], settings: {{act: '{first}'}}"),
            &format!("name: b, module: rogue, settings: {{act: '{second}'}}"),
        ])
        .await?;
        let (outcome, steps) = reclaim(&policy, json!({}));
        assert_eq!(outcome, expected);
        assert_eq!(steps[0].verdict, Verdict::Keep { reason: "all".into() });
    }
    Ok(())
}

#[tokio::test]
async fn a_plugin_built_before_the_interface_grew_still_runs() -> Result<()> {
    let policy = load(&["name: old, module: foreign"]).await?;
    assert_eq!(decide(&policy, request("")).0?.name, Name::Chosen("foreign-data".into()));
    Ok(())
}

#[tokio::test]
async fn wasi_is_empty_and_the_same_in_every_call() -> Result<()> {
    let policy = load(&["name: wasi, module: foreign"]).await?;
    let log = || decide(&policy, request("")).1.remove(0).log;
    assert_eq!(log()[0], "variables=0 arguments=0 directories=0 time=0");
    assert_eq!(log(), log());
    assert_has(
        decide(&policy, request("network")).0.unwrap_err(),
        "wasi:sockets/instance-network, which plugins may not",
    );
    Ok(())
}
