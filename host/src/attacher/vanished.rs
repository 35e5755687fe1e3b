//! Attachments that went without a detach. The API server looks for finalizers when a delete begins, and misses one
//! that is added before it ends, so an attachment can vanish just as its volume is published. It is then detached
//! like any other, from the last state that the watch gave.
//!
//! The only durable record is the API server's own history. So the leader keeps a checkpoint before the oldest
//! vanished attachment that it has not finished with, and its successor reads the history from there.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{Attacher, DETACH_LANE, target::NODE_ID};
use crate::objects::{Attachment, Timestamp, Version};

const CHECKPOINT_EVERY: Duration = Duration::from_millis(500);

impl Attacher {
    /// Takes up the attachments that vanished under a predecessor.
    pub(super) async fn recall_vanished(&self) {
        let Some(since) = self.sidecar.checkpoint.get() else { return };
        while self.cluster().attachments.recall_deletions(since, |gone| self.attachment_gone(gone)).await.is_err() {
            sleep(Duration::from_secs(1)).await;
        }
    }

    pub(super) async fn keep_checkpoint(&self) {
        let (cluster, checkpoint) = (self.cluster(), &self.sidecar.checkpoint);
        loop {
            if let Some(position) = cluster.attachments.position() {
                let oldest = cluster.vanished.lock().values().map(|gone| gone.metadata.resource_version).min();
                // One that a list found missing has the version of its last change, which may be long past.
                let limit = oldest.and_then(|oldest| checkpoint.get().max(Some(Version(oldest.0.saturating_sub(1)))));
                checkpoint.set(Some(limit.map_or(position, |limit| limit.min(position))));
            }
            sleep(CHECKPOINT_EVERY).await;
        }
    }

    /// Takes note of an attachment that has left the cluster.
    pub(super) fn attachment_gone(&self, gone: &Attachment) {
        let meta = &gone.metadata;
        if self.is_trivial || !gone.skipped(&self.finalizer) {
            return self.finish(gone);
        }
        let is_known = |known: &Arc<Attachment>| known.metadata.resource_version >= meta.resource_version;
        if self.has_vanished(gone) || self.cluster().vanished.lock().get(&meta.name).is_some_and(is_known) {
            return;
        }
        tracing::warn!(attachment = &*meta.name, "the attachment vanished despite its finalizer; detaching its volume");
        let mut vanished = gone.clone();
        vanished.metadata.deletion_timestamp = Some(Timestamp::now());
        let earlier = self.cluster().vanished.lock().insert(meta.name.clone(), Arc::new(vanished));
        earlier.inspect(|earlier| self.forget(earlier));
        self.attachment_queue.add_to(DETACH_LANE, &meta.name, &gone.spec.node_name);
    }

    pub(super) fn has_vanished(&self, attachment: &Attachment) -> bool {
        let meta = &attachment.metadata;
        self.cluster().vanished.lock().get(&meta.name).is_some_and(|vanished| vanished.metadata.uid == meta.uid)
    }

    /// The attachment of this name to work on next. A successor comes first, and takes over the volume once it has
    /// the finalizer.
    pub(super) fn next_of(&self, name: &str) -> Option<Arc<Attachment>> {
        let live = self.cluster().attachments.get(name);
        let Some(vanished) = self.cluster().vanished.lock().get(name).cloned() else { return live };
        let volume = vanished.spec.source.persistent_volume_name.as_ref();
        if volume.is_some_and(|name| self.cluster().volumes.get(name).is_none()) {
            // Nothing says any more which disk it was. A predecessor detached it before it let the PV go.
            self.finish(&vanished);
            return live;
        }
        let Some(live) = live else { return Some(vanished) };
        let same_node = live.metadata.annotation(NODE_ID) == vanished.metadata.annotation(NODE_ID);
        if same_node && live.metadata.has_finalizer(&self.finalizer) {
            self.finish(&vanished);
        } else if self.lane(&live).is_none() {
            return Some(vanished);
        }
        Some(live)
    }

    /// Forgets an attachment that is gone and needs nothing more.
    pub(super) fn finish(&self, gone: &Attachment) {
        if self.has_vanished(gone) {
            self.cluster().vanished.lock().remove(&gone.metadata.name);
        }
        self.forget(gone);
        let volume = gone.spec.source.persistent_volume_name.as_ref().and_then(|name| self.cluster().volumes.get(name));
        volume.inspect(|volume| self.consider_release(volume));
    }
}
