//! One tensor at one version.

use std::sync::{Arc, Once};

use ndlake_array::{DType, Result, Selection};

use crate::chunk::spec::{Layout, TensorSpec};
use crate::handle::Lake;
use crate::history::entry::TensorEntry;
use crate::metadata::records;

/// A tensor at one version. Cloning is cheap.
#[derive(Debug, Clone)]
pub struct Tensor {
    pub(crate) lake: Lake,
    version: u64,
    pub(crate) entry: Arc<TensorEntry>,
    pub(crate) spec: Arc<TensorSpec>,
    counted: Arc<Once>,
}

/// Its description, without its cells.
impl serde::Serialize for Tensor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let spec = self.spec();
        let description = serde_json::json!({
            "name": self.name(), "version": self.version, "dtype": spec.dtype.to_string(), "shape": spec.shape, "dims": spec.dims,
            "fill": spec.dtype.format(&spec.fill), "attributes": crate::typed::without_notes(&spec.attributes), "layout": spec.layout.name(), "chunks": spec.layout.chunks(),
            "axis_order": spec.layout.chunks().is_none().then(|| spec.storage_order()), "layout_reason": spec.layout_reason,
            "codec": spec.codec.name(), "tolerance": spec.tolerance, "stored_chunks": self.chunk_count(),
        });
        description.serialize(serializer)
    }
}

impl Tensor {
    pub(crate) fn new(lake: &Lake, version: u64, entry: TensorEntry) -> Result<Self> {
        Ok(Tensor {
            lake: lake.clone(),
            version,
            spec: Arc::new(entry.spec()?),
            entry: Arc::new(entry),
            counted: Arc::new(Once::new()),
        })
    }

    /// The lake that holds it.
    pub fn lake(&self) -> &Lake {
        &self.lake
    }

    /// Its full name.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// The version at which it is read.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Its description.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[u64] {
        &self.spec.shape
    }

    /// The type of its cells.
    pub fn dtype(&self) -> DType {
        self.spec.dtype
    }

    /// The number of chunks, blocks or ranges that have a row.
    pub fn chunk_count(&self) -> u64 {
        self.entry.map.count()
    }

    /// Whether [`Tensor::read_chunks`] of either takes the other's chunks too, as it does for
    /// versions of one tensor between which the dtype and layout stayed the same.
    pub fn shares_rows_with(&self, other: &Tensor) -> bool {
        self.entry.tensor_id == other.entry.tensor_id && Arc::ptr_eq(&self.lake.table, &other.lake.table)
    }

    /// The number of chunks of a dense tensor's grid, saturating, or of rows of a sparse one.
    pub fn grid_size(&self) -> u64 {
        match &self.spec.layout {
            Layout::Ftsf(chunks) => self
                .shape()
                .iter()
                .zip(chunks)
                .fold(1, |count, (len, chunk)| count.saturating_mul(len.div_ceil(*chunk))),
            _ => self.chunk_count(),
        }
    }

    pub(crate) fn begin_read(&self, selection: &Selection) -> Result<()> {
        self.counted.call_once(|| self.lake.table.meter().chunks_total.add(self.chunk_count()));
        self.in_context(selection.check(self.shape()))
    }

    /// Adds the tensor to an error.
    pub(crate) fn in_context<T>(&self, result: Result<T>) -> Result<T> {
        records::unless_expired(&self.lake.table, self.version, result)
            .map_err(|error| error.about(format_args!("tensor {:?} at version {}", self.name(), self.version)))
    }
}
