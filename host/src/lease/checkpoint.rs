//! How far a leader has got with the cluster's history. It rides on the Lease's renewals, so it costs no write.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use parking_lot::Mutex;

use crate::objects::Version;

/// `<resource version> <holder>`.
const ANNOTATION: &str = "sutler.io/checkpoint";

/// A resource version up to which nothing is left to do, if one is known.
#[derive(Clone, Default)]
pub struct Checkpoint(Arc<Mutex<Option<Version>>>);

impl Checkpoint {
    pub fn get(&self) -> Option<Version> {
        *self.0.lock()
    }

    pub fn set(&self, version: Option<Version>) {
        *self.0.lock() = version;
    }

    /// The checkpoint of the Lease's last holder. A stock sidecar keeps none, and leaves its predecessor's in place.
    pub fn on(lease: &Lease) -> Option<Version> {
        let (version, signer) = lease.metadata.annotations.as_ref()?.get(ANNOTATION)?.split_once(' ')?;
        let holder = lease.spec.as_ref()?.holder_identity.as_deref().unwrap_or_default();
        version.parse().ok().map(Version).filter(|_| holder.is_empty() || holder == signer)
    }

    pub(super) fn sign(&self, lease: &mut Lease, holder: &str) {
        if let Some(version) = self.get() {
            lease.metadata.annotations.get_or_insert_default().insert(ANNOTATION.into(), format!("{version} {holder}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_last_holders_checkpoint_counts() {
        for (mark, holder, version) in
            [("7 a", "a", Some(7)), ("7 a", "", Some(7)), ("7 a", "stock", None), ("x a", "a", None), ("", "", None)]
        {
            let lease = json!({"metadata": {"annotations": {ANNOTATION: mark}}, "spec": {"holderIdentity": holder}});
            assert_eq!(Checkpoint::on(&serde_json::from_value(lease).unwrap()), version.map(Version), "{mark}");
        }
    }
}
