//! Text in CSV files, which a spreadsheet must not take for a formula.

/// Whether `text`, after any apostrophes, begins with one of `starts` and is no number. A spreadsheet would run such
/// text as a formula, or our reader would skip it as a comment.
fn needs_apostrophe(text: &str, starts: &[char]) -> bool {
    let bare = text.trim_start_matches('\'');
    bare.starts_with(starts) && bare.parse::<f64>().is_err()
}

const FORMULA: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];
const FORMULA_OR_COMMENT: [char; 8] = ['=', '+', '-', '@', '\t', '\r', '#', '%'];

/// `text` as a CSV field's content: with an apostrophe in front if it begins like a formula and is no number.
pub fn inert(text: &str) -> String {
    if needs_apostrophe(text, &FORMULA) { format!("'{text}") } else { text.to_owned() }
}

/// Like [`inert`] for a column's name, which must not begin like a comment either.
pub(crate) fn inert_name(name: &str) -> String {
    if needs_apostrophe(name, &FORMULA_OR_COMMENT) { format!("'{name}") } else { name.to_owned() }
}

/// Undoes [`inert_name`].
pub(crate) fn plain_name(name: &str) -> &str {
    name.strip_prefix('\'').filter(|rest| needs_apostrophe(rest, &FORMULA_OR_COMMENT)).unwrap_or(name)
}
