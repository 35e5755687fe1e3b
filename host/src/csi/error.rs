//! What a failed call says about the state of the backend. This is the one place that classifies gRPC codes.

use std::error::Error;

use tonic::{Code, Status};

use super::Secrets;

const MAX_MESSAGE_BYTES: usize = 900;

#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// The driver never saw the request.
    #[error("{0}")]
    NotSent(&'static str),
    /// In Go's words, which Kubernetes repeats in a pod's events.
    #[error("rpc error: code = {} desc = {message}", go_name(*.code))]
    Failed { code: Code, message: String },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    NotSent,
    /// The driver may still be working on it.
    Unknown,
    /// The driver will not do this as asked, so it has not.
    Rejected,
    /// The name is taken by a volume that does not fit the request.
    Conflict,
    /// The driver has stopped, perhaps halfway.
    Failed,
}

impl CallError {
    pub(super) fn new(status: &Status, secrets: &Secrets) -> Self {
        // A status with a source was made up here from a broken connection: the driver has not answered.
        let code = if status.source().is_some() { Code::Unavailable } else { status.code() };
        let mut message = secrets.scrub(status.message());
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self::Failed { code, message }
    }

    pub fn code(&self) -> Option<Code> {
        match self {
            Self::NotSent(_) => None,
            Self::Failed { code, .. } => Some(*code),
        }
    }

    pub fn outcome(&self) -> Outcome {
        match self.code() {
            None => Outcome::NotSent,
            Some(Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable | Code::Aborted) => Outcome::Unknown,
            Some(Code::InvalidArgument | Code::OutOfRange | Code::ResourceExhausted) => Outcome::Rejected,
            Some(Code::AlreadyExists) => Outcome::Conflict,
            Some(_) => Outcome::Failed,
        }
    }
}

pub(super) fn go_name(code: Code) -> String {
    match code {
        Code::Ok => "OK".into(),
        Code::Cancelled => "Canceled".into(),
        other => format!("{other:?}"),
    }
}
