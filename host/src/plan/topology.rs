//! Where a volume may and should be made, in the stock provisioner's order.

use std::{
    io::{BufReader, Read},
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, ensure};
use data_encoding::{BASE64, HEXLOWER};
use flate2::{
    Compression,
    read::{GzDecoder, GzEncoder},
};
use prost::{Message, bytes::Bytes};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    csi::{EncodedTopology, proto},
    objects::{AllowedTerm, Map},
};

/// The most segments that a class's `allowedTopologies` may multiply out to.
const MAX_ALLOWED_SEGMENTS: usize = 50_000;
const MAX_UNPACKED_BYTES: u64 = 64 << 20;

/// Distinct segments in their canonical order. There can be one a node, so claims share them.
#[derive(Debug)]
pub struct Segments {
    list: Vec<Map>,
    encoded: OnceLock<Vec<Bytes>>,
    packed: OnceLock<Packed>,
}

/// Segments as the journal stores them.
#[derive(Debug)]
pub struct Packed {
    pub digest: String,
    /// Base 64 of the gzipped JSON list.
    pub text: String,
}

impl PartialEq for Segments {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.list == other.list
    }
}

impl Segments {
    pub fn new(segments: impl IntoIterator<Item = Map>) -> Arc<Self> {
        let mut list: Vec<Map> = segments.into_iter().filter(|segment| !segment.is_empty()).collect();
        list.sort_by(|a, b| a.len().cmp(&b.len()).then_with(|| a.cmp(b)));
        list.dedup();
        Arc::new(Self { list, encoded: OnceLock::new(), packed: OnceLock::new() })
    }

    /// Every combination that a class allows.
    pub fn allowed(terms: &[AllowedTerm]) -> Result<Arc<Self>> {
        let mut all = Vec::new();
        for term in terms {
            let mut segments = vec![Map::new()];
            for allowed in &term.match_label_expressions {
                ensure!(
                    all.len() + segments.len() * allowed.values.len() <= MAX_ALLOWED_SEGMENTS,
                    "the class's allowedTopologies give more than {MAX_ALLOWED_SEGMENTS} segments"
                );
                let with = |segment: &Map, value: &String| {
                    segment.clone().into_iter().chain([(allowed.key.clone(), value.clone())]).collect()
                };
                segments = allowed.values.iter().flat_map(|v| segments.iter().map(move |s| with(s, v))).collect();
            }
            all.extend(segments);
        }
        Ok(Self::new(all))
    }

    pub fn list(&self) -> &[Map] {
        &self.list
    }

    pub fn packed(&self) -> &Packed {
        self.packed.get_or_init(|| {
            let json = serde_json::to_vec(&self.list).expect("maps of strings serialise");
            let mut gzipped = Vec::new();
            GzEncoder::new(&json[..], Compression::default()).read_to_end(&mut gzipped).expect("memory is readable");
            Packed { digest: HEXLOWER.encode(&Sha256::digest(&json)[..12]), text: BASE64.encode(&gzipped) }
        })
    }

    pub fn unpack(text: &str) -> Result<Arc<Self>> {
        let gzipped = BASE64.decode(text.as_bytes())?;
        let json = BufReader::new(GzDecoder::new(&gzipped[..]).take(MAX_UNPACKED_BYTES));
        Ok(Self::new(serde_json::from_reader::<_, Vec<Map>>(json)?))
    }
}

/// Positions in a list of segments, held as runs of `(first, count)`: a rotation of 5,000 segments is two runs.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
pub struct Order(Vec<(usize, usize)>);

impl Order {
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|&(first, count)| first..first.saturating_add(count))
    }
}

