use serde_json::{Value as Json, json};
use sutler_sdk::testing;

use super::*;

/// Runs on claim shop/data, given its annotations, its Namespace's labels and its class's parameters.
fn run(settings: &Json, claim: Json, namespace: Json, class: Json) -> Result<Plan, String> {
    let map = |object| serde_json::from_value::<Map>(object).unwrap();
    let mut request = testing::request("shop", "data");
    (request.claim.annotations, request.namespace.labels) = (map(claim), map(namespace));
    let mut plan = testing::plan(&request);
    *plan.parameters = map(class);
    match testing::load::<Parameters>(settings.clone()).unwrap().provision(&request, &mut plan) {
        Ok(()) => Ok(plan),
        Err(refusal) => Err(format!("{refusal:?}")),
    }
}

/// What the parameter `p` becomes when the claim offers this text for a value with these rules.
fn offered(mut rules: Json, text: &str) -> Result<String, String> {
    rules["claimAnnotation"] = json!("v");
    let settings = json!({"values": {"v": rules}, "parameters": {"p": "{v}"}});
    run(&settings, json!({"v": text}), json!({}), json!({"p": "class"})).map(|plan| plan.parameters["p"].clone())
}

#[test]
fn the_namespace_beats_the_claim_and_a_missing_value_denies() {
    let settings = json!({
        "values": {"team": {"namespaceLabel": "team", "claimAnnotation": "owner", "patterns": ["*"]}},
        "labels": {"team": "{team}"},
    });
    let team = |claim, namespace| run(&settings, claim, namespace, json!({})).map(|plan| plan.labels["team"].clone());
    assert_eq!(team(json!({"owner": "mine"}), json!({"team": "web"})).unwrap(), "web");
    assert_eq!(team(json!({"owner": "not/read"}), json!({"team": "web"})).unwrap(), "web");
    assert_eq!(team(json!({"owner": "mine"}), json!({"team": ""})).unwrap(), "mine");
    let denial = team(json!({"team": "wrong-key"}), json!({})).unwrap_err();
    assert!(denial.contains("set the team label on the namespace or the owner annotation on the claim"), "{denial}");
    assert!(team(json!({"owner": "a".repeat(64)}), json!({})).unwrap_err().contains("at most 63"));
}

#[test]
fn a_missing_value_takes_its_default_or_leaves_the_parameter_alone() {
    assert_eq!(offered(json!({"min": 1, "max": 9, "default": 3}), "").unwrap(), "3");
    assert_eq!(offered(json!({"min": 1, "max": 9, "optional": true}), "").unwrap(), "class");
    assert!(offered(json!({"min": 1, "max": 9, "optional": true}), "10").is_err());
}

#[test]
fn a_range_takes_plain_whole_numbers() {
    let range = || json!({"min": 3000, "max": 16000});
    for text in ["3000", "16000"] {
        assert_eq!(offered(range(), text).unwrap(), text);
    }
    for text in ["2999", "16001", "+4000", "04000", "4000 ", "4e3", "-1", "99999999999999999999999"] {
        assert!(offered(range(), text).unwrap_err().contains("from 3000 to 16000"), "{text}");
    }
}

#[test]
fn a_wildcard_never_stands_for_syntax() {
    let any = || json!({"patterns": ["*"]});
    assert_eq!(offered(any(), "Web_2.a-b").unwrap(), "Web_2.a-b");
    let long = "a".repeat(257);
    for text in
        ["a/b", "..", ".", "a\\b", "a#b", "{{ .PVCName }}", "${pv.name}", "a,b=c", "-o", "a\nb", "é", "*", &long]
    {
        assert!(offered(any(), text).is_err(), "{text}");
    }
    let key = || json!({"patterns": ["arn:aws:kms:*:111:key/*", "alias/shop-?"]});
    for text in ["arn:aws:kms:eu-west-1:111:key/ab-12", "alias/shop-a"] {
        assert_eq!(offered(key(), text).unwrap(), text);
    }
    for text in
        ["arn:aws:kms:x:999:key/a:111:key/b", "arn:aws:kms:x:111:key/a/b", "arn:aws:kms:x:111:key/..", "alias/shop-/"]
    {
        assert!(offered(key(), text).unwrap_err().contains("must match arn:"), "{text}");
    }
}

