//! One turn at a claim: enter a decision in the journal or take the one that is there, and send it to the driver.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};
use tonic::Code;

use super::{Provisioner, failure::Failure, source};
use crate::{
    cluster::events::Subject,
    csi::{CallError, Capability, Outcome, Secrets, proto},
    journal::{Entry, Row, Standing, Step},
    metrics,
    objects::{Claim, Class, Object, Phase, Text, Timestamp, Volume},
    plan::{ClaimId, Decision, SecretUse},
    queue::Next,
};

/// A create that takes this long gets the `Provisioning` event.
const SLOW: Duration = Duration::from_secs(2);

impl Provisioner {
    pub(super) async fn reconcile_claim(self: Arc<Self>, uid: Text) -> Next {
        let started = Instant::now();
        let (claim, inherited) = (self.claims.get(&uid), self.journal.get(&uid));
        // A tenant chooses the class's name and the source's kind, so only those that exist become labels.
        let class = claim.as_ref().map(|claim| claim.class_name()).filter(|name| self.classes.get(name).is_some());
        let kind =
            claim.as_ref().and_then(|claim| claim.spec.data_source.as_ref()).and_then(|s| source::kind(s).ok()?);
        let kind = kind.map(|kind| format!("{kind:?}")).unwrap_or_default();
        let labels = [class.or(inherited.as_ref().map(|row| &*row.entry.decision.class)).unwrap_or_default(), &kind];

        let next = match self.provision(&uid).await {
            Ok(Progress::Saved) => {
                metrics::PROVISIONS.with_label_values(&labels).inc();
                metrics::PROVISION_TIME.with_label_values(&labels).observe(started.elapsed().as_secs_f64());
                Next::Done
            }
            Ok(Progress::Idle(next)) => next,
            Err(_) if self.term.stopping.is_cancelled() => Next::Done,
            Err(failure) => {
                metrics::PROVISION_FAILURES.with_label_values(&labels).inc();
                self.report(&uid, claim.as_deref(), &failure);
                failure.next
            }
        };
        // Nothing but a turn settles an entry.
        if next == Next::Done && self.journal.get(&uid).is_some() { Next::Retry } else { next }
    }

    async fn provision(&self, uid: &Text) -> Result<Progress, Failure> {
        let journal = self.journal.opened().await;
        let mut row = self.journal.get(uid).filter(|_| journal.is_ok());
        if let Some(dismissed) = row.take_if(|row| row.dismissed) {
            self.dismiss(&dismissed.entry);
        }
        let (row, secrets) = match row {
            Some(row) => {
                let holder = self.holder_of(&row.entry.decision).await?;
                if holder.as_ref().is_some_and(|volume| self.records(volume, &row)) {
                    self.settle(&row.entry);
                    return Ok(Progress::Idle(Next::Done));
                }
                if let Some(holder) = holder.filter(|volume| volume.spec.claim_ref.uid != *uid) {
                    // That PV may be this very volume, rebound. Should it go, the replay must not delete the disk.
                    if !row.entry.stale {
                        self.journal.put(Entry { stale: true, ..row.entry.revised() }, row.standing)?;
                    }
                    return Err(name_taken(&holder));
                }
                let row = self.revise(row).await;
                let secrets = self.cluster().secrets(row.entry.decision.secrets.get(&SecretUse::Provisioner)).await?;
                (row, secrets)
            }
            None => {
                let Some(claim) = self.unserved_claim(uid) else { return Ok(Progress::Idle(Next::Done)) };
                let Some(class) = self.class_of(&claim)? else { return Ok(Progress::Idle(Next::Done)) };
                if let Some(next) = self.leave_to_others(&claim, &class).await? {
                    return Ok(Progress::Idle(next));
                }
                journal?;
                let decision = self.decide(&claim, class, None).await?;
                let secrets = self.cluster().secrets(decision.secrets.get(&SecretUse::Provisioner)).await?;
                if let Some(holder) = self.holder_of(&decision).await? {
                    return Err(name_taken(&holder));
                }
                self.creates.check()?;
                if self.unserved_claim(uid).is_none() {
                    return Ok(Progress::Idle(Next::Done));
                }
                (self.journal.put(Entry::new((&*claim).into(), decision, Timestamp::now()), Standing::Unsent)?, secrets)
            }
        };
        let volume = match &row.standing {
            Standing::Made(volume) => volume.clone(),
            _ => Arc::new(self.create(&row, &secrets).await?),
        };
        self.save(&row.entry, &volume, &secrets).await.map(|()| Progress::Saved)
    }

