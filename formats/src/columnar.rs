//! Parquet and Arrow: columns of numbers or of equally long lists, or a list of coordinates.

use std::io::{BufReader, Seek, SeekFrom};

use arrow::array::RecordBatchReader;
use arrow::datatypes::Field;
use arrow::ipc::reader::{FileReader, StreamReader};
use bytes::Bytes;
use ndlake_core::{Cells, DType, Result, fail};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::blob::{Blob, Cursor};
use crate::input::{Batcher, Input, InputTensor, ReadOptions, Syntax, guarded, invalid};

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

pub(crate) fn batches(blob: &Blob) -> Result<Box<dyn RecordBatchReader>> {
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
        .filter(|dtype| !dtype.is_text() || options.coordinates.is_some() || schema.metadata().contains_key(SHAPE_KEY))
        .filter(|_| !axes.is_empty() && axes.iter().all(|axis| axis.data_type().is_integer()));
    let dtype = match (options.coordinates, dtype) {
        (Some(true), None) => fail!(Invalid, "a list of coordinates needs integer columns and then one of values"),
        (wanted, Some(dtype))
            if wanted.unwrap_or(value.is_some_and(|value| value.name().eq_ignore_ascii_case("value"))) =>
        {
            dtype
        }
        _ => return crate::columns::tensors(reader),
    };
    let shape = schema.metadata().get(SHAPE_KEY).and_then(|shape| serde_json::from_str(shape).ok());
    let blob = blob.clone();
    let base = options.index_base.unwrap_or(0);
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
