//! Rewriting metadata files: merging small ones, and dropping rows that nothing needs.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use crate::history::{Commit, PageRef, Record};
use crate::storage::commit::{FileChanges, KEPT_COMMITS, back_off};
use crate::storage::file::{FileKind, LiveFile};
use crate::storage::log::LogState;
use crate::storage::meta_file::{self, FILE_WEIGHT};
use crate::storage::store::Put;
use crate::storage::table::Table;
use crate::{Error, Result, fail, parallel};

/// Up to this many small files are left alone, since every commit adds one.
const TOLERATED_SMALL_FILES: usize = 3;

fn is_needed(record: &Record, head: &Commit, pages: &HashSet<PageRef>) -> bool {
    match &record.commit {
        Some(commit) => commit.sequence + KEPT_COMMITS > head.sequence,
        None => record.ordinal <= 0 || pages.contains(&record.key()),
    }
}

/// Visits the records of each file. They take some fifty times its size, and a batch must fit the cache.
fn scan<'a>(
    table: &Table,
    files: &[&'a Arc<LiveFile>],
    mut visit: impl FnMut(&'a Arc<LiveFile>, Vec<Arc<Record>>) -> Result<()>,
) -> Result<()> {
    for batch in parallel::batches(files, table.batch_bytes() / 128, |file| file.size()) {
        // Reading them together first makes it one round trip; then each comes from the cache.
        meta_file::read(table, batch, false, |_| true)?;
        for &file in batch {
            visit(
                file,
                meta_file::read(table, &[file], false, |_| true)?
                    .iter()
                    .flat_map(|group| group.iter().cloned())
                    .collect(),
            )?;
        }
    }
    Ok(())
}

/// The files that hold pages of expired versions and, with `merge`, the small and foreign ones.
pub(super) fn degraded<'a>(
    table: &Table,
    state: &'a LogState,
    head: &Commit,
    pages: &HashSet<PageRef>,
    merge: bool,
) -> Result<Vec<&'a Arc<LiveFile>>> {
    let (mut chosen, mut small) = (Vec::new(), Vec::new());
    scan(table, &state.files_of(FileKind::Meta).collect::<Vec<_>>(), |file, records| {
        let has_garbage = records
            .iter()
            .any(|record| (record.catalog.is_some() || record.chunk_map.is_some()) && !is_needed(record, head, pages));
        if has_garbage || merge && file.tail().is_none() {
            chosen.push(file);
        } else if merge && records.iter().map(|record| record.weight()).sum::<usize>() < FILE_WEIGHT / 2 {
            small.push(file);
        }
        Ok(())
    })?;
    if !chosen.is_empty() || small.len() > TOLERATED_SMALL_FILES {
        chosen.extend(small);
    }
    Ok(chosen)
}

pub(super) fn compact(
    table: &Table,
    files: &[&Arc<LiveFile>],
    head: &Commit,
    pages: &HashSet<PageRef>,
) -> Result<FileChanges> {
    rewrite(table, files, head.vacuum_cutoff, |record| is_needed(record, head, pages), 200)
}

/// Replaces `files` by large sorted ones with the records that pass `keep`.
pub(super) fn rewrite(
    table: &Table,
    files: &[&Arc<LiveFile>],
    vacuum_cutoff: i64,
    keep: impl Fn(&Record) -> bool,
    attempts: u32,
) -> Result<FileChanges> {
    let mut files = files.to_vec();
    files.sort_by_key(|file| file.bounds.0[1]);
    let mut changes = FileChanges { add: Vec::new(), remove: files.iter().copied().cloned().collect() };
    let result = (|| {
        let (mut held, mut weight) = (Vec::<Arc<Record>>::new(), 0);
        let mut flush = |held: &mut Vec<Arc<Record>>, is_last: bool| {
            held.sort_by_key(|record| record.key());
            held.dedup_by_key(|record| record.key());
            let runs = meta_file::runs(held, FILE_WEIGHT);
            let mut written = 0;
            for run in &runs[..runs.len() - usize::from(!is_last && runs.len() > 1)] {
                let (file, bytes) = meta_file::encode(run, vacuum_cutoff)?;
                changes.add.push(file.clone());
                table.store.put(&file.path, bytes, Put::Fresh).wait()?;
                written += run.len();
            }
            held.drain(..written);
            Result::<usize>::Ok(held.iter().map(|record| record.weight()).sum())
        };
        scan(table, &files, |_, records| {
            held.extend(records.into_iter().filter(|record| keep(record)).inspect(|record| weight += record.weight()));
            if weight > FILE_WEIGHT {
                weight = flush(&mut held, false)?;
            }
            Ok(())
        })?;
        flush(&mut held, true)?;
        for attempt in 0..attempts {
            if table.swap_files(&changes)? {
                return Ok(());
            }
            back_off(attempt, Duration::from_millis(1));
            table.refresh()?;
        }
        fail!(Stale, "other writers kept committing first")
    })();
    if result.as_ref().is_err_and(|error| !matches!(error, Error::OutcomeUnknown(_))) {
        table.store.discard(changes.add.iter().map(|file| file.path.to_string()).collect());
    }
    result.map(|()| changes)
}
