//! Rows as the bytes that cross JNI, in both directions. Spark's releases bring different versions of Arrow, so the
//! connector uses none.
//!
//! The bytes begin with the number of rows, in 8 bytes. Each column follows as [sections](crate::sections), which are
//! Arrow's buffers. The first has a bit for each row that is not NULL, and is empty if none is NULL. Then come:
//!
//! | type | sections |
//! |---|---|
//! | numbers and times | the values; 16 bytes for each decimal |
//! | Boolean | a bit for each value |
//! | text and bytes | offsets of 4 bytes that begin with 0, and the bytes |
//! | list | such offsets, and then the sections of the items |
//! | struct | the sections of each field |

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, NullArray, make_array};
use arrow::buffer::Buffer;
use arrow::datatypes::DataType;
use ndlake_core::{Error, Result, fail};

use crate::sections::{Sections, padding};

/// Bytes in pieces, so that each is copied only once on its way to Java.
pub type Pieces = Vec<Buffer>;

fn put(pieces: &mut Pieces, section: Buffer) {
    let zeros = Buffer::from(padding(section.len()));
    pieces.extend([Buffer::from(&(section.len() as u64).to_le_bytes()), section, zeros]);
}

/// Adds offsets that begin with 0. Returns where the items begin, and how many there are.
fn put_offsets(pieces: &mut Pieces, data: &ArrayData) -> (usize, usize) {
    let offsets = &data.buffer::<i32>(0)[..=data.len()];
    put(pieces, offsets.iter().map(|offset| offset - offsets[0]).collect());
    (offsets[0] as usize, (offsets[data.len()] - offsets[0]) as usize)
}

fn put_column(pieces: &mut Pieces, column: &ArrayRef) -> Result<()> {
    let known = column.nulls().filter(|nulls| nulls.null_count() > 0);
    put(pieces, known.map(|known| known.inner().sliced()).unwrap_or_default());
    let data = column.to_data();
    match (column.data_type(), column.data_type().primitive_width()) {
        (_, Some(width)) => put(pieces, data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width)),
        (DataType::Boolean, _) => put(pieces, column.as_boolean().values().sliced()),
        (DataType::Utf8 | DataType::Binary, _) => {
            let (start, len) = put_offsets(pieces, &data);
            put(pieces, data.buffers()[1].slice_with_length(start, len));
        }
        (DataType::List(_), _) => {
            let (start, len) = put_offsets(pieces, &data);
            put_column(pieces, &column.as_list::<i32>().values().slice(start, len))?;
        }
        (DataType::Struct(_), _) => {
            column.as_struct().columns().iter().try_for_each(|field| put_column(pieces, field))?
        }
        (other, _) => fail!(Unsupported, "Spark has no type for {other}"),
    }
    Ok(())
}

/// The bytes for some rows, whose columns have Spark's types.
pub(super) fn encoded(rows: usize, columns: &[ArrayRef]) -> Result<Pieces> {
    let mut pieces = vec![Buffer::from(&(rows as u64).to_le_bytes())];
    columns.iter().try_for_each(|column| put_column(&mut pieces, column))?;
    Ok(pieces)
}

/// The number of sections that a column of a type has.
pub(super) fn section_count(data_type: &DataType) -> usize {
    match data_type {
        DataType::Null => 1,
        DataType::Utf8 | DataType::Binary => 3,
        DataType::List(item) => 2 + section_count(item.data_type()),
        DataType::Struct(fields) => 1 + fields.iter().map(|field| section_count(field.data_type())).sum::<usize>(),
        _ => 2,
    }
}

/// Takes the sections of one column.
pub(super) fn take_column(sections: &mut Sections<'_>, data_type: &DataType, rows: usize) -> Result<ArrayRef> {
    let known = Some(sections.take()?).filter(|bits| !bits.is_empty()).map(Buffer::from);
    let mut data = ArrayData::builder(data_type.clone()).len(rows).null_bit_buffer(known);
    match data_type {
        DataType::Null => return Ok(std::sync::Arc::new(NullArray::new(rows))),
        DataType::List(item) => {
            let offsets = sections.take()?;
            let items = offsets.last_chunk().map_or(0, |end| u32::from_le_bytes(*end));
            let items = take_column(sections, item.data_type(), items as usize)?;
            data = data.add_buffer(offsets.into()).add_child_data(items.into_data());
        }
        DataType::Struct(fields) => {
            for field in fields {
                data = data.add_child_data(take_column(sections, field.data_type(), rows)?.into_data());
            }
        }
        _ => {
            for _ in 1..section_count(data_type) {
                data = data.add_buffer(sections.take()?.into());
            }
        }
    }
    data.build().map(make_array).map_err(Error::invalid)
}

#[test]
fn slices_of_columns_come_back_as_they_were() {
    use std::sync::Arc;

    use arrow::array::{BooleanArray, Decimal128Array, ListArray, StringArray, StructArray};
    use arrow::datatypes::Int16Type;

    let some = |row: i16| (row % 3 != 1).then_some(row);
    let texts: ArrayRef = Arc::new(StringArray::from_iter((0..20).map(|row| Some("é".repeat(some(row)? as usize)))));
    let columns: [ArrayRef; 5] = [
        Arc::new(BooleanArray::from_iter((0..20).map(|row| Some(some(row)? % 2 == 0)))),
        Arc::new(Decimal128Array::from_iter((0..20).map(|row| Some(i128::from(some(row)?) << 70)))),
        Arc::new(ListArray::from_iter_primitive::<Int16Type, _, _>((0..20).map(|row| Some((0..some(row)?).map(some))))),
        Arc::new(StructArray::try_from(vec![("text", texts.clone())]).unwrap()),
        texts,
    ];
    for (start, rows) in [(0, 20), (3, 11), (9, 0)] {
        let sliced = columns.each_ref().map(|column| column.slice(start, rows));
        let bytes = Vec::from_iter(encoded(rows, &sliced).unwrap().iter().flat_map(|piece| piece.iter().copied()));
        let mut sections = Sections(&bytes);
        assert_eq!(sections.number().unwrap(), rows as u64);
        for column in sliced {
            assert_eq!(*take_column(&mut sections, column.data_type(), rows).unwrap(), *column);
        }
        assert!(sections.0.is_empty());
    }
}
