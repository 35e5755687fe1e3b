use sutler_sdk::testing::{self, json};

use super::*;

const MARK: &str = "example.com/keep";

fn marks(value: Option<&str>) -> Map {
    value.map(|value| (MARK.into(), value.into())).into_iter().collect()
}

#[test]
fn a_mark_reaches_the_pv_only_from_where_the_settings_allow() {
    for (copy_from, namespace, claim, copied) in [
        (json!([]), Some("true"), Some("true"), false),
        (json!(["namespace"]), None, Some("true"), false),
        (json!(["namespace"]), Some("true"), None, true),
        (json!(["claim"]), Some("false"), Some("yes"), true),
        (json!(["claim", "namespace"]), Some("false"), Some("true"), false),
        (json!(["claim", "namespace"]), Some("true"), Some("false"), true),
        (json!(["claim", "namespace"]), None, None, false),
    ] {
        let plugin: Retention = testing::load(json!({"mark": MARK, "copyFrom": copy_from})).unwrap();
        let mut request = testing::request("shop", "data");
        (request.namespace.labels, request.claim.annotations) = (marks(namespace), marks(claim));
        let labels = testing::provision(&plugin, &request).unwrap().labels;
        assert_eq!(*labels, marks(copied.then_some("true")), "{copy_from} {namespace:?} {claim:?}");
    }
}

#[test]
fn any_mark_but_false_keeps_the_volume() {
    let plugin: Retention = testing::load(json!({"mark": MARK})).unwrap();
    for (label, annotation, kept) in [
        (None, None, false),
        (Some("False"), None, false),
        (Some("true"), None, true),
        (None, Some(""), true),
        (Some("false"), Some("ture"), true),
    ] {
        let mut deletion = testing::deletion("shop", "data");
        (deletion.volume.labels, deletion.volume.annotations) = (marks(label), marks(annotation));
        let expected = if kept { Reclaim::keep("the PV is marked example.com/keep") } else { Reclaim::Delete };
        assert_eq!(plugin.reclaim(&deletion), expected, "{label:?} {annotation:?}");
    }
}

#[test]
fn the_grace_period_runs_from_the_first_deferral() {
    let plugin: Retention = testing::load(json!({"gracePeriod": "1h30m"})).unwrap();
    let mut deletion = testing::deletion("shop", "data");
    let now = deletion.now;
    for (since, left) in [(None, 5400), (Some(now - 5399), 1), (Some(now - 5400), 0), (Some(now + 60), 5400)] {
        deletion.deferred_since = since;
        match plugin.reclaim(&deletion) {
            Reclaim::Defer { after, .. } => assert_eq!(after.as_secs(), left),
            other => assert_eq!((other, left), (Reclaim::Delete, 0)),
        }
    }
}

#[test]
fn bad_settings_name_their_key() {
    for (settings, key, cause) in [
        (json!({}), "", "sets nothing"),
        (json!({"gracePeriod": "7"}), "gracePeriod", "such as 30m"),
        (json!({"copyFrom": ["claim"]}), "copyFrom", "needs a `mark`"),
        (json!({"mark": "keep", "copyFrom": ["pod"]}), "copyFrom[0]", "unknown variant"),
        (json!({"mark": "keep=true"}), "mark", "key alone"),
        (json!({"mark": "sutler.io/keep"}), "mark", "reserved"),
    ] {
        let invalid = testing::load::<Retention>(settings).unwrap_err();
        assert!(invalid.key == key && invalid.message.contains(cause), "{invalid}");
    }
}
