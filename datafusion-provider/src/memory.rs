//! The memory pool that all queries of a process share, for each size of budget.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};
use ndlake_compute::{Context, Memory};
use ndlake_runtime::process::PerProcess;
use parking_lot::Mutex;

/// A merge that has no more runs than this may overdraw further than the others.
const FIRST_RUNS: usize = 3;

/// A fair pool that the merges of sorts may overdraw a little, since they can neither spill nor wait.
///
/// A sort that has filled its share of the pool needs somewhat more, to merge its batches into one sorted *run* on
/// disk. And a merge of such runs opens as many as there is room for, so the first merge to begin would leave no room
/// for the others.
#[derive(Debug)]
struct Pool(FairSpillPool);

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.0.register(consumer)
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.0.unregister(consumer)
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.0.grow(reservation, additional)
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.shrink(reservation, bytes)
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        self.0.try_grow(reservation, additional).or_else(|refusal| {
            let MemoryLimit::Finite(limit) = self.memory_limit() else { return Err(refusal) };
            let overdraft = if reservation.size() <= FIRST_RUNS * additional { limit / 2 } else { limit / 4 };
            let is_granted =
                reservation.consumer().name().contains("Merge") && self.reserved() + additional <= limit + overdraft;
            if !is_granted {
                return Err(refusal);
            }
            self.0.grow(reservation, additional);
            Ok(())
        })
    }

    fn reserved(&self) -> usize {
        self.0.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.0.memory_limit()
    }
}

/// The process's pool of this size.
pub(crate) fn shared_pool(bytes: usize) -> Arc<dyn MemoryPool> {
    static POOLS: PerProcess<Mutex<HashMap<usize, Arc<Pool>>>> = PerProcess::new();
    POOLS.get().lock().entry(bytes).or_insert_with(|| Arc::new(Pool(FairSpillPool::new(bytes)))).clone()
}

/// A reservation in DataFusion's pool, as the compute engine's source of memory.
struct Share(MemoryReservation);

impl Memory for Share {
    fn try_grow(&self, bytes: usize) -> bool {
        self.0.try_grow(bytes).is_ok()
    }

    fn shrink(&self, bytes: usize) {
        self.0.shrink(bytes)
    }
}

/// The context for a scan that takes its memory from the pool of DataFusion's operators.
pub(crate) fn context_in(pool: &Arc<dyn MemoryPool>) -> Context {
    Context::within(Share(MemoryConsumer::new("TensorExec").register(pool)))
}
