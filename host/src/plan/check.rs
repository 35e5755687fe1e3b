//! The host's checks on what a plugin did to a plan. They report every fault, not just the first.

use std::collections::HashSet;

use super::{
    Name, Plan, Request, secrets,
    stock::{RESERVED_PREFIX, is_bare_fs_type},
    topology,
};
use crate::objects::{Map, ReclaimPolicy, quantity::Bytes, syntax};

/// The most text that policy may leave in a plan. CSI allows a map 4 KiB.
const MAX_TEXT_BYTES: usize = 32 << 10;

/// What a plugin may do only when `policy.yaml` says so.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Grants {
    pub exact_names: bool,
    pub secrets: bool,
    pub reclaim_policy: bool,
}

/// Checks the step from `before` to `after`. What the plugin left alone is not held against it.
pub fn check(request: &Request, before: &Plan, after: &Plan, grants: Grants) -> Result<(), String> {
    let bytes = text_bytes(after);
    if bytes > MAX_TEXT_BYTES && bytes > text_bytes(before) {
        return Err(format!("the plan holds {bytes} bytes of text, and the limit is {MAX_TEXT_BYTES}"));
    }
    let mut faults = Vec::new();
    let claim = &request.claim;

    if after.name != before.name {
        faults.extend(after.name.resolve(&claim.metadata.uid).err());
        match after.name {
            Name::Exact(_) if !grants.exact_names => {
                faults.push("an exact name needs the grant for exact names".into())
            }
            Name::Stock(_) => faults.push("a plugin cannot choose a stock name".into()),
            _ => {}
        }
    }
    if after.secrets != before.secrets && !grants.secrets {
        faults.push("changing a secret reference needs the grant for secrets".into());
    }
    if after.reclaim_policy != before.reclaim_policy {
        if !grants.reclaim_policy {
            faults.push("changing the reclaim policy needs the grant for it".into());
        } else if after.reclaim_policy == ReclaimPolicy::Recycle {
            faults.push("a CSI volume cannot be recycled".into());
        }
    }
    if after.size != before.size {
        let (size, least) = (Bytes(after.size), Bytes(claim.requested_bytes()));
        if size.0 < least.0 {
            faults.push(format!("the size {size} is less than the claim's request of {least}"));
        } else if let Some(limit) = claim.limit_bytes().filter(|limit| size.0 > *limit) {
            faults.push(format!("the size {size} is more than the claim's limit of {}", Bytes(limit)));
        }
    }
    if after.fs_type != before.fs_type && !syntax::is_label_value(&after.fs_type) {
        faults.push(format!("{:?} is not a filesystem type", after.fs_type));
    }
    for option in after.mount_options.iter().filter(|option| !before.mount_options.contains(option)) {
        if option.is_empty() || option.contains(char::is_control) {
            faults.push(format!("{option:?} is not a mount option"));
        }
    }
    if after.preferred != before.preferred {
        faults.extend(check_preferred(request, after).err().map(String::from));
    }
    check_maps(before, after, &mut faults);

    if faults.is_empty() { Ok(()) } else { Err(faults.join("; ")) }
}

fn check_maps(before: &Plan, after: &Plan, faults: &mut Vec<String>) {
    let removed = before.parameters.iter().filter(|(key, _)| !after.parameters.contains_key(*key));
    for (key, value) in changed(&before.parameters, &after.parameters).chain(removed) {
        // Several drivers fold the case of keys.
        if key.to_lowercase().starts_with(RESERVED_PREFIX) || secrets::is_deprecated_key(key) || is_bare_fs_type(key) {
            faults.push(format!("the parameter {key:?} is reserved"));
        } else if key.is_empty() || key.contains(char::is_control) || value.contains('\0') {
            faults.push(format!("the parameter {key:?} has no name or holds a control character"));
        }
    }
    for (what, before, after) in
        [("label", &before.labels, &after.labels), ("annotation", &before.annotations, &after.annotations)]
    {
        for (key, value) in changed(before, after) {
            if !syntax::is_qualified_name(key) {
                faults.push(format!("{key:?} is not a legal {what} key"));
            } else if is_reserved(key) {
                faults.push(format!("the {what} {key:?} is reserved"));
            } else if what == "label" && !syntax::is_label_value(value) {
                faults.push(format!("{value:?} is not a legal value for the label {key}"));
            }
        }
    }
}

fn check_preferred(request: &Request, plan: &Plan) -> Result<(), &'static str> {
    let requisite = request.topology.as_ref().map_or(&[][..], |topology| topology.requisite.list());
    let mut seen = HashSet::new();
    if !plan.preferred.iter().all(|position| position < requisite.len() && seen.insert(position)) {
        return Err("the preferred topology must list requisite segments, each at most once");
    }
    // A driver takes the first preferred segment that it can.
    let first = plan.preferred.iter().next().map(|position| &requisite[position]);
    match &request.node {
        Some(node) if !first.is_some_and(|segment| topology::contains(&node.metadata.labels, segment)) => {
            Err("the first preferred segment must be that of the chosen node")
        }
        _ => Ok(()),
    }
}

