//! The host's side of `sutler:policy`: what a plugin reads, and the copy of the plan that it writes to.
//!
//! Setters take anything. The plan is checked as a whole once the hook has returned.

use std::sync::Arc;

use self::sutler::policy::{host, provisioning, reclaiming, types, types::Pairs};
use wasmtime::{Result, bail, component::Resource, format_err};

use super::meter::Meter;
use crate::{
    objects::{Map, Meta, ReclaimPolicy, SecretRef, Timestamp, VolumeMode},
    plan::{Grants, Name, Plan, Reclaim, Request, SecretUse},
};

wasmtime::component::bindgen!({ path: "wit", world: "plugin", imports: { default: trappable } });

/// All that one instance can reach. It has one of each resource at most, so handles carry no data.
pub struct Call {
    input: Input,
    settings: Arc<str>,
    grants: Grants,
    pub meter: Meter,
    /// What WASI offers as randomness: the same sequence in every call.
    pub random: fastrand::Rng,
}

pub enum Input {
    Settings,
    Provision(Arc<Request>, Box<Plan>),
    Reclaim(Arc<Reclaim>),
}

impl Call {
    pub fn new(input: Input, settings: Arc<str>, grants: Grants, meter: Meter) -> Self {
        Self { input, settings, grants, meter, random: fastrand::Rng::with_seed(0) }
    }

    pub fn take_plan(&mut self) -> Result<Plan> {
        let Input::Provision(_, plan) = std::mem::replace(&mut self.input, Input::Settings) else { bail!("no plan") };
        Ok(*plan)
    }

    fn request(&self) -> Result<&Request> {
        let Input::Provision(request, _) = &self.input else { bail!("this hook has no request") };
        Ok(request)
    }

    fn plan(&mut self) -> Result<&mut Plan> {
        let Input::Provision(_, plan) = &mut self.input else { bail!("this hook has no plan") };
        Ok(plan)
    }

    fn deletion(&self) -> Result<&Reclaim> {
        let Input::Reclaim(deletion) = &self.input else { bail!("this hook has no deletion") };
        Ok(deletion)
    }
}

fn pairs(map: &Map) -> Pairs {
    map.iter().map(|(key, value)| (key.clone(), value.clone())).collect()
}

fn metadata(meta: &Meta) -> provisioning::Metadata {
    let (labels, annotations) = (pairs(&meta.labels), pairs(&meta.annotations));
    provisioning::Metadata { name: meta.name.to_string(), labels, annotations }
}

fn unsigned(number: i64) -> u64 {
    number.try_into().unwrap_or_default()
}

fn seconds(time: Timestamp) -> u64 {
    unsigned(time.as_second())
}

fn requisite(request: &Request) -> &[Map] {
    request.topology.as_ref().map_or(&[], |topology| topology.requisite.list())
}

impl types::Host for Call {}
impl provisioning::Host for Call {}
impl reclaiming::Host for Call {}

impl host::Host for Call {
    fn settings(&mut self) -> Result<String> {
        Ok(self.settings.to_string())
    }

    fn granted(&mut self, grant: String) -> Result<bool> {
        Ok(match grant.as_str() {
            "exactNames" => self.grants.exact_names,
            "secrets" => self.grants.secrets,
            "reclaimPolicy" => self.grants.reclaim_policy,
            _ => false,
        })
    }

    fn log(&mut self, message: String) -> Result<()> {
        self.meter.write((message + "\n").as_bytes())
    }

    fn fail(&mut self, message: String) -> Result<()> {
        bail!("{message}")
    }
}

type RequestHandle = Resource<provisioning::Request>;

impl provisioning::HostRequest for Call {
    fn claim(&mut self, _: RequestHandle) -> Result<provisioning::Claim> {
        let claim = &self.request()?.claim;
        let provisioning::Metadata { name, labels, annotations } = metadata(&claim.metadata);
        Ok(provisioning::Claim {
            namespace: claim.metadata.namespace.to_string(),
            name,
            uid: claim.metadata.uid.to_string(),
            labels,
            annotations,
            access_modes: claim.spec.access_modes.iter().map(|mode| format!("{mode:?}")).collect(),
            block: claim.spec.volume_mode == VolumeMode::Block,
            requested: unsigned(claim.requested_bytes()),
            limit: claim.limit_bytes().map(unsigned),
        })
    }

