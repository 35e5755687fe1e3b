//! Attachments that went without a detach. The API server looks for finalizers when a delete begins, and misses one
//! that is added before it ends, so an attachment can vanish just as its volume is published. It is then detached
//! from memory, under the same rules as any other.

use std::sync::Arc;

use super::{Attacher, DETACH_LANE, target::NODE_ID};
use crate::objects::{Attachment, Timestamp};

impl Attacher {
    /// Takes note of an attachment that has left the cluster.
    pub(super) fn attachment_gone(&self, gone: &Attachment) {
        let meta = &gone.metadata;
        if self.is_trivial || meta.is_deleting() || !meta.has_finalizer(&self.finalizer) {
            return self.finish(gone);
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
