//! Parquet and Arrow: columns of numbers or of equally long lists, or a list of coordinates.

use arrow::array::RecordBatchReader;
use arrow::datatypes::Field;
use ndlake_core::{Cells, DType, Error, Result, fail};

use crate::source::blob::Blob;
use crate::source::input::{Batcher, Input, InputTensor, ReadOptions, Syntax, guarded};

/// Schema metadata in which our exports keep what a list of cells does not show.
pub(crate) const SHAPE_KEY: &str = "ndlake.shape";
pub(crate) const DIMS_KEY: &str = "ndlake.dims";

/// A format whose files hold Arrow's batches.
pub(crate) trait Columnar: Sync {
    /// Refuses a file that is not safe to give to `batches`, and returns about how many rows it has.
    fn inspect(&self, blob: &Blob) -> Result<u64>;

    fn batches(&self, blob: &Blob) -> Result<Box<dyn RecordBatchReader>>;
}

pub(crate) fn open(format: &'static dyn Columnar, blob: &Blob, options: &ReadOptions) -> Result<Input> {
    format.inspect(blob)?;
    let reader = format.batches(blob)?;
    let schema = reader.schema();
    // pandas adds its index as a column, unless it merely counts the rows.
    let kept: Vec<usize> =
        (0..schema.fields().len()).filter(|&index| !schema.field(index).name().starts_with("__index_level_")).collect();
    let fields: Vec<&Field> = kept.iter().map(|&index| schema.field(index)).collect();
    let (value, axes) = fields.split_last().map_or((None, &[][..]), |(value, axes)| (Some(value), axes));
    let dtype = value
        .and_then(|value| DType::from_arrow(value.data_type()))
        .filter(|dtype| !dtype.is_text() || options.coordinates.is_some() || schema.metadata().contains_key(SHAPE_KEY))
        .filter(|_| !axes.is_empty() && axes.iter().all(|axis| axis.data_type().is_integer()));
    let dtype = match (options.coordinates, dtype) {
        (Some(true), None) => fail!(BadFile, "a list of coordinates needs integer columns and then one of values"),
        (wanted, Some(dtype))
            if wanted.unwrap_or(value.is_some_and(|value| value.name().eq_ignore_ascii_case("value"))) =>
        {
            dtype
        }
        _ => return super::columns::tensors(reader),
    };
    let shape = schema.metadata().get(SHAPE_KEY).and_then(|shape| serde_json::from_str(shape).ok());
    let blob = blob.clone();
    let base = options.index_base.unwrap_or(0);
    let stream = move |out: &mut Batcher<'_>| {
        guarded(&blob, |blob| {
            format.batches(blob)?.try_for_each(|batch| {
                (out.sink)(&Cells::from_batch(
                    dtype,
                    &batch.and_then(|batch| batch.project(&kept)).map_err(Error::bad_file)?,
                    base,
                )?)
            })
        })
    };
    let mut tensor = InputTensor::sparse(dtype, axes.len(), shape, stream)?;
    let noted = schema.metadata().get(DIMS_KEY).and_then(|dims| serde_json::from_str::<Vec<String>>(dims).ok());
    let names: Vec<String> = axes.iter().map(|axis| axis.name().clone()).collect();
    // Tools that rename or drop a column keep the metadata.
    tensor.options.dims = Some(noted.filter(|dims| column_names(dims) == names).unwrap_or(names));
    Ok(Input { syntax: Syntax { lists_cells: true, ..Syntax::default() }, ..Input::of(tensor) })
}

/// A column's name for each dimension, with its position added if `value` or an earlier one has the name.
pub(crate) fn column_names(dims: &[String]) -> Vec<String> {
    let mut taken = std::collections::HashSet::from(["value".to_owned()]);
    let distinct = |(axis, dim): (usize, &String)| {
        std::iter::successors(Some(dim.clone()), |name| Some(format!("{name}_{axis}")))
            .find(|name| taken.insert(name.clone()))
    };
    dims.iter().enumerate().filter_map(distinct).collect()
}
