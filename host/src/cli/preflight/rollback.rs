//! What the stock provisioner would get wrong if it took over now.

use anyhow::{Result, ensure};

use super::{Finding, Level};
use crate::{
    cli::{Connection, Output, status::EntryReport},
    objects::{POLICY_ANNOTATION, Phase, ReclaimPolicy, Volume},
};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// The CSI driver's name
    #[arg(long, value_name = "NAME")]
    driver: String,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    pub(super) output: Output,
}

impl Arguments {
    pub(super) async fn check(&self) -> Result<Vec<Finding>> {
        let api = self.connection.api().await?;
        // The journal first: an entry that settles meanwhile has its PV by the time that those are listed.
        let journals = self.connection.journals(&api, Some(&self.driver)).await?;
        ensure!(
            !journals.is_empty(),
            "found no journal of {}; check --driver and --namespace. If Sutler ran only as the attacher, there is \
             nothing to check",
            self.driver
        );
        let (mut unbound, mut deferred) = (Vec::new(), Vec::new());
        let sort = |volume: Volume| match hazard(&volume).filter(|_| volume.handle(&self.driver).is_some()) {
            Some(Hazard::Unbound) => unbound.push(volume.metadata.name.to_string()),
            Some(Hazard::Deferred) => deferred.push(volume.metadata.name.to_string()),
            None => {}
        };
        api.all::<Volume>().each(sort).await?;

        let entries = journals.iter().flat_map(|journal| journal.entries());
        let working = journals.iter().filter(|journal| !journal.status.draining).map(|journal| {
            let node = journal.status.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
            format!("the provisioner in {}{node}", journal.namespace)
        });
        let mut policies: Vec<_> = journals.iter().filter_map(|journal| journal.status.policy.as_ref()).collect();
        policies.dedup_by_key(|policy| &policy.source);
        Ok(vec![
            Finding::new(
                "Open journal entries",
                entries.map(|entry| EntryReport::from(entry).to_string()).collect(),
                Level::Blocker,
                "Stock does not read the journal, so these volumes could leak. Let them settle, or use `sutler dismiss`.",
            ),
            Finding::new(
                "PVs that a plugin named and that are not bound yet",
                unbound,
                Level::Blocker,
                "Stock would not know them by name, and would make each claim a second volume. Wait until they are bound.",
            ),
            Finding::new(
                "Deferred deletions",
                deferred,
                Level::Blocker,
                "Stock would delete these at once. Wait them out, or set the PVs to Retain.",
            ),
            Finding::new(
                "Draining",
                working.collect(),
                Level::Warning,
                "It still takes new claims, so this answer may not last. Run it with --drain first.",
            ),
            Finding::new(
                "Policy",
                policies.iter().map(|policy| policy.source.clone()).collect(),
                Level::Warning,
                "Stock ignores it. Set to Retain any PV that only a plugin keeps from being deleted.",
            ),
        ])
    }
}

#[derive(Debug, PartialEq)]
enum Hazard {
    Unbound,
    Deferred,
}

fn hazard(volume: &Volume) -> Option<Hazard> {
    let (meta, claim) = (&volume.metadata, &volume.spec.claim_ref.uid);
    let deletes = volume.spec.persistent_volume_reclaim_policy == Some(ReclaimPolicy::Delete);
    let named_by_plugin = meta.annotation(POLICY_ANNOTATION).is_some() && *meta.name != format!("pvc-{claim}");
    match volume.status.phase {
        Phase::Released if deletes && volume.deferred_since().is_some() => Some(Hazard::Deferred),
        Phase::Other if named_by_plugin && !claim.is_empty() => Some(Hazard::Unbound),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objects::DEFERRED_ANNOTATION;

    #[test]
    fn only_what_stock_would_get_wrong_is_a_hazard() {
        let (named, deferred) =
            (json!({POLICY_ANNOTATION: "a"}), json!({DEFERRED_ANNOTATION: "2030-01-01T00:00:00Z u"}));
        for (name, annotations, uid, policy, phase, expected) in [
            ("shop", &named, "u", "Delete", "Pending", Some(Hazard::Unbound)),
            ("shop", &named, "u", "Delete", "Bound", None),
            ("shop", &named, "", "Retain", "Available", None),
            ("pvc-u", &named, "u", "Delete", "Pending", None),
            ("static", &json!({}), "u", "Delete", "Pending", None),
            ("shop", &deferred, "u", "Delete", "Released", Some(Hazard::Deferred)),
            ("shop", &deferred, "u", "Retain", "Released", None),
        ] {
            let volume = json!({
                "metadata": {"name": name, "annotations": annotations},
                "spec": {"claimRef": {"uid": uid}, "persistentVolumeReclaimPolicy": policy},
                "status": {"phase": phase},
            });
            assert_eq!(hazard(&serde_json::from_value(volume.clone()).unwrap()), expected, "{volume}");
        }
    }
}
