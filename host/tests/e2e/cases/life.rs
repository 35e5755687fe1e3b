//! Takes one case as far as it goes (provision, attach, detach, delete) and notes what can be seen from outside.

use std::collections::BTreeSet;

use super::Case;
use super::fixtures::{self, or_empty, patched};
use crate::harness::*;

const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
const IDENTITY: &str = "storage.kubernetes.io/csiProvisionerIdentity";

/// The driver's script: a case asks for a fault with the parameter or volume attribute `fault`.
pub fn misbehave(call: &Call) -> Option<Fault> {
    let fault = match &*call.request {
        Request::Create(request) => request.parameters.get("fault"),
        Request::Publish(request) => request.volume_context.get("fault"),
        _ => None,
    };
    Some(match (call.rpc, fault?.as_str()) {
        (_, "exhausted") => Fault::fail(Code::ResourceExhausted),
        (_, "invalid") => Fault::fail(Code::InvalidArgument),
        (_, "internal") => Fault::fail(Code::Internal),
        (Rpc::Create, "no-size") => Fault::Garble(|r| r.volume.iter_mut().for_each(|v| v.capacity_bytes = 0)),
        (Rpc::Create, "larger") => Fault::Garble(|r| r.volume.iter_mut().for_each(|v| v.capacity_bytes += 512)),
        (Rpc::Create, "anywhere") => Fault::Garble(|r| r.volume.iter_mut().for_each(|v| v.accessible_topology.clear())),
        (Rpc::Create, "regional") => Fault::Garble(|reply| {
            for volume in reply.volume.iter_mut() {
                let segments = [("rack", "7"), ("hall", "2")].map(|(key, value)| (key.into(), value.into())).into();
                volume.accessible_topology.push(sutler_kit::csi::Topology { segments });
            }
        }),
        _ => return None,
    })
}

pub struct Life<'a> {
    rig: &'a Rig,
    name: &'a str,
    pub case: &'a Case,
    /// Only Sutler is held to the case's words.
    checks_words: bool,
    claim: Option<PersistentVolumeClaim>,
    handle: Option<String>,
    seen: Value,
}

impl<'a> Life<'a> {
    pub async fn begin(rig: &'a Rig, name: &'a str, case: &'a Case, checks_words: bool) -> Result<Self> {
        let mut life = Self { rig, name, case, checks_words, claim: None, handle: None, seen: json!({}) };
        let scoped = rig.scoped(name);
        let class = patched(json!({"parameters": case.parameters}), &case.class);
        rig.class(&scoped).with(class).create().await?;
        if let Some(patch) = &case.volume {
            let handle = rig.driver.ledger().seed(name)?;
            let mut volume = rig.static_volume(&scoped, &handle).spec(json!({"storageClassName": scoped}));
            if case.released {
                let gone = json!({"namespace": rig.name, "name": name, "uid": "gone"});
                volume = volume.spec(json!({"claimRef": gone, "persistentVolumeReclaimPolicy": "Delete"}));
            }
            volume.with(patch.clone()).create().await?;
            return Ok(Self { handle: Some(handle), ..life });
        }

        let source = match (&case.snapshot, &case.original) {
            (Some(patches), _) => fixtures::snapshot(rig, name, patches).await?,
            (_, Some(patches)) => fixtures::original(rig, &format!("{name}-original"), patches).await?,
            _ => json!({}),
        };
        let mut claim = rig.claim(name).class(&scoped).spec(source).spec(or_empty(&case.spec));
        if let Some(node) = &case.node {
            claim = claim.on_node(&rig.scoped(node));
        }
        life.claim =
            Some(claim.with(json!({"metadata": {"annotations": or_empty(&case.annotations)}})).create().await?);
        Ok(life)
    }

    pub async fn outcome(mut self) -> (String, Value) {
        let outcome = match self.live().await {
            Ok(()) => self.anonymous(),
            Err(error) => json!({"stuck": format!("{error:#}")}),
        };
        (self.name.to_owned(), outcome)
    }

    async fn live(&mut self) -> Result<()> {
        let (rig, scoped) = (self.rig, self.rig.scoped(self.name));
        match self.claim.clone() {
            Some(claim) => self.provision(&claim).await?,
            None if self.case.released => rig.gone::<PersistentVolume>(&scoped).await?,
            None => {
                self.attach(&scoped).await?;
                rig.remove::<PersistentVolume>(&scoped).await?;
            }
        }
        self.note_requests();
        Ok(())
    }

