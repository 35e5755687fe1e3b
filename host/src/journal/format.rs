//! How the journal is stored: in the annotations of numbered Leases, its pages.
//!
//! A page is complete in itself, so one write enters an entry together with its topology. Every released format
//! must stay readable; `format-1.json` beside this file holds a sample.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Entry;
use crate::{
    objects::{Map, Timestamp, syntax::sanitize},
    plan::{
        ClaimId, Decision,
        topology::{Order, Segments, Topology},
    },
};

/// Marks a Lease as a page. Its value is the page's number.
pub const LABEL: &str = "sutler.io/journal";
/// The [keys](key), separated by spaces, of the entries that an operator asks the leader to drop.
pub const DISMISS: &str = "sutler.io/dismiss";
const FORMAT: &str = "sutler.io/format";
/// One JSON object a line.
const ENTRIES: &str = "sutler.io/entries";
/// `<digest> <packed segments>`, one a line.
const TOPOLOGIES: &str = "sutler.io/topologies";
const STATUS: &str = "sutler.io/status";
const VERSION: &str = "1";

/// The name of a journal's pages, less their numbers. A node deployment has a journal on each node.
pub fn stem(driver: &str, node: Option<&str>) -> String {
    let node = node.map(|node| format!("-{}", data_encoding::HEXLOWER.encode(&Sha256::digest(node)[..8])));
    format!("sutler-journal-{}{}", sanitize(driver).to_lowercase(), node.unwrap_or_default())
}

/// What the leader tells `sutler status`, on every page. Only the first page's is kept current.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub driver: String,
    pub node: Option<String>,
    pub draining: bool,
    pub policy: Option<PolicyStatus>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyStatus {
    /// `NAMESPACE/NAME` of a ConfigMap, or the absolute path of a folder.
    pub source: String,
    /// The resource version of the ConfigMap that was last tried.
    pub source_version: String,
    /// The policy in force.
    pub digest: Option<String>,
    /// Why the last try failed.
    pub error: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct StoredEntry {
    claim: ClaimId,
    since: Timestamp,
    revision: u32,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    stale: bool,
    /// Oldest first; the last is the one to replay.
    requests: Vec<StoredDecision>,
}

#[derive(Deserialize, Serialize)]
struct StoredDecision {
    #[serde(flatten)]
    decision: Decision,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    topology: Option<StoredTopology>,
}

#[derive(Deserialize, Serialize)]
struct StoredTopology {
    requisite: String,
    preferred: Order,
}

pub fn encode(entry: &Entry) -> String {
    let stored = |decision: &Decision| StoredDecision {
        decision: decision.clone(),
        topology: (decision.topology.as_ref())
            .map(|t| StoredTopology { requisite: t.requisite.packed().digest.clone(), preferred: t.preferred.clone() }),
    };
    let Entry { claim, since, revision, stale, .. } = entry;
    let requests = entry.decisions().map(stored).collect();
    let entry = StoredEntry { claim: claim.clone(), since: *since, revision: *revision, stale: *stale, requests };
    serde_json::to_string(&entry).expect("an entry serialises") + "\n"
}

pub fn topologies(entry: &Entry) -> impl Iterator<Item = &Arc<Segments>> {
    entry.decisions().filter_map(|decision| Some(&decision.topology.as_ref()?.requisite))
}

/// The annotations of a page with these entries, each beside its encoding.
pub fn annotations<'a>(entries: impl Iterator<Item = (&'a Entry, &'a str)>, status: &Status) -> Map {
    let (mut lines, mut shared) = (String::new(), BTreeMap::new());
    for (entry, line) in entries {
        lines += line;
        shared.extend(topologies(entry).map(|segments| (&segments.packed().digest, &segments.packed().text)));
    }
    let shared = shared.into_iter().map(|(digest, text)| format!("{digest} {text}\n")).collect();
    let status = serde_json::to_string(status).expect("a status serialises");
    [(FORMAT, VERSION.into()), (STATUS, status), (ENTRIES, lines), (TOPOLOGIES, shared)]
        .into_iter()
        .map(|(key, value)| (key.into(), value))
        .collect()
}

fn annotation<'a>(page: &'a Lease, key: &str) -> &'a str {
    page.metadata.annotations.as_ref().and_then(|annotations| annotations.get(key)).map_or("", String::as_str)
}

pub fn status(page: &Lease) -> Status {
    serde_json::from_str(annotation(page, STATUS)).unwrap_or_default()
}

