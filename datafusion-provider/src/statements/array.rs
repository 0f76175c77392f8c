//! Gathers a query's result into one array in memory. The last column has the values, and the *key* columns before it
//! say where each goes.

use datafusion::dataframe::DataFrame;
use ndlake_array::limits::byte_size;
use ndlake_array::volume;
use ndlake_core::{DType, Region, fail};

use super::axes::Key;
use super::cells::{Packing, RowCells};
use super::outcome::Outcome;
use super::shape::ResultShape;
use crate::error::LakeResult;
use crate::runtime::read_apart;

/// The cells of a result, in C order.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ResultArray {
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub cells: Vec<u8>,
}

impl ResultArray {
    fn zeros(dtype: DType, shape: Vec<u64>) -> LakeResult<ResultArray> {
        let Ok(cells) = bytemuck::allocation::try_zeroed_vec(byte_size(&shape, dtype.size())?) else {
            fail!(Limit, "an array of shape {shape:?} does not fit in memory; select less")
        };
        Ok(ResultArray { dtype, shape, cells })
    }

    /// Copies each row's value into its cell, and refuses two rows for one cell.
    fn scatter(&mut self, rows: &RowCells<'_>) -> LakeResult<()> {
        let size = self.dtype.size();
        let mut is_set = vec![0u64; (self.cells.len() / size).div_ceil(64)];
        rows.outcome.rows(0, &mut |keys, values| {
            let mut places = vec![0; values.len()];
            for ((key, column), &len) in rows.keys.iter().zip(keys).zip(&self.shape) {
                for (place, &step) in places.iter_mut().zip(key.steps(column)?.values()) {
                    *place = *place * len as usize + step as usize;
                }
            }
            for (place, cell) in places.into_iter().zip(rows.packing.cells(values)?.chunks_exact(size)) {
                if is_set[place / 64] >> (place % 64) & 1 == 1 {
                    fail!(Query, "two rows have the same coordinates, so the result is no array; select every dimension, or group by them");
                }
                is_set[place / 64] |= 1 << (place % 64);
                self.cells[place * size..][..size].copy_from_slice(cell);
            }
            Ok(())
        })
    }
}

/// Decides at which position along its axis each value of each key column goes. Returns the length of each axis.
fn lay_out_axes(result: &ResultShape, keys: &mut [Key]) -> LakeResult<Vec<u64>> {
    let mut lengths = Vec::new();
    for (column, key) in keys.iter_mut().enumerate() {
        let length = match (key, result.origins[column].length) {
            (Key::Indices { .. }, Some(length)) => length,
            (Key::Indices { span, first }, None) => {
                *first = span.start;
                span.end.abs_diff(span.start)
            }
            (key, _) => result.order(column, key)?.map_or(0, |ordered| ordered.labels.len() as u64),
        };
        lengths.push(length);
    }
    Ok(lengths)
}

fn gather(result: &ResultShape, outcome: &Outcome) -> LakeResult<ResultArray> {
    let mut keys = result.keys(outcome)?;
    let shape = lay_out_axes(result, &mut keys)?;
    // A gap is a cell for which the result has no row.
    let has_gaps = !shape.is_empty() && outcome.count < volume(&shape);
    let (dtype, fill) = result.dtype_and_fill(0, outcome, has_gaps)?;
    if dtype.is_text() {
        fail!(Query, "an array has cells of one size, and the last column is text");
    }

    let axes = Vec::from_iter(0..keys.len());
    let rows = RowCells { outcome, keys: &keys, axes: &axes, value: 0, packing: Packing::Plain(dtype) };
    if keys.is_empty() && outcome.count != 1 {
        let mut cells = Vec::new();
        outcome.rows(0, &mut |_, values| {
            cells.extend(rows.packing.cells(values)?);
            Ok(())
        })?;
        return Ok(ResultArray { dtype, shape: vec![outcome.count], cells });
    }

    let mut array = ResultArray::zeros(dtype, shape)?;
    let whole = Region::whole(&array.shape);
    match rows.as_dense()?.filter(|(region, _)| *region == whole) {
        Some((_, cells)) => cells.read_into(&whole, &mut array.cells)?,
        None => {
            if has_gaps && fill.iter().any(|&byte| byte != 0) {
                ndlake_array::lanes::fill_cells(&mut array.cells, &fill);
            }
            array.scatter(&rows)?;
        }
    }
    Ok(array)
}

/// The last column as an array over the other columns.
///
/// An axis of indices runs from the least index to the greatest, or is whole if it is a sparse tensor's and has no
/// filter. An axis of labels has a step for each distinct label. NULL becomes NaN, and so does a cell without a row,
/// unless such a cell counts as 0. A result with a single column gives its rows, or its one value.
pub async fn to_array(query: DataFrame) -> LakeResult<ResultArray> {
    let result = ResultShape::of(query.logical_plan())?;
    result.check_one_variable()?;
    let outcome = Outcome::of(query, result.rank()).await?;
    read_apart(move || gather(&result, &outcome)).await
}
