//! Leadership: who may act in a role, and until when.

mod checkpoint;
mod elector;
mod proof;

use std::{sync::Arc, time::Instant};

pub use checkpoint::Checkpoint;
pub use elector::{Elector, Timing};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::objects::syntax::sanitize;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Role {
    Provisioner,
    Attacher,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Provisioner => "provisioner",
            Self::Attacher => "attacher",
        }
    }

    /// The stock sidecar's Lease, so that stock and Sutler replicas exclude each other.
    pub fn lease_name(self, driver: &str) -> String {
        match self {
            Self::Provisioner => sanitize(driver),
            Self::Attacher => sanitize(&format!("external-attacher-leader-{driver}")),
        }
    }
}

/// This process among all that ever ran: two on one host, or two lives of one container, differ by the token.
#[derive(Clone)]
pub struct Identity {
    pub name: String,
    pub token: String,
}

impl Identity {
    pub fn new() -> Self {
        let pod = std::env::var("POD_NAME").ok().filter(|name| !name.is_empty());
        let pod = pod.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into());
        let token = random_token();
        Self { name: format!("{pod}_{token}"), token }
    }
}

impl Default for Identity {
    fn default() -> Self {
        Self::new()
    }
}

/// 64 bits that come from the operating system, by way of the standard library's hash keys.
pub fn random_token() -> String {
    use std::hash::BuildHasher;
    format!("{:016x}", std::hash::RandomState::new().hash_one(()))
}

/// One unbroken stretch of leadership.
pub struct Term {
    /// `None` without an election.
    valid_until: Mutex<Option<Instant>>,
    /// Asks the role to start nothing new and to return.
    pub stopping: CancellationToken,
    /// The Lease can no longer be counted on.
    pub lost: CancellationToken,
    /// The role has stopped acting, so the Lease may be released.
    pub finished: CancellationToken,
}

impl Term {
    pub fn new(valid_until: Option<Instant>, shutdown: &CancellationToken) -> Arc<Self> {
        let (lost, finished) = (CancellationToken::new(), CancellationToken::new());
        Arc::new(Self { valid_until: Mutex::new(valid_until), stopping: shutdown.child_token(), lost, finished })
    }

    /// Read from the clock each time: a process that was paused learns of it here, before any timer has fired.
    pub fn is_valid(&self) -> bool {
        !self.lost.is_cancelled() && self.valid_until.lock().is_none_or(|until| Instant::now() < until)
    }
}
