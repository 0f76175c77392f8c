//! Parquet and Arrow: columns of numbers or of equally long lists, or a list of coordinates.

use std::io::{BufReader, Seek, SeekFrom};

use arrow::array::{Array, ArrayRef, AsArray, Float32Array, RecordBatchReader, Scalar};
use arrow::datatypes::{DataType, Field};
use arrow::ipc::reader::{FileReader, StreamReader};
use bytes::Bytes;
use ndlake_core::{Cells, DType, Kind, Result, fail};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::blob::{Blob, Cursor, Scratch};
use crate::input::{Batcher, Input, InputTensor, ReadOptions, guarded, invalid};
use crate::raw::{RawArray, Reordered};

/// Schema metadata in which our exports keep what a list of cells does not show.
pub(crate) const SHAPE_KEY: &str = "ndlake.shape";
pub(crate) const DIMS_KEY: &str = "ndlake.dims";

impl Length for Blob {
    fn len(&self) -> u64 {
        self.len
    }
}

impl ChunkReader for Blob {
    type T = BufReader<Cursor>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        let mut cursor = self.reader().into_inner();
        cursor.seek(SeekFrom::Start(start))?;
        Ok(BufReader::new(cursor))
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes, ParquetError> {
        self.read(start, len as u64).map_err(|error| ParquetError::External(Box::new(error)))
    }
}

fn batches(blob: &Blob) -> Result<Box<dyn RecordBatchReader>> {
    Ok(match &blob.head(4)?[..] {
        b"PAR1" => {
            let builder = ParquetRecordBatchReaderBuilder::try_new(blob.clone()).map_err(invalid)?;
            let schema = builder.schema().clone();
            Box::new(arrow::array::RecordBatchIterator::new(
                builder.with_batch_size(4096).build().map_err(invalid)?,
                schema,
            ))
        }
        b"ARRO" => Box::new(FileReader::try_new(blob.reader(), None).map_err(invalid)?),
        _ => Box::new(StreamReader::try_new(blob.reader(), None).map_err(invalid)?),
    })
}

