//! Orders the preferred topology by zone: the zones of the claim's namespace first, spread by StatefulSet ordinal.
//!
//! It states a preference. No segment is dropped, and a node that the scheduler chose stays first.

#[cfg(test)]
mod tests;

use serde::Deserialize;
use sutler_sdk::{Grants, Invalid, Map, Plan, Plugin, Refusal, Request, log};
use wildmatch::WildMatch;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Placement {
    /// The driver's topology key for a zone.
    key: String,
    /// An annotation of the Namespace that lists zones. It beats the rules.
    namespace_annotation: Option<String>,
    rules: Vec<Rule>,
    spread: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    namespaces: Vec<String>,
    zones: Vec<String>,
}

impl Default for Placement {
    fn default() -> Self {
        Self { key: "topology.kubernetes.io/zone".into(), namespace_annotation: None, rules: Vec::new(), spread: false }
    }
}

impl Plugin for Placement {
    fn check(&self, _: &Grants) -> Result<(), Invalid> {
        if self.rules.is_empty() && self.namespace_annotation.is_none() && !self.spread {
            return Err(Invalid::new("", "sets nothing; give `rules`, `namespaceAnnotation` or `spread: true`"));
        }
        match self.rules.iter().position(|rule| rule.namespaces.is_empty() || rule.zones.is_empty()) {
            Some(n) => Err(Invalid::new(format!("rules[{n}]"), "needs at least one namespace and one zone")),
            None => Ok(()),
        }
    }

    fn provision(&self, request: &Request, plan: &mut Plan) -> Result<(), Refusal> {
        let mut zones = self.zones_of_namespace(request);
        let ordinal = ordinal(&request.claim.name).filter(|_| self.spread);
        if (zones.is_empty() && ordinal.is_none()) || plan.preferred_topology.len() < 2 {
            return Ok(());
        }
        if zones.is_empty() {
            zones = self.zones_in(&plan.preferred_topology);
        }
        if let Some(turn) = ordinal.and_then(|ordinal| ordinal.checked_rem(zones.len())) {
            zones.rotate_left(turn);
        }

        // One group for each zone and a last one for the rest, each in the order that it had.
        let mut groups = vec![Vec::new(); zones.len() + 1];
        let mut segments = std::mem::take(&mut *plan.preferred_topology).into_iter();
        plan.preferred_topology.extend(request.node.as_ref().and_then(|_| segments.next()));
        for segment in segments {
            let rank = zones.iter().position(|zone| segment.get(&self.key) == Some(zone));
            groups[rank.unwrap_or(zones.len())].push(segment);
        }
        if request.node.is_none() && groups[..zones.len()].iter().all(Vec::is_empty) {
            log(&format!("no segment has a preferred {}, so the order stays as it is", self.key));
        }
        plan.preferred_topology.extend(groups.into_iter().flatten());
        Ok(())
    }
}

impl Placement {
    fn zones_of_namespace(&self, request: &Request) -> Vec<String> {
        let listed = self.namespace_annotation.as_ref().and_then(|key| request.namespace.annotations.get(key));
        if let Some(list) = listed.filter(|list| !list.trim_ascii().is_empty()) {
            return list.split(',').map(str::trim_ascii).filter(|zone| !zone.is_empty()).map(Into::into).collect();
        }
        let matches = |pattern: &String| WildMatch::new(pattern).matches(&request.claim.namespace);
        let rule = self.rules.iter().find(|rule| rule.namespaces.iter().any(matches));
        rule.map(|rule| rule.zones.clone()).unwrap_or_default()
    }

    /// In order of name, so that every claim of one pod gets the same zone.
    fn zones_in(&self, segments: &[Map]) -> Vec<String> {
        let mut zones = Vec::new();
        for zone in segments.iter().filter_map(|segment| segment.get(&self.key)) {
            if let Err(position) = zones.binary_search(zone) {
                zones.insert(position, zone.clone());
            }
        }
        zones
    }
}

/// A StatefulSet names its claims `<template>-<set>-<ordinal>`.
fn ordinal(claim: &str) -> Option<usize> {
    claim.rsplit_once('-')?.1.parse::<u32>().ok()?.try_into().ok()
}

sutler_sdk::export!(Placement);
