//! The sidecar's logs and metrics for what plugins did.

use std::{collections::BTreeSet, sync::LazyLock};

use parking_lot::Mutex;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts};
use tracing::{debug, info, warn};

use super::{Hook, Mode, Step, Verdict};
use crate::metrics::register;

/// How many plugin names the metrics remember before they start again. Reloads can rename plugins without end.
const MAX_NAMES: usize = 128;

static DECISIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let options = Opts::new("sutler_policy_decisions_total", "Plugin calls, by what they decided");
    register(IntCounterVec::new(options, &["plugin", "hook", "verdict", "mode"]))
});

static CALL_SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let options = HistogramOpts::new("sutler_policy_call_seconds", "Time that plugin calls took")
        .buckets(vec![1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 1e-3, 0.01, 0.1, 1.]);
    register(HistogramVec::new(options, &["plugin", "hook"]))
});

/// Reports one decision. `subject` is the claim or the volume.
pub fn report(subject: &str, steps: &[Step]) {
    for step in steps {
        count(step);
        let (plugin, verdict) = (&step.plugin, &step.verdict);
        for line in &step.log {
            info!(plugin, subject, line, "plugin log");
        }
        let changes = || step.changes.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let acts = !step.changes.is_empty() || !matches!(verdict, Verdict::Allow | Verdict::Delete);
        match (step.mode, verdict) {
            (Mode::Shadow, Verdict::Fault { cause }) => warn!(plugin, subject, cause, "shadow plugin failed"),
            (Mode::Shadow, _) if acts => {
                info!(plugin, subject, %verdict, changes = changes(), "shadow plugin would act")
            }
            // The caller reports a refusal that takes effect.
            _ => debug!(plugin, subject, %verdict, changes = changes(), "plugin decided"),
        }
    }
}

fn count(step: &Step) {
    static NAMES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock();
    if !names.contains(&step.plugin) {
        if names.len() == MAX_NAMES {
            names.clear();
            DECISIONS.reset();
            CALL_SECONDS.reset();
        }
        names.insert(step.plugin.clone());
    }
    let hook = match step.hook {
        Hook::Provision => "provision",
        Hook::Reclaim => "reclaim",
    };
    let mode = match step.mode {
        Mode::Enforce => "enforce",
        Mode::Shadow => "shadow",
    };
    let verdict = if step.changes.is_empty() { step.verdict.name() } else { "change" };
    DECISIONS.with_label_values(&[step.plugin.as_str(), hook, verdict, mode]).inc();
    CALL_SECONDS.with_label_values(&[step.plugin.as_str(), hook]).observe(step.time.as_secs_f64());
}
