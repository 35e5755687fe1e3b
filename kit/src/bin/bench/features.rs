//! The features whose cost grows with something other than the number of volumes.

use std::time::Instant;

use anyhow::Result;
use serde_json::json;
use sutler_kit::driver::{Capability, Rpc};
use sutler_kit::plugins;

use crate::cluster::{CAPACITIES, Cluster};
use crate::contender::Contender;
use crate::phase::{Backlog, wait};
use crate::report::{Figures, quantile};

/// Each node is a segment of its own, as with local disks, and every request names them all.
pub async fn topology(who: &Contender, nodes: usize) -> Result<Figures> {
    // The driver keeps every request, so this bounds its memory.
    let claims = (250_000 / nodes).clamp(10, 200);
    let mut cluster = Cluster::start(|setup| setup.topology()).await?;
    cluster.add_nodes(nodes, nodes).await?;
    let phase = crate::life::provision(&cluster, who, claims).await?;
    Ok(vec![
        ("Start to first call", "s", phase.first_call),
        ("Start to last PV", "s", phase.done),
        ("Sidecar CPU", "s", phase.cpu),
        ("Peak memory", "MiB", phase.peak_mib),
        ("Claims", "", claims as f64),
    ])
}

pub async fn capacity(who: &Contender, nodes: usize) -> Result<Figures> {
    const CLASSES: [&str; 2] = ["fast", "large"];
    const FLAGS: [&str; 4] = [
        "--enable-capacity",
        "--capacity-ownerref-level=-1",
        "--kube-api-capacity-qps=100000",
        "--kube-api-capacity-burst=100000",
    ];
    let mut cluster =
        Cluster::start(|setup| setup.topology().capabilities(&[Capability::GetCapacity]).grants(&["capacity"])).await?;
    cluster.add_nodes(nodes, nodes).await?;
    for class in CLASSES {
        cluster.rig.class(class).with(json!({"volumeBindingMode": "WaitForFirstConsumer"})).create().await?;
    }
    let objects = nodes * CLASSES.len();
    let spawn = || who.spawn_with(&cluster.rig, &FLAGS, &[]);
    let is_done = async || Ok(cluster.wire.count(CAPACITIES).await? == objects);
    let phase =
        Backlog { rpc: Rpc::Capacity, calls: objects, collection: CAPACITIES }.drain(&cluster, spawn, is_done).await?;
    Ok(vec![
        ("Start to last object", "s", phase.done),
        ("Sidecar CPU", "s", phase.cpu),
        ("Peak memory", "MiB", phase.peak_mib),
        ("API writes an object", "", phase.writes / objects as f64),
    ])
}

pub async fn reload(who: &Contender, reloads: usize) -> Result<Figures> {
    let cluster = Cluster::start(|setup| setup).await?;
    let running = who.spawn(&cluster.rig)?;
    let sutler = &running.0[0];
    sutler.ready().await?;
    let loaded =
        async || anyhow::Ok(sutler.metrics().await?.sum("sutler_policy_reloads_total", &[("result", "loaded")]));
    let reload = async |template: String, module: &[u8]| {
        let policy =
            json!({"plugins": [{"name": "naming", "module": "naming.wasm", "settings": {"template": template}}]});
        let (before, started) = (loaded().await?, Instant::now());
        cluster.rig.set_policy(&policy.to_string(), &[("naming.wasm", module)]).await?;
        wait("the policy is in force", &running, async || Ok(loaded().await? > before)).await?;
        anyhow::Ok(1e3 * started.elapsed().as_secs_f64())
    };

    let (mut module, mut settings, mut modules) = (plugins::component("naming")?, Vec::new(), Vec::new());
    for n in 0..reloads {
        settings.push(reload(format!("v{n}-{{claim}}"), &module).await?);
        // An empty custom section called "x" makes it a module that has to be compiled.
        module.extend([0, 2, 1, b'x']);
        modules.push(reload(format!("v{n}-{{claim}}"), &module).await?);
    }
    Ok(vec![
        ("New settings", "ms", quantile(&settings, 0.5)),
        ("A new module", "ms", quantile(&modules, 0.5)),
        ("Memory afterwards", "MiB", running.resident_mib()?),
    ])
}
