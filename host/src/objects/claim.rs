//! PersistentVolumeClaims.

use serde::Deserialize;

use super::{AccessMode, Index, Kind, MIGRATED_TO, Meta, Object, Text, VolumeMode, in_tree_plugin, quantity::Bytes};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const CLONE_FINALIZER: &str = "provisioner.storage.kubernetes.io/cloning-protection";

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Claim {
    pub metadata: Meta,
    pub spec: ClaimSpec,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    pub access_modes: Vec<AccessMode>,
    pub resources: Resources,
    pub storage_class_name: Text,
    pub volume_attributes_class_name: Text,
    pub volume_mode: VolumeMode,
    pub volume_name: Text,
    pub selector: Option<serde::de::IgnoredAny>,
    pub data_source: Option<Box<DataSource>>,
    pub data_source_ref: Option<Box<DataSource>>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Resources {
    pub requests: Storage,
    pub limits: Storage,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Storage {
    pub storage: Option<Bytes>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct DataSource {
    pub api_group: Option<String>,
    pub kind: String,
    pub name: Text,
    /// Empty for the claim's own namespace.
    pub namespace: Text,
}

impl Claim {
    pub fn class_name(&self) -> &str {
        self.metadata.annotation("volume.beta.kubernetes.io/storage-class").unwrap_or(&self.spec.storage_class_name)
    }

    pub fn selected_node(&self) -> Option<&str> {
        let annotation = |key| self.metadata.annotation(key);
        annotation(SELECTED_NODE)
            .or_else(|| annotation("volume.alpha.kubernetes.io/selected-node"))
            .filter(|node| !node.is_empty())
    }

    pub fn requested_bytes(&self) -> i64 {
        self.spec.resources.requests.storage.map_or(0, |bytes| bytes.0)
    }

    pub fn limit_bytes(&self) -> Option<i64> {
        self.spec.resources.limits.storage.map(|bytes| bytes.0)
    }

    pub fn source(&self) -> Option<&DataSource> {
        self.spec.data_source.as_deref().or(self.spec.data_source_ref.as_deref())
    }

    /// The namespace that holds `source`.
    pub fn namespace_of<'a>(&'a self, source: &'a DataSource) -> &'a Text {
        if source.namespace.is_empty() { &self.metadata.namespace } else { &source.namespace }
    }

    /// Whether Kubernetes has asked `driver` to provision this claim.
    pub fn is_for(&self, driver: &str) -> bool {
        let annotation = |key| self.metadata.annotation(key);
        let asked = annotation("volume.kubernetes.io/storage-provisioner")
            .or_else(|| annotation("volume.beta.kubernetes.io/storage-provisioner"));
        asked == Some(driver)
            || asked.is_some() && asked == in_tree_plugin(driver) && annotation(MIGRATED_TO) == Some(driver)
    }

    pub fn is_unbound(&self) -> bool {
        self.spec.volume_name.is_empty()
    }
}

impl std::fmt::Display for Claim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.metadata.namespace, self.metadata.name)
    }
}

impl Object for Claim {
    const KIND: Kind = Kind::new("v1", "PersistentVolumeClaim", "persistentvolumeclaims");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    /// A claim that is deleted and made again is another claim.
    fn key(&self) -> &Text {
        &self.metadata.uid
    }

    /// A bound claim needs nothing more, unless it is protected as the source of a clone.
    fn trim(&mut self, driver: &str) -> bool {
        if self.is_unbound() { self.is_for(driver) } else { self.metadata.has_finalizer(CLONE_FINALIZER) }
    }

    fn indexes(&self) -> [Option<(Index, &Text)>; 2] {
        [self.source().map(|source| (Index::Source, &source.name)), None]
    }
}
