//! Storage capacity tracking: one CSIStorageCapacity for each class of the driver and each segment that it serves.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::Provisioner;
use crate::{
    cluster::{api::Resource, cache::Cache},
    csi::{Caller, proto},
    lease::{Role, Term},
    metrics::{CAPACITIES_CURRENT, CAPACITIES_GOAL, CAPACITIES_OBSOLETE, UNLABELLED},
    objects::{
        BindingMode, Class, Index, Map, NodeAffinity, Object, Shared, StorageCapacity, Text, Volume, quantity::Bytes,
    },
    plan::{Decision, topology},
    queue::{Lane, Next, Queue},
    sidecar::Sidecar,
};

mod owner;

pub struct Capacity {
    objects: Resource,
    cache: Arc<Cache<StorageCapacity>>,
    labels: Map,
    /// Keyed by [`StorageCapacity::subject`].
    queue: Queue,
    calls: Caller,
    wanted: Mutex<HashMap<Text, (Arc<Class>, Map)>>,
    stale: Mutex<Stale>,
    changed: Notify,
}

/// What has happened since the last look. A burst of it is dealt with at once.
#[derive(Default)]
struct Stale {
    wanted: bool,
    classes: HashSet<String>,
    segments: HashSet<Map>,
    affinities: HashSet<Shared<NodeAffinity>>,
}

impl Capacity {
    pub fn new(sidecar: &Sidecar, term: &Arc<Term>) -> Result<Option<Self>> {
        let (flags, driver) = (&sidecar.flags.provisioner, &sidecar.driver.info.name);
        if !flags.enable_capacity {
            return Ok(None);
        }
        let labels = Map::from([
            ("csi.storage.k8s.io/drivername".into(), driver.to_string()),
            ("csi.storage.k8s.io/managed-by".into(), owner::manager(flags.local_node())),
        ]);
        let selector = labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",");
        let api = sidecar.cluster.api.limited(flags.kube_api_capacity_qps, flags.kube_api_capacity_burst);
        let objects = api.at(StorageCapacity::KIND, flags.namespace.as_deref().context("NAMESPACE is not set")?);
        let workers = flags.capacity_threads.max(1);
        let lane = Lane { operation: "capacity", workers, tasks: workers + 8 };
        Ok(Some(Self {
            cache: Cache::of(objects.clone().labelled(&selector), driver),
            objects,
            labels,
            queue: Queue::new("csistoragecapacity", sidecar.flags.backoff(), &[lane]),
            calls: Caller::new(&sidecar.driver, term, sidecar.flags.work(Role::Provisioner).deadline, workers),
            wanted: Mutex::default(),
            stale: Mutex::default(),
            changed: Notify::new(),
        }))
    }

    /// The classes or the nodes have changed.
    pub fn survey(&self) {
        self.mark(|stale| stale.wanted = true);
    }

    pub fn created(&self, decision: &Decision, answer: Option<&proto::CreateVolumeResponse>) {
        let segments = answer.and_then(|answer| answer.volume.as_ref()).map_or(&[][..], |v| &v.accessible_topology);
        self.mark(|stale| {
            stale.segments.extend(segments.iter().map(|topology| topology.segments.clone()));
            stale.classes.extend(segments.is_empty().then(|| decision.class.clone()));
        });
    }

    pub fn deleted(&self, volume: &Volume) {
        self.mark(|stale| stale.affinities.extend(volume.spec.node_affinity.clone()));
    }

    fn mark(&self, change: impl FnOnce(&mut Stale)) {
        change(&mut self.stale.lock());
        self.changed.notify_one();
    }

    fn add(&self, subject: &Text) {
        self.queue.add(subject, &Text::default());
    }

    fn report(&self) {
        let (wanted, objects) = (self.wanted.lock(), self.cache.all());
        let current: HashSet<_> = objects.iter().map(|o| &o.subject).filter(|s| wanted.contains_key(*s)).collect();
        CAPACITIES_GOAL.with_label_values(UNLABELLED).set(wanted.len() as i64);
        CAPACITIES_CURRENT.with_label_values(UNLABELLED).set(current.len() as i64);
        CAPACITIES_OBSOLETE.with_label_values(UNLABELLED).set((objects.len() - current.len()) as i64);
    }

    async fn reconcile(&self, subject: &Text, owner: Option<&Value>) -> Result<()> {
        let wanted = self.wanted.lock().get(subject).cloned();
        let mut existing = self.cache.find(Index::Subject, subject);
        for obsolete in existing.split_off(existing.len().min(wanted.is_some().into())) {
            self.objects.delete(&obsolete.metadata).await?;
            self.cache.retire(&obsolete);
        }
        let Some((class, segment)) = wanted else { return Ok(()) };
        let question = proto::GetCapacityRequest {
            volume_capabilities: Vec::new(),
            parameters: class.parameters.clone(),
            accessible_topology: Some(proto::Topology { segments: segment.clone() }),
        };
        let answer = self.calls.turn().await.get_capacity(question).await?;
        let capacity = Some(Bytes(answer.available_capacity.max(0)));
        let largest = answer.maximum_volume_size.map(|size| Bytes(size.value.max(0)));
        let mut object = json!({
            "metadata": {"labels": self.labels, "ownerReferences": Vec::from_iter(owner)},
            "storageClassName": class.metadata.name,
            "nodeTopology": {"matchLabels": segment},
            "capacity": capacity,
            "maximumVolumeSize": largest,
        });
        let written = match existing.first() {
            None => {
                object["metadata"]["generateName"] = json!("csisc-");
                self.objects.create(&object).await?
            }
            Some(old) => {
                let is_owned = owner.is_none_or(|owner| old.owners().any(|uid| owner["uid"] == *uid));
                if is_owned && (old.capacity, old.maximum_volume_size) == (capacity, largest) {
                    return Ok(());
                }
                object["metadata"]["name"] = json!(old.metadata.name);
                object["metadata"]["resourceVersion"] = json!(old.metadata.resource_version);
                self.objects.update(&old.metadata.name, &object).await?
            }
        };
        self.cache.wrote(written);
        Ok(())
    }
}

