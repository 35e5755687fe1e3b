//! Running a policy's plugins in order. A fault fails closed, and a shadow plugin changes nothing.

use std::{sync::Arc, time::Duration};

use super::{
    Change, Hook, Mode, Plugin, Policy, Step, Verdict,
    imports::{
        exports::sutler::policy::{provision, reclaim},
        sutler::policy::types::Deferral,
    },
    sandbox::Usage,
    trace::{changes, one_line},
};
use crate::plan::{Plan, Reclaim, Refusal, Request, check};

const LONGEST_DEFERRAL_SECONDS: u64 = 365 * 24 * 3600;

impl Policy {
    /// Passes the plan through each plugin, up to the first that refuses it.
    pub fn provision(&self, request: &Arc<Request>, mut plan: Plan) -> (Result<Plan, Refusal>, Vec<Step>) {
        let mut steps = Vec::new();
        for plugin in self.chosen(Hook::Provision, &request.class.metadata.name, &request.claim.metadata.namespace) {
            let (answer, usage) = plugin.provision(request, &plan);
            let allowed = match answer {
                Ok((provision::Verdict::Allow, after)) => match check(request, &plan, &after, plugin.entry.granted()) {
                    Ok(()) => Ok(after),
                    Err(faults) => Err(fault(&faults)),
                },
                Ok((provision::Verdict::Deny(reason), _)) => Err(Verdict::Deny { reason: one_line(&reason) }),
                Ok((provision::Verdict::Defer(deferral), _)) => Err(defer(&deferral)),
                Err(cause) => Err(fault(&cause)),
            };
            let (verdict, changed) = match allowed {
                Ok(after) => {
                    let changed = changes(request, &plan, &after);
                    if plugin.entry.mode == Mode::Enforce {
                        plan = after;
                    }
                    (Verdict::Allow, changed)
                }
                Err(verdict) => (verdict, Vec::new()),
            };
            if let Some(refusal) = record(&mut steps, plugin, Hook::Provision, verdict, changed, usage) {
                return (Err(refusal), steps);
            }
        }
        (Ok(plan), steps)
    }

    /// `Ok` if every plugin lets the volume be deleted. Keeping beats deferring, whichever comes first, and of
    /// several deferrals the longest counts.
    pub fn reclaim(&self, request: &Arc<Reclaim>) -> (Result<(), Refusal>, Vec<Step>) {
        let (mut steps, mut outcome) = (Vec::new(), Ok(()));
        let spec = &request.volume.spec;
        for plugin in self.chosen(Hook::Reclaim, &spec.storage_class_name, &spec.claim_ref.namespace) {
            let (answer, usage) = plugin.reclaim(request);
            let verdict = match answer {
                Ok(reclaim::Verdict::Delete) => Verdict::Delete,
                Ok(reclaim::Verdict::Keep(reason)) => Verdict::Keep { reason: one_line(&reason) },
                Ok(reclaim::Verdict::Defer(deferral)) => defer(&deferral),
                Err(cause) => fault(&cause),
            };
            match (record(&mut steps, plugin, Hook::Reclaim, verdict, Vec::new(), usage), &outcome) {
                (None, _) => {}
                (Some(Refusal::Deferred { after, .. }), Err(Refusal::Deferred { after: longest, .. }))
                    if after <= *longest => {}
                (Some(deferred @ Refusal::Deferred { .. }), _) => outcome = Err(deferred),
                (Some(refusal), _) => return (Err(refusal), steps),
            }
        }
        (outcome, steps)
    }

    fn chosen(&self, hook: Hook, class: &str, namespace: &str) -> impl Iterator<Item = &Plugin> {
        self.plugins
            .iter()
            .filter(move |plugin| plugin.module.exports(hook) && plugin.entry.applies_to(class, namespace))
    }
}

fn fault(cause: &str) -> Verdict {
    Verdict::Fault { cause: one_line(cause) }
}

fn defer(deferral: &Deferral) -> Verdict {
    Verdict::Defer { reason: one_line(&deferral.reason), seconds: deferral.seconds.clamp(1, LONGEST_DEFERRAL_SECONDS) }
}

/// Adds a step to the trace, and gives the refusal that it amounts to.
fn record(
    steps: &mut Vec<Step>,
    plugin: &Plugin,
    hook: Hook,
    verdict: Verdict,
    changes: Vec<Change>,
    Usage { time, memory, log }: Usage,
) -> Option<Refusal> {
    let (mode, limits, plugin) = (plugin.entry.mode, plugin.entry.limits, plugin.entry.name.clone());
    steps.push(Step {
        plugin: plugin.clone(),
        hook,
        mode,
        verdict: verdict.clone(),
        changes,
        log,
        time,
        memory,
        limits,
    });
    match verdict {
        _ if mode == Mode::Shadow => None,
        Verdict::Allow | Verdict::Delete => None,
        Verdict::Deny { reason } | Verdict::Keep { reason } => Some(Refusal::Denied { plugin, reason }),
        Verdict::Defer { reason, seconds } => {
            Some(Refusal::Deferred { plugin, reason, after: Duration::from_secs(seconds) })
        }
        Verdict::Fault { cause } => Some(Refusal::Fault { plugin, cause }),
    }
}
