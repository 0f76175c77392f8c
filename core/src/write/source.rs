//! One argument type for dense and sparse sources, and helpers that read a source and place its cells in a tensor.

use ndlake_array::text::Lengths;
use ndlake_array::{
    Array, Axis, Cells, DType, DenseSource, Region, Result, Run, Selection, SparseSource, fail, slabs, volume,
};

use crate::read::slice::non_fill_cells;
use ndlake_runtime::interrupt::check_interrupt;

/// The cells that a write takes. Either kind can go into a tensor of any layout.
///
/// `&Array` and `&Cells` convert into it, so most calls need not name it.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// An array that can be read box by box, such as an [`Array`].
    Dense(&'a dyn DenseSource),
    /// A list of coordinates and values in any order, such as [`Cells`].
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

    /// The shape of the source. A sparse source need not state one.
    pub fn shape(&self) -> Option<Vec<u64>> {
        match self {
            Source::Dense(source) => Some(source.shape().to_vec()),
            Source::Sparse(source) => source.shape(),
        }
    }

    /// Calls `sink` with batches of cells: all those of a sparse source, or those of a dense one that differ from
    /// `fill`.
    pub fn stream(&self, fill: &[u8], sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        const SLAB_CELLS: u64 = 1 << 18;
        match self {
            Source::Sparse(source) => source.stream(sink),
            Source::Dense(source) => {
                for region in occupied_regions(*source, fill)?.unwrap_or_else(|| vec![Region::whole(source.shape())]) {
                    for mut slab in slabs(&region.extent, SLAB_CELLS) {
                        check_interrupt()?;
                        move_by(&mut slab, &region.origin);
                        let bytes = read_checked(*source, &slab)?.into_bytes()?;
                        sink(&non_fill_cells(source.dtype(), &slab, &bytes, fill))?;
                    }
                }
                Ok(())
            }
        }
    }
}

/// Adds `offset` to the origin of `region`.
pub(super) fn move_by(region: &mut Region, offset: &[u64]) {
    for (at, low) in region.origin.iter_mut().zip(offset) {
        *at += low;
    }
}

/// Reads a box of `source`, and refuses an answer of the wrong shape or dtype.
pub(super) fn read_checked<'a>(source: &'a dyn DenseSource, region: &Region) -> Result<Array<'a>> {
    let array = source.read(region)?;
    if array.shape() != region.extent || array.dtype() != source.dtype() {
        fail!(Invalid, "the source gave {} cells of shape {:?} for the region {region}", array.dtype(), array.shape());
    }
    Ok(array)
}

/// Reads a source of text once, to see how long its cells are.
pub(super) fn text_lengths(source: &dyn DenseSource) -> Result<Lengths> {
    const SLAB_BYTES: u64 = 8 << 20;
    let cells = |slab: &Region| check_interrupt().and_then(|()| read_checked(source, slab)?.into_bytes());

    // The first few cells tell how many make a slab.
    let first = slabs(source.shape(), 16).next().map(|slab| cells(&slab)).transpose()?;
    let slab_cells = (SLAB_BYTES / Lengths::of(&first.unwrap_or_default()).mean()).min(1 << 16);

    let mut lengths = Lengths::default();
    for region in source.occupied().map_or_else(|| vec![Region::whole(source.shape())], |occupied| occupied.regions) {
        for mut slab in slabs(&region.extent, slab_cells) {
            move_by(&mut slab, &region.origin);
            lengths.add(&cells(&slab)?);
        }
    }
    Ok(lengths)
}

/// The boxes outside which every cell of `source` is `fill`, if the source knows them.
pub(super) fn occupied_regions(source: &dyn DenseSource, fill: &[u8]) -> Result<Option<Vec<Region>>> {
    const HOPELESS_BYTES: u64 = 1 << 44;
    match source.occupied() {
        Some(occupied) if occupied.fill == fill => Ok(Some(occupied.regions)),
        Some(_) if volume(source.shape()).saturating_mul(fill.len() as u64) > HOPELESS_BYTES => {
            fail!(
                Limit,
                "with another fill value than its own, an array of shape {:?} exceeds the limit of 16 TiB",
                source.shape()
            )
        }
        _ => Ok(None),
    }
}

/// The one run of evenly spaced indices that `selection` takes on each axis. A list of indices is an error.
pub(super) fn runs_of(selection: &Selection) -> Result<Vec<Run>> {
    match selection.axes().iter().map(Axis::as_run).collect() {
        Some(runs) => Ok(runs),
        None => fail!(Invalid, "only integers and slices can be assigned to, not lists of indices"),
    }
}

/// Moves cells from positions in the result of `selection` to the coordinates that those select.
pub(super) fn placed(cells: &Cells, selection: &Selection) -> Result<Cells> {
    let runs = runs_of(selection)?;
    let shape = selection.shape();
    let mut moved = Cells::new(SparseSource::dtype(cells), runs.len());
    let mut point = runs.iter().map(|run| run.start).collect::<Vec<_>>();
    for (position, value) in cells.iter() {
        if position.iter().zip(&shape).any(|(index, len)| index >= len) {
            fail!(
                OutOfRange,
                "the cell at {position:?} is outside the region of shape {shape:?} that it is written to"
            );
        }
        for (&index, axis) in position.iter().zip(selection.result_axes()) {
            if let Some(axis) = *axis {
                point[axis] = runs[axis].at(index);
            }
        }
        moved.push(&point, value);
    }
    Ok(moved)
}
