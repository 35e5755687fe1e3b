//! Run a plugin in an ordinary `cargo test`.
//!
//! These call the plugin alone. `sutler test` runs the built component with the host's own checks.

pub use serde_json::json;

use crate::{Deletion, Grant, Grants, Invalid, Plan, Plugin, Refusal, Request, settings};

const DRIVER: &str = "csi.example.com";
const CLASS: &str = "standard";
const UID: &str = "6f1c1f0e-8a5b-4c57-9d0a-3b1f6e2d7c44";
const SIZE: u64 = 1 << 30;
const NOW: u64 = 1_800_000_000;

/// Reads and checks settings as the host does at load, with every grant given.
pub fn load<P: Plugin>(settings: serde_json::Value) -> Result<P, Invalid> {
    load_with(settings, &Grant::ALL)
}

/// Like [`load`], with only the grants listed.
pub fn load_with<P: Plugin>(settings: serde_json::Value, grants: &[Grant]) -> Result<P, Invalid> {
    let plugin: P = settings::parse(&settings.to_string())?;
    plugin.check(&Grants(grants.to_vec()))?;
    Ok(plugin)
}

/// A request for 1 GiB, `ReadWriteOnce`, of the class `standard`. Change its fields as the test needs.
pub fn request(namespace: &str, claim: &str) -> Request {
    let mut request = Request { driver: DRIVER.to_owned().into(), now: NOW, ..Request::default() };
    request.claim.namespace = namespace.into();
    request.claim.name = claim.into();
    request.claim.uid = UID.into();
    request.claim.access_modes = vec!["ReadWriteOnce".into()];
    request.claim.requested = SIZE;
    request.namespace.name = namespace.into();
    request.class.name = CLASS.into();
    request
}

/// The plan that the first plugin of a policy is given, for a class with no parameters.
pub fn plan(request: &Request) -> Plan {
    Plan {
        name: format!("pvc-{}", request.claim.uid),
        size: request.claim.requested,
        preferred_topology: request.requisite_topology.to_vec().into(),
        ..Plan::default()
    }
}

/// Runs the `provision` hook on [`plan`] and returns what it left.
pub fn provision<P: Plugin>(plugin: &P, request: &Request) -> Result<Plan, Refusal> {
    let mut plan = plan(request);
    plugin.provision(request, &mut plan)?;
    Ok(plan)
}

/// The deletion of the volume that [`request`] would have got, asked about for the first time.
pub fn deletion(namespace: &str, claim: &str) -> Deletion {
    let mut deletion = Deletion { now: NOW, ..Deletion::default() };
    let volume = &mut deletion.volume;
    volume.name = format!("pvc-{UID}");
    volume.driver = DRIVER.into();
    volume.handle = "vol-1".into();
    volume.class = CLASS.into();
    volume.size = SIZE;
    volume.claim.namespace = namespace.into();
    volume.claim.name = claim.into();
    volume.claim.uid = UID.into();
    deletion
}
