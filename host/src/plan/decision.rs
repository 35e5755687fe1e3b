//! A decision: all that it takes to ask for a volume and to write its PV, with or without the claim.
//!
//! The journal stores these, so the serialised form is a released format: add fields only with a default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{SecretUse, topology::Topology};
use crate::{
    csi::{
        self,
        proto::{self, volume_content_source as content},
    },
    objects::{
        AccessMode, Claim, DELETION_SECRET_NAME, DELETION_SECRET_NAMESPACE, Map, POLICY_ANNOTATION, PROVISIONED_BY,
        PROVISIONER_FINALIZER, ReclaimPolicy, SecretRef, Text, Version, VolumeMode, quantity::Bytes,
    },
};

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Decision {
    pub name: String,
    /// The name is not tied to the claim, so the volume may hold data from before it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exact: bool,
    pub size: i64,
    pub access_modes: Vec<AccessMode>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub volume_mode: VolumeMode,
    #[serde(default, skip_serializing_if = "is_default")]
    pub fs_type: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_options: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mutable_parameters: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub attributes_class: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<Source>,
    /// The journal stores this beside the decision, since many decisions share one.
    #[serde(skip)]
    pub topology: Option<Topology>,
    /// The node that the scheduler chose, or empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<SecretUse, SecretRef>,
    pub class: String,
    pub reclaim_policy: ReclaimPolicy,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: Map,
    /// The digest of the policy that decided, or empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub policy: String,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What a new volume is filled from.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
pub struct Source {
    pub kind: SourceKind,
    pub namespace: Text,
    pub name: Text,
    pub handle: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq)]
pub enum SourceKind {
    VolumeSnapshot,
    PersistentVolumeClaim,
}

/// What a PV's `claimRef` needs.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ClaimId {
    pub namespace: Text,
    pub name: Text,
    pub uid: Text,
    pub resource_version: Version,
}

impl From<&Claim> for ClaimId {
    fn from(claim: &Claim) -> Self {
        let meta = &claim.metadata;
        Self {
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
            uid: meta.uid.clone(),
            resource_version: meta.resource_version,
        }
    }
}

impl std::fmt::Display for ClaimId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl Decision {
    /// The request, less the secret's values. `multi_writer` is the driver's `SINGLE_NODE_MULTI_WRITER`.
    pub fn request(&self, multi_writer: bool) -> proto::CreateVolumeRequest {
        let capability =
            |mode| csi::capability(mode, multi_writer, self.volume_mode, &self.fs_type, &self.mount_options);
        let source = |source: &Source| match (source.kind, source.handle.clone()) {
            (SourceKind::VolumeSnapshot, snapshot_id) => {
                content::Type::Snapshot(content::SnapshotSource { snapshot_id })
            }
            (SourceKind::PersistentVolumeClaim, volume_id) => {
                content::Type::Volume(content::VolumeSource { volume_id })
            }
        };
        proto::CreateVolumeRequest {
            name: self.name.clone(),
            capacity_range: Some(proto::CapacityRange { required_bytes: self.size, limit_bytes: 0 }),
            volume_capabilities: self.access_modes.iter().copied().map(capability).collect(),
            parameters: self.parameters.clone(),
            secrets: Map::new(),
            volume_content_source: self.source.as_ref().map(|s| proto::VolumeContentSource { r#type: Some(source(s)) }),
            accessibility_requirements: self.topology.as_ref().map(Topology::encode),
            mutable_parameters: self.mutable_parameters.clone(),
        }
    }

    /// Why the driver's volume is not what was asked for, if it is not.
    pub fn defect(&self, volume: &proto::Volume) -> Option<String> {
        if volume.capacity_bytes != 0 && volume.capacity_bytes < self.size {
            Some(format!("the driver made {} bytes, less than the {} asked for", volume.capacity_bytes, self.size))
        } else if self.source.is_some() && volume.content_source.is_none() {
            Some("the driver made a volume without the content source asked for".into())
        } else {
            None
        }
    }

    /// The PV for the volume that the driver made. `identity` names this run of the provisioner.
    pub fn persistent_volume(&self, claim: &ClaimId, driver: &str, identity: &str, volume: &proto::Volume) -> Value {
        let mut annotations = self.annotations.clone();
        let mut annotate = |key: &str, value: &str| annotations.insert(key.into(), value.into());
        annotate(PROVISIONED_BY, driver);
        let deletion = self.secrets.get(&SecretUse::Provisioner).cloned().unwrap_or_default();
        annotate(DELETION_SECRET_NAME, &deletion.name);
        annotate(DELETION_SECRET_NAMESPACE, &deletion.namespace);
        if let Some(secret) = self.secrets.get(&SecretUse::ControllerModify) {
            annotate("volume.kubernetes.io/controller-modify-secret-name", &secret.name);
            annotate("volume.kubernetes.io/controller-modify-secret-namespace", &secret.namespace);
        }
        if !self.policy.is_empty() {
            annotate(POLICY_ANNOTATION, &self.policy);
        }

        let mut attributes = Map::from([("storage.kubernetes.io/csiProvisionerIdentity".into(), identity.into())]);
        attributes.extend(volume.volume_context.clone());
        let mut csi = json!({"driver": driver, "volumeHandle": volume.volume_id, "volumeAttributes": attributes});
        if self.volume_mode == VolumeMode::Filesystem && !self.fs_type.is_empty() {
            csi["fsType"] = json!(self.fs_type);
        }
        if self.read_only {
            csi["readOnly"] = json!(true);
        }
        for (secret, field) in [
            (SecretUse::ControllerPublish, "controllerPublishSecretRef"),
            (SecretUse::NodeStage, "nodeStageSecretRef"),
            (SecretUse::NodePublish, "nodePublishSecretRef"),
            (SecretUse::ControllerExpand, "controllerExpandSecretRef"),
            (SecretUse::NodeExpand, "nodeExpandSecretRef"),
        ] {
            if let Some(reference) = self.secrets.get(&secret) {
                csi[field] = json!(reference);
            }
        }

        let mut pv = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": self.name, "annotations": annotations, "finalizers": [PROVISIONER_FINALIZER]},
            "spec": {
                "accessModes": self.access_modes,
                "capacity": {"storage": Bytes(if volume.capacity_bytes > 0 { volume.capacity_bytes } else { self.size })},
                "claimRef": claim,
                "persistentVolumeReclaimPolicy": self.reclaim_policy,
                "storageClassName": self.class,
                "volumeMode": self.volume_mode,
            },
        });
        if !self.labels.is_empty() {
            pv["metadata"]["labels"] = json!(self.labels);
        }
        let spec = &mut pv["spec"];
        spec["csi"] = csi;
        spec["claimRef"]["apiVersion"] = json!("v1");
        spec["claimRef"]["kind"] = json!("PersistentVolumeClaim");
        if !self.mount_options.is_empty() {
            spec["mountOptions"] = json!(self.mount_options);
        }
        if !self.attributes_class.is_empty() {
            spec["volumeAttributesClassName"] = json!(self.attributes_class);
        }
        let rule = |(key, value)| json!({"key": key, "operator": "In", "values": [value]});
        let terms: Vec<Value> = (volume.accessible_topology.iter().filter(|topology| !topology.segments.is_empty()))
            .map(|topology| json!({"matchExpressions": topology.segments.iter().map(rule).collect::<Vec<_>>()}))
            .collect();
        if !terms.is_empty() {
            spec["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": terms}});
        }
        pv
    }
}
