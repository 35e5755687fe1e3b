//! A sidecar that keeps running: at rest, serving one claim at a time, and under endless turnover.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use sutler_kit::until;
use tokio::time::{sleep, timeout};

use crate::cluster::{ATTACHMENTS, CLAIMS, Cluster, VOLUMES};
use crate::contender::Contender;
use crate::phase::watch;
use crate::report::{Figures, quantile};

pub async fn idle(who: &Contender, seconds: usize) -> Result<Figures> {
    let cluster = Cluster::start(|setup| setup).await?;
    let running = who.spawn(&cluster.rig)?;
    running.0[0].ready().await?;
    sleep(Duration::from_secs(seconds as u64)).await;
    running.ensure_running()?;
    Ok(vec![("Memory", "MiB", running.resident_mib()?), ("Peak memory", "MiB", running.peak_mib()?)])
}

pub async fn latency(who: &Contender, claims: usize) -> Result<Figures> {
    const WARM_UP: usize = 5;
    const PAUSE: Duration = Duration::from_millis(50);
    let cluster = Cluster::start(|setup| setup).await?;
    let running = who.spawn(&cluster.rig)?;
    cluster.rig.draft::<Lease>("yardstick").create().await?;
    let mut changes = pin!(watch(&cluster, VOLUMES).await?);
    let (mut waits, mut round_trips) = (Vec::new(), Vec::new());
    for n in 0..WARM_UP + claims {
        let started = Instant::now();
        cluster.wire.create(CLAIMS, cluster.claim(&format!("claim-{n}"))).await?;
        let change = timeout(sutler_kit::PATIENCE, changes.try_next()).await;
        running.ensure_running()?;
        change.context("no PV was made")??.context("the API server ended the watch")?;
        waits.push(1e3 * started.elapsed().as_secs_f64());
        sleep(PAUSE).await;

        let started = Instant::now();
        cluster.rig.patch::<Lease>("yardstick", json!({"spec": {"leaseTransitions": n}})).await?;
        round_trips.push(1e3 * started.elapsed().as_secs_f64());
        sleep(PAUSE).await;
    }
    Ok(vec![
        ("Claim to PV, p50", "ms", quantile(&waits[WARM_UP..], 0.5)),
        ("Claim to PV, p99", "ms", quantile(&waits[WARM_UP..], 0.99)),
        ("For scale: one write of a Lease, p50", "ms", quantile(&round_trips[WARM_UP..], 0.5)),
    ])
}

/// Takes a hundred new volumes through their lives every two seconds, or as fast as they go.
pub async fn churn(who: &Contender, seconds: usize) -> Result<Figures> {
    const ROUND: usize = 100;
    let mut cluster = Cluster::start(|setup| setup).await?;
    cluster.add_nodes(crate::life::NODES, 3).await?;
    let running = who.spawn(&cluster.rig)?;
    let (started, mut rounds, mut resident) =
        (Instant::now(), tokio::time::interval(Duration::from_secs(2)), Vec::new());
    while resident.len() < 4 || started.elapsed().as_secs() < seconds as u64 {
        rounds.tick().await;
        cluster.add_claims(ROUND).await?;
        until("all are provisioned", async || Ok(cluster.wire.count(VOLUMES).await? == ROUND)).await?;
        let pairs = cluster.bind().await?;
        cluster.add_attachments(&pairs).await?;
        until("all are attached", async || Ok(cluster.attached().await? == ROUND)).await?;
        cluster.delete_attachments(&pairs).await?;
        until("all are detached", async || Ok(cluster.wire.count(ATTACHMENTS).await? == 0)).await?;
        cluster.release(&pairs).await?;
        until("all are deleted", async || Ok(cluster.wire.count(VOLUMES).await? == 0)).await?;
        resident.push(running.resident_mib()?);
    }
    let quarter = |n: usize| quantile(&resident[n * resident.len() / 4..(n + 1) * resident.len() / 4], 0.5);
    Ok(vec![
        ("Volumes", "", (resident.len() * ROUND) as f64),
        ("Memory in the first quarter", "MiB", quarter(0)),
        ("Memory in the second quarter", "MiB", quarter(1)),
        ("Memory in the third quarter", "MiB", quarter(2)),
        ("Memory in the last quarter", "MiB", quarter(3)),
        ("Peak memory", "MiB", running.peak_mib()?),
    ])
}
