//! The values of a sparse row, in the narrowest Delta type that holds them exactly.

use ndlake_array::{DType, Kind, Result, fail};

use crate::chunk::page::Lists;

pub(crate) fn to_lists(dtype: DType, values: &[u8]) -> Lists {
    let mut lists = Lists::default();
    let part = dtype.component();
    if part.kind() != Kind::Float {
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
    for (_, bits) in numbers.iter().zip(values.chunks_exact(part.size())).filter(|(number, _)| number.is_nan()) {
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

pub(crate) fn from_lists(dtype: DType, lists: &Lists) -> Result<Vec<u8>> {
    let part = dtype.component();
    if part.kind() != Kind::Float {
        return Ok(dtype.narrow_i64s(&lists.ints));
    }
    if dtype == DType::Float64 && lists.floats.len() + lists.doubles.len() + lists.nan_bits.len() == 0 {
        let cells = Vec::from_iter(lists.ints.iter().map(|&number| (number as f64).to_le_bytes()));
        return Ok(cells.into_flattened());
    }
    let mut numbers: Vec<f64> = lists.ints.iter().map(|&number| number as f64).collect();
    numbers.extend(lists.floats.iter().map(|&number| f64::from(number)));
    numbers.extend_from_slice(&lists.doubles);
    let mut values = dtype.narrow_f64s(&numbers);
    if !values.len().is_multiple_of(dtype.size())
        || numbers.iter().filter(|number| number.is_nan()).count() != lists.nan_bits.len()
    {
        fail!(Damaged, "the value lists of a sparse row do not fit together");
    }
    let nans = numbers.iter().zip(values.chunks_exact_mut(part.size())).filter(|(number, _)| number.is_nan());
    for (bits, (_, cell)) in lists.nan_bits.iter().zip(nans) {
        cell.copy_from_slice(&bits.to_le_bytes()[..part.size()]);
    }
    Ok(values)
}
