//! The codecs of dense rows that SQL can read: `values` lists all cells, and `updates` those that differ from the base.
//!
//! Spark 3.5 reads floats only in Parquet's plain encoding, in which they hardly compress. So floats that are all small
//! multiples of one power of two, the *unit*, are listed as those multiples, which Parquet packs by their differences.
//! The multiples are then in `ints`, and the unit is the one item of `doubles`.

use ndlake_array::kernels::vectorised;
use ndlake_array::{DType, Kind, Region, Result, fail};

use crate::chunk::codec::contract::{Change, ChunkCodec, ChunkOf, CopyCells};
use crate::chunk::content::Content;
use crate::chunk::layout::values;
use crate::chunk::page::{Form, Lists, Payload};

/// From this percentage of changed numbers on, a row is stored whole. A complex cell counts as two numbers.
const MAX_CHANGED_PERCENT: usize = 80;

pub(super) struct Values;
pub(super) struct Updates;

/// The binary digits that some doubles use, as biased exponents.
struct DigitRange {
    /// The exponent of the lowest set bit of any number; `i32::MAX` if all are zero.
    lowest: i32,
    /// The exponent of the largest number.
    highest: i32,
    /// Whether any number is infinite, NaN, subnormal or -0.0.
    has_special: bool,
}

impl DigitRange {
    #[inline(always)]
    fn of(numbers: &[f64]) -> Self {
        let mut lowest = i32::MAX;
        let mut highest = 0i32;
        let mut has_special = false;
        for number in numbers {
            let bits = number.to_bits();
            let exponent = (bits >> 52 & 0x7ff) as i32;
            let last = if bits == 0 { i32::MAX } else { exponent + (bits | 1 << 52).trailing_zeros() as i32 - 52 };
            lowest = lowest.min(last);
            highest = highest.max(exponent);
            has_special |= exponent == 0x7ff || exponent == 0 && bits != 0;
        }
        DigitRange { lowest, highest, has_special }
    }
}

/// The cells as multiples of a unit; `None` unless they are floats whose multiples take fewer bits than they do.
fn as_multiples(dtype: DType, cells: &[u8]) -> Option<Lists> {
    if dtype.component().kind() != Kind::Float {
        return None;
    }

    let numbers = dtype.to_f64s(cells);
    let DigitRange { lowest, highest, has_special } = vectorised(
        #[inline(always)]
        || DigitRange::of(&numbers),
    );
    let max_bits = (8 * dtype.component().size() as i32 - 4).min(52);
    // With `lowest` in this range, both the unit and its inverse are normal doubles.
    if has_special || !(1..2046).contains(&lowest) || highest - lowest > max_bits {
        return None;
    }

    let unit = f64::from_bits((lowest as u64) << 52);
    let per_unit = unit.recip();
    let ints = numbers.into_iter().map(|number| (number * per_unit) as i64).collect();
    Some(Lists { ints, doubles: vec![unit], ..Lists::default() })
}

fn to_lists(dtype: DType, cells: &[u8]) -> Lists {
    as_multiples(dtype, cells).unwrap_or_else(|| values::to_lists(dtype, cells))
}

/// The unit, if the lists hold multiples of one.
fn unit_of(dtype: DType, lists: &Lists) -> Option<f64> {
    let has_multiples = dtype.component().kind() == Kind::Float && !lists.ints.is_empty();
    if has_multiples { lists.doubles.first().copied() } else { None }
}

/// Fills `out` with floats of the dtype `component`, which are the leading `multiples` times `unit`.
fn multiply(component: DType, multiples: &[i64], unit: f64, out: &mut [u8]) {
    if component == DType::Float32 {
        // `as_multiples` keeps the multiples of a 32-bit float below 2^29, so they fit an `i32`.
        let cells = out.as_chunks_mut().0.iter_mut().zip(multiples);
        return vectorised(
            #[inline(always)]
            || cells.for_each(|(cell, &multiple)| *cell = ((multiple as i32 as f64 * unit) as f32).to_le_bytes()),
        );
    }
    let numbers =
        Vec::from_iter(multiples.iter().take(out.len() / component.size()).map(|&multiple| multiple as f64 * unit));
    out.copy_from_slice(&component.narrow_f64s(&numbers));
}

