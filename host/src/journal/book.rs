//! The journal in memory: which entry is on which page, and whether there is room for another. No I/O.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};

use super::{Entry, Standing, format};
use crate::objects::{Map, Text};

pub const MAX_PAGES: usize = 32;
/// An object's annotations hold 256 KiB. The rest is left for the status and an operator's requests.
const PAGE_BYTES: usize = 220 << 10;

/// An entry and what this leader has learnt of it.
#[derive(Clone)]
pub struct Row {
    pub entry: Arc<Entry>,
    pub standing: Standing,
    /// Inherited, or tried without being settled.
    pub unsettled: bool,
    pub dismissed: bool,
    /// The change that wrote this form of the entry.
    pub change: u64,
    page: usize,
}

#[derive(Default)]
struct Page {
    lines: HashMap<Text, String>,
    /// The length of each shared topology, and the number of its users.
    topologies: HashMap<String, (usize, usize)>,
    bytes: usize,
    dirty: bool,
}

#[derive(Default)]
pub struct Book {
    rows: HashMap<Text, Row>,
    pages: Vec<Page>,
    /// The page that takes new entries, so that a batch is one write.
    open_page: usize,
    /// The claim that holds each volume name, and each handle whose PV is yet to be saved.
    names: HashMap<String, Text>,
    handles: HashMap<String, Text>,
    namespace_bytes: HashMap<Text, usize>,
    /// Counts changes. A write makes all so far durable.
    pub changes: u64,
}

impl Page {
    /// What adding the entry would cost this page.
    fn cost(&self, entry: &Entry, line: &str) -> usize {
        let mut new: Vec<_> = format::topologies(entry).map(|segments| segments.packed()).collect();
        new.retain(|packed| !self.topologies.contains_key(&packed.digest));
        new.dedup_by_key(|packed| &packed.digest);
        line.len() + new.iter().map(|packed| packed.digest.len() + packed.text.len() + 2).sum::<usize>()
    }
}

impl Book {
    pub fn get(&self, claim: &str) -> Option<&Row> {
        self.rows.get(claim)
    }

