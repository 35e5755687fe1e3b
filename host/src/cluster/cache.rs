//! A watched copy of the objects of one kind. It is filled while someone is subscribed, and each new subscriber
//! gets a new list: a role that has just taken its Lease must see all that the former holder wrote.

use std::{convert::Infallible, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::AbortHandle,
    time::{Instant, sleep, timeout},
};

use super::{
    api::{self, Api, Resource},
    store::{Change, Origin, Store},
    watch::{Event, EventType, Watch},
};
use crate::objects::{Index, Object, Text, Version};

const WATCH_SECONDS: u32 = 120;
/// How long [`Cache::catch_up`] waits for the watch.
const LAG: Duration = Duration::from_millis(200);

/// Told of each change, as the object before and after.
type Listener<T> = Arc<dyn Fn(Option<&T>, Option<&T>) + Send + Sync>;

pub struct Cache<T> {
    resource: Resource,
    driver: Text,
    store: Mutex<Store<T>>,
    listeners: Mutex<Arc<[Listener<T>]>>,
    watcher: Mutex<Option<AbortHandle>>,
    health: watch::Sender<Health>,
    /// Told after each event of the watch.
    advanced: Notify,
    /// The server's version, and when it was asked for.
    probe: tokio::sync::Mutex<Option<(Version, Instant)>>,
}

#[derive(Clone, PartialEq)]
pub enum Health {
    Listing,
    Watching,
    Failing(String),
}

/// Keeps a cache filled and a listener told.
#[must_use]
pub struct Subscription(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for Subscription {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|end| end());
    }
}

impl<T: Object> Cache<T> {
    pub fn new(api: &Api, driver: &Text) -> Arc<Self> {
        Self::of(api.urgent().all::<T>(), driver)
    }

    /// A cache of only some objects.
    pub fn of(resource: Resource, driver: &Text) -> Arc<Self> {
        Arc::new(Self {
            resource,
            driver: driver.clone(),
            store: Mutex::default(),
            listeners: Mutex::default(),
            watcher: Mutex::default(),
            health: watch::Sender::new(Health::Listing),
            advanced: Notify::new(),
            probe: <_>::default(),
        })
    }

    /// Tells `listener` of every object, and then of every change.
    pub fn subscribe(
        self: &Arc<Self>,
        listener: impl Fn(Option<&T>, Option<&T>) + Send + Sync + 'static,
    ) -> Subscription {
        self.all().iter().for_each(|object| listener(None, Some(object)));
        let listener: Listener<T> = Arc::new(listener);
        let mut listeners = self.listeners.lock();
        *listeners = listeners.iter().cloned().chain([listener.clone()]).collect();
        self.replace_watcher(Some(tokio::spawn(self.clone().follow()).abort_handle()));

        let cache = self.clone();
        Subscription(Some(Box::new(move || {
            let mut listeners = cache.listeners.lock();
            *listeners = listeners.iter().filter(|other| !Arc::ptr_eq(other, &listener)).cloned().collect();
            if listeners.is_empty() {
                cache.replace_watcher(None);
                *cache.store.lock() = Store::default();
            }
        })))
    }

