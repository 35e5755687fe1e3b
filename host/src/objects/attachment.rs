//! VolumeAttachments.

use serde::Deserialize;

use super::{Index, Kind, Meta, Object, Shared, Text, VolumeSpec};

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Attachment {
    pub metadata: Meta,
    pub spec: AttachmentSpec,
    pub status: AttachmentStatus,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSpec {
    pub attacher: Shared<String>,
    pub node_name: Text,
    pub source: AttachmentSource,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSource {
    pub persistent_volume_name: Option<Text>,
    pub inline_volume_spec: Option<Box<VolumeSpec>>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentStatus {
    pub attached: bool,
    pub attachment_metadata: Shared<super::Map>,
    pub attach_error: Option<Box<AttachmentError>>,
    pub detach_error: Option<Box<AttachmentError>>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct AttachmentError {
    pub message: String,
}

impl Attachment {
    /// For an attachment that is gone: whether it went without waiting for `finalizer`.
    pub fn skipped(&self, finalizer: &str) -> bool {
        self.metadata.has_finalizer(finalizer) && !self.metadata.is_deleting()
    }

    /// How to look up all the attachments of this one's volume.
    pub fn volume(&self) -> Option<(Index, &Text)> {
        let source = &self.spec.source;
        let inline = source.inline_volume_spec.as_ref().and_then(|spec| spec.csi.as_ref());
        let volume = source.persistent_volume_name.as_ref().map(|name| (Index::Volume, name));
        volume.or(inline.map(|csi| (Index::Handle, &csi.volume_handle)))
    }
}

impl Object for Attachment {
    const KIND: Kind = Kind::new("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments");

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    /// Kubernetes always names the PV's own driver as the attacher, so no other attachment holds one of our volumes.
    fn trim(&mut self, driver: &str) -> bool {
        *self.spec.attacher == driver
    }

    fn indexes(&self) -> [Option<(Index, &Text)>; 2] {
        [self.volume(), Some((Index::Node, &self.spec.node_name))]
    }
}
