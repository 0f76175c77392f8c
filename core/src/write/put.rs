//! A transaction's changes to cells and shapes.

use std::ops::Range;

use ndlake_array::limits::check_shape;
use ndlake_array::{DType, DenseSource, Error, Region, Result, Selection, SparseSource, fail, volume};

use super::options::{Duplicates, LayoutChoice, WriteOptions};
use super::pick_layout::LayoutRequest;
use super::regroup::Regrouped;
use super::source::{Source, placed, runs_of, text_lengths};
use super::spool::Spool;
use super::transaction::Transaction;
use crate::attributes::{SPARSE_KIND, with_notes_of};
use crate::chunk::spec::{Layout, TensorSpec};
use crate::conventions::Conventions;
use crate::history::entry::TensorEntry;
use crate::history::name::check_tensor;
use ndlake_array::text::Lengths;

use ndlake_array::Kind;
use ndlake_array::chunking::default_chunks;

fn about(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("tensor {name:?}"))
}

/// The description of a tensor that is written whole, still without its layout.
fn describe(
    dtype: DType,
    shape: Vec<u64>,
    options: &WriteOptions,
    old: Option<&TensorSpec>,
    is_dense: bool,
    conventions: &dyn Conventions,
) -> Result<TensorSpec> {
    let kept_fill = old.filter(|old| is_dense && old.dtype == dtype).map(|old| old.fill.clone());
    let inherited = |old: &TensorSpec| {
        let mut attributes = conventions.inherited(old, dtype, &shape);
        attributes.retain(|key, _| !(is_dense && key == SPARSE_KIND));
        attributes
    };
    let spec = TensorSpec {
        dtype,
        fill: options.fill.clone().or(kept_fill).unwrap_or_else(|| vec![0; dtype.size()]),
        dims: options
            .dims
            .clone()
            .or_else(|| old.filter(|old| old.shape.len() == shape.len()).map(|old| old.dims.clone()))
            .unwrap_or_default(),
        attributes: options.attributes.clone().or_else(|| old.map(inherited)).unwrap_or_default(),
        layout: Layout::Ftsf(vec![1; shape.len()]),
        layout_reason: None,
        codec: options.codec.or(old.map(|old| old.codec)).unwrap_or_default(),
        tolerance: options.tolerance.or(old.and_then(|old| old.tolerance)).filter(|&tolerance| tolerance != 0.0),
        step_ids: Vec::new(),
        shape,
    };
    spec.check()?;
    Ok(TensorSpec { tolerance: spec.tolerance.filter(|_| dtype.component().kind() == Kind::Float), ..spec })
}

fn check_inside(spool: &Spool, shape: &[u64]) -> Result<()> {
    match spool.ends.iter().zip(shape).position(|(end, len)| end > len) {
        Some(axis) => fail!(
            OutOfRange,
            "index {} (counting from 0) is out of range for axis {axis} of shape {shape:?}",
            spool.ends[axis] - 1
        ),
        None => Ok(()),
    }
}

fn check_fits(spec: &TensorSpec, source: Source<'_>, rank: usize) -> Result<()> {
    if source.dtype() != spec.dtype {
        fail!(
            Invalid,
            "it holds {}, but the new cells are {}; convert them, or replace the whole tensor",
            spec.dtype,
            source.dtype()
        );
    }
    if source.rank() != rank {
        fail!(Invalid, "the new cells have rank {}, but the region has rank {rank}", source.rank());
    }
    Ok(())
}

/// What a sparse source says of the cells that it does not list.
fn unlisted(source: Source<'_>) -> Option<&[u8]> {
    if let Source::Sparse(cells) = source { cells.fill() } else { None }
}

fn check_unlisted(spec: &TensorSpec, source: Source<'_>) -> Result<()> {
    if unlisted(source).is_some_and(|fill| fill != spec.fill) {
        fail!(Invalid, "the new cells have another fill value; give them as a dense source");
    }
    Ok(())
}

