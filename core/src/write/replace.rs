//! The calls of a transaction that create a tensor or replace it whole, and so choose its description and layout.
//!
//! Cells that do not go straight into dense chunks are first collected in a *spool*, a list of coordinates and values
//! that overflows to disk, because the layout depends on how many there are and where they lie.
//!
//! A *draft* holds the transaction's changes to one tensor. A tensor's *namesake* is the similar tensor against which
//! `write_like` has asked for it to be stored. To *settle* a layout is to choose it and put it in the description.

use ndlake_array::chunking::default_chunks;
use ndlake_array::limits::check_shape;
use ndlake_array::{DType, DenseSource, Kind, Result, Selection, fail, volume};

use super::crop::Crop;
use super::options::{LayoutChoice, WriteOptions};
use super::pick_layout::LayoutRequest;
use super::put::{check_inside, check_source_fill, source_fill};
use super::source::Source;
use super::transaction::{Transaction, about};
use crate::attributes::{SPARSE_KIND, with_notes_of};
use crate::chunk::spec::{Layout, TensorSpec};
use crate::conventions::Conventions;
use crate::history::entry::TensorEntry;
use crate::history::name::check_tensor;
use crate::read::regroup::Regrouped;

/// The description of a tensor that is written whole, with a placeholder for its layout. What `options` leaves open is
/// taken from `old`, the tensor being replaced. `is_dense` says whether the new cells come as a dense array.
fn new_spec(
    dtype: DType,
    shape: Vec<u64>,
    options: &WriteOptions,
    old: Option<&TensorSpec>,
    is_dense: bool,
    conventions: &dyn Conventions,
) -> Result<TensorSpec> {
    let old_fill = old.filter(|old| is_dense && old.dtype == dtype).map(|old| old.fill.clone());
    let old_of_same_rank = old.filter(|old| old.shape.len() == shape.len());
    let tolerance = options.tolerance.or(old.and_then(|old| old.tolerance)).filter(|&tolerance| tolerance != 0.0);
    let inherited = |old: &TensorSpec| {
        let mut attributes = conventions.inherited(old, dtype, &shape);
        attributes.retain(|key, _| !(is_dense && key == SPARSE_KIND));
        attributes
    };

    let spec = TensorSpec {
        dtype,
        fill: options.fill.clone().or(old_fill).unwrap_or_else(|| vec![0; dtype.size()]),
        dims: options.dims.clone().or_else(|| old_of_same_rank.map(|old| old.dims.clone())).unwrap_or_default(),
        attributes: options.attributes.clone().or_else(|| old.map(inherited)).unwrap_or_default(),
        layout: Layout::Ftsf(vec![1; shape.len()]),
        layout_reason: None,
        codec: options.codec.or(old.map(|old| old.codec)).unwrap_or_default(),
        tolerance,
        derived: None,
        step_ids: Vec::new(),
        offset: Vec::new(),
        shape,
    };
    spec.check()?;
    Ok(TensorSpec { tolerance: spec.tolerance.filter(|_| dtype.component().kind() == Kind::Float), ..spec })
}

/// The shape that the options or the source state, if either does. It is an error if the source cannot have it.
fn stated_shape(name: &str, source: Source<'_>, options: &WriteOptions) -> Result<Option<Vec<u64>>> {
    let is_dense = matches!(source, Source::Dense(_));
    let rank = source.rank();
    let stated = options.shape.clone().or(source.shape());
    if let Some(shape) = &stated
        && (shape.len() != rank || is_dense && stated != source.shape())
    {
        let input = source.shape().map_or(format!("rank {rank}"), |shape| format!("shape {shape:?}"));
        fail!(Mismatch, "tensor {name:?}: the shape {shape:?} does not fit an input of {input}");
    }
    Ok(stated)
}

/// Whether a rechunk was asked for anything in particular. If not, it chooses the layout afresh.
fn asks_for_anything(options: &WriteOptions) -> bool {
    options.layout != LayoutChoice::Auto
        || options.chunks.is_some()
        || options.codec.is_some()
        || options.tolerance.is_some()
        || options.dims.is_some()
        || options.attributes.is_some()
}

