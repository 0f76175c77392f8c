//! Each column of an Arrow table as a tensor whose first axis is the rows.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Float32Array, RecordBatchReader, Scalar, new_empty_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef};
use ndlake_core::{Attributes, DType, Error, Kind, Region, Result};

use crate::common::null_masks::{mask_attributes, mask_of};
use crate::source::blob::Scratch;
use crate::source::input::{Input, InputTensor, join};
use crate::source::raw::Reordered;
use crate::source::spooled::{Spooled, ragged};

/// The columns of a batch, with the fields of a struct as `COLUMN/FIELD`.
fn leaves(group: &str, fields: &[FieldRef], arrays: &[ArrayRef], all: &mut Vec<(String, FieldRef, ArrayRef)>) {
    for (field, array) in fields.iter().zip(arrays) {
        let name = if group.is_empty() { field.name().clone() } else { join(group, field.name()) };
        match array.as_struct_opt().filter(|_| DType::from_arrow(field.data_type()).is_none()) {
            Some(record) => {
                let (fields, arrays) = record.flatten();
                leaves(&name, &fields, &arrays, all);
            }
            None => all.push((name, field.clone(), array.clone())),
        }
    }
}

fn item(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::FixedSizeList(field, _) | DataType::List(field) | DataType::LargeList(field) => Some(field),
        _ => None,
    }
}

/// The items of some lists, and the length of each list; `None` if one is NULL.
fn unnest(lists: &ArrayRef, item: &FieldRef) -> Result<Option<(ArrayRef, Vec<u64>)>> {
    let lists = cast(lists, &DataType::LargeList(item.clone())).map_err(Error::bad_file)?;
    let (lists, has_nulls) = (lists.as_list::<i64>(), lists.null_count() > 0);
    let start = lists.offsets()[0] as usize;
    let lengths = Vec::from_iter(lists.offsets().lengths().map(|len| len as u64));
    Ok((!has_nulls).then(|| (lists.values().slice(start, lengths.iter().sum::<u64>() as usize), lengths)))
}

/// The stored `shape` of each row of a `fixed_shape_tensor` column, or its `permutation`.
fn extension<T: serde::de::DeserializeOwned>(field: &Field, key: &str) -> Option<Vec<T>> {
    let metadata: serde_json::Value = serde_json::from_str(field.extension_type_metadata()?).ok()?;
    serde_json::from_value(metadata[key].clone()).ok()
}

/// What a column's type says that its dtype does not. Times with a zone are in UTC.
fn meaning(field: &Field) -> Attributes {
    let zone = if let DataType::Timestamp(_, zone) = field.data_type() { zone.as_deref() } else { None };
    let name = field.extension_type_name().filter(|name| *name != "arrow.fixed_shape_tensor");
    let said =
        [("timezone", zone), ("arrow_extension", name), ("arrow_metadata", name.and(field.extension_type_metadata()))];
    said.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.into()))).collect()
}

/// The cells of a column, with NaN or empty text for NULL; `None` if its dtype has nothing to stand for one.
fn cells_of(dtype: DType, values: &ArrayRef) -> Result<Option<Vec<u8>>> {
    let stand_in = match (values.logical_null_count(), dtype.kind()) {
        (0, _) | (_, Kind::Time) => return dtype.cells_from_arrow(values).map(Some),
        (_, Kind::Float) => cast(&Float32Array::from(vec![f32::NAN]), &dtype.arrow_type()),
        (_, Kind::Text) => cast(&BinaryArray::from_vec(vec![b""]), &dtype.arrow_type()),
        _ => return Ok(None),
    };
    let values = cast(values, &dtype.arrow_type()).map_err(Error::bad_file)?;
    let stand_in = Scalar::new(stand_in.map_err(Error::bad_file)?);
    let filled = arrow::compute::is_null(&values)
        .and_then(|nulls| arrow::compute::kernels::zip::zip(&nulls, &stand_in, &values));
    dtype.cells_from_arrow(&filled.map_err(Error::bad_file)?).map(Some)
}

/// What has been read of a column.
struct Column {
    dtype: DType,
    values: Spooled,
    /// Of the outermost lists.
    lengths: Spooled,
    /// For each level of lists, the length of the first.
    shape: Vec<Option<u64>>,
    is_ragged: bool,
    /// Of text: which values are NULL, and whether any is.
    nulls: (Spooled, bool),
}

impl Column {
    /// `Err` inside says why it is no tensor.
    fn new(field: &FieldRef) -> Result<Column, String> {
        let levels = Vec::from_iter(std::iter::successors(Some(field), |field| item(field.data_type())));
        let dtype = levels.last().and_then(|leaf| DType::from_arrow(leaf.data_type()));
        let dtype = dtype.ok_or_else(|| format!("unsupported dtype {}", field.data_type()))?;
        let values = Spooled::new(dtype);
        let lengths = Spooled::new(DType::Int64);
        let nulls = (Spooled::new(DType::Bool), false);
        Ok(Column { dtype, values, lengths, shape: vec![None; levels.len() - 1], is_ragged: false, nulls })
    }

