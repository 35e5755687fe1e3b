//! The provisioner role: claims become volumes, and released volumes are deleted.
//!
//! A `Provisioner` lives for one term. This file wires its watches to its queues.

mod capacity;
mod compete;
mod create;
mod delete;
mod detached;
mod failure;
mod nodes;
mod prepare;
mod protection;
mod save;
mod source;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
pub use nodes::Nodes;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use self::{capacity::Capacity, detached::Vanished, protection::Protection};
use crate::{
    cluster::{
        Cluster,
        cache::{Cache, Subscription},
    },
    csi::{Caller, Capability},
    flags::ProvisionerFlags,
    journal::{Entry, Journal, format::Status},
    lease::{Role, Term},
    objects::{Claim, Class, Index, Namespace, Phase, Text, Timestamp, Volume, syntax::attacher_finalizer},
    queue::{Lane, Queue},
    sidecar::Sidecar,
};

pub struct Provisioner {
    sidecar: Arc<Sidecar>,
    term: Arc<Term>,
    driver: Text,
    /// Written on each PV, as the stock provisioner does.
    identity: String,
    /// The attacher's finalizer, if this process plays that role too and so answers for it.
    attacher_finalizer: Option<String>,
    claims: Arc<Cache<Claim>>,
    classes: Arc<Cache<Class>>,
    namespaces: Arc<Cache<Namespace>>,
    nodes: Arc<Nodes>,
    journal: Journal,
    /// Keyed by claim UID.
    claim_queue: Queue,
    /// Keyed by PV name.
    volume_queue: Queue,
    creates: Caller,
    deletes: Caller,
    protection: Protection,
    capacity: Option<Capacity>,
    /// Claims that look pending although they have had a PV: the cache may be behind.
    doubted: Mutex<HashSet<Text>>,
    /// When this node will try to take each unassigned claim, in a node deployment.
    competing: Mutex<HashMap<Text, Instant>>,
    /// The UIDs of PVs whose volumes are deleted, so that only the object is left to remove.
    emptied: Mutex<HashSet<Text>>,
    vanished: Vanished,
}

/// Provisions and deletes until the term is asked to stop.
pub async fn run(sidecar: Arc<Sidecar>, term: Arc<Term>) -> Result<()> {
    let this = Arc::new(Provisioner::new(sidecar.clone(), &term)?);
    let _subscriptions = this.subscribe();
    let wake_all = || [&this.claim_queue, &this.volume_queue].iter().for_each(|queue| queue.wake_where(|_, _| true));
    let wake_entry = |entry: &Entry| this.claim_queue.add(&entry.claim.uid, &entry.claim.namespace);

    let work = async {
        let mut needed = vec![this.claims.health(), this.classes.health(), this.cluster().volumes.health()];
        needed.extend(
            this.needs_nodes()
                .then(|| [this.cluster().nodes.health(), this.cluster().csi_nodes.health()])
                .into_iter()
                .flatten(),
        );
        let start = async {
            // If it cannot be opened, each claim is told why.
            let _ = this.journal.opened().await;
            sidecar.readiness.started(Role::Provisioner, needed).await;
        };
        if term.stopping.run_until_cancelled(start).await.is_none() {
            return;
        }
        let stop = &term.stopping;
        tokio::join!(
            this.claim_queue.run(stop, |claim| this.clone().reconcile_claim(claim)),
            this.volume_queue.run(stop, |volume| this.clone().reconcile_volume(volume)),
            this.clone().protect(stop),
            this.clone().track_capacity(stop),
        );
    };
    let work_then_park = async {
        sidecar.finish_or_park(&term, work).await;
        // The next leader would only replay what is left, so a failure here costs nothing.
        let _ = timeout(Duration::from_secs(1), this.journal.flush()).await;
    };
    tokio::select! {
        () = work_then_park => Ok(()),
        Err(fenced) = this.journal.run(&sidecar.identity.name, wake_all, wake_entry) => Err(fenced),
        () = sidecar.driver.on_reconnect(wake_all) => Ok(()),
        () = this.follow_policy(wake_all) => Ok(()),
    }
}

