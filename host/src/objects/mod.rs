//! Kubernetes objects, cut down to the fields that Sutler reads.
//!
//! They keep the API's shape, so the same types read a watch and a user's YAML. Values that repeat across a
//! cluster are interned: 20,000 volumes of one class share one copy of their annotations.

mod attachment;
mod capacity;
mod claim;
mod class;
mod node;
pub mod quantity;
pub mod syntax;
mod volume;

use std::{collections::BTreeMap, fmt, sync::Arc};

pub use attachment::*;
pub use capacity::*;
pub use claim::*;
pub use class::*;
pub use internment::ArcIntern as Shared;
pub use k8s_openapi::jiff::Timestamp;
pub use node::*;
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
pub use volume::*;

/// A string that is cheap to clone into indexes and queues.
pub type Text = Arc<str>;
pub type Map = BTreeMap<String, String>;

/// Where the API serves a kind of object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

impl Kind {
    pub const fn new(api_version: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self { api_version, kind, plural }
    }

    pub fn group(&self) -> &'static str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }
}

/// The ways, other than by key, to look an object up in a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Index {
    ClaimUid,
    Handle,
    Volume,
    Node,
    Source,
    Subject,
}

/// An object that can be watched and cached.
pub trait Object: DeserializeOwned + Send + Sync + 'static {
    const KIND: Kind;

    fn meta(&self) -> &Meta;

    fn key(&self) -> &Text {
        &self.meta().name
    }

    /// Whether a sidecar for `driver` needs this object. May drop the parts that it does not need.
    fn trim(&mut self, _driver: &str) -> bool {
        true
    }

    fn indexes(&self) -> [Option<(Index, &Text)>; 2] {
        [None, None]
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: Text,
    pub namespace: Text,
    pub uid: Text,
    pub resource_version: Version,
    pub deletion_timestamp: Option<Timestamp>,
    pub finalizers: Shared<Vec<String>>,
    pub labels: Shared<Map>,
    pub annotations: Shared<Map>,
}

impl Meta {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|f| f == finalizer)
    }

    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }
}

/// A resource version. Those of one resource are ordered (KEP-5504).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u64);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.as_str() {
            "" => Ok(Self(0)),
            text => text.parse().map(Self).map_err(serde::de::Error::custom),
        }
    }
}

impl Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq, Eq, Hash)]
#[serde(default)]
pub struct SecretRef {
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, Hash)]
pub enum AccessMode {
    ReadWriteOnce,
    ReadWriteOncePod,
    ReadOnlyMany,
    ReadWriteMany,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq)]
pub enum VolumeMode {
    #[default]
    Filesystem,
    Block,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub enum ReclaimPolicy {
    Delete,
    Retain,
    Recycle,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Namespace {
    pub metadata: Meta,
}

impl Object for Namespace {
    const KIND: Kind = Kind::new("v1", "Namespace", "namespaces");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

/// The in-tree plugin whose volumes Kubernetes hands to `driver` (CSI migration).
pub fn in_tree_plugin(driver: &str) -> Option<&'static str> {
    Some(match driver {
        "ebs.csi.aws.com" => "kubernetes.io/aws-ebs",
        "pd.csi.storage.gke.io" => "kubernetes.io/gce-pd",
        "disk.csi.azure.com" => "kubernetes.io/azure-disk",
        "file.csi.azure.com" => "kubernetes.io/azure-file",
        "cinder.csi.openstack.org" => "kubernetes.io/cinder",
        "csi.vsphere.vmware.com" => "kubernetes.io/vsphere-volume",
        "pxd.portworx.com" => "kubernetes.io/portworx-volume",
        _ => return None,
    })
}

/// Set by Kubernetes on an in-tree claim or PV that a CSI driver now serves.
pub const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";
