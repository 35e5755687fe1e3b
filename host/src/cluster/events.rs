//! Core `v1` events, sent in the background. They never hold up the work, and a burst is queued, not dropped.

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::api::{self, Api};
use crate::{
    metrics::{EVENTS_DROPPED, UNLABELLED},
    objects::{Kind, Object, Text, Timestamp},
};

const EVENT: Kind = Kind::new("v1", "Event", "events");
const MAX_WAITING: usize = 50_000;
const MAX_REMEMBERED: usize = 4096;
const MAX_MESSAGE_BYTES: usize = 2048;
/// Repeats of one event that are sent as they come. Later ones are sent at most once a `REPEAT_INTERVAL`,
/// which is still often enough to keep the event from expiring.
const FREE_REPEATS: u32 = 25;
const REPEAT_INTERVAL: Duration = Duration::from_secs(240);
/// How long each event holds back while real work is queueing for the API server.
const GIVE_WAY: Duration = Duration::from_millis(40);

/// The object that an event is about.
#[derive(Clone, Hash)]
pub struct Subject {
    pub kind: &'static Kind,
    pub namespace: Text,
    pub name: Text,
    pub uid: Text,
}

impl<T: Object> From<&T> for Subject {
    fn from(object: &T) -> Self {
        let meta = object.meta();
        Self { kind: &T::KIND, namespace: meta.namespace.clone(), name: meta.name.clone(), uid: meta.uid.clone() }
    }
}

#[derive(Clone)]
pub struct Events(Arc<Inner>);

struct Inner {
    api: Api,
    identity: String,
    hasher: RandomState,
    state: Mutex<State>,
    arrived: Notify,
    idle: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Event>,
    series: HashMap<u64, Series>,
}

impl State {
    /// How many more events to send at once, because the queue is nearing its limit.
    fn pressure(&self) -> usize {
        self.waiting.len().saturating_sub(MAX_WAITING / 2) / 500
    }
}

struct Event {
    key: u64,
    subject: Subject,
    warning: bool,
    reason: &'static str,
    message: Box<str>,
    time: Timestamp,
}

/// All the occurrences of one event, which share one object.
#[derive(Clone, Copy)]
struct Series {
    /// Nanoseconds since 1970 at the first, which also name the object.
    first: i64,
    count: u32,
    waiting: bool,
    sent: Option<Instant>,
}

impl Events {
    pub fn new(api: Api, identity: &str) -> Self {
        let inner = Arc::new(Inner {
            api,
            identity: identity.into(),
            hasher: RandomState::new(),
            state: Mutex::default(),
            arrived: Notify::new(),
            idle: watch::Sender::new(true),
        });
        tokio::spawn(inner.clone().deliver());
        Self(inner)
    }

    pub fn normal(&self, subject: impl Into<Subject>, reason: &'static str, message: &str) {
        self.0.record(subject.into(), false, reason, message);
    }

    /// Records a warning, and logs it.
    pub fn warn(&self, subject: impl Into<Subject>, reason: &'static str, message: &str) {
        let subject = subject.into();
        let Subject { kind, namespace, name, .. } = &subject;
        tracing::warn!(kind = kind.kind, namespace = &**namespace, name = &**name, detail = message, "{reason}");
        self.0.record(subject, true, reason, message);
    }

    pub async fn delivered(&self) {
        let _ = self.0.idle.subscribe().wait_for(|idle| *idle).await;
    }
}

impl Inner {
    fn record(&self, subject: Subject, warning: bool, reason: &'static str, message: &str) {
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let (key, time) = (self.hasher.hash_one((&subject, reason, message)), Timestamp::now());
        let state = &mut *self.state.lock();
        if state.waiting.len() >= MAX_WAITING {
            return EVENTS_DROPPED.with_label_values(UNLABELLED).inc();
        }
        if state.series.len() >= MAX_REMEMBERED + 2 * state.waiting.len() {
            state.series.retain(|_, series| series.waiting);
        }
        let first = Series { first: time.as_nanosecond() as i64, count: 0, waiting: false, sent: None };
        let series = state.series.entry(key).or_insert(first);
        series.count = series.count.saturating_add(1);
        let too_soon = series.count > FREE_REPEATS && series.sent.is_some_and(|at| at.elapsed() < REPEAT_INTERVAL);
        if !series.waiting && !too_soon {
            series.waiting = true;
            state.waiting.push_back(Event { key, subject, warning, reason, message: message.into(), time });
            self.idle.send_replace(false);
            self.arrived.notify_one();
        }
    }

    async fn deliver(self: Arc<Self>) {
        let mut sending = FuturesUnordered::new();
        let mut warned = false;
        loop {
            while let Some((event, series)) = self.next(sending.len()) {
                sending.push(self.send(event, series));
            }
            self.idle.send_replace(sending.is_empty());
            tokio::select! {
                () = self.arrived.notified() => {}
                Some(result) = sending.next() => if let Err(error) = result {
                    EVENTS_DROPPED.with_label_values(UNLABELLED).inc();
                    if !std::mem::replace(&mut warned, true) {
                        tracing::warn!(error = error.to_string(), "an event was refused; further refusals are only counted");
                    }
                },
            }
        }
    }

    /// Beside real work, events take a small share of the API server, and more only as the queue nears its limit.
    fn next(&self, sending: usize) -> Option<(Event, Series)> {
        let state = &mut *self.state.lock();
        if sending >= state.pressure() + if self.api.is_busy() { 2 } else { 16 } {
            return None;
        }
        let Some(event) = state.waiting.pop_front() else {
            state.waiting.shrink_to(64);
            return None;
        };
        let series = state.series.get_mut(&event.key)?;
        let before = *series;
        (series.waiting, series.sent) = (false, Some(Instant::now()));
        Some((event, before))
    }

    async fn send(&self, event: Event, series: Series) -> api::Result<()> {
        if self.api.is_saturated() && self.state.lock().pressure() == 0 {
            sleep(GIVE_WAY).await;
        }
        loop {
            match self.write(&event, series).await {
                // An outage is waited out; a refusal would only be repeated.
                Err(error) if error.code.is_none_or(|code| code == 429 || code > 500) => {
                    sleep(Duration::from_secs(1)).await
                }
                Err(error) if error.is_conflict() => return Ok(()),
                result => return result,
            }
        }
    }

    async fn write(&self, event: &Event, series: Series) -> api::Result<()> {
        let Subject { kind, namespace, name, uid } = &event.subject;
        let events = self.api.at(EVENT, if namespace.is_empty() { "default" } else { namespace });
        let stem = name[..name.floor_char_boundary(230)].trim_end_matches(['-', '.']);
        let event_name = format!("{stem}.{:x}", series.first);
        let seconds = |time: Timestamp| format!("{time:.0}");
        if series.sent.is_some() {
            let patch = json!({"count": series.count, "lastTimestamp": seconds(event.time)});
            if api::found(events.merge::<IgnoredAny>(&event_name, patch).await)?.is_some() {
                return Ok(());
            }
        }
        let object = json!({
            "metadata": {"name": event_name},
            "involvedObject":
                {"apiVersion": kind.api_version, "kind": kind.kind, "namespace": namespace, "name": name, "uid": uid},
            "type": if event.warning { "Warning" } else { "Normal" },
            "reason": event.reason,
            "message": event.message,
            "source": {"component": self.identity},
            "reportingComponent": self.identity,
            "firstTimestamp": seconds(Timestamp::from_nanosecond(series.first.into()).unwrap_or(event.time)),
            "lastTimestamp": seconds(event.time),
            "count": series.count,
        });
        events.create::<IgnoredAny>(&object).await.map(drop)
    }
}
