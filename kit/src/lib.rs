//! A real Kubernetes control plane on loopback and a scriptable CSI driver, for the demo, the tests and the benchmarks.
//!
//! Start with [`Rig`]: it gives one driver, namespace, class and service account on a [`ControlPlane`], and launches
//! sidecars against them. Faults go in through [`Driver::on`] and [`Proxy::on`]. None of this is in the sidecar's binary.

mod account;
mod debian;
mod drafts;
pub mod driver;
mod etcd;
mod objects;
mod plane;
pub mod plugins;
mod process;
pub mod proxy;
mod rig;
mod script;
mod sidecar;
pub mod tools;
mod wait;
mod waiters;

use std::path::Path;

pub use drafts::{Draft, merge};
pub use driver::Driver;
pub use etcd::Etcd;
pub use objects::{Object, Scope};
pub use plane::{ControlPlane, PlaneOptions};
pub use process::{Process, free_port, output_of};
pub use proxy::Proxy;
pub use rig::{POLICY_CONFIGMAP, Rig, Setup};
pub use script::Rule;
pub use sidecar::{Launch, Metrics, Sidecar};
pub use wait::{PATIENCE, eventually, eventually_within, in_parallel, throughout, until};

/// The CSI messages.
pub mod csi {
    include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
}

/// The root of the source tree that this kit was built from.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the kit is a folder of the workspace")
}
