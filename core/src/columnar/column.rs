//! Rust values as Arrow columns and back. Reading goes by name and casts, so that it also takes
//! files that other engines rewrote, and skips columns that a later release added.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int32Type, Int64Type, TimeUnit};
use chrono::{DateTime, Utc};
use ndlake_array::{Result, damaged, fail};

pub(crate) trait Column: Sized {
    fn data_type() -> DataType;
    fn to_array(items: &[Option<&Self>]) -> Result<ArrayRef>;
    fn from_array(array: &dyn Array) -> Result<Vec<Option<Self>>>;
    /// Appends the value's canonical bytes, over which a row's checksum runs.
    fn digest(&self, out: &mut Vec<u8>);
    /// What a null stands for, if anything.
    fn absent() -> Option<Self> {
        None
    }
    fn is_absent(&self) -> bool {
        false
    }
}

fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    (bytes.len() as i64).digest(out);
    out.extend_from_slice(bytes);
}

macro_rules! scalar {
    ($type:ty, $data_type:expr, $builder:ty, |$item:ident| $to:expr, |$array:ident| $from:expr, |$out:ident| $digest:expr) => {
        impl Column for $type {
            fn data_type() -> DataType {
                $data_type
            }
            fn to_array(items: &[Option<&Self>]) -> Result<ArrayRef> {
                let array: $builder = items.iter().map(|item| item.map(|$item| $to)).collect();
                Ok(Arc::new(array))
            }
            fn from_array(array: &dyn Array) -> Result<Vec<Option<Self>>> {
                let $array = cast(array, &Self::data_type()).map_err(damaged)?;
                Ok($from.collect())
            }
            fn digest(&self, $out: &mut Vec<u8>) {
                let $item = self;
                $digest
            }
        }
    };
}

scalar!(i64, DataType::Int64, Int64Array, |item| *item, |array| array.as_primitive::<Int64Type>().iter(), |out| out
    .extend(item.to_le_bytes()));
scalar!(i32, DataType::Int32, Int32Array, |item| *item, |array| array.as_primitive::<Int32Type>().iter(), |out| {
    i64::from(*item).digest(out)
});
scalar!(
    u64,
    DataType::Int64,
    Int64Array,
    |item| *item as i64,
    |array| array.as_primitive::<Int64Type>().iter().map(|item| Some(item? as u64)),
    |out| out.extend(item.to_le_bytes())
);
scalar!(bool, DataType::Boolean, BooleanArray, |item| *item, |array| array.as_boolean().iter(), |out| out
    .push(u8::from(*item)));
scalar!(
    String,
    DataType::Utf8,
    StringArray,
    |item| item.as_str(),
    |array| array.as_string::<i32>().iter().map(|item| item.map(str::to_owned)),
    |out| put_sized(out, item.as_bytes())
);
scalar!(
    Vec<u8>,
    DataType::Binary,
    BinaryArray,
    |item| &item[..],
    |array| array.as_binary::<i32>().iter().map(|item| item.map(<[u8]>::to_vec)),
    |out| put_sized(out, item)
);
scalar!(
    [u8; 32],
    DataType::Binary,
    BinaryArray,
    |item| &item[..],
    |array| array.as_binary::<i32>().iter().map(|item| item?.try_into().ok()),
    |out| put_sized(out, item)
);

impl Column for DateTime<Utc> {
    fn data_type() -> DataType {
        DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
    }
    fn to_array(items: &[Option<&Self>]) -> Result<ArrayRef> {
        let array: TimestampMicrosecondArray = items.iter().map(|time| time.map(DateTime::timestamp_micros)).collect();
        Ok(Arc::new(array.with_data_type(Self::data_type())))
    }
    fn from_array(array: &dyn Array) -> Result<Vec<Option<Self>>> {
        let micros = cast(array, &DataType::Timestamp(TimeUnit::Microsecond, None)).map_err(damaged)?;
        Ok(i64::from_array(&micros)?.into_iter().map(|micros| DateTime::from_timestamp_micros(micros?)).collect())
    }
    fn digest(&self, out: &mut Vec<u8>) {
        self.timestamp_micros().digest(out);
    }
}

