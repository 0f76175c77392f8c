//! A cache of opened files and decoded rows, which never change. It is bounded in bytes, and evicts the least recently
//! used.

use std::any::Any;
use std::sync::Arc;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::history::tree::PageRef;
use ndlake_runtime::process::PerProcess;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    /// An opened file, by its identity: its path, and its deletion vector if it has one.
    File(Arc<str>),
    /// The decoded rows of one row group of a metadata file: the file's identity, the group's index, and a number for
    /// the kinds of rows that were decoded.
    Group(Arc<str>, usize, u8),
    /// One metadata row.
    Record(PageRef),
    /// The list of the versions that have been read, from the first on.
    Versions,
    /// The parents of the versions.
    Graph,
    /// The expired tensors that the tree of names with this root lists.
    Expiries(PageRef),
}

struct Item {
    value: Arc<dyn Any + Send + Sync>,
    bytes: usize,
}

#[derive(Default)]
struct Contents {
    /// The least recently used first.
    items: LinkedHashMap<Key, Item>,
    total_bytes: usize,
}

pub(crate) struct Cache {
    /// In bytes.
    capacity: usize,
    contents: PerProcess<Mutex<Contents>>,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Cache { capacity, contents: PerProcess::new() }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The value under `key`, if there is one of the type `T`.
    pub fn get<T: Any + Send + Sync>(&self, key: &Key) -> Option<Arc<T>> {
        let mut contents = self.contents.get().lock();
        let item = contents.items.to_back(key)?;
        item.value.clone().downcast().ok()
    }

    /// Adds a value that takes `bytes` in memory. The newest value stays even if it alone exceeds the capacity.
    pub fn put<T: Any + Send + Sync>(&self, key: Key, value: Arc<T>, bytes: usize) {
        let mut contents = self.contents.get().lock();
        let Contents { items, total_bytes } = &mut *contents;
        *total_bytes += bytes;
        if let Some(replaced) = items.insert(key, Item { value, bytes }) {
            *total_bytes -= replaced.bytes;
        }
        while *total_bytes > self.capacity && items.len() > 1 {
            if let Some((_, evicted)) = items.pop_front() {
                *total_bytes -= evicted.bytes;
            }
        }
    }

    pub fn clear(&self) {
        *self.contents.get().lock() = Contents::default();
    }
}
