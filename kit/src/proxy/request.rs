//! Reads an HTTP request the way the API server does: as a verb on a resource.

use std::time::Instant;

use http::Method;
use hyper::body::Bytes;

/// One request to the API server.
#[derive(Clone, Debug)]
pub struct ApiRequest {
    /// As in RBAC: `get`, `list`, `watch`, `create`, `update`, `patch` or `delete`.
    pub verb: &'static str,
    /// As in RBAC, such as `leases` or `volumeattachments/status`. Empty for discovery.
    pub resource: String,
    /// Empty for a list or a watch, and for a create whose body is not JSON.
    pub name: String,
    pub body: Bytes,
    pub at: Instant,
}

impl ApiRequest {
    pub(super) fn parse(head: &http::request::Parts, body: Bytes) -> Self {
        let segments: Vec<_> = head.uri.path().split('/').skip(1).collect();
        let path = match segments.as_slice() {
            ["api", _, rest @ ..] | ["apis", _, _, rest @ ..] => rest,
            _ => &[],
        };
        let (resource, name) = match path {
            ["namespaces", _, resource] | [resource] => (resource.to_string(), ""),
            ["namespaces", _, resource, name] | [resource, name] => (resource.to_string(), *name),
            ["namespaces", _, resource, name, part] | [resource, name, part] => (format!("{resource}/{part}"), *name),
            _ => (String::new(), ""),
        };
        let watches = head.uri.query().unwrap_or("").split('&').any(|pair| matches!(pair, "watch=true" | "watch=1"));
        let verb = match head.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ if watches => "watch",
            _ if name.is_empty() => "list",
            _ => "get",
        };
        let mut request = Self { verb, resource, name: name.to_owned(), body, at: Instant::now() };
        if verb == "create" && name.is_empty() {
            request.name = request.json()["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        }
        request
    }

    /// The body, or null if it is not JSON.
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn is(&self, verb: &str, resource: &str) -> bool {
        self.verb == verb && self.resource == resource
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.verb, "get" | "list" | "watch")
    }

    /// Whether it is about a page of Sutler's journal.
    pub fn is_journal(&self) -> bool {
        self.resource == "leases" && self.name.starts_with("sutler-journal-")
    }

    /// Whether it is about a leader's Lease.
    pub fn is_election(&self) -> bool {
        self.resource == "leases" && !self.is_journal()
    }

    /// Whether it is a step in a volume's life: a write, but not an event or a Lease renewal.
    pub fn is_effect(&self) -> bool {
        self.is_write() && !self.is_election() && self.resource != "events"
    }
}
