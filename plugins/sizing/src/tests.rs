use sutler_sdk::testing::{self, json};

use super::*;

fn plan(plugin: &Sizing, requested: u64, limit: Option<u64>) -> Result<Plan, Refusal> {
    let mut request = testing::request("shop", "data");
    (request.claim.requested, request.claim.limit) = (requested, limit);
    let mut plan = testing::plan(&request);
    plan.parameters.insert("IOPS".into(), "1".into());
    plugin.provision(&request, &mut plan).map(|()| plan)
}

#[test]
fn the_size_rises_to_the_floor_and_then_to_a_step() {
    let plugin: Sizing = testing::load(json!({"floor": "5Gi", "step": "4Gi"})).unwrap();
    for (requested, size) in [(1, 8 * GI), (8 * GI, 8 * GI), (8 * GI + 1, 12 * GI)] {
        assert_eq!(plan(&plugin, requested, None).unwrap().size, size);
    }
    assert_eq!(plan(&plugin, GI, Some(8 * GI)).unwrap().size, 8 * GI);
    let denial = Refusal::deny("the volume would be 8Gi; raise the claim's storage limit of 2G");
    assert_eq!(plan(&plugin, GI, Some(2_000_000_000)), Err(denial));
    assert!(plan(&plugin, Size::MAX.0, None).is_err());
}

#[test]
fn sizes_are_read_as_kubernetes_writes_them() {
    for (floor, bytes) in [(json!("1.5Gi"), 3 * GI / 2), (json!("500M"), 500_000_000), (json!(4096), 4096)] {
        assert_eq!(testing::load::<Sizing>(json!({"floor": floor})).unwrap().floor, Some(Size(bytes)));
    }
    for floor in [json!("1GB"), json!("Gi"), json!("-1Gi"), json!("1.2.3"), json!("9000Pi"), json!(u64::MAX)] {
        let invalid = testing::load::<Sizing>(json!({"floor": floor})).unwrap_err();
        assert!(invalid.key == "floor" && invalid.message.contains("such as 10Gi"), "{invalid}");
    }
}

#[test]
fn parameters_follow_the_final_size() {
    let plugin: Sizing = testing::load(json!({"step": "100Gi", "parameters": {
        "iops": {"perGi": 20, "min": 3000, "max": 16000},
        "throughput": {"perGi": 0.25, "max": 1000},
        "type": {"tiers": [{"from": "200Gi", "value": "gp3"}, {"from": "1Ti", "value": "io2"}]},
    }}))
    .unwrap();
    for (gi, expected) in [
        (1, json!({"iops": "3000", "throughput": "25"})),
        (101, json!({"iops": "4000", "throughput": "50", "type": "gp3"})),
        (5000, json!({"iops": "16000", "throughput": "1000", "type": "io2"})),
    ] {
        assert_eq!(json!(*plan(&plugin, gi * GI, None).unwrap().parameters), expected);
    }
}

#[test]
fn bad_settings_name_their_key() {
    let derived = |rule| json!({"parameters": {"p": rule}});
    let tier = |from| json!({"from": from, "value": "a"});
    for (settings, key, cause) in [
        (json!({}), "", "sets nothing"),
        (json!({"step": 0}), "step", "above zero"),
        (derived(json!({})), "parameters.p", "either"),
        (derived(json!({"perGi": -1, "max": 1})), "parameters.p", "above zero"),
        (derived(json!({"perGi": 1})), "parameters.p", "needs a `max`"),
        (derived(json!({"perGi": 1, "min": 2, "max": 1})), "parameters.p", "above its `max`"),
        (derived(json!({"tiers": [tier("1Gi")], "max": 1})), "parameters.p", "only with"),
        (derived(json!({"tiers": [tier("2Gi"), tier("1Gi")]})), "parameters.p", "small to large"),
    ] {
        let invalid = testing::load::<Sizing>(settings).unwrap_err();
        assert!(invalid.key == key && invalid.message.contains(cause), "{invalid}");
    }
}
