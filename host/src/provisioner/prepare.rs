//! Gathers what a decision needs from the cluster, and has the stock rules and the policy make it.

use std::sync::Arc;

use anyhow::Context;
use serde_json::Value;

use super::{
    Provisioner,
    failure::{ASK_AGAIN, Failure, deferred},
    nodes::TopologyError,
};
use crate::{
    cluster::api,
    csi::Capability,
    objects::{
        AttributesClass, BindingMode, Claim, Class, Map, Node, Object, SELECTED_NODE, Timestamp, in_tree_plugin,
    },
    plan::{Decision, Plan, Refusal, Request},
    queue::Next,
};

impl Provisioner {
    /// The claim's class, if the claim is ready for this driver.
    pub(super) fn class_of(&self, claim: &Claim) -> Result<Option<Arc<Class>>, Failure> {
        let name = claim.class_name();
        let class = self.classes.get(name).with_context(|| format!("StorageClass {name:?} does not exist"))?;
        if Some(&*class.provisioner) == in_tree_plugin(&self.driver) {
            return Err(Failure::in_tree("claim", &format!("StorageClass {name:?}")));
        }
        let waits = class.volume_binding_mode == BindingMode::WaitForFirstConsumer && claim.selected_node().is_none();
        Ok((*class.provisioner == *self.driver && !waits).then_some(class))
    }

    /// Decides on the claim's volume. A name that an earlier request has `pinned` stays.
    pub(super) async fn decide(
        &self,
        claim: &Arc<Claim>,
        class: Arc<Class>,
        pinned: Option<&Decision>,
    ) -> Result<Decision, Failure> {
        if !self.can(Capability::CreateDeleteVolume) {
            return Err(lacks("CREATE_DELETE_VOLUME"));
        }
        let source = self.resolve_source(claim).await?;
        let mutable_parameters = self.mutable_parameters(claim).await?;
        let topology = match self.has_topology() {
            true => self.nodes.topology(self.flags().topology, claim, &class, claim.selected_node()),
            false => Ok(None),
        };
        let topology = match topology {
            Ok(topology) => topology,
            Err(error @ TopologyError::NodeIsGone(_)) if pinned.is_none() => {
                return Err(self.reschedule(claim, error.to_string().into()).await);
            }
            Err(error) => {
                self.nodes.await_change(&claim.metadata.uid);
                return Err(format!("{error:#}").into());
            }
        };
        let mut request = Request {
            driver: self.driver.clone(),
            claim: claim.clone(),
            namespace: Arc::default(),
            class,
            node: None,
            mutable_parameters,
            topology,
            now: Timestamp::now(),
        };
        let settings = &self.flags().plan;
        let mut plan = Plan::stock(&request, settings)?;
        let mut digest = String::new();
        let request = match &self.sidecar.policies {
            Some(policies) => {
                let policy = policies.in_force().await?;
                if !policy.is_empty() {
                    self.add_policy_inputs(&mut request).await?;
                }
                let request = Arc::new(request);
                plan = policies.provision(&policy, &request, plan).await?.map_err(refused)?;
                digest = policy.digest().into();
                request
            }
            None => Arc::new(request),
        };
        let mut decision = match pinned {
            Some(pinned) => plan.decide_as(pinned.name.clone(), pinned.exact, &request, settings)?,
            None => plan.decide(&request, settings)?,
        };
        if !self.sidecar.flags.gates().attributes_classes {
            decision.attributes_class.clear();
        }
        Ok(Decision { source, policy: digest, ..decision })
    }

    /// Policy may decide by labels, so an object that is not cached yet is waited for, never taken as unlabelled.
    async fn add_policy_inputs(&self, request: &mut Request) -> Result<(), Failure> {
        let (claim, name) = (&request.claim, &request.claim.metadata.namespace);
        self.namespaces.current().await?;
        request.namespace = self.namespaces.get(name).with_context(|| format!("waiting to see Namespace {name}"))?;
        if let Some(name) = claim.selected_node() {
            // Nodes are not watched for a driver without topology.
            let node =
                match self.nodes.node(name).filter(|_| self.has_topology() || self.flags().local_node().is_some()) {
                    None => self.cluster().api.all::<Node>().find(name).await?,
                    cached => cached,
                };
            request.node = Some(node.with_context(|| format!("the chosen node {name} does not exist"))?);
        }
        Ok(())
    }

    async fn mutable_parameters(&self, claim: &Claim) -> Result<Map, Failure> {
        let name = &claim.spec.volume_attributes_class_name;
        if name.is_empty() || !self.sidecar.flags.gates().attributes_classes {
            return Ok(Map::new());
        }
        if !self.can(Capability::ModifyVolume) {
            return Err(lacks("MODIFY_VOLUME"));
        }
        // Kubernetes 1.31 to 1.33 serve the kind as a beta only.
        let mut class: Option<AttributesClass> = None;
        for version in [AttributesClass::KIND.api_version, "storage.k8s.io/v1beta1"] {
            if class.is_none() {
                class = self.cluster().api.resource(version, AttributesClass::KIND.plural, "").get(name).await?;
            }
        }
        let class = class.with_context(|| format!("VolumeAttributesClass {name} does not exist"))?;
        if *class.driver_name != *self.driver {
            return Err(format!("VolumeAttributesClass {name} is for the driver {}", class.driver_name).into());
        }
        Ok(class.parameters)
    }

    /// Hands the claim back to the scheduler.
    pub(super) async fn reschedule(&self, claim: &Claim, cause: Failure) -> Failure {
        if claim.metadata.annotation(SELECTED_NODE).is_none() {
            return cause;
        }
        let forget_node = |object: &mut Value| {
            let annotations = object["metadata"]["annotations"].as_object_mut();
            // The scheduler may have chosen another node since.
            annotations
                .and_then(|all| all.remove(SELECTED_NODE))
                .is_some_and(|node| node.as_str() == claim.selected_node())
        };
        match self.edit_claim(claim, forget_node).await {
            Ok(()) => Failure::from(format!("{}; the scheduler will choose again", cause.message)).then(Next::Done),
            Err(error) => format!("{}; {error}", cause.message).into(),
        }
    }

    /// Saves the claim as it is now, if `edit` says that it has changed it. The stock role cannot patch claims.
    pub(super) async fn edit_claim(&self, claim: &Claim, edit: impl FnOnce(&mut Value) -> bool) -> api::Result<()> {
        let (claims, meta) = (self.cluster().api.at(Claim::KIND, &claim.metadata.namespace), &claim.metadata);
        if let Some(mut object) = claims.find::<Value>(&meta.name).await?
            && object["metadata"]["uid"] == *meta.uid
            && edit(&mut object)
        {
            self.claims.wrote(claims.update(&meta.name, &object).await?);
        }
        Ok(())
    }
}

pub(super) fn lacks(capability: &str) -> Failure {
    format!("the driver does not have the capability {capability}").into()
}

fn refused(refusal: Refusal) -> Failure {
    let failure = Failure::from(refusal.to_string());
    match refusal {
        Refusal::Denied { .. } => failure.because("ProvisioningDenied").then(Next::After(ASK_AGAIN)),
        Refusal::Deferred { after, .. } => failure.because("ProvisioningDeferred").then(deferred(after)),
        Refusal::Fault { .. } => failure.because("PolicyFault"),
    }
}
