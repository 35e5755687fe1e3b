//! Text with `{placeholders}`. It is checked once, at load, and then filled in without being parsed into parts.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::value::Value;

pub const BUILT_IN: [&str; 4] = ["namespace", "claim", "class", "volume"];

#[derive(Debug, Deserialize)]
#[serde(transparent)]
pub struct Template(String);

impl Template {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Literal text and placeholders' names, in turn.
    fn pieces(&self) -> impl Iterator<Item = &str> {
        self.0.split(['{', '}'])
    }

    fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.pieces().skip(1).step_by(2)
    }

    pub fn uses(&self, name: &str) -> bool {
        self.placeholders().any(|placeholder| placeholder == name)
    }

    pub fn check(&self, values: &BTreeMap<String, Value>) -> Result<(), String> {
        let braces: String = self.0.matches(['{', '}']).collect();
        if braces != "{}".repeat(braces.len() / 2) {
            return Err("has a brace that is no part of a {placeholder}".into());
        }
        match self.placeholders().find(|name| !BUILT_IN.contains(name) && !values.contains_key(*name)) {
            Some(name) => Err(format!(
                "has the unknown placeholder {{{name}}}; use {{namespace}}, {{claim}}, {{class}}, {{volume}} \
                 or a name under `values`"
            )),
            None => Ok(()),
        }
    }

    /// The text, unless it needs a value that is missing.
    pub fn render<'a>(&self, lookup: &dyn Fn(&str) -> Option<&'a str>) -> Option<String> {
        let mut text = String::new();
        for (position, piece) in self.pieces().enumerate() {
            text.push_str(if position % 2 == 0 { piece } else { lookup(piece)? });
        }
        Some(text)
    }
}
