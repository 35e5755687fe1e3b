//! In a node deployment, how the nodes settle who serves a claim that no scheduler assigns: each waits a random
//! time, and the first with room writes its name on the claim.

use std::sync::Arc;

use serde_json::json;
use tokio::time::Instant;

use super::{Provisioner, failure::Failure};
use crate::{
    csi::{Capability, proto},
    objects::{Claim, Class, Map, SELECTED_NODE, Timestamp},
    plan::{
        Plan, Request,
        topology::{self, Segments},
    },
    queue::{Backoff, Next},
};

impl Provisioner {
    pub(super) async fn compete(&self, claim: &Arc<Claim>, class: &Arc<Class>, here: &str) -> Result<Next, Failure> {
        let (flags, uid) = (self.flags(), &claim.metadata.uid);
        let segment = self.sidecar.driver.info.local_segment.clone().filter(|_| self.has_topology());
        let is_excluded = match &segment {
            Some(segment) if !class.allowed_topologies.is_empty() => !Segments::allowed(&class.allowed_topologies)?
                .list()
                .iter()
                .any(|term| topology::contains(segment, term)),
            _ => false,
        };
        if !flags.node_deployment_immediate_binding || is_excluded {
            return Ok(Next::Done);
        }

        let backoff = Backoff { start: flags.node_deployment_base_delay, max: flags.node_deployment_max_delay };
        let wait = backoff.delay(self.claim_queue.failures(uid)).mul_f64(fastrand::f64());
        let at = *self.competing.lock().entry(uid.clone()).or_insert_with(|| Instant::now() + wait);
        if at > Instant::now() {
            return Ok(Next::After(at - Instant::now()));
        }
        self.competing.lock().remove(uid);
        if !self.has_room(claim, class, segment).await? {
            return Ok(Next::Retry);
        }
        let take = |object: &mut serde_json::Value| {
            let node = &mut object["metadata"]["annotations"][SELECTED_NODE];
            std::mem::replace(node, json!(here)).as_str().is_none_or(str::is_empty)
        };
        match self.edit_claim(claim, take).await {
            Err(error) if error.is_conflict() => Ok(Next::Retry),
            result => Ok(result.map(|()| Next::Done)?),
        }
    }

    async fn has_room(&self, claim: &Arc<Claim>, class: &Arc<Class>, segment: Option<Map>) -> Result<bool, Failure> {
        if !self.can(Capability::GetCapacity) {
            return Ok(true);
        }
        let request = Request {
            driver: self.driver.clone(),
            claim: claim.clone(),
            namespace: Arc::default(),
            class: class.clone(),
            node: None,
            mutable_parameters: Map::new(),
            topology: None,
            now: Timestamp::now(),
        };
        let decision = Plan::stock(&request, &self.flags().plan)?.decide(&request, &self.flags().plan)?;
        let proto::CreateVolumeRequest { volume_capabilities, parameters, .. } =
            decision.request(self.can(Capability::SingleNodeMultiWriter));
        let accessible_topology = segment.map(|segments| proto::Topology { segments });
        let question = proto::GetCapacityRequest { volume_capabilities, parameters, accessible_topology };
        Ok(self.creates.turn().await.get_capacity(question).await?.available_capacity >= decision.size)
    }
}
