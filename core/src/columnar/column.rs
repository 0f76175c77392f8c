//! Rust values as Arrow columns and back, and the canonical bytes over which a row's checksum runs.
//!
//! Reading finds columns by name and casts their types. So it also takes files that other engines rewrote, and skips
//! columns that a later release added.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int32Type, Int64Type, TimeUnit};
use chrono::{DateTime, Utc};
use ndlake_array::{Result, damaged, fail};

/// A type whose values can be stored in an Arrow column. In its methods, `None` is a null.
pub(crate) trait Column: Sized {
    fn data_type() -> DataType;
    fn to_array(items: &[Option<&Self>]) -> Result<ArrayRef>;
    fn from_array(array: &dyn Array) -> Result<Vec<Option<Self>>>;
    /// Appends the value's canonical bytes, over which a row's checksum runs.
    fn digest(&self, out: &mut Vec<u8>);
    /// The value that a null stands for, such as an empty list. `None` if the type has no such value.
    fn absent() -> Option<Self> {
        None
    }
    /// Whether this is the value that a null stands for. A struct's canonical bytes leave such a field out.
    fn is_absent(&self) -> bool {
        false
    }
}

/// Appends an 8-byte length and then `bytes`.
fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    (bytes.len() as i64).digest(out);
    out.extend_from_slice(bytes);
}

