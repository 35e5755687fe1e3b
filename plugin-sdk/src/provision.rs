//! What the `provision` hook reads, changes and answers.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::lazy::field;
use crate::{Lazy, Map};

/// Stands for the volume's final name in a parameter value that a plugin sets or changes.
///
/// A later plugin may rename the volume and the host appends a suffix, so [`Plan::name`] is not final.
///
/// ```
/// # let mut plan = sutler_sdk::Plan::default();
/// plan.parameters.insert("subDir".into(), format!("shop/{}", sutler_sdk::FINAL_NAME));
/// ```
pub const FINAL_NAME: &str = "${pv.name}";

/// What is known about a claim that waits for a volume.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// The claim.
    pub claim: Claim,
    /// The claim's Namespace.
    pub namespace: Lazy<Metadata, field::Namespace>,
    /// The claim's StorageClass. Its parameters and mount options are where the [`Plan`] starts.
    pub class: Lazy<Metadata, field::Class>,
    /// The chosen node, if the class waits for the first consumer.
    pub node: Lazy<Option<Node>, field::Node>,
    /// What the volume is filled from.
    pub data_source: Lazy<Option<DataSource>, field::DataSource>,
    /// The parameters of the claim's VolumeAttributesClass.
    pub mutable_parameters: Lazy<Map, field::MutableParameters>,
    /// The topology segments that the volume may be placed in. There can be thousands.
    pub requisite_topology: Lazy<Vec<Map>, field::RequisiteTopology>,
    /// The CSI driver's name.
    pub driver: Lazy<String, field::Driver>,
    /// The time, in seconds since the Unix epoch.
    pub now: u64,
}

/// A PersistentVolumeClaim. All of it but the namespace and the UID is the tenant's input.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Claim {
    /// The name of its Namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID, which differs when a claim is deleted and made again.
    pub uid: String,
    /// Its labels.
    pub labels: Map,
    /// Its annotations.
    pub annotations: Map,
    /// As Kubernetes spells them, such as `ReadWriteOnce`.
    pub access_modes: Vec<String>,
    /// Whether the volume mode is `Block`.
    pub block: bool,
    /// The storage request, in bytes.
    pub requested: u64,
    /// The storage limit, in bytes.
    pub limit: Option<u64>,
}

/// The name, labels and annotations of an object.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metadata {
    /// Its name.
    pub name: String,
    /// Its labels.
    pub labels: Map,
    /// Its annotations.
    pub annotations: Map,
}

/// The node that the scheduler chose for the claim's first pod.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Node {
    /// Its name.
    pub name: String,
    /// Its labels.
    pub labels: Map,
}

/// The snapshot or claim that a volume is filled from.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DataSource {
    /// `VolumeSnapshot` or `PersistentVolumeClaim`.
    pub kind: String,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

/// Where a Secret is. No plugin sees what it holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SecretRef {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

/// The volume to be made, as the plugin before left it. The host checks it when the hook returns.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The name of the volume and its PV: lower-case letters, digits, `-` and `.`.
    ///
    /// Unless it is exact or holds the claim's whole UID, the host cuts it to fit 128 bytes and
    /// appends a dash and 8 characters derived from that UID.
    pub name: String,
    /// Whether the name is used as it is. Needs [`ExactNames`](crate::Grant::ExactNames), and makes the PV Retain.
    pub exact_name: bool,
    /// The driver's parameters; see also [`FINAL_NAME`]. Keys under `csi.storage.k8s.io/` are reserved.
    pub parameters: Lazy<Map, field::Parameters>,
    /// The size in bytes: at least the claim's request and at most its limit.
    pub size: u64,
    /// The filesystem type. Empty leaves it to the driver.
    pub fs_type: Lazy<String, field::FsType>,
    /// The mount options.
    pub mount_options: Lazy<Vec<String>, field::MountOptions>,
    /// Requisite segments, best first. The chosen node must still be served.
    pub preferred_topology: Lazy<Vec<Map>, field::PreferredTopology>,
    /// The PV's labels.
    pub labels: Lazy<Map, field::Labels>,
    /// The PV's annotations.
    pub annotations: Lazy<Map, field::Annotations>,
    /// Secret references by purpose: `provisioner`, `controller-publish`, `controller-expand`,
    /// `controller-modify`, `node-stage`, `node-publish` or `node-expand`. Changing them needs
    /// [`Secrets`](crate::Grant::Secrets).
    pub secrets: Lazy<BTreeMap<String, SecretRef>, field::Secrets>,
    /// Whether the reclaim policy is Retain. Changing it needs [`ReclaimPolicy`](crate::Grant::ReclaimPolicy).
    pub retain: bool,
}

/// Why a claim gets no volume for now. Changes to the plan are dropped.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// The claim stays Pending until it, its Namespace, its class or the policy changes.
    Deny(String),
    /// The plugin is asked again later.
    Defer {
        /// What is being waited for.
        reason: String,
        /// How long to wait, rounded up to a second.
        after: Duration,
    },
}

impl Refusal {
    /// Denies the claim. The tenant reads the reason in an event, so say what to change.
    pub fn deny(reason: impl Into<String>) -> Self {
        Self::Deny(reason.into())
    }

    /// Asks to decide again after a while.
    pub fn defer(reason: impl Into<String>, after: Duration) -> Self {
        Self::Defer { reason: reason.into(), after }
    }
}
