//! Whether the sidecar could do its job now, and if not, why.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::Policies;
use crate::{cluster::cache::Health, lease::Role};

type Caches = Vec<watch::Receiver<Health>>;

#[derive(Default)]
pub struct Readiness {
    parts: OnceLock<(watch::Receiver<bool>, Option<Arc<Policies>>)>,
    /// For each role that this process leads, the caches that it still waits for; `None` once it works.
    roles: Mutex<Vec<(Role, Option<Caches>)>>,
}

impl Readiness {
    pub(super) fn watch(&self, driver: watch::Receiver<bool>, policies: Option<Arc<Policies>>) {
        self.parts.get_or_init(|| (driver, policies));
    }

    pub(super) fn await_role(&self, role: Role) {
        self.set(role, Some(Vec::new()));
    }

    pub(super) fn forget_role(&self, role: Role) {
        self.roles.lock().retain(|(other, _)| *other != role);
    }

    pub fn leads(&self, role: Role) -> bool {
        self.roles.lock().iter().any(|(other, _)| *other == role)
    }

    fn set(&self, role: Role, waiting: Option<Caches>) {
        self.forget_role(role);
        self.roles.lock().push((role, waiting));
    }

    /// Waits until the caches that `role` needs are complete.
    pub async fn started(&self, role: Role, caches: Caches) {
        self.set(role, Some(caches.clone()));
        for mut cache in caches {
            let _ = cache.wait_for(|health| *health == Health::Watching).await;
        }
        self.set(role, None);
        tracing::info!("{} started", role.as_str());
    }

    pub(super) fn problems(&self) -> Vec<String> {
        let Some((driver, policies)) = self.parts.get() else { return vec!["starting".into()] };
        let mut problems = Vec::from_iter((!*driver.borrow()).then(|| "the driver is not connected".to_owned()));
        problems.extend(policies.as_ref().and_then(|policies| policies.absence()));
        for (role, caches) in self.roles.lock().iter().filter_map(|(role, caches)| Some((role, caches.as_ref()?))) {
            problems.push(format!("the {} is loading the cluster's state", role.as_str()));
            for cache in caches {
                if let Health::Failing(problem) = &*cache.borrow() {
                    problems.push(problem.clone());
                }
            }
        }
        problems
    }
}
