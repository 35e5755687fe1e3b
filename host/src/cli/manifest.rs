//! Kubernetes objects as people write them and as `kubectl get` prints them.
//!
//! The sidecar's types trust the API server to have checked and defaulted an object. Here that is done for it.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, MapAccess},
};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::objects::{
    AttributesClass, Claim, Class, CsiNode, Meta, Namespace, Node, Object, Text, Volume, syntax::is_dns_subdomain,
};

pub enum Manifest {
    Claim(Box<Claim>),
    Volume(Box<Volume>),
    Namespace(Namespace),
    Class(Box<Class>),
    AttributesClass(AttributesClass),
    Node(Box<Node>),
    CsiNode(CsiNode),
}

/// The objects of one document, which may be a list. Kinds that no decision reads are left out.
pub struct Document(pub Vec<Manifest>);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Document(Vec::new()))
    }
}

/// Written by hand so that a long list is cut down item by item, and never held whole.
impl<'de> de::Visitor<'de> for Document {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        let mut object = serde_json::Map::new();
        while let Some(key) = fields.next_key::<String>()? {
            if key == "items" {
                let items: Option<Vec<Self>> = fields.next_value()?;
                self.0.extend(items.into_iter().flatten().flat_map(|item| item.0));
            } else {
                object.insert(key, fields.next_value()?);
            }
        }
        self.0.extend(read(object.into()).map_err(|error| de::Error::custom(format!("{error:#}")))?);
        Ok(self)
    }
}

fn read(mut object: Value) -> Result<Option<Manifest>> {
    drop_nulls(&mut object);
    let kind = object["kind"].as_str().context("this is not a Kubernetes object: it has no `kind`")?;
    let manifest = || {
        anyhow::Ok(Some(match kind {
            "PersistentVolumeClaim" => Manifest::Claim(complete(typed(&object)?)?.into()),
            "PersistentVolume" => Manifest::Volume(typed::<Volume>(&object)?.into()),
            "Namespace" => Manifest::Namespace(typed(&object)?),
            "StorageClass" => {
                let class: Class = typed(&object)?;
                ensure!(!class.provisioner.is_empty(), "it has no `provisioner`");
                Manifest::Class(class.into())
            }
            "VolumeAttributesClass" => Manifest::AttributesClass(typed(&object)?),
            "Node" => Manifest::Node(typed::<Node>(&object)?.into()),
            "CSINode" => Manifest::CsiNode(typed(&object)?),
            _ => return check_spelling(kind).map(|()| None),
        }))
    };
    manifest().with_context(|| format!("{kind} {}", object["metadata"]["name"]))
}

/// A misspelt kind must not be passed over as if it were another.
fn check_spelling(kind: &str) -> Result<()> {
    let read =
        [Claim::KIND, Volume::KIND, Namespace::KIND, Class::KIND, AttributesClass::KIND, Node::KIND, CsiNode::KIND];
    if let Some(meant) = read.iter().find(|known| known.kind.eq_ignore_ascii_case(kind)) {
        bail!("write its kind as {}", meant.kind);
    }
    ensure!(kind.bytes().all(|byte| byte.is_ascii_alphanumeric()), "a `kind` has only ASCII letters and digits");
    Ok(())
}

/// To Kubernetes, a key with no value is an absent key.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, value| {
            drop_nulls(value);
            !value.is_null()
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn typed<T: Object + DeserializeOwned>(object: &Value) -> Result<T> {
    let typed: T = serde_path_to_error::deserialize(object)?;
    let Meta { name, namespace, .. } = typed.meta();
    ensure!(is_dns_subdomain(name), "metadata.name is missing or is not a legal name");
    ensure!(namespace.is_empty() || is_dns_subdomain(namespace), "metadata.namespace is not a legal name");
    Ok(typed)
}

fn complete(mut claim: Claim) -> Result<Claim> {
    ensure!(claim.requested_bytes() > 0, "it has no spec.resources.requests.storage");
    ensure!(!claim.spec.access_modes.is_empty(), "it has no spec.accessModes");
    let meta = &mut claim.metadata;
    if meta.namespace.is_empty() {
        meta.namespace = "default".into();
    }
    if meta.uid.is_empty() {
        meta.uid = stand_in_uid(&meta.namespace, &meta.name);
    }
    Ok(claim)
}

/// A UID for a claim that was never created. It is the same in every run, so that output can be compared.
pub fn stand_in_uid(namespace: &str, name: &str) -> Text {
    let hex = format!("{:x}", Sha256::digest(format!("{namespace}/{name}")));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..32]].join("-").into()
}
