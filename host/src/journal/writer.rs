//! The journal's one writer: it opens the journal, commits changes in groups and takes operators' requests.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use super::{
    Entry, Journal,
    book::Book,
    format,
    pages::{Page, PageError},
};
use crate::{
    cluster::LEASE,
    lease::random_token,
    metrics::{JOURNAL_ENTRIES, JOURNAL_OLDEST, JOURNAL_UNSETTLED, JOURNAL_WRITES, UNLABELLED},
    objects::{Text, Timestamp},
};

/// A page that nobody has written for this long was left behind, as by a rollback.
const STALE_AFTER: Duration = Duration::from_secs(3600);
/// A leader rewrites its stuck entries this often, so that they are not taken for that.
const TOUCH_EVERY: Duration = Duration::from_secs(600);
const RETRY_AFTER: Duration = Duration::from_millis(300);

/// When to write next. A lone claim is written at once, and costs one round trip. In a burst, claims gather for a
/// moment, so that a write carries dozens. Removals wait to ride along.
pub(super) struct Batch {
    workers: usize,
    waiting: usize,
    first_and_last: Option<(Instant, Instant)>,
    /// The claims on their first try, and when each was entered.
    recent: HashMap<Text, Instant>,
    in_burst: bool,
    hurried: bool,
}

impl Batch {
    /// A burst has ended when no claim comes for this long.
    const QUIET: Duration = Duration::from_millis(25);
    const LONGEST: Duration = Duration::from_millis(150);
    const REMOVALS_WAIT: Duration = Duration::from_millis(300);
    /// A settled entry must be gone within a second, write included.
    const LATEST: Duration = Duration::from_millis(700);

    pub fn new(workers: usize) -> Self {
        Self { workers, waiting: 0, first_and_last: None, recent: HashMap::new(), in_burst: false, hurried: false }
    }

    pub fn enter(&mut self, claim: &Text, now: Instant) {
        self.in_burst = self.in_burst || self.recent.values().any(|at| now - *at < Self::LONGEST);
        self.recent.insert(claim.clone(), now);
        self.wait(now);
    }

    pub fn leave(&mut self, claim: &str) {
        self.recent.remove(claim);
    }

    pub fn wait(&mut self, now: Instant) {
        self.waiting += 1;
        self.first_and_last = Some((self.first_and_last.map_or(now, |(first, _)| first), now));
    }

    pub fn hurry(&mut self) {
        self.wait(Instant::now());
        self.hurried = true;
    }

    fn due(&self, dirty_since: Instant) -> Instant {
        match self.first_and_last {
            None => dirty_since + Self::REMOVALS_WAIT,
            Some((first, _)) if self.hurried || self.waiting >= self.workers => first,
            // Every worker has a claim that is already entered, so those that wait lose nothing.
            Some(_) if self.recent.len() >= self.waiting + self.workers => dirty_since + Self::LATEST,
            Some((first, _)) if !self.in_burst => first,
            Some((first, last)) => (last + Self::QUIET).min(first + Self::LONGEST),
        }
    }

    fn take(&mut self) {
        self.in_burst = self.waiting > 1;
        self.clear();
    }

    fn clear(&mut self) {
        (self.waiting, self.first_and_last, self.hurried) = (0, None, false);
    }
}

