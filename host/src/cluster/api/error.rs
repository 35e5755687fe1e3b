//! A failed request, named by its verb and resource.

use std::fmt;

#[derive(Clone, Debug, thiserror::Error)]
pub struct ApiError {
    pub(super) verb: &'static str,
    pub(super) resource: String,
    /// `None` when no answer came, so a write may yet land.
    pub code: Option<u16>,
    pub(super) message: String,
}

impl ApiError {
    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// A stale resource version, or a name that is taken.
    pub fn is_conflict(&self) -> bool {
        self.code == Some(409)
    }

    /// The server's history does not reach the version: it has expired (410) or is unknown, as after a restore (504).
    pub fn is_beyond_history(&self) -> bool {
        matches!(self.code, Some(410 | 504))
    }

    pub fn is_forbidden(&self) -> bool {
        self.code == Some(403)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verb, resource, message, .. } = self;
        // Admission also answers 403; only the authoriser says what the user cannot do.
        if self.is_forbidden() && message.contains(&format!("cannot {verb} ")) {
            write!(f, "missing permission to {verb} {resource}: {message}")
        } else {
            write!(f, "cannot {verb} {resource}: {message}")
        }
    }
}

pub type Result<T> = std::result::Result<T, ApiError>;

/// Turns "not found" into `None`.
pub fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}
