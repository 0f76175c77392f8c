//! The state of one run of a scan: its memory, its counters, and the results that several columns share. The sizes in
//! which work is done are here too.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::array::ArrayRef;
use ndlake_core::{Lake, Result, fail};
use parking_lot::Mutex;

/// About how many cells one thread works on at a time.
pub(crate) const UNIT_CELLS: u64 = 1 << 18;

/// How many cells are evaluated together, few enough to stay in the CPU cache.
pub(crate) const PIECE_CELLS: u64 = 1 << 15;

/// A share of a memory pool that the caller manages. Dropping the share returns all its bytes to the pool.
pub trait Memory: Send + Sync {
    /// Takes more bytes from the pool. Returns false if the pool has too few.
    fn try_grow(&self, bytes: usize) -> bool;

    /// Returns bytes to the pool.
    fn shrink(&self, bytes: usize);
}

/// The work that a run has done, and has been spared.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// The chunks that were decoded. Other reads on the same lake handle at the same time count too.
    pub chunks_read: u64,
    /// The stored bytes of the chunks that were read.
    pub bytes_fetched: u64,
    /// The chunks that a filter ruled out.
    pub chunks_skipped: u64,
    /// The chunks whose statistics took the place of their cells.
    pub chunks_from_statistics: u64,
}

/// The memory, counters and shared results of one run. By default only the lake's budget limits its memory.
#[derive(Default)]
pub struct Context {
    memory: Option<Box<dyn Memory>>,
    counts: Mutex<Counts>,
    shared: Mutex<HashMap<u64, Vec<ArrayRef>>>,
}

impl Context {
    /// A context for a run that takes the memory for its totals and held results from a pool.
    pub fn within(memory: impl Memory + 'static) -> Self {
        Context { memory: Some(Box::new(memory)), ..Context::default() }
    }

    /// What has been done so far.
    pub fn counts(&self) -> Counts {
        *self.counts.lock()
    }

    pub(crate) fn count(&self, add: impl FnOnce(&mut Counts)) {
        add(&mut self.counts.lock())
    }

    /// Counts what `work` reads from `lake`.
    pub(crate) fn counting<T>(&self, lake: &Lake, work: impl FnOnce() -> T) -> T {
        let before = lake.stats();
        let result = work();
        let after = lake.stats();
        self.count(|counts| {
            counts.chunks_read += after.chunks_read - before.chunks_read;
            counts.bytes_fetched += after.payload_bytes - before.payload_bytes;
        });
        result
    }

    fn try_grow(&self, bytes: u64) -> bool {
        self.memory.as_ref().is_none_or(|memory| memory.try_grow(bytes as usize))
    }

    /// Takes memory until the run ends, or fails with an error that names `purpose`.
    pub(crate) fn hold(&self, bytes: u64, purpose: &str) -> Result<()> {
        if !self.try_grow(bytes) {
            fail!(
                Limit,
                "{purpose} needs {bytes} bytes, which the memory budget has no room for; raise it, or select less"
            );
        }
        Ok(())
    }

    /// Borrows from zero to `wanted` bytes from the pool for as long as `work` runs. `work` is told how many it got.
    pub(crate) fn borrowing<T>(&self, wanted: u64, work: impl FnOnce(u64) -> T) -> T {
        let mut granted = wanted;
        while granted > 0 && !self.try_grow(granted) {
            granted /= 2;
        }
        let result = work(granted);
        if let Some(memory) = &self.memory {
            memory.shrink(granted as usize);
        }
        result
    }

    /// Calls `compute`, or returns the arrays that an earlier call with the same `id` gave.
    pub(crate) fn once(&self, id: u64, compute: impl FnOnce() -> Result<Vec<ArrayRef>>) -> Result<Vec<ArrayRef>> {
        if let Some(known) = self.shared.lock().get(&id) {
            return Ok(known.clone());
        }
        let arrays = compute()?;
        self.shared.lock().insert(id, arrays.clone());
        Ok(arrays)
    }
}

/// A number for [`Context::once`] that nothing else in this process has.
pub(crate) fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

pub(crate) fn threads() -> usize {
    static COUNT: OnceLock<usize> = OnceLock::new();
    *COUNT.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// The lake's memory budget in bytes.
pub(crate) fn budget(lake: &Lake) -> u64 {
    lake.options().memory_budget as u64
}

/// The number of cells that an operator may hold in one buffer.
pub(crate) fn room(lake: &Lake) -> u64 {
    (budget(lake) / 64 / threads() as u64).clamp(1, 1 << 22)
}

/// Whether the lake is on a local disk, where a read costs no round trip.
pub(crate) fn is_local(lake: &Lake) -> bool {
    ndlake_core::local_path(lake.location()).is_ok_and(|path| path.is_some())
}
