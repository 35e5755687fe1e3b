//! Requests to the API server. Each has a deadline, few are in flight at once, a 429 slows them all,
//! and a failure names its verb and resource.

mod client;
mod error;
mod list;

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response, StatusCode, header};
use kube::{
    Client, Config,
    api::{GetParams, ListParams, Patch, PatchParams, PostParams, WatchParams},
    client::Body,
    core::Status,
};
use prost::bytes::Bytes;
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json, value::RawValue};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

pub use self::{
    client::configure,
    error::{ApiError, Result, found},
    list::Page,
};
use super::pace::Pace;
use crate::objects::{Kind, Meta, Object, Version};

/// Admission webhooks may take up to 30 s.
const DEADLINE: Duration = Duration::from_secs(35);
/// Enough to keep a distant API server busy. Each costs a connection.
const IN_FLIGHT: usize = 32;

/// The metadata of a [patch](Resource::patch) that removes these finalizers.
pub fn without_finalizers(finalizers: &[&str]) -> Value {
    json!({"$deleteFromPrimitiveList/finalizers": finalizers})
}

#[derive(Clone)]
pub struct Api {
    client: Client,
    pace: Arc<Pace>,
    /// Bounds the work lane's requests.
    permits: Arc<Semaphore>,
    lane: Lane,
}

#[derive(Clone, Copy)]
enum Lane {
    Work,
    /// Many workers wait for this one request, so it waits for none of them. A write still counts against the rate.
    Urgent,
    /// Uses only what the rate limit has to spare.
    Background,
}

impl Api {
    pub fn new(config: Config) -> anyhow::Result<Self> {
        let permits = Arc::new(Semaphore::new(IN_FLIGHT));
        Ok(Self { client: client::build(config)?, pace: Arc::new(Pace::new(0., 0)), permits, lane: Lane::Work })
    }

    /// This client with a rate limit of its own.
    pub fn limited(&self, per_second: f64, burst: u32) -> Self {
        Self { pace: Arc::new(Pace::new(per_second, burst)), ..self.clone() }
    }

    pub fn urgent(&self) -> Self {
        Self { lane: Lane::Urgent, ..self.clone() }
    }

    pub fn background(&self) -> Self {
        Self { lane: Lane::Background, ..self.clone() }
    }

    /// Whether real work has requests in flight.
    pub fn is_busy(&self) -> bool {
        self.permits.available_permits() < IN_FLIGHT
    }

    /// Whether real work has as many requests in flight as it may.
    pub fn is_saturated(&self) -> bool {
        self.permits.available_permits() == 0
    }

    /// The objects of a kind in `namespace`, or in the whole cluster if that is empty.
    pub fn at(&self, kind: Kind, namespace: &str) -> Resource {
        self.resource(kind.api_version, kind.plural, namespace)
    }

    pub fn all<T: Object>(&self) -> Resource {
        self.at(T::KIND, "")
    }

    pub fn resource(&self, api_version: &str, plural: &str, namespace: &str) -> Resource {
        let (root, mut name) = match api_version.split_once('/') {
            Some((group, _)) => ("apis", format!("{plural}.{group}")),
            None => ("api", plural.to_owned()),
        };
        let mut path = format!("/{root}/{api_version}/");
        if !namespace.is_empty() {
            path += &format!("namespaces/{namespace}/");
            name += &format!(" in namespace {namespace}");
        }
        Resource {
            api: self.clone(),
            requests: kube::core::Request::new(path + plural),
            name,
            selector: <_>::default(),
        }
    }
}

#[derive(Clone)]
pub struct Resource {
    api: Api,
    requests: kube::core::Request,
    name: String,
    selector: ListParams,
}

type Built = std::result::Result<Request<Vec<u8>>, kube::core::request::Error>;

