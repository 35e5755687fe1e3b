//! The attacher's finalizer on a PV, which keeps the PV for as long as a detach may need it.

use std::sync::Arc;

use super::Attacher;
use crate::{
    objects::{Index, MIGRATED_TO, Text, Volume},
    queue::Next,
};

impl Attacher {
    fn may_release(&self, volume: &Volume) -> bool {
        let meta = &volume.metadata;
        let migration_undone = volume.spec.csi.is_none() && meta.annotation(MIGRATED_TO) != Some(&self.driver);
        (meta.is_deleting() || migration_undone)
            && meta.has_finalizer(&self.finalizer)
            && self.cluster().attachments_with_vanished(Index::Volume, &meta.name).is_empty()
    }

    pub(super) fn consider_release(&self, volume: &Volume) {
        if !self.is_trivial && self.may_release(volume) {
            self.volume_queue.add(&volume.metadata.name, &Text::default());
        }
    }

    pub(super) async fn release_volume(self: Arc<Self>, name: Text) -> Next {
        let cluster = self.cluster();
        cluster.attachments.synced().await;
        let Some(volume) = cluster.volumes.get(&name).filter(|volume| self.may_release(volume)) else {
            return Next::Done;
        };
        match cluster.api.all::<Volume>().remove_finalizers(&volume.metadata, &[&self.finalizer]).await {
            Ok(patched) => patched.into_iter().for_each(|patched| cluster.volumes.wrote(patched)),
            Err(error) => {
                tracing::warn!(volume = &*name, error = error.to_string(), "cannot remove the finalizer");
                return Next::Retry;
            }
        }
        Next::Done
    }
}