    pub fn get_mut(&mut self, claim: &str) -> Option<&mut Row> {
        self.rows.get_mut(claim)
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &Row> {
        self.rows.values()
    }

    pub fn holder_of_name(&self, name: &str) -> Option<&Row> {
        self.rows.get(self.names.get(name)?)
    }

    /// Adds an entry, or replaces the claim's earlier one.
    pub fn put(&mut self, entry: Entry, standing: Standing) -> Result<&Row> {
        let line = format::encode(&entry);
        if let Some(other) = self.holder_of_name(&entry.decision.name) {
            let (name, other) = (&entry.decision.name, &other.entry.claim);
            ensure!(other.uid == entry.claim.uid, "the volume name {name} is being used for claim {other}");
        }
        let before = self.rows.get(&entry.claim.uid);
        if before.is_none() {
            self.check_share(&entry.claim.namespace)?;
        }
        let (unsettled, dismissed) = before.map_or((false, false), |row| (row.unsettled, row.dismissed));
        let page = self.place(&entry, &line, before.map_or(self.open_page, |row| row.page))?;
        if before.is_none() {
            self.open_page = page;
        }
        Ok(self.insert(Row { entry: Arc::new(entry), standing, unsettled, dismissed, change: 0, page }, line))
    }

    /// Takes over an entry from page `page`. A crash while an entry moved can leave two copies.
    pub fn inherit(&mut self, entry: Entry, page: usize) {
        if self.rows.get(&entry.claim.uid).is_none_or(|other| other.entry.revision < entry.revision) {
            let (line, entry) = (format::encode(&entry), Arc::new(entry));
            self.insert(
                Row { entry, standing: Standing::Unknown, unsettled: true, dismissed: false, change: 0, page },
                line,
            );
        }
    }

    /// A namespace may hold no more than is still free, so however many are stuck, there is room for one that is not.
    fn check_share(&self, namespace: &str) -> Result<()> {
        let free = (MAX_PAGES * PAGE_BYTES).saturating_sub(self.pages.iter().map(|page| page.bytes).sum());
        let held = self.namespace_bytes.get(namespace).copied().unwrap_or(0);
        ensure!(
            held <= free / 2,
            "namespace {namespace} has its share of unsettled creates; `sutler status` lists them"
        );
        Ok(())
    }

    fn place(&self, entry: &Entry, line: &str, preferred: usize) -> Result<usize> {
        let blank = Page::default();
        let cost = blank.cost(entry, line);
        ensure!(
            cost <= PAGE_BYTES,
            "the request and its topology take {cost} bytes in the journal; the limit is {PAGE_BYTES}"
        );
        let fits = |number: &usize| {
            let page = self.pages.get(*number).unwrap_or(&blank);
            page.bytes + page.cost(entry, line) <= PAGE_BYTES
        };
        [preferred]
            .into_iter()
            .chain(0..MAX_PAGES)
            .find(fits)
            .context("the journal is full; `sutler status` lists its entries")
    }

    fn insert(&mut self, mut row: Row, line: String) -> &Row {
        let entry = row.entry.clone();
        let claim = &entry.claim;
        self.remove(&claim.uid);
        row.change = self.touch(row.page);
        let page = &mut self.pages[row.page];
        for packed in format::topologies(&entry).map(|segments| segments.packed()) {
            let bytes = packed.digest.len() + packed.text.len() + 2;
            let (_, users) = page.topologies.entry(packed.digest.clone()).or_insert((bytes, 0));
            page.bytes += if *users == 0 { bytes } else { 0 };
            *users += 1;
        }
        page.bytes += line.len();
        *self.namespace_bytes.entry(claim.namespace.clone()).or_default() += Self::weight(&entry, &line);
        page.lines.insert(claim.uid.clone(), line);
        self.names.insert(entry.decision.name.clone(), claim.uid.clone());
        if let Standing::Made(volume) = &row.standing {
            self.handles.insert(volume.volume_id.clone(), claim.uid.clone());
        }
        self.rows.entry(claim.uid.clone()).insert_entry(row).into_mut()
    }

    /// An entry's bytes, with its part of a large topology: a page that holds one has that much less room for entries.
    fn weight(entry: &Entry, line: &str) -> usize {
        let shared = format::topologies(entry).map(|segments| segments.packed().text.len()).max().unwrap_or(0);
        line.len() * PAGE_BYTES / PAGE_BYTES.saturating_sub(shared).max(line.len())
    }

    pub fn remove(&mut self, claim: &str) -> Option<Row> {
        let row = self.rows.remove(claim)?;
        self.touch(row.page);
        let page = &mut self.pages[row.page];
        let line = page.lines.remove(claim)?;
        page.bytes -= line.len();
        for packed in format::topologies(&row.entry).map(|segments| segments.packed()) {
            match page.topologies.get_mut(&packed.digest)? {
                (bytes, 1) => {
                    page.bytes -= *bytes;
                    page.topologies.remove(&packed.digest);
                }
                (_, users) => *users -= 1,
            }
        }
        let namespace = &row.entry.claim.namespace;
        let held = self.namespace_bytes.get_mut(namespace)?;
        *held -= Self::weight(&row.entry, &line);
        if *held == 0 {
            self.namespace_bytes.remove(namespace);
        }
        self.names.remove(&row.entry.decision.name);
        if let Standing::Made(volume) = &row.standing {
            self.handles.remove(&volume.volume_id);
        }
        Some(row)
    }

    /// Records what is known of an entry. Two entries never hold one volume.
    pub fn set_standing(&mut self, claim: &Text, standing: Standing) -> Result<()> {
        if let Standing::Made(volume) = &standing {
            let holder = self.handles.entry(volume.volume_id.clone()).or_insert_with(|| claim.clone());
            ensure!(
                holder == claim,
                "the driver answered with volume {}, which it gave another claim",
                volume.volume_id
            );
        }
        if let Some(row) = self.rows.get_mut(claim)
            && let Standing::Made(volume) = std::mem::replace(&mut row.standing, standing)
            && !matches!(row.standing, Standing::Made(_))
        {
            self.handles.remove(&volume.volume_id);
        }
        Ok(())
    }

    /// Marks a page as due for writing, and returns the number of that change.
    pub fn touch(&mut self, number: usize) -> u64 {
        if number >= self.pages.len() {
            // A writer that has been fenced finds out on the first page, before it trusts one that is its alone.
            self.pages.resize_with(number + 1, Page::default);
            self.pages[0].dirty = true;
        }
        self.pages[number].dirty = true;
        self.changes += 1;
        self.changes
    }

    pub fn is_dirty(&self) -> bool {
        self.pages.iter().any(|page| page.dirty)
    }

    pub fn pages_with_unsettled_entries(&self) -> Vec<usize> {
        let mut pages: Vec<usize> = self.rows().filter(|row| row.unsettled).map(|row| row.page).collect();
        pages.sort_unstable();
        pages.dedup();
        pages
    }

    /// The annotations of each page that is due for writing.
    pub fn take_dirty(&mut self, status: &format::Status) -> Vec<(usize, Map)> {
        // Stuck entries should not be rewritten with every batch, so the next one goes where there are fewest.
        self.open_page =
            (0..self.pages.len()).min_by_key(|number| self.pages[*number].bytes > PAGE_BYTES / 2).unwrap_or(0);
        let mut dirty = Vec::new();
        for (number, page) in self.pages.iter_mut().enumerate().filter(|(_, page)| page.dirty) {
            page.dirty = false;
            let entries = page.lines.iter().map(|(claim, line)| (&*self.rows[claim].entry, line.as_str()));
            dirty.push((number, format::annotations(entries, status)));
        }
        dirty
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        journal::entry::tests::entry,
        plan::topology::{Segments, Topology},
    };

    fn numbered(namespace: &str, number: usize, topology: Option<&Arc<Segments>>) -> Entry {
        let mut entry = entry();
        entry.decision.name = format!("{namespace}-{number}");
        entry.decision.topology = topology.map(|segments| Topology::starting_at(segments.clone(), 0));
        (entry.claim.namespace, entry.claim.uid) = (namespace.into(), entry.decision.name.as_str().into());
        entry
    }

    fn nodes(random: &mut fastrand::Rng, count: usize) -> Arc<Segments> {
        Segments::new((0..count).map(|_| Map::from([("node".into(), format!("{:032x}", random.u128(..)))])))
    }

    #[test]
    fn stuck_namespaces_leave_room_for_another() {
        for topology in [None, Some(nodes(&mut fastrand::Rng::with_seed(4), 5000))] {
            let mut book = Book::default();
            for namespace in ["a", "b", "c", "d", "e"] {
                let put = |n: &usize| book.put(numbered(namespace, *n, topology.as_ref()), Standing::Unknown).is_ok();
                let entered = (0..20_000).take_while(put).count();
                assert!((200..20_000).contains(&entered), "{entered}");
            }
            assert!(book.put(numbered("healthy", 0, topology.as_ref()), Standing::Unsent).is_ok());
        }
    }

    #[test]
    fn a_name_and_a_handle_have_one_holder() {
        let mut book = Book::default();
        let made = Standing::Made(Arc::default());
        for number in 0..2 {
            book.put(numbered("a", number, None), Standing::Unsent).unwrap();
        }
        let mut thief = numbered("b", 0, None);
        thief.decision.name = "a-0".into();
        assert!(book.put(thief.clone(), Standing::Unsent).is_err());
        book.set_standing(&"a-0".into(), made.clone()).unwrap();
        assert!(book.set_standing(&"a-1".into(), made.clone()).is_err());
        book.remove("a-0");
        assert!(book.put(thief, Standing::Unsent).is_ok() && book.set_standing(&"a-1".into(), made).is_ok());
    }

    #[test]
    fn the_written_pages_always_fit_and_hold_exactly_the_entries() {
        let mut random = fastrand::Rng::with_seed(5);
        let topologies = [nodes(&mut random, 1), nodes(&mut random, 3000), nodes(&mut random, 5000)];
        let (mut book, mut written) = (Book::default(), HashMap::new());
        for _ in 0..30 {
            for _ in 0..100 {
                let entry = numbered("a", random.usize(..600), topologies.get(random.usize(..4)));
                if random.u8(..3) == 0 {
                    book.remove(&entry.claim.uid);
                } else {
                    book.put(entry, Standing::Unsent).unwrap();
                }
            }
            written.extend(book.take_dirty(&format::Status::default()));
            assert!(written.values().all(|page| page.values().map(String::len).sum::<usize>() < PAGE_BYTES + 100));
            let lines = written.values().flat_map(|page| page["sutler.io/entries"].lines());
            assert_eq!(lines.count(), book.rows().len());
        }
        (0..600).for_each(|number| drop(book.remove(&format!("a-{number}"))));
        assert!(
            book.pages.iter().all(|page| page.bytes == 0) && book.namespace_bytes.is_empty() && book.names.is_empty()
        );
    }
}
