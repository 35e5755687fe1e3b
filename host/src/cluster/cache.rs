//! A watched copy of the objects of one kind. It is filled while someone is subscribed, and each new subscriber
//! gets a new list: a role that has just taken its Lease must see all that the former holder wrote.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::StreamExt;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::watch,
    task::AbortHandle,
    time::{Instant, sleep, timeout},
};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::{
    api::{self, Api, Resource, WATCH_SECONDS},
    store::{Change, Origin, Store},
};
use crate::objects::{Index, Meta, Object, Text};

/// Told of each change, as the object before and after.
type Listener<T> = Arc<dyn Fn(Option<&T>, Option<&T>) + Send + Sync>;

pub struct Cache<T> {
    resource: Resource,
    driver: Text,
    store: Mutex<Store<T>>,
    listeners: Mutex<Arc<[Listener<T>]>>,
    watcher: Mutex<Option<AbortHandle>>,
    health: watch::Sender<Health>,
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

    /// Takes in the API server's answer to a write of ours, ahead of the watch.
    pub fn wrote(&self, object: T) {
        self.apply(object, true, Origin::OwnWrite);
    }

    /// Hides an object that we have deleted, ahead of the watch.
    pub fn retire(&self, object: &T) {
        let change = self.store.lock().retire(object);
        self.tell(change);
    }

    fn apply(&self, mut object: T, exists: bool, origin: Origin) {
        let present = exists && object.trim(&self.driver);
        let change = self.store.lock().apply(object, present, origin);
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
            // 410: the version has expired. 504: the server does not know it, as after a restore.
            if matches!(error.code, Some(410 | 504)) {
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
        let take = |page: &api::Page| {
            self.store.lock().position = page.metadata.resource_version;
            for object in page.items.iter().filter_map(|item| self.resource.parse_item(item)) {
                self.apply(object, true, Origin::Server);
            }
        };
        self.resource.pages(take).await?;
        let gone = self.store.lock().end_list();
        gone.into_iter().for_each(|object| self.tell((Some(object), None)));
        Ok(())
    }

    /// Follows one watch to its end.
    async fn watch(&self) -> api::Result<()> {
        let position = self.store.lock().position;
        let body = self.resource.watch(position).await?;
        self.health.send_replace(Health::Watching);
        let bytes = StreamReader::new(body.map_err(std::io::Error::other).into_data_stream());
        let mut lines = FramedRead::new(bytes, LinesCodec::new());
        let read = async {
            while let Some(line) = lines.next().await {
                self.take(&line.map_err(|error| self.resource.failure("watch", None, &error))?)?;
            }
            Ok(())
        };
        let limit = Duration::from_secs(u64::from(WATCH_SECONDS) + 10);
        timeout(limit, read).await.unwrap_or_else(|elapsed| Err(self.resource.failure("watch", None, &elapsed)))
    }

    fn take(&self, line: &str) -> api::Result<()> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        #[derive(Deserialize)]
        struct Bookmark {
            metadata: Meta,
        }
        let unreadable = |error| self.resource.failure("watch", None, &error);
        let event: Event = serde_json::from_str(line).map_err(unreadable)?;
        match event.r#type {
            "ERROR" => {
                let status: kube::core::Status = serde_json::from_str(event.object.get()).map_err(unreadable)?;
                return Err(self.resource.failure("watch", Some(status.code), &status));
            }
            "BOOKMARK" => {
                let bookmark: Bookmark = serde_json::from_str(event.object.get()).map_err(unreadable)?;
                self.store.lock().position = bookmark.metadata.resource_version;
            }
            change => {
                if let Some(object) = self.resource.parse_item::<T>(event.object) {
                    self.store.lock().position = object.meta().resource_version;
                    self.apply(object, change != "DELETED", Origin::Server);
                }
            }
        }
        Ok(())
    }
}
