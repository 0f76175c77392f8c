//! Reading FROSTT's `.tns`: a line of coordinates and a value for each cell, with or without a header.
//!
//! *Titles* are any lines of text before the first row of numbers.

use ndlake_core::{DType, Result, Setting, fail};

use crate::source::blob::Blob;
use crate::source::input::{Batcher, Input, InputTensor, ReadOptions};
use crate::text::dialect::{Dialect, Tabs};
use crate::text::fields::{Records, encode};

/// What the first lines of a file say. The rank is 0 if the file has no lines of numbers.
#[derive(Clone, Default)]
struct Header {
    rank: usize,
    shape: Option<Vec<u64>>,
    /// The number of cells, if the header states it.
    count: Option<u64>,
    /// The number of the line with the first cell, or 0 if the file has no lines of numbers.
    first: u64,
}

/// Reads the optional header: a line with the rank, and a line with the shape. The number of cells may stand beside the
/// rank, or on a line after the shape. Without a header, the rank follows from the first cell.
fn read_header(mut rows: Records) -> Result<Header> {
    if rows.skip_titles()?.is_none() {
        return Ok(Header::default());
    }
    let bare = Header { rank: rows.len() - 1, first: rows.lines.number, ..Header::default() };
    let top = rows.whole_numbers();
    let (rank, count) = match top.as_deref() {
        Ok(&[rank]) => (rank as usize, None),
        Ok(&[rank, count]) if rank > 1 => (rank as usize, Some(count)),
        Err(error) if bare.rank == 0 => return Err(error.clone()),
        _ => return Ok(bare),
    };

    let has_shape = rows.advance()? && rows.len() == rank;
    let shape = has_shape.then(|| rows.whole_numbers());
    let after_shape = rows.lines.number + 1;
    let has_more = rows.advance()?;
    match shape {
        // Two numbers may as well be the first cell of a vector.
        _ if count.is_some() && !(shape.is_some() && has_more && rows.len() == rank + 1) => Ok(bare),
        None => fail!(BadFile, "line {}: the rank {rank} must be followed by a line with {rank} lengths", bare.first),
        Some(shape) if has_more && rows.len() == 1 => Ok(Header {
            rank,
            shape: Some(shape?),
            count: Some(rows.whole_numbers()?[0]),
            first: rows.lines.number + 1,
        }),
        Some(shape) => Ok(Header { rank, shape: Some(shape?), count, first: after_shape }),
    }
}

/// The number of the first line, from line `first` on, in which an index is 0.
fn first_zero_index(blob: &Blob, dialect: &Dialect, first: u64, rank: usize) -> Result<Option<u64>> {
    let mut zero_at = None;
    Records::new(blob, dialect).for_each_row(first, |row| {
        if zero_at.is_none()
            && (0..rank)
                .any(|axis| row.field(axis).starts_with('0') && row.whole_number(axis).is_ok_and(|index| index == 0))
        {
            zero_at = Some(row.lines.number);
        }
        Ok(())
    })?;
    Ok(zero_at)
}

/// Opens a file as a stream of its cells. `start` holds the first lines of the file.
pub(crate) fn open(blob: &Blob, start: &[String], options: &ReadOptions) -> Result<Input> {
    let dialect = Dialect::of_numbers(start, options.decimal_comma, Tabs::AreSpace);
    // ndlake's exports state the shape and the dtype in comments.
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

    // Indices count from 1, unless the user says otherwise or one of them is 0.
    let zero_at = if options.index_base.is_none() { first_zero_index(blob, &dialect, first, rank)? } else { None };
    let base = options.index_base.unwrap_or(if zero_at.is_some() { 0 } else { 1 });
    let mut warnings = Vec::new();
    if let Some(line) = zero_at {
        warnings.push(format!(
            "line {line} has the index 0, so indices were taken to count from 0; an index base would settle it"
        ));
    }

    let blob = blob.clone();
    let bounds = shape.clone();
    let stream = move |out: &mut Batcher<'_>| {
        let mut point = vec![0; rank];
        let mut cell = Vec::new();
        let mut found = 0;
        Records::new(&blob, &dialect).for_each_row(if first == 0 { u64::MAX } else { first }, |row| {
            found += 1;
            row.check_len(rank + 1)?;
            row.point(base, bounds.as_deref(), &mut point)?;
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