impl Transaction {
    /// Reads all of `source`, moved to the cells that `into` selects if that is given.
    fn spool<'a>(&self, source: Source<'a>, fill: &[u8], into: Option<&Selection>) -> Result<Spool<'a>> {
        let rank = into.map_or(source.rank(), |selection| selection.axes().len());
        let mut spool = Spool::new(source.dtype(), rank, self.lake.table.options.memory_budget);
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

    pub(super) fn put_cells(&mut self, name: &str, spool: Spool, clear: Option<&Selection>) -> Result<()> {
        let rule = self.duplicates.0;
        if !spool.texts.is_empty() {
            self.make_room(name, Lengths::of(&spool.texts))?;
        }
        self.duplicates.1 += self.edit(name, |editor| editor.write_cells(spool, clear, rule))?;
        Ok(())
    }

    /// The entry for a tensor that takes the place of `name`. Its steps are those of the old one.
    fn replacement(&self, name: &str, spec: &TensorSpec) -> Result<TensorEntry> {
        let old = self.find(name)?.filter(|old| old.shape.len() == spec.shape.len());
        let step_ids = old.map(|old| old.step_ids).unwrap_or_default();
        TensorEntry::new(name, &TensorSpec { step_ids, ..spec.clone() }).map_err(about(name))
    }

    /// Gives `name` a new description. Its chunks stay, as bases for deltas, if the grid does.
    fn redefine(&mut self, name: &str, spec: &TensorSpec) -> Result<()> {
        let entry = self.replacement(name, spec)?;
        let draft = self.draft(name)?;
        match &mut draft.after {
            Some(old) if old.shares_grid_with(&entry) => {
                *old = TensorEntry { tensor_id: old.tensor_id, map: std::mem::take(&mut old.map), ..entry }
            }
            _ => draft.reset(Some(entry)),
        }
        draft.exclusive = true;
        Ok(())
    }

    /// Creates or replaces a tensor. Chunks that are as before cost nothing.
    pub fn write<'a>(&mut self, name: &str, source: impl Into<Source<'a>>, options: &WriteOptions) -> Result<()> {
        self.write_all(&[(name, source.into(), options)])
    }

    /// [`Transaction::write`] for each in turn, except that small dense tensors are encoded side by side.
    pub fn write_all(&mut self, tensors: &[(&str, Source<'_>, &WriteOptions)]) -> Result<()> {
        const MOST_AT_ONCE: usize = 256;
        self.as_one(|tx| {
            let mut waiting = Vec::<(&str, &dyn DenseSource)>::new();
            let mut bytes = 0u64;
            for &(name, source, options) in tensors {
                check_tensor(name)?;
                let size = volume(&source.shape().unwrap_or_default()).saturating_mul(source.dtype().size() as u64);
                bytes = bytes.saturating_add(size);
                if bytes > tx.lake.table.batch_bytes()
                    || waiting.len() == MOST_AT_ONCE
                    || waiting.iter().any(|(other, _)| *other == name)
                {
                    tx.set_all_cells(&std::mem::take(&mut waiting))?;
                    bytes = size;
                }
                let old = match source {
                    Source::Dense(cells) => tx.start_from_namesake(name, cells.dtype(), cells.shape())?,
                    _ => tx.find(name)?,
                };
                waiting.extend(tx.write_over(name, source, options, old.as_ref())?.map(|cells| (name, cells)));
            }
            tx.set_all_cells(&waiting)
        })
    }

    fn set_all_cells(&mut self, tensors: &[(&str, &dyn DenseSource)]) -> Result<()> {
        self.edit_all(&Vec::from_iter(tensors.iter().map(|tensor| tensor.0)), |index, editor| {
            let spec = editor.encoder.spec;
            editor
                .crop(true)
                .and_then(|()| editor.write_dense(&Selection::all(&spec.shape), &spec.grid(), tensors[index].1))
        })
    }

    /// The cells of a dense tensor are returned for [`Transaction::set_all_cells`], and others are written.
    fn write_over<'a>(
        &mut self,
        name: &str,
        source: Source<'a>,
        options: &WriteOptions,
        old: Option<&TensorSpec>,
    ) -> Result<Option<&'a dyn DenseSource>> {
        let is_dense = matches!(source, Source::Dense(_));
        let rank = source.rank();
        let stated = options.shape.clone().or(source.shape());
        if let Some(shape) = stated.as_ref().filter(|shape| shape.len() != rank || is_dense && stated != source.shape())
        {
            fail!(
                Invalid,
                "tensor {name:?}: the shape {shape:?} does not fit an input of {}",
                source.shape().map_or(format!("rank {rank}"), |shape| format!("shape {shape:?}"))
            );
        }
        let shape = stated.clone().unwrap_or_else(|| vec![0; rank]);
        let conventions = self.lake.options().conventions;
        let mut spec = describe(source.dtype(), shape, options, old, is_dense, conventions).map_err(about(name))?;
        if let (None, Some(fill)) = (&options.fill, unlisted(source)) {
            spec.fill = fill.to_vec();
        }
        check_unlisted(&spec, source).map_err(about(name))?;
        let request = LayoutRequest::new(
            options,
            old.filter(|old| old.dtype.is_text() == spec.dtype.is_text()),
            rank,
            is_dense || spec.dtype.is_text(),
        )?;
        if let Source::Dense(source) = source
            && request.settle_for_dense(&mut spec, Some(source))?
        {
            return self.redefine(name, &spec).map(|()| Some(source));
        }
        let mut spool = self.spool(source, &spec.fill, None)?;
        spec.shape = stated.unwrap_or_else(|| spool.ends.clone());
        check_shape(&spec.shape)
            .and_then(|()| check_inside(&spool, &spec.shape))
            .and_then(|()| request.settle_for_cells(&mut spec, &mut spool))
            .map_err(about(name))?;
        // A list that has every cell is a dense array in another spelling.
        spec.note_form(is_dense || rank == 0 || spool.count >= volume(&spec.shape).max(1));
        self.redefine(name, &spec)?;
        self.put_cells(name, spool, Some(&Selection::all(&vec![i64::MAX as u64; rank]))).map(|()| None)
    }

    /// Creates or replaces a tensor that is all fill. A new one is FTSF unless `options` says otherwise.
    pub fn create(&mut self, name: &str, dtype: DType, shape: &[u64], options: &WriteOptions) -> Result<()> {
        check_tensor(name)?;
        let old = self.find(name)?;
        let conventions = self.lake.options().conventions;
        let mut spec =
            describe(dtype, shape.to_vec(), options, old.as_ref(), true, conventions).map_err(about(name))?;
        let request = LayoutRequest::new(
            options,
            old.as_ref().filter(|old| old.dtype.is_text() == dtype.is_text()),
            shape.len(),
            true,
        )?;
        if !request.settle_for_dense(&mut spec, None)? {
            request.settle_for_cells(
                &mut spec,
                &mut Spool::new(dtype, shape.len(), self.lake.table.options.memory_budget),
            )?;
        }
        let entry = self.replacement(name, &spec)?;
        self.draft(name).map(|draft| draft.reset(Some(entry)))
    }

    /// Replaces the selected cells. `source` has the selection's shape; where a sparse one has no
    /// cell, the result is fill.
    pub fn assign<'a>(&mut self, name: &str, selection: &Selection, source: impl Into<Source<'a>>) -> Result<()> {
        let spec = self.spec(name)?;
        let source = source.into();
        check_fits(&spec, source, selection.result_axes().len())
            .and_then(|()| check_unlisted(&spec, source))
            .and_then(|()| selection.check(&spec.shape))
            .map_err(about(name))?;
        runs_of(selection)?;
        if let Some(shape) = source.shape().filter(|shape| *shape != selection.shape()) {
            fail!(
                Invalid,
                "tensor {name:?}: cells of shape {shape:?} do not fit a region of shape {:?}",
                selection.shape()
            );
        }
        match (source, &spec.layout) {
            (Source::Dense(source), Layout::Ftsf(_)) => {
                if spec.dtype.is_text() {
                    self.make_room(name, text_lengths(source).map_err(about(name))?)?;
                }
                self.edit(name, |editor| editor.write_dense(selection, &editor.encoder.spec.grid(), source))
            }
            _ => self.put_cells(
                name,
                self.spool(source, &spec.fill, Some(selection)).map_err(about(name))?,
                Some(selection),
            ),
        }
    }

    /// Replaces the box that begins at `origin` and has the shape of `source`.
    pub fn write_at<'a>(&mut self, name: &str, origin: &[u64], source: impl Into<Source<'a>>) -> Result<()> {
        let spec = self.spec(name)?;
        let source = source.into();
        check_fits(&spec, source, spec.shape.len())
            .and_then(|()| check_unlisted(&spec, source))
            .map_err(about(name))?;
        if origin.len() != spec.shape.len() {
            fail!(
                Invalid,
                "tensor {name:?} has rank {}, but the position {origin:?} has rank {}",
                spec.shape.len(),
                origin.len()
            );
        }
        let region = |extent| Region { origin: origin.to_vec(), extent };
        if let Some(region) = source.shape().map(region) {
            if (0..origin.len()).any(|axis| region.end(axis) > spec.shape[axis]) {
                fail!(
                    OutOfRange,
                    "tensor {name:?}: the region {region} is out of range for shape {:?}; resize it first, or append",
                    spec.shape
                );
            }
            return self.assign(name, &Selection::of_region(&region), source);
        }
        let room = Selection::of_region(&Region::of_chunk(origin, &spec.shape, &spec.shape));
        let spool = self.spool(source, &spec.fill, Some(&room)).map_err(about(name))?;
        let written = Selection::of_region(&Region::of_chunk(origin, &spec.shape, &spool.ends));
        self.put_cells(name, spool, Some(&written))
    }

    /// Grows `axis` by the length of `source` along it, and puts the cells there.
    pub fn append<'a>(&mut self, name: &str, axis: usize, source: impl Into<Source<'a>>) -> Result<()> {
        let spec = self.spec(name)?;
        let source = source.into();
        check_fits(&spec, source, spec.shape.len())
            .and_then(|()| check_unlisted(&spec, source))
            .map_err(about(name))?;
        let Some(&end) = spec.shape.get(axis) else {
            fail!(OutOfRange, "tensor {name:?} of rank {} has no axis {axis} to append along", spec.shape.len())
        };
        let mut added = Region::whole(&spec.shape);
        (added.origin[axis], added.extent[axis]) =
            (end, source.shape().map_or(i64::MAX as u64 - end, |shape| shape[axis]));
        match source.shape() {
            Some(shape) if shape != added.extent => fail!(
                Invalid,
                "tensor {name:?}: cells of shape {shape:?} cannot be appended along axis {axis} of shape {:?}",
                spec.shape
            ),
            Some(_) if matches!(source, Source::Dense(_)) && !spec.layout.is_sparse() => {
                self.describe(name, |spec| spec.shape[axis] = added.end(axis))?;
                self.assign(name, &Selection::of_region(&added), source)
            }
            stated => {
                let spool = self.spool(source, &spec.fill, Some(&Selection::of_region(&added))).map_err(about(name))?;
                if stated.is_none() {
                    added.extent[axis] = spool.ends[axis].saturating_sub(end);
                }
                self.describe(name, |spec| spec.shape[axis] = added.end(axis))?;
                // Clearing changes no cell, but makes another worker's append a conflict.
                self.put_cells(name, spool, Some(&Selection::of_region(&added)))
            }
        }
    }

    /// Sets the listed cells and leaves all others. A cell set to the fill value is deleted.
    pub fn set_cells(&mut self, name: &str, cells: &dyn SparseSource) -> Result<()> {
        let spec = self.spec(name)?;
        check_fits(&spec, Source::Sparse(cells), spec.shape.len()).map_err(about(name))?;
        let spool = self.spool(Source::Sparse(cells), &spec.fill, None)?;
        check_inside(&spool, &spec.shape)
            .map_err(|error| about(name)(Error::OutOfRange(format!("{error}; resize it first"))))?;
        self.put_cells(name, spool, None)
    }

    /// Adds the cells that `source` lists, or those of a dense one that are not zero, to the stored ones.
    pub fn add_cells<'a>(&mut self, name: &str, source: impl Into<Source<'a>>) -> Result<()> {
        let spec = self.spec(name)?;
        let source = source.into();
        check_fits(&spec, source, spec.shape.len()).map_err(about(name))?;
        let zero = vec![0; spec.dtype.size()];
        if spec.dtype.is_text() || unlisted(source).is_some_and(|fill| fill != zero) {
            fail!(Invalid, "tensor {name:?}: only numbers can be added, and those that are not listed must be 0");
        }
        if let Some(tolerance) = spec.tolerance {
            fail!(
                Invalid,
                "tensor {name:?}: each sum would be rounded to its tolerance of {tolerance}, and the errors would add up; write it anew with a tolerance of 0"
            );
        }
        if self.duplicates.0 != Duplicates::Sum {
            fail!(
                Invalid,
                "tensor {name:?}: cells that are added are always summed, so give no other rule for duplicates"
            );
        }
        let spool = self.spool(source, &zero, None)?;
        check_inside(&spool, &spec.shape)
            .map_err(|error| about(name)(Error::OutOfRange(format!("{error}; resize it first"))))?;
        self.edit(name, |editor| {
            editor.adds = true;
            editor.write_cells(spool, None, Duplicates::Sum).map(drop)
        })
    }

    /// Resets the selected cells to the fill value. It visits stored chunks only.
    pub fn clear(&mut self, name: &str, selection: &Selection) -> Result<()> {
        let spec = self.spec(name)?;
        selection.check(&spec.shape).map_err(about(name))?;
        self.put_cells(
            name,
            Spool::new(spec.dtype, spec.shape.len(), self.lake.table.options.memory_budget),
            Some(selection),
        )
    }

    /// Changes the length of any axes. New cells are fill, and cells that are cut off do not return.
    pub fn resize(&mut self, name: &str, shape: &[u64]) -> Result<()> {
        let old = self.spec(name)?.shape;
        if shape.len() != old.len() {
            fail!(Invalid, "tensor {name:?} has rank {}, so it cannot take the shape {shape:?}", old.len());
        }
        // Before anything is noted, so that a refusal changes nothing.
        check_shape(shape).map_err(about(name))?;
        for axis in (0..shape.len()).filter(|&axis| shape[axis] < old[axis]) {
            self.note_steps(name, axis, std::slice::from_ref(&(0..shape[axis])))?;
        }
        self.set_shape(name, shape)
    }

    /// Changes the description of a tensor whose `axis` is about to consist of these runs of its steps.
    pub(super) fn note_steps(&mut self, name: &str, axis: usize, steps: &[Range<u64>]) -> Result<()> {
        let conventions = self.lake.options().conventions;
        self.describe(name, |spec| {
            conventions.follow_steps(spec, axis, steps);
            spec.change_step_id(axis, steps);
        })
    }

    /// [`Transaction::resize`] without a note of the steps that go.
    pub(super) fn set_shape(&mut self, name: &str, shape: &[u64]) -> Result<()> {
        let old = self.spec(name)?.shape;
        self.describe(name, |spec| spec.shape = shape.to_vec())?;
        if shape.iter().zip(&old).any(|(new, old)| new < old) {
            self.draft(name)?.exclusive = true;
            self.edit(name, |editor| editor.crop(false))?;
        }
        Ok(())
    }

    /// Stores a tensor's cells anew with another layout, chunk shape, axis order or codec.
    pub fn rechunk(&mut self, name: &str, options: &WriteOptions) -> Result<()> {
        let spec = self.spec(name)?;
        let (Some(base), false) = (&self.base, self.drafts.contains_key(name)) else {
            fail!(Invalid, "tensor {name:?} has uncommitted changes; rechunk it in a transaction of its own")
        };
        if options.fill.as_ref().is_some_and(|fill| *fill != spec.fill) {
            fail!(Invalid, "rechunking {name:?} cannot change its fill value; write the tensor anew");
        }
        if let Some(kept) = spec.tolerance.filter(|&kept| options.tolerance.is_some_and(|asked| asked != kept)) {
            fail!(Invalid, "the cells of {name:?} are only known within {kept}; write them anew for another tolerance");
        }
        let slice = base.tensor(name)?.slice(Selection::all(&spec.shape))?;
        let is_sparse = !spec.is_dense() || matches!(options.layout, LayoutChoice::Bsgs | LayoutChoice::Csf);
        // With nothing asked for, the layout is chosen afresh.
        let old = Some(&spec).filter(|_| {
            options.layout != LayoutChoice::Auto
                || options.chunks.is_some()
                || options.codec.is_some()
                || options.tolerance.is_some()
                || options.dims.is_some()
                || options.attributes.is_some()
        });
        let attributes = match options.attributes.clone() {
            Some(given) => with_notes_of(&spec.attributes, given),
            None => spec.attributes.clone(),
        };
        let options = WriteOptions {
            fill: Some(spec.fill.clone()),
            shape: None,
            dims: options.dims.clone().or(Some(spec.dims.clone())),
            attributes: Some(attributes),
            codec: options.codec.or(Some(spec.codec)),
            tolerance: options.tolerance.or(spec.tolerance),
            ..options.clone()
        };
        let chunks = options.chunks.clone().or_else(|| old.is_none().then(|| default_chunks(&spec.shape, spec.dtype)));
        let regrouped =
            chunks.filter(|_| !is_sparse).map(|chunks| Regrouped::of(&slice, &chunks)).transpose()?.flatten();
        let source = match &regrouped {
            Some(cells) => Source::Dense(cells),
            None if is_sparse => Source::Sparse(&slice),
            None => Source::Dense(&slice),
        };
        self.write_over(name, source, &options, old)?.map_or(Ok(()), |cells| self.set_all_cells(&[(name, cells)]))
    }
}
