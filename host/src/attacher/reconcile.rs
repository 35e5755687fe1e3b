//! Compares the attachments with the driver's own list, and has those that disagree published or unpublished again.
//! The list may itself be wrong, so what one pass can set off is bounded.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use tokio::time::{sleep, timeout};

use super::{Attacher, target::NODE_ID};
use crate::{
    csi::{Caller, Capability, proto},
    lease::Role,
    objects::{Attachment, Text},
};

/// The most attachments that one pass repairs.
const MAX_REPAIRS: usize = 32;

/// An attachment that disagrees: how often it has been repaired in vain, and the passes to skip until the next time.
#[derive(Clone, Copy, Default)]
struct Dispute {
    repairs: u32,
    skip: u32,
}

impl Attacher {
    pub(super) async fn compare_with_driver(&self) {
        if self.is_trivial || !self.can(Capability::ListVolumes) || !self.can(Capability::ListVolumesPublishedNodes) {
            return;
        }
        let flags = &self.sidecar.flags;
        let deadline = flags.work(Role::Attacher).deadline;
        let lists = Caller::new(&self.sidecar.driver, &self.term, deadline, 1);
        let mut disputes = HashMap::new();
        loop {
            // What changes during the pass is not judged by it.
            let before = self.cluster().attachments.all();
            match timeout(deadline, self.list_published(&lists)).await.context("it took too long").flatten() {
                Ok(Some(published)) => disputes = self.repair(before, &published, &disputes),
                Ok(None) if before.is_empty() => {}
                Ok(None) => {
                    tracing::warn!("ignoring a ListVolumes answer without volumes, since there are attachments")
                }
                Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot list the driver's volumes"),
            }
            sleep(flags.attacher.reconcile_sync).await;
        }
    }

    /// Each volume's handle with each node that it is published to; `None` if the list says nothing of any volume.
    async fn list_published(&self, lists: &Caller) -> Result<Option<HashSet<(String, String)>>> {
        let (mut published, mut tokens, mut starting_token) = (None::<HashSet<_>>, HashSet::new(), String::new());
        loop {
            let request =
                proto::ListVolumesRequest { max_entries: self.sidecar.flags.attacher.max_entries, starting_token };
            let page = lists.turn().await.list_volumes(request).await?;
            for (volume, status) in page.entries.into_iter().filter_map(|entry| entry.volume.zip(entry.status)) {
                let pairs = status.published_node_ids.into_iter().map(|node| (volume.volume_id.clone(), node));
                published.get_or_insert_default().extend(pairs);
            }
            if page.next_token.is_empty() {
                return Ok(published);
            }
            ensure!(tokens.insert(page.next_token.clone()), "the driver's pages go round in a circle");
            starting_token = page.next_token;
        }
    }

    fn repair(
        &self,
        attachments: Vec<Arc<Attachment>>,
        published: &HashSet<(String, String)>,
        disputes: &HashMap<Text, Dispute>,
    ) -> HashMap<Text, Dispute> {
        let (mut next, mut repairs) = (HashMap::new(), 0);
        for attachment in attachments.iter().filter(|attachment| self.disagrees(attachment, published) == Some(true)) {
            let mut dispute = disputes.get(&attachment.metadata.uid).copied().unwrap_or_default();
            if dispute.skip == 0 && repairs < MAX_REPAIRS {
                repairs += 1;
                dispute = Dispute { repairs: dispute.repairs + 1, skip: 4 << dispute.repairs.min(6) };
                self.update_note(attachment, |note| note.forced = true);
                self.enqueue(attachment);
            }
            next.insert(attachment.metadata.uid.clone(), Dispute { skip: dispute.skip.saturating_sub(1), ..dispute });
        }
        if !next.is_empty() {
            tracing::warn!(attachments = next.len(), repairs, "the driver's list disagrees with the attachments");
        }
        next
    }

    /// `None` for an attachment that is being worked on anyway, has changed, or cannot be judged.
    fn disagrees(&self, attachment: &Arc<Attachment>, published: &HashSet<(String, String)>) -> Option<bool> {
        let (cluster, source) = (self.cluster(), &attachment.spec.source);
        cluster
            .attachments
            .get(&attachment.metadata.name)
            .filter(|now| Arc::ptr_eq(now, attachment) && self.lane(now).is_none())?;
        let volume = source.persistent_volume_name.as_ref().and_then(|name| cluster.volumes.get(name));
        let csi = volume.as_ref().map(|volume| &volume.spec).or(source.inline_volume_spec.as_deref())?.csi.as_ref()?;
        let current = self.node_id(attachment).ok().filter(|_| !attachment.metadata.is_deleting());
        let node_id = current.as_deref().or(attachment.metadata.annotation(NODE_ID))?;
        Some(published.contains(&(csi.volume_handle.to_string(), node_id.into())) != attachment.status.attached)
    }
}
