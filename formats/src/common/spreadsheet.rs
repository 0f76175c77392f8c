//! Text in CSV files, which a spreadsheet must not take for a formula.

/// Whether a spreadsheet would run it, or our reader take it for a comment, once its apostrophes are gone.
fn is_active(text: &str, starts: &[char]) -> bool {
    let bare = text.trim_start_matches('\'');
    bare.starts_with(starts) && bare.parse::<f64>().is_err()
}

const FORMULA: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];
const FORMULA_OR_COMMENT: [char; 8] = ['=', '+', '-', '@', '\t', '\r', '#', '%'];

/// `text` as a CSV field's content: with an apostrophe in front if it begins like a formula and is no number.
pub fn inert(text: &str) -> String {
    if is_active(text, &FORMULA) { format!("'{text}") } else { text.to_owned() }
}

/// The same for a column's name, which must not begin a comment either.
pub(crate) fn inert_name(name: &str) -> String {
    if is_active(name, &FORMULA_OR_COMMENT) { format!("'{name}") } else { name.to_owned() }
}

/// Undoes [`inert_name`].
pub(crate) fn plain_name(name: &str) -> &str {
    name.strip_prefix('\'').filter(|rest| is_active(rest, &FORMULA_OR_COMMENT)).unwrap_or(name)
}
