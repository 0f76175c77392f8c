//! The calls of a transaction that change part of an existing tensor: some of its cells, or its shape.
//!
//! A dense source goes straight into the chunks of a dense tensor. In every other case the cells are first collected in
//! a *spool*, which is a list of coordinates and values that overflows to disk. A *step* is one index along an axis.

use std::ops::Range;

use ndlake_array::limits::check_shape;
use ndlake_array::text::Lengths;
use ndlake_array::{DType, Error, Region, Result, Selection, SparseSource, fail};

use super::crop::Crop;
use super::options::Duplicates;
use super::source::{Source, placed, runs_of, text_lengths};
use super::spool::Spool;
use super::transaction::{Transaction, about};
use crate::chunk::spec::{Layout, TensorSpec};

/// Refuses spooled cells that lie outside `shape`.
pub(super) fn check_inside(spool: &Spool, shape: &[u64]) -> Result<()> {
    match spool.ends.iter().zip(shape).position(|(end, len)| end > len) {
        Some(axis) => fail!(
            OutOfRange,
            "index {} (counting from 0) is out of range for axis {axis} of shape {shape:?}",
            spool.ends[axis] - 1
        ),
        None => Ok(()),
    }
}

fn advise_resize(error: Error) -> Error {
    Error::OutOfRange(format!("{error}; resize it first"))
}

/// Refuses a source that does not have the tensor's dtype, or this rank.
fn check_fits(spec: &TensorSpec, source: Source<'_>, rank: usize) -> Result<()> {
    if source.dtype() != spec.dtype {
        fail!(
            Mismatch,
            "it holds {}, but the new cells are {}; convert them, or replace the whole tensor",
            spec.dtype,
            source.dtype()
        );
    }
    if source.rank() != rank {
        fail!(Mismatch, "the new cells have rank {}, but the region has rank {rank}", source.rank());
    }
    Ok(())
}

/// The value of the cells that a sparse source does not list, if the source states one.
pub(super) fn source_fill(source: Source<'_>) -> Option<&[u8]> {
    if let Source::Sparse(cells) = source { cells.fill() } else { None }
}

/// Refuses a sparse source whose fill value is not the tensor's.
pub(super) fn check_source_fill(spec: &TensorSpec, source: Source<'_>) -> Result<()> {
    if source_fill(source).is_some_and(|fill| fill != spec.fill) {
        fail!(Mismatch, "the new cells have another fill value; give them as a dense source");
    }
    Ok(())
}

impl Transaction {
    pub(super) fn empty_spool<'a>(&self, dtype: DType, rank: usize) -> Spool<'a> {
        Spool::new(dtype, rank, self.lake.table.options.memory_budget)
    }

