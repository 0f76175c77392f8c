//! Each column of an Arrow table as a tensor whose first axis is the rows.
//!
//! Each level of lists in a column adds an axis. A column is *ragged* if its outermost lists differ in length, and then
//! becomes a group of `values` and `lengths`. The fields of a struct count as columns of their own.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Float32Array, RecordBatchReader, Scalar, new_empty_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use ndlake_core::{Attributes, DType, Error, Kind, Region, Result};

use crate::common::null_masks::{mask_attributes, mask_of};
use crate::source::blob::Scratch;
use crate::source::input::{Input, InputTensor, join};
use crate::source::raw::Reordered;
use crate::source::spooled::{Spooled, ragged};

/// A column that is no struct.
struct Leaf {
    /// `COLUMN/FIELD` for a field of a struct.
    name: String,
    field: FieldRef,
    array: ArrayRef,
}

/// Adds the columns `arrays` of `group` to `leaves`, with each struct replaced by its fields.
fn add_leaves(group: &str, fields: &[FieldRef], arrays: &[ArrayRef], leaves: &mut Vec<Leaf>) {
    for (field, array) in fields.iter().zip(arrays) {
        let name = if group.is_empty() { field.name().clone() } else { join(group, field.name()) };
        match array.as_struct_opt().filter(|_| DType::from_arrow(field.data_type()).is_none()) {
            Some(record) => {
                let (fields, arrays) = record.flatten();
                add_leaves(&name, &fields, &arrays, leaves);
            }
            None => leaves.push(Leaf { name, field: field.clone(), array: array.clone() }),
        }
    }
}

/// The field of a list's items; `None` if the type is no list.
fn item(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::FixedSizeList(field, _) | DataType::List(field) | DataType::LargeList(field) => Some(field),
        _ => None,
    }
}

/// The items of all `lists` one after another, and the length of each list; `None` if a list is NULL.
fn unnest(lists: &ArrayRef, item: &FieldRef) -> Result<Option<(ArrayRef, Vec<u64>)>> {
    let lists = cast(lists, &DataType::LargeList(item.clone())).map_err(Error::bad_file)?;
    if lists.null_count() > 0 {
        return Ok(None);
    }
    let lists = lists.as_list::<i64>();
    let start = lists.offsets()[0] as usize;
    let lengths = Vec::from_iter(lists.offsets().lengths().map(|len| len as u64));
    let items = lists.values().slice(start, lengths.iter().sum::<u64>() as usize);
    Ok(Some((items, lengths)))
}

/// The stored `shape` of each row of a `fixed_shape_tensor` column, or its `permutation`.
fn extension<T: serde::de::DeserializeOwned>(field: &Field, key: &str) -> Option<Vec<T>> {
    let metadata: serde_json::Value = serde_json::from_str(field.extension_type_metadata()?).ok()?;
    serde_json::from_value(metadata[key].clone()).ok()
}

/// Attributes for what a column's Arrow type says and its dtype does not: the time zone and the extension type. The
/// cells of times with a zone are in UTC.
fn type_attributes(field: &Field) -> Attributes {
    let zone = if let DataType::Timestamp(_, zone) = field.data_type() { zone.as_deref() } else { None };
    let name = field.extension_type_name().filter(|name| *name != "arrow.fixed_shape_tensor");
    let entries =
        [("timezone", zone), ("arrow_extension", name), ("arrow_metadata", name.and(field.extension_type_metadata()))];
    entries.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.into()))).collect()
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
    /// The length of each outermost list.
    lengths: Spooled,
    /// For each level of lists, the length of the first list that was seen there.
    shape: Vec<Option<u64>>,
    is_ragged: bool,
    /// Which values are NULL. It is kept only for text.
    mask: Spooled,
    /// Whether `mask` marks any value.
    has_null_text: bool,
}

impl Column {
    /// The error is the reason why the column cannot be a tensor.
    fn new(field: &FieldRef) -> Result<Column, String> {
        let levels = Vec::from_iter(std::iter::successors(Some(field), |field| item(field.data_type())));
        let dtype = levels.last().and_then(|leaf| DType::from_arrow(leaf.data_type()));
        let dtype = dtype.ok_or_else(|| format!("unsupported dtype {}", field.data_type()))?;
        Ok(Column {
            dtype,
            values: Spooled::new(dtype),
            lengths: Spooled::new(DType::Int64),
            shape: vec![None; levels.len() - 1],
            is_ragged: false,
            mask: Spooled::new(DType::Bool),
            has_null_text: false,
        })
    }

