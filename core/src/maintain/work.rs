//! What compaction does to one chunk, in whichever process.

use crate::maintain::census::Specs;
use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use ndlake_array::Result;

use super::census::ChunkKey;
use super::inventory::{Family, chunk_key, data_files};
use super::links::Links;
use super::plan::Plan;
use super::recode::Recoder;
use crate::chunk::coder::Coder;
use crate::delta::features;
use crate::delta::live_file::FileKind;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use crate::interrupt::check_interrupt;
use crate::parallel;
use crate::rows::data_file::DataFile;
use crate::rows::fetch::Fetch;
use crate::rows::links::{Follower, Wanted};
use crate::rows::locate::{follow, missing_row};
use crate::rows::row::PackedRow;
use crate::spill::map::SpillMap;

/// A chunk's rows that are written, in their new order.
pub(super) struct Work {
    pub family: Family,
    pub kind: FileKind,
    pub recode: bool,
    pub rows: Vec<RowId>,
    pub weight: u64,
}

impl Work {
    /// That of each chunk which has rows in the chosen files, in key order.
    pub fn all<'a>(plan: &'a Plan<'_>) -> impl Iterator<Item = Result<Work>> + 'a {
        plan.inventory
            .families(plan.census)
            .filter_map(|family| family.map(|family| Work::of(plan, family)).transpose())
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    fn of(plan: &Plan<'_>, mut family: Family) -> Option<Work> {
        let recode = plan.recodes(&family);
        family.rows.retain(|row| plan.chosen[row.0].is_some());
        let kind = plan.inventory.files[family.rows.first()?.0].0.live.kind?;
        let mut rows: Vec<RowId> = family
            .rows
            .iter()
            .map(|row| row.1.header().id())
            .filter(|id| !recode || family.uses.contains_key(id))
            .collect();
        // Of several tensors at the head, the first that was written is the one that the others are like.
        rows.sort_by_key(|id| match family.uses.get(id) {
            Some(usage) if usage.at_head => (Ok(*id), Reverse(None)),
            usage => (Err(()), Reverse(Some((usage.copied(), *id)))),
        });
        rows.dedup();
        let weight = family.rows.iter().map(|row| plan.scope.links.weight(&row.1)).sum();
        Some(Work { family, kind, recode, rows, weight })
    }
}

/// The re-encoded chunks that have a delta in a file that is not `known`. Its chain would no
/// longer be what it says.
pub(super) fn disturbed(
    table: &DeltaTable,
    state: &LogState,
    known: &HashSet<Arc<str>>,
    recoded: &SpillMap<ChunkKey, ()>,
) -> Result<HashSet<ChunkKey>> {
    const ENOUGH: usize = 1 << 14;
    let new: Vec<_> = data_files(state).filter(|file| !recoded.is_empty() && !known.contains(&file.path)).collect();
    let mut disturbed = HashSet::new();
    DataFile::open_each(table, &new, |_, file| {
        let deltas: BTreeSet<ChunkKey> = file?.headers().filter(|row| !row.chain.is_empty()).map(chunk_key).collect();
        let recoded = recoded.get_many(&Vec::from_iter(&deltas))?;
        let room = ENOUGH - disturbed.len();
        disturbed.extend(deltas.into_iter().zip(recoded).filter_map(|(key, recoded)| recoded.map(|()| key)).take(room));
        Ok(())
    })?;
    Ok(disturbed)
}

/// Writes the rows of some chunks, each chunk's side by side.
pub(super) fn write_rows(
    table: &DeltaTable,
    specs: &Specs,
    links: Links<'_>,
    works: &[Work],
    mut push: impl FnMut(FileKind, PackedRow) -> Result<()>,
) -> Result<()> {
    let chain = |work: &Work, id: RowId| match work.recode {
        true => follow(id, |id| Ok(work.family.find(id).cloned()))?.or_else(|_| missing_row()),
        false => work.family.find(id).map_or_else(missing_row, |row| Ok(vec![row.clone()])),
    };
    let fetch =
        Fetch::new(table, works.iter().flat_map(|work| work.rows.iter().map(move |&id| chain(work, id))).collect());
    let materializes = matches!(links, Links::Materialize);
    let wanted = works.iter().flat_map(|work| {
        let spec = specs.0.get(&work.family.key.0).filter(|_| work.recode && materializes);
        work.rows.iter().map(move |_| Some(Wanted { spec: spec?, only: None }))
    });
    let fetch = Follower::new(table, &fetch, wanted);
    let features = features::allowed(&table.state());
    let firsts: Vec<usize> =
        works.iter().scan(0, |next, work| Some(std::mem::replace(next, *next + work.rows.len()))).collect();
    let run = |index: usize, emit: &mut dyn FnMut(PackedRow) -> Result<()>| {
        let Work { family: Family { key: (tensor_id, origin), uses, .. }, recode, rows, .. } = &works[index];
        let spec = specs.0.get(tensor_id).filter(|_| *recode);
        let mut recoder = spec.map(|spec| {
            Recoder::new(Coder { spec, origin }, rows.len(), &features, table.chain_factor(), 2 * table.batch_bytes())
        });
        for (offset, id) in rows.iter().enumerate() {
            check_interrupt()?;
            let chain = fetch.take(firsts[index] + offset)?;
            let row = match &mut recoder {
                Some(recoder) if materializes || !chain[0].header.codec.is_link() => recoder.next(&chain, uses[id])?,
                _ => links.carry(&chain[0])?,
            };
            table.meter().bytes_processed.add(row.header.size);
            emit(row)?;
        }
        Ok(())
    };
    // The last chunk is the one that filled the batch, and its history may be of any size, so
    // it goes straight to the file, once the others have.
    let is_huge = works.last().is_some_and(|work| work.weight() > table.batch_bytes());
    let buffered = parallel::map(works.len() - usize::from(is_huge), |index| {
        let mut rows = Vec::new();
        let keep = &mut |row| {
            rows.push(row);
            Ok(())
        };
        run(index, keep).map(|()| rows)
    })?;
    works
        .iter()
        .zip(buffered)
        .try_for_each(|(work, rows)| rows.into_iter().try_for_each(|row| push(work.kind, row)))?;
    works.last().filter(|_| is_huge).map_or(Ok(()), |work| run(works.len() - 1, &mut |row| push(work.kind, row)))
}
