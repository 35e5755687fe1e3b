//! A work queue. A key is worked on by one task at a time and retried with jittered backoff. No kind of work
//! crowds out another: each lane has its own tasks, groups (namespaces, nodes) take turns within it, and retries
//! never fill it.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    panic::AssertUnwindSafe,
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use prometheus::{Histogram, IntCounter, IntGauge};
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{metrics, objects::Text};

/// What becomes of a key after its turn. [`Queue::add`] cuts any wait short.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Done,
    Retry,
    /// Retry with backoff, but no later than this.
    RetryWithin(Duration),
    After(Duration),
}

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub start: Duration,
    pub max: Duration,
}

impl Backoff {
    pub fn delay(&self, failures: u32) -> Duration {
        let full = self.start.saturating_mul(2u32.saturating_pow(failures)).min(self.max);
        full.mul_f64(1. - fastrand::f64() / 4.)
    }
}

#[derive(Clone, Copy)]
pub struct Lane {
    /// The label of this lane's metrics.
    pub operation: &'static str,
    /// How many calls the driver gets at once.
    pub workers: usize,
    /// More than `workers`, so that the next calls are being prepared while these run.
    pub tasks: usize,
}

pub struct Queue {
    name: &'static str,
    backoff: Backoff,
    state: Mutex<State>,
    changed: Notify,
    depth: IntGauge,
    adds: IntCounter,
    retries: IntCounter,
    wait_time: Histogram,
    work_time: Histogram,
}

struct State {
    items: HashMap<Text, Item>,
    lanes: Vec<LaneState>,
    timers: BTreeSet<(Instant, Text)>,
}

struct Item {
    lane: usize,
    group: Text,
    /// Turns that did not finish the work.
    turns: u32,
    failures: u32,
    added: Instant,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Ready { since: Instant },
    Active { since: Instant, again: bool },
    Waiting { until: Instant },
}

struct LaneState {
    limits: Lane,
    /// First turns, then retries.
    ready: [Turns; 2],
    active: [usize; 2],
    last_served: usize,
}

/// A first-in, first-out line per group, served in rotation.
#[derive(Default)]
struct Turns {
    lines: HashMap<Text, VecDeque<Text>>,
    rotation: VecDeque<Text>,
}

impl Turns {
    fn push(&mut self, group: &Text, key: Text) {
        let line = self.lines.entry(group.clone()).or_default();
        if line.is_empty() {
            self.rotation.push_back(group.clone());
        }
        line.push_back(key);
    }

    fn pop(&mut self) -> Option<Text> {
        let group = self.rotation.pop_front()?;
        let line = self.lines.get_mut(&group)?;
        let key = line.pop_front();
        if line.is_empty() {
            self.lines.remove(&group);
        } else {
            self.rotation.push_back(group);
        }
        key
    }
}

/// A turn in progress.
struct Turn {
    key: Text,
    lane: usize,
    is_retry: bool,
}

impl Queue {
    pub fn new(name: &'static str, backoff: Backoff, lanes: &[Lane]) -> Self {
        let lane = |&limits| LaneState { limits, ready: <_>::default(), active: [0; 2], last_served: 1 };
        let state = State { items: HashMap::new(), lanes: lanes.iter().map(lane).collect(), timers: BTreeSet::new() };
        Self {
            name,
            backoff,
            state: Mutex::new(state),
            changed: Notify::new(),
            depth: metrics::WORKQUEUE_DEPTH.with_label_values(&[name]),
            adds: metrics::WORKQUEUE_ADDS.with_label_values(&[name]),
            retries: metrics::WORKQUEUE_RETRIES.with_label_values(&[name]),
            wait_time: metrics::WORKQUEUE_WAIT.with_label_values(&[name]),
            work_time: metrics::WORKQUEUE_WORK.with_label_values(&[name]),
        }
    }

    /// Has `key` worked on as soon as possible, whatever its backoff.
    pub fn add(&self, key: &Text, group: &Text) {
        self.add_to(0, key, group);
    }

    /// A key that changes lane is new work, and starts afresh there.
    pub fn add_to(&self, lane: usize, key: &Text, group: &Text) {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        let fresh = |stage| Item { lane, group: group.clone(), turns: 0, failures: 0, added: now, stage };
        let item = state.items.entry(key.clone()).or_insert_with(|| fresh(Stage::Waiting { until: now }));
        if item.lane != lane {
            // Its place in the old lane's line is skipped when it comes up.
            *item = fresh(item.stage);
            if let Stage::Ready { .. } = item.stage {
                state.lanes[lane].ready[0].push(group, key.clone());
            }
        }
        self.make_ready(state, key);
        self.changed.notify_one();
    }

    /// Has `key` worked on now, if it is waiting to be.
    pub fn wake(&self, key: &Text) {
        self.make_ready(&mut self.state.lock(), key);
        self.changed.notify_one();
    }

    /// Wakes the keys that `affected` picks, by key and group.
    pub fn wake_where(&self, affected: impl Fn(&Text, &Text) -> bool) {
        let due = |item: &Item| !matches!(item.stage, Stage::Ready { .. });
        let keys: Vec<_> = self
            .state
            .lock()
            .items
            .iter()
            .filter(|(_, i)| due(i))
            .map(|(key, i)| (key.clone(), i.group.clone()))
            .collect();
        keys.iter().filter(|(key, group)| affected(key, group)).for_each(|(key, _)| self.wake(key));
    }

    /// How many turns at `key` have failed in a row.
    pub fn failures(&self, key: &str) -> u32 {
        self.state.lock().items.get(key).map_or(0, |item| item.failures)
    }

