//! CSIStorageCapacities.

use serde::Deserialize;

use super::{Index, Kind, Map, Meta, Object, Text, quantity::Bytes};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageCapacity {
    pub metadata: OwnedMeta,
    storage_class_name: String,
    node_topology: Selector,
    pub capacity: Option<Bytes>,
    pub maximum_volume_size: Option<Bytes>,
    /// The class and the segment that the object is about.
    #[serde(skip)]
    pub subject: Text,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnedMeta {
    #[serde(flatten)]
    meta: Meta,
    owner_references: Vec<Meta>,
}

impl std::ops::Deref for OwnedMeta {
    type Target = Meta;

    fn deref(&self) -> &Meta {
        &self.meta
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: Map,
}

impl StorageCapacity {
    pub fn subject(class: &str, segment: &Map) -> Text {
        format!("{class} {segment:?}").into()
    }

    /// The UIDs of the object's owners.
    pub fn owners(&self) -> impl Iterator<Item = &str> {
        self.metadata.owner_references.iter().map(|owner| &*owner.uid)
    }
}

impl Object for StorageCapacity {
    const KIND: Kind = Kind::new("storage.k8s.io/v1", "CSIStorageCapacity", "csistoragecapacities");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn trim(&mut self, _driver: &str) -> bool {
        self.subject = Self::subject(&self.storage_class_name, &std::mem::take(&mut self.node_topology).match_labels);
        true
    }

    fn indexes(&self) -> [Option<(Index, &Text)>; 2] {
        [Some((Index::Subject, &self.subject)), None]
    }
}
