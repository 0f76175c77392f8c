//! Rewriting metadata files: merging small ones, and dropping rows that nothing needs.
//!
//! A *record* is one metadata row: a commit, a version or a page of a tree. Its *weight* is roughly the number of
//! entries in it.

use std::sync::Arc;

use ndlake_array::{Error, Result};

use super::attempt::{self, FileChanges};
use super::contention::Patience;
use super::meta_file::{self, RowKinds};
use crate::delta::column_mapping::FieldIds;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use crate::history::record::Record;
use crate::store::object::Put;

/// Decides which records a rewrite keeps, and how it cuts them into files.
pub(crate) trait Selector {
    /// For each record, whether it stays.
    fn keeps(&self, records: &[Arc<Record>]) -> Result<Vec<bool>>;

    /// The weight at which the first new file ends. Each further one is four times as large, up to the usual size.
    fn first_weight(&self) -> usize {
        usize::MAX
    }
}

pub(crate) struct KeepAll;

impl Selector for KeepAll {
    fn keeps(&self, records: &[Arc<Record>]) -> Result<Vec<bool>> {
        Ok(vec![true; records.len()])
    }
}

/// Replaces `files` by large sorted ones with the records that `selector` keeps, and commits that.
pub(crate) fn rewrite(
    table: &DeltaTable,
    files: &[&Arc<LiveFile>],
    vacuum_cutoff: i64,
    selector: &dyn Selector,
    patience: Patience,
) -> Result<FileChanges> {
    let mut files = files.to_vec();
    files.sort_by_key(|file| (file.bounds.slots(), file.bounds.ordinals()));
    let mut rewriter = Rewriter {
        table,
        vacuum_cutoff,
        file_weight: meta_file::file_weight(table).min(selector.first_weight()),
        field_ids: FieldIds::of(&table.state())?,
        held: Vec::new(),
        held_weight: 0,
        changes: FileChanges { remove: files.iter().copied().cloned().collect(), ..FileChanges::default() },
    };
    let copied = rewriter.copy(&files, selector);
    let changes = rewriter.changes;
    let result = copied.and_then(|()| attempt::swap_files(table, &changes, patience));

    // If the outcome is unknown, the log may name the new files.
    if result.as_ref().is_err_and(|error| !matches!(error, Error::OutcomeUnknown(_))) {
        table.store.discard(changes.add.iter().map(|file| file.path.to_string()).collect());
    }
    result.map(|()| changes)
}

/// Copies records from old files to new ones.
struct Rewriter<'a> {
    table: &'a DeltaTable,
    vacuum_cutoff: i64,
    /// The weight at which the next file ends.
    file_weight: usize,
    field_ids: FieldIds,
    /// The records that have been read, and are not yet in a new file.
    held: Vec<Arc<Record>>,
    held_weight: usize,
    changes: FileChanges,
}

impl Rewriter<'_> {
    /// Writes the records of `files` that `selector` keeps to new files.
    fn copy(&mut self, files: &[&Arc<LiveFile>], selector: &dyn Selector) -> Result<()> {
        let table = self.table;
        meta_file::read(
            table,
            files,
            RowKinds::All,
            |_| true,
            |_, records| {
                for (record, is_kept) in records.iter().zip(selector.keeps(records)?) {
                    if is_kept {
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

        let mut written = 0;
        while let Some(&run) = meta_file::runs(&self.held[written..], self.file_weight).first() {
            if !is_last && written > 0 && written + run.len() == self.held.len() {
                break;
            }
            let (file, bytes) = meta_file::encode(run, self.vacuum_cutoff, &self.field_ids)?;
            self.changes.add.push(file.clone());
            self.table.store.put(&file.path, bytes, Put::Fresh).wait_despite_interrupt()?;
            written += run.len();
            self.file_weight = meta_file::file_weight(self.table).min(4 * self.file_weight);
        }

        self.held.drain(..written);
        self.held_weight = self.held.iter().map(|record| record.weight()).sum();
        Ok(())
    }
}
