//! The CSI driver: its messages, the connection to it, and what its errors mean.

mod caller;
mod driver;
mod error;
mod secrets;

pub use caller::{Caller, Turn};
pub use driver::{Driver, Info};
pub use error::{CallError, Outcome};
use prost::bytes::Bytes;
pub use proto::controller_service_capability::rpc::Type as Capability;
pub use secrets::Secrets;

use self::proto::volume_capability::{self, AccessType, MountVolume, access_mode::Mode};
use crate::objects::{AccessMode, VolumeMode};

pub mod proto {
    tonic::include_proto!("csi.v1");
}

/// A `TopologyRequirement` whose segments are already encoded, so that requests share them.
#[derive(Clone, PartialEq, prost::Message)]
pub struct EncodedTopology {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub requisite: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub preferred: Vec<Bytes>,
}

/// One way to use a volume. `multi_writer` is the driver's `SINGLE_NODE_MULTI_WRITER`.
pub fn capability(
    access: AccessMode,
    multi_writer: bool,
    volume_mode: VolumeMode,
    fs_type: &str,
    mount_options: &[String],
) -> proto::VolumeCapability {
    let mode = match (access, multi_writer) {
        (AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod, false) => Mode::SingleNodeWriter,
        (AccessMode::ReadWriteOnce, true) => Mode::SingleNodeMultiWriter,
        (AccessMode::ReadWriteOncePod, true) => Mode::SingleNodeSingleWriter,
        (AccessMode::ReadOnlyMany, _) => Mode::MultiNodeReaderOnly,
        (AccessMode::ReadWriteMany, _) => Mode::MultiNodeMultiWriter,
    };
    let access_type = match volume_mode {
        VolumeMode::Block => AccessType::Block(proto::Empty {}),
        VolumeMode::Filesystem => {
            AccessType::Mount(MountVolume { fs_type: fs_type.into(), mount_flags: mount_options.to_vec() })
        }
    };
    proto::VolumeCapability {
        access_type: Some(access_type),
        access_mode: Some(volume_capability::AccessMode { mode: mode.into() }),
    }
}

/// Counts an object of this `kind` that is for an in-tree plugin, and says why it is refused.
pub fn refuse_in_tree(kind: &str, what: &str) -> String {
    crate::metrics::IN_TREE_REFUSALS.with_label_values(&[kind]).inc();
    format!(
        "{what} is for an in-tree plugin, and Sutler does not translate those (CSI migration); \
         use the CSI driver directly, or the stock sidecars"
    )
}
