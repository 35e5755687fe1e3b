//! The rules that decide which requests meet a fault, for the driver and the API proxy alike.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::until;

/// A handle on one scripted fault. It stays in force until it is lifted, even if the handle is dropped.
#[derive(Clone)]
pub struct Rule(Arc<RuleState>);

struct RuleState {
    hits: AtomicUsize,
    limit: AtomicUsize,
    lifted: watch::Sender<bool>,
}

impl Rule {
    /// Lets the rule catch only its first `count` requests.
    pub fn times(self, count: usize) -> Self {
        self.0.limit.store(count, SeqCst);
        self
    }

    /// How many requests it has caught.
    pub fn hits(&self) -> usize {
        self.0.hits.load(SeqCst)
    }

    /// Waits until it has caught `count` requests.
    pub async fn caught(&self, count: usize) -> Result<()> {
        until(&format!("a fault has caught {count} requests"), async || Ok(self.hits() >= count)).await
    }

    /// Ends the rule, and lets the requests that it holds go on.
    pub fn lift(&self) {
        self.0.lifted.send_replace(true);
    }

    pub(crate) async fn lifted(&self) {
        // This fails only once the sender is gone, and `self` holds it.
        let _ = self.0.lifted.subscribe().wait_for(|lifted| *lifted).await;
    }
}

type Chooser<Request, Fault> = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

/// Rules in the order they were added. The first that chooses a fault wins.
pub(crate) struct Script<Request, Fault>(Mutex<Vec<(Rule, Chooser<Request, Fault>)>>);

impl<Request, Fault> Default for Script<Request, Fault> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Request, Fault> Script<Request, Fault> {
    pub fn add(&self, choose: impl FnMut(&Request) -> Option<Fault> + Send + 'static) -> Rule {
        let state = RuleState { hits: 0.into(), limit: usize::MAX.into(), lifted: watch::Sender::new(false) };
        let rule = Rule(Arc::new(state));
        self.0.lock().push((rule.clone(), Box::new(choose)));
        rule
    }

    pub fn consult(&self, request: &Request) -> Option<(Fault, Rule)> {
        let mut rules = self.0.lock();
        rules.retain(|(rule, _)| !*rule.0.lifted.borrow());
        rules.iter_mut().filter(|(rule, _)| rule.hits() < rule.0.limit.load(SeqCst)).find_map(|(rule, choose)| {
            let fault = choose(request)?;
            rule.0.hits.fetch_add(1, SeqCst);
            Some((fault, rule.clone()))
        })
    }
}
