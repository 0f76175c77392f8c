//! All that the writer of a materialized view is given.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::execution::memory_pool::MemoryPool;
use ndlake_compute::{Context, Cube, Scan};
use ndlake_core::{Snapshot, WriteOptions, fail};

use super::super::outcome::Outcome;
use super::super::shape::ResultShape;
use crate::error::LakeResult;
use crate::memory::context_in;

/// The options of `WITH (...)`.
#[derive(Default)]
pub(crate) struct ViewOptions {
    pub storing: WriteOptions,
    /// Whether a variable that the query selects whole is stored as the same chunks.
    pub is_shared: bool,
}

impl ViewOptions {
    pub fn of(given: &[(String, String)]) -> LakeResult<ViewOptions> {
        let mut options = ViewOptions::default();
        for (name, text) in given {
            let is_read = match &name[..] {
                "chunks" => {
                    let lengths = text.trim_matches(['(', ')', '[', ']', ' ']).split(',');
                    options.storing.chunks = lengths.map(|len| len.trim().parse().ok()).collect();
                    options.storing.chunks.is_some()
                }
                "codec" => options.storing.codec.insert(text.parse()?).name() == text,
                "tolerance" => text.parse().map(|tolerance| options.storing.tolerance = Some(tolerance)).is_ok(),
                "shared" => text.to_lowercase().parse().map(|is_shared| options.is_shared = is_shared).is_ok(),
                _ => fail!(
                    Query,
                    "a materialized view has no option {name:?}; it takes chunks, codec, tolerance and shared"
                ),
            };
            if !is_read {
                fail!(Query, "cannot read {text:?} as the option {name}");
            }
        }
        Ok(options)
    }
}

/// A result that can be computed in parts.
pub(crate) struct Computable {
    pub cube: Cube,
    /// Its rows.
    pub scan: Scan,
}

pub(crate) enum Form {
    Cube(Computable),
    /// Any other result, which has been computed whole.
    Rows(Outcome),
}

/// The view as its last refresh left it.
pub(crate) struct Earlier {
    pub result: ResultShape,
    pub cube: Cube,
    /// A version that has the sources as they were.
    pub sources: Snapshot,
    /// A version that has the view's tensors as they were; `None` if the transaction still has them so.
    pub stored: Option<Snapshot>,
}

pub(crate) struct Job {
    /// The version that the query reads, which has the transaction's changes.
    pub snapshot: Snapshot,
    pub definition: String,
    pub options: ViewOptions,
    pub is_group: bool,
    /// The tensor of each column of values.
    pub tensors: Vec<String>,
    /// The tensors that the view has had until now.
    pub old_tensors: Vec<String>,
    pub result: ResultShape,
    pub form: Form,
    /// The sorted entries of the catalog that the query depends on.
    pub sources: Vec<String>,
    pub patterns: BTreeMap<String, String>,
    pub is_steady: bool,
    pub earlier: Option<Earlier>,
    pub pool: Arc<dyn MemoryPool>,
}

impl Job {
    pub(super) fn context(&self) -> Context {
        context_in(&self.pool)
    }

    /// For an axis of indices, how many steps its source has lost at the start since the last refresh.
    pub(super) fn steps_dropped(&self, axis: usize) -> i64 {
        let dropped = |result: &ResultShape| {
            let origin = &result.origins[axis];
            let source = origin.index_of.as_ref().filter(|_| origin.is_bare)?;
            Some(source.tensor.spec().steps_dropped(source.axis) as i64)
        };
        let before = self.earlier.as_ref().and_then(|earlier| dropped(&earlier.result));
        dropped(&self.result).zip(before).map_or(0, |(now, before)| now - before)
    }
}