    /// When to look again at a claim that is not this provisioner's to serve now.
    async fn leave_to_others(&self, claim: &Arc<Claim>, class: &Arc<Class>) -> Result<Option<Next>, Failure> {
        let meta = &claim.metadata;
        if self.sidecar.flags.own.drain {
            let message = "the provisioner is draining; this claim waits for its successor";
            self.cluster().events.normal(&**claim, "Provisioning", message);
            return Ok(Some(Next::Done));
        }
        match (self.flags().local_node(), claim.selected_node()) {
            (Some(here), None) => return self.compete(claim, class, here).await.map(Some),
            (Some(here), Some(node)) if here != node => return Ok(Some(Next::Done)),
            _ => {}
        }
        if let Some(source) = claim.source()
            && source::kind(source)?.is_none()
        {
            self.cluster().events.normal(
                &**claim,
                "Provisioning",
                "Assuming an external populator will provision the volume",
            );
            return Ok(Some(Next::Done));
        }
        if self.doubted.lock().contains(&meta.uid) {
            let live: Option<Claim> = self.cluster().api.at(Claim::KIND, &meta.namespace).find(&meta.name).await?;
            if !live.is_some_and(|live| live.metadata.uid == meta.uid && live.is_unbound()) {
                return Ok(Some(Next::Done));
            }
            self.doubted.lock().remove(&meta.uid);
        }
        Ok(None)
    }

    /// The PV that has the decision's name. An exact name may also be that of another driver's, which is not cached.
    async fn holder_of(&self, decision: &Decision) -> Result<Option<Arc<Volume>>, Failure> {
        let live = if decision.exact { self.cluster().api.all::<Volume>().get(&decision.name).await? } else { None };
        Ok(live.or_else(|| self.cluster().volumes.get(&decision.name)))
    }

    /// Whether `volume` is the PV that the entry was to lead to.
    fn records(&self, volume: &Volume, row: &Row) -> bool {
        let Some(handle) = volume.handle(&self.driver) else { return false };
        match &row.standing {
            Standing::Made(made) => **handle == *made.volume_id,
            _ => volume.spec.claim_ref.uid == row.entry.claim.uid && self.reaches(volume),
        }
    }

    /// Plans again all but the name, where the driver's last answer allows it. In any doubt, the entry stays as it is.
    async fn revise(&self, row: Row) -> Row {
        if !matches!(row.standing, Standing::Failed | Standing::Rejected) {
            return row;
        }
        let entry = &row.entry;
        let revised = match self.unserved_claim(&entry.claim.uid) {
            Some(claim) => match self.class_of(&claim) {
                Ok(Some(class)) if self.flags().local_node().is_none_or(|here| claim.selected_node() == Some(here)) => {
                    let decision = self.decide(&claim, class, Some(&entry.decision)).await.ok();
                    decision.and_then(|new| entry.replanned(&row.standing, new)).map(|entry| (entry, Standing::Unsent))
                }
                _ => None,
            },
            // All that is left to do is to find the disk that an earlier request may have made.
            None => (row.standing == Standing::Rejected).then(|| (entry.reverted(), Standing::Unknown)),
        };
        revised.and_then(|(entry, standing)| self.journal.put(entry, standing).ok()).unwrap_or(row)
    }

    async fn create(&self, row: &Row, secrets: &Secrets) -> Result<proto::Volume, Failure> {
        let Entry { claim, decision, .. } = &*row.entry;
        let durable = async {
            // A replay goes ahead whatever has become of its source: the driver may have finished with it.
            if let (Some(source), Standing::Unsent) = (&decision.source, &row.standing) {
                self.protect_source(source).await?;
            }
            self.journal.commit(row).await
        };
        if let Err(error) = durable.await {
            self.after_failure(row, Outcome::NotSent)?;
            return Err(error.into());
        }

        let announce = || {
            let message = format!("External provisioner is provisioning volume for claim \"{claim}\"");
            self.cluster().events.normal(subject(claim), "Provisioning", &message);
        };
        let turn = self.creates.turn().await;
        let multi_writer = self.can(Capability::SingleNodeMultiWriter);
        let mut call = pin!(turn.create_volume(decision.request(multi_writer), secrets));
        let is_retry = row.unsettled || self.claim_queue.failures(&claim.uid) > 0;
        let answer = match timeout(if is_retry { Duration::ZERO } else { SLOW }, &mut call).await {
            Ok(answer) => answer,
            Err(_) => {
                announce();
                call.await
            }
        };
        self.capacity.iter().for_each(|capacity| capacity.created(decision, answer.as_ref().ok()));
        match answer.map(|answer| answer.volume) {
            Ok(Some(volume)) if !volume.volume_id.is_empty() => Ok(volume),
            Ok(_) => {
                self.after_failure(row, Outcome::Unknown)?;
                Err("the driver's answer to CreateVolume has no volume ID".to_owned().into())
            }
            Err(error) => Err(self.create_failed(row, error).await),
        }
    }