impl FromIterator<usize> for Order {
    fn from_iter<I: IntoIterator<Item = usize>>(positions: I) -> Self {
        let mut runs: Vec<(usize, usize)> = Vec::new();
        for position in positions {
            match runs.last_mut() {
                Some((first, count)) if first.checked_add(*count) == Some(position) => *count += 1,
                _ => runs.push((position, 1)),
            }
        }
        Self(runs)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Topology {
    pub requisite: Arc<Segments>,
    pub preferred: Order,
}

impl Topology {
    /// Prefers every segment, going round from the one at `first`.
    pub fn starting_at(requisite: Arc<Segments>, first: usize) -> Self {
        let runs = [(first, requisite.list.len() - first), (0, first)];
        Self { requisite, preferred: Order(runs.into_iter().filter(|(_, count)| *count > 0).collect()) }
    }

    pub fn encode(&self) -> EncodedTopology {
        let encode = |segment: &Map| proto::Topology { segments: segment.clone() }.encode_to_vec().into();
        let requisite = self.requisite.encoded.get_or_init(|| self.requisite.list.iter().map(encode).collect());
        let preferred = self.preferred.iter().map_while(|position| requisite.get(position).cloned()).collect();
        EncodedTopology { requisite: requisite.clone(), preferred }
    }
}

/// The stock flags that shape a topology requirement.
#[derive(Clone, Copy, Debug, clap::Args)]
#[group(skip)]
pub struct Mode {
    /// With delayed binding, offer only the chosen node's segment
    #[arg(long)]
    pub strict_topology: bool,
    /// With immediate binding, offer the cluster's segments
    #[arg(long, default_value_t = true)]
    pub immediate_topology: bool,
}

/// The requirement for a claim. `chosen` is its node's segment, `allowed` its class's segments if it has any,
/// and `cluster` gives the segments of all nodes.
pub fn require(
    mode: Mode,
    claim_name: &str,
    chosen: Option<&Map>,
    allowed: Option<Arc<Segments>>,
    cluster: impl FnOnce() -> Arc<Segments>,
) -> Result<Option<Topology>> {
    let position = |segments: &Segments, node: &Map| {
        let position = segments.list.iter().position(|segment| contains(node, segment));
        position.with_context(|| format!("the chosen node's topology {node:?} is not one that the class allows"))
    };
    if let (Some(node), true) = (chosen, mode.strict_topology) {
        allowed.map(|allowed| position(&allowed, node)).transpose()?;
        return Ok(Some(Topology::starting_at(Segments::new([node.clone()]), 0)));
    }
    if chosen.is_none() && allowed.is_none() && !mode.immediate_topology {
        return Ok(None);
    }
    let requisite = allowed.unwrap_or_else(cluster);
    ensure!(!requisite.list.is_empty(), "no node has the driver's topology labels yet");
    let first = match chosen {
        Some(node) => position(&requisite, node)?,
        None => spread(claim_name) as usize % requisite.list.len(),
    };
    Ok(Some(Topology::starting_at(requisite, first)))
}

/// A node's segment, if it has all the keys as labels.
pub fn segment(keys: &[String], labels: &Map) -> Option<Map> {
    keys.iter().map(|key| Some((key.clone(), labels.get(key)?.clone()))).collect()
}

pub fn contains(labels: &Map, segment: &Map) -> bool {
    segment.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// Sends a StatefulSet's members to successive segments, and the claims of one member to the same one.
fn spread(claim_name: &str) -> u32 {
    let member = claim_name.rsplit_once('-').and_then(|(set, ordinal)| Some((set, ordinal.parse::<u32>().ok()?)));
    let (text, ordinal) = member.map_or((claim_name, 0), |(set, n)| (set.rsplit('-').next().unwrap_or(set), n));
    let fnv1 = text.bytes().fold(0x811c_9dc5_u32, |hash, byte| hash.wrapping_mul(0x0100_0193) ^ u32::from(byte));
    fnv1.wrapping_add(ordinal)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn zones(names: &str) -> Arc<Segments> {
        Segments::new(names.chars().map(|name| Map::from([("zone".into(), name.into())])))
    }

    /// The preferred zones, in a cluster of a, b and c.
    fn preferred(strict: bool, immediate: bool, claim: &str, chosen: &str, allowed: &str) -> Option<String> {
        let mode = Mode { strict_topology: strict, immediate_topology: immediate };
        let allowed = (!allowed.is_empty()).then(|| zones(allowed));
        let topology = require(mode, claim, zones(chosen).list.first(), allowed, || zones("cabb")).ok()?;
        Some(topology.iter().flat_map(|t| t.preferred.iter().map(|i| &*t.requisite.list[i]["zone"])).collect())
    }

    #[test]
    fn each_mode_gives_the_stock_order() {
        for (strict, immediate, claim, chosen, allowed, expected) in [
            (true, true, "x", "b", "", Some("b")),
            (true, true, "x", "b", "ab", Some("b")),
            (true, true, "x", "c", "ab", None),
            (false, true, "x", "b", "", Some("bca")),
            (false, true, "x", "d", "da", Some("da")),
            (false, true, "x", "c", "ab", None),
            (false, false, "x", "", "", Some("")),
            // FNV-1 of "a" is 0x050c5d7e, which is 2 modulo 3.
            (false, true, "a", "", "", Some("cab")),
            (false, true, "data-a-0", "", "", Some("cab")),
            (false, true, "logs-a-1", "", "", Some("abc")),
            (false, false, "a-1", "", "xy", Some("yx")),
        ] {
            assert_eq!(preferred(strict, immediate, claim, chosen, allowed).as_deref(), expected, "{claim} {chosen}");
        }
    }

    #[test]
    fn an_order_keeps_any_list_of_positions() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..1000 {
            let positions: Vec<usize> = (0..random.usize(..20)).map(|_| random.usize(..6)).collect();
            assert_eq!(positions.iter().copied().collect::<Order>().iter().collect::<Vec<_>>(), positions);
        }
    }
}
