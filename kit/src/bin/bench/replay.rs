//! A sidecar's requests, sent with no watch, driver or decision: the API server's own limit.

use std::time::Instant;

use anyhow::Result;
use kube::config::Kubeconfig;
use kube::{Client, Config, ResourceExt};
use serde_json::{Value, json};

use crate::cluster::{ATTACHMENTS, CLAIMS, Cluster, EVENTS, VOLUMES, Wire, each};
use crate::report::Figures;

/// A PV as a provisioner writes it once it has the attacher's finalizer.
pub fn volume(driver: &str, name: &str, handle: &str, claim: &str, uid: &str) -> Value {
    json!({
        "metadata": {
            "name": name,
            "finalizers": ["external-provisioner.volume.kubernetes.io/finalizer", attacher_finalizer(driver)],
            "annotations": {
                "pv.kubernetes.io/provisioned-by": driver,
                "volume.kubernetes.io/provisioner-deletion-secret-name": "",
                "volume.kubernetes.io/provisioner-deletion-secret-namespace": "",
            },
        },
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "claimRef": claim_reference(claim, uid),
            "csi": {
                "driver": driver,
                "volumeHandle": handle,
                "volumeAttributes": {"storage.kubernetes.io/csiProvisionerIdentity": format!("1700000000000-1-{driver}")},
            },
            "persistentVolumeReclaimPolicy": "Delete",
            "storageClassName": "bench",
        },
    })
}

/// What an attacher puts on an attachment before it calls the driver.
pub fn attachment_marks(driver: &str, node: &str) -> Value {
    json!({"metadata": {"finalizers": [attacher_finalizer(driver)], "annotations": {"csi.alpha.kubernetes.io/node-id": node}}})
}

pub fn attached() -> Value {
    json!({"attached": true, "attachmentMetadata": {"device": "/dev/vol-000001"}})
}

fn attacher_finalizer(driver: &str) -> String {
    format!("external-attacher/{}", driver.replace('.', "-"))
}

fn claim_reference(name: &str, uid: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": "bench", "name": name, "uid": uid})
}

async fn timed<T>(items: impl IntoIterator<Item = T>, job: impl AsyncFn(T) -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    each(items, job).await.map(|()| started.elapsed().as_secs_f64())
}

/// The seven writes of a volume's life.
pub async fn life(size: usize) -> Result<Figures> {
    let mut cluster = Cluster::start(|setup| setup).await?;
    cluster.add_nodes(crate::life::NODES, 3).await?;
    let driver = cluster.rig.driver.name();
    // As the sidecar's account, since an administrator is spared authorization and fair queueing.
    let mut config =
        Config::from_custom_kubeconfig(Kubeconfig::read_from(cluster.rig.kubeconfig())?, &<_>::default()).await?;
    config.proxy_url = None;
    let wire = Wire(Client::try_from(config)?);

    cluster.add_claims(size).await?;
    let claims = cluster.claims().await?;
    let claims: Vec<_> = claims.iter().map(|claim| (claim.name_any(), claim.uid().unwrap_or_default())).collect();
    let create = async |(claim, uid): &(String, String)| {
        wire.create(VOLUMES, volume(driver, &format!("pvc-{uid}"), uid, claim, uid)).await
    };
    let provision = timed(&claims, create).await?;
    let events = timed(&claims, async |(claim, uid)| {
        let event = json!({
            "metadata": {"name": claim},
            "involvedObject": claim_reference(claim, uid),
            "type": "Normal",
            "reason": "ProvisioningSucceeded",
            "message": format!("Successfully provisioned volume pvc-{uid}"),
            "source": {"component": driver},
        });
        wire.create(EVENTS, event).await
    })
    .await?;

    let pairs = cluster.bind().await?;
    cluster.add_attachments(&pairs).await?;
    let attach = timed(&pairs, async |(name, _)| {
        wire.patch(ATTACHMENTS, name, attachment_marks(driver, "node-0")).await?;
        wire.set_status(ATTACHMENTS, name, attached()).await
    })
    .await?;

    let let_go = json!({"metadata": {"finalizers": null, "managedFields": [{}]}});
    cluster.delete_attachments(&pairs).await?;
    let detach = timed(&pairs, async |(name, _)| wire.patch(ATTACHMENTS, name, let_go.clone()).await).await?;

    cluster.release(&pairs).await?;
    let delete = timed(&pairs, async |(name, _)| {
        wire.patch(VOLUMES, name, let_go.clone()).await?;
        wire.delete(VOLUMES, name).await
    })
    .await?;
    Ok(crate::life::times([provision, attach, detach, delete], provision + events))
}

/// The lists that a sidecar with both roles starts from, up to date, side by side and left unparsed.
pub async fn lists(cluster: &Cluster) -> Result<Figures> {
    let list = async |collection: &str| {
        let mut next = Some(String::new());
        while let Some(token) = next {
            let page =
                cluster.wire.send("GET", &format!("{collection}?limit=2000&continue={token}"), &Value::Null).await?;
            let head = page.split_once("\"items\"").map_or("", |(head, _)| head);
            next = head.split_once("\"continue\":\"").and_then(|(_, rest)| rest.split('"').next()).map(String::from);
        }
        Ok(())
    };
    let collections = [CLAIMS, VOLUMES, ATTACHMENTS, "/api/v1/nodes", "/apis/storage.k8s.io/v1/csinodes"];
    Ok(vec![("Start to first new volume", "s", timed(collections, list).await?)])
}
