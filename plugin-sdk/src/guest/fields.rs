//! Each field of the request and the plan, read from the host and written back.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use super::bindings::sutler::policy::{provisioning as wit, types::Pairs};
use super::map;
use crate::lazy::{Field, field};
use crate::{Claim, DataSource, Lazy, Map, Metadata, Node, Plan, Request, SecretRef};

/// An instance serves one call.
static HANDLES: OnceLock<(wit::Request, wit::Plan)> = OnceLock::new();

fn handles() -> &'static (wit::Request, wit::Plan) {
    HANDLES.get().expect("the provision hook is running")
}

pub fn read(request: wit::Request, plan: wit::Plan) -> (Request, Plan) {
    let (request, plan) = HANDLES.get_or_init(|| (request, plan));
    let claim = request.claim();
    let request = Request {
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
        namespace: Lazy::on_host(),
        class: Lazy::on_host(),
        node: Lazy::on_host(),
        data_source: Lazy::on_host(),
        mutable_parameters: Lazy::on_host(),
        requisite_topology: Lazy::on_host(),
        driver: Lazy::on_host(),
        now: request.now(),
    };
    let plan = Plan {
        name: plan.name(),
        exact_name: plan.exact_name(),
        parameters: Lazy::on_host(),
        size: plan.size(),
        fs_type: Lazy::on_host(),
        mount_options: Lazy::on_host(),
        preferred_topology: Lazy::on_host(),
        labels: Lazy::on_host(),
        annotations: Lazy::on_host(),
        secrets: Lazy::on_host(),
        retain: plan.retain(),
    };
    (request, plan)
}

pub fn write(plan: Plan) {
    let (_, stored) = handles();
    stored.set_name(&plan.name);
    stored.set_exact_name(plan.exact_name);
    stored.set_size(plan.size);
    stored.set_retain(plan.retain);
    plan.parameters.write_back();
    plan.fs_type.write_back();
    plan.mount_options.write_back();
    plan.preferred_topology.write_back();
    plan.labels.write_back();
    plan.annotations.write_back();
    plan.secrets.write_back();
}

/// Ties fields to their WIT methods: `Field: Type = getter => conversion`, and for the plan also a setter.
macro_rules! fields {
    ($handle:tt; $($field:ident: $type:ty = $get:ident => $from:expr $(, $set:ident => $into:expr)?;)*) => {$(
        impl Field<$type> for field::$field {
            fn fetch() -> $type {
                $from(handles().$handle.$get())
            }

            $(fn store(value: $type) {
                handles().$handle.$set(&$into(value));
            })?
        }
    )*};
}

fields! { 0;
    Namespace: Metadata = namespace => metadata;
    Class: Metadata = class => metadata;
    Node: Option<Node> = node => node;
    DataSource: Option<DataSource> = data_source => data_source;
    MutableParameters: Map = mutable_parameters => map;
    RequisiteTopology: Vec<Map> = requisite_topology => segments;
    Driver: String = driver => String::from;
}

fields! { 1;
    Parameters: Map = parameters => map, set_parameters => Pairs::from_iter;
    FsType: String = fs_type => String::from, set_fs_type => String::from;
    MountOptions: Vec<String> = mount_options => Vec::from, set_mount_options => Vec::from;
    PreferredTopology: Vec<Map> = preferred_topology => segments, set_preferred_topology => segment_pairs;
    Labels: Map = labels => map, set_labels => Pairs::from_iter;
    Annotations: Map = annotations => map, set_annotations => Pairs::from_iter;
    Secrets: BTreeMap<String, SecretRef> = secrets => secrets, set_secrets => secret_list;
}

fn metadata(object: wit::Metadata) -> Metadata {
    Metadata { name: object.name, labels: map(object.labels), annotations: map(object.annotations) }
}

fn node(node: Option<wit::Node>) -> Option<Node> {
    node.map(|node| Node { name: node.name, labels: map(node.labels) })
}

fn data_source(source: Option<wit::DataSource>) -> Option<DataSource> {
    source.map(|wit::DataSource { kind, namespace, name }| DataSource { kind, namespace, name })
}

fn segments(list: Vec<Pairs>) -> Vec<Map> {
    list.into_iter().map(map).collect()
}

fn segment_pairs(list: Vec<Map>) -> Vec<Pairs> {
    list.into_iter().map(Pairs::from_iter).collect()
}

fn secrets(list: Vec<wit::SecretRef>) -> BTreeMap<String, SecretRef> {
    let entry = |wit::SecretRef { purpose, namespace, name }| (purpose, SecretRef { namespace, name });
    list.into_iter().map(entry).collect()
}

fn secret_list(secrets: BTreeMap<String, SecretRef>) -> Vec<wit::SecretRef> {
    let reference = |(purpose, SecretRef { namespace, name })| wit::SecretRef { purpose, namespace, name };
    secrets.into_iter().map(reference).collect()
}
