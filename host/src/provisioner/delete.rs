//! One turn at a PV: keep its finalizer right, and delete its volume once it is released.

use std::{sync::Arc, time::Duration};

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Provisioner,
    failure::{Failure, deferred},
    prepare::lacks,
};
use crate::{
    cluster::api::{self, ApiError, found, without_finalizers},
    csi::{Capability, Secrets, proto},
    metrics,
    objects::{
        DEFERRED_ANNOTATION, DELETION_SECRET_NAME, DELETION_SECRET_NAMESPACE, Index, Meta, PROVISIONER_FINALIZER,
        Phase, ReclaimPolicy, SecretRef, Text, Timestamp, Volume,
    },
    plan::{Reclaim, Refusal, SecretUse, secrets},
    queue::Next,
};

/// With this many deletes under way, their own writes keep the watch moving.
const BACKLOG: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    AddFinalizer,
    RemoveFinalizer,
    /// The PV was rescued while its deletion was deferred.
    ClearDeferral,
    Delete,
}

pub fn next_step(volume: &Volume, driver: &str) -> Option<Step> {
    let meta = &volume.metadata;
    let deletes = volume.spec.persistent_volume_reclaim_policy == Some(ReclaimPolicy::Delete);
    let protected = meta.has_finalizer(PROVISIONER_FINALIZER);
    match volume.status.phase {
        _ if !volume.is_provisioned_by(driver) => None,
        _ if !deletes && protected => Some(Step::RemoveFinalizer),
        // The phase follows an edit to `claimRef` only after a while, and a PV without a claim's UID is being rebound.
        Phase::Released if deletes && !volume.spec.claim_ref.uid.is_empty() => {
            (protected || !meta.is_deleting()).then_some(Step::Delete)
        }
        Phase::Bound if deletes && !protected && !meta.is_deleting() => Some(Step::AddFinalizer),
        _ => meta.annotation(DEFERRED_ANNOTATION).map(|_| Step::ClearDeferral),
    }
}

/// Whether a change is more than our own mark, which must not defeat a wait.
pub fn differs(old: &Volume, new: &Volume) -> bool {
    let (a, b) = (&old.metadata, &new.metadata);
    let is_others = |(key, _): &(&String, &String)| *key != DEFERRED_ANNOTATION;
    let protected = |meta: &Meta| meta.has_finalizer(PROVISIONER_FINALIZER);
    (&old.spec, &old.status, &a.uid, &a.labels) != (&new.spec, &new.status, &b.uid, &b.labels)
        || (a.is_deleting(), protected(a)) != (b.is_deleting(), protected(b))
        || a.annotations != b.annotations
            && !a.annotations.iter().filter(is_others).eq(b.annotations.iter().filter(is_others))
}

impl Provisioner {
    pub(super) async fn reconcile_volume(self: Arc<Self>, name: Text) -> Next {
        let Some(volume) = self.cluster().volumes.get(&name).filter(|volume| self.reaches(volume)) else {
            return Next::Done;
        };
        let step = if self.emptied.lock().contains(&volume.metadata.uid) {
            Some(Step::Delete)
        } else {
            next_step(&volume, &self.driver)
        };
        let metadata = match step {
            None => return Next::Done,
            Some(Step::Delete) => return self.delete_and_report(&volume).await,
            Some(Step::AddFinalizer) => json!({"finalizers": [PROVISIONER_FINALIZER]}),
            Some(Step::RemoveFinalizer) => without_finalizers(&[PROVISIONER_FINALIZER]),
            Some(Step::ClearDeferral) => json!({"annotations": {DEFERRED_ANNOTATION: null}}),
        };
        match self.patch_as_seen(&volume, json!({"metadata": metadata})).await {
            Ok(next) => next,
            Err(failure) => {
                tracing::warn!(volume = &*name, error = failure.message, "cannot update the PV");
                failure.next
            }
        }
    }

    /// Patches a PV only if it is still as it was when the patch was decided on.
    async fn patch_as_seen(&self, volume: &Volume, mut patch: Value) -> Result<Next, Failure> {
        patch["metadata"]["resourceVersion"] = json!(volume.metadata.resource_version);
        match found(self.cluster().api.all::<Volume>().patch(&volume.metadata, patch).await) {
            Err(error) if error.is_conflict() => return Ok(Next::RetryWithin(Duration::from_secs(1))),
            patched => patched?.into_iter().for_each(|patched| self.cluster().volumes.wrote(patched)),
        }
        Ok(Next::Done)
    }

