//! Policy: the plugins that `policy.yaml` lists, loaded as a whole and run in a sandbox.
//!
//! A [`Policy`] never changes, so no claim is decided by half of one and half of the next. Loading is async and
//! may take seconds. Running is synchronous and does no I/O.

mod chain;
mod compile;
mod config;
mod engine;
mod headroom;
mod imports;
mod keys;
mod load;
mod meter;
mod report;
mod sandbox;
mod source;
mod trace;
mod wasi;

use std::{path::PathBuf, sync::Arc};

pub use compile::{COMPILE_COMMAND, compile_child};
pub use config::{Entry, Grant, Limits, Mode, schema};
pub use engine::CONCURRENCY;
pub use load::{load, load_with};
pub use report::report;
pub use source::{Files, POLICY_FILE, paths, read_dir, text};
pub use trace::{Change, Hook, Step, Verdict};

/// Plugins that have compiled, linked and accepted their settings.
pub struct Policy {
    digest: String,
    plugins: Vec<Plugin>,
    paths: Vec<PathBuf>,
}

impl Policy {
    /// Identifies what the policy does. Comments, layout, file names and compression do not change it.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    pub fn is_empty(&self) -> bool {
        self.plugins.is_empty()
    }

    pub fn plugins(&self) -> &[Plugin] {
        &self.plugins
    }

    /// The modules that were read by absolute path.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }
}

pub struct Plugin {
    entry: Entry,
    /// The entry's settings, as the JSON that each call is given.
    settings: Arc<str>,
    module: Arc<sandbox::Module>,
}

impl Plugin {
    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// The value that pins this plugin's module.
    pub fn module_digest(&self) -> &str {
        &self.module.digest
    }
}
