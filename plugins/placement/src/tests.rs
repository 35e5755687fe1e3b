use sutler_sdk::Node;
use sutler_sdk::testing::{self, json};

use super::*;

/// A request whose segments are these hosts, each in the zone that its first letter names.
fn request(namespace: &str, claim: &str, hosts: &str) -> Request {
    let segment = |host: &str| Map::from([(Placement::default().key, host[..1].into()), ("host".into(), host.into())]);
    let mut request = testing::request(namespace, claim);
    *request.requisite_topology = hosts.split_whitespace().map(segment).collect();
    request
}

fn order(plugin: &Placement, request: &Request) -> String {
    let plan = testing::provision(plugin, request).unwrap();
    plan.preferred_topology.iter().map(|segment| &*segment["host"]).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_first_matching_rule_orders_the_zones_and_drops_none() {
    let plugin: Placement = testing::load(json!({"namespaceAnnotation": "zones", "rules": [
        {"namespaces": ["shop"], "zones": ["c", "gone", "b"]},
        {"namespaces": ["s*"], "zones": ["b"]},
        {"namespaces": ["lost"], "zones": ["gone"]},
    ]}))
    .unwrap();
    for (namespace, expected) in
        [("shop", "c1 b2 b1 a1"), ("sales", "b2 b1 a1 c1"), ("lost", "a1 b2 b1 c1"), ("x", "a1 b2 b1 c1")]
    {
        assert_eq!(order(&plugin, &request(namespace, "data-1", "a1 b2 b1 c1")), expected, "{namespace}");
    }
    let mut annotated = request("shop", "data", "a1 b1 c1");
    annotated.namespace.annotations.insert("zones".into(), "b, a,".into());
    assert_eq!(order(&plugin, &annotated), "b1 a1 c1");
    assert_eq!(order(&plugin, &request("shop", "data", "")), "");
}

#[test]
fn ordinals_take_the_zones_in_turn() {
    let settings = json!({"spread": true, "rules": [{"namespaces": ["two"], "zones": ["c", "a"]}]});
    let plugin: Placement = testing::load(settings).unwrap();
    for (namespace, claim, expected) in [
        ("all", "data-db-0", "a1 a2 b1 c1"),
        ("all", "data-db-1", "b1 c1 a1 a2"),
        ("all", "wal-db-1", "b1 c1 a1 a2"),
        ("all", "data-db-5", "c1 a1 a2 b1"),
        ("all", "data", "c1 a1 b1 a2"),
        ("all", "data-99999999999", "c1 a1 b1 a2"),
        ("two", "data-db-1", "a1 a2 c1 b1"),
        ("two", "data-db-2", "c1 a1 a2 b1"),
    ] {
        assert_eq!(order(&plugin, &request(namespace, claim, "c1 a1 b1 a2")), expected, "{namespace}/{claim}");
    }
    let other_key: Placement = testing::load(json!({"spread": true, "key": "rack"})).unwrap();
    assert_eq!(order(&other_key, &request("all", "data-db-1", "c1 a1")), "c1 a1");
}

#[test]
fn a_chosen_node_stays_first() {
    let plugin: Placement = testing::load(json!({"rules": [{"namespaces": ["*"], "zones": ["c"]}]})).unwrap();
    let mut request = request("shop", "data", "a1 b1 c1");
    *request.node = Some(Node::default());
    assert_eq!(order(&plugin, &request), "a1 c1 b1");
}

#[test]
fn bad_settings_name_their_key() {
    assert!(testing::load::<Placement>(json!({})).unwrap_err().message.contains("sets nothing"));
    let no_zones = json!({"rules": [{"namespaces": ["a"], "zones": []}]});
    assert_eq!(testing::load::<Placement>(no_zones).unwrap_err().key, "rules[0]");
}
