//! The journal: the whole decision for a claim is durable before its first CreateVolume, and stays until the outcome
//! is known. Whichever replica leads replays it, so no crash and no change of policy can orphan a volume.
//!
//! Workers change the [`book`] in memory and wait for the one [`writer`], which commits them in groups.

mod book;
mod entry;
pub mod format;
mod pages;
mod writer;

use std::collections::HashMap;

use anyhow::{Result, bail};
use book::Book;
pub use book::Row;
pub use entry::{Entry, Standing, Step};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use self::{format::Status, writer::Batch};
use crate::{
    cluster::{LEASE, api::Api, events::Subject},
    objects::Text,
};

pub struct Journal {
    api: Api,
    namespace: Text,
    stem: String,
    state: Mutex<State>,
    /// Tells the writer that there is something to write.
    changed: Notify,
    progress: watch::Sender<Progress>,
}

struct State {
    book: Book,
    batch: Batch,
    status: Status,
    /// That of the first page.
    uid: Text,
    /// The volumes whose entries are gone from memory but perhaps not from the pages, with the change that did it.
    settling: HashMap<String, u64>,
}

#[derive(Default)]
struct Progress {
    open: bool,
    /// All changes up to this one are durable.
    durable: u64,
    /// Why the latest attempt to open or write failed.
    problem: Option<String>,
}

impl Journal {
    /// `workers` is how many calls the driver gets at once.
    pub fn new(api: &Api, namespace: &str, status: Status, workers: usize) -> Self {
        let stem = format::stem(&status.driver, status.node.as_deref());
        let state = State {
            book: Book::default(),
            batch: Batch::new(workers),
            status,
            uid: Text::default(),
            settling: HashMap::new(),
        };
        Self {
            api: api.urgent(),
            namespace: namespace.into(),
            stem,
            state: Mutex::new(state),
            changed: Notify::new(),
            progress: watch::Sender::default(),
        }
    }

    /// Waits until the inherited entries are loaded and the former leader is fenced, or that has failed.
    pub async fn opened(&self) -> Result<()> {
        let mut progress = self.progress.subscribe();
        match &*progress.wait_for(|progress| progress.open || progress.problem.is_some()).await? {
            Progress { open: false, problem: Some(problem), .. } => bail!("cannot open the journal: {problem}"),
            _ => Ok(()),
        }
    }

    pub fn get(&self, claim: &str) -> Option<Row> {
        self.state.lock().book.get(claim).cloned()
    }

    pub fn holder_of_name(&self, name: &str) -> Option<Row> {
        self.state.lock().book.holder_of_name(name).cloned()
    }

    /// Adds or replaces an entry in memory. It must be [committed](Self::commit) before its request is sent.
    pub fn put(&self, entry: Entry, standing: Standing) -> Result<Row> {
        let state = &mut *self.state.lock();
        let row = state.book.put(entry, standing)?.clone();
        state.batch.enter(&row.entry.claim.uid, Instant::now());
        self.changed.notify_one();
        Ok(row)
    }

    pub fn set_standing(&self, claim: &Text, standing: Standing) -> Result<()> {
        self.state.lock().book.set_standing(claim, standing)
    }

    /// Notes that a try has left the claim's entry open, and returns the entry as it was before that.
    pub fn mark_unsettled(&self, claim: &str) -> Option<Row> {
        let state = &mut *self.state.lock();
        state.batch.leave(claim);
        self.changed.notify_one();
        let row = state.book.get_mut(claim)?;
        let before = row.clone();
        row.unsettled = true;
        Some(before)
    }

    /// Drops an entry whose outcome is known. It is durably gone within a second.
    pub fn settle(&self, claim: &str) {
        let state = &mut *self.state.lock();
        if let Some(row) = state.book.remove(claim) {
            state.batch.leave(claim);
            state.settling.insert(row.entry.decision.name.clone(), state.book.changes);
            self.changed.notify_one();
        }
    }

    pub async fn commit(&self, row: &Row) -> Result<()> {
        self.durable(row.change).await
    }

    /// Waits until no page holds a settled entry for this volume: replayed after the volume's deletion, it would
    /// make the volume again.
    pub async fn commit_settling(&self, volume: &str) -> Result<()> {
        let change = {
            let state = &mut *self.state.lock();
            let Some(change) = state.settling.get(volume) else { return Ok(()) };
            state.batch.wait(Instant::now());
            *change
        };
        self.changed.notify_one();
        self.durable(change).await
    }

    /// Writes at once whatever is not yet durable.
    pub async fn flush(&self) -> Result<()> {
        let change = {
            let state = &mut *self.state.lock();
            state.batch.hurry();
            state.book.changes
        };
        self.changed.notify_one();
        self.durable(change).await
    }

    async fn durable(&self, change: u64) -> Result<()> {
        let mut progress = self.progress.subscribe();
        // An old failure is no answer: wait for the next attempt.
        while progress.borrow_and_update().durable < change {
            progress.changed().await?;
            if let Progress { durable, problem: Some(problem), .. } = &*progress.borrow()
                && *durable < change
            {
                bail!("cannot write the journal: {problem}");
            }
        }
        Ok(())
    }

    pub fn update_status(&self, update: impl FnOnce(&mut Status)) {
        let state = &mut *self.state.lock();
        let before = state.status.clone();
        update(&mut state.status);
        if state.status != before {
            state.book.touch(0);
            self.changed.notify_one();
        }
    }

    /// Where events go that have no claim to be about.
    pub fn subject(&self) -> Subject {
        let name = format!("{}-0", self.stem).into();
        Subject { kind: &LEASE, namespace: self.namespace.clone(), name, uid: self.state.lock().uid.clone() }
    }
}