    /// Subscribes a method of `owner`.
    pub fn listen<O: Send + Sync + 'static>(
        self: &Arc<Self>,
        owner: &Arc<O>,
        method: fn(&O, Option<&T>, Option<&T>),
    ) -> Subscription {
        let owner = owner.clone();
        self.subscribe(move |old, new| method(&owner, old, new))
    }

    fn replace_watcher(&self, watcher: Option<AbortHandle>) {
        std::mem::replace(&mut *self.watcher.lock(), watcher).inspect(AbortHandle::abort);
        self.health.send_replace(Health::Listing);
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Waits until the cache is complete and its watch is open.
    pub async fn synced(&self) {
        let _ = self.health().wait_for(|health| *health == Health::Watching).await;
    }

    /// Like [`Self::synced`], but gives the reason instead of waiting out a failure.
    pub async fn current(&self) -> anyhow::Result<()> {
        match &*self.health().wait_for(|health| *health != Health::Listing).await? {
            Health::Failing(problem) => anyhow::bail!("{problem}"),
            _ => Ok(()),
        }
    }

    pub fn get(&self, key: &str) -> Option<Arc<T>> {
        self.store.lock().get(key)
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.store.lock().all()
    }

    pub fn find(&self, index: Index, value: &Text) -> Vec<Arc<T>> {
        self.store.lock().find(index, value)
    }

    /// The version up to which the listeners have been told everything; `None` unless the watch is open.
    pub fn position(&self) -> Option<Version> {
        (*self.health.borrow() == Health::Watching).then(|| self.store.lock().position)
    }

    /// Tries to show that the cache holds every write that ended before this call. Callers share one request for the
    /// server's version, which the watch passes only while objects of this kind keep changing.
    pub async fn catch_up(&self, api: &Api) -> api::Result<bool> {
        let (called, mut probe) = (Instant::now(), self.probe.lock().await);
        let version = match *probe {
            Some((version, asked)) if asked > called => version,
            _ => {
                let asked = Instant::now();
                probe.insert((api.all::<T>().version().await?, asked)).0
            }
        };
        drop(probe);
        let passed = async {
            loop {
                let advanced = self.advanced.notified();
                if self.position() >= Some(version) {
                    return;
                }
                advanced.await;
            }
        };
        Ok(timeout(LAG, passed).await.is_ok())
    }

    /// The version of the latest list, before which the listeners may have missed something.
    pub fn listed(&self) -> Version {
        self.store.lock().listed
    }

    /// Visits what was deleted between `since` and the latest list, if the API server still remembers.
    pub async fn recall_deletions(&self, mut since: Version, visit: impl Fn(&T)) -> api::Result<()> {
        let (until, mut asked) = (self.listed(), None);
        let replay = async {
            // Nothing marks the end of the past but a later change, or a watch that brings nothing.
            while since < until && asked.replace(since) != Some(since) {
                let mut watch = Watch::open(&self.resource, since, 1).await?;
                while since < until
                    && let Some(Event::<T> { r#type, mut object }) = watch.next().await?
                {
                    since = object.meta().resource_version;
                    if r#type == EventType::Deleted && since <= until && object.trim(&self.driver) {
                        visit(&object);
                    }
                }
            }
            api::Result::Ok(())
        };
        replay.await.or_else(|error| {
            tracing::info!(error = error.to_string(), "cannot recall what was deleted before the list");
            if error.is_beyond_history() { Ok(()) } else { Err(error) }
        })
    }

    /// Takes in the API server's answer to a write of ours, ahead of the watch.
    pub fn wrote(&self, object: T) {
        self.apply(object, Origin::OwnWrite);
    }

    /// Hides an object that we have deleted, ahead of the watch.
    pub fn retire(&self, object: &T) {
        let change = self.store.lock().retire(object);
        self.tell(change);
    }

    fn apply(&self, mut object: T, origin: Origin) {
        let wanted = object.trim(&self.driver);
        let change = self.store.lock().apply(object, wanted, origin);
        self.tell(change);
    }

    fn tell(&self, (old, new): Change<T>) {
        if old.is_some() || new.is_some() {
            let listeners = self.listeners.lock().clone();
            listeners.iter().for_each(|listener| listener(old.as_deref(), new.as_deref()));
        }
    }

    async fn follow(self: Arc<Self>) -> Infallible {
        let (mut listed, mut failures, mut logged) = (false, 0, None::<Instant>);
        loop {
            let started = Instant::now();
            let result = if listed { self.watch().await } else { self.list().await };
            let Err(error) = result else {
                // A server that ends each watch at once must not be asked in a tight loop.
                if std::mem::replace(&mut listed, true) {
                    sleep(Duration::from_millis(100).saturating_sub(started.elapsed())).await;
                    (failures, logged) = (0, None);
                }
                continue;
            };
            if error.is_beyond_history() {
                listed = false;
            }
            if error.code == Some(410) {
                self.health.send_replace(Health::Listing);
            } else {
                self.health.send_replace(Health::Failing(error.to_string()));
                if logged.is_none_or(|at| at.elapsed() > Duration::from_secs(30)) {
                    tracing::error!(error = error.to_string(), "cannot follow the cluster; retrying");
                    logged = Some(Instant::now());
                }
            }
            failures = if started.elapsed() > Duration::from_secs(10) { 0 } else { (failures + 1).min(5) };
            sleep(Duration::from_millis(50 << failures).mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    async fn list(&self) -> api::Result<()> {
        self.store.lock().begin_list();
        let take = |page: api::Page<T>| {
            self.store.lock().position = page.metadata.resource_version;
            page.items.into_iter().for_each(|object| self.apply(object, Origin::Server));
        };
        self.resource.pages(take).await?;
        let gone = self.store.lock().end_list();
        gone.into_iter().for_each(|object| self.tell((Some(object), None)));
        release_pages();
        Ok(())
    }

    /// Follows one watch to its end.
    async fn watch(&self) -> api::Result<()> {
        let position = self.store.lock().position;
        let mut watch = Watch::open(&self.resource, position, WATCH_SECONDS).await?;
        self.health.send_replace(Health::Watching);
        while let Some(Event::<T> { r#type, mut object }) = watch.next().await? {
            self.store.lock().position = object.meta().resource_version;
            match r#type {
                EventType::Added | EventType::Modified => self.apply(object, Origin::Server),
                EventType::Deleted => {
                    object.trim(&self.driver);
                    let change = self.store.lock().delete(object);
                    self.tell(change);
                }
                EventType::Bookmark | EventType::Error => {}
            }
            self.advanced.notify_waiters();
        }
        Ok(())
    }
}

/// Gives the memory that a list's pages took back to the system, which glibc would otherwise keep.
#[allow(unsafe_code)]
fn release_pages() {
    // SAFETY: it takes no pointer, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}
