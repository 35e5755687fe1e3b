//! A volume's life as four backlogs: provision, attach, detach and delete. Each starts the sidecar anew.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use sutler_kit::driver::{Fault, Rpc};

use crate::cluster::{ATTACHMENTS, Cluster, EVENTS, VOLUMES};
use crate::contender::Contender;
use crate::phase::{Backlog, Phase};
use crate::report::Figures;

pub const NODES: usize = 100;

pub async fn whole(who: &Contender, size: usize) -> Result<Figures> {
    let mut cluster = Cluster::start(|setup| setup).await?;
    cluster.add_nodes(NODES, 3).await?;
    let (cluster, wire) = (&cluster, &cluster.wire);
    let spawn = || who.spawn(&cluster.rig);
    let backlog = |rpc, collection| Backlog { rpc, calls: size, collection };

    let provision = provision(cluster, who, size).await?;
    let succeeded = format!("{EVENTS}?fieldSelector=reason%3DProvisioningSucceeded");
    let delivered = wire.send("GET", &succeeded, &Value::Null).await?.matches("\"ProvisioningSucceeded\"").count();

    let pairs = cluster.bind().await?;
    cluster.add_attachments(&pairs).await?;
    let is_attached = async || Ok(cluster.attached().await? == size);
    let attach = backlog(Rpc::Publish, ATTACHMENTS).drain(cluster, spawn, is_attached).await?;

    cluster.delete_attachments(&pairs).await?;
    let is_detached = async || Ok(wire.count(ATTACHMENTS).await? == 0);
    let detach = backlog(Rpc::Unpublish, ATTACHMENTS).drain(cluster, spawn, is_detached).await?;

    cluster.release(&pairs).await?;
    let is_deleted = async || Ok(wire.count(VOLUMES).await? == 0);
    let delete = backlog(Rpc::Delete, VOLUMES).drain(cluster, spawn, is_deleted).await?;
    let ledger = cluster.rig.driver.ledger();
    ensure!(ledger.created == size && ledger.volumes.is_empty(), "{} doubled or leaked volumes", who.name);

    let phases = [&provision, &attach, &detach, &delete];
    let sum = |figure: fn(&Phase) -> f64| phases.into_iter().map(figure).sum::<f64>();
    let mut figures = times(phases.map(|phase| phase.done), provision.events_done);
    figures.extend([
        ("Of the life, starts until the first call", "s", sum(|phase| phase.first_call)),
        ("Sidecar CPU", "s", sum(|phase| phase.cpu)),
        ("Peak memory", "MiB", phases.iter().map(|phase| phase.peak_mib).fold(0.0, f64::max)),
        ("API writes a volume", "", sum(|phase| phase.writes) / size as f64),
        ("API reads a volume", "", sum(|phase| phase.reads) / size as f64),
        ("ProvisioningSucceeded events lost", "%", 100.0 * (1.0 - delivered as f64 / size as f64)),
    ]);
    Ok(figures)
}

/// The rows that the bare writes have too.
pub fn times([provision, attach, detach, delete]: [f64; 4], with_events: f64) -> Figures {
    vec![
        ("Life", "s", provision + attach + detach + delete),
        ("Life, until the last event", "s", with_events + attach + detach + delete),
        ("Provision", "s", provision),
        ("Provision, until the last event", "s", with_events),
        ("Attach", "s", attach),
        ("Detach", "s", detach),
        ("Delete", "s", delete),
    ]
}

pub async fn provision(cluster: &Cluster, who: &Contender, size: usize) -> Result<Phase> {
    cluster.add_claims(size).await?;
    let backlog = Backlog { rpc: Rpc::Create, calls: size, collection: VOLUMES };
    backlog.drain(cluster, || who.spawn(&cluster.rig), async || Ok(cluster.wire.count(VOLUMES).await? == size)).await
}

/// Provisions with a driver that takes `delay` a call. Both provisioners have 100 workers.
pub async fn first_phase(who: &Contender, size: usize, delay: Duration) -> Result<Figures> {
    let mut cluster = Cluster::start(|setup| setup).await?;
    cluster.add_nodes(NODES, 3).await?;
    if !delay.is_zero() {
        cluster.rig.driver.on(Rpc::Create, Fault::Delay(delay));
    }
    let phase = provision(&cluster, who, size).await?;
    Ok(vec![
        ("Provision", "s", phase.done),
        ("Start to first call", "s", phase.first_call),
        ("Sidecar CPU", "s", phase.cpu),
    ])
}
