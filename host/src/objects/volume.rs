//! PersistentVolumes.

use serde::Deserialize;

use super::{
    AccessMode, Index, Kind, MIGRATED_TO, Map, Meta, Object, ReclaimPolicy, SecretRef, Shared, Storage, Text,
    Timestamp, VolumeMode, in_tree_plugin,
};

pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
pub const PROVISIONER_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
pub const DELETION_SECRET_NAME: &str = "volume.kubernetes.io/provisioner-deletion-secret-name";
pub const DELETION_SECRET_NAMESPACE: &str = "volume.kubernetes.io/provisioner-deletion-secret-namespace";
/// The digest of the policy that made the volume.
pub const POLICY_ANNOTATION: &str = "sutler.io/policy";
/// `<time> <claim UID>`: when policy first put off deleting the volume that this claim released.
pub const DEFERRED_ANNOTATION: &str = "sutler.io/deferred";

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Volume {
    pub metadata: Meta,
    pub spec: VolumeSpec,
    pub status: VolumeStatus,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    pub access_modes: Shared<Vec<AccessMode>>,
    pub capacity: Storage,
    pub claim_ref: ClaimRef,
    pub csi: Option<CsiSource>,
    pub mount_options: Shared<Vec<String>>,
    pub node_affinity: Option<Shared<NodeAffinity>>,
    pub persistent_volume_reclaim_policy: Option<ReclaimPolicy>,
    pub storage_class_name: Shared<String>,
    pub volume_mode: VolumeMode,
}

/// Empty throughout for a volume that no claim holds.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct ClaimRef {
    pub namespace: Text,
    pub name: Text,
    pub uid: Text,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiSource {
    pub driver: Shared<String>,
    pub volume_handle: Text,
    pub fs_type: Shared<String>,
    pub read_only: bool,
    pub volume_attributes: Shared<Map>,
    pub controller_publish_secret_ref: Option<Shared<SecretRef>>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default)]
pub struct NodeAffinity {
    required: Option<NodeSelector>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Vec<SelectorTerm>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
struct SelectorTerm {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl NodeAffinity {
    /// Whether the volume can be reached from the node of this name and these labels.
    pub fn admits(&self, node: &str, labels: &Map) -> bool {
        let matches = |term: &SelectorTerm| {
            !(term.match_expressions.is_empty() && term.match_fields.is_empty())
                && term.match_expressions.iter().all(|r| r.holds(labels.get(&r.key).map(String::as_str)))
                && term.match_fields.iter().all(|r| r.holds(Some(node)))
        };
        self.required.as_ref().is_none_or(|selector| selector.node_selector_terms.iter().any(matches))
    }
}

impl Requirement {
    fn holds(&self, value: Option<&str>) -> bool {
        let listed = self.values.iter().any(|v| Some(v.as_str()) == value);
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator.as_str() {
            "In" => listed,
            "NotIn" => !listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order().is_some_and(|order| order.is_gt()),
            "Lt" => order().is_some_and(|order| order.is_lt()),
            _ => false,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct VolumeStatus {
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
pub enum Phase {
    Bound,
    Released,
    #[default]
    #[serde(other)]
    Other,
}

impl Volume {
    /// The volume's handle, if it belongs to `driver`.
    pub fn handle(&self, driver: &str) -> Option<&Text> {
        self.spec.csi.as_ref().filter(|csi| *csi.driver == driver).map(|csi| &csi.volume_handle)
    }

    /// Whether `driver`'s provisioner deletes this volume. Static volumes count.
    pub fn is_provisioned_by(&self, driver: &str) -> bool {
        let is_ours = |name: Option<&str>| name.is_some() && (name == Some(driver) || name == in_tree_plugin(driver));
        let migrated_to = self.metadata.annotation(MIGRATED_TO);
        match (self.metadata.annotation(PROVISIONED_BY), &self.spec.csi) {
            (None, Some(csi)) => *csi.driver == driver,
            (by, _) => is_ours(by) || is_ours(migrated_to),
        }
    }

    /// When deletion was first deferred. A mark from an earlier claim, since rescued, does not count.
    pub fn deferred_since(&self) -> Option<Timestamp> {
        let (time, claim) = self.metadata.annotation(DEFERRED_ANNOTATION)?.split_once(' ')?;
        time.parse().ok().filter(|_| claim == &*self.spec.claim_ref.uid)
    }
}

impl Object for Volume {
    const KIND: Kind = Kind::new("v1", "PersistentVolume", "persistentvolumes");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    /// Another driver's volume matters only while it is being bound to a claim, which then needs none of ours.
    fn trim(&mut self, driver: &str) -> bool {
        self.handle(driver).is_some()
            || self.is_provisioned_by(driver)
            || self.metadata.has_finalizer(&super::syntax::attacher_finalizer(driver))
            || self.status.phase == Phase::Other && !self.spec.claim_ref.uid.is_empty()
    }

    fn indexes(&self) -> [Option<(Index, &Text)>; 2] {
        let claim = Some(&self.spec.claim_ref.uid).filter(|uid| !uid.is_empty());
        [claim.map(|uid| (Index::ClaimUid, uid)), self.spec.csi.as_ref().map(|csi| (Index::Handle, &csi.volume_handle))]
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn node_affinity_follows_the_selector_rules() {
        let labels = Map::from([("zone".into(), "a".into()), ("rack".into(), "7".into())]);
        let rule = |key, operator, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
        for (terms, admitted) in [
            (json!([{"matchExpressions": [rule("zone", "In", &["a", "b"])]}]), true),
            (json!([{"matchExpressions": [rule("zone", "In", &["a"]), rule("rack", "Lt", &["7"])]}]), false),
            (
                json!([{"matchExpressions": [rule("x", "Exists", &[])]}, {"matchExpressions": [rule("rack", "Gt", &["6"])]}]),
                true,
            ),
            (json!([{"matchExpressions": [rule("x", "NotIn", &["a"]), rule("x", "DoesNotExist", &[])]}]), true),
            (json!([{"matchFields": [rule("metadata.name", "In", &["other"])]}]), false),
            (json!([{}]), false),
        ] {
            let affinity: NodeAffinity =
                serde_json::from_value(json!({"required": {"nodeSelectorTerms": terms}})).unwrap();
            assert_eq!(affinity.admits("node", &labels), admitted, "{terms}");
        }
    }
}
