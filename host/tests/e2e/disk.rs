//! The attacher's tests start from one volume and one node that it can be attached to.

use crate::harness::*;

/// Sutler as an attacher alone, retrying within half a second.
pub fn attacher(rig: &Rig) -> Launch {
    hasty(rig).arg("--roles=attacher")
}

/// A driver that attaches, and the attacher's permissions without the provisioner's.
pub fn attacher_setup(label: &str) -> Setup {
    Setup::new(label).only_grants(&["leases"]).attaching()
}

pub struct Disk<'a> {
    rig: &'a Rig,
    pub volume: String,
    pub handle: String,
    pub node: String,
    pub node_id: String,
    /// The name of the attachment, whether or not it exists.
    pub attachment: String,
}

impl<'a> Disk<'a> {
    /// Makes a volume with its PV, and a Ready node.
    pub async fn new(rig: &'a Rig, name: &str) -> Result<Self> {
        let (volume, node) = (rig.scoped(name), rig.add_node(name, "east").await?);
        let (handle, node_id) = (rig.seed_volume(&volume).await?, format!("id-{node}"));
        Ok(Self { rig, attachment: format!("{volume}.{node}"), volume, handle, node, node_id })
    }

    /// Creates the attachment.
    pub async fn request(&self) -> Result<VolumeAttachment> {
        self.rig.attachment(&self.volume, &self.node).create().await
    }

    /// Creates the attachment and waits until it is attached.
    pub async fn attach(&self) -> Result<VolumeAttachment> {
        self.rig.attached(&self.request().await?).await
    }

    /// Asks for the attachment's deletion.
    pub async fn withdraw(&self) -> Result<()> {
        self.rig.delete::<VolumeAttachment>(&self.attachment).await
    }

    /// Waits until the attachment is gone, and checks that the backend agrees.
    pub async fn detached(&self) -> Result<()> {
        self.rig.gone::<VolumeAttachment>(&self.attachment).await?;
        ensure!(!self.is_published(), "{} is gone but its disk is still on the node", self.attachment);
        Ok(())
    }

    pub fn is_published(&self) -> bool {
        self.rig.driver.ledger().volumes[&self.handle].nodes.contains(&self.node_id)
    }

    /// The calls of one kind about this volume.
    pub fn calls(&self, rpc: Rpc) -> Vec<Call> {
        self.rig.driver.calls(rpc).into_iter().filter(|call| call.subject() == self.handle).collect()
    }

    /// Waits until `attachError` or `detachError` is set, and returns it.
    pub async fn error(&self, field: &str) -> Result<Value> {
        let error = |attachment: &VolumeAttachment| json!(attachment.status)[field].clone();
        Ok(error(&self.rig.wait_for(&self.attachment, "has an error", |now| error(now).is_object()).await?))
    }

    /// Replaces the node's CSINode with one that gives another ID.
    pub async fn replace_node(&self) -> Result<()> {
        self.rig.delete::<CSINode>(&self.node).await?;
        self.rig.csi_node(&self.node, "id-of-the-replacement").create().await.map(drop)
    }

    pub async fn mark_out_of_service(&self) -> Result<()> {
        let taint = json!({"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"});
        self.rig.patch::<Node>(&self.node, json!({"spec": {"taints": [taint]}})).await.map(drop)
    }
}