    async fn delete_and_report(&self, volume: &Arc<Volume>) -> Next {
        match self.delete(volume).await {
            Ok(next) => next,
            Err(_) if self.term.stopping.is_cancelled() => Next::Done,
            Err(failure) => {
                metrics::DELETE_FAILURES.with_label_values(&[&**volume.spec.storage_class_name]).inc();
                self.cluster().events.warn(&**volume, failure.reason.unwrap_or("VolumeFailedDelete"), &failure.message);
                failure.next
            }
        }
    }

    async fn delete(&self, volume: &Arc<Volume>) -> Result<Next, Failure> {
        let (started, meta, cluster) = (Instant::now(), &volume.metadata, self.cluster());
        if !self.emptied.lock().contains(&meta.uid) {
            if let Some(next) = self.empty(volume).await? {
                return Ok(next);
            }
            self.emptied.lock().insert(meta.uid.clone());
            self.capacity.iter().for_each(|capacity| capacity.deleted(volume));
        }

        // With the finalizers gone first, the delete is final at once and no other controller has to write.
        let unattached = cluster.attachments.find(Index::Volume, &meta.name).is_empty();
        let ours = [Some(PROVISIONER_FINALIZER), self.attacher_finalizer.as_deref().filter(|_| unattached)];
        let ours: Vec<&str> = ours.into_iter().flatten().filter(|finalizer| meta.has_finalizer(finalizer)).collect();
        let volumes = cluster.api.all::<Volume>();
        if !ours.is_empty() {
            volumes.let_go::<IgnoredAny>(meta, &ours).await?;
        }
        if !meta.is_deleting() {
            volumes.delete(meta).await?;
        }
        if unattached {
            cluster.volumes.retire(volume);
        }
        self.emptied.lock().remove(&meta.uid);
        let class = [&**volume.spec.storage_class_name];
        metrics::DELETES.with_label_values(&class).inc();
        metrics::DELETE_TIME.with_label_values(&class).observe(started.elapsed().as_secs_f64());
        tracing::debug!(volume = &*meta.name, "deleted");
        Ok(Next::Done)
    }

    /// Deletes the backend's volume, or says when to look at the PV again instead.
    async fn empty(&self, volume: &Arc<Volume>) -> Result<Option<Next>, Failure> {
        let name = &volume.metadata.name;
        let Some(handle) = volume.handle(&self.driver) else {
            return Err(match volume.spec.csi {
                None => Failure::in_tree("volume", &format!("PV {name}")),
                Some(_) => format!("PV {name} belongs to another CSI driver").into(),
            });
        };
        if !self.can(Capability::CreateDeleteVolume) {
            return Err(lacks("CREATE_DELETE_VOLUME"));
        }
        self.journal.opened().await?;
        if let Some(row) =
            self.journal.holder_of_name(name).filter(|row| row.entry.claim.uid == volume.spec.claim_ref.uid)
        {
            // Settling the entry wakes this PV.
            self.claim_queue.wake(&row.entry.claim.uid);
            return Ok(Some(Next::Retry));
        }
        self.journal.commit_settling(name).await?;
        if let Some(next) = self.ask_policy(volume).await? {
            return Ok(Some(next));
        }
        let secrets = self.deletion_secrets(volume).await?;

        let turn = self.deletes.turn().await;
        self.deletes.check()?;
        self.ensure_detached(name).await?;
        // The cache may be behind, and this cannot be undone.
        match self.current(name).await? {
            Some(now) if !differs(volume, &now) => {}
            Some(_) => return Ok(Some(Next::RetryWithin(Duration::from_secs(1)))),
            None => return Ok(Some(Next::Done)),
        }
        turn.delete_volume(proto::DeleteVolumeRequest { volume_id: handle.to_string(), ..<_>::default() }, &secrets)
            .await?;
        Ok(None)
    }

    /// The PV with every edit that ended before this call. In a backlog, one request shows that for many.
    async fn current(&self, name: &str) -> api::Result<Option<Arc<Volume>>> {
        let cluster = self.cluster();
        if self.deletes.busy() >= BACKLOG && cluster.volumes.catch_up(&cluster.api).await? {
            return Ok(cluster.volumes.get(name));
        }
        let live: Option<Volume> = cluster.api.all::<Volume>().get(name).await?;
        Ok(live.inspect(|live| cluster.volumes.wrote(live.clone())).map(Arc::new))
    }