    fn namespace(&mut self, _: RequestHandle) -> Result<provisioning::Metadata> {
        Ok(metadata(&self.request()?.namespace.metadata))
    }

    fn class(&mut self, _: RequestHandle) -> Result<provisioning::Metadata> {
        Ok(metadata(&self.request()?.class.metadata))
    }

    fn node(&mut self, _: RequestHandle) -> Result<Option<provisioning::Node>> {
        let node = self.request()?.node.as_ref().map(|node| &node.metadata);
        Ok(node.map(|node| provisioning::Node { name: node.name.to_string(), labels: pairs(&node.labels) }))
    }

    fn data_source(&mut self, _: RequestHandle) -> Result<Option<provisioning::DataSource>> {
        let claim = &self.request()?.claim;
        Ok(claim.source().map(|source| provisioning::DataSource {
            kind: source.kind.clone(),
            namespace: claim.namespace_of(source).to_string(),
            name: source.name.to_string(),
        }))
    }

    fn mutable_parameters(&mut self, _: RequestHandle) -> Result<Pairs> {
        Ok(pairs(&self.request()?.mutable_parameters))
    }

    fn requisite_topology(&mut self, _: RequestHandle) -> Result<Vec<Pairs>> {
        Ok(requisite(self.request()?).iter().map(pairs).collect())
    }

    fn driver(&mut self, _: RequestHandle) -> Result<String> {
        Ok(self.request()?.driver.to_string())
    }

    fn now(&mut self, _: RequestHandle) -> Result<u64> {
        Ok(seconds(self.request()?.now))
    }

    fn drop(&mut self, _: RequestHandle) -> Result<()> {
        Ok(())
    }
}

type PlanHandle = Resource<provisioning::Plan>;

/// The getter and setter of each field that is a map.
macro_rules! maps {
    ($($field:ident $set:ident),*) => {$(
        fn $field(&mut self, _: PlanHandle) -> Result<Pairs> {
            Ok(pairs(&self.plan()?.$field))
        }

        fn $set(&mut self, _: PlanHandle, pairs: Pairs) -> Result<()> {
            self.plan().map(|plan| plan.$field = pairs.into_iter().collect())
        }
    )*};
}

impl provisioning::HostPlan for Call {
    maps!(parameters set_parameters, labels set_labels, annotations set_annotations);

    fn name(&mut self, _: PlanHandle) -> Result<String> {
        Ok(self.plan()?.name.as_str().into())
    }

    fn set_name(&mut self, _: PlanHandle, name: String) -> Result<()> {
        self.plan().map(|plan| match &mut plan.name {
            Name::Stock(stock) if *stock == name => {}
            Name::Stock(_) => plan.name = Name::Chosen(name),
            Name::Chosen(old) | Name::Exact(old) => *old = name,
        })
    }

    fn exact_name(&mut self, _: PlanHandle) -> Result<bool> {
        Ok(matches!(self.plan()?.name, Name::Exact(_)))
    }

    fn set_exact_name(&mut self, _: PlanHandle, exact: bool) -> Result<()> {
        self.plan().map(|plan| match (&plan.name, exact) {
            (name, true) => plan.name = Name::Exact(name.as_str().into()),
            (Name::Exact(name), false) => plan.name = Name::Chosen(name.clone()),
            (_, false) => {}
        })
    }

    fn size(&mut self, _: PlanHandle) -> Result<u64> {
        Ok(unsigned(self.plan()?.size))
    }

    fn set_size(&mut self, _: PlanHandle, bytes: u64) -> Result<()> {
        self.plan()?.size = bytes.try_into().map_err(|_| format_err!("{bytes} bytes is more than CSI can ask for"))?;
        Ok(())
    }

    fn fs_type(&mut self, _: PlanHandle) -> Result<String> {
        Ok(self.plan()?.fs_type.clone())
    }

    fn set_fs_type(&mut self, _: PlanHandle, fs_type: String) -> Result<()> {
        self.plan().map(|plan| plan.fs_type = fs_type)
    }

    fn mount_options(&mut self, _: PlanHandle) -> Result<Vec<String>> {
        Ok(self.plan()?.mount_options.clone())
    }

