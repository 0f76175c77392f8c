//! Reading a tensor.

use std::path::PathBuf;

use ndlake_core::{Chunk, ChunkInfo, Result};
use ndlake_formats::Selected;
use pyo3::prelude::*;

use crate::call::{json, raise, released};
use crate::claims::Claim;
use crate::convert::{Borrowed, Memory, Term, selection};

#[pyclass(frozen)]
pub struct Tensor(pub ndlake_core::Tensor);

impl Drop for Tensor {
    fn drop(&mut self) {
        crate::call::settle(self.0.lake())
    }
}

/// Origin, extent, the coordinates if it is sparse, and the values.
type Piece = (Vec<u64>, Vec<u64>, Option<Memory>, Memory);

impl Tensor {
    fn planned(&self, terms: Vec<Term>) -> Result<impl Iterator<Item = Result<ChunkInfo>>> {
        let each = |batch: Result<Vec<ChunkInfo>>| {
            batch.map_or_else(|error| vec![Err(error)], |chunks| chunks.into_iter().map(Ok).collect())
        };
        Ok(self.0.plan(&selection(terms, self.0.shape())?)?.flat_map(each))
    }
}

#[pymethods]
impl Tensor {
    /// Name, version, dtype and shape: what a read needs, without the cost of JSON.
    fn basics(&self) -> (&str, u64, String, Vec<u64>) {
        (self.0.name(), self.0.version(), self.0.dtype().to_string(), self.0.shape().to_vec())
    }

    fn describe(&self) -> String {
        serde_json::json!(self.0).to_string()
    }

    fn attributes(&self) -> String {
        serde_json::json!(self.0.spec().attributes).to_string()
    }

    fn longest_text(&self, py: Python<'_>) -> PyResult<u64> {
        released(py, || self.0.longest_text())
    }

    fn export(&self, py: Python<'_>, terms: Vec<Term>, path: PathBuf) -> PyResult<()> {
        released(py, || {
            let Selected { slices, groups, .. } = Selected::slice(self.0.slice(selection(terms, self.0.shape())?)?);
            ndlake_formats::export(&slices, &groups, &path)
        })
    }

    /// The result's shape and its cells, whose size is not known beforehand.
    fn read_texts(&self, py: Python<'_>, terms: Vec<Term>) -> PyResult<(Vec<u64>, Memory)> {
        released(py, || {
            selection(terms, self.0.shape())
                .and_then(|selection| Ok((selection.shape(), self.0.read(&selection)?.into())))
        })
    }

    fn fill(&self) -> &[u8] {
        &self.0.spec().fill
    }

    fn usage(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.0.usage())
    }

    /// Asks `allocate(shape)` for an array and a buffer over it, fills that, and returns the array.
    fn read<'py>(&self, py: Python<'py>, terms: Vec<Term>, allocate: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let selection = selection(terms, self.0.shape())
            .and_then(|selection| self.0.dense_size(&selection).map(|_| selection))
            .map_err(|error| raise(py, error))?;
        let (array, mut buffer): (Bound<'py, PyAny>, Borrowed) = allocate.call1((selection.shape(),))?.extract()?;
        // SAFETY: `allocate` has made the array for this call, and nobody else has it yet.
        released(py, || self.0.read_into(&selection, unsafe { buffer.output() }?)).map(|()| array)
    }

    fn update(&self, py: Python<'_>, old: &Tensor, mut buffer: Borrowed) -> PyResult<()> {
        let _claim = Claim::take(py, buffer.addresses())?;
        // SAFETY: every call that writes to an array of the user's holds a claim on its memory.
        released(py, || self.0.update(&old.0, unsafe { buffer.output() }?))
    }

    /// The result's shape, and the coordinates and values of the cells that are set.
    fn cells(&self, py: Python<'_>, terms: Vec<Term>) -> PyResult<(Vec<u64>, Memory, Memory)> {
        released(py, || {
            let selection = selection(terms, self.0.shape())?;
            let (coords, values) = self.0.read_cells(&selection)?.into_parts();
            Ok((selection.shape(), coords.into(), values.into()))
        })
    }

    /// The origin and the extent of each stored chunk or row.
    fn stored_regions(&self, py: Python<'_>) -> PyResult<Vec<(Vec<u64>, Vec<u64>)>> {
        let stored =
            |chunk: ChunkInfo| chunk.hash().map(|_| (chunk.region().origin.clone(), chunk.region().extent.clone()));
        released(py, || self.planned(Vec::new())?.filter_map(|chunk| chunk.map(stored).transpose()).collect())
    }

    /// The decoded size of each chunk of the plan.
    fn chunk_sizes(&self, py: Python<'_>, terms: Vec<Term>) -> PyResult<Vec<u64>> {
        released(py, || self.planned(terms)?.map(|chunk| chunk.map(|chunk| chunk.byte_size())).collect())
    }

    /// The chunks `start..stop` of the plan, whole.
    fn chunks(&self, py: Python<'_>, terms: Vec<Term>, start: usize, stop: usize) -> PyResult<Vec<Piece>> {
        released(py, || {
            let infos: Vec<ChunkInfo> =
                self.planned(terms)?.take(stop).collect::<Result<Vec<_>>>()?.into_iter().skip(start).collect();
            let piece = |index: usize, chunk| {
                let ndlake_core::Region { origin, extent } = infos[index].region().clone();
                Ok(match chunk {
                    Chunk::Dense(values) => (origin, extent, None, values.into()),
                    Chunk::Sparse(cells) => {
                        let (coords, values) = cells.into_parts();
                        (origin, extent, Some(coords.into()), values.into())
                    }
                })
            };
            self.0.map_chunks(&infos, piece).map(|(pieces, _)| pieces)
        })
    }
}
