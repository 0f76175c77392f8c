//! A slice as a list of cells, for the formats that write one row for each: CSV, `.tns`, Matrix Market and Parquet.

use std::fmt::Write as _;

use ndlake_core::{Cells, DType, DenseSource, Result, Scalar, Slice, Source, slabs};

use super::output::{Output, slab_cells};

type Sink<'a> = &'a mut dyn FnMut(&Cells) -> Result<()>;

/// Whether the slice is of a sparse tensor whose fill value is zero, so that a list of its stored cells loses nothing.
pub(crate) fn has_implicit_zeros(slice: &Slice) -> bool {
    let spec = slice.tensor().spec();
    spec.layout.is_sparse() && spec.fill.iter().all(|&byte| byte == 0)
}

/// Whether an `.npz` file of these slices is one sparse matrix of SciPy, and not a dense array for each slice.
pub(crate) fn is_scipy_matrix(slices: &[(String, Slice)]) -> bool {
    matches!(slices, [(_, only)] if has_implicit_zeros(only) && !only.shape().is_empty())
}

/// Gives `sink` the cells that are not zero.
pub(crate) fn non_zero(slice: &Slice, sink: Sink<'_>) -> Result<()> {
    let zero = vec![0; slice.dtype().size()];
    let source = if slice.tensor().spec().fill == zero { Source::Sparse(slice) } else { Source::Dense(slice) };
    source.stream(&zero, sink)
}

/// Gives `sink` the cells that are not zero if the slice has implicit zeros, and else every cell.
pub(crate) fn listed(slice: &Slice, sink: Sink<'_>) -> Result<()> {
    const BATCH: usize = 1 << 16;
    if has_implicit_zeros(slice) {
        return non_zero(slice, sink);
    }

    let dtype = slice.dtype();
    let mut point = vec![0; slice.shape().len()];
    for slab in slabs(slice.shape(), slab_cells(slice)) {
        let mut cells = Cells::new(dtype, point.len());
        for (index, value) in (0..).zip(dtype.split(&slice.read(&slab)?.into_bytes()?)) {
            slab.point_at(index, &mut point);
            cells.push(&point, value);
            if cells.len() == BATCH || index + 1 == slab.volume() {
                sink(&cells)?;
                cells.clear();
            }
        }
    }
    Ok(())
}

/// A name for each axis of the slice. An axis that the selection has added is called `new` and its position.
pub(crate) fn dim_names(slice: &Slice) -> Vec<String> {
    let dims = slice.tensor().spec().dim_names();
    slice
        .selection()
        .result_axes()
        .iter()
        .enumerate()
        .map(|(index, axis)| axis.map_or_else(|| format!("new{index}"), |axis| dims[axis].clone()))
        .collect()
}

/// Writes one line for each cell: its coordinates, which count from `base`, and its value.
pub(crate) fn put_lines(
    cells: &Cells,
    base: u64,
    separator: &str,
    value: impl Fn(&[u8]) -> String,
    out: &mut Output<'_>,
) -> Result<()> {
    let mut text = String::new();
    for (point, cell) in cells.iter() {
        for at in point.iter() {
            // Writing to a string cannot fail.
            let _ = write!(text, "{}{separator}", at + base);
        }
        text.push_str(&value(cell));
        text.push('\n');
    }
    out.put(text)
}

/// A cell as text, with enough digits that a reader of doubles gets the exact value. A complex one is two numbers.
pub(crate) fn number(dtype: DType, cell: &[u8]) -> String {
    match dtype.decode(cell) {
        Scalar::Complex(re, im) => format!("{re:?} {im:?}"),
        value => value.to_string(),
    }
}
