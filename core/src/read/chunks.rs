//! Reading a tensor's chunks, and its cells as a dense array.

use std::sync::Arc;

use ndlake_array::lanes::fill_cells;
use ndlake_array::limits::byte_size;
use ndlake_array::{Result, Selection, c_strides, fail};
use parking_lot::Mutex;

use super::chunk_info::{Chunk, ChunkInfo};
use super::collected::Collected;
use super::place::{Output, for_selected};
use super::plan::BATCH;
use super::row_reader::{ReadStats, RowReader};
use super::tensor::Tensor;
use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::history::entry::ChunkEntry;
use crate::rows::packer::Staged;
use crate::rows::row::Row;
use crate::stream::{batches, counted};
use ndlake_runtime::parallel;

impl Tensor {
    /// Calls `visit` on all cores with each chunk's index and the rows to decode it from: a whole row and its deltas,
    /// or none if the chunk is all fill. Cells outside `only` may be left unfetched.
    pub(super) fn visit(
        &self,
        chunks: &[ChunkInfo],
        only: Option<&Selection>,
        visit: impl Fn(usize, &[Arc<Row>]) -> Result<()> + Sync,
    ) -> Result<ReadStats> {
        let visit = |index: usize, rows: &[Arc<Row>]| -> Result<()> {
            visit(index, rows)?;
            self.lake.table.meter().bytes_processed.add(chunks[index].byte_size());
            Ok(())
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
            only,
        };
        self.in_context(reader.visit(&entries, |job, rows| visit(stored[job], rows)))
    }

    /// Decodes chunks of a [plan](Tensor::plan) on all cores, and gives each to `sink` with its
    /// index. A row that several of them need is fetched once.
    pub fn read_chunks(
        &self,
        chunks: &[ChunkInfo],
        sink: impl Fn(usize, Chunk) -> Result<()> + Sync,
    ) -> Result<ReadStats> {
        self.read_chunks_for(None, chunks, sink)
    }

    /// [`Tensor::read_chunks`] that fetches only the parts with the cells of `only`. The other cells of a
    /// dense chunk are arbitrary.
    pub fn read_chunks_for(
        &self,
        only: Option<&Selection>,
        chunks: &[ChunkInfo],
        sink: impl Fn(usize, Chunk) -> Result<()> + Sync,
    ) -> Result<ReadStats> {
        let Some(cache) = &self.cache else { return self.decode_chunks(only, chunks, sink) };

        let held = Vec::from_iter(chunks.iter().map(|chunk| cache.get(chunk)));
        parallel::for_each(held.len(), |index| {
            held[index].as_ref().map_or(Ok(()), |cells| sink(index, Chunk::Dense(cells.to_vec())))
        })?;

        let indices = Vec::from_iter((0..chunks.len()).filter(|&index| held[index].is_none()));
        let missing = Vec::from_iter(indices.iter().map(|&index| chunks[index].clone()));
        let keeps = cache.reserve(&missing);
        self.decode_chunks(only.filter(|_| !keeps), &missing, |job, chunk| {
            if let (Chunk::Dense(cells), true) = (&chunk, keeps) {
                cache.put(&missing[job], cells);
            }
            sink(indices[job], chunk)
        })
    }

