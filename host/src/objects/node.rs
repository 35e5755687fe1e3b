//! Nodes and CSINodes.

use serde::Deserialize;

use super::{Kind, Meta, Object, Shared, Text};

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Node {
    pub metadata: Meta,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct NodeSpec {
    taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Taint {
    key: Box<str>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    conditions: Vec<Condition>,
    volumes_in_use: Vec<Box<str>>,
    volumes_attached: Vec<AttachedVolume>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Condition {
    r#type: Box<str>,
    status: Box<str>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct AttachedVolume {
    name: Box<str>,
}

impl Node {
    /// A node of which only the labels are known.
    pub fn with_labels(name: &str, labels: super::Map) -> Self {
        Self { metadata: Meta { name: name.into(), labels: labels.into(), ..Meta::default() }, ..Self::default() }
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions.iter().any(|c| &*c.r#type == "Ready" && &*c.status == "True")
    }

    pub fn is_out_of_service(&self) -> bool {
        self.spec.taints.iter().any(|taint| &*taint.key == "node.kubernetes.io/out-of-service")
    }

    /// Whether the two agree on their health and their volumes.
    pub fn has_state_of(&self, other: &Self) -> bool {
        self.status == other.status && self.spec == other.spec
    }

    /// Whether the kubelet has the volume mounted, or is about to mount it.
    pub fn uses(&self, driver: &str, handle: &str) -> bool {
        self.status.volumes_in_use.iter().any(|name| handle_in(name, driver) == Some(handle))
    }

    /// Whether the controller manager wants the volume on this node.
    pub fn lists_attached(&self, driver: &str, handle: &str) -> bool {
        self.status.volumes_attached.iter().any(|volume| handle_in(&volume.name, driver) == Some(handle))
    }
}

/// The handle in a node's name for a volume, `kubernetes.io/csi/<driver>^<handle>`.
fn handle_in<'a>(name: &'a str, driver: &str) -> Option<&'a str> {
    name.strip_prefix("kubernetes.io/csi/")?.strip_prefix(driver)?.strip_prefix('^')
}

impl Object for Node {
    const KIND: Kind = Kind::new("v1", "Node", "nodes");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn trim(&mut self, driver: &str) -> bool {
        self.metadata.annotations = Shared::default();
        let status = &mut self.status;
        status.conditions.retain(|condition| &*condition.r#type == "Ready");
        status.volumes_in_use.retain(|name| handle_in(name, driver).is_some());
        status.volumes_attached.retain(|volume| handle_in(&volume.name, driver).is_some());
        status.conditions.shrink_to_fit();
        status.volumes_in_use.shrink_to_fit();
        status.volumes_attached.shrink_to_fit();
        true
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct CsiNode {
    pub metadata: Meta,
    spec: CsiNodeSpec,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct CsiNodeSpec {
    drivers: Option<Vec<NodeDriver>>,
}

/// A driver's registration on one node.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeDriver {
    name: Box<str>,
    #[serde(rename = "nodeID")]
    pub node_id: Text,
    topology_keys: Option<Shared<Vec<String>>>,
}

impl CsiNode {
    pub fn driver(&self, name: &str) -> Option<&NodeDriver> {
        self.spec.drivers.iter().flatten().find(|driver| &*driver.name == name)
    }

    pub fn topology_keys(&self, driver: &str) -> &[String] {
        self.driver(driver).and_then(|driver| driver.topology_keys.as_deref()).map_or(&[], Vec::as_slice)
    }
}

impl Object for CsiNode {
    const KIND: Kind = Kind::new("storage.k8s.io/v1", "CSINode", "csinodes");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn trim(&mut self, driver: &str) -> bool {
        self.metadata.annotations = Shared::default();
        self.spec.drivers = self.driver(driver).map(|driver| vec![driver.clone()]);
        true
    }
}
