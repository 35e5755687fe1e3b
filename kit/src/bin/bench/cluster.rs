//! A cluster to measure in, and the cheapest ways to fill it and to play its missing controllers.

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use sutler_kit::{Metrics, PlaneOptions, Rig, Setup};

pub const VOLUMES: &str = "/api/v1/persistentvolumes";
pub const CLAIMS: &str = "/api/v1/namespaces/bench/persistentvolumeclaims";
pub const EVENTS: &str = "/api/v1/namespaces/bench/events";
pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
pub const CAPACITIES: &str = "/apis/storage.k8s.io/v1/namespaces/bench/csistoragecapacities";

/// Requests in flight: enough to keep the API server busy, and as many as the sidecars have workers.
const IN_FLIGHT: usize = 100;

/// Runs `job` for each item, in no order.
pub async fn each<T>(items: impl IntoIterator<Item = T>, job: impl AsyncFn(T) -> Result<()>) -> Result<()> {
    stream::iter(items).map(Ok).try_for_each_concurrent(IN_FLIGHT, |item| job(item)).await
}

/// Sends JSON in the form that costs the API server least, and leaves the answer unparsed.
pub struct Wire(pub Client);

impl Wire {
    pub async fn send(&self, method: &str, path: &str, body: &Value) -> Result<String> {
        let kind = if method == "PATCH" { "application/strategic-merge-patch+json" } else { "application/json" };
        let uri = if body.is_null() { path.to_owned() } else { format!("{path}?fieldValidation=Ignore") };
        let request = http::Request::builder().method(method).uri(uri).header("content-type", kind);
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        self.0.request_text(request.body(body)?).await.with_context(|| format!("cannot {method} {path}"))
    }

    pub async fn create(&self, collection: &str, object: Value) -> Result<()> {
        self.send("POST", collection, &object).await.map(drop)
    }

    pub async fn patch(&self, collection: &str, name: &str, patch: Value) -> Result<()> {
        self.send("PATCH", &format!("{collection}/{name}"), &patch).await.map(drop)
    }

    pub async fn set_status(&self, collection: &str, name: &str, status: Value) -> Result<()> {
        self.patch(collection, &format!("{name}/status"), json!({"status": status})).await
    }

    pub async fn delete(&self, collection: &str, name: &str) -> Result<()> {
        self.send("DELETE", &format!("{collection}/{name}"), &Value::Null).await.map(drop)
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.send("GET", path, &Value::Null).await?)?)
    }

    /// The size of a collection, without reading it.
    pub async fn count(&self, collection: &str) -> Result<usize> {
        let page = self.get(&format!("{collection}?limit=1")).await?;
        let rest = page["metadata"]["remainingItemCount"].as_u64().unwrap_or(0) as usize;
        Ok(rest + page["items"].as_array().map_or(0, Vec::len))
    }
}

pub struct Cluster {
    pub rig: Rig,
    pub wire: Wire,
    pub nodes: usize,
}

/// A PV and its claim, by name.
pub type Pair = (String, String);

impl Cluster {
    /// A fresh control plane and an attaching driver, as `adjust` changes it, with a naming policy.
    pub async fn start(adjust: impl FnOnce(Setup) -> Setup) -> Result<Self> {
        let mut plane = PlaneOptions::bare();
        // The API server's own Lease would be counted among the writes.
        plane.apiserver_args.push("--feature-gates=APIServerIdentity=false".into());
        let setup = Setup::named("bench").own_plane(plane).attaching().grants(&["policy"]).quiet();
        let rig = adjust(setup).start().await?;
        rig.set_naming_policy("{namespace}-{claim}").await?;
        Ok(Self { wire: Wire(rig.client.clone()), rig, nodes: 0 })
    }