    fn words(&self, words: &'a str) -> &'a str {
        if self.checks_words { words } else { "" }
    }

    async fn provision(&mut self, claim: &PersistentVolumeClaim) -> Result<()> {
        let rig = self.rig;
        if let Some(words) = &self.case.refused {
            rig.event(claim, "ProvisioningFailed", self.words(words)).await?;
            // A claim goes back to the scheduler just after its event, if at all.
            tokio::time::sleep(QUIET).await;
        }
        if self.case.refused.is_some() || self.case.ignored {
            return self.note_claim(claim).await;
        }

        let name = rig.bound(claim).await?.name_any();
        rig.event(claim, "ProvisioningSucceeded", &name).await?;
        self.note_claim(claim).await?;
        let retained = self.case.class["reclaimPolicy"] == "Retain";
        let settled = |volume: &PersistentVolume| volume.finalizers().contains(&FINALIZER.into()) != retained;
        let volume = rig.wait_for(&name, "has the finalizers for its reclaim policy", settled).await?;
        self.handle = Some(handle_of(&volume));
        let mut spec = json!(volume.spec);
        spec["claimRef"]["resourceVersion"] = json!(spec["claimRef"]["resourceVersion"].is_string());
        // Stock writes the keys of a segment in no fixed order.
        let terms = spec.pointer_mut("/nodeAffinity/required/nodeSelectorTerms").and_then(Value::as_array_mut);
        for expressions in terms.into_iter().flatten().filter_map(|term| term["matchExpressions"].as_array_mut()) {
            expressions.sort_by_key(|expression| expression["key"].to_string());
        }
        self.seen["pv"] = metadata_of(&volume);
        self.seen["pvSpec"] = spec;

        self.attach(&name).await?;
        rig.delete::<PersistentVolumeClaim>(self.name).await?;
        if retained {
            rig.released(&name).await?;
            rig.delete::<PersistentVolume>(&name).await?;
        }
        rig.gone::<PersistentVolume>(&name).await
    }

    async fn note_claim(&mut self, claim: &PersistentVolumeClaim) -> Result<()> {
        let mut reasons = BTreeSet::new();
        for event in self.rig.events(claim).await? {
            let event = json!(event);
            let [kind, reason, message] = ["type", "reason", "message"].map(|key| event[key].as_str().unwrap_or(""));
            // Sutler announces only a create that is slow or repeated, and has a reason of its own for the latter.
            let depends_on_time = ["Provisioning", "ProvisioningUnsettled"].contains(&reason);
            if event["source"]["component"] != "persistentvolume-controller"
                && (!depends_on_time || message.contains("populator"))
            {
                reasons.insert(format!("{kind} {reason}"));
            }
        }
        self.seen["events"] = json!(reasons);
        if self.case.node.is_some() {
            let now: PersistentVolumeClaim = self.rig.get(self.name).await?;
            self.seen["keepsNode"] = json!(now.annotations().contains_key("volume.kubernetes.io/selected-node"));
        }
        Ok(())
    }

    async fn attach(&mut self, volume: &str) -> Result<()> {
        let rig = self.rig;
        let patch =
            or_empty(&self.case.attachment).to_string().replace("$handle", self.handle.as_deref().unwrap_or(""));
        let attachment = rig.attachment(volume, &rig.scoped("a")).with(serde_json::from_str(&patch)?);
        let name = attachment.create().await?.name_any();
        let has_ended = |attachment: &VolumeAttachment| {
            let status = json!(attachment.status);
            match (&self.case.unattached, status["attachError"]["message"].as_str()) {
                (Some(words), Some(message)) => message.contains(self.words(words)),
                _ => status["attached"] == true,
            }
        };
        let attachment = rig.wait_for(&name, "is attached or has failed", has_ended).await?;
        let mut status = json!(attachment.status);
        if let Some(error) = status.get_mut("attachError") {
            error["time"] = json!(error["time"].is_string());
            // Only the driver's errors have a form that others rely on.
            if !error["message"].as_str().is_some_and(|message| message.starts_with("rpc error")) {
                error["message"] = json!("the sidecar's words");
            }
        }
        self.seen["attachment"] = metadata_of(&attachment);
        self.seen["attachment"]["pvFinalizers"] =
            metadata_of(&rig.get::<PersistentVolume>(volume).await?)["finalizers"].take();
        self.seen["attachmentStatus"] = status;
        rig.remove::<VolumeAttachment>(&name).await
    }

    /// Notes the distinct requests of each kind, since either sidecar may repeat one.
    fn note_requests(&mut self) {
        let uid = self.claim.as_ref().and_then(|claim| claim.uid());
        for call in self.rig.driver.record().iter().filter(|call| call.is_effect()) {
            let is_its_create = uid.as_ref().is_some_and(|uid| call.subject().contains(&uid[..8]));
            if is_its_create || self.handle.as_deref() == Some(call.subject()) {
                let kind = format!("{:?}", call.rpc);
                let mut request = json!(*call.request)[&kind].take();
                if let Some(fields) = request.as_object_mut() {
                    fields.retain(|_, value| !value.is_null() && *value != json!({}));
                }
                let mut requests = self.seen[&kind].as_array().cloned().unwrap_or_default();
                if !requests.contains(&request) {
                    requests.push(request);
                }
                self.seen[&kind] = requests.into();
            }
        }
    }

    /// What was seen, with a placeholder for each name that differs between runs.
    fn anonymous(&self) -> Value {
        let mut text = self.seen.to_string();
        if let Some(identity) = self.seen["pvSpec"]["csi"]["volumeAttributes"][IDENTITY].as_str()
            && let [time, number, driver] = identity.splitn(3, '-').collect::<Vec<_>>()[..]
            && time.parse::<u64>().is_ok()
            && number.parse::<u16>().is_ok()
        {
            text = text.replace(identity, &format!("$time-$number-{driver}"));
        }
        if let Some(uid) = self.claim.as_ref().and_then(|claim| claim.uid()) {
            text = text.replace(&uid, "$uid").replace(&uid.replace('-', "")[..16], "$uid16");
        }
        if let Some(handle) = &self.handle {
            text = text.replace(handle, "$handle");
        }
        serde_json::from_str(&text.replace(&self.rig.name, "$rig")).expect("the placeholders need no escaping")
    }
}

fn metadata_of(object: &impl ResourceExt) -> Value {
    let finalizers: BTreeSet<_> = object.finalizers().iter().collect();
    json!({"name": object.name_any(), "annotations": object.annotations(), "labels": object.labels(), "finalizers": finalizers})
}
