//! StorageClasses and VolumeAttributesClasses.

use serde::Deserialize;

use super::{Kind, Map, Meta, Object, ReclaimPolicy};

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Class {
    pub metadata: Meta,
    pub provisioner: String,
    pub parameters: Map,
    pub reclaim_policy: Option<ReclaimPolicy>,
    pub mount_options: Vec<String>,
    pub volume_binding_mode: BindingMode,
    pub allowed_topologies: Vec<AllowedTerm>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
pub enum BindingMode {
    #[default]
    Immediate,
    WaitForFirstConsumer,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct AllowedTerm {
    pub match_label_expressions: Vec<AllowedValues>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct AllowedValues {
    pub key: String,
    pub values: Vec<String>,
}

impl Object for Class {
    const KIND: Kind = Kind::new("storage.k8s.io/v1", "StorageClass", "storageclasses");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttributesClass {
    pub metadata: Meta,
    pub driver_name: String,
    pub parameters: Map,
}

impl Object for AttributesClass {
    const KIND: Kind = Kind::new("storage.k8s.io/v1", "VolumeAttributesClass", "volumeattributesclasses");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}
