//! Counters of the work that a handle has done.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The work done since a [`Lake`](crate::Lake) was opened, by that handle and its clones.
/// [`Lake::stats`](crate::Lake::stats) returns it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct IoStats {
    /// Calls to the disk or object store.
    pub requests: u64,
    /// Bytes read from the disk or object store: log, metadata and chunks.
    pub bytes_fetched: u64,
    /// The part of `bytes_fetched` that is chunks and their deltas.
    pub payload_bytes: u64,
    /// Bytes written to the disk or object store.
    pub bytes_written: u64,
    /// Chunks decoded.
    pub chunks_read: u64,
    /// All stored chunks of the tensors that were read. Compare it with `chunks_read` to see how many were skipped.
    pub chunks_total: u64,
    /// The most deltas applied to one chunk.
    pub max_chain: u64,
    /// Bytes of cells encoded or decoded; poll it to show progress.
    pub bytes_processed: u64,
    /// Commits that have landed: versions, changes of refs and steps of maintenance.
    pub commits: u64,
}

/// A number that any thread can raise.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn raise_to(&self, value: u64) {
        self.0.fetch_max(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The live counters behind [`IoStats`], whose fields have the same names.
#[derive(Debug, Default)]
pub(crate) struct Meter {
    pub requests: Counter,
    pub bytes_fetched: Counter,
    pub payload_bytes: Counter,
    pub bytes_written: Counter,
    pub chunks_read: Counter,
    pub chunks_total: Counter,
    pub max_chain: Counter,
    pub bytes_processed: Counter,
    pub commits: Counter,
}

impl Meter {
    pub fn read(&self) -> IoStats {
        IoStats {
            requests: self.requests.get(),
            bytes_fetched: self.bytes_fetched.get(),
            payload_bytes: self.payload_bytes.get(),
            bytes_written: self.bytes_written.get(),
            chunks_read: self.chunks_read.get(),
            chunks_total: self.chunks_total.get(),
            max_chain: self.max_chain.get(),
            bytes_processed: self.bytes_processed.get(),
            commits: self.commits.get(),
        }
    }
}