    fn make_ready(&self, state: &mut State, key: &Text) {
        let Some(item) = state.items.get_mut(key) else { return };
        match &mut item.stage {
            Stage::Ready { .. } => {}
            Stage::Active { again, .. } => *again = true,
            Stage::Waiting { until } => {
                state.timers.remove(&(*until, key.clone()));
                item.added = item.added.min(Instant::now());
                item.stage = Stage::Ready { since: Instant::now() };
                state.lanes[item.lane].ready[usize::from(item.turns > 0)].push(&item.group, key.clone());
                self.adds.inc();
                self.depth.inc();
            }
        }
    }

    /// Works until `stop`, and then until the turns in progress have ended.
    pub async fn run<F>(&self, stop: &CancellationToken, work: impl Fn(Text) -> F)
    where
        F: Future<Output = Next> + Send + 'static,
    {
        let mut tasks = JoinSet::new();
        let mut report = interval(Duration::from_secs(1));
        report.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while !stop.is_cancelled() {
            while let Some(turn) = self.begin() {
                // A bug that one object sets off must cost only that object.
                let outcome = AssertUnwindSafe(Box::pin(work(turn.key.clone()))).catch_unwind();
                tasks.spawn(async move { (turn, outcome.await.unwrap_or(Next::Retry)) });
            }
            let timer = self.state.lock().timers.first().map(|(at, _)| *at);
            tokio::select! {
                Some(Ok((turn, next))) = tasks.join_next() => self.end(&turn, next),
                () = self.changed.notified() => {}
                () = async { sleep_until(timer.unwrap_or_else(Instant::now)).await }, if timer.is_some() => self.fire_timers(),
                _ = report.tick() => self.report(),
                () = stop.cancelled() => {}
            }
        }
        while tasks.join_next().await.is_some() {}
    }

    fn fire_timers(&self) {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        while let Some((_, key)) = state.timers.first().filter(|(at, _)| *at <= now).cloned() {
            self.make_ready(state, &key);
        }
    }

    fn begin(&self) -> Option<Turn> {
        let state = &mut *self.state.lock();
        for (index, lane) in state.lanes.iter_mut().enumerate() {
            if lane.active[0] + lane.active[1] >= lane.limits.tasks {
                continue;
            }
            for class in [1 - lane.last_served, lane.last_served] {
                // Retries may all hang, so they leave some of the driver's calls to new work.
                if class == 1 && lane.active[1] >= (lane.limits.workers * 3 / 4).max(1) {
                    continue;
                }
                while let Some(key) = lane.ready[class].pop() {
                    let Some(item) = state.items.get_mut(&key).filter(|item| item.lane == index) else { continue };
                    let Stage::Ready { since } = item.stage else { continue };
                    self.depth.dec();
                    self.wait_time.observe(since.elapsed().as_secs_f64());
                    item.stage = Stage::Active { since: Instant::now(), again: false };
                    lane.active[class] += 1;
                    lane.last_served = class;
                    return Some(Turn { key, lane: index, is_retry: class == 1 });
                }
            }
        }
        None
    }

    fn end(&self, Turn { key, lane, is_retry }: &Turn, next: Next) {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        state.lanes[*lane].active[usize::from(*is_retry)] -= 1;
        let Some(item) = state.items.get_mut(key) else { return };
        let Stage::Active { since, again } = item.stage else { return };
        self.work_time.observe((now - since).as_secs_f64());
        let backoff = self.backoff.delay(item.failures);
        let (delay, failed) = match next {
            Next::Done if !again => return drop(state.items.remove(key)),
            Next::Done => (Duration::ZERO, false),
            Next::Retry => (backoff, true),
            Next::RetryWithin(limit) => (backoff.min(limit), true),
            Next::After(delay) => (delay, false),
        };
        if next == Next::Done || item.lane != *lane {
            (item.turns, item.failures) = (0, 0);
        } else {
            (item.turns, item.failures) = (item.turns.saturating_add(1), item.failures.saturating_add(failed.into()));
            self.retries.inc_by(failed.into());
        }
        let until = now + delay.min(Duration::from_secs(86_400));
        if let Next::After(_) = next {
            // Work that was told to wait is not late.
            item.added = until;
        }
        item.stage = Stage::Waiting { until };
        state.timers.insert((until, key.clone()));
        if again {
            self.make_ready(state, key);
        }
    }

    fn report(&self) {
        let state = &mut *self.state.lock();
        let mut lanes = vec![(0, 0f64); state.lanes.len()];
        let (mut unfinished, mut longest) = (0., 0f64);
        let now = Instant::now();
        for item in state.items.values() {
            let (count, oldest) = &mut lanes[item.lane];
            (*count, *oldest) = (*count + 1, oldest.max((now - item.added).as_secs_f64()));
            if let Stage::Active { since, .. } = item.stage {
                let age = (now - since).as_secs_f64();
                (unfinished, longest) = (unfinished + age, longest.max(age));
            }
        }
        for (lane, (count, oldest)) in state.lanes.iter().zip(lanes) {
            metrics::QUEUE_DEPTH.with_label_values(&[lane.limits.operation]).set(count);
            metrics::QUEUE_OLDEST.with_label_values(&[lane.limits.operation]).set(oldest);
        }
        metrics::WORKQUEUE_UNFINISHED.with_label_values(&[self.name]).set(unfinished);
        metrics::WORKQUEUE_LONGEST.with_label_values(&[self.name]).set(longest);
        if state.items.is_empty() {
            state.items.shrink_to(64);
        }
    }
}

/// A process that stands by has no backlog to report.
impl Drop for Queue {
    fn drop(&mut self) {
        self.state.get_mut().items.clear();
        self.depth.set(0);
        self.report();
    }
}

#[cfg(test)]
mod tests;
