//! Write Sutler policy plugins in Rust.
//!
//! A plugin is a type that holds its settings. Implement [`Plugin`] for it, name it in [`export!`],
//! and make the component with `sutler build`.
//!
//! ```
//! use serde::Deserialize;
//! use sutler_sdk::{Plan, Plugin, Refusal, Request};
//!
//! #[derive(Deserialize)]
//! #[serde(deny_unknown_fields)]
//! struct CostCentre {
//!     label: String,
//! }
//!
//! impl Plugin for CostCentre {
//!     fn provision(&self, request: &Request, plan: &mut Plan) -> Result<(), Refusal> {
//!         let Some(centre) = request.namespace.labels.get(&self.label) else {
//!             return Err(Refusal::deny(format!("label the namespace with {}", self.label)));
//!         };
//!         plan.labels.insert("cost-centre".into(), centre.clone());
//!         Ok(())
//!     }
//! }
//!
//! sutler_sdk::export!(CostCentre);
//!
//! // Tests run natively, with no Wasm toolchain.
//! use sutler_sdk::testing::{self, json};
//!
//! let plugin: CostCentre = testing::load(json!({"label": "team"})).unwrap();
//! let mut request = testing::request("shop", "data");
//! assert!(testing::provision(&plugin, &request).is_err());
//!
//! request.namespace.labels.insert("team".into(), "web".into());
//! assert_eq!(testing::provision(&plugin, &request).unwrap().labels["cost-centre"], "web");
//! ```
//!
//! Each call runs in a fresh instance with no network, files, clock or randomness. A panic fails
//! only that call, and its message appears in an event on the claim or the PV.
#![warn(missing_docs)]

#[cfg(target_family = "wasm")]
#[doc(hidden)]
pub mod guest;
mod lazy;
mod provision;
mod reclaim;
mod settings;
pub mod testing;

pub use lazy::Lazy;
pub use provision::{Claim, DataSource, FINAL_NAME, Metadata, Node, Plan, Refusal, Request, SecretRef};
pub use reclaim::{ClaimRef, Deletion, Reclaim, Volume};
pub use settings::{Grant, Grants, Invalid};

/// Labels, annotations, parameters or one topology segment.
pub type Map = std::collections::BTreeMap<String, String>;

/// A policy plugin. The type is deserialized from the plugin's `settings` in `policy.yaml`.
///
/// Every method is optional, and by default changes nothing.
pub trait Plugin: serde::de::DeserializeOwned {
    /// Checks what the settings' types cannot. It runs when a policy is loaded, and an error
    /// rejects that policy.
    ///
    /// ```
    /// # use sutler_sdk::{Grants, Invalid, Plugin, testing::{self, json}};
    /// #[derive(Debug, serde::Deserialize)]
    /// struct Step {
    ///     bytes: u64,
    /// }
    ///
    /// impl Plugin for Step {
    ///     fn check(&self, _: &Grants) -> Result<(), Invalid> {
    ///         if self.bytes == 0 {
    ///             return Err(Invalid::new("bytes", "must be above zero"));
    ///         }
    ///         Ok(())
    ///     }
    /// }
    ///
    /// assert_eq!(testing::load::<Step>(json!({"bytes": 0})).unwrap_err().key, "bytes");
    /// assert_eq!(testing::load::<Step>(json!({"bytes": "many"})).unwrap_err().key, "bytes");
    /// ```
    fn check(&self, grants: &Grants) -> Result<(), Invalid> {
        let _ = grants;
        Ok(())
    }

    /// Changes the plan for a claim's volume, or refuses the claim.
    fn provision(&self, request: &Request, plan: &mut Plan) -> Result<(), Refusal> {
        let _ = (request, plan);
        Ok(())
    }

    /// Decides whether a released volume is deleted.
    ///
    /// ```
    /// # use sutler_sdk::{Deletion, Plugin, Reclaim, testing};
    /// # use std::time::Duration;
    /// #[derive(serde::Deserialize)]
    /// struct OneHour {}
    ///
    /// impl Plugin for OneHour {
    ///     fn reclaim(&self, deletion: &Deletion) -> Reclaim {
    ///         match Duration::from_secs(3600).saturating_sub(deletion.deferred_for()) {
    ///             Duration::ZERO => Reclaim::Delete,
    ///             left => Reclaim::defer("volumes are kept for an hour", left),
    ///         }
    ///     }
    /// }
    ///
    /// let mut deletion = testing::deletion("shop", "data");
    /// assert!(matches!(OneHour {}.reclaim(&deletion), Reclaim::Defer { .. }));
    /// deletion.deferred_since = Some(deletion.now - 3600);
    /// assert_eq!(OneHour {}.reclaim(&deletion), Reclaim::Delete);
    /// ```
    fn reclaim(&self, deletion: &Deletion) -> Reclaim {
        let _ = deletion;
        Reclaim::Delete
    }
}

/// Writes a line to the sidecar's log, or to standard error in a native test.
///
/// ```
/// sutler_sdk::log(&format!("rounded up to {} GiB", 4));
/// ```
pub fn log(message: &str) {
    #[cfg(target_family = "wasm")]
    guest::log(message);
    #[cfg(not(target_family = "wasm"))]
    eprintln!("{message}");
}

/// Makes a [`Plugin`] the one that this crate's component runs. Use it once, in a `cdylib`.
// Every hook is exported, so that a method which an author wrote can never be silently left out.
#[macro_export]
macro_rules! export {
    ($plugin:ty) => {
        #[allow(unsafe_code)]
        const _: () = {
            $crate::__export!($plugin);
        };
    };
}

#[cfg(target_family = "wasm")]
#[doc(hidden)]
#[macro_export]
macro_rules! __export {
    ($plugin:ty) => {
        type SutlerExports = $crate::guest::Exports<$plugin>;
        $crate::guest::bindings::export_hooks!(SutlerExports with_types_in $crate::guest::bindings);
    };
}

// A native build exports nothing, but still has the type checked and counted as used.
#[cfg(not(target_family = "wasm"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __export {
    ($plugin:ty) => {
        let _ = $crate::testing::provision::<$plugin>;
    };
}
