//! Sutler: a CSI provisioner and attacher whose naming and provisioning policy is WebAssembly.
//!
//! The library exists for the `sutler` binary and its tests; it is not a stable interface.
//! `docs/architecture.md` is the map.

mod attacher;
pub mod cli;
mod cluster;
pub mod csi;
pub mod flags;
mod journal;
mod lease;
pub mod metrics;
pub mod objects;
pub mod plan;
pub mod policy;
pub mod provisioner;
mod queue;
pub mod sidecar;