impl Provisioner {
    /// Keeps the objects current until `stop`. Nothing else waits for this.
    pub(super) async fn track_capacity(self: Arc<Self>, stop: &CancellationToken) {
        let Some(capacity) = &self.capacity else { return };
        let _subscription = capacity.cache.listen(&self, |this, old, new| {
            let Some((capacity, object)) = this.capacity.as_ref().zip(new.or(old)) else { return };
            let is_wanted = capacity.wanted.lock().contains_key(&object.subject);
            if capacity.cache.find(Index::Subject, &object.subject).len() != usize::from(is_wanted) {
                capacity.add(&object.subject);
            }
            capacity.mark(|_| ());
        });
        let prepare = async {
            capacity.cache.synced().await;
            if self.flags().local_node().is_none() {
                tokio::join!(self.cluster().nodes.synced(), self.cluster().csi_nodes.synced());
            }
            self.survey_capacity(capacity);
            owner::find(&self.cluster().api, self.flags()).await
        };
        let Some(owner) = stop.run_until_cancelled(prepare).await else { return };
        let work = |subject: Text| {
            let (this, owner) = (self.clone(), owner.clone());
            async move {
                let Some(capacity) = &this.capacity else { return Next::Done };
                let Err(error) = capacity.reconcile(&subject, owner.as_ref()).await else { return Next::Done };
                tracing::warn!(subject = &*subject, error = format!("{error:#}"), "cannot publish capacity");
                Next::Retry
            }
        };
        tokio::join!(capacity.queue.run(stop, work), stop.run_until_cancelled(self.refresh_capacity(capacity)));
    }

    async fn refresh_capacity(&self, capacity: &Capacity) {
        let interval = self.flags().capacity_poll_interval;
        let mut poll = Instant::now() + interval;
        loop {
            capacity.report();
            let polled = timeout_at(poll, capacity.changed.notified()).await.is_err() || poll <= Instant::now();
            if polled {
                poll = Instant::now() + interval;
            }
            let stale = std::mem::take(&mut *capacity.stale.lock());
            if stale.wanted {
                self.survey_capacity(capacity);
            }
            for (subject, (class, segment)) in capacity.wanted.lock().iter() {
                if polled
                    || stale.classes.contains(&*class.metadata.name)
                    || stale.segments.iter().any(|volume| topology::contains(segment, volume))
                    || stale.affinities.iter().any(|affinity| affinity.admits("", segment))
                {
                    capacity.add(subject);
                }
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// Works out which objects should exist, and queues those for which that has changed.
    fn survey_capacity(&self, capacity: &Capacity) {
        let covers = |class: &Arc<Class>| {
            *class.provisioner == *self.driver
                && (class.volume_binding_mode == BindingMode::WaitForFirstConsumer
                    || self.flags().capacity_for_immediate_binding)
        };
        let served = self.nodes.served_segments();
        let segments = self.sidecar.driver.info.local_segment.as_ref().map_or(served.list(), std::slice::from_ref);
        let mut wanted = HashMap::new();
        for class in self.classes.all().into_iter().filter(covers) {
            for segment in segments {
                wanted
                    .insert(StorageCapacity::subject(&class.metadata.name, segment), (class.clone(), segment.clone()));
            }
        }
        let known = &mut *capacity.wanted.lock();
        let changed =
            wanted.iter().filter(|(subject, item)| known.get(*subject) != Some(item)).map(|(subject, _)| subject);
        changed
            .chain(known.keys().filter(|subject| !wanted.contains_key(*subject)))
            .for_each(|subject| capacity.add(subject));
        *known = wanted;
    }
}
