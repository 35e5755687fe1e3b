use sutler_sdk::testing::{self, json};

use super::*;

fn name(plugin: &Naming, namespace: &str, claim: &str) -> String {
    testing::provision(plugin, &testing::request(namespace, claim)).unwrap().name
}

#[test]
fn placeholders_are_filled_and_made_legal() {
    let mut request = testing::request("shop", "data.v2");
    request.claim.labels.insert("app".into(), "My_App".into());
    request.claim.annotations.insert("example.com/note".into(), "../${pv.name}#é".into());
    request.claim.annotations.insert("dashes".into(), "///".into());
    request.namespace.labels.insert("team".into(), "web".into());
    request.namespace.annotations.insert("site".into(), "Oslo".into());
    for (template, expected) in [
        ("{namespace}-{claim}", "shop-data-v2"),
        ("k8s-{class}", "k8s-standard"),
        ("{claim.label:app}", "my-app"),
        ("{claim.annotation:example.com/note}", "pv-name"),
        ("{claim.annotation:dashes}", "v"),
        ("{namespace.label:team}-{namespace.annotation:site}", "web-oslo"),
        ("{claim.label:tier|none}-{claim.label:app|none}", "none-my-app"),
        ("{claim.label:tier|}-{namespace}", "shop"),
        ("v-{uid}", &format!("v-{}", request.claim.uid)),
    ] {
        let plugin: Naming = testing::load(json!({"template": template})).unwrap();
        assert_eq!(testing::provision(&plugin, &request).unwrap().name, expected, "{template}");
    }
}

#[test]
fn a_missing_value_denies_and_says_what_to_set() {
    let plugin: Naming = testing::load(json!({"template": "{namespace.label:team}"})).unwrap();
    let refusal = testing::provision(&plugin, &testing::request("shop", "data")).unwrap_err();
    assert_eq!(refusal, Refusal::deny("set the team label on the namespace: volumes are named after it"));
}

#[test]
fn the_length_limit_leaves_room_for_the_suffix() {
    let short: Naming = testing::load(json!({"maxLength": 14})).unwrap();
    assert_eq!(name(&short, "shop", "data"), "shop");
    let with_uid: Naming = testing::load(json!({"template": "{claim}-{uid}", "maxLength": 41})).unwrap();
    assert_eq!(name(&with_uid, "shop", "data").len(), 41);
    assert_eq!(name(&with_uid, "shop", "data2").len(), 41 - HOST_SUFFIX);
    let stable: Naming = testing::load(json!({"stable": true, "scope": "prod", "maxLength": 32})).unwrap();
    assert_eq!(name(&stable, "shop", &"a".repeat(250)).len(), 32);
}

#[test]
fn a_stable_name_depends_on_scope_namespace_and_claim_alone() {
    let prod: Naming = testing::load(json!({"stable": true, "scope": "prod"})).unwrap();
    let mut request = testing::request("shop", "data");
    request.claim.uid = "another".into();
    let plan = testing::provision(&prod, &request).unwrap();
    // printf prod/shop/data | openssl sha256 -binary | base32
    assert_eq!((plan.name.as_str(), plan.exact_name), ("shop-data-goaiycgi5jhoiidz", true));

    let test: Naming = testing::load(json!({"stable": true, "scope": "test"})).unwrap();
    assert_ne!(name(&test, "shop", "data"), plan.name);
    assert_ne!(name(&prod, "shop", "a-b"), name(&prod, "shop-a", "b"));
}

#[test]
fn bad_settings_name_their_key() {
    for (settings, key, cause) in [
        (json!({"templat": "x"}), "templat", "unknown field"),
        (json!({"template": ""}), "template", "empty"),
        (json!({"template": "{pod}"}), "template", "{pod}"),
        (json!({"template": "{claim"}), "template", "never closed"),
        (json!({"template": "a_b"}), "template", "`_`"),
        (json!({"template": "{claim.label:}"}), "template", "key"),
        (json!({"maxLength": 9}), "maxLength", "10 to 128"),
        (json!({"maxLength": 129}), "maxLength", "10 to 128"),
        (json!({"scope": "prod"}), "scope", "stable"),
        (json!({"stable": true}), "stable", "scope"),
        (json!({"stable": true, "scope": "prod"}), "stable", "exactNames"),
        (json!({"stable": true, "scope": "prod", "template": "{uid}"}), "template", "{uid}"),
    ] {
        let invalid = testing::load_with::<Naming>(settings, &[]).unwrap_err();
        assert!(invalid.key == key && invalid.message.contains(cause), "{invalid}");
    }
}