/// Tells an entry from the one that its claim gets when it is planned afresh.
pub fn key(entry: &Entry) -> String {
    format!("{}@{}", entry.claim.uid, entry.since)
}

pub fn dismissals(page: &Lease) -> impl Iterator<Item = &str> {
    annotation(page, DISMISS).split_whitespace()
}

/// Reads a page whole or not at all: an entry that is passed over is a volume that is leaked.
pub fn entries(page: &Lease) -> Result<Vec<Entry>> {
    let name = page.metadata.name.as_deref().unwrap_or_default();
    read(page).with_context(|| format!("cannot read the journal page in Lease {name}"))
}

fn read(page: &Lease) -> Result<Vec<Entry>> {
    let format = annotation(page, FORMAT);
    ensure!(format == VERSION, "it has format {format:?}, and this Sutler reads format {VERSION:?}");
    let mut shared = HashMap::new();
    for (digest, text) in annotation(page, TOPOLOGIES).lines().filter_map(|line| line.split_once(' ')) {
        shared.insert(digest, Segments::unpack(text).with_context(|| format!("topology {digest}"))?);
    }
    let decision = |StoredDecision { decision, topology }| {
        let topology = topology.map(|StoredTopology { requisite, preferred }| {
            let segments = shared.get(&*requisite).with_context(|| format!("topology {requisite} is missing"))?;
            anyhow::Ok(Topology { requisite: segments.clone(), preferred })
        });
        Ok(Decision { topology: topology.transpose()?, ..decision })
    };
    let entry = |line| {
        let StoredEntry { claim, since, revision, stale, requests } = serde_json::from_str(line)?;
        let mut earlier = requests.into_iter().map(decision).collect::<Result<Vec<_>>>()?;
        let decision = earlier.pop().context("it has no request")?;
        anyhow::Ok(Entry { claim, since, revision, stale, decision, earlier })
    };
    let lines = annotation(page, ENTRIES).lines().zip(1..);
    lines.map(|(line, number)| entry(line).with_context(|| format!("entry {number}"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        journal::entry::tests::entry,
        objects::{ReclaimPolicy, SecretRef, VolumeMode},
        plan::{SecretUse, Source, SourceKind},
    };

    /// An entry that uses every field.
    fn full_entry() -> Entry {
        let map = |key: &str, value: &str| Map::from([(key.into(), value.into())]);
        let decision = Decision {
            exact: true,
            volume_mode: VolumeMode::Block,
            fs_type: "xfs".into(),
            mount_options: vec!["noatime".into()],
            parameters: map("note", "two\nlines"),
            mutable_parameters: map("iops", "3000"),
            attributes_class: "gold".into(),
            source: Some(Source {
                kind: SourceKind::VolumeSnapshot,
                namespace: "shop".into(),
                name: "nightly".into(),
                handle: "snap-1".into(),
            }),
            topology: Some(Topology::starting_at(Segments::new([map("zone", "a"), map("zone", "b")]), 1)),
            node: "node-b".into(),
            secrets: [(SecretUse::Provisioner, SecretRef { namespace: "keys".into(), name: "admin".into() })].into(),
            reclaim_policy: ReclaimPolicy::Retain,
            read_only: true,
            labels: map("team", "shop"),
            annotations: map("cost", "42"),
            policy: "digest".into(),
            ..entry().decision
        };
        Entry { revision: 2, stale: true, decision, earlier: vec![entry().decision], ..entry() }
    }

    fn page(entry: &Entry) -> Lease {
        let mut page = Lease::default();
        page.metadata.annotations = Some(annotations([(entry, &*encode(entry))].into_iter(), &Status::default()));
        page
    }

    #[test]
    fn what_is_written_reads_back() {
        assert_eq!(entries(&page(&full_entry())).unwrap(), [full_entry()]);
    }

    #[test]
    fn format_1_opens_whole() {
        let page = serde_json::from_str(include_str!("format-1.json")).unwrap();
        assert_eq!(entries(&page).unwrap(), [full_entry()]);
    }

    #[test]
    fn a_page_that_cannot_be_read_whole_is_refused() {
        for (key, value, expected) in
            [(FORMAT, "2", "format \"2\""), (TOPOLOGIES, "", "is missing"), (ENTRIES, "{", "entry 1")]
        {
            let mut page = page(&full_entry());
            page.metadata.annotations.get_or_insert_default().insert(key.into(), value.into());
            let error = format!("{:#}", entries(&page).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
