//! Sets driver parameters, tags and PV labels from the metadata of the Namespace and the claim.
//!
//! The settings hold all of the syntax and the metadata none: see [`value`] for what a value may be.

mod tags;
mod template;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeMap;

use serde::Deserialize;
use sutler_sdk::{FINAL_NAME, Grants, Invalid, Map, Plan, Plugin, Refusal, Request};

use template::{BUILT_IN, Template};
use value::{Value, is_plain};

const LONGEST_LABEL: usize = 63;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Parameters {
    values: BTreeMap<String, Value>,
    parameters: BTreeMap<String, Template>,
    /// Parameters that name a folder which the driver makes, and deletes with the volume.
    paths: BTreeMap<String, Template>,
    tags: BTreeMap<String, Template>,
    /// The parameter that lists all tags, for a driver that does not take them as EBS does.
    tags_parameter: Option<String>,
    labels: BTreeMap<String, Template>,
}

impl Plugin for Parameters {
    fn check(&self, _: &Grants) -> Result<(), Invalid> {
        type Check = fn(&Parameters, &str, &Template) -> Result<(), String>;
        let sections: [(_, _, Check); 4] = [
            ("parameters", &self.parameters, Self::check_parameter),
            ("paths", &self.paths, Self::check_path),
            ("tags", &self.tags, |_, key, template| tags::check(key, template)),
            ("labels", &self.labels, |_, key, template| check_label(key, template)),
        ];
        let templates = || sections.iter().flat_map(|(_, entries, _)| entries.values());
        if templates().next().is_none() {
            return Err(Invalid::new("", "sets nothing; give `parameters`, `paths`, `tags` or `labels`"));
        }
        for (section, entries, check) in sections {
            for (key, template) in entries {
                let checked = template.check(&self.values).and_then(|()| check(self, key, template));
                checked.map_err(|message| Invalid::new(format!("{section}.{key}"), message))?;
            }
        }
        for (name, value) in &self.values {
            let checked = if BUILT_IN.contains(&name.as_str()) {
                Err(format!("{{{name}}} is built in; choose another name"))
            } else if !templates().any(|template| template.uses(name)) {
                Err(format!("is never used; write {{{name}}} where it belongs"))
            } else {
                value.check()
            };
            checked.map_err(|message| Invalid::new(format!("values.{name}"), message))?;
        }
        match &self.tags_parameter {
            Some(key) => check_unreserved(key).map_err(|message| Invalid::new("tagsParameter", message)),
            None => Ok(()),
        }
    }

    fn provision(&self, request: &Request, plan: &mut Plan) -> Result<(), Refusal> {
        let mut found = Vec::new();
        for (name, value) in &self.values {
            found.extend(value.find(request)?.map(|text| (name.as_str(), text)));
        }
        let lookup = |name: &str| match name {
            "namespace" => Some(request.claim.namespace.as_str()),
            "claim" => Some(request.claim.name.as_str()),
            "class" => Some(request.class.name.as_str()),
            "volume" => Some(FINAL_NAME),
            _ => found.iter().find(|(known, _)| *known == name).map(|(_, text)| *text),
        };

        for (key, template) in self.parameters.iter().chain(&self.paths) {
            if let Some(text) = template.render(&lookup) {
                replace(&mut plan.parameters, key, text);
            }
        }
        for (key, template) in &self.tags {
            if let Some(text) = template.render(&lookup) {
                tags::set(&mut plan.parameters, self.tags_parameter.as_deref(), key, &text);
            }
        }
        for (key, template) in &self.labels {
            let Some(text) = template.render(&lookup) else { continue };
            if text.len() > LONGEST_LABEL || !(text.is_empty() || value::is_word(&text)) {
                return Err(Refusal::deny(format!(
                    "the PV's label {key} would be {text:?}, but a label takes at most {LONGEST_LABEL} letters, \
                     digits, `-`, `_` and `.`"
                )));
            }
            plan.labels.insert(key.clone(), text);
        }
        Ok(())
    }
}

impl Parameters {
    fn check_parameter(&self, key: &str, _: &Template) -> Result<(), String> {
        if key.eq_ignore_ascii_case("subDir") {
            return Err("is a folder that the driver deletes; move it under `paths`".into());
        }
        self.check_key(key)
    }

    fn check_key(&self, key: &str) -> Result<(), String> {
        let tags_key = self.tags_parameter.as_ref().filter(|_| !self.tags.is_empty());
        if key.starts_with(tags::NUMBERED) || tags_key.is_some_and(|list| list.eq_ignore_ascii_case(key)) {
            return Err("holds tags; write them under `tags`".into());
        }
        if self.parameters.keys().chain(self.paths.keys()).filter(|other| other.eq_ignore_ascii_case(key)).count() > 1 {
            return Err("is set twice; drivers ignore the letter case of keys".into());
        }
        check_unreserved(key)
    }

    fn check_path(&self, key: &str, template: &Template) -> Result<(), String> {
        if !template.as_str().ends_with("{volume}") {
            return Err("must end in {volume}, or two volumes could share, and delete, one folder".into());
        }
        let outline = template.render(&|_| Some("x")).unwrap_or_default();
        let is_folder = |part: &str| !matches!(part, "" | "." | "..") && part.chars().all(is_plain);
        if !outline.trim_start_matches('/').split('/').all(is_folder) {
            return Err("takes only folder names of letters, digits, `-`, `_` and `.`, with `/` between them".into());
        }
        for (name, value) in self.values.iter().filter(|(name, _)| template.uses(name)) {
            if value.optional {
                return Err(format!("cannot use the optional {{{name}}}; give it a `default`"));
            } else if !value.is_always_a_word() {
                return Err(format!("cannot use {{{name}}}, whose patterns allow more than a folder's name"));
            }
        }
        self.check_key(key)
    }
}

fn check_unreserved(key: &str) -> Result<(), String> {
    let key = key.to_ascii_lowercase();
    if key.is_empty() || key == "fstype" || key.starts_with("csi.storage.k8s.io/") {
        return Err("is empty or reserved for the sidecar; set it in the StorageClass".into());
    }
    Ok(())
}

fn check_label(key: &str, template: &Template) -> Result<(), String> {
    let (domain, name) = key.split_once('/').unwrap_or(("x", key));
    if !value::is_word(domain) || !value::is_word(name) || name.len() > LONGEST_LABEL {
        return Err("is not a label key".into());
    }
    if template.uses("volume") {
        return Err("cannot use {volume}, which is the PV's name already".into());
    }
    Ok(())
}

/// EBS and NFS fold the case of keys, and would pick one of two spellings at random.
fn replace(parameters: &mut Map, key: &str, text: String) {
    parameters.retain(|other, _| !other.eq_ignore_ascii_case(key));
    parameters.insert(key.into(), text);
}

sutler_sdk::export!(Parameters);
