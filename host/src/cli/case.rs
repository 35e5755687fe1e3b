//! The cases that `sutler test` reads. An unknown key is an error, so that a slip cannot make a case pass.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::{
    inventory::STAND_IN_DRIVER,
    manifest::stand_in_uid,
    trial::{self, Outcome, SEGMENTS_SHOWN, SidecarFlags},
};
use crate::{
    objects::{
        AccessMode, DEFERRED_ANNOTATION, Map, Node, ReclaimPolicy, Timestamp, Volume, VolumeMode, quantity::Bytes,
    },
    plan::{
        Request, SourceKind,
        topology::{self, Segments},
    },
    policy::{Policy, Step},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Suite {
    pub cases: Vec<Case>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Case {
    pub name: String,
    #[serde(default)]
    claim: GivenClaim,
    #[serde(default)]
    namespace: GivenObject,
    #[serde(default)]
    class: GivenClass,
    node: Option<GivenObject>,
    #[serde(default)]
    topology: Vec<Map>,
    #[serde(default)]
    mutable_parameters: Map,
    now: Option<Timestamp>,
    /// Goes on to delete the claim. The verdict is then that of the `reclaim` hook.
    #[serde(default, deserialize_with = "present")]
    release: Option<Release>,
    expect: Expected,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GivenObject {
    name: Option<String>,
    labels: Map,
    annotations: Map,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct GivenClaim {
    name: Option<String>,
    uid: Option<String>,
    labels: Map,
    annotations: Map,
    size: Option<Bytes>,
    limit: Option<Bytes>,
    access_modes: Option<Vec<AccessMode>>,
    volume_mode: VolumeMode,
    data_source: Option<GivenSource>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GivenSource {
    kind: SourceKind,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct GivenClass {
    name: Option<String>,
    labels: Map,
    annotations: Map,
    provisioner: Option<String>,
    parameters: Map,
    mount_options: Vec<String>,
    reclaim_policy: Option<ReclaimPolicy>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Release {
    #[serde(deserialize_with = "duration")]
    deferred_for: Option<Duration>,
    /// Added to the PV after it was made.
    labels: Map,
    annotations: Map,
}

/// A key that is `null` must be absent.
type Entries = BTreeMap<String, Option<String>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Expected {
    verdict: Option<Verdict>,
    reason: Option<String>,
    name: Option<String>,
    size: Option<Bytes>,
    fs_type: Option<String>,
    mount_options: Option<Vec<String>>,
    reclaim_policy: Option<ReclaimPolicy>,
    preferred_topology: Option<Vec<Map>>,
    #[serde(default)]
    parameters: Entries,
    #[serde(default)]
    labels: Entries,
    #[serde(default)]
    annotations: Entries,
    #[serde(default)]
    secrets: Entries,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Allow,
    Deny,
    Defer,
    Fault,
    Invalid,
    Delete,
    Keep,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Release>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let invalid = |_| D::Error::custom(format!("{text:?} is not a duration such as 12h or 7d"));
    humantime::parse_duration(&text).map(Some).map_err(invalid)
}

impl Case {
    /// What differs from the expectation, and the calls that led there.
    pub fn run(&self, policy: &Policy, flags: &SidecarFlags) -> Result<(Vec<String>, Vec<Step>)> {
        let request = Arc::new(self.request(flags)?);
        let (outcome, mut steps) = trial::provision(Some(policy), &request, &flags.plan);
        let mut fields = outcome.fields();
        match (&self.release, &outcome) {
            (Some(release), Outcome::Create(decision)) => {
                let (outcome, more) = match decision.reclaim_policy {
                    ReclaimPolicy::Delete => {
                        let volume = release.apply(trial::persistent_volume(decision, &request), &request)?;
                        trial::reclaim(Some(policy), &Arc::new(volume), request.now)
                    }
                    _ => (Outcome::Keep("the PV's reclaim policy is Retain".into()), Vec::new()),
                };
                fields.extend(outcome.fields());
                steps.extend(more);
            }
            (Some(_), _) => return Ok((vec!["the claim got no volume to release".into()], steps)),
            (None, _) => {}
        }
        let usual = if self.release.is_some() { Verdict::Delete } else { Verdict::Allow };
        Ok((self.expect.mismatches(usual, &fields)?, steps))
    }

    fn request(&self, flags: &SidecarFlags) -> Result<Request> {
        let Self { claim, class, .. } = self;
        let namespace = self.namespace.name.as_deref().unwrap_or("default");
        let name = claim.name.as_deref().unwrap_or("data");
        let class_name = class.name.as_deref().unwrap_or("standard");
        let driver = class.provisioner.as_deref().unwrap_or(STAND_IN_DRIVER);
        let meta = |name, labels, annotations| json!({"name": name, "labels": labels, "annotations": annotations});

        let mut claim_meta = meta(name, &claim.labels, &claim.annotations);
        claim_meta["namespace"] = json!(namespace);
        claim_meta["uid"] = json!(claim.uid.as_deref().unwrap_or(&stand_in_uid(namespace, name)));
        let spec = json!({
            "accessModes": claim.access_modes.as_deref().unwrap_or(&[AccessMode::ReadWriteOnce]),
            "resources": {"requests": {"storage": claim.size.unwrap_or(Bytes(1 << 30))}, "limits": {"storage": claim.limit}},
            "storageClassName": class_name,
            "volumeMode": claim.volume_mode,
            "dataSource": claim.data_source.as_ref().map(|source| json!({"kind": source.kind, "name": source.name})),
        });
        let class = json!({
            "metadata": meta(class_name, &class.labels, &class.annotations),
            "provisioner": driver,
            "parameters": class.parameters,
            "mountOptions": class.mount_options,
            "reclaimPolicy": class.reclaim_policy,
        });
        let namespace = json!({"metadata": meta(namespace, &self.namespace.labels, &self.namespace.annotations)});
        let node = self.node.as_ref();
        Ok(Request {
            driver: driver.into(),
            claim: serde_json::from_value(json!({"metadata": claim_meta, "spec": spec}))?,
            namespace: serde_json::from_value(namespace)?,
            class: serde_json::from_value(class)?,
            node: node
                .map(|node| Node::with_labels(node.name.as_deref().unwrap_or("node"), node.labels.clone()).into()),
            mutable_parameters: self.mutable_parameters.clone(),
            topology: self.topology(name, flags)?,
            now: self.now.unwrap_or_else(Timestamp::now),
        })
    }

    fn topology(&self, claim: &str, flags: &SidecarFlags) -> Result<Option<topology::Topology>> {
        if self.topology.is_empty() {
            return Ok(None);
        }
        let holding =
            |node: &GivenObject| self.topology.iter().find(|segment| topology::contains(&node.labels, segment));
        let chosen = match self.node.as_ref().map(holding) {
            Some(None) => bail!("the node's labels match no segment of `topology`"),
            chosen => chosen.flatten(),
        };
        topology::require(flags.topology, claim, chosen, None, || Segments::new(self.topology.clone()))
    }
}

impl Release {
    fn apply(&self, mut volume: Value, request: &Request) -> Result<Volume> {
        let meta = &mut volume["metadata"];
        for (section, added) in [("labels", &self.labels), ("annotations", &self.annotations)] {
            added.iter().for_each(|(key, value)| meta[section][key] = json!(value));
        }
        if let Some(wait) = self.deferred_for {
            let since = request.now.checked_sub(wait)?;
            meta["annotations"][DEFERRED_ANNOTATION] = json!(format!("{since} {}", request.claim.metadata.uid));
        }
        Ok(serde_json::from_value(volume)?)
    }
}

impl Expected {
    fn mismatches(&self, usual: Verdict, fields: &BTreeMap<String, String>) -> Result<Vec<String>> {
        let verdict = format!("{:?}", self.verdict.unwrap_or(usual)).to_lowercase();
        if fields["verdict"] != verdict {
            let reason = fields.get("reason").map(|reason| format!(" ({reason})")).unwrap_or_default();
            return Ok(vec![format!("verdict: expected {verdict}, got {}{reason}", fields["verdict"])]);
        }
        let preferred = self.preferred_topology.as_deref();
        if preferred.is_some_and(|segments| segments.len() > SEGMENTS_SHOWN) {
            bail!("preferredTopology takes at most the first {SEGMENTS_SHOWN} segments");
        }
        let plain = [
            ("reason", self.reason.as_ref().map(|reason| format!("*{reason}*"))),
            ("name", self.name.clone()),
            ("size", self.size.map(|size| size.to_string())),
            ("fsType", self.fs_type.clone()),
            ("mountOptions", self.mount_options.as_ref().map(|options| options.join(","))),
            ("reclaimPolicy", self.reclaim_policy.map(|policy| format!("{policy:?}"))),
            ("preferredTopology", preferred.map(|segments| trial::segments(segments.iter()))),
        ];
        let mut wanted: Entries = (plain.into_iter())
            .filter_map(|(field, text)| Some((field.into(), Some(text?).filter(|text| !text.is_empty()))))
            .collect();
        for (prefix, entries) in [
            ("parameters", &self.parameters),
            ("labels", &self.labels),
            ("annotations", &self.annotations),
            ("secrets", &self.secrets),
        ] {
            wanted.extend(entries.iter().map(|(key, value)| (format!("{prefix}.{key}"), value.clone())));
        }

        let show = |text: Option<&String>| text.map_or("none".into(), |text| format!("{text:?}"));
        let mismatch = |(field, want): (&String, &Option<String>)| {
            let got = fields.get(field);
            let holds = match (want, got) {
                // The segments given are the first of the list.
                (Some(want), Some(got)) if field == "preferredTopology" => {
                    format!("{got};").starts_with(&format!("{want};"))
                }
                (Some(want), Some(got)) => WildMatch::new(want).matches(got),
                (want, got) => want.as_ref() == got,
            };
            (!holds).then(|| format!("{field}: expected {}, got {}", show(want.as_ref()), show(got)))
        };
        Ok(wanted.iter().filter_map(mismatch).collect())
    }
}
