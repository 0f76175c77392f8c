//! Parquet and Arrow files as tensors: one sparse tensor if the table lists coordinates and a value, and else a tensor
//! for each column.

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

/// Reads the description of the tensors in a file of `format`.
pub(crate) fn open(format: &'static dyn Columnar, blob: &Blob, options: &ReadOptions) -> Result<Input> {
    format.inspect(blob)?;
    let reader = format.batches(blob)?;
    let schema = reader.schema();
    // pandas adds its index as a column, unless it merely counts the rows.
    let kept: Vec<usize> =
        (0..schema.fields().len()).filter(|&index| !schema.field(index).name().starts_with("__index_level_")).collect();
    let fields: Vec<&Field> = kept.iter().map(|&index| schema.field(index)).collect();

    // Text counts as the values of a list only if the user has said what the table is, or if it is one of our exports.
    let allows_text = options.coordinates.is_some() || schema.metadata().contains_key(SHAPE_KEY);
    let ends_in_value = fields.last().is_some_and(|last| last.name().eq_ignore_ascii_case("value"));
    let dtype = match value_dtype(&fields, allows_text) {
        Some(dtype) if options.coordinates.unwrap_or(ends_in_value) => dtype,
        None if options.coordinates == Some(true) => {
            fail!(BadFile, "a list of coordinates needs integer columns and then one of values")
        }
        _ => return super::columns::tensors(reader),
    };

    let axes = &fields[..fields.len() - 1];
    let shape = schema.metadata().get(SHAPE_KEY).and_then(|shape| serde_json::from_str(shape).ok());
    let blob = blob.clone();
    let base = options.index_base.unwrap_or(0);
    let stream = move |out: &mut Batcher<'_>| {
        guarded(&blob, |blob| {
            for batch in format.batches(blob)? {
                let batch = batch.and_then(|batch| batch.project(&kept)).map_err(Error::bad_file)?;
                (out.sink)(&Cells::from_batch(dtype, &batch, base)?)?;
            }
            Ok(())
        })
    };
    let mut tensor = InputTensor::sparse(dtype, axes.len(), shape, stream)?;

    let noted = schema.metadata().get(DIMS_KEY).and_then(|dims| serde_json::from_str::<Vec<String>>(dims).ok());
    let names: Vec<String> = axes.iter().map(|axis| axis.name().clone()).collect();
    // Tools that rename or drop a column keep the metadata, so the noted names count only if they still fit.
    tensor.options.dims = Some(noted.filter(|dims| column_names(dims) == names).unwrap_or(names));
    Ok(Input { syntax: Syntax { lists_cells: true, ..Syntax::default() }, ..Input::of(tensor) })
}

/// The dtype of the last column, if the columns can be a list of cells: some of integers, and then one of values.
fn value_dtype(fields: &[&Field], allows_text: bool) -> Option<DType> {
    let (value, axes) = fields.split_last()?;
    let dtype = DType::from_arrow(value.data_type())?;
    let has_coordinates = !axes.is_empty() && axes.iter().all(|axis| axis.data_type().is_integer());
    (has_coordinates && (allows_text || !dtype.is_text())).then_some(dtype)
}

/// A column's name for each dimension, with its position added if `value` or an earlier column has the name.
pub(crate) fn column_names(dims: &[String]) -> Vec<String> {
    let mut names = Vec::new();
    for (axis, dim) in dims.iter().enumerate() {
        let mut name = dim.clone();
        while name == "value" || names.contains(&name) {
            name = format!("{name}_{axis}");
        }
        names.push(name);
    }
    names
}
