//! FROSTT `.tns`: a line of coordinates and a value for each cell, with or without a header.

use ndlake_core::{DType, Result, Setting, fail};

use crate::source::blob::Blob;
use crate::source::input::{Batcher, Input, InputTensor, ReadOptions};
use crate::text::dialect::{Dialect, Tabs};
use crate::text::fields::{Records, encode};

#[derive(Clone, Default)]
struct Header {
    rank: usize,
    shape: Option<Vec<u64>>,
    count: Option<u64>,
    /// The line of the first cell.
    first: u64,
}

/// Knows a rank line and a shape line, with the number of cells beside the rank or after the shape.
fn read_header(mut rows: Records) -> Result<Header> {
    if rows.skip_titles()?.is_none() {
        return Ok(Header::default());
    }
    let bare = Header { rank: rows.len() - 1, first: rows.lines.number, ..Header::default() };
    let top = rows.wholes();
    let (rank, count) = match top.as_deref() {
        Ok(&[rank]) => (rank as usize, None),
        Ok(&[rank, count]) if rank > 1 => (rank as usize, Some(count)),
        Err(error) if bare.rank == 0 => return Err(error.clone()),
        _ => return Ok(bare),
    };
    let shape = (rows.advance()? && rows.len() == rank).then(|| rows.wholes());
    let after_shape = rows.lines.number + 1;
    let has_more = rows.advance()?;
    match shape {
        // Two numbers may as well be the first cell of a vector.
        _ if count.is_some() && !(shape.is_some() && has_more && rows.len() == rank + 1) => Ok(bare),
        None => fail!(BadFile, "line {}: the rank {rank} must be followed by a line with {rank} lengths", bare.first),
        Some(shape) if has_more && rows.len() == 1 => {
            Ok(Header { rank, shape: Some(shape?), count: Some(rows.wholes()?[0]), first: rows.lines.number + 1 })
        }
        Some(shape) => Ok(Header { rank, shape: Some(shape?), count, first: after_shape }),
    }
}

pub(crate) fn open(blob: &Blob, start: &[String], options: &ReadOptions) -> Result<Input> {
    let dialect = Dialect::of_numbers(start, options.decimal_comma, Tabs::AreSpace);
    // Our exports say in comments what the format has no place for.
    let noted =
        |key: &str| start.iter().find_map(|line| line.strip_prefix("# ")?.strip_prefix(key)?.strip_prefix(": "));
    let noted_shape: Option<Vec<u64>> =
        noted("shape").and_then(|shape| shape.split_whitespace().map(|len| len.parse().ok()).collect());
    let dtype = options.dtype.or(noted("dtype").and_then(|dtype| dtype.trim().parse().ok())).unwrap_or(DType::Float64);
    let Header { rank, shape, count, first } = read_header(Records::new(blob, &dialect))?;
    let shape = shape.or(noted_shape.filter(|shape| rank == 0 || shape.len() == rank));
    let rank = shape.as_ref().map_or(rank, Vec::len);
    if rank == 0 {
        fail!(BadFile, "there are no cells in it");
    }
    let mut warnings = Vec::new();
    let mut zero_at = None;
    if options.index_base.is_none() {
        Records::new(blob, &dialect).each(first, |row| {
            if zero_at.is_none()
                && (0..rank)
                    .any(|axis| row.field(axis).starts_with('0') && row.whole(axis).is_ok_and(|index| index == 0))
            {
                zero_at = Some(row.lines.number);
            }
            Ok(())
        })?;
        warnings.extend(zero_at.map(|line| {
            format!("line {line} has the index 0, so indices were taken to count from 0; an index base would settle it")
        }));
    }
    let blob = blob.clone();
    let base = options.index_base.unwrap_or(zero_at.is_none().into());
    let bounds = shape.clone();
    let stream = move |out: &mut Batcher<'_>| {
        let mut point = vec![0; rank];
        let mut cell = Vec::new();
        let mut found = 0;
        Records::new(&blob, &dialect).each(if first == 0 { u64::MAX } else { first }, |row| {
            found += 1;
            row.expect(rank + 1).and_then(|()| row.point(base, bounds.as_deref(), &mut point))?;
            out.push(&point, encode(dtype, row.number(rank)?, &mut cell)?)
        })?;
        match count {
            Some(count) if count != found => {
                fail!(BadFile, "the header announces {count} cells, but the file has {found}")
            }
            _ => Ok(()),
        }
    };
    let settings = zero_at.map(|_| Setting::IndexBase).into_iter().collect();
    Ok(Input { warnings, settings, ..Input::of(InputTensor::sparse(dtype, rank, shape, stream)?) })
}
