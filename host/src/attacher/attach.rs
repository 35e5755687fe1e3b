//! Attaching. The finalizer and the node ID are saved before the first publish: they are the record that one may
//! have been sent, and where to.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    Attacher,
    target::{FORMER_NODE_IDS, NODE_ID, Target, former_node_ids},
};
use crate::{
    csi::{CallError, Outcome, Secrets, Turn, proto},
    objects::{Attachment, Map, Text, Volume},
    queue::Next,
};

impl Attacher {
    pub(super) async fn attach(&self, attachment: &Attachment) -> Result<Next> {
        if let Some(context) = self.note(attachment).published {
            return self.mark_attached(attachment, &context).await;
        }
        let (meta, cluster) = (&attachment.metadata, self.cluster());
        let target = self.target(attachment).await?;
        if let Some(volume) = target.volume.as_ref().map(|volume| &volume.metadata) {
            ensure!(!volume.is_deleting(), "PersistentVolume {:?} is marked for deletion", volume.name);
            if !volume.has_finalizer(&self.finalizer) {
                let patch = json!({"metadata": {"finalizers": [self.finalizer]}});
                cluster.volumes.wrote(cluster.api.all::<Volume>().patch(volume, patch).await?);
            }
        }
        let request = self.publish_request(&target)?;
        let secrets = self.secrets(&target).await?;
        let node_id = self.node_id(attachment)?;
        self.record_node(attachment, &node_id, &target, &secrets).await?;
        if attachment.status.attached && attachment.status.attach_error.is_none() {
            // Without this, a successor would take `attached` for the outcome of the publish that follows.
            let message = "the driver does not list this attachment, so it is being published again";
            self.set_error(attachment, "attachError", message, None).await?;
        }

        let turn = self.publishes.turn().await;
        match cluster
            .attachments
            .get(&meta.name)
            .filter(|now| now.metadata.uid == meta.uid && !now.metadata.is_deleting())
        {
            None => return Ok(Next::Done),
            // A list that is under way has yet to show what became of the attachment.
            Some(now) if !now.metadata.has_finalizer(&self.finalizer) => return Ok(Next::Retry),
            Some(_) => {}
        }
        let request = proto::ControllerPublishVolumeRequest { node_id: node_id.to_string(), ..request };
        let context = self.publish(attachment, turn, request, &secrets).await?;
        self.update_note(attachment, |note| note.published = Some(context.clone()));
        self.mark_attached(attachment, &context).await
    }

    async fn record_node(
        &self,
        attachment: &Attachment,
        node_id: &Text,
        target: &Target,
        secrets: &Secrets,
    ) -> Result<()> {
        let (meta, cluster) = (&attachment.metadata, self.cluster());
        let recorded = meta.annotation(NODE_ID).filter(|_| meta.has_finalizer(&self.finalizer));
        if recorded == Some(node_id) {
            return Ok(());
        }
        let mut annotations = json!({NODE_ID: node_id});
        match recorded {
            Some(former) => {
                let mut ids = former_node_ids(attachment);
                ids.retain(|id| id != node_id && **id != *former);
                ids.push(former.into());
                annotations[FORMER_NODE_IDS] = json!(json!(ids).to_string());
                // A disk that is stuck on the former node cannot come to this one. One that is attached may be
                // mounted here under its old ID, so it stays until the detach, which covers every ID again.
                if !attachment.status.attached
                    && let Err(error) = self.unpublish(self.publishes.turn().await, target, former, secrets).await
                {
                    tracing::warn!(attachment = &*meta.name, error = error.to_string(), "cannot leave the former node");
                }
            }
            None if !meta.has_finalizer(&self.finalizer) => {
                self.update_note(attachment, |note| note.settled = Some(true))
            }
            None => {}
        }
        let patch = json!({"metadata": {"finalizers": [self.finalizer], "annotations": annotations}});
        cluster.attachments.wrote(cluster.api.all::<Attachment>().patch(meta, patch).await?);
        Ok(())
    }

    /// Publishes, and notes whether the answer settles the matter.
    pub(super) async fn publish(
        &self,
        attachment: &Attachment,
        turn: Turn<'_>,
        request: proto::ControllerPublishVolumeRequest,
        secrets: &Secrets,
    ) -> Result<Map, CallError> {
        let answer = turn.controller_publish_volume(request, secrets).await;
        match answer.as_ref().err().map(CallError::outcome) {
            Some(Outcome::NotSent) => {}
            outcome => self.update_note(attachment, |note| note.settled = Some(outcome != Some(Outcome::Unknown))),
        }
        answer.map(|answer| answer.publish_context)
    }

    pub(super) async fn mark_attached(&self, attachment: &Attachment, context: &Map) -> Result<Next> {
        let outdated = attachment.status.attachment_metadata.keys().map(|key| (key, Value::Null));
        let metadata: Value = outdated.chain(context.iter().map(|(key, value)| (key, json!(value)))).collect();
        self.set_status(attachment, json!({"attached": true, "attachmentMetadata": metadata, "attachError": null}))
            .await?;
        self.forget(attachment);
        tracing::debug!(attachment = &*attachment.metadata.name, "attached");
        Ok(Next::Done)
    }
}
