//! The edge between the generated WIT bindings and the SDK's plain types.

mod arena;
mod fields;

use std::marker::PhantomData;
use std::time::Duration;

use bindings::exports::sutler::policy::{configure, provision, reclaim};
use bindings::sutler::policy::{host, provisioning, reclaiming, types};

use crate::{ClaimRef, Deletion, Grant, Grants, Map, Plugin, Reclaim, Refusal, Volume, settings};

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
        let (request, mut plan) = fields::read(request, plan);
        match plugin.provision(&request, &mut plan) {
            Ok(()) => {
                fields::write(plan);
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
