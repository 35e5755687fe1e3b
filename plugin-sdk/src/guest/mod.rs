//! The edge between the generated WIT bindings and the SDK's plain types.

mod arena;

use std::marker::PhantomData;
use std::time::Duration;

use bindings::exports::sutler::policy::{configure, provision, reclaim};
use bindings::sutler::policy::{host, provisioning, reclaiming, types};

use crate::{
    Claim, ClaimRef, DataSource, Deletion, Grant, Grants, Lazy, Map, Metadata, Node, Plan, Plugin, Reclaim, Refusal,
    Request, SecretRef, Volume, settings,
};

#[allow(missing_docs)]
pub mod bindings {
    wit_bindgen::generate!({
        path: "wit",
        world: "plugin",
        pub_export_macro: true,
        export_macro_name: "export_hooks",
    });
}

pub(crate) use host::log;

/// Implements the WIT exports for `P`.
pub struct Exports<P>(PhantomData<P>);

impl<P: Plugin> configure::Guest for Exports<P> {
    fn configure() -> Result<(), configure::Invalid> {
        report_panics();
        let grants = Grants(Grant::ALL.into_iter().filter(|grant| host::granted(grant.name())).collect());
        settings::parse::<P>(&host::settings())
            .and_then(|plugin| plugin.check(&grants))
            .map_err(|invalid| configure::Invalid { key: invalid.key, message: invalid.message })
    }
}

impl<P: Plugin> provision::Guest for Exports<P> {
    fn provision(request: provisioning::Request, plan: provisioning::Plan) -> provision::Verdict {
        let plugin = start::<P>();
        // The instance ends with the call, and takes these with it.
        let (request, stored) = &*Box::leak(Box::new((request, plan)));
        let mut plan = read_plan(stored);
        match plugin.provision(&read_request(request), &mut plan) {
            Ok(()) => {
                write_plan(plan, stored);
                provision::Verdict::Allow
            }
            Err(Refusal::Deny(reason)) => provision::Verdict::Deny(reason),
            Err(Refusal::Defer { reason, after }) => provision::Verdict::Defer(deferral(reason, after)),
        }
    }
}

impl<P: Plugin> reclaim::Guest for Exports<P> {
    fn reclaim(deletion: reclaiming::Deletion) -> reclaim::Verdict {
        match start::<P>().reclaim(&read_deletion(&deletion)) {
            Reclaim::Delete => reclaim::Verdict::Delete,
            Reclaim::Keep(reason) => reclaim::Verdict::Keep(reason),
            Reclaim::Defer { reason, after } => reclaim::Verdict::Defer(deferral(reason, after)),
        }
    }
}

/// Without this a panic is a bare `unreachable` trap.
fn report_panics() {
    std::panic::set_hook(Box::new(|panic| host::fail(&panic.to_string())));
}

fn start<P: Plugin>() -> P {
    report_panics();
    settings::parse(&host::settings()).unwrap_or_else(|invalid| panic!("settings: {invalid}"))
}

fn deferral(reason: String, after: Duration) -> types::Deferral {
    types::Deferral { reason, seconds: after.as_secs().saturating_add((after.subsec_nanos() > 0).into()) }
}

fn map(pairs: types::Pairs) -> Map {
    // Not `collect`, which would link a sort into every plugin.
    let mut map = Map::new();
    map.extend(pairs);
    map
}

fn pairs(map: Map) -> types::Pairs {
    map.into_iter().collect()
}

fn metadata(object: provisioning::Metadata) -> Metadata {
    Metadata { name: object.name, labels: map(object.labels), annotations: map(object.annotations) }
}

fn read_request(request: &'static provisioning::Request) -> Request {
    let claim = request.claim();
    Request {
        claim: Claim {
            namespace: claim.namespace,
            name: claim.name,
            uid: claim.uid,
            labels: map(claim.labels),
            annotations: map(claim.annotations),
            access_modes: claim.access_modes,
            block: claim.block,
            requested: claim.requested,
            limit: claim.limit,
        },
        namespace: Lazy::new(|| metadata(request.namespace())),
        class: Lazy::new(|| metadata(request.class())),
        node: Lazy::new(|| request.node().map(|node| Node { name: node.name, labels: map(node.labels) })),
        data_source: Lazy::new(|| {
            request.data_source().map(|from| DataSource { kind: from.kind, namespace: from.namespace, name: from.name })
        }),
        mutable_parameters: Lazy::new(|| map(request.mutable_parameters())),
        requisite_topology: Lazy::new(|| request.requisite_topology().into_iter().map(map).collect()),
        driver: Lazy::new(|| request.driver()),
        now: request.now(),
    }
}

fn read_plan(plan: &'static provisioning::Plan) -> Plan {
    Plan {
        name: plan.name(),
        exact_name: plan.exact_name(),
        parameters: Lazy::new(|| map(plan.parameters())),
        size: plan.size(),
        fs_type: Lazy::new(|| plan.fs_type()),
        mount_options: Lazy::new(|| plan.mount_options()),
        preferred_topology: Lazy::new(|| plan.preferred_topology().into_iter().map(map).collect()),
        labels: Lazy::new(|| map(plan.labels())),
        annotations: Lazy::new(|| map(plan.annotations())),
        secrets: Lazy::new(|| {
            let mut secrets = std::collections::BTreeMap::new();
            for provisioning::SecretRef { purpose, namespace, name } in plan.secrets() {
                secrets.insert(purpose, SecretRef { namespace, name });
            }
            secrets
        }),
        retain: plan.retain(),
    }
}

fn write_plan(plan: Plan, stored: &provisioning::Plan) {
    stored.set_name(&plan.name);
    stored.set_exact_name(plan.exact_name);
    stored.set_size(plan.size);
    stored.set_retain(plan.retain);
    if let Some(parameters) = plan.parameters.changed() {
        stored.set_parameters(&pairs(parameters));
    }
    if let Some(fs_type) = plan.fs_type.changed() {
        stored.set_fs_type(&fs_type);
    }
    if let Some(options) = plan.mount_options.changed() {
        stored.set_mount_options(&options);
    }
    if let Some(segments) = plan.preferred_topology.changed() {
        stored.set_preferred_topology(&segments.into_iter().map(pairs).collect::<Vec<_>>());
    }
    if let Some(labels) = plan.labels.changed() {
        stored.set_labels(&pairs(labels));
    }
    if let Some(annotations) = plan.annotations.changed() {
        stored.set_annotations(&pairs(annotations));
    }
    if let Some(secrets) = plan.secrets.changed() {
        let reference = |(purpose, SecretRef { namespace, name })| provisioning::SecretRef { purpose, namespace, name };
        stored.set_secrets(&secrets.into_iter().map(reference).collect::<Vec<_>>());
    }
}

fn read_deletion(deletion: &reclaiming::Deletion) -> Deletion {
    let volume = deletion.volume();
    Deletion {
        volume: Volume {
            name: volume.name,
            driver: volume.driver,
            handle: volume.handle,
            class: volume.class,
            size: volume.size,
            labels: map(volume.labels),
            annotations: map(volume.annotations),
            attributes: map(volume.attributes),
            claim: ClaimRef { namespace: volume.claim.namespace, name: volume.claim.name, uid: volume.claim.uid },
        },
        deferred_since: deletion.deferred_since(),
        now: deletion.now(),
    }
}
