//! `sutler status`: what the leaders have written on their Leases and journals. It needs no route to a pod.

use std::{fmt, process::ExitCode, time::Duration};

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::{Connection, Output, answer};
use crate::{
    cluster::{LEASE, api::Api},
    flags::go,
    journal::{
        Entry,
        format::{PolicyStatus, Status},
    },
    lease::Role,
    objects::{Namespace, Text, Timestamp},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this driver
    #[arg(long)]
    driver: Option<String>,
    /// Wait until this policy is in force; fail if the current one is rejected instead
    #[arg(long, value_name = "DIGEST", value_parser = digest)]
    wait_for: Option<String>,
    /// How long to wait for it
    #[arg(long, default_value = "1m", value_parser = go::duration, value_name = "TIME")]
    timeout: Duration,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

/// An empty one, from a failed `$(sutler pack -o digest)`, must not pass for a long wait.
fn digest(text: &str) -> Result<String, &'static str> {
    let is_digest = text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_digest.then(|| text.to_ascii_lowercase()).ok_or("give the 16 digits that `sutler pack -o digest` prints")
}

#[derive(Serialize)]
struct Report {
    leaders: Vec<Leader>,
    journals: Vec<JournalReport>,
}

#[derive(Serialize)]
struct Leader {
    namespace: String,
    lease: String,
    holder: Option<String>,
    renewed: Option<Timestamp>,
}

#[derive(Serialize)]
struct JournalReport {
    namespace: String,
    #[serde(flatten)]
    status: Status,
    entries: Vec<EntryReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EntryReport {
    claim_uid: Text,
    namespace: Text,
    claim: Text,
    volume: String,
    policy: String,
    since: Timestamp,
}

impl From<&Entry> for EntryReport {
    fn from(Entry { claim, decision, since, .. }: &Entry) -> Self {
        let (claim_uid, namespace, claim) = (claim.uid.clone(), claim.namespace.clone(), claim.name.clone());
        Self {
            claim_uid,
            namespace,
            claim,
            volume: decision.name.clone(),
            policy: decision.policy.clone(),
            since: *since,
        }
    }
}

impl fmt::Display for EntryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { volume, namespace, claim, since, policy, .. } = self;
        write!(
            f,
            "{volume}  claim {namespace}/{claim}  since {since:.0}  policy {}",
            if policy.is_empty() { "none" } else { policy }
        )
    }
}

impl Arguments {
    pub async fn run(self) -> Result<ExitCode> {
        let (api, started) = (self.connection.api().await?, Instant::now());
        loop {
            let report = self.gather(&api).await?;
            let policies: Vec<_> =
                report.journals.iter().filter_map(|journal| journal.status.policy.as_ref()).collect();
            let Some(digest) = &self.wait_for else { return self.output.print(&report).map(|()| ExitCode::SUCCESS) };
            let mut failure = None;
            for policy in &policies {
                if let Some(error) = &policy.error
                    && is_current(&api, policy).await?
                {
                    failure = Some(format!("the policy in {} was rejected: {error}", policy.source));
                }
            }
            let in_force = !policies.is_empty() && policies.iter().all(|policy| policy.digest.as_ref() == Some(digest));
            if !in_force && started.elapsed() > self.timeout {
                failure.get_or_insert(format!("policy {digest} is not in force after {:?}", self.timeout));
            }
            if in_force || failure.is_some() {
                self.output.print(&report)?;
                failure.iter().for_each(|failure| eprintln!("sutler: {failure}"));
                return Ok(answer(failure.is_none()));
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    async fn gather(&self, api: &Api) -> Result<Report> {
        let journals = self.connection.journals(api, self.driver.as_deref()).await?;
        let mut leaders = Vec::new();
        // An attacher keeps no journal, so its Lease is known by its name alone.
        let is_election = |lease: &Lease| {
            let (name, attacher) = (lease.name_any(), Role::Attacher.lease_name(self.driver.as_deref().unwrap_or("X")));
            journals.iter().any(|journal| name == Role::Provisioner.lease_name(&journal.status.driver))
                || if self.driver.is_some() {
                    name == attacher
                } else {
                    name.starts_with(attacher.trim_end_matches('X'))
                }
        };
        let note = |lease: Lease| {
            if is_election(&lease) {
                let (namespace, name, spec) =
                    (lease.namespace().unwrap_or_default(), lease.name_any(), lease.spec.unwrap_or_default());
                let holder = spec.holder_identity.filter(|holder| !holder.is_empty());
                leaders.push(Leader { namespace, lease: name, holder, renewed: spec.renew_time.map(|time| time.0) });
            }
        };
        api.at(LEASE, &self.connection.namespace).each(note).await?;
        let journals = journals.into_iter().map(|journal| {
            let mut entries: Vec<EntryReport> = journal.entries().map(Into::into).collect();
            entries.sort_by_key(|entry| entry.since);
            JournalReport { entries, namespace: journal.namespace, status: journal.status }
        });
        Ok(Report { leaders, journals: journals.collect() })
    }
}

/// Whether the sidecar has seen its ConfigMap as it is now. A rejection of an earlier version says nothing.
async fn is_current(api: &Api, policy: &PolicyStatus) -> Result<bool> {
    let Some((namespace, name)) = policy.source.split_once('/').filter(|(namespace, _)| !namespace.is_empty()) else {
        return Ok(true);
    };
    // Any kind whose metadata alone is read.
    let map: Option<Namespace> = api.resource("v1", "configmaps", namespace).get(name).await?;
    Ok(map.is_some_and(|map| map.metadata.resource_version.to_string() == policy.source_version))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Leader { namespace, lease, holder, renewed } in &self.leaders {
            match holder.as_ref().zip(*renewed) {
                Some((holder, renewed)) => {
                    writeln!(f, "Lease {namespace}/{lease}: held by {holder}, renewed {renewed:.0}")?
                }
                None => writeln!(f, "Lease {namespace}/{lease}: no leader")?,
            }
        }
        if self.journals.is_empty() {
            writeln!(f, "No journal: no Sutler provisioner has run here.")?;
        }
        for JournalReport { namespace, status, entries } in &self.journals {
            let node = status.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
            let draining = if status.draining { ", draining" } else { "" };
            writeln!(f, "\nProvisioner of {} in {namespace}{node}{draining}", status.driver)?;
            match &status.policy {
                None => writeln!(f, "  Policy: none, as with the stock provisioner")?,
                Some(PolicyStatus { source, digest, error, .. }) => {
                    writeln!(f, "  Policy: {} from {source}", digest.as_deref().unwrap_or("NONE IN FORCE"))?;
                    error.iter().try_for_each(|error| writeln!(f, "  Last reload failed: {error}"))?;
                }
            }
            writeln!(f, "  Open journal entries: {}", entries.len())?;
            entries.iter().try_for_each(|entry| writeln!(f, "    {entry}"))?;
        }
        Ok(())
    }
}
