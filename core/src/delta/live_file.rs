//! What the Delta log says about a *live* file: one that has been added to the table, and not removed.
//!
//! Every row has a key of four columns. The log records the bounds of each file's keys, by which a reader finds the
//! file. `tensor_id` names the row's tensor, and is 0 for metadata. `slot` orders a tensor's chunks, and for metadata
//! is a version number. `write_id` names the write that made the row, and `ordinal` tells that write's rows apart.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ndlake_array::{Result, fail};
use serde::{Deserialize, Serialize};

use super::actions::Add;
use super::text_map::TextMap;
use crate::chunk::spec::Layout;
use crate::chunk::wire::checksum;
use crate::columnar::column::columns;
use crate::random::random_bits;

pub(crate) const KEY_COLUMNS: [&str; 4] = ["tensor_id", "slot", "write_id", "ordinal"];
pub(crate) const PARTITION_COLUMN: &str = "kind";

const SCRATCH_SUFFIX: &str = ".scratch";

/// The tag of an `add` action that holds the file's [`Tail`], as `size:start:end:checksum`.
const TAIL_TAG: &str = "ndlake.tail";

/// The partition of a file: one for the chunks of each layout, and one for metadata rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FileKind {
    Ftsf,
    Bsgs,
    Csf,
    Meta,
}

impl FileKind {
    pub const ALL: [FileKind; 4] = [Self::Ftsf, Self::Bsgs, Self::Csf, Self::Meta];

    pub fn name(self) -> &'static str {
        ["ftsf", "bsgs", "csf", "meta"][self as usize]
    }

    pub fn of(layout: &Layout) -> Self {
        match layout {
            Layout::Ftsf(_) => Self::Ftsf,
            Layout::Bsgs(_) => Self::Bsgs,
            Layout::Csf(_) => Self::Csf,
        }
    }

    /// The folder of the files of this kind.
    pub fn folder(self) -> String {
        format!("{PARTITION_COLUMN}={}", self.name())
    }

    /// A fresh path that says when the file was begun, in microseconds. Vacuum may delete uncommitted files that were
    /// begun before `vacuum_cutoff`, so the time is never earlier than that. Vacuum and commits both go by the time in
    /// the path, so they agree whatever the clocks say.
    pub fn new_path(self, vacuum_cutoff: i64) -> String {
        self.new_stem(vacuum_cutoff) + ".parquet"
    }

    fn new_stem(self, earliest: i64) -> String {
        let begun = chrono::Utc::now().timestamp_micros().max(earliest);
        format!("{}/nd-{begun:014x}-{:016x}", self.folder(), random_bits())
    }
}

/// A fresh path for a file that will never be committed.
pub(crate) fn new_scratch_path() -> String {
    FileKind::Ftsf.new_stem(0) + SCRATCH_SUFFIX
}

/// Whether a path is from [`new_scratch_path`].
pub(crate) fn is_scratch(path: &str) -> bool {
    path.ends_with(SCRATCH_SUFFIX) && begun_at(path).is_some()
}

/// The time in a path from [`FileKind::new_path`] or [`new_scratch_path`]; `None` for any other path.
pub(crate) fn begun_at(path: &str) -> Option<i64> {
    let (kind, name) = path.strip_prefix(PARTITION_COLUMN)?.strip_prefix('=')?.split_once("/nd-")?;
    let (begun, random) = name.strip_suffix(".parquet").or(name.strip_suffix(SCRATCH_SUFFIX))?.split_once('-')?;
    let is_ours = FileKind::ALL.iter().any(|known| known.name() == kind)
        && (begun.len(), random.len()) == (14, 16)
        && begun.bytes().chain(random.bytes()).all(|digit| digit.is_ascii_hexdigit());
    i64::from_str_radix(begun, 16).ok().filter(|_| is_ours)
}

/// The least and greatest value of each key column, in the order of [`KEY_COLUMNS`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct KeyBounds(pub [(i64, i64); 4]);

impl KeyBounds {
    pub const ANY: KeyBounds = KeyBounds([(i64::MIN, i64::MAX); 4]);

    /// The narrowest bounds that hold all `keys`.
    pub fn around(keys: impl Iterator<Item = [i64; 4]>) -> Self {
        keys.fold(KeyBounds([(i64::MAX, i64::MIN); 4]), |bounds, key| {
            bounds.hull(&KeyBounds(key.map(|part| (part, part))))
        })
    }

    /// The narrowest bounds that cover both `self` and `other`.
    pub fn hull(&self, other: &Self) -> Self {
        KeyBounds(std::array::from_fn(|column| {
            let (low, high) = self.0[column];
            let (other_low, other_high) = other.0[column];
            (low.min(other_low), high.max(other_high))
        }))
    }

    /// The least and the greatest `slot`.
    pub fn slots(&self) -> (i64, i64) {
        self.0[1]
    }

    /// The least and the greatest `write_id`.
    pub fn write_ids(&self) -> (i64, i64) {
        self.0[2]
    }

    /// The `write_id`, if all keys have the same.
    pub fn only_write(&self) -> Option<i64> {
        let (first, last) = self.write_ids();
        (first == last).then_some(first)
    }

    /// The least and the greatest `ordinal`.
    pub fn ordinals(&self) -> (i64, i64) {
        self.0[3]
    }

    /// Whether a key with these parts could be inside.
    pub fn admits(&self, key: KeyValues) -> bool {
        let parts = [key.tensor_id, key.slot, key.write_id, key.ordinal];
        self.0.iter().zip(parts).all(|(&(low, high), part)| part.is_none_or(|part| low <= part && part <= high))
    }
}

