//! One tensor at one version.

use std::sync::{Arc, Once};

use ndlake_array::{DType, Result, Selection};

use super::chunk_cache::ChunkCache;
use crate::chunk::spec::{Layout, TensorSpec};
use crate::handle::Lake;
use crate::history::chunk_map::{ChunkMap, Offset};
use crate::history::entry::TensorEntry;
use crate::history::ids::VersionNumber;
use crate::metadata::names;

/// A tensor at one version. Cloning is cheap.
#[derive(Debug, Clone)]
pub struct Tensor {
    pub(crate) lake: Lake,
    version: VersionNumber,
    pub(crate) entry: Arc<TensorEntry>,
    pub(crate) spec: Arc<TensorSpec>,
    /// Lets only the first read add the tensor's chunks to the total in the I/O statistics.
    count_once: Arc<Once>,
    pub(super) cache: Option<ChunkCache>,
}

/// Serializes the tensor's description, without its cells.
impl serde::Serialize for Tensor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let spec = self.spec();
        let description = serde_json::json!({
            "name": self.name(),
            "version": self.version,
            "dtype": spec.dtype.to_string(),
            "shape": spec.shape,
            "dims": spec.dims,
            "fill": spec.dtype.format(&spec.fill),
            "attributes": crate::typed::without_notes(&spec.attributes),
            "layout": spec.layout.name(),
            "chunks": spec.layout.chunks(),
            "axis_order": spec.layout.chunks().is_none().then(|| spec.storage_order()),
            "layout_reason": spec.layout_reason,
            "codec": spec.codec.name(),
            "tolerance": spec.tolerance,
            "stored_chunks": self.chunk_count(),
        });
        description.serialize(serializer)
    }
}

impl Tensor {
    pub(crate) fn new(lake: &Lake, version: VersionNumber, entry: TensorEntry) -> Result<Self> {
        Ok(Tensor {
            lake: lake.clone(),
            version,
            spec: Arc::new(entry.spec()?),
            entry: Arc::new(entry),
            count_once: Arc::new(Once::new()),
            cache: None,
        })
    }

    /// The lake that holds the tensor.
    pub fn lake(&self) -> &Lake {
        &self.lake
    }

    /// The tensor's full name, with its groups.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// The version at which the tensor is read.
    pub fn version(&self) -> u64 {
        self.version.into()
    }

    /// The tensor's description: its dtype, shape, layout, attributes and so on.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[u64] {
        &self.spec.shape
    }

    /// The type of the cells.
    pub fn dtype(&self) -> DType {
        self.spec.dtype
    }

    /// The number of chunks, blocks or ranges that have a row.
    pub fn chunk_count(&self) -> u64 {
        self.entry.map.count()
    }

    /// Whether [`Tensor::read_chunks`] of each tensor can read the other's chunks too. That is so for two versions of
    /// one tensor between which the dtype and layout stayed the same, unless it is sparse and lost its first steps.
    pub fn shares_rows_with(&self, other: &Tensor) -> bool {
        // The rows of a sparse block are found by its key, which only its own tensor's offset gives.
        let has_same_keys = !self.spec.layout.is_sparse() || self.spec.offset == other.spec.offset;
        self.entry.tensor_id == other.entry.tensor_id
            && has_same_keys
            && Arc::ptr_eq(&self.lake.table, &other.lake.table)
    }

    /// For a dense tensor, the number of chunks in its grid, at most `u64::MAX`. For a sparse one, the number of rows.
    pub fn grid_size(&self) -> u64 {
        match &self.spec.layout {
            Layout::Ftsf(chunks) => {
                let per_axis = self.shape().iter().zip(chunks).map(|(len, chunk)| len.div_ceil(*chunk));
                per_axis.fold(1, u64::saturating_mul)
            }
            _ => self.chunk_count(),
        }
    }

    pub(crate) fn offset(&self) -> Offset {
        Offset(self.spec.offset.clone())
    }

    pub(crate) fn chunk_map(&self) -> ChunkMap<'_, '_> {
        ChunkMap::of(&self.entry, &*self.lake.table)
    }

    /// Fails if the tensor has expired in its version, as far as this handle knows.
    pub(crate) fn check_kept(&self) -> Result<()> {
        names::check_tensor_kept(&self.lake.table, self.name(), self.version)
    }

    /// Counts the tensor in the I/O statistics, and checks that it is kept and that `selection` fits its shape.
    pub(crate) fn begin_read(&self, selection: &Selection) -> Result<()> {
        self.check_kept()?;
        self.count_once.call_once(|| self.lake.table.meter().chunks_total.add(self.chunk_count()));
        self.in_context(selection.check(self.shape()))
    }

    /// Adds the tensor's name and version to an error, and says so if either has expired meanwhile.
    pub(crate) fn in_context<T>(&self, result: Result<T>) -> Result<T> {
        names::unless_tensor_expired(&self.lake.table, self.name(), self.version, result)
            .map_err(|error| error.about(format_args!("tensor {:?} at version {}", self.name(), self.version)))
    }
}
