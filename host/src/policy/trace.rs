//! What each plugin did in one decision, for logs, metrics and `sutler explain`.

use std::{collections::BTreeSet, fmt, time::Duration};

use serde::{Serialize, Serializer};

use super::{Limits, Mode};
use crate::{
    objects::{Map, quantity::Bytes},
    plan::{Name, Plan, Request},
};

/// An event's message holds 1 KiB, and the host has its own words to add.
const MAX_MESSAGE_BYTES: usize = 800;
/// How many preferred segments a change spells out.
const SEGMENTS_SHOWN: usize = 3;

/// One call of one plugin. A plugin that is not selected, or lacks the hook, leaves none.
#[derive(Clone, Debug, Serialize)]
pub struct Step {
    pub plugin: String,
    pub hook: Hook,
    pub mode: Mode,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// What it did to the plan; in shadow mode, what it would have done.
    pub changes: Vec<Change>,
    pub log: Vec<String>,
    /// From making the instance to clearing it.
    #[serde(rename = "microseconds", serialize_with = "microseconds")]
    pub time: Duration,
    /// The instance's linear memory at the end, in bytes.
    #[serde(rename = "memoryBytes")]
    pub memory: usize,
    #[serde(skip)]
    pub limits: Limits,
}

fn microseconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(time.as_micros() as u64)
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Hook {
    Provision,
    Reclaim,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "verdict", rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Deny { reason: String },
    Delete,
    Keep { reason: String },
    Defer { reason: String, seconds: u64 },
    Fault { cause: String },
}

impl Verdict {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny { .. } => "deny",
            Self::Delete => "delete",
            Self::Keep { .. } => "keep",
            Self::Defer { .. } => "defer",
            Self::Fault { .. } => "fault",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        match self {
            Self::Allow | Self::Delete => Ok(()),
            Self::Deny { reason } | Self::Keep { reason } | Self::Fault { cause: reason } => write!(f, ": {reason}"),
            Self::Defer { reason, seconds } => write!(f, " for {seconds}s: {reason}"),
        }
    }
}

/// One field of the plan, such as `size` or `parameters.type`. `None` is absent.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub field: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |value: &Option<String>| value.as_ref().map_or("none".into(), |value| format!("{value:?}"));
        write!(f, "{}: {} -> {}", self.field, show(&self.before), show(&self.after))
    }
}

pub(super) fn changes(request: &Request, before: &Plan, after: &Plan) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut note = |field: &str, differs: bool, show: &dyn Fn(&Plan) -> String| {
        if differs {
            let show = |plan| Some(show(plan)).filter(|text| !text.is_empty());
            changes.push(Change { field: field.into(), before: show(before), after: show(after) });
        }
    };
    let exact = |plan: &Plan| matches!(plan.name, Name::Exact(_));
    note("name", before.name.as_str() != after.name.as_str(), &|plan| plan.name.as_str().into());
    note("exactName", exact(before) != exact(after), &|plan| exact(plan).to_string());
    note("size", before.size != after.size, &|plan| Bytes(plan.size).to_string());
    note("fsType", before.fs_type != after.fs_type, &|plan| plan.fs_type.clone());
    note("mountOptions", before.mount_options != after.mount_options, &|plan| plan.mount_options.join(","));
    note("preferredTopology", before.preferred != after.preferred, &|plan| preferred(request, plan));
    note("reclaimPolicy", before.reclaim_policy != after.reclaim_policy, &|plan| format!("{:?}", plan.reclaim_policy));

    let secrets = |plan: &Plan| -> Map {
        plan.secrets
            .iter()
            .map(|(purpose, to)| (purpose.as_str().into(), format!("{}/{}", to.namespace, to.name)))
            .collect()
    };
    for (field, before, after) in [
        ("parameters", &before.parameters, &after.parameters),
        ("labels", &before.labels, &after.labels),
        ("annotations", &before.annotations, &after.annotations),
        ("secrets", &secrets(before), &secrets(after)),
    ] {
        let keys: BTreeSet<_> =
            before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key)).collect();
        changes.extend(keys.into_iter().map(|key| Change {
            field: format!("{field}.{key}"),
            before: before.get(key).cloned(),
            after: after.get(key).cloned(),
        }));
    }
    changes
}

fn preferred(request: &Request, plan: &Plan) -> String {
    let requisite = request.topology.as_ref().map_or(&[][..], |topology| topology.requisite.list());
    let mut segments = plan.preferred.iter().filter_map(|position| requisite.get(position));
    let show =
        |segment: &Map| segment.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",");
    let shown = segments.by_ref().take(SEGMENTS_SHOWN).map(show).collect::<Vec<_>>().join("; ");
    match segments.count() {
        0 => shown,
        more => format!("{shown}; and {more} more"),
    }
}

/// A plugin's text, made safe for an event, a log line or a terminal.
pub(super) fn one_line(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)];
    let line = kept.split(|c: char| c.is_control() || c.is_whitespace()).filter(|word| !word.is_empty());
    line.collect::<Vec<_>>().join(" ") + if kept.len() < text.len() { "..." } else { "" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_one_short_line() {
        assert_eq!(one_line("panicked at lib.rs:1:\n\x1b[31mboom\r\n"), "panicked at lib.rs:1: [31mboom");
        assert_eq!(one_line(&"€".repeat(1000)), "€".repeat(266) + "...");
    }
}
