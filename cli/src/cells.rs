//! Prints the cells of a slice, as text for people or as JSON.
//!
//! A large slice is *abridged* as in NumPy: a long axis shows only its *edges*, a few indices at each end, and a *gap*,
//! written `...`, stands for the rest.
//!
//! The JSON is put together as text. Each number then has the digits that its dtype prints, which a JSON library would
//! change by way of `f64`, and a sparse slice of any size can be streamed.

use std::io::Write;

use ndlake_core::{Axis, DType, DenseSource, Error, Region, Result, Selection, Slice, Source};
use serde_json::Value;

use crate::print::{list, output_failure, safe_json, warn};

/// Formats every cell as NumPy prints it, or as nested JSON arrays. With `edge`, a long axis shows only that many
/// indices at each end.
pub fn format_dense(slice: &Slice, edge: Option<u64>, is_json: bool) -> Result<String> {
    let tensor = slice.tensor();
    let shape = slice.shape();
    let gaps: Vec<Option<u64>> = shape.iter().map(|&len| edge.filter(|edge| len > 2 * edge)).collect();
    let axes = abridged_axes(slice, &gaps);
    let shown_shape: Vec<u64> = shape.iter().zip(&gaps).map(|(&len, gap)| gap.map_or(len, |edge| 2 * edge)).collect();
    if shown_shape.contains(&0) {
        return Ok("[]".to_owned());
    }

    let dtype = tensor.dtype();
    let cells = tensor.read(&Selection::from_axes(axes))?;
    let texts: Vec<String> = dtype.split(&cells).map(|cell| format_cell(dtype, cell, is_json)).collect();
    let width = if is_json || dtype.is_text() { 0 } else { texts.iter().map(String::len).max().unwrap_or(0) };

    let mut texts = texts.iter();
    let mut next_cell = || format!("{:>width$}", texts.next().map_or("", String::as_str));
    Ok(nest(&shown_shape, &gaps, 0, &mut next_cell, is_json))
}

/// The axes of the slice's selection, without the indices in the gaps. For each axis of the slice, `gaps` has the
/// length of its edges if it is abridged.
fn abridged_axes(slice: &Slice, gaps: &[Option<u64>]) -> Vec<Axis> {
    let shape = slice.shape();
    let mut axes = slice.selection().axes().to_vec();
    for (position, axis) in slice.selection().result_axes().iter().enumerate() {
        if let (Some(axis), Some(edge)) = (*axis, gaps[position]) {
            let edge_from = |first| {
                let mut part = Region::whole(shape);
                part.origin[position] = first;
                part.extent[position] = edge;
                slice.selection().cut(&part).axes()[axis].as_run()
            };
            axes[axis] = Axis::new([0, shape[position] - edge].into_iter().filter_map(edge_from));
        }
    }
    axes
}

/// Puts cells in nested brackets, for the axes from `depth` on. `next_cell` gives the cells in row-major order.
fn nest(
    shape: &[u64],
    gaps: &[Option<u64>],
    depth: usize,
    next_cell: &mut dyn FnMut() -> String,
    is_json: bool,
) -> String {
    let Some(&len) = shape.get(depth) else { return next_cell() };
    let mut items: Vec<String> = (0..len).map(|_| nest(shape, gaps, depth + 1, next_cell, is_json)).collect();
    if let Some(edge) = gaps[depth] {
        items.insert(edge as usize, "...".to_owned());
    }

    let inner_axes = shape.len() - depth - 1;
    let separator = if is_json {
        ",".to_owned()
    } else if inner_axes == 0 {
        " ".to_owned()
    } else {
        "\n".repeat(inner_axes) + &" ".repeat(depth + 1)
    };
    format!("[{}]", items.join(&separator))
}

/// Formats one cell: text in quotes, and a time as a date. For JSON, a value that it lacks, such as NaN, is a string.
fn format_cell(dtype: DType, cell: &[u8], is_json: bool) -> String {
    if dtype.is_text() {
        return if is_json || dtype == DType::String {
            safe_json(&Value::from(dtype.format(cell)).to_string())
        } else {
            format!("b\"{}\"", dtype.format(cell))
        };
    }

    let text = format_date(dtype, cell).unwrap_or_else(|| dtype.format(cell));
    if is_json && serde_json::from_str::<Value>(&text).is_err() { Value::from(text).to_string() } else { text }
}

/// Formats a `datetime64` cell. Returns `None` for other dtypes, and for a time that Arrow cannot show as a date.
fn format_date(dtype: DType, cell: &[u8]) -> Option<String> {
    if !matches!(dtype, DType::DateTime64(_)) {
        return None;
    }
    let array = dtype.to_arrow(cell.to_vec()).ok()?;
    let date = arrow::util::display::array_value_to_string(&array, 0).ok()?;
    // Arrow puts a failure into the text, and shows a null as nothing.
    if date.starts_with("ERROR") {
        return None;
    }
    Some(if date.is_empty() { "NaT".to_owned() } else { date })
}

/// The start of a slice's JSON object, up to the colon after `key`. The caller adds the cells and the closing brace.
pub fn json_opening(shape: &[u64], dtype: DType, key: &str) -> String {
    format!(r#"{{"shape":{shape:?},"dtype":"{dtype}","{key}":"#)
}

/// Prints the coordinates and the value of each cell that is set, up to `limit` cells, as they are read.
pub fn print_sparse(slice: &Slice, limit: Option<usize>, is_json: bool) -> Result<()> {
    let mut out = std::io::BufWriter::new(std::io::stdout());
    let mut put = |text: &str| out.write_all(text.as_bytes()).map_err(output_failure);
    if is_json {
        put(&json_opening(slice.shape(), slice.dtype(), "cells"))?;
        put("[")?;
    }

    let mut seen: usize = 0;
    let streamed = Source::Sparse(slice).stream(&[], &mut |cells| {
        for (point, cell) in cells.iter() {
            seen += 1;
            if limit.is_some_and(|limit| seen > limit) {
                put("...\n")?;
                // Only an error stops the stream. This one is discarded below.
                return Err(Error::Interrupted);
            }

            let value = format_cell(slice.dtype(), cell, is_json);
            if is_json {
                let separator = if seen > 1 { "," } else { "" };
                put(&format!("{separator}[{point:?},{value}]"))?;
            } else {
                put(&format!("{} {value}\n", list(point).replace(',', " ")))?;
            }
        }
        Ok(())
    });
    match limit {
        Some(limit) if seen > limit => {
            warn("note", &format!("showing the first {limit} cells; --all prints every cell, and -o saves them"))
        }
        _ => streamed?,
    }

    if is_json {
        put("]}\n")?;
    }
    out.flush().map_err(output_failure)
}
