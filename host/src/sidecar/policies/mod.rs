//! The policy in force, kept in step with its ConfigMap or folder. A reload is all or nothing: whatever goes wrong,
//! the last good policy stays, and with none, nothing new is provisioned or deleted.

mod source;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use source::{Reading, Source};
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::sleep,
};

use crate::{
    cluster::{Cluster, events::Events},
    flags::OwnFlags,
    journal::format::PolicyStatus,
    metrics::{POLICY_INFO, POLICY_REJECTED, POLICY_RELOADS, UNLABELLED},
    plan::{Plan, Reclaim, Refusal, Request},
    policy::{self, Policy},
    queue::Backoff,
};

/// A rejection may have had a passing cause, such as a lack of memory, and its event must not expire.
const TRY_AGAIN: Backoff = Backoff { start: Duration::from_secs(30), max: Duration::from_secs(600) };

pub struct Policies {
    state: watch::Sender<State>,
    calls: Arc<Semaphore>,
}

#[derive(Clone, Default)]
pub struct State {
    policy: Option<Arc<Policy>>,
    pub status: PolicyStatus,
}

impl Policies {
    /// Starts following the policy that the flags name, if they name one.
    pub fn follow(flags: &OwnFlags, namespace: &str, cluster: &Cluster) -> Result<Option<Arc<Self>>> {
        let Some(source) = Source::new(flags, namespace, &cluster.api)? else { return Ok(None) };
        let state = State { policy: None, status: PolicyStatus { source: source.name(), ..PolicyStatus::default() } };
        let this =
            Arc::new(Self { state: watch::Sender::new(state), calls: Arc::new(Semaphore::new(policy::CONCURRENCY)) });
        tokio::spawn(this.clone().reload(source, cluster.events.clone()));
        Ok(Some(this))
    }

    pub fn state(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// Why no policy is in force, if none is.
    pub fn absence(&self) -> Option<String> {
        let State { policy, status } = &*self.state.borrow();
        let cause = status.error.as_deref().unwrap_or("it is being loaded");
        policy.is_none().then(|| format!("no policy is in force from {}: {cause}", status.source))
    }

    /// Waits out the first load, but not a failed one.
    pub async fn in_force(&self) -> Result<Arc<Policy>> {
        let policy =
            self.state().wait_for(|state| state.policy.is_some() || state.status.error.is_some()).await?.policy.clone();
        policy.with_context(|| self.absence().unwrap_or_default())
    }

    pub async fn provision(
        &self,
        policy: &Arc<Policy>,
        request: &Arc<Request>,
        plan: Plan,
    ) -> Result<Result<Plan, Refusal>> {
        let (subject, request) = (request.claim.to_string(), request.clone());
        self.call(policy, subject, move |policy| policy.provision(&request, plan)).await
    }

    pub async fn reclaim(&self, policy: &Arc<Policy>, request: Reclaim) -> Result<Result<(), Refusal>> {
        self.call(policy, request.volume.metadata.name.to_string(), |policy| policy.reclaim(&Arc::new(request))).await
    }

    /// Plugins run on other threads, so that a slow one holds up no other work.
    async fn call<T: Send + 'static>(
        &self,
        policy: &Arc<Policy>,
        subject: String,
        hook: impl FnOnce(&Policy) -> (T, Vec<policy::Step>) + Send + 'static,
    ) -> Result<T> {
        let (permit, policy) = (self.calls.clone().acquire_owned().await?, policy.clone());
        let call = spawn_blocking(move || {
            let (answer, steps) = hook(&policy);
            drop(permit);
            policy::report(&subject, &steps);
            answer
        });
        Ok(call.await?)
    }

    async fn reload(self: Arc<Self>, mut source: Source, events: Events) {
        let (mut reading, mut failures) = (source.next().await, 0);
        loop {
            let previous = self.state.borrow().policy.clone();
            let attempt = async {
                let files = reading.files.as_ref().map_err(|problem| anyhow::anyhow!("{problem}"))?;
                // One compiler at a time, since each may take most of what the container has to spare.
                policy::load(files, previous.as_deref(), 1).await
            };
            // A newer version does not wait for a large module of this one to compile.
            let newer = tokio::select! {
                biased;
                outcome = attempt => {
                    drop(previous);
                    let loaded = outcome.is_ok();
                    self.record(&reading, outcome, &events);
                    tokio::select! {
                        newer = source.next() => Some(newer),
                        () = sleep(TRY_AGAIN.delay(failures)), if !loaded => None,
                    }
                }
                newer = source.next() => Some(newer),
            };
            failures = if newer.is_some() { 0 } else { failures + 1 };
            reading = newer.unwrap_or(reading);
        }
    }

    fn record(&self, reading: &Reading, outcome: Result<Policy>, events: &Events) {
        let mut state = self.state.borrow().clone();
        state.status.source_version.clone_from(&reading.version);
        POLICY_REJECTED.with_label_values(UNLABELLED).set(outcome.is_err().into());
        let result = match outcome {
            Ok(policy) => {
                let (source, digest) = (&state.status.source, policy.digest());
                tracing::info!(source, digest, "policy loaded");
                reading.subject.iter().for_each(|subject| {
                    events.normal(subject.clone(), "PolicyLoaded", &format!("policy {digest} is in force"))
                });
                POLICY_INFO.reset();
                POLICY_INFO.with_label_values(&[digest]).set(1);
                (state.status.digest, state.status.error) = (Some(digest.into()), None);
                state.policy = Some(Arc::new(policy));
                "loaded"
            }
            Err(error) => {
                let mut error = format!("{error:#}");
                error.truncate(error.floor_char_boundary(1500));
                let effect = match &state.status.digest {
                    Some(digest) => format!("policy {digest} stays in force until the sidecar restarts"),
                    None => "nothing is provisioned or deleted until there is a good policy".into(),
                };
                tracing::error!(source = state.status.source, error, effect, "policy rejected");
                reading
                    .subject
                    .iter()
                    .for_each(|subject| events.warn(subject.clone(), "PolicyRejected", &format!("{error}; {effect}")));
                state.status.error = Some(error);
                "rejected"
            }
        };
        self.state.send_replace(state);
        POLICY_RELOADS.with_label_values(&[result]).inc();
    }
}