/// A value for each key column. `None` is a value that is not known, and so may be any.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct KeyValues {
    pub tensor_id: Option<i64>,
    pub slot: Option<i64>,
    pub write_id: Option<i64>,
    pub ordinal: Option<i64>,
}

impl KeyValues {
    pub const ANY: KeyValues = KeyValues { tensor_id: None, slot: None, write_id: None, ordinal: None };
}

/// The `stats` of an `add` action.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Statistics {
    num_records: u64,
    min_values: KeyValues,
    max_values: KeyValues,
    null_count: KeyValues,
}

columns! { struct KeyValues { tensor_id, slot, write_id, ordinal } }
columns! { struct Statistics {
    num_records: "numRecords", min_values: "minValues", max_values: "maxValues"; null_count
} }

/// The bytes to fetch first from a file that we wrote: a data file's row index, a small metadata
/// file whole, or a large one's footer.
#[derive(Debug, Clone)]
pub(crate) struct Tail {
    pub range: Range<u64>,
    checksum: u64,
}

impl Tail {
    pub fn new(offset: u64, bytes: &[u8]) -> Self {
        Tail { range: offset..offset + bytes.len() as u64, checksum: checksum(bytes) }
    }

    pub fn verify(&self, bytes: Bytes) -> Result<Bytes> {
        if checksum(&bytes) != self.checksum {
            fail!(Damaged, "checksum mismatch");
        }
        Ok(bytes)
    }
}

#[derive(Debug)]
pub(crate) struct LiveFile {
    pub add: Arc<Add>,
    /// Decoded, and relative to the lake.
    pub path: Arc<str>,
    /// `None` for a partition that this release does not know, and leaves alone.
    pub kind: Option<FileKind>,
    pub bounds: KeyBounds,
    pub rows: u64,
}

/// Turns the percent-encoded path in a log action into the path in the store. Refuses one that leaves the table.
pub(crate) fn decode_path(path: &str) -> Result<String> {
    let is_plain = !path.contains('%') && !path.contains("..");
    let decoded = if is_plain {
        Some(path.to_owned())
    } else {
        object_store::path::Path::from_url_path(path).ok().map(String::from)
    };
    match decoded {
        Some(decoded) if !path.starts_with('/') && !path.contains(':') && !decoded.contains('\\') => Ok(decoded),
        _ => fail!(
            Unsupported,
            "the Delta log refers to {path:?}, which is outside the table; shallow clones cannot be opened"
        ),
    }
}

impl LiveFile {
    pub fn from_add(add: Arc<Add>) -> Result<Arc<Self>> {
        let stats: Statistics =
            add.stats.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let [lows, highs] =
            [stats.min_values, stats.max_values].map(|keys| [keys.tensor_id, keys.slot, keys.write_id, keys.ordinal]);
        let bounds = KeyBounds(std::array::from_fn(|at| (lows[at].unwrap_or(i64::MIN), highs[at].unwrap_or(i64::MAX))));
        let partition = add.partition_values.get(PARTITION_COLUMN);
        let kind = FileKind::ALL.into_iter().find(|kind| Some(kind.name()) == partition);
        let path: Arc<str> = decode_path(&add.path)?.into();
        Ok(Arc::new(LiveFile { path, add, kind, bounds, rows: stats.num_records }))
    }

    /// Describes a file that we have just written.
    pub fn new(
        path: &str,
        kind: FileKind,
        size: u64,
        rows: usize,
        bounds: KeyBounds,
        tail: &Tail,
    ) -> Result<Arc<Self>> {
        let keys = |parts: [i64; KEY_COLUMNS.len()]| {
            let [tensor_id, slot, write_id, ordinal] = parts.map(Some);
            KeyValues { tensor_id, slot, write_id, ordinal }
        };
        let min_values = keys(bounds.0.map(|(low, _)| low));
        let max_values = keys(bounds.0.map(|(_, high)| high));
        let stats = Statistics { num_records: rows as u64, min_values, max_values, null_count: keys([0; 4]) };
        let tag = format!("{size}:{}:{}:{}", tail.range.start, tail.range.end, tail.checksum);
        LiveFile::from_add(Arc::new(Add {
            path: path.to_owned(),
            partition_values: TextMap::of([(PARTITION_COLUMN, kind.name().to_owned())]),
            size: size as i64,
            modification_time: chrono::Utc::now().timestamp_millis(),
            data_change: true,
            stats: serde_json::to_string(&stats).ok(),
            tags: Some(TextMap::of([(TAIL_TAG, tag)])),
            deletion_vector: None,
            base_row_id: None,
            default_row_commit_version: None,
        }))
    }

    pub fn size(&self) -> u64 {
        self.add.size.max(0) as u64
    }

    /// The file's tail; `None` if another engine wrote the file, or dropped the tag.
    pub fn tail(&self) -> Option<Tail> {
        let numbers: Option<Vec<u64>> =
            self.add.tags.as_ref()?.get(TAIL_TAG)?.split(':').map(|part| part.parse().ok()).collect();
        match numbers?[..] {
            [size, start, end, checksum] if size == self.size() && start < end && end <= size => {
                Some(Tail { range: start..end, checksum })
            }
            _ => None,
        }
    }

    /// The path, with the deletion vector if there is one. It tells the file's rows from those that it has with another
    /// vector.
    pub fn identity(&self) -> Arc<str> {
        match &self.add.deletion_vector {
            Some(vector) => format!("{} {vector:?}", self.path).into(),
            None => self.path.clone(),
        }
    }
}
