//! `policy.yaml`. Nothing in it is ignored, and every error gives a line and a key.
//!
//! The comments on these types are the descriptions in the JSON Schema.

use std::{collections::HashSet, path::Path, time::Duration};

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::jiff::SignedDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use super::{POLICY_FILE, keys::Keys};
use crate::{
    objects::{quantity::Bytes, syntax},
    plan::Grants,
};

const MAX_PLUGINS: usize = 32;
pub(super) const MAX_MEMORY: usize = 512 << 20;

/// A Sutler policy.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "policy.yaml")]
struct Document {
    /// The plugins, run in order. Each sees the plan that the one before left. `[]` is no policy.
    // Optional so that a bare `plugins:`, as in a file cut short, is not read as an empty list.
    #[schemars(with = "Vec<Entry>", length(max = MAX_PLUGINS))]
    plugins: Option<Vec<Entry>>,
}

/// One plugin of a policy.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// What events, logs and metrics call this plugin: a DNS label, unique in the policy.
    #[schemars(pattern(r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"))]
    pub name: String,
    /// The component, plain or gzipped: a key of the ConfigMap, a file of the folder, or an absolute path.
    #[serde(skip_serializing)]
    #[schemars(!skip_serializing)]
    pub module: String,
    /// Refuses any module but the one with this SHA-256, taken before compression.
    #[serde(skip_serializing)]
    #[schemars(!skip_serializing, pattern(r"^sha256:[0-9a-f]{64}$"))]
    pub digest: Option<String>,
    /// The plugin's own settings. It checks them when the policy is loaded.
    pub settings: Option<serde_json::Map<String, serde_json::Value>>,
    /// Runs only for these StorageClasses. A name may end in `*`.
    #[serde(default, deserialize_with = "present")]
    #[schemars(length(min = 1), !default)]
    pub classes: Option<Vec<String>>,
    /// Runs only for claims in these namespaces. A name may end in `*`.
    #[serde(default, deserialize_with = "present")]
    #[schemars(length(min = 1), !default)]
    pub namespaces: Option<Vec<String>>,
    /// What the plugin may do beyond the ordinary.
    #[serde(default)]
    pub grants: Vec<Grant>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub mode: Mode,
    /// The document, and the position in its list.
    #[serde(skip)]
    place: (usize, usize),
}

/// A selector that is written but left blank must not come to mean "everything".
fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub enum Grant {
    /// May choose a name to which the host appends nothing. The PV is then always Retain.
    ExactNames,
    /// May change which Secrets a volume refers to.
    Secrets,
    /// May change a new volume's reclaim policy.
    ReclaimPolicy,
}

/// Whether the plugin's decisions count.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub enum Mode {
    /// They take effect.
    #[default]
    Enforce,
    /// They are only logged and counted, and so are its faults.
    Shadow,
}

/// What one call may use. A call that passes a limit is a fault.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(transform = without_defaults)]
pub struct Limits {
    /// CPU time, from 10ms to 10s. The default is 250ms.
    #[serde(deserialize_with = "time")]
    #[schemars(with = "String")]
    pub time: Duration,
    /// Linear memory, up to 512Mi. The default is 32Mi.
    #[serde(deserialize_with = "size::<_, MAX_MEMORY>")]
    #[schemars(with = "Size")]
    pub memory: usize,
    /// Any one value handed to the host, up to 16Mi. The default is 4Mi.
    #[serde(deserialize_with = "size::<_, { 16 << 20 }>")]
    #[schemars(with = "Size")]
    pub output: usize,
    /// Log text, up to 1Mi. The default is 16Ki.
    #[serde(deserialize_with = "size::<_, { 1 << 20 }>")]
    #[schemars(with = "Size")]
    pub log: usize,
}

impl Default for Limits {
    /// Enough for a Python plugin, or to reorder 5,000 topology segments.
    fn default() -> Self {
        Self { time: Duration::from_millis(250), memory: 32 << 20, output: 4 << 20, log: 16 << 10 }
    }
}

/// The schema of a quantity, or a plain number of bytes.
struct Size;

impl JsonSchema for Size {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": ["string", "integer"]})
    }
}

/// The derived defaults are in the form that is digested, not the one that people write.
fn without_defaults(schema: &mut schemars::Schema) {
    let properties = schema.get_mut("properties").and_then(|properties| properties.as_object_mut());
    for property in properties.into_iter().flat_map(|all| all.values_mut()).filter_map(|one| one.as_object_mut()) {
        property.remove("default");
    }
}

fn time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)?;
    (text.parse::<SignedDuration>().ok().and_then(|time| time.try_into().ok()))
        .filter(|time| (Duration::from_millis(10)..=Duration::from_secs(10)).contains(time))
        .ok_or_else(|| D::Error::custom(format!("{text:?} is not a time from 10ms to 10s")))
}

fn size<'de, D: Deserializer<'de>, const MAX: usize>(deserializer: D) -> Result<usize, D::Error> {
    let size = Bytes::deserialize(deserializer)?;
    (usize::try_from(size.0).ok().filter(|size| (1..=MAX).contains(size)))
        .ok_or_else(|| D::Error::custom(format!("{size} is not a size from 1 byte to {}", Bytes(MAX as i64))))
}

/// The JSON Schema of `policy.yaml`.
pub fn schema() -> serde_json::Value {
    let mut schema = schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<Document>();
    if let Some(limits) = schema.pointer_mut("/definitions/Entry/properties/limits").and_then(|v| v.as_object_mut()) {
        limits.remove("default");
    }
    schema.to_value()
}

