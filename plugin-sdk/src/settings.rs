//! A plugin's entry in `policy.yaml`: its settings and its grants.

use std::fmt;

use crate::Plugin;

/// What is wrong with a plugin's settings. The host adds the line in `policy.yaml`.
#[derive(Clone, Debug, PartialEq)]
pub struct Invalid {
    /// The path within the settings, such as `rules[2].max`, or empty for all of them.
    pub key: String,
    /// What is wrong, and what to write instead.
    pub message: String,
}

impl Invalid {
    /// Blames one key.
    pub fn new(key: impl Into<String>, message: impl Into<String>) -> Self {
        Self { key: key.into(), message: message.into() }
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.key.as_str() {
            "" => f.write_str(&self.message),
            key => write!(f, "{key}: {}", self.message),
        }
    }
}

impl std::error::Error for Invalid {}

/// A power that a plugin has only if `policy.yaml` lists it under `grants`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Grant {
    /// May set [`Plan::exact_name`](crate::Plan::exact_name).
    ExactNames,
    /// May change [`Plan::secrets`](crate::Plan::secrets).
    Secrets,
    /// May change [`Plan::retain`](crate::Plan::retain).
    ReclaimPolicy,
}

impl Grant {
    pub(crate) const ALL: [Self; 3] = [Self::ExactNames, Self::Secrets, Self::ReclaimPolicy];

    /// How `policy.yaml` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::ExactNames => "exactNames",
            Self::Secrets => "secrets",
            Self::ReclaimPolicy => "reclaimPolicy",
        }
    }
}

/// The grants that a plugin was given.
#[derive(Clone, Debug)]
pub struct Grants(pub(crate) Vec<Grant>);

impl Grants {
    /// Whether the plugin has the grant.
    pub fn has(&self, grant: Grant) -> bool {
        self.0.contains(&grant)
    }

    /// Blames `key` unless the plugin has the grant, so that the policy fails when it is loaded
    /// and not at the first claim.
    pub fn require(&self, grant: Grant, key: &str) -> Result<(), Invalid> {
        if self.has(grant) {
            return Ok(());
        }
        Err(Invalid::new(key, format!("needs `grants: [{}]` on this plugin", grant.name())))
    }
}

pub(crate) fn parse<P: Plugin>(json: &str) -> Result<P, Invalid> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(|error| {
        let key = if error.path().iter().len() == 0 { String::new() } else { error.path().to_string() };
        // The position is in JSON that the user never saw.
        let message = error.inner().to_string();
        Invalid::new(key, message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause))
    })
}