    /// Puts the chunks of `selection` into the [cache](crate::Snapshot::caching), if there is one and they fit. Threads that
    /// then read them at the same time do not each fetch them.
    pub fn prefetch(&self, selection: &Selection) -> Result<()> {
        let bytes = selection.volume().saturating_mul(self.spec.dtype.size() as u64);
        let Some(cache) = self.cache.as_ref().filter(|cache| bytes <= cache.room()) else { return Ok(()) };
        for chunks in self.plan(selection)? {
            let mut missing = chunks?;
            missing.retain(|chunk| chunk.entry.is_some() && cache.get(chunk).is_none());
            if !cache.reserve(&missing) {
                break;
            }
            self.decode_chunks(None, &missing, |job, chunk| {
                if let Chunk::Dense(cells) = chunk {
                    cache.put(&missing[job], &cells);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn decode_chunks(
        &self,
        only: Option<&Selection>,
        chunks: &[ChunkInfo],
        sink: impl Fn(usize, Chunk) -> Result<()> + Sync,
    ) -> Result<ReadStats> {
        let spec = &*self.spec;
        let order = self.spec.natural_order();
        self.visit(chunks, only, |index, rows| {
            let region = chunks[index].region();
            let Some(entry) = &chunks[index].entry else {
                return sink(index, Chunk::Dense(spec.fill.repeat(region.volume() as usize)));
            };
            match Row::decode_chain(Coder { spec, origin: &entry.origin }, None, rows)? {
                Content::Sparse(mut cells) => {
                    cells.permute(&order);
                    sink(index, Chunk::Sparse(cells))
                }
                dense => sink(index, Chunk::Dense(dense.into_dense(&region.extent, spec)?)),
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
            let result = convert(index, chunk)?;
            *results[index].lock() = Some(result);
            Ok(())
        })?;
        Ok((results.into_iter().filter_map(Mutex::into_inner).collect(), stats))
    }

    /// Cuts a plan into runs that fit the memory budget when decoded.
    pub fn batches<'a>(&self, chunks: &'a [ChunkInfo]) -> Vec<&'a [ChunkInfo]> {
        batches(chunks, self.lake.table.batch_bytes(), ChunkInfo::byte_size)
    }

    /// Decodes the selected numbers straight into `out`, in C order, whatever the layout.
    pub fn read_into(&self, selection: &Selection, out: &mut [u8]) -> Result<()> {
        if self.dtype().is_text() {
            fail!(Invalid, "{:?} holds text, whose size is not known before it is read", self.name());
        }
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
            return self.read_sparse_into(selection, out);
        }

        let output = Output::new(out, selection, &self.spec);
        for chunks in self.plan(selection)? {
            let chunks = chunks?;
            if self.cache.is_some() {
                self.read_chunks_for(Some(selection), &chunks, |index, chunk| {
                    if let Chunk::Dense(cells) = chunk {
                        // SAFETY: as below.
                        unsafe { output.set(chunks[index].region(), &cells) };
                    }
                    Ok(())
                })?;
                continue;
            }
            // SAFETY: a plan lists each chunk of the grid once, and chunks do not overlap.
            self.visit(&chunks, Some(selection), |index, rows| unsafe { output.place(chunks[index].region(), rows) })?;
        }
        Ok(())
    }

    /// Fills `out` with the fill value, and scatters the selected cells of a sparse tensor over it.
    fn read_sparse_into(&self, selection: &Selection, out: &mut [u8]) -> Result<()> {
        let plan = self.plan(selection)?;
        let size = self.dtype().size();
        let strides = c_strides(&selection.counts(), size);
        fill_cells(out, &self.spec.fill);

        let out = Mutex::new(out);
        let scatter = |_, chunk| {
            if let Chunk::Sparse(cells) = chunk {
                let mut out = out.lock();
                for_selected(&cells, selection, |position, value| {
                    let at: i64 = position.iter().zip(&strides).map(|(&index, stride)| index as i64 * stride).sum();
                    out[at as usize..][..size].copy_from_slice(value);
                });
            }
            Ok(())
        };
        for chunks in plan {
            self.read_chunks(&chunks?, scatter)?;
        }
        Ok(())
    }

    /// The selected cells in C order. It fails if the machine cannot hold the result, or if the tensor is sparse and
    /// the result would exceed the memory budget.
    pub fn read(&self, selection: &Selection) -> Result<Vec<u8>> {
        if self.dtype().is_text() {
            let output = self.in_context(Collected::new(selection, &self.spec))?;
            for chunks in counted(self.stored(selection)?, BATCH) {
                let chunks = chunks?;
                self.read_chunks(&chunks, |index, chunk| output.add(chunks[index].region(), &chunk))?;
            }
            return Ok(output.finish());
        }
        let size = self.dense_size(selection)?;
        let Ok(mut cells) = bytemuck::allocation::try_zeroed_vec(size) else {
            fail!(Limit, "a dense array of shape {:?} does not fit in memory; select less", selection.shape())
        };
        self.read_into(selection, &mut cells)?;
        Ok(cells)
    }

    /// For text, the length of the longest cell. It reads metadata only.
    pub fn longest_text(&self) -> Result<u64> {
        // The statistics of text are those of its lengths.
        let longest_in =
            |chunk: ChunkInfo| chunk.stats().and_then(|stats| stats.range).map_or(0, |(_, high)| high.to_f64() as u64);
        let mut longest = self.dtype().decode(&self.spec.fill).to_f64() as u64;
        for chunk in self.stored(&Selection::all(self.shape()))? {
            longest = longest.max(longest_in(chunk?));
        }
        Ok(longest)
    }

    /// The bytes of memory that a cell takes on average. For text it reads the chunk map.
    pub(super) fn mean_cell_bytes(&self) -> Result<u64> {
        if !self.dtype().is_text() {
            return Ok(self.dtype().size() as u64);
        }
        let mut bytes = 0;
        let mut cells = 0;
        for chunk in self.stored(&Selection::all(self.shape()))? {
            let chunk = chunk?;
            bytes += chunk.byte_size();
            cells += chunk.cell_count();
        }
        Ok((bytes / cells.max(1)).max(32))
    }

    /// The bytes of the selection as a dense array, under the limits of [`Tensor::read`].
    pub fn dense_size(&self, selection: &Selection) -> Result<usize> {
        let size = self.in_context(byte_size(&selection.counts(), self.dtype().size()))?;
        let budget = self.lake.table.options.memory_budget;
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
