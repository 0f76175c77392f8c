//! Writes text to standard output and standard error, and formats sizes, counts and columns.
//!
//! Names and messages in a lake may come from anyone, so [`safe`] escapes whatever could control a terminal.

use std::io::Write;

use ndlake_core::{Error, Fault, Result};

const STDOUT: &str = "standard output";

/// The error for a failed write to standard output.
pub fn output_failure(error: std::io::Error) -> Error {
    Error::io(STDOUT, &error)
}

/// Treats a closed pipe as success, so that a command can finish its work after a reader such as `head` has left.
pub fn ignore_closed_pipe(printed: Result<()>) -> Result<()> {
    match printed {
        Err(error) if error.is(Fault::ClosedPipe) => Ok(()),
        other => other,
    }
}

/// Prints a line on standard output.
pub fn line(text: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").map_err(output_failure)
}

/// Whether `c` is a control character, or one that changes the direction of text.
fn controls_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes every character that a terminal would act on rather than show.
pub fn safe(text: &str) -> String {
    text.chars().map(|c| if controls_terminal(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Like [`safe`], for JSON text. The ASCII control characters in its strings are already escaped.
pub fn safe_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        if c >= '\x7f' && controls_terminal(c) {
            text += &format!("\\u{:04x}", c as u32);
        } else {
            text.push(c);
        }
    }
    text
}

/// Prints a line on standard error. A failure is ignored, since there is nowhere left to report it.
pub fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Prints `level: text` on standard error, with any further lines indented.
pub fn warn(level: &str, text: &str) {
    let lines: Vec<String> = text.lines().map(safe).collect();
    note(&format!("{level}: {}", lines.join("\n  ")));
}

/// A number of bytes for people, such as "1.50 MiB".
pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// A number with its noun, such as "1 cell" or "2 cells".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Joins items with commas.
pub fn list<T: ToString>(items: &[T]) -> String {
    items.iter().map(T::to_string).collect::<Vec<_>>().join(",")
}

/// Lays out rows in aligned columns.
pub fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    const MAX_PADDED_WIDTH: usize = 200;

    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(|cell| safe(&cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        widest.min(MAX_PADDED_WIDTH)
    });
    let padded = |row: &[String; N]| {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        line.trim_end().to_owned()
    };
    rows.iter().map(padded).collect::<Vec<_>>().join("\n")
}

/// Like [`columns`], with a first row of headings.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    columns(std::iter::once(headings.map(str::to_owned)).chain(rows))
}
