//! The names of the Delta log's files.

pub(crate) const FOLDER: &str = "_delta_log";
pub(crate) const SIDECARS: &str = "_delta_log/_sidecars";
/// The file that names the newest checkpoint.
pub(crate) const POINTER: &str = "_delta_log/_last_checkpoint";

/// Delta versions from this one on are ignored, so that adding to a version cannot overflow.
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

/// What a file of the log is, by its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LogFile {
    Entry,
    Checkpoint,
    /// A v2 checkpoint, which may keep its actions in further files, the sidecars.
    CheckpointV2,
    /// One part of a checkpoint, with the number of its parts.
    CheckpointPart(usize),
    /// A checksum, say, or a compacted range of entries.
    Other,
}

/// The Delta version of a log file, and its kind.
pub(crate) fn parse_path(path: &str) -> Option<(i64, LogFile)> {
    let (digits, rest) = path.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('.')?;
    let version = digits.parse().ok().filter(|version| digits.len() == 20 && (0..MAX_VERSION).contains(version))?;
    let kind = match Vec::from_iter(rest.split('.'))[..] {
        ["json"] => LogFile::Entry,
        ["checkpoint", "parquet"] => LogFile::Checkpoint,
        ["checkpoint", _, "json" | "parquet"] => LogFile::CheckpointV2,
        ["checkpoint", _, parts, "parquet"] => parts.parse().map_or(LogFile::Other, LogFile::CheckpointPart),
        _ => LogFile::Other,
    };
    Some((version, kind))
}
