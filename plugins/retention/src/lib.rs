//! Keeps marked volumes, and delays the deletion of the others.
//!
//! All that it relies on is on the PV, the mark and the start of the delay alike, so a restart loses nothing.

#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::Deserialize;
use sutler_sdk::{Deletion, Grants, Invalid, Map, Plan, Plugin, Reclaim, Refusal, Request};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Retention {
    /// The key of the label or annotation that keeps a volume.
    mark: Option<String>,
    /// Whose mark is copied to a new PV. The claim is gone by the time its volume is reclaimed.
    copy_from: Vec<Owner>,
    grace_period: Option<Period>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
enum Owner {
    Namespace,
    Claim,
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
struct Period {
    length: Duration,
    as_written: String,
}

impl TryFrom<String> for Period {
    type Error = &'static str;

    fn try_from(as_written: String) -> Result<Self, Self::Error> {
        let length = humantime::parse_duration(&as_written).map_err(|_| "must be a duration such as 30m, 12h or 7d")?;
        Ok(Self { length, as_written })
    }
}

impl Plugin for Retention {
    fn check(&self, _: &Grants) -> Result<(), Invalid> {
        let Some(mark) = &self.mark else {
            return match (&self.grace_period, self.copy_from.is_empty()) {
                (_, false) => Err(Invalid::new("copyFrom", "needs a `mark` to copy")),
                (None, _) => Err(Invalid::new("", "sets nothing; give `mark` or `gracePeriod`")),
                _ => Ok(()),
            };
        };
        // A mark that nobody can set would protect nothing, silently.
        if mark.is_empty() || !mark.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b)) {
            return Err(Invalid::new("mark", "must be a label's key alone, such as example.com/keep"));
        }
        let domain = format!(".{}", mark.split_once('/').unwrap_or_default().0);
        if [".kubernetes.io", ".k8s.io", ".sutler.io"].iter().any(|reserved| domain.ends_with(reserved)) {
            return Err(Invalid::new("mark", "is in a reserved domain; use one of your own, such as example.com/keep"));
        }
        Ok(())
    }

    fn provision(&self, request: &Request, plan: &mut Plan) -> Result<(), Refusal> {
        let Some(mark) = &self.mark else { return Ok(()) };
        let (namespace, claim) = (&request.namespace, &request.claim);
        let mut keep = None;
        if self.copy_from.contains(&Owner::Namespace) {
            keep = marked(mark, &namespace.labels, &namespace.annotations);
        }
        if self.copy_from.contains(&Owner::Claim) {
            keep = keep.or(marked(mark, &claim.labels, &claim.annotations));
        }
        if keep == Some(true) {
            plan.labels.insert(mark.clone(), "true".into());
        }
        Ok(())
    }

    fn reclaim(&self, deletion: &Deletion) -> Reclaim {
        let volume = &deletion.volume;
        if let Some(mark) =
            self.mark.as_ref().filter(|mark| marked(mark, &volume.labels, &volume.annotations) == Some(true))
        {
            return Reclaim::keep(format!("the PV is marked {mark}"));
        }
        let Some(period) = &self.grace_period else { return Reclaim::Delete };
        let left = period.length.saturating_sub(deletion.deferred_for());
        if left.is_zero() {
            return Reclaim::Delete;
        }
        let or_mark = self.mark.as_ref().map(|mark| format!(" or label it {mark}=true")).unwrap_or_default();
        let reason = format!(
            "deletion waits for {}; to rescue the volume, set the PV's reclaim policy to Retain{or_mark}",
            period.as_written
        );
        Reclaim::defer(reason, left)
    }
}

/// What an object's mark says, if it has one. Any value but `false` keeps, so that a slip never deletes data.
fn marked(mark: &str, labels: &Map, annotations: &Map) -> Option<bool> {
    let values = [labels.get(mark), annotations.get(mark)];
    values.into_iter().flatten().map(|value| !value.eq_ignore_ascii_case("false")).max()
}

sutler_sdk::export!(Retention);
