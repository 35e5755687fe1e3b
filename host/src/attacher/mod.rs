//! The attacher role: VolumeAttachments become publish and unpublish calls.
//!
//! An `Attacher` lives for one term. This file wires its watches to its queues.

mod attach;
mod detach;
mod finalizer;
mod guard;
mod reconcile;
mod target;
mod vanished;

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    cluster::{
        Cluster,
        api::{self, Api, found},
        cache::Subscription,
    },
    csi::{CallError, Caller, Capability},
    lease::{Role, Term},
    metrics::{DETACHES_HELD, UNLABELLED},
    objects::{Attachment, Index, Map, Node, Text, Timestamp, Version, Volume, syntax::attacher_finalizer},
    queue::{Lane, Next, Queue},
    sidecar::Sidecar,
};

const ATTACH_LANE: usize = 0;
const DETACH_LANE: usize = 1;

struct Attacher {
    sidecar: Arc<Sidecar>,
    term: Arc<Term>,
    driver: Text,
    finalizer: String,
    /// Without the capability to publish, every attachment is simply marked attached.
    is_trivial: bool,
    attachment_queue: Queue,
    volume_queue: Queue,
    publishes: Caller,
    unpublishes: Caller,
    /// By attachment UID. Only those with work under way have one.
    notes: Mutex<HashMap<Text, Note>>,
}

/// What this leader knows of an attachment beyond what the object says.
#[derive(Clone, Default)]
struct Note {
    /// Whether the last publish had a definite outcome; `None` if this leader has sent none.
    settled: Option<bool>,
    /// The answer to a publish, until it is saved.
    published: Option<Map>,
    unpublish_sent: bool,
    unpublished: bool,
    /// The driver's list disagrees with the attachment's status.
    forced: bool,
    held: bool,
    /// The next step depends on the node, or on other attachments of the volume.
    watching: bool,
}

