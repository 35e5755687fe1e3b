//! Name templates: text with `{placeholders}`, parsed when the policy is loaded.

use serde::Deserialize;
use sutler_sdk::{Refusal, Request};

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Template(Vec<Part>);

#[derive(Debug, PartialEq)]
enum Part {
    Text(String),
    Namespace,
    Claim,
    Class,
    Uid,
    Metadata { owner: Owner, kind: Kind, key: String, fallback: Option<String> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Owner {
    Claim,
    Namespace,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Label,
    Annotation,
}

impl Default for Template {
    fn default() -> Self {
        Self(vec![Part::Namespace, Part::Text("-".into()), Part::Claim])
    }
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(template: String) -> Result<Self, String> {
        if template.is_empty() {
            return Err("is empty; try \"{namespace}-{claim}\"".into());
        }
        let mut parts = Vec::new();
        let mut rest = template.as_str();
        while let Some((before, after)) = rest.split_once('{') {
            let (inside, after) = after.split_once('}').ok_or("has a `{` that is never closed")?;
            parts.extend([Part::Text(literal(before)?), placeholder(inside)?]);
            rest = after;
        }
        parts.push(Part::Text(literal(rest)?));
        Ok(Self(parts))
    }
}

fn literal(text: &str) -> Result<String, String> {
    match text.chars().find(|c| !matches!(c, 'a'..='z' | '0'..='9' | '-')) {
        Some(c) => Err(format!("has `{c}`, but a name takes only lower-case letters, digits and `-`")),
        None => Ok(text.into()),
    }
}

fn placeholder(inside: &str) -> Result<Part, String> {
    let (owner, kind, lookup) = match inside.split_once(':').unwrap_or((inside, "")) {
        ("namespace", "") => return Ok(Part::Namespace),
        ("claim", "") => return Ok(Part::Claim),
        ("class", "") => return Ok(Part::Class),
        ("uid", "") => return Ok(Part::Uid),
        ("claim.label", lookup) => (Owner::Claim, Kind::Label, lookup),
        ("claim.annotation", lookup) => (Owner::Claim, Kind::Annotation, lookup),
        ("namespace.label", lookup) => (Owner::Namespace, Kind::Label, lookup),
        ("namespace.annotation", lookup) => (Owner::Namespace, Kind::Annotation, lookup),
        _ => {
            return Err(format!(
                "has the unknown placeholder {{{inside}}}; use {{namespace}}, {{claim}}, {{class}}, {{uid}}, \
                 {{claim.label:KEY}}, {{claim.annotation:KEY}}, {{namespace.label:KEY}} or {{namespace.annotation:KEY}}"
            ));
        }
    };
    let (key, fallback) = match lookup.split_once('|') {
        Some((key, fallback)) => (key, Some(literal(fallback)?)),
        None => (lookup, None),
    };
    if key.is_empty() || !key.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b)) {
        return Err(format!("needs a label or annotation key after the colon in {{{inside}}}"));
    }
    Ok(Part::Metadata { owner, kind, key: key.into(), fallback })
}

impl Template {
    pub fn uses_uid(&self) -> bool {
        self.0.contains(&Part::Uid)
    }

    /// Fills the placeholders in. The result holds only lower-case letters, digits and dashes.
    pub fn render(&self, request: &Request) -> Result<String, Refusal> {
        let mut name = String::new();
        for part in &self.0 {
            let value = match part {
                Part::Text(text) => text,
                Part::Namespace => &request.claim.namespace,
                Part::Claim => &request.claim.name,
                Part::Class => &request.class.name,
                Part::Uid => &request.claim.uid,
                Part::Metadata { owner, kind, key, fallback } => {
                    let (values, what) = match (owner, kind) {
                        (Owner::Claim, Kind::Label) => (&request.claim.labels, "label on the claim"),
                        (Owner::Claim, Kind::Annotation) => (&request.claim.annotations, "annotation on the claim"),
                        (Owner::Namespace, Kind::Label) => (&request.namespace.labels, "label on the namespace"),
                        (Owner::Namespace, Kind::Annotation) => {
                            (&request.namespace.annotations, "annotation on the namespace")
                        }
                    };
                    let value = values.get(key).filter(|value| !value.is_empty()).or(fallback.as_ref());
                    value.ok_or_else(|| Refusal::deny(format!("set the {key} {what}: volumes are named after it")))?
                }
            };
            name.extend(value.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' }));
        }
        Ok(name)
    }
}