    /// Carries out the policy's answer, unless that is to delete.
    async fn ask_policy(&self, volume: &Arc<Volume>) -> Result<Option<Next>, Failure> {
        let Some(policies) = &self.sidecar.policies else { return Ok(None) };
        let request = Reclaim { driver: self.driver.clone(), volume: volume.clone(), now: Timestamp::now() };
        let (now, events) = (request.now, &self.cluster().events);
        let Err(refusal) = policies.reclaim(&policies.in_force().await?, request).await? else { return Ok(None) };
        let next = match refusal {
            Refusal::Fault { .. } => return Err(Failure::from(refusal.to_string()).because("PolicyFault")),
            Refusal::Denied { .. } => {
                let retain = json!({"spec": {"persistentVolumeReclaimPolicy": ReclaimPolicy::Retain}});
                let next = self.patch_as_seen(volume, retain).await?;
                if next == Next::Done {
                    events.normal(&**volume, "VolumeKept", &format!("the reclaim policy is now Retain; {refusal}"));
                }
                next
            }
            Refusal::Deferred { after, .. } => {
                let mark = format!("{now} {}", volume.spec.claim_ref.uid);
                let mark = json!({"metadata": {"annotations": {DEFERRED_ANNOTATION: mark}}});
                let next = if volume.deferred_since().is_some() {
                    Next::Done
                } else {
                    self.patch_as_seen(volume, mark).await?
                };
                events.normal(&**volume, "VolumeDeleteDeferred", &refusal.to_string());
                if next == Next::Done { deferred(after) } else { next }
            }
        };
        Ok(Some(next))
    }

    /// As with stock, a secret that is gone or forbidden means none: it often goes with its claim's namespace.
    async fn deletion_secrets(&self, volume: &Volume) -> Result<Secrets, Failure> {
        let meta = &volume.metadata;
        let reference = match (meta.annotation(DELETION_SECRET_NAMESPACE), meta.annotation(DELETION_SECRET_NAME)) {
            (Some(namespace), Some(name)) => Some(SecretRef { namespace: namespace.into(), name: name.into() }),
            _ => {
                let class = self.classes.get(&volume.spec.storage_class_name);
                let template =
                    class.map(|class| SecretUse::Provisioner.template(&class.parameters)).transpose()?.flatten();
                let claim = &volume.spec.claim_ref;
                let claim = Meta { namespace: claim.namespace.clone(), name: claim.name.clone(), ..Meta::default() };
                template.map(|template| secrets::resolve(&template, &meta.name, &claim)).transpose()?
            }
        };
        let reference = reference.filter(|secret| !secret.name.is_empty() && !secret.namespace.is_empty());
        self.cluster().secrets(reference.as_ref()).await.or_else(|error| {
            if error.downcast_ref().is_some_and(|error: &ApiError| !error.is_forbidden()) {
                return Err(error.into());
            }
            tracing::warn!(volume = &*meta.name, error = format!("{error:#}"), "deleting without the secret");
            Ok(Secrets::default())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_state_of_a_pv_has_its_step() {
        for (phase, policy, flags, step) in [
            ("Bound", "Delete", "", Some(Step::AddFinalizer)),
            ("Bound", "Delete", "finalizer", None),
            ("Bound", "Delete", "deleting", None),
            ("Bound", "Retain", "finalizer", Some(Step::RemoveFinalizer)),
            ("Bound", "Delete", "finalizer deferred", Some(Step::ClearDeferral)),
            ("Pending", "Delete", "", None),
            ("Released", "Delete", "", Some(Step::Delete)),
            ("Released", "Delete", "finalizer deleting deferred", Some(Step::Delete)),
            ("Released", "Delete", "deleting", None),
            ("Released", "Delete", "finalizer foreign", None),
            ("Released", "Delete", "finalizer rebinding", None),
            ("Released", "Retain", "", None),
            ("Released", "Retain", "deferred", Some(Step::ClearDeferral)),
        ] {
            let has = |flag| flags.contains(flag);
            let volume = json!({
                "metadata": {
                    "finalizers": Vec::from_iter(has("finalizer").then_some(PROVISIONER_FINALIZER)),
                    "deletionTimestamp": has("deleting").then_some("2026-01-01T00:00:00Z"),
                    "annotations": if has("deferred") { json!({DEFERRED_ANNOTATION: "x"}) } else { json!({}) },
                },
                "spec": {
                    "csi": {"driver": if has("foreign") { "other" } else { "ours" }},
                    "claimRef": {"uid": if has("rebinding") { "" } else { "claim" }},
                    "persistentVolumeReclaimPolicy": policy,
                },
                "status": {"phase": phase},
            });
            assert_eq!(next_step(&serde_json::from_value(volume).unwrap(), "ours"), step, "{phase} {policy} {flags}");
        }
    }
}