/// The options of a rechunk, completed so that the tensor keeps everything but its layout unless they say otherwise.
fn completed_from(spec: &TensorSpec, options: &WriteOptions) -> WriteOptions {
    let attributes = match options.attributes.clone() {
        Some(given) => with_notes_of(&spec.attributes, given),
        None => spec.attributes.clone(),
    };
    WriteOptions {
        fill: Some(spec.fill.clone()),
        shape: None,
        dims: options.dims.clone().or(Some(spec.dims.clone())),
        attributes: Some(attributes),
        codec: options.codec.or(Some(spec.codec)),
        tolerance: options.tolerance.or(spec.tolerance),
        ..options.clone()
    }
}

impl Transaction {
    /// Creates the tensor `name` from `source`, or replaces it.
    ///
    /// `source` is an [`Array`](crate::Array), a list of [`Cells`](crate::Cells) or any other [`Source`]. A chunk whose
    /// cells are the same as before is not stored again.
    pub fn write<'a>(&mut self, name: &str, source: impl Into<Source<'a>>, options: &WriteOptions) -> Result<()> {
        self.write_all(&[(name, source.into(), options)])
    }

    /// Calls [`Transaction::write`] for each `(name, source, options)` in turn. It is faster for many small dense
    /// tensors, which it encodes in parallel.
    pub fn write_all(&mut self, tensors: &[(&str, Source<'_>, &WriteOptions)]) -> Result<()> {
        const MOST_AT_ONCE: usize = 256;
        self.as_one(|tx| {
            // The dense tensors that have their new description, but not yet their cells.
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
                if let Some(cells) = tx.write_over(name, source, options, old.as_ref())? {
                    waiting.push((name, cells));
                }
            }
            tx.set_all_cells(&waiting)
        })
    }

    /// Creates or replaces a tensor in which every cell has the fill value. No chunk is stored, whatever the shape.
    /// A new tensor is dense (FTSF) unless `options` says otherwise.
    pub fn create(&mut self, name: &str, dtype: DType, shape: &[u64], options: &WriteOptions) -> Result<()> {
        check_tensor(name)?;
        let old = self.find(name)?;
        let conventions = self.lake.options().conventions;
        let mut spec =
            new_spec(dtype, shape.to_vec(), options, old.as_ref(), true, conventions).map_err(about(name))?;

        let comparable_old = old.as_ref().filter(|old| old.dtype.is_text() == dtype.is_text());
        let request = LayoutRequest::new(options, comparable_old, shape.len(), true)?;
        if !request.settle_for_dense(&mut spec, None)? {
            request.settle_for_cells(&mut spec, &mut self.empty_spool(dtype, shape.len()))?;
        }

        let entry = self.replacement(name, &spec, Vec::new())?;
        self.draft(name)?.reset(Some(entry));
        Ok(())
    }

    /// Stores a tensor's cells anew with another layout, chunk shape, axis order or codec. With default options, the
    /// layout is chosen afresh.
    ///
    /// It fails if this transaction has already changed the tensor, or if `options` would change its fill value or a
    /// tolerance that it has.
    pub fn rechunk(&mut self, name: &str, options: &WriteOptions) -> Result<()> {
        let spec = self.spec(name)?;
        let Some(base) = self.base_if_untouched(name) else {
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
        let old = asks_for_anything(options).then_some(&spec);
        let options = completed_from(&spec, options);

        let chunks = options.chunks.clone().or_else(|| old.is_none().then(|| default_chunks(&spec.shape, spec.dtype)));
        let regrouped = match chunks {
            Some(chunks) if !is_sparse => Regrouped::of(&slice, &chunks)?,
            _ => None,
        };
        let source = match &regrouped {
            Some(cells) => Source::Dense(cells),
            None if is_sparse => Source::Sparse(&slice),
            None => Source::Dense(&slice),
        };
        if let Some(cells) = self.write_over(name, source, &options, old)? {
            self.set_all_cells(&[(name, cells)])?;
        }
        Ok(())
    }

    /// Gives `name` a new description and layout, for which `old` supplies the defaults, and writes its cells.
    ///
    /// A dense source that goes straight into dense chunks is returned instead of written, so that the caller can give
    /// several to [`Transaction::set_all_cells`] at once.
    fn write_over<'a>(
        &mut self,
        name: &str,
        source: Source<'a>,
        options: &WriteOptions,
        old: Option<&TensorSpec>,
    ) -> Result<Option<&'a dyn DenseSource>> {
        let is_dense = matches!(source, Source::Dense(_));
        let rank = source.rank();
        let stated = stated_shape(name, source, options)?;
        let shape = stated.clone().unwrap_or_else(|| vec![0; rank]);
        let conventions = self.lake.options().conventions;
        let mut spec = new_spec(source.dtype(), shape, options, old, is_dense, conventions).map_err(about(name))?;
        if let (None, Some(fill)) = (&options.fill, source_fill(source)) {
            spec.fill = fill.to_vec();
        }
        check_source_fill(&spec, source).map_err(about(name))?;

        let comparable_old = old.filter(|old| old.dtype.is_text() == spec.dtype.is_text());
        let request = LayoutRequest::new(options, comparable_old, rank, is_dense || spec.dtype.is_text())?;
        if let Source::Dense(source) = source
            && request.settle_for_dense(&mut spec, Some(source))?
        {
            self.redefine(name, &spec)?;
            return Ok(Some(source));
        }

        let mut spool = self.spool(source, &spec.fill, None)?;
        spec.shape = stated.unwrap_or_else(|| spool.ends.clone());
        check_shape(&spec.shape).map_err(about(name))?;
        check_inside(&spool, &spec.shape).map_err(about(name))?;
        request.settle_for_cells(&mut spec, &mut spool).map_err(about(name))?;
        // A list that has every cell counts as a dense array.
        spec.note_form(is_dense || rank == 0 || spool.count >= volume(&spec.shape).max(1));
        self.redefine(name, &spec)?;

        // The old tensor may have had cells outside the new shape.
        let everywhere = Selection::all(&vec![i64::MAX as u64; rank]);
        self.put_cells(name, spool, Some(&everywhere))?;
        Ok(None)
    }

    /// Sets every cell of several dense tensors, in parallel.
    fn set_all_cells(&mut self, tensors: &[(&str, &dyn DenseSource)]) -> Result<()> {
        let names: Vec<&str> = tensors.iter().map(|&(name, _)| name).collect();
        self.edit_all(&names, |index, editor| {
            let (_, source) = tensors[index];
            let spec = editor.encoder.spec;
            editor.crop(Crop::WholeChunks)?;
            editor.write_dense(&Selection::all(&spec.shape), &spec.grid(), source)
        })
    }

    /// The catalog entry for a tensor that takes the place of `name`. If the rank stays, it keeps the old step ids,
    /// which change only when indices of an axis are dropped or moved.
    fn replacement(&self, name: &str, spec: &TensorSpec, offset: Vec<u64>) -> Result<TensorEntry> {
        let old = self.find(name)?.filter(|old| old.shape.len() == spec.shape.len());
        let step_ids = old.map(|old| old.step_ids).unwrap_or_default();
        TensorEntry::new(name, &TensorSpec { step_ids, offset, ..spec.clone() }).map_err(about(name))
    }

    /// Gives `name` a new description. If the old chunks mean the same under it, they stay as bases for deltas.
    fn redefine(&mut self, name: &str, spec: &TensorSpec) -> Result<()> {
        let mut entry = self.replacement(name, spec, Vec::new())?;
        if let Some(old) = self.entry(name)?.filter(|old| old.shares_grid_with(&entry)) {
            entry = self.replacement(name, spec, old.offset())?;
        }
        let draft = self.draft(name)?;
        match &mut draft.after {
            Some(old) if old.shares_grid_with(&entry) => {
                *old = TensorEntry { tensor_id: old.tensor_id, map: std::mem::take(&mut old.map), ..entry }
            }
            _ => draft.reset(Some(entry)),
        }
        // Any other writer's change to a replaced tensor is a conflict.
        draft.exclusive = true;
        Ok(())
    }
}
