//! Text for a terminal.

use std::io::Write;

use ndlake_core::{DenseSource, Error, Region, Result, Slice, Source};

const STDOUT: &str = "standard output";

pub fn output_failure(error: std::io::Error) -> Error {
    Error::io(STDOUT, &error)
}

/// For output after which there is more to do. A reader such as `head` may have had enough.
pub fn unless_closed(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| if error.is(ndlake_core::Fault::ClosedPipe) { Ok(()) } else { Err(error) })
}

pub fn line(text: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").map_err(output_failure)
}

fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Users' text with nothing in it that a terminal would act on.
pub fn safe(text: &str) -> String {
    text.chars().map(|c| if is_active(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The same for JSON, which has escaped the ASCII controls of its strings already.
pub fn safe_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    json.chars()
        .for_each(|c| if c >= '\x7f' && is_active(c) { text += &format!("\\u{:04x}", c as u32) } else { text.push(c) });
    text
}

/// A line on standard error. If that fails, there is nowhere left to say so.
pub fn note(text: &str) {
    writeln!(std::io::stderr(), "{text}").ok();
}

pub fn warn(level: &str, text: &str) {
    note(&format!("{level}: {}", text.lines().map(safe).collect::<Vec<_>>().join("\n  ")));
}

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn list<T: ToString>(items: &[T]) -> String {
    items.iter().map(T::to_string).collect::<Vec<_>>().join(",")
}

/// Rows in aligned columns.
pub fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(|cell| safe(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(200));
    let padded = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(padded).collect::<Vec<_>>().join("\n")
}

/// Cells as NumPy prints them, or as nested JSON arrays. With `edge`, only that many at each end of an axis.
pub fn dense(slice: &Slice, edge: Option<u64>, is_json: bool) -> Result<String> {
    fn nest(
        shape: &[u64],
        gaps: &[Option<u64>],
        depth: usize,
        cell: &mut dyn FnMut() -> String,
        is_json: bool,
    ) -> String {
        let Some(&len) = shape.get(depth) else { return cell() };
        let mut items: Vec<String> = (0..len).map(|_| nest(shape, gaps, depth + 1, cell, is_json)).collect();
        gaps[depth].into_iter().for_each(|gap| items.insert(gap as usize, "...".to_owned()));
        let separator = if is_json {
            ",".to_owned()
        } else {
            "\n".repeat(shape.len() - depth - 1) + &" ".repeat(if depth + 1 < shape.len() { depth + 1 } else { 1 })
        };
        format!("[{}]", items.join(&separator))
    }
    let tensor = slice.tensor();
    let shape = slice.shape();
    let gaps: Vec<Option<u64>> = shape.iter().map(|&len| edge.filter(|edge| len > 2 * edge)).collect();
    let mut axes = slice.selection().axes().to_vec();
    for (position, axis) in slice.selection().result_axes().iter().enumerate() {
        if let (Some(axis), Some(edge)) = (*axis, gaps[position]) {
            let end = |first| {
                let mut part = Region::whole(shape);
                (part.origin[position], part.extent[position]) = (first, edge);
                slice.selection().cut(&part).axes()[axis].as_run()
            };
            axes[axis] = ndlake_core::Axis::new([0, shape[position] - edge].into_iter().filter_map(end));
        }
    }
    let shown: Vec<u64> = shape.iter().zip(&gaps).map(|(&len, gap)| gap.map_or(len, |edge| 2 * edge)).collect();
    if shown.contains(&0) {
        return Ok("[]".to_owned());
    }
    let cells = tensor.read(&ndlake_core::Selection::from_axes(axes))?;
    let texts: Vec<String> = tensor.dtype().split(&cells).map(|cell| value(tensor.dtype(), cell, is_json)).collect();
    let width = if is_json || tensor.dtype().is_text() { 0 } else { texts.iter().map(String::len).max().unwrap_or(0) };
    let mut texts = texts.iter();
    Ok(nest(&shown, &gaps, 0, &mut || format!("{:>width$}", texts.next().map_or("", String::as_str)), is_json))
}

/// Times as dates, text in quotes, and for JSON what is no number as a string.
fn value(dtype: ndlake_core::DType, cell: &[u8], is_json: bool) -> String {
    if dtype.is_text() {
        let quoted = safe_json(&serde_json::Value::from(dtype.format(cell)).to_string());
        return if is_json || dtype == ndlake_core::DType::String {
            quoted
        } else {
            format!("b\"{}\"", dtype.format(cell))
        };
    }
    let date = || {
        arrow::util::display::array_value_to_string(&dtype.to_arrow(cell.to_vec()).ok()?, 0)
            .ok()
            .filter(|text| !text.starts_with("ERROR"))
    };
    let text = match dtype {
        ndlake_core::DType::DateTime64(_) => date().map(|date| if date.is_empty() { "NaT".to_owned() } else { date }),
        _ => None,
    };
    let text = text.unwrap_or_else(|| dtype.format(cell));
    if is_json && serde_json::from_str::<serde_json::Value>(&text).is_err() { format!("{text:?}") } else { text }
}

/// Each cell that is set: its coordinates and its value, up to `limit` of them.
pub fn sparse(slice: &Slice, limit: Option<usize>, is_json: bool) -> Result<()> {
    let mut out = std::io::BufWriter::new(std::io::stdout());
    let mut shown = 0;
    let mut put = |text: String| out.write_all(text.as_bytes()).map_err(output_failure);
    put(if is_json {
        format!("{{\"shape\":{:?},\"dtype\":\"{}\",\"cells\":[", slice.shape(), slice.dtype())
    } else {
        String::new()
    })?;
    let streamed = Source::Sparse(slice).stream(&[], &mut |cells| {
        cells.iter().try_for_each(|(point, cell)| {
            shown += 1;
            match (value(slice.dtype(), cell, is_json), limit) {
                (_, Some(limit)) if shown > limit => put("...\n".to_owned()).and(Err(Error::Interrupted)),
                (value, _) if is_json => put(format!("{}[{point:?},{value}]", if shown > 1 { "," } else { "" })),
                (value, _) => put(format!("{} {value}\n", list(point).replace(',', " "))),
            }
        })
    });
    match limit {
        Some(limit) if shown > limit => {
            warn("note", &format!("showing the first {limit} cells; --all prints every cell, and -o saves them"))
        }
        _ => streamed?,
    }
    put(if is_json { "]}\n" } else { "" }.to_owned()).and_then(|()| out.flush().map_err(output_failure))
}
