//! A dry run: the sidecar's own decision on a claim or a released volume, with nothing sent or written.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use crate::{
    csi::proto,
    flags::go,
    objects::{Claim, Map, Timestamp, Volume, quantity::Bytes},
    plan::{ClaimId, Decision, Plan, Reclaim, Refusal, Request, Settings, Source, SourceKind, topology::Mode},
    policy::{Policy, Step},
};

/// Stands for what only the driver or the running sidecar can supply.
const UNKNOWN: &str = "(known once created)";
const HEADING: &str = "As given to the sidecar";

/// The sidecar's flags that shape a request.
#[derive(clap::Args)]
#[command(next_help_heading = HEADING, mut_args = switch)]
pub struct SidecarFlags {
    #[command(flatten)]
    pub plan: Settings,
    #[command(flatten)]
    pub topology: Mode,
}

/// The sidecar's switches take its spelling, `--name=false`. A command's own stay plain.
fn switch(argument: clap::Arg) -> clap::Arg {
    if argument.get_help_heading() == Some(HEADING) { go::switch(argument) } else { argument }
}

#[derive(PartialEq)]
pub enum Outcome {
    Create(Box<Decision>),
    Refused(Refusal),
    /// The stock rules, not a plugin, find fault with the claim or its class.
    Invalid(String),
    Delete,
    Keep(String),
}

/// With no policy, this is what the stock provisioner would decide.
pub fn provision(policy: Option<&Policy>, request: &Arc<Request>, settings: &Settings) -> (Outcome, Vec<Step>) {
    let (plan, steps) = match (Plan::stock(request, settings), policy) {
        (Err(error), _) => return (error.into(), Vec::new()),
        (Ok(plan), None) => (Ok(plan), Vec::new()),
        (Ok(plan), Some(policy)) => policy.provision(request, plan),
    };
    let outcome = match plan.map(|plan| plan.decide(request, settings)) {
        Ok(Ok(decision)) => Outcome::Create(Decision { source: source(&request.claim), ..decision }.into()),
        Ok(Err(error)) => error.into(),
        Err(refusal) => Outcome::Refused(refusal),
    };
    (outcome, steps)
}

pub fn reclaim(policy: Option<&Policy>, volume: &Arc<Volume>, now: Timestamp) -> (Outcome, Vec<Step>) {
    let driver = volume.spec.csi.as_ref().map_or("", |csi| &csi.driver).into();
    let request = Arc::new(Reclaim { driver, volume: volume.clone(), now });
    let (answer, steps) = policy.map_or((Ok(()), Vec::new()), |policy| policy.reclaim(&request));
    let outcome = match answer {
        Ok(()) => Outcome::Delete,
        Err(refusal @ Refusal::Denied { .. }) => Outcome::Keep(refusal.to_string()),
        Err(refusal) => Outcome::Refused(refusal),
    };
    (outcome, steps)
}

/// The claim's data source, if it is of a kind that the driver fills a volume from.
pub fn source(claim: &Claim) -> Option<Source> {
    let source = claim.source()?;
    let kind = serde_json::from_value::<SourceKind>(source.kind.as_str().into()).ok()?;
    let namespace = claim.namespace_of(source).clone();
    Some(Source { kind, namespace, name: source.name.clone(), handle: UNKNOWN.into() })
}

/// The PV that would be written, if the driver made just what was asked for.
pub fn persistent_volume(decision: &Decision, request: &Request) -> Value {
    let volume = proto::Volume { volume_id: UNKNOWN.into(), ..proto::Volume::default() };
    decision.persistent_volume(&ClaimId::from(&*request.claim), &request.driver, UNKNOWN, &volume)
}

pub fn preferred(decision: &Decision) -> impl Iterator<Item = &Map> {
    let topology = decision.topology.iter();
    topology.flat_map(|topology| topology.preferred.iter().filter_map(|at| topology.requisite.list().get(at)))
}

impl From<anyhow::Error> for Outcome {
    fn from(error: anyhow::Error) -> Self {
        Self::Invalid(format!("{error:#}"))
    }
}

impl Outcome {
    pub fn verdict(&self) -> &'static str {
        match self {
            Self::Create(_) => "allow",
            Self::Refused(Refusal::Denied { .. }) => "deny",
            Self::Refused(Refusal::Deferred { .. }) => "defer",
            Self::Refused(Refusal::Fault { .. }) => "fault",
            Self::Invalid(_) => "invalid",
            Self::Delete => "delete",
            Self::Keep(_) => "keep",
        }
    }

    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Create(_) | Self::Delete => None,
            Self::Refused(refusal) => Some(refusal.to_string()),
            Self::Invalid(reason) | Self::Keep(reason) => Some(reason.clone()),
        }
    }

    /// The outcome as text by field, such as `size` or `parameters.type`: what `test` checks and `diff` compares.
    pub fn fields(&self) -> BTreeMap<String, String> {
        let mut fields = BTreeMap::from([("verdict".into(), self.verdict().into())]);
        fields.extend(self.reason().map(|reason| ("reason".into(), reason)));
        let Self::Create(decision) = self else { return fields };
        let plain = [
            ("name", decision.name.clone()),
            ("size", Bytes(decision.size).to_string()),
            ("fsType", decision.fs_type.clone()),
            ("mountOptions", decision.mount_options.join(",")),
            ("reclaimPolicy", format!("{:?}", decision.reclaim_policy)),
            ("preferredTopology", segments(preferred(decision))),
        ];
        fields.extend(plain.into_iter().filter(|(_, text)| !text.is_empty()).map(|(field, text)| (field.into(), text)));
        for (prefix, map) in
            [("parameters", &decision.parameters), ("labels", &decision.labels), ("annotations", &decision.annotations)]
        {
            fields.extend(map.iter().map(|(key, value)| (format!("{prefix}.{key}"), value.clone())));
        }
        for (purpose, secret) in &decision.secrets {
            fields.insert(format!("secrets.{}", purpose.as_str()), format!("{}/{}", secret.namespace, secret.name));
        }
        fields
    }
}

/// How many segments are spelled out. There can be one for each node, and drivers look at the first few.
pub const SEGMENTS_SHOWN: usize = 8;

pub fn segments<'a>(segments: impl Iterator<Item = &'a Map>) -> String {
    let show =
        |segment: &Map| segment.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",");
    segments.take(SEGMENTS_SHOWN).map(show).collect::<Vec<_>>().join("; ")
}
