//! Where a policy's files come from, and when they have changed.

use std::{
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use k8s_openapi::ByteString;
use serde::Deserialize;
use tokio::{sync::Notify, task::spawn_blocking, time::timeout};

use crate::{
    cluster::{
        api::Api,
        cache::{Cache, Health, Subscription},
        events::Subject,
    },
    flags::{OwnFlags, pod_namespace},
    objects::{Kind, Map, Meta, Object, Text, syntax},
    policy::{self, Files},
};

/// Files are read only once they have stayed the same for this long, so an edit in progress is not taken for done.
const POLL: Duration = Duration::from_millis(200);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigMap {
    metadata: Meta,
    data: Map,
    binary_data: BTreeMap<String, ByteString>,
}

impl Object for ConfigMap {
    const KIND: Kind = Kind::new("v1", "ConfigMap", "configmaps");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    /// `kubectl apply` keeps a second copy of everything in an annotation.
    fn trim(&mut self, _driver: &str) -> bool {
        self.metadata.annotations = <_>::default();
        true
    }
}

/// One version of the source.
pub struct Reading {
    pub files: Result<Files, String>,
    pub version: String,
    /// Where its events go.
    pub subject: Option<Subject>,
}

pub struct Source {
    place: Place,
    changed: Arc<Notify>,
    /// The modules that the policy names by absolute path.
    paths: Vec<PathBuf>,
    /// What was last read.
    read: Option<(String, Stamps)>,
}

enum Place {
    ConfigMap { cache: Arc<Cache<ConfigMap>>, subject: Subject, _subscription: Subscription },
    Folder(PathBuf),
}

/// Enough of each file's state to tell that it has changed.
type Stamps = BTreeMap<PathBuf, Option<[i64; 4]>>;

impl Source {
    pub fn new(flags: &OwnFlags, lease_namespace: &str, api: &Api) -> Result<Option<Self>> {
        let changed = Arc::new(Notify::new());
        let place = match (flags.policy_configmap.as_deref().filter(|name| !name.is_empty()), &flags.policy_dir) {
            (Some(name), _) => {
                let own = pod_namespace().unwrap_or_else(|| lease_namespace.into());
                let (namespace, name) = name.split_once('/').unwrap_or((&own, name));
                ensure!(
                    syntax::is_dns_label(namespace) && syntax::is_dns_subdomain(name),
                    "--policy-configmap takes [NAMESPACE/]NAME"
                );
                let cache = Cache::of(api.urgent().at(ConfigMap::KIND, namespace).named(name), &Text::default());
                let notify = changed.clone();
                Place::ConfigMap {
                    _subscription: cache.subscribe(move |_, _| notify.notify_one()),
                    subject: Subject {
                        kind: &ConfigMap::KIND,
                        namespace: namespace.into(),
                        name: name.into(),
                        uid: Text::default(),
                    },
                    cache,
                }
            }
            (None, Some(folder)) => Place::Folder(std::path::absolute(folder)?),
            (None, None) => return Ok(None),
        };
        Ok(Some(Self { place, changed, paths: Vec::new(), read: None }))
    }

    pub fn name(&self) -> String {
        match &self.place {
            Place::ConfigMap { subject, .. } => format!("{}/{}", subject.namespace, subject.name),
            Place::Folder(folder) => folder.display().to_string(),
        }
    }

    /// Waits for a version other than the last one returned.
    pub async fn next(&mut self) -> Reading {
        let mut polled = None;
        loop {
            if let Some(version) = self.version().await {
                let stamps = self.stamps();
                let is_new = self.read.as_ref().is_none_or(|read| (&read.0, &read.1) != (&version, &stamps));
                let is_steady = [self.read.as_ref().map(|read| &read.1), polled.as_ref()].contains(&Some(&stamps));
                if is_new && (is_steady || self.read.is_none()) {
                    let reading = self.read().await;
                    if self.stamps() == stamps {
                        self.paths = reading.files.as_ref().map(policy::paths).unwrap_or_default();
                        self.read = Some((version, self.stamps()));
                        return reading;
                    }
                }
                polled = Some(stamps);
            }
            let _ = timeout(POLL, self.changed.notified()).await;
        }
    }

    /// `None` while it cannot be known. An API outage is no change of policy.
    async fn version(&self) -> Option<String> {
        let Place::ConfigMap { cache, subject, .. } = &self.place else { return Some(String::new()) };
        match cache.current().await {
            Ok(()) => {
                Some(cache.get(&subject.name).map(|map| map.metadata.resource_version.to_string()).unwrap_or_default())
            }
            Err(problem) => self.read.is_none().then(|| problem.to_string()),
        }
    }

    fn stamps(&self) -> Stamps {
        let mut paths = self.paths.clone();
        if let Place::Folder(folder) = &self.place {
            paths.extend(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        }
        let stamp = |path: &Path| {
            path.metadata().ok().map(|file| [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()])
        };
        paths.into_iter().map(|path| (path.clone(), stamp(&path))).collect()
    }

    async fn read(&mut self) -> Reading {
        match &mut self.place {
            Place::Folder(folder) => {
                let folder = folder.clone();
                let files = spawn_blocking(move || policy::read_dir(&folder)).await.map_err(Into::into).flatten();
                Reading { files: files.map_err(|error| format!("{error:#}")), version: String::new(), subject: None }
            }
            Place::ConfigMap { cache, subject, .. } => {
                let (files, version) = match (cache.get(&subject.name), &*cache.health().borrow()) {
                    (Some(map), _) => {
                        subject.uid = map.metadata.uid.clone();
                        let texts = map.data.iter().map(|(key, text)| (key.clone(), text.clone().into_bytes()));
                        let modules = map.binary_data.iter().map(|(key, bytes)| (key.clone(), bytes.0.clone()));
                        (Ok(texts.chain(modules).collect()), map.metadata.resource_version.to_string())
                    }
                    (None, Health::Failing(problem)) => (Err(problem.clone()), String::new()),
                    (None, _) => (
                        Err("the ConfigMap does not exist or was deleted; \"no policy\" is `plugins: []`".into()),
                        String::new(),
                    ),
                };
                Reading { files, version, subject: Some(subject.clone()) }
            }
        }
    }
}