impl Journal {
    /// Keeps the journal until another provisioner takes it. `wake` is told of each entry that needs a worker:
    /// those inherited, and those that an operator dismisses.
    pub async fn run(&self, identity: &str, opened: impl FnOnce(), wake: impl Fn(&Entry)) -> Result<Infallible> {
        let signature = format!("{identity}/{}", &random_token()[..8]);
        let mut pages = loop {
            match self.open(&signature).await {
                Ok(pages) => break pages,
                Err(error) => self.report(format!("{error:#}")),
            }
            sleep(2 * RETRY_AFTER).await;
        };
        self.progress.send_modify(|progress| progress.open = true);
        let inherited: Vec<_> = self.state.lock().book.rows().map(|row| row.entry.clone()).collect();
        inherited.iter().for_each(|entry| wake(entry));
        opened();

        let mut chores = interval(Duration::from_secs(1));
        chores.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut dirty_since, mut touched, mut round) = (None, Instant::now(), 0);
        loop {
            self.take_dismissals(&mut pages, &wake);
            let due = {
                let state = &mut *self.state.lock();
                if !state.book.is_dirty() {
                    // Whoever asked was served by the write that has just ended.
                    state.batch.clear();
                }
                state.book.is_dirty().then(|| state.batch.due(*dirty_since.get_or_insert_with(Instant::now)))
            };
            let outcome = if due.is_some_and(|due| due <= Instant::now()) {
                // Workers that are ready to enter their claims get in first.
                tokio::task::yield_now().await;
                dirty_since = None;
                self.write(&mut pages).await
            } else {
                tokio::select! {
                    () = self.changed.notified() => Ok(()),
                    () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => Ok(()),
                    _ = chores.tick() => {
                        round += 1;
                        self.do_chores(&mut pages, round, &mut touched).await
                    }
                }
            };
            match outcome {
                Ok(()) => {}
                Err(fenced @ PageError::Fenced(_)) => return Err(fenced.into()),
                Err(error) => {
                    self.report(error.to_string());
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    /// Loads every page and rewrites it, which fences the former leader.
    async fn open(&self, signature: &str) -> Result<Vec<Page>> {
        let found = Page::read_all(&self.api.at(LEASE, &self.namespace), &self.stem, signature).await?;
        let mut book = Book::default();
        book.touch(0);
        for (number, lease) in found.iter().enumerate().filter_map(|(n, (_, lease))| Some((n, lease.as_ref()?))) {
            let touched = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
            let stale = touched.is_none_or(|at| at.0 < Timestamp::now() - STALE_AFTER);
            for entry in format::entries(lease)? {
                book.inherit(Entry { stale: stale || entry.stale, ..entry }, number);
            }
            book.touch(number);
        }
        let mut pages: Vec<Page> = found.into_iter().map(|(page, _)| page).collect();
        self.state.lock().book = book;
        self.write(&mut pages).await?;
        Ok(pages)
    }

    async fn write(&self, pages: &mut [Page]) -> Result<(), PageError> {
        let (mut dirty, change): (HashMap<_, _>, _) = {
            let state = &mut *self.state.lock();
            state.batch.take();
            JOURNAL_ENTRIES.with_label_values(UNLABELLED).set(state.book.rows().len() as i64);
            (state.book.take_dirty(&state.status).into_iter().collect(), state.book.changes)
        };
        let writes = pages.iter_mut().enumerate().filter_map(|(number, page)| {
            let annotations = dirty.remove(&number)?;
            Some(async move { page.write(annotations).await.map_err(|error| (number, error)) })
        });
        let results = join_all(writes.collect::<Vec<_>>()).await;
        JOURNAL_WRITES.with_label_values(UNLABELLED).inc_by(results.len() as u64);

        let state = &mut *self.state.lock();
        state.uid = pages[0].uid.clone();
        let mut failure = None;
        for (number, error) in results.into_iter().filter_map(Result::err) {
            state.book.touch(number);
            state.batch.hurry();
            failure = failure.filter(|first| matches!(first, PageError::Fenced(_))).or(Some(error));
        }
        if let Some(error) = failure {
            return Err(error);
        }
        state.settling.retain(|_, removal| *removal > change);
        self.progress.send_modify(|progress| (progress.durable, progress.problem) = (change, None));
        Ok(())
    }

    /// Once a second: metrics, and a look at one page for an operator's requests.
    async fn do_chores(&self, pages: &mut [Page], round: usize, touched: &mut Instant) -> Result<(), PageError> {
        let stuck = {
            let book = &mut self.state.lock().book;
            let since = book.rows().filter(|row| row.unsettled).map(|row| row.entry.since);
            let (count, oldest) = since.fold((0, Timestamp::now()), |(count, oldest), at| (count + 1, oldest.min(at)));
            JOURNAL_UNSETTLED.with_label_values(UNLABELLED).set(count);
            JOURNAL_OLDEST.with_label_values(UNLABELLED).set(Timestamp::now().duration_since(oldest).as_secs());
            let stuck = book.pages_with_unsettled_entries();
            if touched.elapsed() > TOUCH_EVERY {
                *touched = Instant::now();
                stuck.iter().for_each(|number| _ = book.touch(*number));
            }
            stuck
        };
        if let Some(&number) = stuck.get(round % stuck.len().max(1))
            && !pages[number].refresh().await?
        {
            // Someone deleted the page, but its entries still stand.
            self.state.lock().book.touch(number);
        }
        Ok(())
    }

    fn take_dismissals(&self, pages: &mut [Page], wake: impl Fn(&Entry)) {
        for key in pages.iter_mut().flat_map(|page| std::mem::take(&mut page.dismissals)) {
            let claim = key.split('@').next().unwrap_or_default();
            let dismissed =
                self.state.lock().book.get_mut(claim).filter(|row| format::key(&row.entry) == key).map(|row| {
                    row.dismissed = true;
                    row.entry.clone()
                });
            dismissed.inspect(|entry| wake(entry));
        }
    }

    fn report(&self, problem: String) {
        self.progress.send_modify(|progress| {
            if progress.problem.as_ref() != Some(&problem) {
                tracing::error!(
                    error = problem,
                    "cannot use the journal; no volume is created until it can be written"
                );
            }
            progress.problem = Some(problem);
        });
    }
}

/// A process that stands by has no entries to report.
impl Drop for Journal {
    fn drop(&mut self) {
        for gauge in [&JOURNAL_ENTRIES, &JOURNAL_UNSETTLED, &JOURNAL_OLDEST] {
            gauge.with_label_values(UNLABELLED).set(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The writes that 1,000 claims take when one comes every `gap`, and takes `work` after its write.
    fn writes_and_longest_wait(gap: u64, work: u64) -> (usize, u64) {
        let (start, mut batch) = (Instant::now(), Batch::new(100));
        let (mut waiting, mut working, mut writes, mut longest) = (Vec::new(), Vec::<(Text, u64)>::new(), 0, 0);
        for millis in 0..1000 * gap + 1000 {
            let now = start + Duration::from_millis(millis);
            working.extract_if(.., |(_, end)| *end <= millis).for_each(|(claim, _)| batch.leave(&claim));
            if millis % gap == 0 && millis < 1000 * gap {
                let claim: Text = millis.to_string().into();
                batch.enter(&claim, now);
                waiting.push((claim, millis));
            }
            if !waiting.is_empty() && batch.due(now) <= now {
                batch.take();
                writes += 1;
                longest = longest.max(millis - waiting[0].1);
                working.extend(waiting.drain(..).map(|(claim, _)| (claim, millis + work)));
            }
        }
        (writes, longest)
    }

    #[test]
    fn a_burst_shares_writes_and_a_lone_claim_does_not_wait() {
        assert_eq!(writes_and_longest_wait(10, 5), (1000, 0));
        assert_eq!(writes_and_longest_wait(200, 5000), (1000, 0));
        for gap in [1, 5, 10] {
            let (writes, longest) = writes_and_longest_wait(gap, 12);
            assert!(writes <= 100 && longest <= 150, "{gap}: {writes} {longest}");
        }
    }
}
