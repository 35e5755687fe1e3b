//! The secret references in a class's parameters, and their templates. Values never pass through here.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::stock::RESERVED_PREFIX;
use crate::objects::{Map, Meta, SecretRef, syntax};

/// The CSI calls that a secret is for.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "kebab-case")]
pub enum SecretUse {
    Provisioner,
    ControllerPublish,
    NodeStage,
    NodePublish,
    ControllerExpand,
    NodeExpand,
    ControllerModify,
}

impl SecretUse {
    pub const ALL: [Self; 7] = [
        Self::Provisioner,
        Self::ControllerPublish,
        Self::NodeStage,
        Self::NodePublish,
        Self::ControllerExpand,
        Self::NodeExpand,
        Self::ControllerModify,
    ];

    /// As in the class parameter `csi.storage.k8s.io/<this>-secret-name`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Provisioner => "provisioner",
            Self::ControllerPublish => "controller-publish",
            Self::NodeStage => "node-stage",
            Self::NodePublish => "node-publish",
            Self::ControllerExpand => "controller-expand",
            Self::NodeExpand => "node-expand",
            Self::ControllerModify => "controller-modify",
        }
    }

    /// The start of the deprecated parameters `<this>Name` and `<this>Namespace`.
    fn deprecated(self) -> Option<&'static str> {
        match self {
            Self::Provisioner => Some("csiProvisionerSecret"),
            Self::ControllerPublish => Some("csiControllerPublishSecret"),
            Self::NodeStage => Some("csiNodeStageSecret"),
            Self::NodePublish => Some("csiNodePublishSecret"),
            _ => None,
        }
    }

    /// The class's template for this use: its own, or else the fallback `secret-name` and `secret-namespace`.
    pub fn template(self, parameters: &Map) -> Result<Option<SecretRef>> {
        if !parameters.keys().any(|key| key.starts_with("csi")) {
            return Ok(None);
        }
        match pair(parameters, &format!("{}-secret", self.as_str()), self.deprecated())? {
            None => pair(parameters, "secret", None),
            own => Ok(own),
        }
    }
}

/// Whether `key`, with the reserved prefix removed, is half of a secret reference.
pub fn is_reference_key(key: &str) -> bool {
    let stem = key.strip_suffix("secret-name").or_else(|| key.strip_suffix("secret-namespace"));
    stem.is_some_and(|stem| {
        stem.is_empty() || SecretUse::ALL.iter().any(|u| stem.strip_suffix('-') == Some(u.as_str()))
    })
}

pub fn is_deprecated_key(key: &str) -> bool {
    let mut stems = SecretUse::ALL.iter().filter_map(|secret| secret.deprecated());
    stems.any(|stem| matches!(key.strip_prefix(stem), Some("Name" | "Namespace")))
}

fn pair(parameters: &Map, stem: &str, deprecated: Option<&str>) -> Result<Option<SecretRef>> {
    let half = |suffix: &str, old_suffix: &str| {
        let key = format!("{RESERVED_PREFIX}{stem}-{suffix}");
        let old = deprecated.and_then(|old| parameters.get_key_value(&format!("{old}{old_suffix}")));
        match (parameters.get(&key), old) {
            (Some(_), Some((old, _))) => bail!("the class sets both {key} and {old}"),
            (Some(value), _) | (_, Some((_, value))) => {
                ensure!(!value.is_empty(), "the class's {key} is empty");
                Ok(Some(value.clone()))
            }
            (None, None) => Ok(None),
        }
    };
    match (half("name", "Name")?, half("namespace", "Namespace")?) {
        (Some(name), Some(namespace)) => Ok(Some(SecretRef { namespace, name })),
        (None, None) => Ok(None),
        _ => bail!("the class must set both {RESERVED_PREFIX}{stem}-name and {RESERVED_PREFIX}{stem}-namespace"),
    }
}

/// Fills in a template. The namespace cannot come from anything that the tenant chooses freely.
pub fn resolve(template: &SecretRef, volume: &str, claim: &Meta) -> Result<SecretRef> {
    let trusted = |token: &str| match token {
        "pv.name" => Some(volume),
        "pvc.namespace" => Some(&*claim.namespace),
        _ => None,
    };
    let namespace = expand(&template.namespace, trusted)?;
    let name = expand(&template.name, |token| match token {
        "pvc.name" => Some(&claim.name),
        _ => trusted(token).or_else(|| claim.annotation(token.strip_prefix("pvc.annotations['")?.strip_suffix("']")?)),
    })?;
    ensure!(syntax::is_dns_label(&namespace), "{:?} gives {namespace:?}, not a namespace's name", template.namespace);
    ensure!(syntax::is_dns_subdomain(&name), "{:?} gives {name:?}, not a secret's name", template.name);
    Ok(SecretRef { namespace, name })
}

/// Replaces each `${token}` in one pass. No token can be written without braces, and no legal name holds a `$`.
fn expand<'a>(template: &str, value: impl Fn(&str) -> Option<&'a str>) -> Result<String> {
    let (mut text, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once("${") {
        let (token, after) = after.split_once('}').with_context(|| format!("{template:?} has an unclosed ${{"))?;
        text += before;
        text += value(token).with_context(|| format!("{template:?} uses ${{{token}}}, which has no value here"))?;
        rest = after;
    }
    Ok(text + rest)
}
