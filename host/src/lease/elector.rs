//! Takes and keeps one Lease, by client-go's protocol. Time is only ever read from this process's monotonic clock.
//!
//! It runs on a thread and a connection of its own, so that no load or rate limit delays a renewal.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, sleep_until, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{Checkpoint, Identity, Term, proof::Proof};
use crate::{
    cluster::{
        LEASE,
        api::{Api, Resource},
    },
    metrics::SLOW_RENEWALS,
    objects::{Map, Timestamp},
};

/// A standby must notice a release quickly, and some roles do not grant `watch` on Leases.
const POLL: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub lease_duration: Duration,
    pub renew_deadline: Duration,
    pub retry_period: Duration,
}

impl Timing {
    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.lease_duration > self.renew_deadline
                && self.renew_deadline > self.retry_period.mul_f64(1.2)
                && !self.retry_period.is_zero(),
            "leader election needs lease duration > renew deadline > 1.2 x retry period > 0"
        );
        Ok(())
    }
}

pub struct Elector {
    leases: Resource,
    name: String,
    identity: String,
    labels: Map,
    timing: Timing,
    proof: Proof,
    checkpoint: Checkpoint,
    /// The Lease as we last wrote it, while we have no reason to think that it has changed.
    written: Option<Lease>,
    /// The record as last seen, and when it was first seen so.
    observed: Option<(LeaseSpec, Instant)>,
    logged: Option<Instant>,
}

/// Whether another's record has lapsed, after `silence` without a change.
fn has_lapsed(record: &LeaseSpec, silence: Duration) -> bool {
    let duration = Duration::from_secs(record.lease_duration_seconds.unwrap_or(0).max(0) as u64);
    record.holder_identity.as_deref().is_none_or(str::is_empty) || silence > duration
}

impl Elector {
    pub fn new(
        api: &Api,
        namespace: &str,
        name: String,
        identity: &Identity,
        socket: &Path,
        labels: Map,
        timing: Timing,
    ) -> Self {
        Self {
            leases: api.urgent().at(LEASE, namespace),
            proof: Proof::new(socket.with_file_name(format!(".sutler-{name}.lock")), &identity.token),
            name,
            identity: identity.name.clone(),
            labels,
            timing,
            checkpoint: Checkpoint::default(),
            written: None,
            observed: None,
            logged: None,
        }
    }

    /// Has each renewal publish `checkpoint`, which is set to the former holder's when the Lease is taken.
    pub fn publishing(self, checkpoint: Checkpoint) -> Self {
        Self { checkpoint, ..self }
    }

    /// Sends a term to `terms` each time the Lease is won, until `shutdown`. Competes only while `eligible`.
    pub async fn run(
        mut self,
        terms: mpsc::Sender<Arc<Term>>,
        eligible: watch::Receiver<bool>,
        shutdown: CancellationToken,
    ) {
        if let Err(error) = self.proof.try_lock() {
            let error = error.to_string();
            tracing::info!(
                lease = self.name,
                error,
                "no lock file beside the socket; a restart will wait out the Lease"
            );
        }
        while let Some(until) = shutdown.run_until_cancelled(self.acquire(&eligible)).await {
            let term = Term::new(Some(until), &shutdown);
            if terms.send(term.clone()).await.is_err() {
                break;
            }
            let lost = term.finished.run_until_cancelled(self.keep(&term, until)).await.is_some();
            term.lost.cancel();
            term.finished.cancelled().await;
            if !lost {
                self.release().await;
                // The role gave up, so another replica should get the first chance.
                shutdown.run_until_cancelled(sleep(2 * POLL)).await;
            }
        }
        // Shutdown may have cut off a write that won the Lease.
        self.release().await;
    }

    async fn acquire(&mut self, eligible: &watch::Receiver<bool>) -> Instant {
        loop {
            if *eligible.borrow() {
                let _ = self.proof.try_lock();
                if let Some(Some(until)) = self.attempt(Instant::now() + self.timing.renew_deadline, true).await {
                    return until;
                }
            }
            sleep(POLL.min(self.timing.retry_period).mul_f64(0.75 + fastrand::f64() / 2.)).await;
        }
    }

    /// Renews until the Lease is lost or the deadline is missed.
    async fn keep(&mut self, term: &Term, mut until: Instant) {
        // A third of the deadline leaves time for a hung renewal and another try.
        let period = self.timing.retry_period.min(self.timing.renew_deadline / 3);
        loop {
            sleep_until((until - self.timing.renew_deadline + period).into()).await;
            until = loop {
                let outcome = self.attempt(until, false).await;
                match outcome {
                    _ if !term.is_valid() => return tracing::error!(lease = self.name, "missed the renew deadline"),
                    Some(Some(until)) => break until,
                    Some(None) => return tracing::error!(lease = self.name, "the Lease has another holder"),
                    None => sleep_until((Instant::now() + POLL.min(period) / 2).min(until).into()).await,
                }
            };
            *term.valid_until.lock() = Some(until);
        }
    }

