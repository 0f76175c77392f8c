//! Rewriting metadata files: merging small ones, and dropping rows that nothing needs.
//!
//! A *record* is one metadata row: a commit, a version or a page of a tree. Its *weight* is roughly the number of
//! entries in it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ndlake_array::{Error, Result, fail};

use super::attempt::{self, FileChanges, KEPT_COMMITS};
use super::meta_file::{self, RowKinds};
use crate::delta::append::back_off;
use crate::delta::column_mapping::FieldIds;
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::head::Commit;
use crate::history::record::Record;
use crate::history::tree::PageRef;
use crate::store::object::Put;
use ndlake_runtime::interrupt::check_interrupt;

/// Up to this many small files are left alone, since every commit adds one.
const TOLERATED_SMALL_FILES: usize = 3;

/// Whether a row must stay, given the `pages` that unexpired versions and names use. Recent commits stay, and so does
/// the row of every version, whose ordinal is 0.
pub(crate) fn is_needed(record: &Record, head: &Commit, pages: &HashSet<PageRef>) -> bool {
    match &record.commit {
        Some(commit) => commit.sequence.saturating_add(KEPT_COMMITS) > head.sequence,
        None => record.ordinal <= 0 || pages.contains(&record.key()),
    }
}

/// What reading a file has shown.
#[derive(Clone, Copy, Default)]
struct Contents {
    /// Whether the file holds a page of a catalog or of a chunk map that is no longer needed.
    has_garbage: bool,
    weight: usize,
}

/// Whether another engine has written the file, or has deleted rows from it.
fn is_foreign(file: &LiveFile) -> bool {
    file.tail().is_none() || file.add.deletion_vector.is_some()
}

/// The metadata files that are worth rewriting, oldest first: those with pages that fail `keep`. With `merge`, also the
/// small files and those that another engine has written or changed.
pub(crate) fn files_to_rewrite<'a>(
    table: &DeltaTable,
    state: &'a LogState,
    keep: impl Fn(&Record) -> bool,
    merge: bool,
) -> Result<Vec<&'a Arc<LiveFile>>> {
    let files: Vec<_> = state.files_of(FileKind::Meta).collect();
    let kinds = if merge { RowKinds::All } else { RowKinds::Pages };
    let is_garbage = |record: &Record| (record.catalog.is_some() || record.chunk_map.is_some()) && !keep(record);
    let mut contents: HashMap<&str, Contents> = HashMap::new();
    meta_file::read(
        table,
        &files,
        kinds,
        |_| true,
        |file, records| {
            let found = contents.entry(&file.path).or_default();
            found.has_garbage |= records.iter().any(|record| is_garbage(record));
            found.weight += records.iter().map(|record| record.weight()).sum::<usize>();
            Ok(())
        },
    )?;

    let mut chosen = Vec::new();
    let mut small = Vec::new();
    for file in files {
        let Contents { has_garbage, weight } = contents.get(&*file.path).copied().unwrap_or_default();
        if has_garbage || merge && is_foreign(file) {
            chosen.push(file);
        } else if merge && weight < meta_file::file_weight(table) / 2 {
            small.push(file);
        }
    }
    if !chosen.is_empty() || small.len() > TOLERATED_SMALL_FILES {
        chosen.extend(small);
    }
    chosen.sort_by_key(|file| file.bounds.slots());
    Ok(chosen)
}

/// Replaces `files` by large sorted ones with the records that pass `keep`, and commits that in at most `attempts`
/// tries.
pub(crate) fn rewrite(
    table: &DeltaTable,
    files: &[&Arc<LiveFile>],
    vacuum_cutoff: i64,
    keep: impl Fn(&Record) -> bool,
    attempts: u32,
) -> Result<FileChanges> {
    let mut files = files.to_vec();
    files.sort_by_key(|file| (file.bounds.slots(), file.bounds.ordinals()));
    let mut rewriter = Rewriter {
        table,
        vacuum_cutoff,
        file_weight: meta_file::file_weight(table),
        field_ids: FieldIds::of(&table.state())?,
        held: Vec::new(),
        held_weight: 0,
        changes: FileChanges { remove: files.iter().copied().cloned().collect(), ..FileChanges::default() },
    };
    let copied = rewriter.copy(&files, keep);
    let changes = rewriter.changes;
    let result = copied.and_then(|()| commit_swap(table, &changes, attempts));

    // If the outcome is unknown, the log may name the new files.
    if result.as_ref().is_err_and(|error| !matches!(error, Error::OutcomeUnknown(_))) {
        table.store.discard(changes.add.iter().map(|file| file.path.to_string()).collect());
    }
    result.map(|()| changes)
}

/// Commits `changes`, and tries again after each lost race, up to `attempts` times in all.
fn commit_swap(table: &DeltaTable, changes: &FileChanges, attempts: u32) -> Result<()> {
    for round in 0..attempts {
        check_interrupt()?;
        if attempt::swap_files(table, changes)? {
            return Ok(());
        }
        back_off(round, Duration::from_millis(1));
        table.refresh()?;
    }
    fail!(Stale, "other writers kept committing first")
}

/// Copies records from old files to new ones.
struct Rewriter<'a> {
    table: &'a DeltaTable,
    vacuum_cutoff: i64,
    /// The weight at which a new file ends.
    file_weight: usize,
    field_ids: FieldIds,
    /// The records that have been read, and are not yet in a new file.
    held: Vec<Arc<Record>>,
    held_weight: usize,
    changes: FileChanges,
}

impl Rewriter<'_> {
    /// Writes the records of `files` that pass `keep` to new files.
    fn copy(&mut self, files: &[&Arc<LiveFile>], keep: impl Fn(&Record) -> bool) -> Result<()> {
        let table = self.table;
        meta_file::read(
            table,
            files,
            RowKinds::All,
            |_| true,
            |_, records| {
                for record in records {
                    if keep(record) {
                        self.held_weight += record.weight();
                        self.held.push(record.clone());
                    } else {
                        self.changes.drops_rows = true;
                    }
                }
                if self.held_weight > self.file_weight {
                    self.flush(false)?;
                }
                Ok(())
            },
        )?;
        self.flush(true)
    }

    /// Sorts the held records and writes them to files. If they fill several and more will follow, the records of the
    /// last file stay held, so that this file can fill up.
    fn flush(&mut self, is_last: bool) -> Result<()> {
        self.held.sort_by_key(|record| record.key());
        self.held.dedup_by_key(|record| record.key());
        let mut runs = meta_file::runs(&self.held, self.file_weight);
        if !is_last && runs.len() > 1 {
            runs.pop();
        }

        let mut written = 0;
        for run in runs {
            let (file, bytes) = meta_file::encode(run, self.vacuum_cutoff, &self.field_ids)?;
            self.changes.add.push(file.clone());
            self.table.store.put(&file.path, bytes, Put::Fresh).wait_despite_interrupt()?;
            written += run.len();
        }

        self.held.drain(..written);
        self.held_weight = self.held.iter().map(|record| record.weight()).sum();
        Ok(())
    }
}
