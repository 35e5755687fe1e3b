//! Sutler: a CSI provisioner and attacher whose naming and provisioning policy is WebAssembly.
//!
//! The library exists for the `sutler` binary and its tests; it is not a stable interface.
//! `docs/architecture.md` is the map.

pub mod csi;
pub mod metrics;
pub mod objects;
pub mod plan;
pub mod policy;
