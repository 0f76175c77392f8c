//! Dense and sparse sources behind one argument, and as cells at their place in a tensor.

use crate::read::non_fill_cells;
use crate::{Array, Cells, DType, DenseSource, Result, Run, Selection, SparseSource, fail, slabs};

/// Cells to write. Either kind can go into a tensor of any layout.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Source<'a> {
    Dense(&'a dyn DenseSource),
    Sparse(&'a dyn SparseSource),
}

impl<'a> From<&'a Array<'_>> for Source<'a> {
    fn from(array: &'a Array<'_>) -> Self {
        Source::Dense(array)
    }
}

impl<'a> From<&'a Cells> for Source<'a> {
    fn from(cells: &'a Cells) -> Self {
        Source::Sparse(cells)
    }
}

impl Source<'_> {
    /// The type of the cells.
    pub fn dtype(&self) -> DType {
        match self {
            Source::Dense(source) => source.dtype(),
            Source::Sparse(source) => source.dtype(),
        }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        match self {
            Source::Dense(source) => source.shape().len(),
            Source::Sparse(source) => source.rank(),
        }
    }

    /// The shape, if the source states one.
    pub fn shape(&self) -> Option<Vec<u64>> {
        match self {
            Source::Dense(source) => Some(source.shape().to_vec()),
            Source::Sparse(source) => source.shape(),
        }
    }

    /// Streams a sparse source's cells, or those of a dense one that differ from `fill`.
    pub fn stream(&self, fill: &[u8], sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        const SLAB_CELLS: u64 = 1 << 18;
        match self {
            Source::Sparse(source) => source.stream(sink),
            Source::Dense(source) => slabs(source.shape(), SLAB_CELLS).try_for_each(|slab| {
                sink(&non_fill_cells(source.dtype(), &slab, &read_checked(*source, &slab)?.into_bytes()?, fill))
            }),
        }
    }
}

pub(super) fn read_checked<'a>(source: &'a dyn DenseSource, region: &crate::Region) -> Result<Array<'a>> {
    let array = source.read(region)?;
    if array.shape() != region.extent || array.dtype() != source.dtype() {
        fail!(Invalid, "the source gave {} cells of shape {:?} for the region {region}", array.dtype(), array.shape());
    }
    Ok(array)
}

/// The one run that `selection` takes on each axis.
pub(super) fn runs_of(selection: &Selection) -> Result<Vec<Run>> {
    match selection.axes().iter().map(crate::Axis::as_run).collect() {
        Some(runs) => Ok(runs),
        None => fail!(Invalid, "only integers and slices can be assigned to, not lists of indices"),
    }
}

/// Moves cells from positions in the result of `selection` to the coordinates that those select.
pub(super) fn placed(cells: &Cells, selection: &Selection) -> Result<Cells> {
    let (runs, shape) = (runs_of(selection)?, selection.shape());
    let (mut moved, mut point) =
        (Cells::new(SparseSource::dtype(cells), runs.len()), runs.iter().map(|run| run.start).collect::<Vec<_>>());
    for (position, value) in cells.iter() {
        if position.iter().zip(&shape).any(|(index, len)| index >= len) {
            fail!(
                OutOfRange,
                "the cell at {position:?} is outside the region of shape {shape:?} that it is written to"
            );
        }
        for (&index, axis) in position.iter().zip(selection.result_axes()) {
            axis.iter().for_each(|&axis| point[axis] = runs[axis].at(index));
        }
        moved.push(&point, value);
    }
    Ok(moved)
}