    async fn create_failed(&self, row: &Row, error: CallError) -> Failure {
        let decision = &row.entry.decision;
        let step = match self.after_failure(row, error.outcome()) {
            Ok(step) => step,
            Err(failure) => return failure,
        };
        let claim = self.unserved_claim(&row.entry.claim.uid);
        match (error.code(), claim) {
            (Some(Code::ResourceExhausted), Some(claim))
                if self.has_topology() && claim.selected_node() == Some(&decision.node) =>
            {
                self.reschedule(&claim, error.into()).await
            }
            // The request was made before this turn, so the claim's inputs may have changed since.
            _ if row.standing != Standing::Unsent && step == Step::Settle || step == Step::Revert => {
                Failure::from(error).then(Next::RetryWithin(Duration::ZERO))
            }
            (Some(Code::InvalidArgument), Some(_)) => {
                Failure::from(error).then(Next::After(self.sidecar.flags.backoff().max))
            }
            _ => error.into(),
        }
    }

    fn after_failure(&self, row: &Row, outcome: Outcome) -> Result<Step, Failure> {
        let step = row.entry.after_failure(&row.standing, outcome);
        match &step {
            Step::Settle => self.settle(&row.entry),
            Step::Keep(standing) => self.journal.set_standing(&row.entry.claim.uid, standing.clone())?,
            Step::Revert => drop(self.journal.put(row.entry.reverted(), Standing::Pinned)?),
        }
        Ok(step)
    }

    pub(super) fn settle(&self, entry: &Entry) {
        self.journal.settle(&entry.claim.uid);
        self.volume_queue.wake(&entry.decision.name.as_str().into());
        entry.decisions().filter_map(|decision| decision.source.as_ref()).for_each(|s| self.protection.review(s));
    }

    fn dismiss(&self, entry: &Entry) {
        self.settle(entry);
        let Entry { claim, decision, .. } = entry;
        let message = format!(
            "an operator dismissed the unsettled create for claim {claim}; the backend may hold an orphan named {}",
            decision.name
        );
        self.cluster().events.warn(self.subject_of(entry), "JournalEntryDismissed", &message);
    }

    fn subject_of(&self, entry: &Entry) -> Subject {
        if self.claims.get(&entry.claim.uid).is_some() { subject(&entry.claim) } else { self.journal.subject() }
    }

    fn report(&self, uid: &Text, claim: Option<&Claim>, failure: &Failure) {
        let events = &self.cluster().events;
        if let Some(claim) = claim {
            let message =
                format!("failed to provision volume with StorageClass {:?}: {}", claim.class_name(), failure.message);
            match failure.reason {
                Some(reason) => events.warn(claim, reason, &failure.message),
                None => events.warn(claim, "ProvisioningFailed", &message),
            }
        }
        // One failure is ordinary. From the second, or once the claim has gone, the entry deserves notice.
        let Some(row) = self.journal.mark_unsettled(uid).filter(|row| row.unsettled || claim.is_none()) else { return };
        let Entry { claim: id, decision, .. } = &*row.entry;
        let mut message = format!("volume {} for claim {id} may exist, so its request is repeated", decision.name);
        let current =
            self.sidecar.policies.as_ref().and_then(|policies| policies.state().borrow().status.digest.clone());
        if current.unwrap_or_default() != decision.policy {
            let policy = if decision.policy.is_empty() { "none" } else { &decision.policy };
            message += &format!(", and the claim is pinned to an older policy ({policy})");
        }
        message +=
            &format!("; `sutler dismiss --volume {}` gives up on it. Last error: {}", decision.name, failure.message);
        events.warn(self.subject_of(&row.entry), "ProvisioningUnsettled", &message);
    }
}

enum Progress {
    Saved,
    /// There was nothing to create.
    Idle(Next),
}

pub(super) fn subject(claim: &ClaimId) -> Subject {
    Subject { kind: &Claim::KIND, namespace: claim.namespace.clone(), name: claim.name.clone(), uid: claim.uid.clone() }
}

fn name_taken(holder: &Volume) -> Failure {
    let name = &holder.metadata.name;
    Failure::from(match holder.status.phase {
        Phase::Released => format!(
            "the Released PV {name} has this claim's volume name. To give its data to this claim, an administrator can \
             rebind it: kubectl patch pv {name} -p '{{\"spec\":{{\"claimRef\":{{\"uid\":null,\"resourceVersion\":null}}}}}}' \
             (and correct claimRef's namespace and name if they are not this claim's)"
        ),
        _ => format!("the volume name {name} is taken by a PV that is not this claim's"),
    })
}
