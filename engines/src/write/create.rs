//! Chooses the dtype, the layout and the chunks of the tensors that a write makes anew, and creates them.

use ndlake_array::chunking::default_chunks;
use ndlake_array::volume;
use ndlake_core::internal::block_shape;
use ndlake_core::{Cells, DType, Kind, LayoutChoice, Result, TensorSpec, Transaction, WriteOptions, fail, split_name};
use ndlake_dataset::Coding;
use ndlake_dataset::internal::check_storage;

use super::cells::dtype_for;
use super::columns::{Columns, ValueColumn, is_blank, leaf_of};
use super::survey::{Survey, fills};
use crate::options::Settings;
use crate::types::{DTYPE_NOTE, spark_type};

/// A box of so many cells is taken for the first part of a dense tensor, however large that is.
const DENSE_PART_CELLS: u64 = 1 << 16;
/// Up to so many sparse cells are written by one task, in ranges, which adapt as more arrive.
const ONE_TASK_CELLS: u64 = 1 << 20;
/// The chunks of one variable span at most so many chunks of another, since one task must write them all.
const MAX_CHUNK_RATIO: u64 = 32;

/// Whether `rows` that each have `width` cells should be stored as dense. They lie in a box of the extent `spanned`, in
/// a tensor whose leading axes have these `lengths`.
pub(super) fn suits_dense(rows: u64, width: u64, spanned: &[u64], lengths: &[u64]) -> bool {
    rows == 0 || fills(rows, lengths) || fills(rows, spanned) && rows.saturating_mul(width) >= DENSE_PART_CELLS
}

/// A tensor that is about to be made.
pub(super) struct NewTensor<'a> {
    pub value: &'a ValueColumn,
    pub dtype: DType,
    pub is_widened: bool,
    pub shape: Vec<u64>,
    options: WriteOptions,
}

/// What is known of a frame when its tensors are made.
pub(super) struct Creation<'a> {
    pub columns: &'a Columns,
    pub settings: &'a Settings,
    pub survey: Option<&'a Survey<'a>>,
    /// The length of each key's axis.
    pub lengths: &'a [u64],
    /// The extent of the box around the rows.
    pub spanned: &'a [u64],
    pub has_labels: bool,
}

/// The dtype that the options ask for a column. Among several columns, that is only for those of arrays.
pub(super) fn asked_dtype(columns: &Columns, settings: &Settings, value: &ValueColumn) -> Result<Option<DType>> {
    let applies = value.is_array() || !columns.values.iter().any(ValueColumn::is_array);
    Ok(settings.parsed("dtype")?.filter(|_| applies))
}

impl<'a> Creation<'a> {
    fn has_gaps(&self) -> bool {
        self.has_labels && self.survey.is_some_and(|survey| survey.rows < volume(self.lengths))
    }

