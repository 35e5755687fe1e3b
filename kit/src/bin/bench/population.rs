//! Fills a cluster with bound and attached volumes.
//!
//! The first volume of each node goes through the API server. The others are copies of what that stored, put straight
//! into etcd, which takes a tenth of the time.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sutler_kit::driver::Capability;
use sutler_kit::{eventually_within, merge};

use crate::cluster::{ATTACHMENTS, CLAIMS, Cluster, VOLUMES, each};
use crate::{phase, replay};

/// Whose volumes fill the cluster.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Ours,
    /// The driver can also list them.
    OursWithListing,
    Another,
}

/// What tells one volume from another. Each has one length for all volumes, so a copy is valid protobuf.
struct Names {
    volume: String,
    claim: String,
    handle: String,
}

pub fn claim_name(n: usize) -> String {
    format!("old-{n:06}")
}

pub async fn fill(size: usize, owner: Owner) -> Result<Cluster> {
    ensure!(size < 1_000_000, "a cluster holds fewer than a million volumes");
    let listing = [Capability::ListVolumes, Capability::ListVolumesPublishedNodes];
    let listing = if owner == Owner::OursWithListing { &listing[..] } else { &[] };
    let mut cluster = Cluster::start(|setup| setup.topology().capabilities(listing)).await?;
    cluster.add_nodes((size / 20).clamp(1, 5000), 3).await?;
    let (rig, nodes) = (&cluster.rig, cluster.nodes);
    let driver = if owner == Owner::Another { "another.example.com" } else { rig.driver.name() };

    let seed = |n: usize| {
        let (volume, mut ledger) = (format!("pvc-{n:036}"), rig.driver.ledger());
        let handle = ledger.seed(&volume)?;
        ledger.volumes.entry(handle.clone()).and_modify(|disk| disk.nodes.extend([format!("node-{}", n % nodes)]));
        anyhow::Ok(Names { volume, claim: claim_name(n), handle })
    };
    let all = (0..size).map(seed).collect::<Result<Vec<_>>>()?;
    each(0..nodes, async |node| {
        let first = &all[node];
        let uids = create(&cluster, driver, node, first).await?;
        let mut stored = Vec::new();
        for key in first.keys() {
            stored.push(rig.plane.etcd.get(&key).await?);
        }
        let mut copies = Vec::new();
        for (n, names) in all.iter().enumerate().skip(node + nodes).step_by(nodes) {
            let new_uids = uids.clone().map(|uid| format!("{}{n:06}", &uid[..uid.len() - 6]));
            let swaps = first.all().into_iter().chain(&uids).zip(names.all().into_iter().chain(&new_uids));
            let copy = |object: &Vec<u8>| swaps.clone().fold(object.clone(), |bytes, (old, new)| swap(bytes, old, new));
            copies.extend(names.keys().into_iter().zip(stored.iter().map(copy)));
        }
        rig.plane.etcd.put(copies).await
    })
    .await?;
    // A list fails for as long as the API server's cache is far behind.
    for collection in [CLAIMS, VOLUMES, ATTACHMENTS] {
        let is_full = async || Ok(cluster.wire.count(collection).await.ok().filter(|count| *count == size));
        eventually_within(phase::PATIENCE, "the API server has caught up", is_full).await?;
    }
    Ok(cluster)
}

impl Names {
    fn all(&self) -> [&String; 3] {
        [&self.volume, &self.claim, &self.handle]
    }

    fn keys(&self) -> [String; 3] {
        let Self { volume, claim, .. } = self;
        [
            format!("persistentvolumeclaims/bench/{claim}"),
            format!("persistentvolumes/{volume}"),
            format!("volumeattachments/{volume}"),
        ]
    }
}

fn swap(mut bytes: Vec<u8>, old: &str, new: &str) -> Vec<u8> {
    while let Some(at) = bytes.windows(old.len()).position(|part| part == old.as_bytes()).filter(|_| old != new) {
        bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
    }
    bytes
}

/// Makes the claim, the PV and the attachment of one volume, and returns their UIDs.
async fn create(cluster: &Cluster, driver: &str, node: usize, names: &Names) -> Result<[String; 3]> {
    let (Names { volume, claim, handle }, wire) = (names, &cluster.wire);
    let post = async |collection, object: Value| {
        let created: Value = serde_json::from_str(&wire.send("POST", collection, &object).await?)?;
        created["metadata"]["uid"].as_str().map(String::from).context("an object has no UID")
    };
    let mut object = cluster.claim(claim);
    object["spec"]["volumeName"] = json!(volume);
    object["metadata"]["annotations"] = json!({
        "pv.kubernetes.io/bind-completed": "yes",
        "pv.kubernetes.io/bound-by-controller": "yes",
        "volume.kubernetes.io/storage-provisioner": driver,
        "volume.beta.kubernetes.io/storage-provisioner": driver,
    });
    let claim_uid = post(CLAIMS, object).await?;
    let volume_uid = post(VOLUMES, replay::volume(driver, volume, handle, claim, &claim_uid)).await?;
    wire.set_status(VOLUMES, volume, json!({"phase": "Bound"})).await?;

    let mut attachment = cluster.attachment(node, volume);
    attachment["spec"]["attacher"] = json!(driver);
    merge(&mut attachment, replay::attachment_marks(driver, &format!("node-{node}")));
    let attachment_uid = post(ATTACHMENTS, attachment).await?;
    wire.set_status(ATTACHMENTS, volume, replay::attached()).await?;
    Ok([claim_uid, volume_uid, attachment_uid])
}
