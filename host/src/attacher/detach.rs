//! Detaching: settle the last publish, wait for the node if it must, unpublish, and only then let the attachment go.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::{
    Attacher,
    guard::{self, Hold, RELEASE, Unsettled},
    target::{NODE_ID, Target, former_node_ids},
};
use crate::{
    csi::{CallError, Outcome, Secrets, Turn, proto},
    objects::{Attachment, Text, Timestamp},
    queue::Next,
};

/// A hold's event is repeated this often, to keep it from expiring.
const REMIND: Duration = Duration::from_secs(600);

impl Attacher {
    pub(super) async fn detach(&self, attachment: &Attachment) -> Result<Next> {
        if !self.note(attachment).unpublished {
            let target = self.target(attachment).await?;
            let secrets = self.secrets(&target).await?;
            let node_id: Text = match attachment.metadata.annotation(NODE_ID) {
                Some(recorded) => recorded.into(),
                None => self.node_id(attachment)?,
            };
            if !self.unpublish_was_sent(attachment) {
                if self.sidecar.flags.own.detach_guard {
                    self.cluster().nodes.current().await?;
                }
                if let Some(next) = self.settle(attachment, &target, &node_id, &secrets).await? {
                    return Ok(next);
                }
            }
            // A hold must not wait in line behind detaches that hang, nor be decided before that wait.
            if let Some(hold) = self.hold(attachment, &target) {
                return self.announce(attachment, hold).await;
            }
            for id in [node_id].into_iter().chain(former_node_ids(attachment)) {
                let turn = self.unpublishes.turn().await;
                if let Some(hold) = self.hold(attachment, &target) {
                    drop(turn);
                    return self.announce(attachment, hold).await;
                }
                self.unpublishes.check()?;
                self.update_note(attachment, |note| {
                    (note.unpublish_sent, note.held, note.watching) = (true, false, false)
                });
                self.unpublish(turn, &target, &id, &secrets).await?;
            }
            self.update_note(attachment, |note| note.unpublished = true);
        }
        self.let_go(attachment).await
    }

    /// A predecessor's unpublish shows as the driver's error, which no other message here begins with.
    fn unpublish_was_sent(&self, attachment: &Attachment) -> bool {
        let error = attachment.status.detach_error.as_ref();
        self.note(attachment).unpublish_sent || error.is_some_and(|error| error.message.starts_with("rpc error"))
    }

    pub(super) async fn unpublish(
        &self,
        turn: Turn<'_>,
        target: &Target,
        node_id: &str,
        secrets: &Secrets,
    ) -> Result<(), CallError> {
        let (volume_id, node_id) = (target.csi.volume_handle.to_string(), node_id.into());
        let request = proto::ControllerUnpublishVolumeRequest { volume_id, node_id, ..<_>::default() };
        turn.controller_unpublish_volume(request, secrets).await.map(drop)
    }

    /// Repeats a publish whose outcome is unknown. Returns when to try again, if it still is.
    async fn settle(
        &self,
        attachment: &Attachment,
        target: &Target,
        node_id: &str,
        secrets: &Secrets,
    ) -> Result<Option<Next>> {
        // A predecessor's error may be that of an earlier try, so only a saved success is proof.
        let succeeded = attachment.status.attached && attachment.status.attach_error.is_none();
        if self.note(attachment).settled.unwrap_or(succeeded) {
            return Ok(None);
        }
        // A request that cannot be made now was never sent.
        let Ok(request) = self.publish_request(target) else { return Ok(None) };
        self.update_note(attachment, |note| note.watching = true);
        let limit = self.sidecar.flags.own.attach_settle_limit;
        let turn = self.unpublishes.turn().await;
        if let Some(reason) = self.unsettled(attachment, target, left(attachment, limit)).reason_to_stop() {
            let message = format!(
                "the last attach has no known outcome, but {reason}, so the volume is detached anyway; \
                 check that the backend has not left it on node {node_id}"
            );
            self.cluster().events.warn(attachment, "AttachUnsettled", &message);
            self.update_note(attachment, |note| note.settled = Some(true));
            return Ok(None);
        }
        let request = proto::ControllerPublishVolumeRequest { node_id: node_id.into(), ..request };
        match self.publish(attachment, turn, request, secrets).await {
            Err(error) if matches!(error.outcome(), Outcome::Unknown | Outcome::NotSent) => {
                let message = format!("waiting for the outcome of the last attach before detaching: {error}");
                self.set_error(attachment, "detachError", &message, None).await?;
                Ok(Some(Next::RetryWithin(left(attachment, limit))))
            }
            _ => Ok(None),
        }
    }

