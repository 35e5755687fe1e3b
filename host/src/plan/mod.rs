//! Deciding what volume a claim gets. Nothing here waits, reads a clock or does I/O, so the sidecar and the
//! command-line tools reach the same decision.
//!
//! ```text
//! Request -> Plan::stock -> plugins, each followed by `check` -> Plan::decide -> Decision -> CSI request, PV
//! ```

mod check;
mod decision;
mod name;
pub mod secrets;
mod stock;
pub mod topology;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use check::{Grants, check};
pub use decision::{ClaimId, Decision, Source, SourceKind};
pub use name::Name;
pub use secrets::SecretUse;
pub use stock::Settings;
use topology::{Order, Topology};

use crate::objects::{Claim, Class, Map, Namespace, Node, ReclaimPolicy, SecretRef, Text, Timestamp, Volume};

/// All that the `provision` hook may read.
#[derive(Clone, Debug)]
pub struct Request {
    pub driver: Text,
    pub claim: Arc<Claim>,
    pub namespace: Arc<Namespace>,
    pub class: Arc<Class>,
    /// The node that the scheduler chose, if it has.
    pub node: Option<Arc<Node>>,
    pub mutable_parameters: Map,
    /// As the stock provisioner would send it.
    pub topology: Option<Topology>,
    pub now: Timestamp,
}

/// All that the `reclaim` hook may read.
#[derive(Clone, Debug)]
pub struct Reclaim {
    pub driver: Text,
    pub volume: Arc<Volume>,
    pub now: Timestamp,
}

/// All that the `provision` hook may change.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub name: Name,
    pub parameters: Map,
    pub size: i64,
    pub fs_type: String,
    pub mount_options: Vec<String>,
    /// Positions in the request's requisite topology, best first.
    pub preferred: Order,
    pub labels: Map,
    pub annotations: Map,
    pub reclaim_policy: ReclaimPolicy,
    /// Still templates: `${pv.name}` is not known until the name is.
    pub secrets: BTreeMap<SecretUse, SecretRef>,
}

/// Why policy did not let a volume be created or deleted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// An answer: the claim is denied, or the volume is to be kept.
    #[error("plugin {plugin}: {reason}")]
    Denied { plugin: String, reason: String },
    /// An answer: ask again later.
    #[error("plugin {plugin}: {reason}")]
    Deferred { plugin: String, reason: String, after: Duration },
    /// No answer: the plugin trapped, passed a limit or left an illegal plan.
    #[error("plugin {plugin} failed: {cause}")]
    Fault { plugin: String, cause: String },
}

#[cfg(test)]
pub(crate) mod fixtures {
    use serde_json::{Value, json};

    use super::*;

    pub const UID: &str = "0b5d4f0e-5b0c-4c52-9d0e-6f7f3c1d2a9b";

    /// Claim `shop/data`, 1Gi with a limit of 4Gi, of a class with these parameters.
    pub fn request(parameters: Value) -> Request {
        let claim = json!({
            "metadata": {"namespace": "shop", "name": "data", "uid": UID, "annotations": {"team/key": "gold"}},
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": "1Gi"}, "limits": {"storage": "4Gi"}},
            },
        });
        let class = json!({"metadata": {"name": "fast"}, "provisioner": "disk.example.com", "parameters": parameters});
        Request {
            driver: "disk.example.com".into(),
            claim: serde_json::from_value(claim).unwrap(),
            namespace: Arc::default(),
            class: serde_json::from_value(class).unwrap(),
            node: None,
            mutable_parameters: Map::new(),
            topology: None,
            now: Timestamp::UNIX_EPOCH,
        }
    }

    pub fn decision() -> Decision {
        let (request, settings) = (request(json!({})), Settings::default());
        Plan::stock(&request, &settings).unwrap().decide(&request, &settings).unwrap()
    }
}