    fn set_mount_options(&mut self, _: PlanHandle, options: Vec<String>) -> Result<()> {
        self.plan().map(|plan| plan.mount_options = options)
    }

    fn preferred_topology(&mut self, _: PlanHandle) -> Result<Vec<Pairs>> {
        let order = self.plan()?.preferred.clone();
        let requisite = requisite(self.request()?);
        Ok(order.iter().filter_map(|position| requisite.get(position)).map(pairs).collect())
    }

    fn set_preferred_topology(&mut self, _: PlanHandle, segments: Vec<Pairs>) -> Result<()> {
        let requisite = requisite(self.request()?);
        let position = |segment: Pairs| {
            let segment: Map = segment.into_iter().collect();
            let position = requisite.binary_search_by_key(&(segment.len(), &segment), |other| (other.len(), other));
            position.map_err(|_| format_err!("the preferred segment {segment:?} is not in the requisite topology"))
        };
        self.plan()?.preferred = segments.into_iter().map(position).collect::<Result<_>>()?;
        Ok(())
    }

    fn secrets(&mut self, _: PlanHandle) -> Result<Vec<provisioning::SecretRef>> {
        let reference = |(purpose, SecretRef { namespace, name }): (SecretUse, _)| provisioning::SecretRef {
            purpose: purpose.as_str().into(),
            namespace,
            name,
        };
        Ok(self.plan()?.secrets.clone().into_iter().map(reference).collect())
    }

    fn set_secrets(&mut self, _: PlanHandle, secrets: Vec<provisioning::SecretRef>) -> Result<()> {
        let reference = |provisioning::SecretRef { purpose, namespace, name }| {
            let known = SecretUse::ALL.into_iter().find(|known| known.as_str() == purpose);
            Ok((
                known.ok_or_else(|| format_err!("{purpose:?} is not a purpose of a secret"))?,
                SecretRef { namespace, name },
            ))
        };
        self.plan()?.secrets = secrets.into_iter().map(reference).collect::<Result<_>>()?;
        Ok(())
    }

    fn retain(&mut self, _: PlanHandle) -> Result<bool> {
        Ok(self.plan()?.reclaim_policy == ReclaimPolicy::Retain)
    }

    fn set_retain(&mut self, _: PlanHandle, retain: bool) -> Result<()> {
        self.plan().map(|plan| match (plan.reclaim_policy, retain) {
            (_, true) => plan.reclaim_policy = ReclaimPolicy::Retain,
            (ReclaimPolicy::Retain, false) => plan.reclaim_policy = ReclaimPolicy::Delete,
            (_, false) => {}
        })
    }

    fn drop(&mut self, _: PlanHandle) -> Result<()> {
        Ok(())
    }
}

type DeletionHandle = Resource<reclaiming::Deletion>;

impl reclaiming::HostDeletion for Call {
    fn volume(&mut self, _: DeletionHandle) -> Result<reclaiming::Volume> {
        let Reclaim { driver, volume, .. } = self.deletion()?;
        let provisioning::Metadata { name, labels, annotations } = metadata(&volume.metadata);
        let (csi, claim) = (volume.spec.csi.as_ref(), &volume.spec.claim_ref);
        Ok(reclaiming::Volume {
            name,
            driver: driver.to_string(),
            handle: csi.map(|csi| csi.volume_handle.to_string()).unwrap_or_default(),
            class: volume.spec.storage_class_name.to_string(),
            size: volume.spec.capacity.storage.map_or(0, |bytes| unsigned(bytes.0)),
            labels,
            annotations,
            attributes: csi.map(|csi| pairs(&csi.volume_attributes)).unwrap_or_default(),
            claim: reclaiming::ClaimRef {
                namespace: claim.namespace.to_string(),
                name: claim.name.to_string(),
                uid: claim.uid.to_string(),
            },
        })
    }

    fn deferred_since(&mut self, _: DeletionHandle) -> Result<Option<u64>> {
        Ok(self.deletion()?.volume.deferred_since().map(seconds))
    }

    fn now(&mut self, _: DeletionHandle) -> Result<u64> {
        Ok(seconds(self.deletion()?.now))
    }

    fn drop(&mut self, _: DeletionHandle) -> Result<()> {
        Ok(())
    }
}