    /// Collects the cells of `source`, leaving out those of a dense source that equal `fill`. With `into`, each cell
    /// moves to the coordinates that its position has in that selection.
    pub(super) fn spool<'a>(&self, source: Source<'a>, fill: &[u8], into: Option<&Selection>) -> Result<Spool<'a>> {
        let rank = into.map_or(source.rank(), |selection| selection.axes().len());
        let mut spool = self.empty_spool(source.dtype(), rank);
        if let (Source::Sparse(cells), None) = (source, into)
            && spool.borrow(cells)?
        {
            return Ok(spool);
        }
        source.stream(fill, &mut |cells| match into {
            Some(selection) => spool.push(&placed(cells, selection)?),
            None => spool.push(cells),
        })?;
        Ok(spool)
    }

    /// Resets the cells of `clear` to the fill value, and then sets the spooled cells.
    pub(super) fn put_cells(&mut self, name: &str, spool: Spool, clear: Option<&Selection>) -> Result<()> {
        let rule = self.duplicates_rule;
        if !spool.texts.is_empty() {
            self.make_room_for_text(name, Lengths::of(&spool.texts))?;
        }
        self.duplicates_found += self.edit(name, |editor| editor.write_cells(spool, clear, rule))?;
        Ok(())
    }

    /// Replaces the selected cells with those of `source`, like `tensor[selection] = source` in NumPy.
    ///
    /// `source` must have the tensor's dtype and the selection's shape. A selected cell that a sparse source does not
    /// list becomes the fill value. The selection may consist of integers and slices, but not of lists of indices.
    pub fn assign<'a>(&mut self, name: &str, selection: &Selection, source: impl Into<Source<'a>>) -> Result<()> {
        let spec = self.spec(name)?;
        let source = source.into();
        check_fits(&spec, source, selection.result_axes().len()).map_err(about(name))?;
        check_source_fill(&spec, source).map_err(about(name))?;
        selection.check(&spec.shape).map_err(about(name))?;
        runs_of(selection)?;
        if let Some(shape) = source.shape().filter(|shape| *shape != selection.shape()) {
            fail!(
                Mismatch,
                "tensor {name:?}: cells of shape {shape:?} do not fit a region of shape {:?}",
                selection.shape()
            );
        }

        match (source, &spec.layout) {
            (Source::Dense(source), Layout::Ftsf(_)) => {
                if spec.dtype.is_text() {
                    self.make_room_for_text(name, text_lengths(source).map_err(about(name))?)?;
                }
                self.edit(name, |editor| editor.write_dense(selection, &editor.encoder.spec.grid(), source))
            }
            _ => {
                let spool = self.spool(source, &spec.fill, Some(selection)).map_err(about(name))?;
                self.put_cells(name, spool, Some(selection))
            }
        }
    }

    /// Replaces the box of cells that begins at `origin` and has the shape of `source`. The box must lie inside the
    /// tensor: to grow the tensor, use [`Transaction::append`] or [`Transaction::resize`].
    pub fn write_at<'a>(&mut self, name: &str, origin: &[u64], source: impl Into<Source<'a>>) -> Result<()> {
        let spec = self.spec(name)?;
        let source = source.into();
        check_fits(&spec, source, spec.shape.len()).map_err(about(name))?;
        check_source_fill(&spec, source).map_err(about(name))?;
        if origin.len() != spec.shape.len() {
            fail!(
                Mismatch,
                "tensor {name:?} has rank {}, but the position {origin:?} has rank {}",
                spec.shape.len(),
                origin.len()
            );
        }

        if let Some(extent) = source.shape() {
            let region = Region { origin: origin.to_vec(), extent };
            if (0..origin.len()).any(|axis| region.end(axis) > spec.shape[axis]) {
                fail!(
                    OutOfRange,
                    "tensor {name:?}: the region {region} is out of range for shape {:?}; resize it first, or append",
                    spec.shape
                );
            }
            return self.assign(name, &Selection::of_region(&region), source);
        }

        // The source states no shape, so the box ends with its highest coordinates.
        let room = Selection::of_region(&Region::of_chunk(origin, &spec.shape, &spec.shape));
        let spool = self.spool(source, &spec.fill, Some(&room)).map_err(about(name))?;
        let written = Selection::of_region(&Region::of_chunk(origin, &spec.shape, &spool.ends));
        self.put_cells(name, spool, Some(&written))
    }

    /// Adds the cells of `source` at the end of `axis`. The other axes of `source` must be as long as the tensor's.
    pub fn append<'a>(&mut self, name: &str, axis: usize, source: impl Into<Source<'a>>) -> Result<()> {
        let spec = self.spec(name)?;
        let source = source.into();
        check_fits(&spec, source, spec.shape.len()).map_err(about(name))?;
        check_source_fill(&spec, source).map_err(about(name))?;
        let Some(&end) = spec.shape.get(axis) else {
            fail!(OutOfRange, "tensor {name:?} of rank {} has no axis {axis} to append along", spec.shape.len())
        };

        // A source that states no shape may reach as far as an axis can, until its cells have been seen.
        let mut added = Region::whole(&spec.shape);
        added.origin[axis] = end;
        added.extent[axis] = source.shape().map_or(i64::MAX as u64 - end, |shape| shape[axis]);

        match source.shape() {
            Some(shape) if shape != added.extent => fail!(
                Mismatch,
                "tensor {name:?}: cells of shape {shape:?} cannot be appended along axis {axis} of shape {:?}",
                spec.shape
            ),
            Some(_) if matches!(source, Source::Dense(_)) && !spec.layout.is_sparse() => {
                self.change_spec(name, |spec| spec.shape[axis] = added.end(axis))?;
                self.assign(name, &Selection::of_region(&added), source)
            }
            stated_shape => {
                let spool = self.spool(source, &spec.fill, Some(&Selection::of_region(&added))).map_err(about(name))?;
                if stated_shape.is_none() {
                    added.extent[axis] = spool.ends[axis].saturating_sub(end);
                }
                self.change_spec(name, |spec| spec.shape[axis] = added.end(axis))?;
                // Clearing the added box changes no cell, but claims it: in a distributed write, another worker's
                // append to the same box is then a conflict.
                self.put_cells(name, spool, Some(&Selection::of_region(&added)))
            }
        }
    }

    /// Sets the listed cells, and leaves all others as they are. A sparse tensor stops storing a cell that is set to
    /// the fill value.
    pub fn set_cells(&mut self, name: &str, cells: &dyn SparseSource) -> Result<()> {
        let spec = self.spec(name)?;
        check_fits(&spec, Source::Sparse(cells), spec.shape.len()).map_err(about(name))?;
        let spool = self.spool(Source::Sparse(cells), &spec.fill, None)?;
        check_inside(&spool, &spec.shape).map_err(advise_resize).map_err(about(name))?;
        self.put_cells(name, spool, None)
    }

    /// Adds the values of `source` to the stored values, like `tensor += source` in NumPy.
    ///
    /// It fails for text, for a tensor that has a tolerance, and if the rule for duplicates is not [`Duplicates::Sum`].
    pub fn add_cells<'a>(&mut self, name: &str, source: impl Into<Source<'a>>) -> Result<()> {
        let spec = self.spec(name)?;
        let source = source.into();
        check_fits(&spec, source, spec.shape.len()).map_err(about(name))?;
        let zero = vec![0; spec.dtype.size()];
        if spec.dtype.is_text() || source_fill(source).is_some_and(|fill| fill != zero) {
            fail!(Invalid, "tensor {name:?}: only numbers can be added, and those that are not listed must be 0");
        }
        if let Some(tolerance) = spec.tolerance {
            fail!(
                Invalid,
                "tensor {name:?}: each sum would be rounded to its tolerance of {tolerance}, and the errors would add up; write it anew with a tolerance of 0"
            );
        }
        if self.duplicates_rule != Duplicates::Sum {
            fail!(
                Invalid,
                "tensor {name:?}: cells that are added are always summed, so give no other rule for duplicates"
            );
        }

        let spool = self.spool(source, &zero, None)?;
        check_inside(&spool, &spec.shape).map_err(advise_resize).map_err(about(name))?;
        self.edit(name, |editor| {
            editor.adds_to_stored = true;
            editor.write_cells(spool, None, Duplicates::Sum).map(drop)
        })
    }

    /// Resets the selected cells to the fill value. Only stored chunks are visited, so the selection may be vast.
    pub fn clear(&mut self, name: &str, selection: &Selection) -> Result<()> {
        let spec = self.spec(name)?;
        selection.check(&spec.shape).map_err(about(name))?;
        let no_cells = self.empty_spool(spec.dtype, spec.shape.len());
        self.put_cells(name, no_cells, Some(selection))
    }

    /// Changes the length of any axes, but not the rank. New cells have the fill value. Cells that are cut off do not
    /// return if the tensor grows again.
    pub fn resize(&mut self, name: &str, shape: &[u64]) -> Result<()> {
        let old = self.spec(name)?.shape;
        if shape.len() != old.len() {
            fail!(Mismatch, "tensor {name:?} has rank {}, so it cannot take the shape {shape:?}", old.len());
        }
        // The check comes before `note_steps`, so that a refused shape changes nothing.
        check_shape(shape).map_err(about(name))?;

        for axis in (0..shape.len()).filter(|&axis| shape[axis] < old[axis]) {
            self.note_steps(name, axis, std::slice::from_ref(&(0..shape[axis])))?;
        }
        self.set_shape(name, shape)
    }

    /// Updates the attributes and the step id of a tensor whose `axis` is about to consist of these runs of its steps.
    /// The step id of an axis is a number that changes whenever its steps are dropped or moved.
    pub(super) fn note_steps(&mut self, name: &str, axis: usize, steps: &[Range<u64>]) -> Result<()> {
        let conventions = self.lake.options().conventions;
        self.change_spec(name, |spec| {
            conventions.follow_steps(spec, axis, steps);
            spec.change_step_id(axis, steps);
        })
    }

    /// Changes the shape, and removes the cells outside it. The caller first calls [`Transaction::note_steps`] for each
    /// axis that loses steps.
    pub(super) fn set_shape(&mut self, name: &str, shape: &[u64]) -> Result<()> {
        let old = self.spec(name)?.shape;
        self.change_spec(name, |spec| spec.shape = shape.to_vec())?;
        if shape.iter().zip(&old).any(|(new, old)| new < old) {
            // Any other writer's change to a tensor that shrinks is a conflict.
            self.draft(name)?.exclusive = true;
            self.edit(name, |editor| editor.crop(Crop::Cells))?;
        }
        Ok(())
    }
}
