//! One tensor at one version, and the calls that read it.

use std::sync::{Arc, Once};

use parking_lot::Mutex;

use super::place::Output;
use super::rows::RowReader;
use crate::history::{ChunkEntry, TensorEntry};
use crate::layout::Content;
use crate::storage::packer::Staged;
use crate::storage::row::Row;
use crate::tensor::lanes::fill_cells;
use crate::tensor::{byte_size, c_strides};
use crate::{Cells, ChunkInfo, DType, Lake, ReadStats, Result, Selection, TensorSpec, fail, parallel};

/// The cells of one [`ChunkInfo`].
#[derive(Debug, Clone)]
pub enum Chunk {
    /// All cells of its region, in C order.
    Dense(Vec<u8>),
    /// The cells that differ from the fill value, with the tensor's coordinates.
    Sparse(Cells),
}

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
            "fill": spec.dtype.format(&spec.fill), "attributes": spec.attributes, "layout": spec.layout.name(), "chunks": spec.layout.chunks(),
            "axis_order": spec.layout.chunks().is_none().then(|| spec.storage_order()), "layout_reason": spec.layout_reason,
            "codec": spec.codec.name(), "stored_chunks": self.chunk_count(),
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
    #[doc(hidden)]
    pub fn shares_rows_with(&self, other: &Tensor) -> bool {
        self.entry.tensor_id == other.entry.tensor_id && Arc::ptr_eq(&self.lake.table, &other.lake.table)
    }

    /// The number of chunks of a dense tensor's grid, saturating, or of rows of a sparse one.
    #[doc(hidden)]
    pub fn grid_size(&self) -> u64 {
        match &self.spec.layout {
            crate::Layout::Ftsf(chunks) => self
                .shape()
                .iter()
                .zip(chunks)
                .fold(1, |count, (len, chunk)| count.saturating_mul(len.div_ceil(*chunk))),
            _ => self.chunk_count(),
        }
    }

    pub(crate) fn begin_read(&self, selection: &Selection) -> Result<()> {
        self.counted.call_once(|| self.lake.table.meter().chunks_total.add(self.chunk_count()));
        self.explained(selection.check(self.shape()))
    }

    /// Adds the tensor to an error.
    pub(crate) fn explained<T>(&self, result: Result<T>) -> Result<T> {
        self.lake
            .explained(self.version, result)
            .map_err(|error| error.about(format_args!("tensor {:?} at version {}", self.name(), self.version)))
    }

    /// Calls `visit` on all cores with each chunk's index and chain, empty if it has no row.
    fn visit(
        &self,
        chunks: &[ChunkInfo],
        visit: impl Fn(usize, &[Arc<Row>]) -> Result<()> + Sync,
    ) -> Result<ReadStats> {
        let visit = |index: usize, rows: &[Arc<Row>]| {
            visit(index, rows).map(|()| self.lake.table.meter().bytes_processed.add(chunks[index].byte_size()))
        };
        let (stored, entries): (Vec<usize>, Vec<&ChunkEntry>) =
            chunks.iter().enumerate().filter_map(|(index, chunk)| Some((index, chunk.entry.as_ref()?))).unzip();
        let absent: Vec<usize> = (0..chunks.len()).filter(|&index| chunks[index].entry.is_none()).collect();
        parallel::for_each(absent.len(), |job| visit(absent[job], &[]))?;
        let reader = RowReader {
            table: &self.lake.table,
            staged: &Staged::default(),
            tensor_id: self.entry.tensor_id,
            spec: &self.spec,
        };
        self.explained(reader.visit(&entries, |job, rows| visit(stored[job], rows)))
    }

    /// Decodes chunks of a [plan](Tensor::plan) on all cores, and gives each to `sink` with its
    /// index. A row that several of them need is fetched once.
    pub fn read_chunks(
        &self,
        chunks: &[ChunkInfo],
        sink: impl Fn(usize, Chunk) -> Result<()> + Sync,
    ) -> Result<ReadStats> {
        let (spec, order) = (&*self.spec, self.spec.natural_order());
        self.visit(chunks, |index, rows| {
            let (region, Some(entry)) = (chunks[index].region(), &chunks[index].entry) else {
                return sink(index, Chunk::Dense(spec.fill.repeat(chunks[index].region().volume() as usize)));
            };
            match Row::decode_chain(crate::layout::Coder { spec, origin: &entry.origin }, None, rows)? {
                Content::Sparse(mut cells) => {
                    cells.permute(&order);
                    sink(index, Chunk::Sparse(cells))
                }
                dense => sink(index, Chunk::Dense(dense.into_dense(&region.extent, &spec.fill)?)),
            }
        })
    }

    /// [`Tensor::read_chunks`] that keeps what `convert` makes of each chunk, in order.
    pub fn map_chunks<T: Send>(
        &self,
        chunks: &[ChunkInfo],
        convert: impl Fn(usize, Chunk) -> Result<T> + Sync,
    ) -> Result<(Vec<T>, ReadStats)> {
        let results: Vec<Mutex<Option<T>>> = chunks.iter().map(|_| Mutex::new(None)).collect();
        let stats = self.read_chunks(chunks, |index, chunk| {
            convert(index, chunk).map(|result| *results[index].lock() = Some(result))
        })?;
        Ok((results.into_iter().filter_map(Mutex::into_inner).collect(), stats))
    }

    /// Cuts a plan into runs that fit the memory budget when decoded.
    #[doc(hidden)]
    pub fn batches<'a>(&self, chunks: &'a [ChunkInfo]) -> Vec<&'a [ChunkInfo]> {
        parallel::batches(chunks, self.lake.table.batch_bytes(), ChunkInfo::byte_size)
    }

    /// Decodes the selected cells straight into `out`, in C order, whatever the layout.
    pub fn read_into(&self, selection: &Selection, out: &mut [u8]) -> Result<()> {
        let size = self.dtype().size();
        if byte_size(&selection.counts(), size)? != out.len() {
            fail!(
                Invalid,
                "a buffer of {} bytes does not fit {} cells of shape {:?}",
                out.len(),
                self.dtype(),
                selection.shape()
            );
        }
        if self.spec.layout.is_sparse() {
            let (chunks, strides) = (self.stored_chunks(selection)?, c_strides(&selection.counts(), size));
            fill_cells(out, &self.spec.fill);
            let out = Mutex::new(out);
            let scatter = |_, chunk| {
                if let (Chunk::Sparse(cells), mut out) = (chunk, out.lock()) {
                    super::place::for_selected(&cells, selection, |position, value| {
                        let at: i64 = position.iter().zip(&strides).map(|(&index, stride)| index as i64 * stride).sum();
                        out[at as usize..][..size].copy_from_slice(value);
                    });
                }
                Ok(())
            };
            return self.read_chunks(&chunks, scatter).map(drop);
        }
        let output = Output::new(out, selection, &self.spec);
        self.plan(selection)?.try_for_each(|chunks| {
            let chunks = chunks?;
            // SAFETY: a plan lists each chunk of the grid once, and chunks do not overlap.
            self.visit(&chunks, |index, rows| unsafe { output.place(chunks[index].region(), rows) }).map(drop)
        })
    }

    /// The selected cells in C order. A result that the machine cannot hold is refused, and so is
    /// one of a sparse tensor beyond the memory budget.
    pub fn read(&self, selection: &Selection) -> Result<Vec<u8>> {
        let size = self.dense_size(selection)?;
        let Ok(mut cells) = bytemuck::allocation::try_zeroed_vec(size) else {
            fail!(Limit, "a dense array of shape {:?} does not fit in memory; select less", selection.shape())
        };
        self.read_into(selection, &mut cells).map(|()| cells)
    }

    /// The bytes of the selection as a dense array, under the limits of [`Tensor::read`].
    #[doc(hidden)]
    pub fn dense_size(&self, selection: &Selection) -> Result<usize> {
        let (size, budget) =
            (self.explained(byte_size(&selection.counts(), self.dtype().size()))?, self.lake.options().memory_budget);
        if self.spec.layout.is_sparse() && size > budget {
            fail!(
                Limit,
                "{:?} is sparse, and as a dense array the selection takes {size} bytes, over the memory budget of {budget}; select less, or read it as sparse cells",
                self.name()
            );
        }
        Ok(size)
    }
}