/// The bytes of the `count` cells that the lists must hold.
fn from_lists(dtype: DType, lists: &Lists, count: usize) -> Result<Vec<u8>> {
    let cells = match unit_of(dtype, lists) {
        Some(unit) => {
            let mut cells = vec![0; lists.ints.len() * dtype.component().size()];
            multiply(dtype.component(), &lists.ints, unit, &mut cells);
            cells
        }
        None => values::from_lists(dtype, lists)?,
    };
    if cells.len() != count * dtype.size() {
        fail!(Damaged, "a row lists another number of values than it has cells");
    }
    Ok(cells)
}

impl ChunkCodec for Values {
    fn name(&self) -> &'static str {
        "values"
    }

    fn form(&self) -> Form {
        Form::Lists
    }

    fn is_open(&self) -> bool {
        true
    }

    fn encode(&self, chunk: ChunkOf<'_>, content: &Content) -> Result<Option<Payload>> {
        let Content::Dense { cells, .. } = content else { return Ok(None) };
        Ok(Some(Payload::Lists(to_lists(chunk.spec.dtype, cells))))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, _: Option<Content>) -> Result<Content> {
        let cells = from_lists(chunk.spec.dtype, payload.lists()?, Region::whole(extent).volume() as usize)?;
        Ok(Content::Dense { extent: extent.to_vec(), cells })
    }

    fn decode_parts(
        &self,
        dtype: DType,
        count: usize,
        payload: &Payload,
        take: &mut dyn FnMut(CopyCells<'_>),
    ) -> Result<bool> {
        let lists = payload.lists()?;
        let component = dtype.component();
        let numbers_per_cell = dtype.size() / component.size();
        let Some(unit) = unit_of(dtype, lists) else { return Ok(false) };
        if lists.ints.len() != count * numbers_per_cell {
            return Ok(false);
        }

        take(&|first, cells| multiply(component, &lists.ints[first * numbers_per_cell..], unit, cells));
        Ok(true)
    }
}

impl ChunkCodec for Updates {
    fn name(&self) -> &'static str {
        "updates"
    }

    fn form(&self) -> Form {
        Form::Lists
    }

    fn is_open(&self) -> bool {
        true
    }

    fn is_delta(&self) -> bool {
        true
    }

    /// Cells beyond the base's extent are always listed, even if they are fill. Other engines take a cell from the last
    /// row of a chain that lists it, and would otherwise find a value that was cropped away earlier.
    fn encode_delta(&self, chunk: ChunkOf<'_>, change: &Change<'_>) -> Result<Option<Payload>> {
        let Some((old, new)) = change.dense() else { return Ok(None) };
        let Content::Dense { extent, .. } = change.content else { return Ok(None) };
        if change.changed_percent >= MAX_CHANGED_PERCENT {
            return Ok(None);
        }

        let region = Region::whole(extent);
        let size = chunk.spec.dtype.size();
        let mut point = extent.clone();
        let mut is_beyond = |offset| {
            region.point_at(offset, &mut point);
            point.iter().zip(change.base_extent).any(|(at, len)| at >= len)
        };

        let mut offsets = Vec::new();
        let mut cells = Vec::new();
        let is_resized = extent != change.base_extent;
        for (offset, (old, new)) in (0..).zip(old.chunks_exact(size).zip(new.chunks_exact(size))) {
            if old != new || is_resized && is_beyond(offset) {
                offsets.push(offset as i64);
                cells.extend_from_slice(new);
            }
        }
        Ok(Some(Payload::Lists(Lists { offsets, ..to_lists(chunk.spec.dtype, &cells) })))
    }

    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        let Some(base) = base else { fail!(Damaged, "a delta has no base") };
        let lists = payload.lists()?;
        let size = chunk.spec.dtype.size();
        let mut cells = base.into_dense(extent, chunk.spec)?;
        let values = from_lists(chunk.spec.dtype, lists, lists.offsets.len())?;

        for (&offset, value) in lists.offsets.iter().zip(values.chunks_exact(size)) {
            let Some(cell) = cells.chunks_exact_mut(size).nth(offset as usize) else {
                fail!(Damaged, "an update lies outside its chunk")
            };
            cell.copy_from_slice(value);
        }
        Ok(Content::Dense { extent: extent.to_vec(), cells })
    }
}