    /// One try: `None` if it failed, `Some(None)` if the Lease is another's, else how long we may act.
    /// That is counted from before the write, so it ends before any observer's count does.
    async fn attempt(&mut self, deadline: Instant, may_take: bool) -> Option<Option<Instant>> {
        let started = Instant::now();
        let deadline = deadline.min(started + self.timing.renew_deadline / 2);
        let outcome = timeout_at(deadline.into(), self.write(may_take)).await.context("the API server did not answer");
        match outcome.flatten() {
            Ok(held) => Some(held.then(|| started + self.timing.renew_deadline)),
            Err(error) => {
                if self.logged.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
                    tracing::warn!(lease = self.name, error = format!("{error:#}"), "cannot take or renew the Lease");
                    self.logged = Some(Instant::now());
                }
                None
            }
        }
    }

    async fn write(&mut self, may_take: bool) -> Result<bool> {
        let current = match self.written.take() {
            Some(lease) => Some(lease),
            None => {
                SLOW_RENEWALS.with_label_values(&[""]).inc_by((!may_take).into());
                self.leases.get(&self.name).await?
            }
        };
        let exists = current.is_some();
        let mut lease = current.unwrap_or_default();
        let inherited = Checkpoint::on(&lease);
        let record = lease.spec.get_or_insert_default();
        let now = MicroTime(Timestamp::now());
        if !self.is_ours(record) {
            if exists && !(may_take && self.may_take(record)) {
                return Ok(false);
            }
            // A Lease that was deleted under a holder is that holder's until it would have lapsed.
            let silent = |(record, since): &(LeaseSpec, Instant)| has_lapsed(record, since.elapsed());
            if !exists && !self.observed.as_ref().is_none_or(silent) {
                return Ok(false);
            }
            self.checkpoint.set(inherited);
            record.holder_identity = Some(self.identity.clone());
            record.acquire_time = Some(now.clone());
            record.lease_transitions = Some(record.lease_transitions.unwrap_or(0).saturating_add(exists.into()));
        }
        record.renew_time = Some(now);
        record.lease_duration_seconds = Some(self.timing.lease_duration.as_secs_f64().ceil() as i32);
        lease.metadata.name = Some(self.name.clone());
        lease.metadata.labels.get_or_insert_default().extend(self.labels.clone());
        self.checkpoint.sign(&mut lease, &self.identity);
        let written =
            if exists { self.leases.update(&self.name, &lease).await } else { self.leases.create(&lease).await };
        (self.written, self.observed) = (Some(written?), None);
        Ok(true)
    }

    fn is_ours(&self, record: &LeaseSpec) -> bool {
        record.holder_identity.as_ref() == Some(&self.identity)
    }

    fn may_take(&mut self, record: &LeaseSpec) -> bool {
        self.observed.take_if(|(seen, _)| seen != record);
        let (_, since) = self.observed.get_or_insert_with(|| (record.clone(), Instant::now()));
        has_lapsed(record, since.elapsed()) || record.holder_identity.as_ref().is_some_and(|h| self.proof.is_dead(h))
    }

    async fn release(&mut self) {
        self.written = None;
        let release = async {
            let lease: Option<Lease> = self.leases.get(&self.name).await?;
            let Some(mut lease) = lease.filter(|lease| lease.spec.as_ref().is_some_and(|r| self.is_ours(r))) else {
                return Ok(());
            };
            let record = lease.spec.get_or_insert_default();
            (record.holder_identity, record.lease_duration_seconds) = (Some(String::new()), Some(1));
            self.checkpoint.sign(&mut lease, &self.identity);
            self.leases.update::<Lease>(&self.name, &lease).await?;
            tracing::info!(lease = self.name, "released the Lease");
            anyhow::Ok(())
        };
        let outcome = timeout(Duration::from_secs(2), release).await.context("the API server did not answer");
        if let Err(error) = outcome.flatten() {
            tracing::warn!(lease = self.name, error = format!("{error:#}"), "cannot release the Lease; it will expire");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_lapses_by_its_own_duration_whatever_its_clock_says() {
        for (holder, silence, lapsed) in [("a", 15, false), ("a", 16, true), ("", 0, true)] {
            let record = LeaseSpec {
                holder_identity: Some(holder.into()),
                lease_duration_seconds: Some(15),
                renew_time: Some(MicroTime(Timestamp::UNIX_EPOCH)),
                ..LeaseSpec::default()
            };
            assert_eq!(has_lapsed(&record, Duration::from_secs(silence)), lapsed);
        }
    }
}