#[test]
fn no_value_changes_the_shape_of_a_path_or_a_tag() {
    let settings = json!({
        "values": {"v": {"claimAnnotation": "v", "patterns": ["*"]}},
        "paths": {"subDir": "{namespace}/{v}/{volume}"},
        "tags": {"team": "{v}"},
    });
    let (mut random, mut allowed) = (fastrand::Rng::with_seed(6), 0);
    for _ in 0..3000 {
        let text: String =
            (0..random.usize(1..5)).filter_map(|_| random.choice(*b"aaZ09..-/\\#{}$,= *")).map(char::from).collect();
        let Ok(plan) = run(&settings, json!({"v": text}), json!({}), json!({})) else { continue };
        allowed += 1;
        assert_eq!(plan.parameters["subDir"].split('/').collect::<Vec<_>>(), ["shop", &text, FINAL_NAME]);
        assert_eq!(plan.parameters["tagSpecification_1"].split(['=', ',']).collect::<Vec<_>>(), ["team", &text]);
        assert!(!text.starts_with('.') && !text.contains(['#', '{', '$', '\\']), "{text}");
    }
    assert!(allowed > 100, "{allowed}");
}

#[test]
fn keys_are_replaced_whatever_their_case_and_tags_by_their_key() {
    let settings =
        json!({"parameters": {"kmsKeyId": "alias/{namespace}"}, "tags": {"team": "{class}", "Name": "{volume}"}});
    let class =
        json!({"KMSKEYID": "a", "kmskeyid": "b", "tagSpecification_1": "env=prod", "tagSpecification_x": "Team=old"});
    assert_eq!(
        json!(*run(&settings, json!({}), json!({}), class).unwrap().parameters),
        json!({
            "kmsKeyId": "alias/shop",
            "tagSpecification_1": "env=prod",
            "tagSpecification_2": "Name=${pv.name}",
            "tagSpecification_3": "team=standard",
        })
    );
    let settings = json!({"tagsParameter": "labels", "tags": {"team": "{claim}"}});
    let plan = run(&settings, json!({}), json!({}), json!({"Labels": "env=prod, team=old,teams=2"})).unwrap();
    assert_eq!(json!(*plan.parameters), json!({"labels": "env=prod,teams=2,team=data"}));
}

#[test]
fn bad_settings_name_their_key() {
    let value = |rules| json!({"values": {"v": rules}, "parameters": {"p": "{v}"}});
    let path = |rules| json!({"values": {"v": rules}, "paths": {"subDir": "{v}/{volume}"}});
    for (settings, key, cause) in [
        (json!({}), "", "sets nothing"),
        (json!({"parameters": {"p": "{team}"}}), "parameters.p", "unknown placeholder {team}"),
        (json!({"parameters": {"p": "{{ .PVCName }}"}}), "parameters.p", "brace"),
        (json!({"parameters": {"p": "{claim"}}), "parameters.p", "brace"),
        (json!({"parameters": {"P": "a", "p": "b"}}), "parameters.P", "twice"),
        (json!({"parameters": {"SUBDIR": "{namespace}"}}), "parameters.SUBDIR", "`paths`"),
        (json!({"parameters": {"tagSpecification_1": "a=b"}}), "parameters.tagSpecification_1", "`tags`"),
        (json!({"parameters": {"fsType": "xfs"}}), "parameters.fsType", "reserved"),
        (json!({"paths": {"subDir": "{namespace}/{claim}"}}), "paths.subDir", "end in {volume}"),
        (json!({"paths": {"subDir": "../{volume}"}}), "paths.subDir", "folder names"),
        (json!({"paths": {"subDir": "a#b/{volume}"}}), "paths.subDir", "folder names"),
        (path(json!({"namespaceLabel": "a", "optional": true})), "paths.subDir", "optional"),
        (path(json!({"namespaceLabel": "a", "patterns": ["a/*"]})), "paths.subDir", "more than a folder"),
        (json!({"tags": {"a=b": "c"}}), "tags.a=b", "without `=`"),
        (json!({"labels": {"a b": "c"}}), "labels.a b", "not a label key"),
        (json!({"labels": {"a": "{volume}"}}), "labels.a", "{volume}"),
        (json!({"values": {"v": {"namespaceLabel": "a"}}, "tags": {"a": "v"}}), "values.v", "never used"),
        (json!({"values": {"claim": {"namespaceLabel": "a"}}, "tags": {"a": "{claim}"}}), "values.claim", "built in"),
        (value(json!({})), "values.v", "needs `namespaceLabel`"),
        (value(json!({"claimLabel": "a"})), "values.v", "tenant's input"),
        (value(json!({"claimLabel": "a", "max": 1})), "values.v", "both"),
        (value(json!({"claimLabel": "a", "min": 2, "max": 1})), "values.v", "above"),
        (value(json!({"claimLabel": "a", "patterns": ["^[a-z]+$"]})), "values.v", "wildcards"),
        (value(json!({"claimLabel": "a", "min": 1, "max": 2, "default": 3})), "values.v", "from 1 to 2"),
    ] {
        let invalid = testing::load::<Parameters>(settings).unwrap_err();
        assert!(invalid.key == key && invalid.message.contains(cause), "{invalid}");
    }
}
