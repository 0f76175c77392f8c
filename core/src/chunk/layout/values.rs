//! The values of a row as a list of the narrowest Delta type that holds them exactly.
//!
//! Floats go in `ints` if all are whole numbers, else in `floats` if all fit 32 bits, else in `doubles`. Every other
//! dtype goes in `ints`. A complex cell is two numbers. `nan_bits` keeps the bits of each NaN, which other engines may
//! rewrite.

use ndlake_array::{DType, Kind, Result, fail};

use crate::chunk::page::Lists;

/// Lists the cells whose bytes are `values`.
pub(crate) fn to_lists(dtype: DType, values: &[u8]) -> Lists {
    let mut lists = Lists::default();
    let component = dtype.component();
    if component.kind() != Kind::Float {
        lists.ints = dtype.to_i64s(values);
        return lists;
    }

    let numbers = dtype.to_f64s(values);
    let is_whole =
        |number: &f64| number.abs() <= 2f64.powi(53) && (*number as i64 as f64).to_bits() == number.to_bits();
    if numbers.iter().all(is_whole) {
        lists.ints = numbers.into_iter().map(|number| number as i64).collect();
        return lists;
    }

    for (_, bits) in numbers.iter().zip(values.chunks_exact(component.size())).filter(|(number, _)| number.is_nan()) {
        let mut wide = [0; 8];
        wide[..bits.len()].copy_from_slice(bits);
        lists.nan_bits.push(i64::from_le_bytes(wide));
    }

    if numbers.iter().all(|&number| number.is_nan() || f64::from(number as f32) == number) {
        lists.floats = numbers.iter().map(|&number| number as f32).collect();
    } else {
        lists.doubles = numbers;
    }
    lists
}

/// The inverse of [`to_lists`].
pub(crate) fn from_lists(dtype: DType, lists: &Lists) -> Result<Vec<u8>> {
    let component = dtype.component();
    if component.kind() != Kind::Float {
        return Ok(dtype.narrow_i64s(&lists.ints));
    }

    // A fast path for doubles that are all whole numbers.
    if dtype == DType::Float64 && lists.floats.len() + lists.doubles.len() + lists.nan_bits.len() == 0 {
        let cells = Vec::from_iter(lists.ints.iter().map(|&number| (number as f64).to_le_bytes()));
        return Ok(cells.into_flattened());
    }

    let mut numbers: Vec<f64> = lists.ints.iter().map(|&number| number as f64).collect();
    numbers.extend(lists.floats.iter().map(|&number| f64::from(number)));
    numbers.extend_from_slice(&lists.doubles);
    let mut values = dtype.narrow_f64s(&numbers);
    let nan_count = numbers.iter().filter(|number| number.is_nan()).count();
    if !values.len().is_multiple_of(dtype.size()) || nan_count != lists.nan_bits.len() {
        fail!(Damaged, "the value lists of a sparse row do not fit together");
    }

    let nans = numbers.iter().zip(values.chunks_exact_mut(component.size())).filter(|(number, _)| number.is_nan());
    for (bits, (_, cell)) in lists.nan_bits.iter().zip(nans) {
        cell.copy_from_slice(&bits.to_le_bytes()[..component.size()]);
    }
    Ok(values)
}