impl Resource {
    /// Narrows lists and watches to one name.
    pub fn named(mut self, name: &str) -> Self {
        let escaped = name.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
        self.selector.field_selector = Some(format!("metadata.name={escaped}"));
        self
    }

    pub fn labelled(mut self, selector: &str) -> Self {
        self.selector.label_selector = Some(selector.into());
        self
    }

    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        found(self.call("get", self.at_name(name, |name| self.requests.get(name, &GetParams::default()))).await)
    }

    /// Says why an object of a list or a watch is ignored.
    pub(super) fn pass_over(&self, item: &RawValue, error: &serde_json::Error) {
        let name = serde_json::from_str::<Value>(item.get()).unwrap_or_default()["metadata"]["name"].take();
        tracing::warn!(resource = self.name, %name, error = error.to_string(), "ignoring an unreadable object");
    }

    /// Opens a stream of the changes after `version`, which the server ends after `seconds`.
    pub async fn watch(&self, version: Version, seconds: u32) -> Result<Body> {
        let parameters = WatchParams {
            label_selector: self.selector.label_selector.clone(),
            field_selector: self.selector.field_selector.clone(),
            ..WatchParams::default().timeout(seconds)
        };
        let request = self.requests.watch(&parameters, &version.to_string());
        let request = request.map_err(|error| self.failure("watch", None, &error))?;
        self.within_deadline("watch", self.send("watch", request)).await.map(Response::into_body)
    }

    pub async fn create<T: DeserializeOwned>(&self, object: &impl Serialize) -> Result<T> {
        self.call("create", to_json(object).and_then(|body| self.requests.create(&PostParams::default(), body))).await
    }

    /// Replaces an object, if it still has the resource version in `object`.
    pub async fn update<T: DeserializeOwned>(&self, name: &str, object: &impl Serialize) -> Result<T> {
        let request = to_json(object).and_then(|body| self.requests.replace(name, &PostParams::default(), body));
        self.call("update", request).await
    }

    /// Applies a strategic merge patch, which adds to or removes from the finalizers without touching the others.
    /// It fails if the object was replaced by another of the same name.
    pub async fn patch<T: DeserializeOwned>(&self, object: &Meta, mut patch: Value) -> Result<T> {
        patch["metadata"]["uid"] = json!(object.uid);
        self.call("patch", self.requests.patch(&object.name, &PatchParams::default(), &Patch::Strategic(patch))).await
    }

    /// Removes these finalizers and no others. Returns `None` if the object has gone.
    pub async fn remove_finalizers<T: DeserializeOwned>(&self, object: &Meta, ours: &[&str]) -> Result<Option<T>> {
        found(self.patch(object, json!({"metadata": without_finalizers(ours)})).await)
    }

    /// The same, for an object that is being deleted or is about to be. Its record of field owners goes too: keeping
    /// that up to date is a quarter of the API server's work for the patch.
    pub async fn let_go<T: DeserializeOwned>(&self, object: &Meta, ours: &[&str]) -> Result<Option<T>> {
        let mut metadata = without_finalizers(ours);
        metadata["managedFields"] = json!([{}]);
        found(self.patch(object, json!({"metadata": metadata})).await)
    }

    pub async fn merge<T: DeserializeOwned>(&self, name: &str, patch: Value) -> Result<T> {
        self.call("patch", self.requests.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await
    }

    pub async fn patch_status<T: DeserializeOwned>(&self, object: &Meta, status: Value) -> Result<T> {
        let patch = Patch::Merge(json!({"metadata": {"uid": object.uid}, "status": status}));
        let request = self.requests.patch_subresource("status", &object.name, &PatchParams::default(), &patch);
        let name = self.name.replacen('.', "/status.", 1);
        self.call("patch", request).await.map_err(|error| ApiError { resource: name, ..error })
    }

    /// Deletes this very object. One that has gone, or been replaced, needs no deleting.
    pub async fn delete(&self, object: &Meta) -> Result<()> {
        let preconditions = kube::api::Preconditions { uid: Some(object.uid.to_string()), resource_version: None };
        let parameters = kube::api::DeleteParams::default().preconditions(preconditions);
        match self.call::<IgnoredAny>("delete", self.requests.delete(&object.name, &parameters)).await {
            Err(error) if !error.is_not_found() && !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }

    /// Refuses a name that would change the request's path: a tenant chooses the name of a data source.
    fn at_name(&self, name: &str, build: impl FnOnce(&str) -> Built) -> Built {
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '%', '?', '#']) {
            return Err(kube::core::request::Error::Validation(format!("{name:?} is not an object's name")));
        }
        build(name)
    }

    async fn call<T: DeserializeOwned>(&self, verb: &'static str, request: Built) -> Result<T> {
        let body = self.fetch(verb, request).await?;
        serde_json::from_slice(&body).map_err(|error| self.failure(verb, None, &error))
    }

    async fn fetch(&self, verb: &'static str, request: Built) -> Result<Bytes> {
        let request = request.and_then(unchecked).map_err(|error| self.failure(verb, Some(400), &error))?;
        let _permit = match self.api.lane {
            Lane::Work => self.api.permits.acquire().await.ok(),
            _ => None,
        };
        let give_up = Instant::now() + DEADLINE;
        loop {
            match self.api.lane {
                Lane::Background => self.api.pace.admit_spare().await,
                Lane::Work => self.api.pace.admit().await,
                Lane::Urgent => {
                    if request.method() != Method::GET {
                        self.api.pace.charge();
                    }
                    self.api.pace.wait(Duration::ZERO).await;
                }
            }
            let exchange = async {
                let body = self.send(verb, request.clone()).await?.into_body();
                body.collect_bytes().await.map_err(|error| self.failure(verb, None, &error))
            };
            match self.within_deadline(verb, exchange).await {
                Err(error) if error.code == Some(429) && Instant::now() < give_up => {}
                result => return result,
            }
        }
    }

    async fn send(&self, verb: &'static str, request: Request<Vec<u8>>) -> Result<Response<Body>> {
        let response = self.api.client.send(request.map(Body::from)).await;
        let response = response.map_err(|error| self.failure(verb, None, &error))?;
        let code = response.status();
        if code.is_success() {
            return Ok(response);
        }
        if code == StatusCode::TOO_MANY_REQUESTS {
            let seconds =
                response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            self.api.pace.pause(Duration::from_secs(seconds.unwrap_or(1).clamp(1, 10)));
        }
        let body = response.into_body().collect_bytes().await.unwrap_or_default();
        let message = serde_json::from_slice(&body).map_or_else(|_| code.to_string(), |status: Status| status.message);
        Err(ApiError { verb, resource: self.name.clone(), code: Some(code.as_u16()), message })
    }

    async fn within_deadline<T>(&self, verb: &'static str, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(DEADLINE, work).await.unwrap_or_else(|elapsed| Err(self.failure(verb, None, &elapsed)))
    }

    pub fn failure(
        &self,
        verb: &'static str,
        code: Option<u16>,
        error: &(dyn std::error::Error + 'static),
    ) -> ApiError {
        let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        ApiError { verb, resource: self.name.clone(), code, message: cause.to_string() }
    }
}

/// Spares the API server its search for unknown and repeated fields, which would only lead to a warning header.
fn unchecked(mut request: Request<Vec<u8>>) -> Built {
    if matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH) {
        let uri = format!("{}?fieldValidation=Ignore", request.uri().path()).parse();
        *request.uri_mut() = uri.map_err(|error| kube::core::request::Error::BuildRequest(http::Error::from(error)))?;
    }
    Ok(request)
}

fn to_json(object: &impl Serialize) -> std::result::Result<Vec<u8>, kube::core::request::Error> {
    serde_json::to_vec(object).map_err(kube::core::request::Error::SerializeBody)
}
