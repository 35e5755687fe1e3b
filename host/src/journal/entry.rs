//! A journal entry, and what each answer of the driver means for it. Nothing here does I/O.

use std::sync::Arc;

use crate::{
    csi::{Outcome, proto},
    objects::Timestamp,
    plan::{ClaimId, Decision},
};

/// How many superseded requests an entry keeps. The first is always among them.
const MAX_EARLIER: usize = 3;

/// The durable record that a volume may exist for a claim.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub claim: ClaimId,
    pub since: Timestamp,
    /// Counts rewrites, so that the later of two copies is known.
    pub revision: u32,
    /// The entry may have outlived a PV for its volume, so that volume may hold data and is never deleted.
    pub stale: bool,
    pub decision: Decision,
    /// Earlier requests under the same name that may have left a disk behind, oldest first.
    pub earlier: Vec<Decision>,
}

/// What is known of an entry's request. It is not stored: an inherited entry is `Unknown`, and one replay
/// finds out the rest.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Unsent,
    /// To be replayed unchanged.
    Unknown,
    /// It may have left a disk. The name is pinned, and the rest may be planned again.
    Failed,
    /// It made nothing, but an earlier one may have.
    Rejected,
    /// A disk of this name exists, and only the request that made it will find it.
    Pinned,
    /// The volume exists, and only its PV is missing.
    Made(Arc<proto::Volume>),
}

/// What to do with an entry after a failed CreateVolume.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// No disk was made, so the entry goes.
    Settle,
    Keep(Standing),
    /// Go back to the request before this one.
    Revert,
}

impl Entry {
    pub fn new(claim: ClaimId, decision: Decision, now: Timestamp) -> Self {
        Self { claim, since: now, revision: 0, stale: false, decision, earlier: Vec::new() }
    }

    pub fn after_failure(&self, standing: &Standing, outcome: Outcome) -> Step {
        let is_only = self.earlier.is_empty();
        match (outcome, standing) {
            (Outcome::NotSent, Standing::Unsent) if is_only => Step::Settle,
            (Outcome::NotSent, _) => Step::Keep(standing.clone()),
            (Outcome::Rejected, Standing::Pinned) | (Outcome::Conflict, _) if !is_only => Step::Revert,
            (Outcome::Rejected, _) if is_only => Step::Settle,
            (Outcome::Rejected, _) => Step::Keep(Standing::Rejected),
            // An exact name is meant to meet older volumes, and a first request that conflicts has not made this one.
            (Outcome::Conflict, Standing::Unsent) if self.decision.exact => Step::Settle,
            (Outcome::Conflict, _) | (_, Standing::Pinned) => Step::Keep(Standing::Pinned),
            (Outcome::Unknown, _) => Step::Keep(Standing::Unknown),
            (Outcome::Failed, _) => Step::Keep(Standing::Failed),
        }
    }

    /// This entry with a new request under the same name, or `None` if the request is not new.
    pub fn replanned(&self, standing: &Standing, decision: Decision) -> Option<Self> {
        if decision == (Decision { policy: decision.policy.clone(), ..self.decision.clone() }) {
            return None;
        }
        let mut earlier = self.earlier.clone();
        if *standing == Standing::Failed && !earlier.contains(&self.decision) {
            earlier.push(self.decision.clone());
        }
        if earlier.len() > MAX_EARLIER {
            earlier.remove(1);
        }
        Some(Self { decision, earlier, ..self.revised() })
    }

    pub fn reverted(&self) -> Self {
        let mut entry = self.revised();
        entry.decision = entry.earlier.pop().unwrap_or(entry.decision);
        entry
    }

    pub fn revised(&self) -> Self {
        Self { revision: self.revision.saturating_add(1), ..self.clone() }
    }

    pub fn decisions(&self) -> impl Iterator<Item = &Decision> {
        self.earlier.iter().chain([&self.decision])
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::{Standing::*, *};
    use crate::plan::fixtures;

    pub fn entry() -> Entry {
        let request = fixtures::request(serde_json::json!({}));
        Entry::new((&*request.claim).into(), fixtures::decision(), Timestamp::UNIX_EPOCH)
    }

    fn sized(size: i64) -> Decision {
        Decision { size, ..fixtures::decision() }
    }

    #[test]
    fn each_answer_has_its_step() {
        for (earlier, standing, outcome, step) in [
            (false, Unsent, Outcome::NotSent, Step::Settle),
            (false, Unknown, Outcome::NotSent, Step::Keep(Unknown)),
            (true, Unsent, Outcome::NotSent, Step::Keep(Unsent)),
            (false, Unsent, Outcome::Unknown, Step::Keep(Unknown)),
            (false, Failed, Outcome::Unknown, Step::Keep(Unknown)),
            (false, Unknown, Outcome::Rejected, Step::Settle),
            (true, Unsent, Outcome::Rejected, Step::Keep(Rejected)),
            (false, Unknown, Outcome::Failed, Step::Keep(Failed)),
            (false, Unknown, Outcome::Conflict, Step::Keep(Pinned)),
            (true, Unsent, Outcome::Conflict, Step::Revert),
            (false, Pinned, Outcome::Failed, Step::Keep(Pinned)),
            (true, Pinned, Outcome::Rejected, Step::Revert),
        ] {
            let entry = Entry { earlier: Vec::from_iter(earlier.then(|| sized(1))), ..entry() };
            assert_eq!(entry.after_failure(&standing, outcome), step, "{earlier} {standing:?} {outcome:?}");
        }
    }

    #[test]
    fn a_new_digest_alone_is_no_new_request() {
        assert_eq!(entry().replanned(&Failed, Decision { policy: "new".into(), ..fixtures::decision() }), None);
    }

    /// Against a driver that follows CSI and fails at random, an entry never goes while its disk exists.
    #[test]
    fn no_run_of_failures_forgets_a_disk() {
        for seed in 0..5000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut entry, mut standing) = (Entry { decision: sized(0), ..entry() }, Unsent);
            let mut disk = None;
            for _ in 0..30 {
                if matches!(standing, Failed | Rejected)
                    && let Some(next) = entry.replanned(&standing, sized(random.i64(0..4)))
                {
                    (entry, standing) = (next, Unsent);
                }
                let size = entry.decision.size;
                let outcome = match disk {
                    _ if size == 3 => Outcome::Rejected,
                    Some(made) if made != size => Outcome::Conflict,
                    _ => [Outcome::Unknown, Outcome::Failed, Outcome::NotSent][random.usize(..3)],
                };
                if matches!(outcome, Outcome::Unknown | Outcome::Failed) && random.u8(..4) == 0 {
                    disk = Some(size);
                }
                match entry.after_failure(&standing, outcome) {
                    Step::Settle => {
                        assert_eq!(disk, None, "seed {seed}");
                        break;
                    }
                    Step::Keep(next) => standing = next,
                    Step::Revert => (entry, standing) = (entry.reverted(), Pinned),
                }
                assert!(disk.is_none_or(|made| entry.decisions().any(|d| d.size == made)), "seed {seed}");
            }
        }
    }
}