pub(crate) fn open(blob: &Blob, options: &ReadOptions) -> Result<Input> {
    if !blob.head(4)?.starts_with(b"PAR1") {
        crate::ipc::check_lengths(blob)?;
    }
    let reader = batches(blob)?;
    let schema = reader.schema();
    // pandas adds its index as a column, unless it merely counts the rows.
    let kept: Vec<usize> =
        (0..schema.fields().len()).filter(|&index| !schema.field(index).name().starts_with("__index_level_")).collect();
    let fields: Vec<&Field> = kept.iter().map(|&index| schema.field(index)).collect();
    let (value, axes) = fields.split_last().map_or((None, &[][..]), |(value, axes)| (Some(value), axes));
    let dtype = value
        .and_then(|value| DType::from_arrow(value.data_type()))
        .filter(|_| !axes.is_empty() && axes.iter().all(|axis| axis.data_type().is_integer()));
    let dtype = match (options.coordinates, dtype) {
        (Some(true), None) => fail!(Invalid, "a list of coordinates needs integer columns and then one of values"),
        (wanted, Some(dtype))
            if wanted.unwrap_or(value.is_some_and(|value| value.name().eq_ignore_ascii_case("value"))) =>
        {
            dtype
        }
        _ => return columns(reader),
    };
    let shape = schema.metadata().get(SHAPE_KEY).and_then(|shape| serde_json::from_str(shape).ok());
    let (blob, base) = (blob.clone(), options.index_base.unwrap_or(0));
    let stream = move |out: &mut Batcher<'_>| {
        guarded(&blob, |blob| {
            batches(blob)?.try_for_each(|batch| {
                (out.sink)(&Cells::from_batch(
                    dtype,
                    &batch.and_then(|batch| batch.project(&kept)).map_err(invalid)?,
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
    Ok(Input::of(tensor))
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

fn leaf_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::FixedSizeList(field, _) | DataType::List(field) | DataType::LargeList(field) => {
            leaf_type(field.data_type())
        }
        leaf => leaf,
    }
}

/// The innermost values of nested lists, and the lists' lengths; `None` unless they are regular.
fn flatten(array: &ArrayRef) -> Option<(ArrayRef, Vec<u64>)> {
    let (field, len) = match array.data_type() {
        DataType::FixedSizeList(field, len) => (field, *len),
        DataType::List(field) => (field, array.as_list::<i32>().iter().next()??.len() as i32),
        DataType::LargeList(field) => (field, array.as_list::<i64>().iter().next()??.len() as i32),
        _ => return Some((array.clone(), Vec::new())),
    };
    let regular = arrow::compute::cast(array, &DataType::FixedSizeList(field.clone(), len))
        .ok()
        .filter(|regular| regular.null_count() == 0)?;
    let (values, inner) = flatten(regular.as_fixed_size_list().values())?;
    Some((values, [vec![len as u64], inner].concat()))
}

/// The stored `shape` of each row of a `fixed_shape_tensor` column, or its `permutation`.
fn extension<T: serde::de::DeserializeOwned>(field: &Field, key: &str) -> Option<Vec<T>> {
    let metadata: serde_json::Value = serde_json::from_str(field.extension_type_metadata()?).ok()?;
    serde_json::from_value(metadata[key].clone()).ok()
}

/// The cells of a column, with NaN for NULL; `None` if it has a NULL and its dtype nothing to stand for it.
fn cells_of(dtype: DType, values: &ArrayRef) -> Result<Option<Vec<u8>>> {
    match (values.null_count(), dtype.kind()) {
        (0, _) | (_, Kind::Time) => dtype.cells_from_arrow(values).map(Some),
        (_, Kind::Float) => {
            let nan = arrow::compute::cast(&Float32Array::from(vec![f32::NAN]), values.data_type()).map_err(invalid)?;
            let filled = arrow::compute::is_null(values)
                .and_then(|nulls| arrow::compute::kernels::zip::zip(&nulls, &Scalar::new(nan), values));
            dtype.cells_from_arrow(&filled.map_err(invalid)?).map(Some)
        }
        _ => Ok(None),
    }
}

/// Each column as a tensor whose first axis is the rows.
fn columns(reader: Box<dyn RecordBatchReader>) -> Result<Input> {
    let (schema, mut input, mut rows) = (reader.schema(), Input::default(), 0);
    // All columns share one file, in which each has a piece for each batch.
    let (mut columns, mut scratch) = (Vec::new(), Scratch::new()?);
    for (index, field) in schema.fields().iter().enumerate() {
        match DType::from_arrow(leaf_type(field.data_type())) {
            Some(dtype) => columns.push((index, dtype, Some(Vec::new()), None)),
            None => input.skip(field.name(), field.data_type()),
        }
    }
    for batch in reader {
        let batch = batch.map_err(invalid)?;
        rows += batch.num_rows() as u64;
        for (index, dtype, pieces, shape) in columns.iter_mut().filter(|_| batch.num_rows() > 0) {
            let name = schema.field(*index).name();
            match flatten(batch.column(*index)) {
                Some((values, inner)) if *shape.get_or_insert_with(|| inner.clone()) == inner => {
                    match (
                        cells_of(*dtype, &values).map_err(|error| error.about(format_args!("column {name:?}")))?,
                        &mut *pieces,
                    ) {
                        (Some(cells), Some(pieces)) => scratch.write(&cells).map(|()| pieces.push(scratch.finish()))?,
                        _ => *pieces = None,
                    }
                }
                _ => fail!(Invalid, "column {name:?}: its lists are NULL or differ in length, so they form no tensor"),
            }
        }
    }
    for (index, dtype, pieces, shape) in columns {
        let field = schema.field(index);
        let Some(pieces) = pieces else {
            input.skip_because(
                field.name(),
                format_args!("it has NULLs, which {dtype} cannot hold; fill them in, or cast it to floats"),
            );
            continue;
        };
        let shape = [vec![rows], extension(field, "shape").or(shape).unwrap_or_default()].concat();
        let inner: Vec<usize> = extension(field, "permutation").unwrap_or_else(|| (0..shape.len() - 1).collect());
        let order = [0].into_iter().chain(inner.into_iter().map(|axis| axis.saturating_add(1))).collect();
        let array = Reordered::new(RawArray::new(&Blob::joined(pieces), 0, dtype, shape)?, order)?;
        input.tensors.push(InputTensor::dense(Some(field.name().clone()), array)?);
    }
    Ok(input)
}