impl<T: Column> Column for Option<T> {
    fn data_type() -> DataType {
        T::data_type()
    }
    fn to_array(items: &[Option<&Self>]) -> Result<ArrayRef> {
        T::to_array(&items.iter().map(|item| item.and_then(Option::as_ref)).collect::<Vec<_>>())
    }
    fn from_array(array: &dyn Array) -> Result<Vec<Option<Self>>> {
        Ok(T::from_array(array)?.into_iter().map(Some).collect())
    }
    fn digest(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|item| item.digest(out));
    }
    fn absent() -> Option<Self> {
        Some(None)
    }
    fn is_absent(&self) -> bool {
        self.is_none()
    }
}

impl<T: Column> Column for Arc<T> {
    fn data_type() -> DataType {
        T::data_type()
    }
    fn to_array(items: &[Option<&Self>]) -> Result<ArrayRef> {
        T::to_array(&items.iter().map(|item| item.map(Arc::as_ref)).collect::<Vec<_>>())
    }
    fn from_array(array: &dyn Array) -> Result<Vec<Option<Self>>> {
        Ok(T::from_array(array)?.into_iter().map(|item| item.map(Arc::new)).collect())
    }
    fn digest(&self, out: &mut Vec<u8>) {
        T::digest(self, out);
    }
}

pub(crate) fn nulls<T>(items: &[Option<T>]) -> Option<NullBuffer> {
    Some(items.iter().map(Option::is_some).collect::<NullBuffer>()).filter(|nulls| nulls.null_count() > 0)
}

pub(crate) fn required<T: Column>(value: Option<T>, name: &str) -> Result<T> {
    match value.or_else(T::absent) {
        Some(value) => Ok(value),
        None => fail!(Damaged, "a row has no valid {name}"),
    }
}

/// Splits the values of a list or map array by row.
pub(crate) fn by_row<T, C: FromIterator<T>>(
    array: &dyn Array,
    offsets: &[i32],
    values: impl Iterator<Item = Result<T>>,
) -> Result<Vec<Option<C>>> {
    let mut values = values.skip(offsets.first().map_or(0, |&first| first as usize));
    let row = |(row, span): (usize, &[i32])| {
        let items: Result<C> = values.by_ref().take((span[1] - span[0]) as usize).collect();
        if array.is_valid(row) { items.map(Some) } else { Ok(None) }
    };
    offsets.windows(2).enumerate().map(row).collect()
}

impl<T: Column> Column for Vec<T> {
    fn data_type() -> DataType {
        DataType::List(Arc::new(Field::new("element", T::data_type(), true)))
    }
    fn to_array(items: &[Option<&Self>]) -> Result<ArrayRef> {
        let offsets = OffsetBuffer::from_lengths(items.iter().map(|list| list.map_or(0, Vec::len)));
        let values = T::to_array(&items.iter().flatten().copied().flatten().map(Some).collect::<Vec<_>>())?;
        let field = Arc::new(Field::new("element", values.data_type().clone(), true));
        Ok(Arc::new(ListArray::try_new(field, offsets, values, nulls(items)).map_err(damaged)?))
    }
    fn from_array(array: &dyn Array) -> Result<Vec<Option<Self>>> {
        let Some(list) = array.as_list_opt::<i32>() else {
            fail!(Damaged, "a column of type {} should be a list", array.data_type())
        };
        by_row(
            array,
            list.value_offsets(),
            T::from_array(list.values())?.into_iter().map(|item| required(item, "list element")),
        )
    }
    fn digest(&self, out: &mut Vec<u8>) {
        (self.len() as i64).digest(out);
        self.iter().for_each(|item| item.digest(out));
    }
    fn absent() -> Option<Self> {
        Some(Vec::new())
    }
    fn is_absent(&self) -> bool {
        self.is_empty()
    }
}

