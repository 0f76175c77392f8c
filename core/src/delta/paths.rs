//! The names of the Delta log's files.

pub(crate) const FOLDER: &str = "_delta_log";
pub(crate) const SIDECARS: &str = "_delta_log/_sidecars";
pub(crate) const POINTER: &str = "_delta_log/_last_checkpoint";

/// Leaves room to count on.
pub(crate) const MAX_VERSION: i64 = 1 << 62;

/// What every log file of this Delta version begins with.
pub(crate) fn stem(version: i64) -> String {
    format!("{FOLDER}/{version:020}")
}

pub(crate) fn entry_path(version: i64) -> String {
    stem(version) + ".json"
}

pub(crate) fn checkpoint_path(version: i64) -> String {
    stem(version) + ".checkpoint.parquet"
}

/// The Delta version of a log file, and the rest of its name.
pub(crate) fn parse_path(path: &str) -> Option<(i64, &str)> {
    let (digits, rest) = path.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('.')?;
    Some((digits.parse().ok().filter(|version| digits.len() == 20 && (0..MAX_VERSION).contains(version))?, rest))
}
