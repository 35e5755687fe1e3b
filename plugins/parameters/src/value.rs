//! A value read from labels or annotations, and what it may be.
//!
//! A value holds only letters, digits, `-`, `_` and `.`, plus any of `:/@+` and spaces that a pattern spells out.
//! A wildcard never stands for those, so whoever writes the value cannot add a path segment or a second tag. No pattern
//! admits `#`, `{`, `$`, `=` or `,`, which drivers act on.

use std::fmt;

use serde::{Deserialize, Deserializer, de};
use sutler_sdk::{Refusal, Request};
use wildmatch::WildMatch;

/// EBS's limit for a tag's value.
const LONGEST: usize = 256;
const SEPARATORS: &str = ":/@+ ";

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Value {
    namespace_label: Option<String>,
    namespace_annotation: Option<String>,
    claim_label: Option<String>,
    claim_annotation: Option<String>,
    patterns: Vec<String>,
    min: Option<u64>,
    max: Option<u64>,
    #[serde(deserialize_with = "text_or_number")]
    default: Option<String>,
    /// When it is missing, what would have used it is left alone.
    pub optional: bool,
}

impl Value {
    /// Each place to look, in order: the key, and how to speak of it.
    fn sources(&self) -> [(&Option<String>, &'static str); 4] {
        [
            (&self.namespace_label, "label on the namespace"),
            (&self.namespace_annotation, "annotation on the namespace"),
            (&self.claim_label, "label on the claim"),
            (&self.claim_annotation, "annotation on the claim"),
        ]
    }

    pub fn check(&self) -> Result<(), String> {
        let from_claim = self.claim_label.is_some() || self.claim_annotation.is_some();
        let is_allowed = |c: char| is_plain(c) || is_wildcard(c) || SEPARATORS.contains(c);
        let problem = match (self.min, self.max) {
            _ if self.sources().iter().all(|(key, _)| key.is_none()) => {
                "needs `namespaceLabel`, `namespaceAnnotation`, `claimLabel` or `claimAnnotation`"
            }
            (Some(_), None) | (None, Some(_)) => "needs both `min` and `max`",
            (Some(min), Some(max)) if min > max => "has a `min` above its `max`",
            (Some(_), _) if !self.patterns.is_empty() => "takes `patterns` or a range, not both",
            (None, _) if from_claim && self.patterns.is_empty() => {
                "is the tenant's input, so it needs `patterns`, or `min` and `max`"
            }
            _ if !self.patterns.iter().all(|pattern| pattern.chars().all(is_allowed)) => {
                "a pattern takes only letters, digits, spaces, `-_.:/@+` and the wildcards `*` and `?`"
            }
            _ if self.optional && self.default.is_some() => "takes `optional` or a `default`, not both",
            _ => {
                return match &self.default {
                    Some(text) if !self.admits(text) => Err(format!("the `default` must {}", self.expectation())),
                    _ => Ok(()),
                };
            }
        };
        Err(problem.into())
    }

    pub fn is_always_a_word(&self) -> bool {
        self.patterns.iter().all(|pattern| separators(pattern).all(is_wildcard))
    }

    /// The value for this claim; `None` only if it is optional.
    pub fn find<'a>(&'a self, request: &'a Request) -> Result<Option<&'a str>, Refusal> {
        for (position, (key, place)) in self.sources().into_iter().enumerate() {
            let Some(key) = key else { continue };
            let metadata = match position {
                0 => &request.namespace.labels,
                1 => &request.namespace.annotations,
                2 => &request.claim.labels,
                _ => &request.claim.annotations,
            };
            match metadata.get(key).filter(|text| !text.is_empty()) {
                Some(text) if self.admits(text) => return Ok(Some(text)),
                Some(_) => return Err(Refusal::deny(format!("the {key} {place} must {}", self.expectation()))),
                None => {}
            }
        }
        if self.optional || self.default.is_some() {
            return Ok(self.default.as_deref());
        }
        let places = self.sources().map(|(key, place)| key.as_ref().map(|key| format!("the {key} {place}")));
        Err(Refusal::deny(format!("set {}", places.into_iter().flatten().collect::<Vec<_>>().join(" or "))))
    }

    fn admits(&self, text: &str) -> bool {
        if let (Some(min), Some(max)) = (self.min, self.max) {
            // One spelling only: some drivers read a leading zero as octal.
            return text.parse::<u64>().is_ok_and(|number| (min..=max).contains(&number) && number.to_string() == text);
        }
        if text.len() > LONGEST {
            return false;
        }
        if self.patterns.is_empty() {
            return is_word(text);
        }
        // With the same separators on both sides, the pattern's own have matched them all and left none to a wildcard.
        let fits = |pattern: &String| {
            separators(text).eq(separators(pattern).filter(|c| !is_wildcard(*c)))
                && WildMatch::new(pattern).matches(text)
        };
        text.split('/').all(has_clean_ends) && self.patterns.iter().any(fits)
    }

    fn expectation(&self) -> String {
        const WORD: &str = "letters and digits, with `-`, `_` or `.` between them";
        match (self.min, self.max) {
            (Some(min), Some(max)) => format!("be a whole number from {min} to {max}"),
            _ if self.patterns.is_empty() => format!("be at most {LONGEST} {WORD}"),
            _ if self.patterns.iter().any(|pattern| pattern.contains(is_wildcard)) => {
                format!("match {}, where a wildcard stands for {WORD}", self.patterns.join(" or "))
            }
            _ => format!("be {}", self.patterns.join(" or ")),
        }
    }
}

pub fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

/// Whether text is safe anywhere: as a folder's name, a tag or a label.
pub fn is_word(text: &str) -> bool {
    has_clean_ends(text) && text.chars().all(is_plain)
}

/// Rules out `..`, and what a command would take for an option.
fn has_clean_ends(text: &str) -> bool {
    let is_clean = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_clean) && text.ends_with(is_clean)
}

fn is_wildcard(c: char) -> bool {
    matches!(c, '*' | '?')
}

fn separators(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|c| !is_plain(*c))
}

fn text_or_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    struct Visitor;

    impl de::Visitor<'_> for Visitor {
        type Value = String;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("text or a whole number")
        }

        fn visit_str<E>(self, text: &str) -> Result<String, E> {
            Ok(text.into())
        }

        fn visit_u64<E>(self, number: u64) -> Result<String, E> {
            Ok(number.to_string())
        }
    }

    deserializer.deserialize_any(Visitor).map(Some)
}