pub(crate) fn field_of<S, T: Column>(name: &str, _: impl Fn(&S) -> &T) -> Field {
    Field::new(name, T::data_type(), true)
}

pub(crate) fn struct_of(columns: Vec<(&str, ArrayRef)>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
    let (fields, arrays): (Vec<_>, Vec<_>) =
        columns.into_iter().map(|(name, array)| (Field::new(name, array.data_type().clone(), true), array)).unzip();
    Ok(Arc::new(StructArray::try_new(fields.into(), arrays, nulls).map_err(damaged)?))
}

/// The values of one field of a struct array; none if it is missing.
pub(crate) fn field_values<T: Column>(array: &dyn Array, name: &str) -> Result<std::vec::IntoIter<Option<T>>> {
    let Some(array) = array.as_struct_opt() else {
        fail!(Damaged, "a column of type {} should be a struct", array.data_type())
    };
    let present = array.column_by_name(name).filter(|column| column.logical_null_count() < column.len());
    Ok(present.map_or(Ok(Vec::new()), |column| T::from_array(column))?.into_iter())
}

/// Implements [`Column`] for a struct: the stored fields in order, with another name after `:`
/// where the column has one, then after `;` the fields that are not stored.
macro_rules! columns {
    (@name $field:ident) => { stringify!($field) };
    (@name $field:ident $name:literal) => { $name };
    ($([$($generics:tt)*])? struct $type:ty { $($field:ident $(: $name:literal)?),* $(,)? $(; $($skipped:ident),*)? }) => {
        impl$(<$($generics)*>)? $crate::columnar::column::Column for $type {
            fn data_type() -> arrow::datatypes::DataType {
                let fields = vec![$($crate::columnar::column::field_of(columns!(@name $field $($name)?), |item: &Self| &item.$field)),*];
                arrow::datatypes::DataType::Struct(fields.into())
            }
            fn to_array(items: &[Option<&Self>]) -> ndlake_array::Result<arrow::array::ArrayRef> {
                use $crate::columnar::column::{Column, nulls, struct_of};
                let columns = vec![$((
                    columns!(@name $field $($name)?),
                    Column::to_array(&items.iter().map(|item| item.map(|item| &item.$field)).collect::<Vec<_>>())?,
                )),*];
                struct_of(columns, nulls(items))
            }
            fn from_array(array: &dyn arrow::array::Array) -> ndlake_array::Result<Vec<Option<Self>>> {
                use $crate::columnar::column::{field_values, required};
                $(let mut $field = field_values(array, columns!(@name $field $($name)?))?;)*
                let row = |row| {
                    $(let $field = $field.next().flatten();)*
                    if array.is_null(row) {
                        return Ok(None);
                    }
                    Ok(Some(Self { $($field: required($field, stringify!($field))?,)* $($($skipped: Default::default(),)*)? }))
                };
                (0..array.len()).map(row).collect()
            }
            fn digest(&self, out: &mut Vec<u8>) {
                use $crate::columnar::column::Column;
                let mut position = 0;
                $(
                    position += 1;
                    if !Column::is_absent(&self.$field) {
                        out.push(position);
                        Column::digest(&self.$field, out);
                    }
                )*
                out.push(0);
            }
        }
    };
}
pub(crate) use columns;

/// One row per item and one column per field. `keep` picks the columns.
pub(crate) fn to_batch<T: Column>(items: &[&T], keep: impl Fn(&str, &dyn Array) -> bool) -> Result<RecordBatch> {
    let array = T::to_array(&items.iter().copied().map(Some).collect::<Vec<_>>())?;
    let batch = RecordBatch::from(array.as_struct());
    let kept: Vec<usize> = (0..batch.num_columns())
        .filter(|&index| keep(batch.schema_ref().field(index).name(), batch.column(index)))
        .collect();
    batch.project(&kept).map_err(damaged)
}

pub(crate) fn from_batch<T: Column>(batch: RecordBatch) -> Result<Vec<T>> {
    Ok(T::from_array(&StructArray::from(batch))?.into_iter().flatten().collect())
}