    fn unsettled(&self, attachment: &Attachment, target: &Target, left: Duration) -> Unsettled {
        let (cluster, name) = (self.cluster(), &attachment.spec.node_name);
        let has_nodes = self.sidecar.flags.own.detach_guard;
        let node = cluster.nodes.get(name).filter(|_| has_nodes);
        let others =
            attachment.volume().map(|(index, volume)| cluster.attachments.find(index, volume)).unwrap_or_default();
        Unsettled {
            // A CSINode is deleted with its Node.
            node_is_gone: if has_nodes { node.is_none() } else { cluster.csi_nodes.get(name).is_none() },
            node_is_out_of_service: node.is_some_and(|node| node.is_out_of_service()),
            is_wanted_elsewhere: target.is_single_node() && others.iter().any(|other| other.spec.node_name != *name),
            left,
        }
    }

    fn hold(&self, attachment: &Attachment, target: &Target) -> Option<Hold> {
        let own = &self.sidecar.flags.own;
        if !own.detach_guard || self.unpublish_was_sent(attachment) || guard::is_released(attachment) {
            return None;
        }
        let node = self.cluster().nodes.get(&attachment.spec.node_name);
        guard::hold(node.as_deref(), &self.driver, &target.csi.volume_handle, left(attachment, own.detach_hold_limit))
    }

    async fn announce(&self, attachment: &Attachment, hold: Hold) -> Result<Next> {
        self.update_note(attachment, |note| (note.held, note.watching) = (true, true));
        let (name, node) = (&attachment.metadata.name, &attachment.spec.node_name);
        let (until, wait) = match hold {
            Hold::WhileMounted => (String::new(), REMIND),
            Hold::AtMost(left) => (
                format!(", or at most {:?} from the deletion", self.sidecar.flags.own.detach_hold_limit),
                left.min(REMIND),
            ),
        };
        let message = format!(
            "the detach is held: node {node} is Ready and still uses the volume. It goes ahead when the node has \
             unmounted it{until}; new pods on that node that use this volume wait until then. To detach now, at the \
             risk of corrupting the filesystem: kubectl annotate volumeattachment {name} {RELEASE}=true"
        );
        self.cluster().events.warn(attachment, "DetachHeld", &message);
        if attachment.status.detach_error.as_ref().is_none_or(|error| error.message != message) {
            self.set_error(attachment, "detachError", &message, None).await?;
        }
        Ok(Next::After(wait))
    }

    /// The finalizer goes first: with it, `attached: false` would look like an attach that is still uncertain.
    async fn let_go(&self, attachment: &Attachment) -> Result<Next> {
        if self.has_vanished(attachment) {
            self.finish(attachment);
            return Ok(Next::Done);
        }
        let cluster = self.cluster();
        let patched: Option<Attachment> =
            cluster.api.all::<Attachment>().let_go(&attachment.metadata, &[&self.finalizer]).await?;
        // When the last finalizer goes, the answer is the object as it was before.
        let is_others = |finalizer: &String| *finalizer != self.finalizer;
        match patched.filter(|patched| patched.metadata.finalizers.iter().any(is_others)) {
            None => cluster.attachments.retire(attachment),
            Some(patched) => {
                let status = json!({"attached": false, "attachmentMetadata": null, "detachError": null});
                self.set_status(&patched, status).await?;
            }
        }
        self.forget(attachment);
        tracing::debug!(attachment = &*attachment.metadata.name, "detached");
        Ok(Next::Done)
    }
}

/// What remains of `limit`, counted from the attachment's deletion.
fn left(attachment: &Attachment, limit: Duration) -> Duration {
    let deleted = attachment.metadata.deletion_timestamp.unwrap_or_else(Timestamp::now);
    limit.saturating_sub(Timestamp::now().duration_since(deleted).try_into().unwrap_or_default())
}
