//! Calling a plugin. Each call gets a fresh instance, so nothing passes from one tenant's claim to the next.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use wasmtime::{
    Store,
    component::{Component, ComponentExportIndex, HasSelf, Instance, InstancePre, Linker, Resource},
};

use super::{
    Hook, Plugin, engine,
    imports::{self, Call, Input, exports::sutler::policy as hooks, sutler::policy as api},
    meter::Meter,
    wasi,
};
use crate::plan::{Plan, Reclaim, Request};

/// Any compatible version matches.
const VERSION: &str = "0.1.0";
/// Resource handles that a call may hold. They cost the host memory that the memory limit does not count.
const MAX_HANDLES: usize = 1000;

type ProvisionArguments = (Resource<api::provisioning::Request>, Resource<api::provisioning::Plan>);
type ReclaimArguments = (Resource<api::reclaiming::Deletion>,);

/// A compiled component with its imports resolved.
pub struct Module {
    pub digest: String,
    shared: &'static engine::Shared,
    linked: InstancePre<Call>,
    configure: Option<ComponentExportIndex>,
    provision: Option<ComponentExportIndex>,
    reclaim: Option<ComponentExportIndex>,
}

impl Module {
    pub fn link(component: &Component, digest: String) -> Result<Self> {
        let hook = |name: &str| {
            let interface = component.get_export_index(None, format!("sutler:policy/{name}@{VERSION}"))?;
            component.get_export_index(Some(&interface), name)
        };
        let (configure, provision, reclaim) = (hook("configure"), hook("provision"), hook("reclaim"));
        ensure!(
            provision.is_some() || reclaim.is_some(),
            "it was built for another interface: it exports {:?}, and no hook of sutler:policy@{VERSION}",
            component.component_type().exports(component.engine()).map(|(name, _)| name).collect::<Vec<_>>()
        );

        let mut linker = Linker::new(component.engine());
        imports::Plugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |call| call)?;
        wasi::define(&mut linker, component)?;
        let linked = linker
            .instantiate_pre(component)
            .map_err(|error| anyhow!("it was built for another interface, or a newer Sutler: {error:#}"))?;
        Ok(Self { digest, shared: engine::shared()?, linked, configure, provision, reclaim })
    }

    pub fn exports(&self, hook: Hook) -> bool {
        match hook {
            Hook::Provision => self.provision.is_some(),
            Hook::Reclaim => self.reclaim.is_some(),
        }
    }
}

/// What a call cost, the instance's making and clearing included.
pub struct Usage {
    pub time: Duration,
    pub memory: usize,
    pub log: Vec<String>,
}

/// A plugin's answer, or the cause of its fault.
pub type Answer<T> = Result<T, String>;

impl Plugin {
    /// Checks that the hooks have the right types, and has the plugin check its settings.
    pub(super) fn configure(&self) -> Answer<Result<(), hooks::configure::Invalid>> {
        let module = &self.module;
        let (answer, usage) = self.call(Input::Settings, |store, instance| {
            let mismatch = |error| wasmtime::format_err!("a hook was built for another interface: {error:#}");
            if let Some(hook) = module.provision {
                let typed =
                    instance.get_typed_func::<ProvisionArguments, (hooks::provision::Verdict,)>(&mut *store, hook);
                typed.map_err(mismatch)?;
            }
            if let Some(hook) = module.reclaim {
                let typed = instance.get_typed_func::<ReclaimArguments, (hooks::reclaim::Verdict,)>(&mut *store, hook);
                typed.map_err(mismatch)?;
            }
            match module.configure {
                Some(hook) => {
                    Ok(instance.get_typed_func::<(), (_,)>(&mut *store, hook).map_err(mismatch)?.call(store, ())?.0)
                }
                None => Ok(Ok(())),
            }
        });
        // Runtimes of other languages print an exception before they trap.
        answer.map_err(|cause| match &usage.log[..] {
            [] => cause,
            log => format!("{cause}; its log ends: {}", log[log.len().saturating_sub(5)..].join(" ")),
        })
    }

    pub(super) fn provision(
        &self,
        request: &Arc<Request>,
        plan: &Plan,
    ) -> (Answer<(hooks::provision::Verdict, Plan)>, Usage) {
        self.call(Input::Provision(request.clone(), Box::new(plan.clone())), |store, instance| {
            let hook = self.module.provision.ok_or_else(|| wasmtime::format_err!("it has no provision hook"))?;
            let hook = instance.get_typed_func::<ProvisionArguments, (_,)>(&mut *store, hook)?;
            let (verdict,) = hook.call(&mut *store, (Resource::new_own(0), Resource::new_own(0)))?;
            Ok((verdict, store.data_mut().take_plan()?))
        })
    }

    pub(super) fn reclaim(&self, request: &Arc<Reclaim>) -> (Answer<hooks::reclaim::Verdict>, Usage) {
        self.call(Input::Reclaim(request.clone()), |store, instance| {
            let hook = self.module.reclaim.ok_or_else(|| wasmtime::format_err!("it has no reclaim hook"))?;
            let hook = instance.get_typed_func::<ReclaimArguments, (_,)>(&mut *store, hook)?;
            Ok(hook.call(store, (Resource::new_own(0),))?.0)
        })
    }

    fn call<T>(
        &self,
        input: Input,
        run: impl FnOnce(&mut Store<Call>, Instance) -> wasmtime::Result<T>,
    ) -> (Answer<T>, Usage) {
        let (shared, limits) = (self.module.shared, self.entry.limits);
        let _slot = shared.slot();
        let started = Instant::now();
        let call = Call::new(input, self.settings.clone(), self.entry.granted(), Meter::start(limits));
        let mut store = Store::new(&shared.engine, call);
        store.limiter(|call| &mut call.meter);
        store.set_hostcall_fuel(limits.output);
        store.set_max_component_handles(MAX_HANDLES);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|store| store.data().meter.on_tick());

        let result = self.module.linked.instantiate(&mut store).and_then(|instance| run(&mut store, instance));
        let meter = store.into_data().meter;
        let answer = result.map_err(|error| meter.cause(&error));
        (answer, Usage { time: started.elapsed(), memory: meter.memory, log: meter.log() })
    }
}
