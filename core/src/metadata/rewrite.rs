//! Rewriting metadata files: merging small ones, and dropping rows that nothing needs.

use crate::delta::column_mapping::FieldIds;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ndlake_array::{Error, Result, fail};

use super::attempt::{self, FileChanges, KEPT_COMMITS};
use super::meta_file::{self, RowKinds};
use crate::delta::append::back_off;
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::head::Commit;
use crate::history::record::Record;
use crate::history::tree::PageRef;
use crate::interrupt::check_interrupt;
use crate::store::object::Put;

/// Up to this many small files are left alone, since every commit adds one.
const TOLERATED_SMALL_FILES: usize = 3;

/// Whether a row must stay, given the `pages` that kept versions and names use.
pub(crate) fn is_needed(record: &Record, head: &Commit, pages: &HashSet<PageRef>) -> bool {
    match &record.commit {
        Some(commit) => commit.sequence.saturating_add(KEPT_COMMITS) > head.sequence,
        None => record.ordinal <= 0 || pages.contains(&record.key()),
    }
}

/// The files that hold pages which fail `keep` and, with `merge`, the small and foreign ones; oldest first.
pub(crate) fn degraded<'a>(
    table: &DeltaTable,
    state: &'a LogState,
    keep: impl Fn(&Record) -> bool,
    merge: bool,
) -> Result<Vec<&'a Arc<LiveFile>>> {
    let files: Vec<_> = state.files_of(FileKind::Meta).collect();
    let mut found: HashMap<&str, (bool, usize)> = HashMap::new();
    meta_file::read(
        table,
        &files,
        if merge { RowKinds::All } else { RowKinds::Pages },
        |_| true,
        |file, records| {
            let (has_garbage, weight) = found.entry(&file.path).or_default();
            *has_garbage |=
                records.iter().any(|record| (record.catalog.is_some() || record.chunk_map.is_some()) && !keep(record));
            *weight += records.iter().map(|record| record.weight()).sum::<usize>();
            Ok(())
        },
    )?;
    let mut chosen = Vec::new();
    let mut small = Vec::new();
    for file in files {
        let (has_garbage, weight) = found.get(&*file.path).copied().unwrap_or_default();
        if has_garbage || merge && (file.tail().is_none() || file.add.deletion_vector.is_some()) {
            chosen.push(file);
        } else if merge && weight < meta_file::file_weight(table) / 2 {
            small.push(file);
        }
    }
    if !chosen.is_empty() || small.len() > TOLERATED_SMALL_FILES {
        chosen.extend(small);
    }
    chosen.sort_by_key(|file| file.bounds.0[1]);
    Ok(chosen)
}

/// Replaces `files` by large sorted ones with the records that pass `keep`.
pub(crate) fn rewrite(
    table: &DeltaTable,
    files: &[&Arc<LiveFile>],
    vacuum_cutoff: i64,
    keep: impl Fn(&Record) -> bool,
    attempts: u32,
) -> Result<FileChanges> {
    let mut files = files.to_vec();
    files.sort_by_key(|file| (file.bounds.0[1], file.bounds.0[3]));
    let file_weight = meta_file::file_weight(table);
    let field_ids = FieldIds::of(&table.state())?;
    let mut changes = FileChanges { remove: files.iter().copied().cloned().collect(), ..FileChanges::default() };
    let result = (|| {
        let mut held = Vec::<Arc<Record>>::new();
        let mut weight = 0;
        let mut drops_rows = false;
        let mut flush = |held: &mut Vec<Arc<Record>>, is_last: bool| {
            held.sort_by_key(|record| record.key());
            held.dedup_by_key(|record| record.key());
            let runs = meta_file::runs(held, file_weight);
            let mut written = 0;
            for run in &runs[..runs.len() - usize::from(!is_last && runs.len() > 1)] {
                let (file, bytes) = meta_file::encode(run, vacuum_cutoff, &field_ids)?;
                changes.add.push(file.clone());
                table.store.put(&file.path, bytes, Put::Fresh).wait_unhurried()?;
                written += run.len();
            }
            held.drain(..written);
            Result::<usize>::Ok(held.iter().map(|record| record.weight()).sum())
        };
        meta_file::read(
            table,
            &files,
            RowKinds::All,
            |_| true,
            |_, records| {
                drops_rows |= !records.iter().all(|record| keep(record));
                held.extend(
                    records.iter().filter(|record| keep(record)).inspect(|record| weight += record.weight()).cloned(),
                );
                if weight > file_weight {
                    weight = flush(&mut held, false)?;
                }
                Ok(())
            },
        )?;
        flush(&mut held, true)?;
        changes.drops_rows = drops_rows;
        for attempt in 0..attempts {
            check_interrupt()?;
            if attempt::swap_files(table, &changes)? {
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