/// Fails if the detach guard is on and may not read Nodes. It is better not to start than to detach blindly.
pub async fn check_guard_permission(api: &Api) -> Result<()> {
    let nodes = api.all::<Node>().named("-");
    loop {
        let attempt = async {
            nodes.list::<Node>().await?;
            nodes.watch(Version(0), 1).await
        };
        match attempt.await {
            Ok(_) => return Ok(()),
            Err(error) if error.is_forbidden() => anyhow::bail!(
                "the detach guard must read Nodes. Add {{apiGroups: [\"\"], resources: [\"nodes\"], verbs: [\"list\", \
                 \"watch\"]}} to the attacher's ClusterRole, or turn the guard off with --detach-guard=false \
                 (SUTLER_DETACH_GUARD=false): {error}"
            ),
            Err(error) => tracing::warn!(error = error.to_string(), "waiting for the API server"),
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}

/// Attaches and detaches until the term is asked to stop.
pub async fn run(sidecar: Arc<Sidecar>, term: Arc<Term>) -> Result<()> {
    let this = Arc::new(Attacher::new(sidecar.clone(), term.clone()));
    let _subscriptions = this.subscribe();
    let (cluster, stop) = (&sidecar.cluster, &term.stopping);
    let vanished: Vec<_> = cluster.vanished.lock().values().cloned().collect();
    vanished.iter().for_each(|attachment| this.enqueue(attachment));
    let work = async {
        let mut needed = vec![cluster.attachments.health()];
        needed.extend(
            (!this.is_trivial).then(|| [cluster.volumes.health(), cluster.csi_nodes.health()]).into_iter().flatten(),
        );
        if stop.run_until_cancelled(sidecar.readiness.started(Role::Attacher, needed)).await.is_some() {
            // A PV must not be let go while an attachment that needs it may yet be recalled.
            let after_recall = async {
                stop.run_until_cancelled(this.recall_vanished()).await?;
                tokio::join!(
                    stop.run_until_cancelled(this.keep_checkpoint()),
                    this.volume_queue.run(stop, |name| this.clone().release_volume(name)),
                )
                .0
            };
            tokio::join!(
                after_recall,
                this.attachment_queue.run(stop, |name| this.clone().reconcile_attachment(name)),
                stop.run_until_cancelled(this.compare_with_driver()),
            );
        }
    };
    tokio::select! {
        () = sidecar.finish_or_park(&term, work) => {}
        () = sidecar.driver.on_reconnect(|| this.attachment_queue.wake_where(|_, _| true)) => {}
    }
    Ok(())
}

impl Attacher {
    fn new(sidecar: Arc<Sidecar>, term: Arc<Term>) -> Self {
        let Sidecar { flags, driver, .. } = &*sidecar;
        let work = flags.work(Role::Attacher);
        // The extra tasks write to the API server while the workers call the driver.
        let lane = |operation| Lane { operation, workers: work.workers, tasks: work.workers + 32 };
        Self {
            driver: driver.info.name.clone(),
            finalizer: attacher_finalizer(&driver.info.name),
            is_trivial: !driver.info.can(Capability::PublishUnpublishVolume),
            attachment_queue: Queue::new("csi-attacher-va", flags.backoff(), &[lane("attach"), lane("detach")]),
            volume_queue: Queue::new("csi-attacher-pv", flags.backoff(), &[lane("release")]),
            publishes: Caller::new(driver, &term, work.deadline, work.workers),
            unpublishes: Caller::new(driver, &term, work.deadline, work.workers),
            notes: Mutex::default(),
            term,
            sidecar,
        }
    }

    fn cluster(&self) -> &Cluster {
        &self.sidecar.cluster
    }

    fn can(&self, capability: Capability) -> bool {
        self.sidecar.driver.info.can(capability)
    }

    fn note(&self, attachment: &Attachment) -> Note {
        self.notes.lock().get(&attachment.metadata.uid).cloned().unwrap_or_default()
    }

    fn update_note(&self, attachment: &Attachment, change: impl FnOnce(&mut Note)) {
        let (meta, mut notes) = (&attachment.metadata, self.notes.lock());
        let mut note = notes.remove(&meta.uid).unwrap_or_default();
        let held = DETACHES_HELD.with_label_values(UNLABELLED);
        held.sub(note.held.into());
        change(&mut note);
        // Nothing would ever remove the note of an attachment that has gone.
        let is_cached =
            self.cluster().attachments.get(&meta.name).is_some_and(|cached| cached.metadata.uid == meta.uid);
        if is_cached || self.has_vanished(attachment) {
            held.add(note.held.into());
            notes.insert(meta.uid.clone(), note);
        }
    }

    fn forget(&self, attachment: &Attachment) {
        let held = self.notes.lock().remove(&attachment.metadata.uid).is_some_and(|note| note.held);
        DETACHES_HELD.with_label_values(UNLABELLED).sub(held.into());
    }

    /// The lane of the work that the attachment needs, if it needs any.
    fn lane(&self, attachment: &Attachment) -> Option<usize> {
        let (meta, status) = (&attachment.metadata, &attachment.status);
        if self.is_trivial {
            (!status.attached).then_some(ATTACH_LANE)
        } else if meta.is_deleting() {
            (meta.has_finalizer(&self.finalizer) || self.note(attachment).forced).then_some(DETACH_LANE)
        } else {
            // An error beside `attached` is left by a repeated publish that has not ended well yet.
            (!status.attached || status.attach_error.is_some() || self.note(attachment).forced).then_some(ATTACH_LANE)
        }
    }

    fn enqueue(&self, attachment: &Attachment) {
        if let Some(lane) = self.lane(attachment) {
            self.attachment_queue.add_to(lane, &attachment.metadata.name, &attachment.spec.node_name);
        }
    }

    async fn reconcile_attachment(self: Arc<Self>, name: Text) -> Next {
        match self.work_on(&name).await {
            Next::Done if self.cluster().vanished.lock().contains_key(&name) => Next::Retry,
            next => next,
        }
    }

    async fn work_on(&self, name: &str) -> Next {
        let Some(attachment) = self.next_of(name) else { return Next::Done };
        let (result, field) = match self.lane(&attachment) {
            None => return Next::Done,
            Some(_) if self.is_trivial => (self.mark_attached(&attachment, &Map::new()).await, "attachError"),
            Some(ATTACH_LANE) => (self.attach(&attachment).await, "attachError"),
            Some(_) => (self.detach(&attachment).await, "detachError"),
        };
        let error = match result {
            Ok(next) => return next,
            Err(_) if self.term.stopping.is_cancelled() || !self.term.is_valid() => return Next::Done,
            Err(error) => error,
        };
        let message = format!("{error:#}");
        tracing::warn!(attachment = name, error = message, "{field}");
        let code = error.downcast_ref().and_then(CallError::code).map(|code| code as i32);
        let code = code.filter(|_| field == "attachError" && self.sidecar.flags.gates().attach_error_code);
        if let Err(error) = self.set_error(&attachment, field, &message, code).await {
            tracing::warn!(attachment = name, error = error.to_string(), "cannot save the error");
        }
        Next::Retry
    }

    async fn set_error(
        &self,
        attachment: &Attachment,
        field: &str,
        message: &str,
        code: Option<i32>,
    ) -> api::Result<()> {
        // The API server refuses a longer message.
        let message = &message[..message.floor_char_boundary(1024)];
        let error = json!({"time": format!("{:.0}", Timestamp::now()), "message": message, "errorCode": code});
        self.set_status(attachment, json!({field: error})).await
    }

    async fn set_status(&self, attachment: &Attachment, status: Value) -> api::Result<()> {
        let cluster = self.cluster();
        if !self.has_vanished(attachment) {
            let patched = found(cluster.api.all::<Attachment>().patch_status(&attachment.metadata, status).await)?;
            patched.into_iter().for_each(|patched| cluster.attachments.wrote(patched));
        }
        Ok(())
    }

    fn subscribe(self: &Arc<Self>) -> Vec<Subscription> {
        let cluster = self.cluster();
        let mut subscriptions = vec![cluster.attachments.listen(self, Self::attachment_changed)];
        if self.is_trivial {
            return subscriptions;
        }
        subscriptions.push(cluster.volumes.listen(self, Self::volume_changed));
        subscriptions.push(cluster.csi_nodes.listen(self, |this, old, new| {
            let [before, after] = [old, new].map(|node| node.map(|n| n.driver(&this.driver).map(|d| &d.node_id)));
            if let Some(node) = old.or(new).filter(|_| before != after) {
                this.wake(Index::Node, &node.metadata.name, |_| true);
            }
        }));
        if self.sidecar.flags.own.detach_guard {
            subscriptions.push(cluster.nodes.listen(self, |this, old, new| {
                if let Some(node) = old.or(new).filter(|_| old.zip(new).is_none_or(|(old, new)| !old.has_state_of(new)))
                {
                    this.wake(Index::Node, &node.metadata.name, |attachment| this.note(attachment).watching);
                }
            }));
        }
        subscriptions
    }

    fn wake(&self, index: Index, value: &Text, affected: impl Fn(&Attachment) -> bool) {
        for attachment in
            self.cluster().attachments_with_vanished(index, value).iter().filter(|attachment| affected(attachment))
        {
            self.attachment_queue.wake(&attachment.metadata.name);
        }
    }

    fn attachment_changed(&self, old: Option<&Attachment>, new: Option<&Attachment>) {
        let is_same = old.zip(new).is_some_and(|(old, new)| old.metadata.uid == new.metadata.uid);
        if let Some(gone) = old.filter(|_| !is_same) {
            self.attachment_gone(gone);
        }
        let Some(new) = new else { return };
        // Our own writes are none of these, so they never defeat the backoff.
        let matters = |old: &Attachment| {
            old.metadata.is_deleting() != new.metadata.is_deleting()
                || old.status.attached && !new.status.attached
                || guard::is_released(old) != guard::is_released(new)
        };
        if !is_same || old.is_some_and(matters) {
            self.enqueue(new);
        }
        if let Some((index, volume)) = new.volume().filter(|_| !is_same) {
            self.wake(index, volume, |other| self.note(other).watching);
        }
    }

    fn volume_changed(&self, old: Option<&Volume>, new: Option<&Volume>) {
        let Some(new) = new else { return };
        if old.is_none_or(|old| old.spec != new.spec) {
            self.wake(Index::Volume, &new.metadata.name, |_| true);
        }
        self.consider_release(new);
    }
}

/// A process that stands by holds nothing.
impl Drop for Attacher {
    fn drop(&mut self) {
        let held = self.notes.get_mut().values().filter(|note| note.held).count();
        DETACHES_HELD.with_label_values(UNLABELLED).sub(held as i64);
    }
}
