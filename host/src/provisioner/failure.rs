//! Why a turn at a claim or a volume failed: what its event says, and when it is tried again.

use std::time::Duration;

use crate::{
    cluster::api::ApiError,
    csi::{CallError, refuse_in_tree},
    queue::Next,
};

/// An answer of policy's stands until something changes. It is still asked again, to keep its event from expiring.
pub const ASK_AGAIN: Duration = Duration::from_secs(300);

/// When to ask again after a plugin has deferred for `time`.
pub fn deferred(time: Duration) -> Next {
    Next::After(time.clamp(Duration::from_secs(1), ASK_AGAIN))
}

pub struct Failure {
    /// The event's reason, if it is not the stock one for the operation.
    pub reason: Option<&'static str>,
    pub message: String,
    pub next: Next,
}

impl Failure {
    pub fn then(self, next: Next) -> Self {
        Self { next, ..self }
    }

    pub fn because(self, reason: &'static str) -> Self {
        Self { reason: Some(reason), ..self }
    }

    pub fn in_tree(kind: &str, what: &str) -> Self {
        Self::from(refuse_in_tree(kind, what)).then(Next::After(ASK_AGAIN))
    }
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { reason: None, message, next: Next::Retry }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        format!("{error:#}").into()
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        error.to_string().into()
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        error.to_string().into()
    }
}
