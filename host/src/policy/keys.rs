//! Where each key of a YAML file is, so that an error found after parsing can still give a line.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Location, Spanned};

use super::config::yaml_options;

/// Every key and list item, in the order written. Empty for a file that is not YAML.
pub struct Keys(Vec<Key>);

struct Key {
    document: usize,
    /// Such as `plugins[0].settings.template`.
    path: String,
    at: Location,
}

impl Keys {
    pub fn of(text: &str) -> Self {
        let documents: Vec<Node> = serde_saphyr::from_multiple_with_options(text, yaml_options()).unwrap_or_default();
        let mut keys = Self(Vec::new());
        for (document, node) in documents.into_iter().enumerate() {
            keys.add(document, "", node);
        }
        keys
    }

    fn add(&mut self, document: usize, parent: &str, node: Node) {
        for (step, at, child) in node.0 {
            // Paths repeat their parents, so a file of long keys could otherwise take gigabytes.
            if parent.len() + step.len() <= 512 {
                let path = format!("{parent}{step}").trim_start_matches('.').to_owned();
                self.0.push(Key { document, path: path.clone(), at });
                self.add(document, &path, child);
            }
        }
    }

    /// The line of `path`, or of the nearest of its parents that is written.
    pub fn line(&self, document: usize, path: &str) -> u64 {
        let leads_there = |key: &&Key| {
            let rest = path.strip_prefix(&key.path).filter(|_| key.document == document);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        self.0.iter().filter(leads_there).max_by_key(|key| key.path.len()).map_or(1, |key| key.at.line())
    }

    /// The last key written on that line, up to that column.
    pub fn at(&self, at: Location) -> Option<&str> {
        let key = self.0.iter().rfind(|key| key.at.line() == at.line() && key.at.column() <= at.column())?;
        Some(&key.path)
    }
}

/// A value's children: the step to each, where it is written, and its own children.
#[derive(Default)]
struct Node(Vec<(String, Location, Node)>);

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Node::default())
    }
}

macro_rules! scalars {
    ($($visit:ident($($value:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $value)?) -> Result<Node, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Node {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Node, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Node>>()? {
            self.0.push((format!("[{}]", self.0.len()), item.referenced, item.value));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Node, A::Error> {
        while let Some((key, value)) = entries.next_entry::<Spanned<String>, Node>()? {
            self.0.push((format!(".{}", key.value), key.referenced, value));
        }
        Ok(self)
    }
}
