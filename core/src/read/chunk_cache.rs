//! Decoded dense chunks that several reads share.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::chunk_info::ChunkInfo;
use crate::history::entry::RowId;

/// Keeps the first dense chunks that are read through it, until it is full. Clones share their chunks.
///
/// It suits a job of several queries that mostly read the same few chunks. See [`Snapshot::caching`](crate::Snapshot::caching).
#[derive(Clone)]
pub struct ChunkCache(Arc<Mutex<Held>>);

/// A row, with the extent in which the tensor sees it.
type Key = (RowId, Vec<u64>);

struct Held {
    room: u64,
    chunks: HashMap<Key, Arc<[u8]>>,
}

fn key_of(chunk: &ChunkInfo) -> Option<Key> {
    Some((chunk.entry.as_ref()?.row, chunk.region().extent.clone()))
}

impl ChunkCache {
    /// An empty cache that takes up to so many bytes.
    pub fn new(bytes: u64) -> ChunkCache {
        ChunkCache(Arc::new(Mutex::new(Held { room: bytes, chunks: HashMap::new() })))
    }

    pub(super) fn get(&self, chunk: &ChunkInfo) -> Option<Arc<[u8]>> {
        self.0.lock().chunks.get(&key_of(chunk)?).cloned()
    }

    pub(super) fn room(&self) -> u64 {
        self.0.lock().room
    }

    /// Sets aside the room for some chunks, if there is enough.
    pub(super) fn reserve(&self, chunks: &[ChunkInfo]) -> bool {
        let bytes: u64 = chunks.iter().filter(|chunk| chunk.entry.is_some()).map(ChunkInfo::byte_size).sum();
        let room = &mut self.0.lock().room;
        let fits = bytes <= *room;
        if fits {
            *room -= bytes;
        }
        fits
    }

    pub(super) fn put(&self, chunk: &ChunkInfo, cells: &[u8]) {
        if let Some(key) = key_of(chunk) {
            let cells = cells.into();
            self.0.lock().chunks.insert(key, cells);
        }
    }
}

impl std::fmt::Debug for ChunkCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ChunkCache")
    }
}
