//! What every end-to-end test imports: the kit, the Kubernetes kinds, and ways to run this build of Sutler.

pub use anyhow::Result;
pub use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
pub use kube::ResourceExt;
pub use sutler_kit::driver::Rpc;
pub use sutler_kit::{Launch, Rig};

/// The sidecar under test: this build, unless `SUTLER_UNDER_TEST` names another, such as a release build.
pub fn binary() -> String {
    std::env::var("SUTLER_UNDER_TEST").unwrap_or_else(|_| env!("CARGO_BIN_EXE_sutler").to_owned())
}

/// Sutler with default flags.
pub fn sutler(rig: &Rig) -> Launch {
    rig.sidecar(binary())
}
