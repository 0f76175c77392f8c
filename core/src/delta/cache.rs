//! A cache of immutable things, bounded in bytes.

use std::any::Any;
use std::sync::Arc;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::history::tree::PageRef;
use crate::process::PerProcess;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    /// An opened file, by its identity.
    File(Arc<str>),
    /// The decoded rows of one row group of a metadata file, of the kinds that the number stands for.
    Group(Arc<str>, usize, u8),
    Record(PageRef),
    Versions,
}

type Value = (Arc<dyn Any + Send + Sync>, usize);

pub(crate) struct Cache {
    capacity: usize,
    /// Least recently used first, and the total size.
    items: PerProcess<Mutex<(LinkedHashMap<Key, Value>, usize)>>,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Cache { capacity, items: PerProcess::new() }
    }

    pub fn get<T: Any + Send + Sync>(&self, key: &Key) -> Option<Arc<T>> {
        self.items.get().lock().0.to_back(key)?.0.clone().downcast().ok()
    }

    pub fn put<T: Any + Send + Sync>(&self, key: Key, value: Arc<T>, bytes: usize) {
        let (items, total) = &mut *self.items.get().lock();
        *total += bytes;
        *total -= items.insert(key, (value, bytes)).map_or(0, |old| old.1);
        while *total > self.capacity && items.len() > 1 {
            *total -= items.pop_front().map_or(0, |(_, old)| old.1);
        }
    }

    pub fn clear(&self) {
        *self.items.get().lock() = Default::default();
    }
}
