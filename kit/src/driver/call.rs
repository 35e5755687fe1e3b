//! What the driver is asked, what it answers, and how a script can make it misbehave.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tonic::Code;

use crate::csi;

/// The kinds of call that are recorded and can be scripted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rpc {
    Probe,
    Create,
    Delete,
    Publish,
    Unpublish,
    List,
    Capacity,
    /// `NodePublishVolume`.
    Mount,
    /// `NodeUnpublishVolume`.
    Unmount,
}

#[derive(Debug, PartialEq, Serialize)]
pub enum Request {
    Probe,
    Create(csi::CreateVolumeRequest),
    Delete(csi::DeleteVolumeRequest),
    Publish(csi::ControllerPublishVolumeRequest),
    Unpublish(csi::ControllerUnpublishVolumeRequest),
    List(csi::ListVolumesRequest),
    Capacity(csi::GetCapacityRequest),
    Mount(csi::NodePublishVolumeRequest),
    Unmount(csi::NodeUnpublishVolumeRequest),
}

impl Request {
    pub fn rpc(&self) -> Rpc {
        match self {
            Self::Probe => Rpc::Probe,
            Self::Create(_) => Rpc::Create,
            Self::Delete(_) => Rpc::Delete,
            Self::Publish(_) => Rpc::Publish,
            Self::Unpublish(_) => Rpc::Unpublish,
            Self::List(_) => Rpc::List,
            Self::Capacity(_) => Rpc::Capacity,
            Self::Mount(_) => Rpc::Mount,
            Self::Unmount(_) => Rpc::Unmount,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Reply {
    /// A response without fields.
    Done,
    /// Whether the driver is ready.
    Probe(bool),
    Create(csi::CreateVolumeResponse),
    Publish(csi::ControllerPublishVolumeResponse),
    List(csi::ListVolumesResponse),
    Capacity(csi::GetCapacityResponse),
}

/// One call, as the driver saw it.
#[derive(Clone, Debug)]
pub struct Call {
    pub rpc: Rpc,
    pub request: Arc<Request>,
    /// The ID of the calling process.
    pub caller: u32,
    pub at: Instant,
    /// The answer. There is none while the call is in flight, or if the caller gave up first.
    pub code: Option<Code>,
}

impl Call {
    /// The volume that the call is about: its name for a create, else its ID.
    pub fn subject(&self) -> &str {
        match &*self.request {
            Request::Create(request) => &request.name,
            Request::Delete(request) => &request.volume_id,
            Request::Publish(request) => &request.volume_id,
            Request::Unpublish(request) => &request.volume_id,
            Request::Mount(request) => &request.volume_id,
            Request::Unmount(request) => &request.volume_id,
            Request::Probe | Request::List(_) | Request::Capacity(_) => "",
        }
    }

    /// The node ID of a publish or an unpublish.
    pub fn node(&self) -> &str {
        match &*self.request {
            Request::Publish(request) => &request.node_id,
            Request::Unpublish(request) => &request.node_id,
            _ => "",
        }
    }

    pub fn create(&self) -> Option<&csi::CreateVolumeRequest> {
        match &*self.request {
            Request::Create(request) => Some(request),
            _ => None,
        }
    }

    /// Whether the call asks the controller service to change the backend.
    pub fn is_effect(&self) -> bool {
        matches!(self.rpc, Rpc::Create | Rpc::Delete | Rpc::Publish | Rpc::Unpublish)
    }
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// Answers with an error and does nothing.
    Fail(Code, String),
    /// Does the work, then answers with an error.
    FailAfter(Code, String),
    /// Does nothing until the rule is lifted, and nothing at all if the caller gives up first.
    Hang,
    /// Does the work, but answers only when the rule is lifted.
    HangAfter,
    /// Queues the work for this long. It lands even if the caller gives up, and repeats get `Aborted` until then.
    Delay(Duration),
    /// Like `Delay`, until the rule is lifted.
    Late,
    /// Gives this reply and does nothing.
    Answer(Reply),
    /// Creates the volume, then spoils the reply.
    Garble(fn(&mut csi::CreateVolumeResponse)),
}

impl Fault {
    /// [`Fault::Fail`] with a stock message.
    pub fn fail(code: Code) -> Self {
        Self::Fail(code, "scripted failure".to_owned())
    }

    /// [`Fault::FailAfter`] with a stock message.
    pub fn fail_after(code: Code) -> Self {
        Self::FailAfter(code, "scripted failure".to_owned())
    }
}
