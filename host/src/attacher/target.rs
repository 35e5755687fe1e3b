//! What an attachment attaches, and to which node ID.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::Attacher;
use crate::{
    csi::{self, Capability, Secrets, proto},
    objects::{AccessMode, Attachment, CsiSource, Text, Volume, VolumeSpec},
};

/// The node ID that the volume was published to.
pub const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
/// A JSON list of the IDs that it was published to before the node was replaced under the same name.
pub const FORMER_NODE_IDS: &str = "sutler.io/former-node-ids";

pub struct Target {
    /// `None` for an inline volume.
    pub volume: Option<Arc<Volume>>,
    pub spec: VolumeSpec,
    pub csi: CsiSource,
}

impl Target {
    /// Whether the volume can be on only one node at a time.
    pub fn is_single_node(&self) -> bool {
        !self.spec.access_modes.iter().any(|mode| matches!(mode, AccessMode::ReadOnlyMany | AccessMode::ReadWriteMany))
    }
}

/// A publish has one access mode, which must allow all that the volume lists.
fn fold(modes: &[AccessMode]) -> Result<AccessMode> {
    use AccessMode::*;
    let has = |mode| modes.contains(&mode);
    match modes {
        [] => bail!("the volume has no access mode"),
        [first, rest @ ..] if rest.iter().all(|mode| mode == first) => Ok(*first),
        _ if has(ReadWriteOncePod) => bail!("ReadWriteOncePod cannot be combined with another access mode"),
        _ if has(ReadWriteMany) => Ok(ReadWriteMany),
        _ => bail!("CSI does not support ReadOnlyMany and ReadWriteOnce on the same PersistentVolume"),
    }
}

pub fn former_node_ids(attachment: &Attachment) -> Vec<Text> {
    attachment.metadata.annotation(FORMER_NODE_IDS).and_then(|ids| serde_json::from_str(ids).ok()).unwrap_or_default()
}

impl Attacher {
    pub(super) async fn target(&self, attachment: &Attachment) -> Result<Target> {
        let (source, cluster) = (&attachment.spec.source, self.cluster());
        let (volume, spec) = match (&source.persistent_volume_name, &source.inline_volume_spec) {
            (Some(name), None) => {
                // Only this driver's PVs are cached.
                let volume = match cluster.volumes.get(name) {
                    None => cluster.api.all::<Volume>().find(name).await?,
                    cached => cached,
                };
                let volume = volume.with_context(|| format!("persistentvolume {name:?} not found"))?;
                (Some(volume.clone()), volume.spec.clone())
            }
            (None, Some(spec)) => (None, (**spec).clone()),
            _ => bail!("the attachment must have either a PV's name or an inline volume"),
        };
        let csi = spec.csi.clone().with_context(|| csi::refuse_in_tree("attachment", "the volume"))?;
        Ok(Target { volume, spec, csi })
    }

    pub(super) async fn secrets(&self, target: &Target) -> Result<Secrets> {
        self.cluster().secrets(target.csi.controller_publish_secret_ref.as_deref()).await
    }

    /// The ID that the node has now.
    pub(super) fn node_id(&self, attachment: &Attachment) -> Result<Text> {
        let name = &attachment.spec.node_name;
        let node =
            self.cluster().csi_nodes.get(name).with_context(|| format!("csinode.storage.k8s.io {name:?} not found"))?;
        let driver = node.driver(&self.driver).filter(|driver| !driver.node_id.is_empty());
        Ok(driver.with_context(|| format!("CSINode {name} does not contain driver {}", self.driver))?.node_id.clone())
    }

    /// The request, less its node ID.
    pub(super) fn publish_request(
        &self,
        Target { spec, csi, .. }: &Target,
    ) -> Result<proto::ControllerPublishVolumeRequest> {
        let fs_type = if csi.fs_type.is_empty() { self.sidecar.flags.attacher_fs_type() } else { &csi.fs_type };
        let (mode, multi_writer) = (fold(&spec.access_modes)?, self.can(Capability::SingleNodeMultiWriter));
        Ok(proto::ControllerPublishVolumeRequest {
            volume_id: csi.volume_handle.to_string(),
            volume_capability: Some(csi::capability(
                mode,
                multi_writer,
                spec.volume_mode,
                fs_type,
                &spec.mount_options,
            )),
            readonly: csi.read_only && self.can(Capability::PublishReadonly),
            volume_context: (*csi.volume_attributes).clone(),
            ..<_>::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{AccessMode::*, *};

    #[test]
    fn access_modes_fold_into_one() {
        for (modes, folded) in [
            (&[ReadWriteOnce, ReadWriteOnce][..], Some(ReadWriteOnce)),
            (&[ReadWriteOncePod], Some(ReadWriteOncePod)),
            (&[ReadOnlyMany, ReadWriteOnce, ReadWriteMany], Some(ReadWriteMany)),
            (&[ReadWriteOncePod, ReadWriteMany], None),
            (&[ReadOnlyMany, ReadWriteOnce], None),
            (&[], None),
        ] {
            assert_eq!(fold(modes).ok(), folded, "{modes:?}");
        }
    }
}
