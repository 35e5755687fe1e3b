//! What the `reclaim` hook reads and answers.

use std::time::Duration;

use crate::Map;

/// What is known about a volume that is about to be deleted.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Deletion {
    /// The released PV.
    pub volume: Volume,
    /// When this deletion was first deferred, in seconds since the Unix epoch. It is kept on the
    /// PV, so it outlasts restarts.
    pub deferred_since: Option<u64>,
    /// The time, in seconds since the Unix epoch.
    pub now: u64,
}

impl Deletion {
    /// How long this deletion has been deferred; zero when it is first asked about.
    pub fn deferred_for(&self) -> Duration {
        Duration::from_secs(self.deferred_since.map_or(0, |since| self.now.saturating_sub(since)))
    }
}

/// A released PersistentVolume.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Volume {
    /// Its name.
    pub name: String,
    /// The CSI driver's name.
    pub driver: String,
    /// The driver's ID for the volume.
    pub handle: String,
    /// The StorageClass's name, or empty.
    pub class: String,
    /// The capacity, in bytes.
    pub size: u64,
    /// Its labels.
    pub labels: Map,
    /// Its annotations.
    pub annotations: Map,
    /// The CSI volume attributes.
    pub attributes: Map,
    /// The claim that it was bound to.
    pub claim: ClaimRef,
}

/// A claim that no longer exists.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ClaimRef {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
}

/// What becomes of a released volume.
#[derive(Clone, Debug, PartialEq)]
pub enum Reclaim {
    /// It is deleted, unless another plugin objects.
    Delete,
    /// Its PV is set to Retain, for the reason given.
    Keep(String),
    /// Its PV is marked, and the plugin is asked again later.
    Defer {
        /// What is being waited for.
        reason: String,
        /// How long to wait, rounded up to a second.
        after: Duration,
    },
}

impl Reclaim {
    /// Keeps the volume. The reason is shown in an event on the PV.
    pub fn keep(reason: impl Into<String>) -> Self {
        Self::Keep(reason.into())
    }

    /// Asks to decide again after a while.
    pub fn defer(reason: impl Into<String>, after: Duration) -> Self {
        Self::Defer { reason: reason.into(), after }
    }
}
