//! Whether a volume is off every node, as it must be before it is deleted.
//!
//! An attachment can vanish while its volume is published (see `attacher::vanished`), and the attacher may be another
//! process. Its checkpoint tells when it has dealt with that.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::coordination::v1::Lease;
use parking_lot::Mutex;

use super::{Provisioner, failure::Failure};
use crate::{
    cluster::{LEASE, api},
    csi::Capability,
    lease::{Checkpoint, Role},
    objects::{Attachment, Index, Text, Version, syntax::attacher_finalizer},
};

#[derive(Default)]
pub struct Vanished {
    /// By PV name, the last attachment that vanished.
    last: Mutex<HashMap<Text, Arc<Attachment>>>,
    /// The list of attachments whose past has been searched.
    recalled: tokio::sync::Mutex<Version>,
}

impl Vanished {
    pub fn forget(&self, volume: &str) {
        self.last.lock().remove(volume);
    }
}

impl Provisioner {
    pub(super) fn attachment_gone(&self, gone: &Attachment) {
        let Some(volume) = &gone.spec.source.persistent_volume_name else { return };
        if gone.skipped(&attacher_finalizer(&self.driver)) && self.cluster().volumes.get(volume).is_some() {
            let mut all = self.vanished.last.lock();
            let last = all.entry(volume.clone()).or_default();
            if last.metadata.resource_version < gone.metadata.resource_version {
                *last = Arc::new(gone.clone());
            }
        }
        self.volume_queue.wake(volume);
    }

    pub(super) async fn ensure_detached(&self, volume: &Text) -> Result<(), Failure> {
        if !self.can(Capability::PublishUnpublishVolume) {
            return Ok(());
        }
        let attachments = &self.cluster().attachments;
        attachments.current().await?;
        self.recall().await?;
        let mut blocker = self.vanished.last.lock().get(volume).cloned();
        if let Some(gone) = &blocker
            && self.attachers_checkpoint().await?.is_none_or(|done| done >= gone.metadata.resource_version)
        {
            blocker = None;
        }
        // What this process knows from a term as attacher counts only while it can act on it.
        let mut known = match self.sidecar.readiness.leads(Role::Attacher) {
            true => self.cluster().attachments_with_vanished(Index::Volume, volume),
            false => attachments.find(Index::Volume, volume),
        };
        match known.pop().or(blocker) {
            Some(on) => {
                Err(format!("persistentvolume {volume} is still attached to node {}", on.spec.node_name).into())
            }
            None => Ok(()),
        }
    }

    /// Finds the attachments that vanished before the cache was filled, and that the attacher has yet to deal with.
    async fn recall(&self) -> api::Result<()> {
        let (attachments, mut recalled) = (&self.cluster().attachments, self.vanished.recalled.lock().await);
        let listed = attachments.listed();
        if *recalled != listed {
            if let Some(since) = self.attachers_checkpoint().await? {
                attachments.recall_deletions(since, |gone| self.attachment_gone(gone)).await?;
            }
            *recalled = listed;
        }
        Ok(())
    }

    async fn attachers_checkpoint(&self) -> api::Result<Option<Version>> {
        let sidecar = &self.sidecar;
        if !sidecar.flags.election.leader_election {
            return Ok(sidecar.checkpoint.get());
        }
        let leases = self.cluster().api.at(LEASE, &sidecar.namespace);
        match leases.get::<Lease>(&Role::Attacher.lease_name(&self.driver)).await {
            // A role may be limited to its own Lease by name.
            Err(error) if error.is_forbidden() => Ok(None),
            lease => Ok(lease?.as_ref().and_then(Checkpoint::on)),
        }
    }
}