impl Entry {
    pub fn applies_to(&self, class: &str, namespace: &str) -> bool {
        let selects = |patterns: &Option<Vec<String>>, name: &str| {
            let matches = |pattern: &String| pattern.strip_suffix('*').map_or(pattern == name, |p| name.starts_with(p));
            patterns.as_ref().is_none_or(|patterns| patterns.iter().any(matches))
        };
        selects(&self.classes, class) && selects(&self.namespaces, namespace)
    }

    /// Where the module is, unless it is one of the policy's own files.
    pub fn path(&self) -> Option<&Path> {
        Some(Path::new(&self.module)).filter(|path| path.is_absolute())
    }

    pub(super) fn granted(&self) -> Grants {
        let has = |grant| self.grants.contains(&grant);
        Grants {
            exact_names: has(Grant::ExactNames),
            secrets: has(Grant::Secrets),
            reclaim_policy: has(Grant::ReclaimPolicy),
        }
    }

    /// An error about one of this entry's keys. `text` is the file that it was parsed from.
    pub(super) fn blame(&self, text: &str, key: &str, problem: impl std::fmt::Display) -> anyhow::Error {
        let (document, index) = self.place;
        let line = Keys::of(text).line(document, &format!("plugins[{index}].{key}"));
        anyhow!("{POLICY_FILE} line {line}: plugin {}: {key}: {problem:#}", self.name.escape_debug())
    }

    /// The first key that is wrong, and why.
    fn validate(&self) -> Result<(), (String, &'static str)> {
        let require = |holds: bool, key: &str, problem| if holds { Ok(()) } else { Err((key.to_owned(), problem)) };
        require(syntax::is_dns_label(&self.name), "name", "use at most 63 lower-case letters, digits and dashes")?;
        let is_key = self.module.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
            && !self.module.is_empty()
            && !self.module.starts_with("..");
        require(is_key || self.path().is_some(), "module", "give a file name with no folder, or an absolute path")?;
        let is_digest = |text: &str| {
            let hex = text.strip_prefix("sha256:").unwrap_or_default();
            hex.len() == 64 && hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
        };
        require(self.digest.as_deref().is_none_or(is_digest), "digest", "write sha256: and 64 lower-case hex digits")?;
        for (key, patterns) in [("classes", &self.classes), ("namespaces", &self.namespaces)] {
            let Some(patterns) = patterns else { continue };
            require(!patterns.is_empty(), key, "selects nothing; leave the key out to select everything")?;
            for (index, pattern) in patterns.iter().enumerate() {
                let example = pattern.strip_suffix('*').map_or(pattern.clone(), |start| format!("{start}x"));
                require(
                    syntax::is_dns_subdomain(&example),
                    &format!("{key}[{index}]"),
                    "give a name, which may end in *",
                )?;
            }
        }
        Ok(())
    }
}

/// YAML 1.2, in which a zone or a team called `no` is text.
pub(super) fn yaml_options() -> serde_saphyr::Options {
    // Aliases can make a small file enormous.
    let budget = serde_saphyr::budget! { max_nodes: 50_000, max_total_scalar_bytes: 1 << 20 };
    serde_saphyr::options! { strict_booleans: true, with_snippet: false, budget: budget }
}

/// The plugins of every document in `text`, in order.
pub(super) fn parse(text: &str) -> Result<Vec<Entry>> {
    const NO_PLUGINS: &str = "there is no list of plugins; to run none, write `plugins: []`";
    let documents: Vec<Document> =
        serde_saphyr::from_multiple_with_options(text, yaml_options()).map_err(|error| locate(text, &error))?;
    ensure!(!documents.is_empty(), "{POLICY_FILE} line 1: {NO_PLUGINS}");

    let mut entries = Vec::new();
    let mut names = HashSet::new();
    for (document, Document { plugins }) in documents.into_iter().enumerate() {
        let missing = || anyhow!("{POLICY_FILE} line {}: {NO_PLUGINS}", Keys::of(text).line(document, "plugins"));
        for (index, mut entry) in plugins.ok_or_else(missing)?.into_iter().enumerate() {
            entry.place = (document, index);
            entry.validate().map_err(|(key, problem)| entry.blame(text, &key, problem))?;
            if !names.insert(entry.name.clone()) {
                return Err(entry.blame(text, "name", "another plugin has this name"));
            }
            if entries.len() == MAX_PLUGINS {
                return Err(entry.blame(text, "name", format!("a policy has at most {MAX_PLUGINS} plugins")));
            }
            entries.push(entry);
        }
    }
    Ok(entries)
}

fn locate(text: &str, error: &serde_saphyr::Error) -> anyhow::Error {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let Some(at) = error.location() else { return anyhow!("{POLICY_FILE}: {message}") };
    let message = message.replacen(&format!(" at line {}, column {}", at.line(), at.column()), "", 1);
    if error.budget_breach().is_some() {
        return anyhow!("{POLICY_FILE} line {}: it is too large or too deeply nested: {message}", at.line());
    }
    match Keys::of(text).at(at) {
        Some(key) => anyhow!("{POLICY_FILE} line {}: {key}: {message}", at.line()),
        None => anyhow!("{POLICY_FILE} line {}: {message}", at.line()),
    }
}

#[cfg(test)]
mod tests;