impl Provisioner {
    fn new(sidecar: Arc<Sidecar>, term: &Arc<Term>) -> Result<Self> {
        let Sidecar { flags, driver, cluster, .. } = &*sidecar;
        let (name, work) = (&driver.info.name, flags.work(Role::Provisioner));
        let local = flags.provisioner.local_node();
        let lane = |operation| [Lane { operation, workers: work.workers, tasks: 2 * work.workers }];
        let status =
            Status { driver: name.to_string(), node: local.map(Into::into), draining: flags.own.drain, policy: None };
        let attaches = flags.plays(Role::Attacher) && driver.info.can(Capability::PublishUnpublishVolume);
        let on_node = local.map(|node| format!("-{node}")).unwrap_or_default();
        Ok(Self {
            term: term.clone(),
            driver: name.clone(),
            identity: format!("{}-{}-{name}{on_node}", Timestamp::now().as_millisecond(), fastrand::u16(..10_000)),
            attacher_finalizer: attaches.then(|| attacher_finalizer(name)),
            claims: Cache::new(&cluster.api, name),
            classes: Cache::new(&cluster.api, name),
            namespaces: Cache::new(&cluster.api, name),
            nodes: Arc::new(match (local, &driver.info.local_segment) {
                (Some(node), Some(segment)) => Nodes::local(name, node, segment),
                _ => Nodes::cached(name, cluster.nodes.clone(), cluster.csi_nodes.clone()),
            }),
            journal: Journal::new(&cluster.api, &sidecar.namespace, status, work.workers),
            claim_queue: Queue::new("claims", flags.backoff(), &lane("provision")),
            volume_queue: Queue::new("volumes", flags.backoff(), &lane("delete")),
            creates: Caller::new(driver, term, work.deadline, work.workers),
            deletes: Caller::new(driver, term, work.deadline, work.workers),
            protection: Protection::new(flags),
            capacity: Capacity::new(&sidecar, term)?,
            doubted: Mutex::default(),
            competing: Mutex::default(),
            emptied: Mutex::default(),
            vanished: Vanished::default(),
            sidecar,
        })
    }

    fn cluster(&self) -> &Cluster {
        &self.sidecar.cluster
    }

    fn flags(&self) -> &ProvisionerFlags {
        &self.sidecar.flags.provisioner
    }

    fn can(&self, capability: Capability) -> bool {
        self.sidecar.driver.info.can(capability)
    }

    fn has_topology(&self) -> bool {
        self.sidecar.driver.info.has_topology && self.sidecar.flags.gates().topology
    }

    fn needs_nodes(&self) -> bool {
        self.has_topology() && self.flags().local_node().is_none()
    }

    /// Whether this provisioner, and not another node's, answers for the volume.
    fn reaches(&self, volume: &Volume) -> bool {
        let local = self.flags().local_node().zip(self.sidecar.driver.info.local_segment.as_ref());
        (local.zip(volume.spec.node_affinity.as_ref()))
            .is_none_or(|((node, segment), affinity)| segment.is_empty() || affinity.admits(node, segment))
    }

    /// The claim, if it is unbound and no PV has been made for it.
    fn unserved_claim(&self, uid: &Text) -> Option<Arc<Claim>> {
        let claim = self.claims.get(uid).filter(|claim| claim.is_unbound())?;
        self.cluster().volumes.find(Index::ClaimUid, uid).is_empty().then_some(claim)
    }

    /// Retries at once the claims that wait and that `affected` picks.
    fn wake_claims(&self, affected: impl Fn(&Claim) -> bool) {
        self.claim_queue.wake_where(|uid, _| self.claims.get(uid).is_some_and(|claim| affected(&claim)));
    }

    async fn follow_policy(&self, wake_all: impl Fn()) {
        let Some(policies) = &self.sidecar.policies else { return std::future::pending().await };
        let mut state = policies.state();
        loop {
            let status = state.borrow_and_update().status.clone();
            self.journal.update_status(|all| all.policy = Some(status));
            wake_all();
            let _ = state.changed().await;
        }
    }

