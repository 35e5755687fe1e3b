//! What a tenant of the node does: makes claims, and runs pods that write to the claim `data`.

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{Api, Client};
use serde_json::{from_value, json};
use sutler_kit::{eventually, until};

use crate::node::BUSYBOX_IMAGE;

pub struct Tenant {
    claims: Api<PersistentVolumeClaim>,
    pods: Api<Pod>,
}

impl Tenant {
    pub fn new(client: &Client) -> Self {
        Self { claims: Api::namespaced(client.clone(), "shop"), pods: Api::namespaced(client.clone(), "shop") }
    }

    pub async fn claim(&self, name: &str, class: &str) -> Result<()> {
        let resources = json!({"requests": {"storage": "1Gi"}});
        let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": resources});
        self.claims
            .create(&Default::default(), &from_value(json!({"metadata": {"name": name}, "spec": spec}))?)
            .await?;
        Ok(())
    }

    /// Waits until a claim is bound, and returns the name of its volume.
    pub async fn volume_of(&self, claim: &str) -> Result<String> {
        eventually(&format!("the claim {claim} is bound"), async || {
            Ok(self.claims.get(claim).await?.spec.and_then(|spec| spec.volume_name))
        })
        .await
    }

    /// Creates a pod that keeps appending to a file of its own name in the volume.
    pub async fn start_writer(&self, name: &str) -> Result<()> {
        let script = format!("trap exit TERM; while echo line >>/data/{name}; do /busybox sleep 0.2; done");
        let container = json!({
            "name": "writer",
            "image": BUSYBOX_IMAGE,
            "command": ["/busybox", "sh", "-c", script],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        });
        let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
        let spec = json!({"hostNetwork": true, "containers": [container], "volumes": [volume]});
        self.pods.create(&Default::default(), &from_value(json!({"metadata": {"name": name}, "spec": spec}))?).await?;
        Ok(())
    }

    /// Deletes a pod, and waits until it is gone.
    pub async fn stop_writer(&self, name: &str) -> Result<()> {
        self.pods.delete(name, &Default::default()).await?;
        until(&format!("the pod {name} is gone"), async || Ok(self.pods.get_opt(name).await?.is_none())).await
    }
}