    /// Adds the rows of one batch. Returns the reason why the column cannot be a tensor, if these rows show one.
    fn add(&mut self, mut values: ArrayRef, scratch: &mut Scratch) -> Result<Option<String>> {
        for (level, first) in self.shape.iter_mut().enumerate() {
            let Some((items, lengths)) = item(values.data_type()).map_or(Ok(None), |item| unnest(&values, item))?
            else {
                return Ok(Some("it has lists that are NULL; fill them in, or make them empty".to_owned()));
            };
            *first = first.or(lengths.first().copied());
            let differs = lengths.iter().any(|&len| Some(len) != *first);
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
            self.has_null_text |= values.logical_null_count() > 0;
            let nulls = arrow::compute::is_null(&values).map_err(Error::bad_file)?;
            self.mask.push(scratch, &DType::Bool.cells_from_arrow(&nulls)?)?;
        }
        self.values.push(scratch, &cells)?;
        Ok(None)
    }

    /// Adds the column's tensors to `input`: its values, and its mask or its lengths if it needs them.
    fn finish(self, name: &str, field: &Field, rows: u64, input: &mut Input) -> Result<()> {
        let inner =
            extension(field, "shape").unwrap_or_else(|| self.shape.iter().map(|len| len.unwrap_or(0)).collect());
        let shape = if self.is_ragged {
            let items = self.values.count() / Region::whole(&inner[1..]).volume().max(1);
            [&[items], &inner[1..]].concat()
        } else {
            [&[rows], &inner[..]].concat()
        };

        if self.has_null_text {
            let mask = mask_of(name);
            input.warnings.push(format!("the NULLs of {name:?} are stored as empty cells, and marked in {mask:?}"));
            let mut tensor = InputTensor::boxed(Some(mask), self.mask.into_source(shape.clone())?)?;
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
        tensor.options.attributes = Some(type_attributes(field)).filter(|attributes| !attributes.is_empty());
        input.tensors.push(tensor);
        Ok(())
    }
}

/// Reads all batches into a temporary file, and gives a tensor for each column. Other columns are skipped with a warning.
pub(crate) fn tensors(reader: Box<dyn RecordBatchReader>) -> Result<Input> {
    let schema = reader.schema();
    let empty_arrays = Vec::from_iter(schema.fields().iter().map(|field| new_empty_array(field.data_type())));
    let mut schema_leaves = Vec::new();
    add_leaves("", schema.fields(), &empty_arrays, &mut schema_leaves);
    // Each is a column, or the reason why it is skipped.
    let mut columns = Vec::from_iter(schema_leaves.iter().map(|leaf| Column::new(&leaf.field)));

    let mut scratch = Scratch::new()?;
    let mut rows = 0;
    for batch in reader {
        let batch = batch.map_err(Error::bad_file)?;
        rows += batch.num_rows() as u64;
        let mut leaves = Vec::new();
        add_leaves("", schema.fields(), batch.columns(), &mut leaves);
        for (state, Leaf { name, array, .. }) in columns.iter_mut().zip(leaves) {
            let Ok(column) = state.as_mut() else { continue };
            let refusal =
                column.add(array, &mut scratch).map_err(|error| error.about(format_args!("column {name:?}")))?;
            if let Some(reason) = refusal {
                *state = Err(reason);
            }
        }
    }

    let mut input = Input::default();
    warn_of_range_index(&schema, &mut input.warnings);
    for (column, Leaf { name, field, .. }) in columns.into_iter().zip(schema_leaves) {
        match column {
            Ok(column) => column.finish(&name, &field, rows, &mut input)?,
            Err(reason) => input.skip_because(&name, reason),
        }
    }
    Ok(input)
}

/// Warns of an index that is lost: pandas keeps a range only in the schema's metadata, and not as a column. A range
/// that merely counts the rows is no loss.
fn warn_of_range_index(schema: &Schema, warnings: &mut Vec<String>) {
    let pandas = schema.metadata().get("pandas").and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok());
    for index in pandas.iter().filter_map(|pandas| pandas["index_columns"].as_array()).flatten() {
        if index["kind"] == "range" && (index["start"] != 0 || index["step"] != 1) {
            warnings.push(format!("skipped pandas' index {index}, which has no column; save with index=True"));
        }
    }
}