/// Implements [`Column`] for a type whose Arrow array is `array`. `store` turns one value into an item of that array,
/// `load` turns an array into an iterator of optional values, and `digest` appends the canonical bytes of the value
/// that `store` names.
macro_rules! scalar {
    (
        $type:ty,
        data_type: $data_type:expr,
        array: $builder:ty,
        store: |$item:ident| $to:expr,
        load: |$array:ident| $from:expr,
        digest: |$out:ident| $digest:expr,
    ) => {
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

scalar! {
    i64,
    data_type: DataType::Int64,
    array: Int64Array,
    store: |item| *item,
    load: |array| array.as_primitive::<Int64Type>().iter(),
    digest: |out| out.extend(item.to_le_bytes()),
}

scalar! {
    i32,
    data_type: DataType::Int32,
    array: Int32Array,
    store: |item| *item,
    load: |array| array.as_primitive::<Int32Type>().iter(),
    digest: |out| i64::from(*item).digest(out),
}

scalar! {
    u64,
    data_type: DataType::Int64,
    array: Int64Array,
    store: |item| *item as i64,
    load: |array| array.as_primitive::<Int64Type>().iter().map(|item| Some(item? as u64)),
    digest: |out| out.extend(item.to_le_bytes()),
}

scalar! {
    bool,
    data_type: DataType::Boolean,
    array: BooleanArray,
    store: |item| *item,
    load: |array| array.as_boolean().iter(),
    digest: |out| out.push(u8::from(*item)),
}

scalar! {
    String,
    data_type: DataType::Utf8,
    array: StringArray,
    store: |item| item.as_str(),
    load: |array| array.as_string::<i32>().iter().map(|item| item.map(str::to_owned)),
    digest: |out| put_sized(out, item.as_bytes()),
}

scalar! {
    Vec<u8>,
    data_type: DataType::Binary,
    array: BinaryArray,
    store: |item| &item[..],
    load: |array| array.as_binary::<i32>().iter().map(|item| item.map(<[u8]>::to_vec)),
    digest: |out| put_sized(out, item),
}

scalar! {
    [u8; 32],
    data_type: DataType::Binary,
    array: BinaryArray,
    store: |item| &item[..],
    load: |array| array.as_binary::<i32>().iter().map(|item| item?.try_into().ok()),
    digest: |out| put_sized(out, item),
}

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
        if let Some(item) = self {
            item.digest(out);
        }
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

/// Arrow's validity bitmap for `items`; `None` if no item is null.
pub(crate) fn nulls<T>(items: &[Option<T>]) -> Option<NullBuffer> {
    let nulls: NullBuffer = items.iter().map(Option::is_some).collect();
    (nulls.null_count() > 0).then_some(nulls)
}

/// The value, or what a null stands for. Fails if the field `name` may not be null.
pub(crate) fn required<T: Column>(value: Option<T>, name: &str) -> Result<T> {
    match value.or_else(T::absent) {
        Some(value) => Ok(value),
        None => fail!(Damaged, "a row has no valid {name}"),
    }
}

/// Splits the `values` of a list or map array into one collection for each row, at the array's `offsets`.
pub(crate) fn by_row<T, C: FromIterator<T>>(
    array: &dyn Array,
    offsets: &[i32],
    values: impl Iterator<Item = Result<T>>,
) -> Result<Vec<Option<C>>> {
    let mut values = values.skip(offsets.first().map_or(0, |&first| first as usize));
    let mut rows = Vec::with_capacity(array.len());
    for (row, span) in offsets.windows(2).enumerate() {
        let items: Result<C> = values.by_ref().take((span[1] - span[0]) as usize).collect();
        rows.push(if array.is_valid(row) { Some(items?) } else { None });
    }
    Ok(rows)
}

impl<T: Column> Column for Vec<T> {
    fn data_type() -> DataType {
        DataType::List(Arc::new(Field::new("element", T::data_type(), true)))
    }
    fn to_array(items: &[Option<&Self>]) -> Result<ArrayRef> {
        let offsets = OffsetBuffer::from_lengths(items.iter().map(|list| list.map_or(0, Vec::len)));
        let elements: Vec<Option<&T>> = items.iter().flatten().copied().flatten().map(Some).collect();
        let values = T::to_array(&elements)?;
        let field = Arc::new(Field::new("element", values.data_type().clone(), true));
        Ok(Arc::new(ListArray::try_new(field, offsets, values, nulls(items)).map_err(damaged)?))
    }
    fn from_array(array: &dyn Array) -> Result<Vec<Option<Self>>> {
        let Some(list) = array.as_list_opt::<i32>() else {
            fail!(Damaged, "a column of type {} should be a list", array.data_type())
        };
        let elements = T::from_array(list.values())?.into_iter().map(|item| required(item, "list element"));
        by_row(array, list.value_offsets(), elements)
    }
    fn digest(&self, out: &mut Vec<u8>) {
        (self.len() as i64).digest(out);
        for item in self {
            item.digest(out);
        }
    }
    fn absent() -> Option<Self> {
        Some(Vec::new())
    }
    fn is_absent(&self) -> bool {
        self.is_empty()
    }
}

/// Implements [`Column`] for a newtype, which is stored as the number inside it: `stored_as!(TensorId(i64))`.
macro_rules! stored_as {
    ($type:ident($inner:ty)) => {
        impl $crate::columnar::column::Column for $type {
            fn data_type() -> arrow::datatypes::DataType {
                <$inner>::data_type()
            }
            fn to_array(items: &[Option<&Self>]) -> ndlake_array::Result<arrow::array::ArrayRef> {
                <$inner>::to_array(&items.iter().map(|item| item.map(|item| &item.0)).collect::<Vec<_>>())
            }
            fn from_array(array: &dyn arrow::array::Array) -> ndlake_array::Result<Vec<Option<Self>>> {
                Ok(<$inner>::from_array(array)?.into_iter().map(|item| item.map($type)).collect())
            }
            fn digest(&self, out: &mut Vec<u8>) {
                self.0.digest(out)
            }
        }
    };
}
pub(crate) use stored_as;

/// The Arrow field for one field of a struct. The accessor is never called: it only gives the field's type.
pub(crate) fn field_of<S, T: Column>(name: &str, _: impl Fn(&S) -> &T) -> Field {
    Field::new(name, T::data_type(), true)
}

/// A struct array of the named `columns`, all nullable.
pub(crate) fn struct_of(columns: Vec<(&str, ArrayRef)>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
    let (fields, arrays): (Vec<_>, Vec<_>) =
        columns.into_iter().map(|(name, array)| (Field::new(name, array.data_type().clone(), true), array)).unzip();
    Ok(Arc::new(StructArray::try_new(fields.into(), arrays, nulls).map_err(damaged)?))
}

/// The values of one field of a struct array. There are none if the field is missing or all null.
pub(crate) fn field_values<T: Column>(array: &dyn Array, name: &str) -> Result<std::vec::IntoIter<Option<T>>> {
    let Some(array) = array.as_struct_opt() else {
        fail!(Damaged, "a column of type {} should be a struct", array.data_type())
    };
    let present = array.column_by_name(name).filter(|column| column.logical_null_count() < column.len());
    let values = match present {
        Some(column) => T::from_array(column)?,
        None => Vec::new(),
    };
    Ok(values.into_iter())
}

/// Implements [`Column`] for a struct, as in `columns!(struct Type { first, second: "columnName"; not_stored })`.
///
/// List the stored fields in order, each with its column's name if that differs. Fields after `;` are not stored, and
/// are read as their default. Generic parameters go in square brackets before `struct`. A field's position is part of
/// the canonical bytes, so the order must not change.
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

/// A batch with one row for each item and one column for each field that `keep` accepts.
pub(crate) fn to_batch<T: Column>(items: &[&T], keep: impl Fn(&str, &dyn Array) -> bool) -> Result<RecordBatch> {
    let array = T::to_array(&items.iter().copied().map(Some).collect::<Vec<_>>())?;
    let batch = RecordBatch::from(array.as_struct());
    let kept: Vec<usize> = (0..batch.num_columns())
        .filter(|&index| keep(batch.schema_ref().field(index).name(), batch.column(index)))
        .collect();
    batch.project(&kept).map_err(damaged)
}

/// One item for each row of `batch`.
pub(crate) fn from_batch<T: Column>(batch: RecordBatch) -> Result<Vec<T>> {
    Ok(T::from_array(&StructArray::from(batch))?.into_iter().flatten().collect())
}
