//! Reading the YAML and JSON files that people give to the commands.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

/// Room for an export of 200,000 claims.
const MAX_BYTES: u64 = 512 << 20;

/// Every document in a file, or in standard input for `-`.
pub fn documents<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let bytes = read(path).with_context(|| format!("cannot read {name}"))?;
    // A byte order mark overrules UTF-8, as YAML asks.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{name} is not UTF-8 text");
    parse(&text).map_err(|error| {
        let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let Some(at) = error.location() else { return anyhow!("{name}: {message}") };
        let message = message.replacen(&format!(" at line {}, column {}", at.line(), at.column()), "", 1);
        anyhow!("{name} line {}: {message}", at.line())
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let too_large = || format!("it is larger than {} MiB", MAX_BYTES >> 20);
    let source: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        ensure!(!path.is_dir(), "it is a folder; a policy's folder goes before -f");
        ensure!(path.metadata()?.len() <= MAX_BYTES, too_large());
        Box::new(File::open(path)?)
    };
    let mut bytes = Vec::new();
    ensure!(source.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 <= MAX_BYTES, too_large());
    Ok(bytes)
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Box<serde_saphyr::Error>> {
    // JSON is YAML too, but its own parser is several times faster, and takes one object after another.
    if let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(documents);
    }
    // An export is large, so the limits grow with the text. They are there for aliases, which multiply it.
    let room = text.len() + 200_000;
    let budget = serde_saphyr::budget! {
        max_documents: room,
        max_events: 2 * room,
        max_nodes: room,
        max_total_scalar_bytes: text.len() + (16 << 20),
        enforce_alias_anchor_ratio: false,
    };
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false, budget: budget };
    Ok(serde_saphyr::from_multiple_with_options(text, options)?)
}