    fn subscribe(self: &Arc<Self>) -> Vec<Subscription> {
        let cluster = self.cluster();
        let mut subscriptions = vec![
            self.claims.listen(self, Self::claim_changed),
            cluster.volumes.listen(self, Self::volume_changed),
            self.classes.listen(self, |this, old, new| {
                this.nodes.forget_classes();
                this.capacity.iter().for_each(Capacity::survey);
                this.wake_claims(|claim| old.or(new).is_some_and(|class| *class.metadata.name == *claim.class_name()));
            }),
        ];
        if self.sidecar.policies.is_some() {
            subscriptions.push(self.namespaces.listen(self, |this, _, new| {
                this.claim_queue.wake_where(|_, namespace| new.is_some_and(|new| new.metadata.name == *namespace));
            }));
        }
        if self.can(Capability::PublishUnpublishVolume) {
            subscriptions.push(cluster.attachments.listen(self, |this, old, new| {
                if let (Some(gone), None) = (old, new) {
                    this.attachment_gone(gone);
                }
            }));
        }
        if self.flags().local_node().is_none() && (self.has_topology() || self.capacity.is_some()) {
            subscriptions.push(cluster.nodes.listen(self, |this, old, new| {
                if old.map(|node| &node.metadata.labels) != new.map(|node| &node.metadata.labels) {
                    this.topology_changed();
                }
            }));
            subscriptions.push(cluster.csi_nodes.listen(self, |this, old, new| {
                if old.map(|node| node.topology_keys(&this.driver)) != new.map(|node| node.topology_keys(&this.driver))
                {
                    this.topology_changed();
                }
            }));
        }
        subscriptions
    }

    fn topology_changed(&self) {
        self.capacity.iter().for_each(Capacity::survey);
        self.nodes.forget_nodes().iter().for_each(|claim| self.claim_queue.wake(claim));
    }

    fn claim_changed(&self, old: Option<&Claim>, new: Option<&Claim>) {
        let pending = |claim: &&Claim| claim.is_unbound();
        match (old.filter(pending), new.filter(pending)) {
            (_, Some(claim)) => self.claim_queue.add(&claim.metadata.uid, &claim.metadata.namespace),
            (Some(claim), None) => {
                self.doubted.lock().remove(&claim.metadata.uid);
                self.competing.lock().remove(&claim.metadata.uid);
                self.claim_queue.wake(&claim.metadata.uid);
                self.protection.source_released(claim);
            }
            (None, None) => {}
        }
        new.inspect(|claim| self.protection.claim_seen(claim));
    }

    fn volume_changed(&self, old: Option<&Volume>, new: Option<&Volume>) {
        let holder = |volume: &Volume| self.claims.get(&volume.spec.claim_ref.uid).filter(|claim| claim.is_unbound());
        if let Some(old) = old.filter(|old| new.is_none_or(|new| new.spec.claim_ref.uid != old.spec.claim_ref.uid))
            && let Some(claim) = holder(old)
        {
            self.doubted.lock().insert(claim.metadata.uid.clone());
            self.claim_queue.add(&claim.metadata.uid, &claim.metadata.namespace);
        }
        match (old, new) {
            (Some(old), None) => {
                self.emptied.lock().remove(&old.metadata.uid);
                self.vanished.forget(&old.metadata.name);
                self.volume_queue.wake(&old.metadata.name);
            }
            (old, Some(new)) if old.is_none_or(|old| delete::differs(old, new)) => {
                if delete::next_step(new, &self.driver).is_some() && self.reaches(new) {
                    self.volume_queue.add(&new.metadata.name, &new.spec.claim_ref.namespace);
                } else if old.is_some_and(|old| old.status.phase == Phase::Released) {
                    self.volume_queue.wake(&new.metadata.name);
                }
            }
            _ => {}
        }
    }
}
