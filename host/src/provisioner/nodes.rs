//! What the cluster's nodes say about topology, worked out once and shared by all claims until a node changes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use anyhow::Context;
use parking_lot::Mutex;

use crate::{
    cluster::cache::Cache,
    objects::{Claim, Class, CsiNode, Map, Node, Text},
    plan::topology::{self, Mode, Segments, Topology},
};

pub struct Nodes {
    driver: Text,
    view: View,
    memory: Mutex<Memory>,
}

enum View {
    Cached(Arc<Cache<Node>>, Arc<Cache<CsiNode>>),
    /// The nodes, and the driver's topology keys on those that have a CSINode.
    Fixed(HashMap<Text, Arc<Node>>, HashMap<Text, Vec<String>>),
}

#[derive(Default)]
struct Memory {
    cluster_keys: Option<Vec<String>>,
    cluster_segments: HashMap<Vec<String>, Arc<Segments>>,
    class_segments: HashMap<Text, Arc<Segments>>,
    /// The claims that wait for a node, its labels or its CSINode.
    waiting: HashSet<Text>,
}

#[derive(Debug, thiserror::Error)]
pub enum TopologyError {
    /// The scheduler must choose again.
    #[error("the chosen node {0} has no CSINode")]
    NodeIsGone(String),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl Nodes {
    pub fn cached(driver: &Text, nodes: Arc<Cache<Node>>, csi_nodes: Arc<Cache<CsiNode>>) -> Self {
        Self { driver: driver.clone(), view: View::Cached(nodes, csi_nodes), memory: Mutex::default() }
    }

    /// A cluster that does not change, for the command-line tools.
    pub fn fixed(driver: &Text, nodes: &[Arc<Node>], csi_nodes: &[Arc<CsiNode>]) -> Self {
        let nodes = nodes.iter().map(|node| (node.metadata.name.clone(), node.clone()));
        let keys = csi_nodes.iter().map(|node| (node.metadata.name.clone(), node.topology_keys(driver).to_vec()));
        Self { driver: driver.clone(), view: View::Fixed(nodes.collect(), keys.collect()), memory: Mutex::default() }
    }

    /// The one node of a node deployment, as the driver describes it.
    pub fn local(driver: &Text, name: &str, segment: &Map) -> Self {
        let nodes = [(name.into(), Arc::new(Node::with_labels(name, segment.clone())))];
        let keys = [(name.into(), segment.keys().cloned().collect())];
        Self { driver: driver.clone(), view: View::Fixed(nodes.into(), keys.into()), memory: Mutex::default() }
    }

    pub fn node(&self, name: &str) -> Option<Arc<Node>> {
        match &self.view {
            View::Cached(nodes, _) => nodes.get(name),
            View::Fixed(nodes, _) => nodes.get(name).cloned(),
        }
    }

    fn all(&self) -> Vec<Arc<Node>> {
        match &self.view {
            View::Cached(nodes, _) => nodes.all(),
            View::Fixed(nodes, _) => nodes.values().cloned().collect(),
        }
    }

    fn keys(&self, node: &str) -> Option<Vec<String>> {
        match &self.view {
            View::Cached(_, csi_nodes) => csi_nodes.get(node).map(|node| node.topology_keys(&self.driver).to_vec()),
            View::Fixed(_, keys) => keys.get(node).cloned(),
        }
    }

    /// The segment of each node that runs the driver.
    pub fn served_segments(&self) -> Arc<Segments> {
        let segment = |node: Arc<Node>| topology::segment(&self.keys(&node.metadata.name)?, &node.metadata.labels);
        Segments::new(self.all().into_iter().filter_map(segment))
    }

    /// The requirement for `claim`, were it to be used on `node`.
    pub fn topology(
        &self,
        mode: Mode,
        claim: &Claim,
        class: &Class,
        node: Option<&str>,
    ) -> Result<Option<Topology>, TopologyError> {
        let chosen = node.map(|name| self.chosen_segment(name)).transpose()?;
        let allowed = (!class.allowed_topologies.is_empty()).then(|| self.class_segments(class)).transpose()?;
        let cluster = || self.cluster_segments(chosen.as_ref());
        Ok(topology::require(mode, &claim.metadata.name, chosen.as_ref(), allowed, cluster)?)
    }

    fn chosen_segment(&self, name: &str) -> Result<Map, TopologyError> {
        let keys = self.keys(name).ok_or_else(|| TopologyError::NodeIsGone(name.into()))?;
        if keys.is_empty() {
            Err(anyhow::anyhow!("the driver has registered no topology keys on the chosen node {name}"))?;
        }
        let node = self.node(name).with_context(|| format!("the chosen node {name} does not exist"))?;
        let segment = topology::segment(&keys, &node.metadata.labels);
        Ok(segment.with_context(|| format!("the chosen node {name} lacks some of the labels {keys:?}"))?)
    }

    fn class_segments(&self, class: &Class) -> anyhow::Result<Arc<Segments>> {
        let known = &mut self.memory.lock().class_segments;
        if !known.contains_key(&class.metadata.name) {
            known.insert(class.metadata.name.clone(), Segments::allowed(&class.allowed_topologies)?);
        }
        Ok(known[&class.metadata.name].clone())
    }

    /// The segments of all the nodes that have the chosen node's keys, or else the most common keys.
    fn cluster_segments(&self, chosen: Option<&Map>) -> Arc<Segments> {
        let memory = &mut *self.memory.lock();
        let keys = match chosen {
            Some(segment) => segment.keys().cloned().collect(),
            None => memory.cluster_keys.get_or_insert_with(|| self.most_common_keys()).clone(),
        };
        let gather = |keys: &Vec<String>| {
            Segments::new(self.all().iter().filter_map(|node| topology::segment(keys, &node.metadata.labels)))
        };
        memory.cluster_segments.entry(keys).or_insert_with_key(gather).clone()
    }

    /// Stock takes those of a random node, which differs only while a driver is changing its keys.
    fn most_common_keys(&self) -> Vec<String> {
        let mut counts = HashMap::<_, usize>::new();
        for mut keys in self.all().iter().filter_map(|node| self.keys(&node.metadata.name)).filter(|k| !k.is_empty()) {
            keys.sort();
            *counts.entry(keys).or_default() += 1;
        }
        counts.into_iter().map(|(keys, count)| (count, keys)).max().unwrap_or_default().1
    }

    /// Has [`Self::forget_nodes`] return this claim.
    pub(super) fn await_change(&self, claim: &Text) {
        let waiting = &mut self.memory.lock().waiting;
        // Nothing empties this in a cluster whose nodes never change; a claim that is dropped retries by backoff.
        if waiting.len() >= 100_000 {
            waiting.clear();
        }
        waiting.insert(claim.clone());
    }

    /// Forgets what was worked out from the nodes, and returns the claims that waited for them to change.
    pub(super) fn forget_nodes(&self) -> HashSet<Text> {
        let memory = &mut *self.memory.lock();
        memory.cluster_keys = None;
        memory.cluster_segments.clear();
        std::mem::take(&mut memory.waiting)
    }

    pub(super) fn forget_classes(&self) {
        self.memory.lock().class_segments.clear();
    }
}
