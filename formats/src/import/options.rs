//! What an import is told, and what it reports.

use std::collections::BTreeSet;

use ndlake_core::{Setting, WriteOptions};
use ndlake_dataset::Combine;

use crate::source::input::ReadOptions;

/// How to import.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ImportOptions {
    /// How to read the files.
    pub read: ReadOptions,
    /// How to store new tensors. These options override what the files say.
    pub write: WriteOptions,
    /// The group to put the tensors in. When nameless tensors are combined, it is their name.
    pub prefix: String,
    /// Whether to remove the group's other tensors, and the attributes of the group and of those below it.
    pub replace: bool,
    /// How the files go together.
    pub combine: Combine,
    /// After appending, stacking, inserting or upserting, drop all but this many of the last steps.
    pub keep_last: Option<u64>,
    /// Whether to record where the cells lie in the files, in place of copying them.
    pub link: bool,
}

/// What an import did.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct ImportReport {
    /// The tensors that the files hold.
    pub written: BTreeSet<String>,
    /// The tensors that `replace` removed.
    pub removed: Vec<String>,
    /// What was skipped or assumed.
    pub warnings: Vec<String>,
    /// The settings that would settle what the warnings say was assumed.
    #[serde(skip)]
    pub settings: BTreeSet<Setting>,
}
