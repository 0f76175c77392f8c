//! The Delta log: its actions, its state, and reading and checkpointing it.
//!
//! A general Delta client takes over a dozen round trips to open a table, and its commits slow
//! down as the log grows. This reads the same log in three, and keeps the state in memory.

pub(crate) mod actions;
pub(crate) mod checkpoint;
mod file_list;
pub(crate) mod replay;
mod state;
mod text_map;

pub(crate) use state::{FORMAT_VERSION, LogState};
pub(crate) use text_map::TextMap;

pub(crate) const FOLDER: &str = "_delta_log";
const POINTER: &str = "_delta_log/_last_checkpoint";

/// What every log file of this Delta version begins with.
fn stem(version: i64) -> String {
    format!("{FOLDER}/{version:020}")
}

pub(crate) fn entry_path(version: i64) -> String {
    stem(version) + ".json"
}

fn checkpoint_path(version: i64) -> String {
    stem(version) + ".checkpoint.parquet"
}

/// The Delta version of a log file, and the rest of its name.
pub(crate) fn parse_path(path: &str) -> Option<(i64, &str)> {
    let (digits, rest) = path.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('.')?;
    Some((digits.parse().ok().filter(|_| digits.len() == 20)?, rest))
}
