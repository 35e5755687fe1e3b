//! The contents of a cache, and the rule that keeps them from going back in time.
//!
//! Objects arrive from lists, from the watch, and from the answers to our own writes. The last can overtake the
//! watch, which is what keeps a lagging watch from making us repeat ourselves.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use crate::objects::{Index, Object, Text, Version};

/// An object before and after; `None` where it is absent.
pub type Change<T> = (Option<Arc<T>>, Option<Arc<T>>);

pub struct Store<T> {
    slots: HashMap<Text, Slot<T>>,
    indexes: BTreeSet<(Index, Text, Text)>,
    /// The list or the watch has told us everything up to here.
    pub position: Version,
    /// The position at the end of the latest list.
    pub listed: Version,
}

struct Slot<T> {
    object: Arc<T>,
    origin: Origin,
    /// We have deleted the object or have no more use for it, and the watch has yet to say so.
    retired: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// From before the list that is under way.
    Earlier,
    Server,
    OwnWrite,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { slots: HashMap::new(), indexes: BTreeSet::new(), position: Version(0), listed: Version(0) }
    }
}

impl<T: Object> Store<T> {
    pub fn get(&self, key: &str) -> Option<Arc<T>> {
        self.slots.get(key).filter(|slot| !slot.retired).map(|slot| slot.object.clone())
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.slots.values().filter(|slot| !slot.retired).map(|slot| slot.object.clone()).collect()
    }

    pub fn find(&self, index: Index, value: &Text) -> Vec<Arc<T>> {
        let from = self.indexes.range((index, value.clone(), Text::default())..);
        from.take_while(|(i, v, _)| *i == index && v == value).filter_map(|(_, _, key)| self.get(key)).collect()
    }

    /// Takes in a state of an object; one that is not `present` is of no interest.
    pub fn apply(&mut self, object: T, present: bool, origin: Origin) -> Change<T> {
        let version = object.meta().resource_version;
        if origin == Origin::OwnWrite && version <= self.position {
            return (None, None);
        }
        let mut retired = false;
        if let Some(slot) = self.slots.get_mut(object.key()) {
            let held = slot.object.meta();
            if slot.origin == Origin::OwnWrite && held.resource_version > version {
                return (None, None);
            }
            if present && held.resource_version == version && held.uid == object.meta().uid {
                slot.origin = origin;
                return (None, None);
            }
            retired = slot.retired && held.uid == object.meta().uid;
        }
        let old = self.remove(object.key());
        if !present && origin == Origin::Server {
            return (old, None);
        }
        let object = Arc::new(object);
        let key = object.key();
        for (index, value) in object.indexes().into_iter().flatten() {
            self.indexes.insert((index, value.clone(), key.clone()));
        }
        // What our own write made uninteresting stays, unseen, so that the watch cannot bring its past back.
        let slot = Slot { object: object.clone(), origin, retired: retired || !present };
        let new = (!slot.retired).then(|| object.clone());
        self.slots.insert(key.clone(), slot);
        (old, new)
    }

    /// Takes in an object's deletion. What it was before then has the version of the deletion.
    pub fn delete(&mut self, last: T) -> Change<T> {
        let is_later = |slot: &Slot<T>| slot.object.meta().resource_version > last.meta().resource_version;
        if self.slots.get(last.key()).is_some_and(is_later) {
            return (None, None);
        }
        match self.remove(last.key()) {
            Some(held) if held.meta().uid == last.meta().uid => (Some(Arc::new(last)), None),
            other => (other, None),
        }
    }

    pub fn retire(&mut self, object: &T) -> Change<T> {
        let slot = self.slots.get_mut(object.key()).filter(|slot| slot.object.meta().uid == object.meta().uid);
        (slot.and_then(|slot| (!std::mem::replace(&mut slot.retired, true)).then(|| slot.object.clone())), None)
    }

    /// A list replaces the contents in place, so that it does not double the memory.
    pub fn begin_list(&mut self) {
        self.slots.values_mut().for_each(|slot| slot.origin = Origin::Earlier);
    }

    /// Removes and returns what the list shows to be gone.
    pub fn end_list(&mut self) -> Vec<Arc<T>> {
        self.listed = self.position;
        let is_gone = |slot: &Slot<T>| match slot.origin {
            Origin::Earlier => true,
            Origin::OwnWrite => slot.object.meta().resource_version <= self.position,
            Origin::Server => false,
        };
        let gone: Vec<Text> = self.slots.iter().filter(|(_, slot)| is_gone(slot)).map(|(key, _)| key.clone()).collect();
        gone.iter().filter_map(|key| self.remove(key)).collect()
    }

    fn remove(&mut self, key: &Text) -> Option<Arc<T>> {
        let slot = self.slots.remove(key)?;
        for (index, value) in slot.object.indexes().into_iter().flatten() {
            self.indexes.remove(&(index, value.clone(), key.clone()));
        }
        (!slot.retired).then_some(slot.object)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Origin::*, *};
    use crate::objects::Volume;

    fn volume(uid: &str, version: u64) -> Volume {
        let metadata = json!({"name": "pv", "uid": uid, "resourceVersion": version.to_string()});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"claimRef": {"uid": uid}}})).unwrap()
    }

    fn watch(store: &mut Store<Volume>, uid: &str, version: u64, present: bool) {
        if present {
            store.apply(volume(uid, version), true, Server);
        } else {
            store.delete(volume(uid, version));
        }
        store.position = Version(version);
    }

    fn version(store: &Store<Volume>) -> Option<u64> {
        store.get("pv").map(|volume| volume.metadata.resource_version.0)
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_write() {
        let mut store = Store::default();
        store.apply(volume("new", 9), true, OwnWrite);
        watch(&mut store, "old", 3, true);
        watch(&mut store, "old", 4, false);
        assert_eq!(version(&store), Some(9));
        assert_eq!(
            [store.find(Index::ClaimUid, &"old".into()).len(), store.find(Index::ClaimUid, &"new".into()).len()],
            [0, 1]
        );
    }

    #[test]
    fn a_late_answer_does_not_undo_the_watch() {
        let mut store = Store::default();
        watch(&mut store, "a", 5, true);
        watch(&mut store, "a", 6, false);
        store.apply(volume("a", 5), true, OwnWrite);
        assert_eq!(version(&store), None);
    }

    #[test]
    fn a_retired_object_stays_away_but_its_successor_shows() {
        let mut store = Store::default();
        watch(&mut store, "a", 1, true);
        store.retire(&volume("a", 1));
        watch(&mut store, "a", 2, true);
        assert_eq!(version(&store), None);
        watch(&mut store, "b", 4, true);
        assert_eq!(version(&store), Some(4));
    }

    #[test]
    fn a_list_drops_what_it_lacks_unless_we_wrote_it_since() {
        for (written, expected) in [(None, None), (Some(7), None), (Some(11), Some(11))] {
            let mut store = Store::default();
            watch(&mut store, "a", 5, true);
            store.begin_list();
            written.map(|version| store.apply(volume("a", version), true, OwnWrite));
            store.position = Version(10);
            store.end_list();
            assert_eq!(version(&store), expected);
        }
    }
}