    /// Returns why the column is no tensor, if these rows show that.
    fn add(&mut self, mut values: ArrayRef, scratch: &mut Scratch) -> Result<Option<String>> {
        for (level, first) in self.shape.iter_mut().enumerate() {
            let Some((items, lengths)) = item(values.data_type()).map_or(Ok(None), |item| unnest(&values, item))?
            else {
                return Ok(Some("it has lists that are NULL; fill them in, or make them empty".to_owned()));
            };
            let differs = lengths.iter().any(|len| len != first.get_or_insert(*len));
            if level == 0 {
                self.is_ragged |= differs;
                self.lengths.push(scratch, bytemuck::cast_slice(&lengths))?;
            } else if differs {
                return Ok(Some("its inner lists differ in length".to_owned()));
            }
            values = items;
        }
        let Some(cells) = cells_of(self.dtype, &values)? else {
            return Ok(Some(format!(
                "it has NULLs, which {} cannot hold; fill them in, or cast it to floats",
                self.dtype
            )));
        };
        if self.dtype.is_text() {
            self.nulls.1 |= values.logical_null_count() > 0;
            self.nulls.0.push(
                scratch,
                &DType::Bool.cells_from_arrow(&arrow::compute::is_null(&values).map_err(Error::bad_file)?)?,
            )?;
        }
        self.values.push(scratch, &cells).map(|()| None)
    }

    fn finish(self, name: &str, field: &Field, rows: u64, input: &mut Input) -> Result<()> {
        let inner =
            extension(field, "shape").unwrap_or_else(|| self.shape.iter().map(|len| len.unwrap_or(0)).collect());
        let shape = match self.is_ragged {
            true => [&[self.values.count() / Region::whole(&inner[1..]).volume().max(1)], &inner[1..]].concat(),
            false => [&[rows], &inner[..]].concat(),
        };
        if let (nulls, true) = self.nulls {
            let mask = mask_of(name);
            input.warnings.push(format!("the NULLs of {name:?} are stored as empty cells, and marked in {mask:?}"));
            let mut tensor = InputTensor::boxed(Some(mask), nulls.into_source(shape.clone())?)?;
            tensor.options.attributes = Some(mask_attributes());
            input.tensors.push(tensor);
        }
        let values = self.values.into_source(shape)?;
        if self.is_ragged {
            input.tensors.extend(ragged(name, self.lengths.into_source(vec![rows])?, values, None)?);
            return Ok(());
        }
        let permutation: Vec<usize> = extension(field, "permutation").unwrap_or_else(|| (0..inner.len()).collect());
        let order = [0].into_iter().chain(permutation.into_iter().map(|axis| axis.saturating_add(1))).collect();
        let mut tensor = InputTensor::dense(Some(name.to_owned()), Reordered::new(values, order)?)?;
        tensor.options.attributes = Some(meaning(field)).filter(|attributes| !attributes.is_empty());
        input.tensors.push(tensor);
        Ok(())
    }
}

pub(crate) fn tensors(reader: Box<dyn RecordBatchReader>) -> Result<Input> {
    let schema = reader.schema();
    let mut described = Vec::new();
    let mut rows = 0;
    leaves(
        "",
        schema.fields(),
        &Vec::from_iter(schema.fields().iter().map(|field| new_empty_array(field.data_type()))),
        &mut described,
    );
    let mut columns = Vec::from_iter(described.iter().map(|leaf| Column::new(&leaf.1)));
    let mut scratch = Scratch::new()?;
    for batch in reader {
        let batch = batch.map_err(Error::bad_file)?;
        let mut arrays = Vec::new();
        rows += batch.num_rows() as u64;
        leaves("", schema.fields(), batch.columns(), &mut arrays);
        for (column, (name, _, array)) in columns.iter_mut().zip(arrays) {
            let added = column.as_mut().map_or(Ok(None), |column| column.add(array, &mut scratch));
            if let Some(reason) = added.map_err(|error| error.about(format_args!("column {name:?}")))? {
                *column = Err(reason);
            }
        }
    }
    let mut input = Input::default();
    let pandas = schema.metadata().get("pandas").and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok());
    for index in pandas.iter().filter_map(|pandas| pandas["index_columns"].as_array()).flatten() {
        if index["kind"] == "range" && (index["start"] != 0 || index["step"] != 1) {
            input.warnings.push(format!("skipped pandas' index {index}, which has no column; save with index=True"));
        }
    }
    for (column, (name, field, _)) in columns.into_iter().zip(described) {
        match column {
            Ok(column) => column.finish(&name, &field, rows, &mut input)?,
            Err(reason) => input.skip_because(&name, reason),
        }
    }
    Ok(input)
}