    /// Describes the tensor for a column whose values have the shape `inner`.
    pub fn describe(&self, tx: &Transaction, value: &'a ValueColumn, inner: &[u64]) -> Result<NewTensor<'a>> {
        let (leaf, _) = leaf_of(value.field.data_type());
        let asked = asked_dtype(self.columns, self.settings, value)?;
        let noted = value.field.metadata().get(DTYPE_NOTE).map(|name| name.parse()).transpose()?;
        let own = dtype_for(leaf, self.survey.is_some_and(|survey| survey.has_negative(value.column)))?;

        // A variable that is replaced by its decoded values keeps its packing.
        let packs = |coding: &Coding| !coding.is_identity() && spark_type(&coding.arrow_type()) == *leaf;
        let lacks_values = self.has_gaps() || self.survey.is_some_and(|survey| survey.has_null(value.column));
        let is_integer = |dtype: DType| matches!(dtype.kind(), Kind::Bool | Kind::Signed | Kind::Unsigned);
        let is_kept = |old: &&TensorSpec| match Coding::of(old) {
            coding if self.columns.is_as_table && coding.is_identity() => !(lacks_values && is_integer(old.dtype)),
            coding => (self.columns.is_as_table || value.is_named_as_variable()) && packs(&coding),
        };
        let kept = value.old.as_ref().filter(is_kept);
        let stated = asked.or(noted).or(kept.map(|old| old.dtype));
        let is_widened = stated.is_none() && lacks_values && is_integer(own);
        let dtype = stated.unwrap_or(if is_widened { DType::Float64 } else { own });

        let shape = [self.lengths, inner].concat();
        let short_name = split_name(&value.tensor).1;
        let keys = self.lengths.len();
        let old_dims = value.old.as_ref().map(|old| &old.dims).filter(|dims| dims.len() == shape.len());
        let inner_dim =
            |axis: usize| old_dims.map_or_else(|| format!("{short_name}_d{axis}"), |dims| dims[axis].clone());

        let mut options = WriteOptions::default();
        options.dims =
            Some((0..keys).map(|axis| self.columns.dim_name(axis)).chain((keys..shape.len()).map(inner_dim)).collect());
        options.codec = self.settings.parsed("codec")?.or(value.old.as_ref().map(|old| old.codec));
        options.tolerance = self.settings.number("tolerance")?.or(value.old.as_ref().and_then(|old| old.tolerance));
        options.attributes =
            value.old.as_ref().map(|old| tx.lake().options().conventions.inherited(old, dtype, &shape));
        if self.has_labels {
            let coding = Coding::new(dtype, &options.attributes.clone().unwrap_or_default());
            options.fill = coding.with_nan_missing().missing_cell();
        }
        Ok(NewTensor { value, dtype, is_widened, shape, options })
    }

    /// The chunk shape that the options ask for a tensor. Lengths for the keys alone leave its arrays whole.
    fn asked_chunks(&self, shape: &[u64]) -> Result<Option<Vec<u64>>> {
        let Some(mut chunks) = self.settings.numbers::<u64>("chunks")? else { return Ok(None) };
        let keys = self.lengths.len();
        if chunks.len() == keys || chunks.len() > keys && self.columns.values.len() > 1 && chunks.len() != shape.len() {
            chunks.truncate(keys);
            chunks.extend(shape[keys..].iter().map(|&len| len.max(1)));
        }
        Ok(Some(chunks))
    }

    /// Refuses options that ask for another storage than a tensor has, which stays.
    pub fn check_options(&self, value: &ValueColumn, spec: &TensorSpec) -> Result<()> {
        let name = &value.tensor;
        if let Some(asked) = asked_dtype(self.columns, self.settings, value)?.filter(|asked| *asked != spec.dtype) {
            fail!(Mismatch, "{name:?} has the dtype {}, and not {asked}; only an overwrite changes that", spec.dtype);
        }
        let mut options = WriteOptions::default();
        options.layout = self.settings.parsed("layout")?.unwrap_or_default();
        options.chunks = self.asked_chunks(&spec.shape)?;
        options.codec = self.settings.parsed("codec")?;
        options.tolerance = self.settings.number("tolerance")?;
        check_storage(name, spec, &options)
    }

    /// The dense chunks that a tensor would have alone.
    fn own_chunks(&self, new: &NewTensor<'_>) -> Vec<u64> {
        let Some(survey) = self.survey.filter(|_| new.dtype.is_text() && !new.value.is_array()) else {
            return default_chunks(&new.shape, new.dtype);
        };
        let [mean, longest] = survey.text_lengths(new.value.column);
        ndlake_array::chunking::chunks_for_texts(&new.shape, mean, longest)
    }

    /// Gives dense tensors chunks whose edges meet along the keys. `stored` has those of the tensors that stay.
    fn choose_dense(&self, tensors: &mut [NewTensor<'_>], stored: &[Vec<u64>]) {
        let keys = self.lengths.len();
        let own = Vec::from_iter(tensors.iter().map(|new| self.own_chunks(new)));
        let finest = own.iter().chain(stored).map(|chunks| &chunks[..keys]).min_by_key(|chunks| volume(chunks));
        let finest = stored.first().map(|chunks| &chunks[..keys]).or(finest).unwrap_or_default();
        let is_alone = tensors.len() + stored.len() == 1;

        for (new, own) in tensors.iter_mut().zip(&own) {
            new.options.layout = LayoutChoice::Ftsf;
            // Left open, the chunks of a tensor that is replaced stay as they are.
            if new.options.chunks.is_some() || is_alone && !new.dtype.is_text() {
                continue;
            }
            let room = volume(&own[..keys]) / volume(finest).max(1);
            let mut chunks = if room > 0 { [finest, &own[keys..]].concat() } else { own.clone() };
            if let Some(first) = chunks[..keys].first_mut().filter(|_| room > 0) {
                *first <<= room.min(MAX_CHUNK_RATIO).ilog2();
            }
            new.options.chunks = Some(chunks);
        }
    }

    /// Gives the tensors a sparse layout: blocks if those are asked for or many tasks should share the work, else ranges.
    fn choose_sparse(&self, tensors: &mut [NewTensor<'_>], asked: LayoutChoice) -> Result<()> {
        let keys = self.lengths.len();
        let width = tensors.iter().map(|new| volume(&new.shape[keys..])).max().unwrap_or(1);
        let survey = self.survey.filter(|survey| asked != LayoutChoice::Csf && !self.has_labels && survey.rows > 0);
        let wants_blocks =
            |survey: &&Survey<'_>| asked == LayoutChoice::Bsgs || survey.rows.saturating_mul(width) > ONE_TASK_CELLS;
        let mut block = None;
        if let Some(survey) = survey.filter(wants_blocks).filter(|_| self.settings.text("chunks").is_none()) {
            let mut own = block_shape(self.lengths, &survey.sample(self.columns)?, survey.rows.saturating_mul(width));
            while volume(&own).saturating_mul(width) > 1 << 62
                && let Some(len) = own.iter_mut().find(|len| **len > 1)
            {
                *len /= 2;
            }
            block = Some(own);
        }

        for new in tensors.iter_mut().filter(|new| !new.dtype.is_text() || asked != LayoutChoice::Auto) {
            let whole_arrays = new.shape[keys..].iter().map(|&len| len.max(1));
            let chosen = block.as_ref().map(|block| block.iter().copied().chain(whole_arrays).collect());
            new.options.chunks = new.options.chunks.take().or(chosen);
            new.options.layout = match asked {
                LayoutChoice::Auto if new.options.chunks.is_some() => LayoutChoice::Bsgs,
                LayoutChoice::Auto => LayoutChoice::Csf,
                asked => asked,
            };
        }
        Ok(())
    }

    /// Creates the tensors. `stored` has the chunk shapes of the other dense tensors that the write goes to.
    pub fn create(&self, tx: &mut Transaction, tensors: &mut [NewTensor<'_>], stored: &[Vec<u64>]) -> Result<()> {
        for new in tensors.iter_mut() {
            new.options.chunks = self.asked_chunks(&new.shape)?;
            if new.options.chunks.as_ref().is_some_and(|chunks| chunks.len() != new.shape.len()) {
                fail!(Invalid, "the option chunks needs a length for each axis of the shape {:?}", new.shape);
            }
        }
        let width = tensors.iter().map(|new| volume(&new.shape[self.lengths.len()..])).max().unwrap_or(1);
        let asked = self.settings.parsed("layout")?.unwrap_or_default();
        let suits = |survey: &Survey<'_>| suits_dense(survey.rows, width, self.spanned, self.lengths);
        if asked == LayoutChoice::Ftsf || asked == LayoutChoice::Auto && self.survey.is_none_or(suits) {
            self.choose_dense(tensors, stored);
        } else {
            self.choose_sparse(tensors, asked)?;
        }

        for NewTensor { value, dtype, shape, options, .. } in tensors {
            // The chunks of a tensor without any step were chosen blindly, and so do not stay.
            let was_blank = value.old.as_ref().is_some_and(is_blank);
            if (was_blank || options.layout == LayoutChoice::Auto) && tx.find(&value.tensor)?.is_some() {
                tx.remove(&value.tensor)?;
            }
            if options.layout != LayoutChoice::Auto {
                tx.create(&value.tensor, *dtype, shape, options)?;
                continue;
            }
            // Text is always in dense chunks. Made from a list of cells, it shows only those that are set.
            options.shape = Some(shape.clone());
            options.chunks = None;
            tx.write(&value.tensor, &Cells::new(*dtype, shape.len()), options)?;
        }
        Ok(())
    }
}
