//! The flags that are Sutler's own, or one role's.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;

use super::{go, variable, workers};
use crate::{
    lease::Role,
    plan::{Settings, topology::Mode},
};

#[derive(Debug, Args)]
pub struct OwnFlags {
    /// The stock sidecars to stand in for [default: provisioner, or attacher if the binary is called csi-attacher]
    #[arg(long, env = "SUTLER_ROLES", value_delimiter = ',')]
    pub roles: Vec<Role>,
    /// The ConfigMap that holds policy.yaml and its modules
    #[arg(long, env = "SUTLER_POLICY_CONFIGMAP", value_name = "[NAMESPACE/]NAME")]
    pub policy_configmap: Option<String>,
    /// A folder that holds the same files
    #[arg(long, env = "SUTLER_POLICY_DIR", value_name = "DIR", conflicts_with = "policy_configmap")]
    pub policy_dir: Option<PathBuf>,
    /// Take no new claims, and settle the journal, as before a rollback
    #[arg(long, env = "SUTLER_DRAIN")]
    pub drain: bool,
    /// Do not detach a volume that a healthy node still uses
    #[arg(long, env = "SUTLER_DETACH_GUARD", default_value_t = true)]
    pub detach_guard: bool,
    /// How long to hold a detach that Kubernetes itself asked for
    #[arg(long, env = "SUTLER_DETACH_HOLD_LIMIT", default_value = "2m", value_parser = go::duration, value_name = "TIME")]
    pub detach_hold_limit: Duration,
    /// How long to repeat an uncertain attach before detaching anyway
    #[arg(long, env = "SUTLER_ATTACH_SETTLE_LIMIT", default_value = "2m", value_parser = go::duration, value_name = "TIME")]
    pub attach_settle_limit: Duration,
    /// The attacher's --timeout, if it differs from the provisioner's
    #[arg(long, env = "SUTLER_ATTACHER_DEADLINE", value_parser = go::positive_duration, value_name = "TIME")]
    pub(super) attacher_deadline: Option<Duration>,
    /// The attacher's --worker-threads, likewise
    #[arg(long, env = "SUTLER_ATTACHER_WORKERS", value_parser = workers(), value_name = "N")]
    pub(super) attacher_workers: Option<usize>,
    /// The attacher's --default-fstype, likewise
    #[arg(long, env = "SUTLER_ATTACHER_FSTYPE", value_name = "TYPE")]
    pub(super) attacher_fstype: Option<String>,
}

#[derive(Debug, Args)]
pub struct ProvisionerFlags {
    #[command(flatten)]
    pub plan: Settings,
    #[command(flatten)]
    pub topology: Mode,
    /// Refuse to restore a snapshot into another volume mode, unless its content allows that
    #[arg(long, default_value_t = true)]
    pub prevent_volume_mode_conversion: bool,
    /// Workers that remove the finalizers of data sources
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub cloning_protection_threads: usize,
    /// How often to look for snapshot finalizers that were left behind; 0 never does
    #[arg(long, default_value = "5m", value_parser = go::duration, value_name = "TIME")]
    pub snapshot_orphan_sweep_interval: Duration,
    /// Publish CSIStorageCapacity objects in $NAMESPACE
    #[arg(long)]
    pub enable_capacity: bool,
    /// GetCapacity calls at once
    #[arg(long, default_value_t = 1, value_parser = workers(), value_name = "N")]
    pub capacity_threads: usize,
    /// How often to refresh all capacities
    #[arg(long, default_value = "1m", value_parser = go::positive_duration, value_name = "TIME")]
    pub capacity_poll_interval: Duration,
    /// Publish capacity for classes with immediate binding too
    #[arg(long)]
    pub capacity_for_immediate_binding: bool,
    /// The owner of capacity objects: -1 none, 0 the pod $POD_NAME, 1 its controller, and so on
    #[arg(long, default_value_t = 1, allow_negative_numbers = true, value_name = "LEVEL")]
    pub capacity_ownerref_level: i8,
    /// Requests a second for capacity objects [default: no limit]
    #[arg(long, default_value_t = 0., hide_default_value = true, allow_negative_numbers = true, value_name = "RATE")]
    pub kube_api_capacity_qps: f64,
    /// Requests that may run ahead of that rate
    #[arg(long, default_value_t = 5, value_name = "N")]
    pub kube_api_capacity_burst: u32,
    /// Run on each node, and serve only the node $NODE_NAME
    #[arg(long)]
    pub node_deployment: bool,
    /// Compete with the other nodes for claims with immediate binding
    #[arg(long, default_value_t = true)]
    pub node_deployment_immediate_binding: bool,
    /// The longest first wait before competing
    #[arg(long, default_value = "20s", value_parser = go::duration, value_name = "TIME")]
    pub node_deployment_base_delay: Duration,
    /// The longest wait before competing
    #[arg(long, default_value = "1m", value_parser = go::duration, value_name = "TIME")]
    pub node_deployment_max_delay: Duration,
    #[arg(skip)]
    node_name: Option<String>,
    #[arg(skip)]
    pub namespace: Option<String>,
    #[arg(skip)]
    pub pod_name: Option<String>,
}

impl ProvisionerFlags {
    pub(super) fn read_environment(&mut self) -> Result<()> {
        [self.node_name, self.namespace, self.pod_name] = ["NODE_NAME", "NAMESPACE", "POD_NAME"].map(variable);
        ensure!(!self.node_deployment || self.node_name.is_some(), "--node-deployment needs the variable NODE_NAME");
        ensure!(!self.enable_capacity || self.namespace.is_some(), "--enable-capacity needs the variable NAMESPACE");
        let has_owner = self.enable_capacity && self.capacity_ownerref_level >= 0;
        ensure!(!has_owner || self.pod_name.is_some(), "an owner for capacity objects needs the variable POD_NAME");
        Ok(())
    }

    /// This node, in a node deployment.
    pub fn local_node(&self) -> Option<&str> {
        self.node_name.as_deref().filter(|_| self.node_deployment)
    }
}

#[derive(Debug, Args)]
pub struct AttacherFlags {
    /// How often to compare attachments with the driver's ListVolumes
    #[arg(long, default_value = "1m", value_parser = go::positive_duration, value_name = "TIME")]
    pub reconcile_sync: Duration,
    /// The page size of ListVolumes; 0 leaves it to the driver
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub max_entries: i32,
}