    /// Adds `node-0` and onward, in `zones` zones. They list their images, which are most of a real Node's size.
    pub async fn add_nodes(&mut self, count: usize, zones: usize) -> Result<()> {
        let image = |n| json!({"names": [format!("registry.example/app@sha256:{n:064}")], "sizeBytes": 1 << 28});
        let images = (0..25).map(image).collect::<Value>();
        each(0..count, async |n| {
            let name = format!("node-{n}");
            let node = self.rig.node(&name, &format!("zone-{}", n % zones)).label("kubernetes.io/hostname", &name);
            node.with(json!({"status": {"images": images}})).create().await?;
            self.rig.csi_node(&name, &name).create().await.map(drop)
        })
        .await?;
        self.nodes = count;
        Ok(())
    }

    pub fn claim(&self, name: &str) -> Value {
        json!({
            "metadata": {
                "name": name,
                "annotations": {
                    "volume.kubernetes.io/storage-provisioner": self.rig.driver.name(),
                    "volume.beta.kubernetes.io/storage-provisioner": self.rig.driver.name(),
                },
            },
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": "1Gi"}},
                "storageClassName": self.rig.name,
            },
        })
    }

    /// The attachment of the `n`th volume, which is named as the volume is.
    pub fn attachment(&self, n: usize, volume: &str) -> Value {
        let node = format!("node-{}", n % self.nodes);
        let spec =
            json!({"attacher": self.rig.driver.name(), "nodeName": node, "source": {"persistentVolumeName": volume}});
        json!({"metadata": {"name": volume}, "spec": spec})
    }

    pub async fn add_claims(&self, count: usize) -> Result<()> {
        each(0..count, async |n| self.wire.create(CLAIMS, self.claim(&format!("claim-{n}"))).await).await
    }

    pub async fn claims(&self) -> Result<Vec<PersistentVolumeClaim>> {
        self.rig.list().await
    }

    /// Binds every PV to its claim.
    pub async fn bind(&self) -> Result<Vec<Pair>> {
        let pair = |volume: PersistentVolume| Some((volume.name_any(), volume.spec?.claim_ref?.name?));
        let pairs: Vec<Pair> = self.rig.list().await?.into_iter().filter_map(pair).collect();
        each(&pairs, async |(volume, claim)| {
            self.wire.patch(CLAIMS, claim, json!({"spec": {"volumeName": volume}})).await?;
            self.wire.set_status(VOLUMES, volume, json!({"phase": "Bound"})).await
        })
        .await?;
        Ok(pairs)
    }

    pub async fn add_attachments(&self, pairs: &[Pair]) -> Result<()> {
        let add =
            async |(n, (volume, _)): (usize, &Pair)| self.wire.create(ATTACHMENTS, self.attachment(n, volume)).await;
        each(pairs.iter().enumerate(), add).await
    }

    pub async fn attached(&self) -> Result<usize> {
        Ok(self.wire.send("GET", ATTACHMENTS, &Value::Null).await?.matches("\"attached\":true").count())
    }

    pub async fn delete_attachments(&self, pairs: &[Pair]) -> Result<()> {
        each(pairs, async |(volume, _)| self.wire.delete(ATTACHMENTS, volume).await).await
    }

    /// Deletes the claims and releases their PVs.
    pub async fn release(&self, pairs: &[Pair]) -> Result<()> {
        each(pairs, async |(volume, claim)| {
            self.wire.delete(CLAIMS, claim).await?;
            self.wire.set_status(VOLUMES, volume, json!({"phase": "Released"})).await
        })
        .await
    }

    /// The API server's own count of the requests so far that have one of these verbs, failed ones included.
    pub async fn requests(&self, verbs: &[&str]) -> Result<f64> {
        let metrics = Metrics(self.wire.send("GET", "/metrics", &Value::Null).await?);
        Ok(verbs.iter().map(|verb| metrics.sum("apiserver_request_total", &[("verb", verb)])).sum())
    }

    pub async fn writes(&self) -> Result<f64> {
        self.requests(&["POST", "PUT", "PATCH", "APPLY", "DELETE"]).await
    }
}
