//! What happens to a volume that the driver has made: it gets its PV, or, if it is unfit, it is deleted again.
//! The entry is settled only when one of the two is certain.

use std::sync::Arc;

use serde_json::json;

use super::{Provisioner, create::subject, failure::Failure};
use crate::{
    csi::{Secrets, proto},
    journal::{Entry, Standing},
    objects::{Index, ReclaimPolicy, Volume},
};

impl Provisioner {
    pub(super) async fn save(
        &self,
        entry: &Entry,
        volume: &Arc<proto::Volume>,
        secrets: &Secrets,
    ) -> Result<(), Failure> {
        let Entry { claim, decision, .. } = entry;
        let (handle, cluster) = (&volume.volume_id, self.cluster());
        self.journal.set_standing(&claim.uid, Standing::Unknown)?;
        let is_ours = |pv: &Arc<Volume>| pv.handle(&self.driver).is_some();
        if let Some(holder) = cluster.volumes.find(Index::Handle, &handle.as_str().into()).into_iter().find(is_ours) {
            self.settle(entry);
            if holder.spec.claim_ref.uid == claim.uid {
                return Ok(());
            }
            let holder = &holder.metadata.name;
            return Err(format!("the driver answered with volume {handle}, which PV {holder} already holds").into());
        }
        self.journal.set_standing(&claim.uid, Standing::Made(volume.clone()))?;

        let wanted = self.unserved_claim(&claim.uid).is_some();
        let may_hold_data = decision.exact || entry.stale;
        if let Some(defect) = decision.defect(volume) {
            if !may_hold_data {
                return Err(self.clean_up(entry, handle, secrets, defect).await);
            } else if wanted {
                self.journal.set_standing(&claim.uid, Standing::Failed)?;
                return Err(format!("{defect}; it is left as it is, since it may hold data").into());
            }
        }

        let mut pv = decision.persistent_volume(claim, &self.driver, &self.identity, volume);
        if let (Some(finalizer), Some(all)) = (&self.attacher_finalizer, pv["metadata"]["finalizers"].as_array_mut()) {
            all.push(json!(finalizer));
        }
        if let Some(spec) = pv["spec"].as_object_mut().filter(|_| !self.has_topology()) {
            spec.remove("nodeAffinity");
        }
        let rescued = entry.stale && !wanted;
        if rescued {
            pv["spec"]["persistentVolumeReclaimPolicy"] = json!(ReclaimPolicy::Retain);
        }

        let volumes = cluster.api.all::<Volume>();
        let saved: Volume = match volumes.create(&pv).await {
            Err(error) if error.is_conflict() => volumes.get(&decision.name).await?.ok_or(error)?,
            created => created?,
        };
        if saved.handle(&self.driver).is_none_or(|saved| **saved != **handle) {
            let problem = format!("PV {} exists, but not for volume {handle}", decision.name);
            let is_spare = saved.spec.claim_ref.uid == claim.uid && !may_hold_data;
            return Err(if is_spare { self.clean_up(entry, handle, secrets, problem).await } else { problem.into() });
        }
        if rescued {
            let message = format!(
                "an old journal entry led to this volume, and claim {claim} no longer needs it. It may hold data, so its \
                 reclaim policy is Retain; set that to Delete if it is not wanted"
            );
            cluster.events.warn(&saved, "VolumeRetained", &message);
        }
        let is_claims = saved.spec.claim_ref.uid == claim.uid;
        cluster.volumes.wrote(saved);
        self.settle(entry);
        if !is_claims {
            return Err(format!("PV {} holds this volume for another claim", decision.name).into());
        }
        if self.claims.get(&claim.uid).is_some() || wanted {
            let message = format!("Successfully provisioned volume {}", decision.name);
            cluster.events.normal(subject(claim), "ProvisioningSucceeded", &message);
        }
        tracing::debug!(claim = claim.to_string(), volume = decision.name, "provisioned");
        Ok(())
    }

    /// Deletes a volume that was made for this entry and that no PV has ever named.
    async fn clean_up(&self, entry: &Entry, handle: &str, secrets: &Secrets, problem: String) -> Failure {
        let request = proto::DeleteVolumeRequest { volume_id: handle.into(), ..<_>::default() };
        match self.deletes.turn().await.delete_volume(request, secrets).await {
            Ok(_) => {
                self.settle(entry);
                format!("{problem}; it was deleted again").into()
            }
            Err(error) => {
                // The delete may yet happen, so the volume must be asked for again before it can get a PV.
                let _ = self.journal.set_standing(&entry.claim.uid, Standing::Unknown);
                format!("{problem}; deleting it failed: {error}").into()
            }
        }
    }
}