fn changed<'a>(before: &'a Map, after: &'a Map) -> impl Iterator<Item = (&'a String, &'a String)> {
    after.iter().filter(|(key, value)| before.get(*key) != Some(value))
}

/// Kubernetes and Sutler act on these keys. `app.kubernetes.io` is meant for users.
fn is_reserved(key: &str) -> bool {
    key.split_once('/').is_some_and(|(domain, _)| {
        let within = |parent| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        domain != "app.kubernetes.io" && ["kubernetes.io", "k8s.io", "sutler.io"].into_iter().any(within)
    })
}

fn text_bytes(plan: &Plan) -> usize {
    let maps = [&plan.parameters, &plan.labels, &plan.annotations].into_iter().flatten().flat_map(|(k, v)| [k, v]);
    let secrets = plan.secrets.values().flat_map(|secret| [&secret.name, &secret.namespace]);
    let texts = maps.chain(secrets).chain(&plan.mount_options).chain([&plan.fs_type]);
    plan.name.as_str().len() + texts.map(|text| text.len() + 1).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::{
        objects::{Node, SecretRef},
        plan::{
            SecretUse, Settings,
            fixtures::request,
            topology::{Segments, Topology},
        },
    };

    fn checked(grants: Grants, change: fn(&mut Plan)) -> Result<(), String> {
        let zone = |name: &str| Map::from([("zone".into(), name.into())]);
        let mut request = request(json!({"fstype": "ext4"}));
        request.node = Some(Arc::new(Node::with_labels("node", zone("b"))));
        request.topology = Some(Topology::starting_at(Segments::new(["a", "b", "c"].map(zone)), 1));
        let before = Plan::stock(&request, &Settings::default()).unwrap();
        let mut after = before.clone();
        change(&mut after);
        check(&request, &before, &after, grants)
    }

    fn set(map: &mut Map, key: &str, value: &str) {
        map.insert(key.into(), value.into());
    }

    #[test]
    fn each_fault_is_named() {
        type Case = (fn(&mut Plan), &'static str);
        let cases: [Case; 18] = [
            (|p| p.name = Name::Chosen("No".into()), "not a legal volume name"),
            (|p| p.name = Name::Exact("a".into()), "grant for exact names"),
            (|p| drop(p.secrets.insert(SecretUse::NodeStage, SecretRef::default())), "grant for secrets"),
            (|p| p.reclaim_policy = ReclaimPolicy::Retain, "reclaim policy needs the grant"),
            (|p| p.size -= 1, "less than the claim's request"),
            (|p| p.size = (4 << 30) + 1, "more than the claim's limit"),
            (|p| p.fs_type = "a b".into(), "not a filesystem type"),
            (|p| p.mount_options.push("a\nb".into()), "not a mount option"),
            (|p| set(&mut p.parameters, "CSI.storage.k8s.io/pv/name", "x"), "is reserved"),
            (|p| set(&mut p.parameters, "csiNodeStageSecretName", "x"), "is reserved"),
            (|p| p.parameters.clear(), "\"fstype\" is reserved"),
            (|p| set(&mut p.parameters, "big", &"x".repeat(40_000)), "the limit is"),
            (|p| set(&mut p.labels, "team", "a b"), "not a legal value"),
            (|p| set(&mut p.labels, "a/b/c", ""), "not a legal label key"),
            (|p| set(&mut p.annotations, "pv.kubernetes.io/provisioned-by", "x"), "is reserved"),
            (|p| p.preferred = [1, 3].into_iter().collect(), "must list requisite segments"),
            (|p| p.preferred = [1, 1].into_iter().collect(), "at most once"),
            (|p| p.preferred = [0, 1].into_iter().collect(), "chosen node"),
        ];
        for (change, expected) in cases {
            let fault = checked(Grants::default(), change).unwrap_err();
            assert!(fault.contains(expected), "{fault} lacks {expected}");
        }
    }

    #[test]
    fn granted_and_harmless_changes_pass() {
        let grants = Grants { exact_names: true, secrets: true, reclaim_policy: true };
        let change = |plan: &mut Plan| {
            plan.name = Name::Exact("a".into());
            plan.size = 4 << 30;
            plan.reclaim_policy = ReclaimPolicy::Retain;
            plan.preferred = [1, 0].into_iter().collect();
            set(&mut plan.labels, "app.kubernetes.io/name", "shop");
            set(&mut plan.annotations, "notkubernetes.io/note", "any text");
        };
        assert_eq!(checked(grants, change), Ok(()));
    }
}
