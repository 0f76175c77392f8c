//! CSV and its kin: a dense matrix, or a list of coordinates and values.

use ndlake_core::{DType, Result, Scalar, fail};

use super::fields::{Dialect, Records, encode, value_column};
use crate::blob::{Blob, Scratch};
use crate::input::{Batcher, InputTensor, ReadOptions};
use crate::raw::RawArray;

/// The narrowest of bool, int64, uint64 and float64 for the fields from `column` on.
fn infer_dtype(rows: Records, first: u64, column: usize) -> Result<DType> {
    let (mut is_bool, mut is_whole, mut low, mut high) = (true, true, 0, 0);
    rows.each(first, |row| {
        for index in column..row.len() {
            is_bool &= row.field(index).starts_with(['t', 'T', 'f', 'F']);
            match row.number(index).map_err(|error| error.about(format_args!("column {}", index + 1)))? {
                Scalar::Int(value) => (low, high) = (value.min(low), value.max(high)),
                _ => is_whole = false,
            }
        }
        Ok(())
    })?;
    let holds = |dtype: &DType| {
        is_whole && [low, high].iter().all(|&value| dtype.encode(Scalar::Int(value), &mut Vec::new()).is_ok())
    };
    Ok([DType::Bool, DType::Int64, DType::UInt64][usize::from(!is_bool)..]
        .iter()
        .copied()
        .find(holds)
        .unwrap_or(DType::Float64))
}

pub(super) fn open(blob: &Blob, start: &[String], options: &ReadOptions) -> Result<InputTensor> {
    let dialect = Dialect::sniff(start, options, true);
    let mut rows = Records::new(blob, &dialect);
    let Some(mut header) = rows.skip_titles()? else {
        fail!(Invalid, "the format is not recognised, and no line is a row of numbers")
    };
    let (width, mut first) = (rows.len(), rows.lines.number);
    if options.header && header.len() != width {
        (header, first) = (rows.names(), first + 1);
    } else if rows.field(0).is_empty() {
        fail!(Invalid, "line {first} begins with an empty field; if it is a header, pass --header");
    }
    let value_at = value_column(&header).filter(|_| options.coordinates.is_none());
    if value_at.is_some() && header.len() != width {
        fail!(Invalid, "line {first} has {width} fields, but the header has {}", header.len());
    } else if value_at.is_some_and(|column| column + 1 != width) {
        fail!(Invalid, "a list of cells needs its value column last; to read a matrix, pass --coordinates=false");
    }
    let (header, names_value) = (Some(header).filter(|header| header.len() == width), value_at.is_some());
    let rank = if options.coordinates.unwrap_or(names_value) { width - 1 } else { 0 };
    let dtype = options.dtype.map_or_else(|| infer_dtype(Records::new(blob, &dialect), first, rank), Ok)?;
    if rank > 0 {
        let (blob, base) = (blob.clone(), options.index_base.unwrap_or(0));
        let stream = move |out: &mut Batcher<'_>| {
            let (mut point, mut cell) = (vec![0; rank], Vec::new());
            Records::new(&blob, &dialect).each(first, |row| {
                row.expect(width).and_then(|()| row.point(base, None, &mut point))?;
                out.push(&point, encode(dtype, row.number(rank)?, &mut cell)?)
            })
        };
        let mut tensor = InputTensor::sparse(dtype, rank, None, stream)?;
        tensor.options.dims =
            header.map(|header| header[..rank].to_vec()).filter(|dims| !dims.contains(&String::new()));
        return Ok(tensor);
    }
    let (mut scratch, mut cells, mut height) = (Scratch::new()?, Vec::new(), 0);
    Records::new(blob, &dialect).each(first, |row| {
        row.expect(width)
            .and_then(|()| (0..width).try_for_each(|index| dtype.encode(row.number(index)?, &mut cells)))?;
        height += 1;
        if cells.len() >= 1 << 20 { scratch.write(&std::mem::take(&mut cells)) } else { Ok(()) }
    })?;
    scratch.write(&cells)?;
    let mut tensor = InputTensor::dense(None, RawArray::new(&scratch.finish(), 0, dtype, vec![height, width as u64])?)?;
    tensor.options.attributes = header.map(|header| [("columns".to_owned(), header.into())].into_iter().collect());
    Ok(tensor)
}
