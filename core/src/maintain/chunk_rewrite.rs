//! Rewrites the rows of chunks for compaction, in the process that made the plan or in a worker. A chunk's rows are
//! either re-encoded or copied as they are.
//!
//! A row is unused if no unexpired version refers to it, and at the head if the newest version of `main` does. A link
//! is a row that refers to cells in files outside the lake, and to materialize it is to copy those cells in.

use std::cmp::Reverse;

use ndlake_array::Result;

use super::census::{RowUse, Specs};
use super::inventory::ChunkRows;
use super::links::LinkAction;
use super::plan::Plan;
use super::recode::Recoder;
use crate::chunk::coder::Coder;
use crate::delta::features;
use crate::delta::live_file::FileKind;
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use crate::rows::fetch::Fetch;
use crate::rows::links::{LinkFollower, WantedCells};
use crate::rows::locate::{Chain, follow_bases, missing_row};
use crate::rows::row::PackedRow;
use ndlake_runtime::interrupt::check_interrupt;
use ndlake_runtime::parallel;

/// What compaction does to one chunk.
pub(super) struct ChunkRewrite {
    /// The chunk, with only those of its stored rows that lie in files to be replaced.
    pub chunk: ChunkRows,
    pub kind: FileKind,
    /// Whether the rows are re-encoded, and the unused ones dropped. Otherwise all are copied.
    pub recode: bool,
    /// The rows to write, in their new order.
    pub rows: Vec<RowId>,
    /// The rough cost of the rewrite, in bytes.
    pub weight: u64,
}

/// The order in which the rows of a chunk are written.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum WriteOrder {
    /// Rows at the head come first, oldest first. There are several if a tensor was copied or written like another. The
    /// oldest is then stored whole, and the others may be deltas on it.
    AtHead(RowId),
    /// Then come the other rows, newest first, and the unused ones last.
    Behind(Reverse<(Option<RowUse>, RowId)>),
}

impl ChunkRewrite {
    /// The rewrite of each chunk that has rows in the plan's chosen files, in key order.
    pub fn all<'a>(plan: &'a Plan<'_>) -> impl Iterator<Item = Result<ChunkRewrite>> + 'a {
        let chunks = plan.inventory.chunks(plan.census);
        chunks.filter_map(|chunk| chunk.map(|chunk| ChunkRewrite::of(plan, chunk)).transpose())
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// `None` if the chunk has no row in a chosen file.
    fn of(plan: &Plan<'_>, mut chunk: ChunkRows) -> Option<ChunkRewrite> {
        let recode = plan.recodes(&chunk);
        chunk.stored.retain(|row| plan.chosen[row.file_index].is_some());
        let kind = plan.inventory.live_file(chunk.stored.first()?.file_index).kind?;

        let ids = chunk.stored.iter().map(|row| row.header().id());
        let mut rows: Vec<RowId> = ids.filter(|id| !recode || chunk.uses.contains_key(id)).collect();
        rows.sort_by_key(|id| match chunk.uses.get(id) {
            Some(row_use) if row_use.at_head => WriteOrder::AtHead(*id),
            row_use => WriteOrder::Behind(Reverse((row_use.copied(), *id))),
        });
        rows.dedup();

        let weight = chunk.stored.iter().map(|row| plan.scope.links.weight(row.header())).sum();
        Some(ChunkRewrite { chunk, kind, recode, rows, weight })
    }

    /// What to fetch for the row `id`: its whole chain to re-encode it, or the row alone to copy it.
    fn chain_to_fetch(&self, id: RowId) -> Result<Chain> {
        if self.recode {
            follow_bases(id, |id| Ok(self.chunk.find(id).cloned()))?.or_else(|_| missing_row())
        } else {
            self.chunk.find(id).map_or_else(missing_row, |row| Ok(vec![row.clone()]))
        }
    }
}

/// Gives `push` the new rows of some chunks, each chunk's side by side.
pub(super) fn write_rows(
    table: &DeltaTable,
    specs: &Specs,
    links: LinkAction<'_>,
    rewrites: &[ChunkRewrite],
    push: impl FnMut(FileKind, PackedRow) -> Result<()>,
) -> Result<()> {
    // One chain is fetched for each row to write. `first_chains` says where each chunk's begin.
    let mut chains = Vec::new();
    let mut first_chains = Vec::with_capacity(rewrites.len());
    for rewrite in rewrites {
        first_chains.push(chains.len());
        chains.extend(rewrite.rows.iter().map(|&id| rewrite.chain_to_fetch(id)));
    }
    let fetch = Fetch::new(table, chains);
    let materializes = matches!(links, LinkAction::Materialize);
    let wanted = rewrites.iter().flat_map(|rewrite| {
        let spec = specs.by_id.get(&rewrite.chunk.tensor_id()).filter(|_| rewrite.recode && materializes);
        rewrite.rows.iter().map(move |_| Some(WantedCells { spec: spec?, only: None }))
    });
    let follower = LinkFollower::new(table, &fetch, wanted);

    let features = features::allowed(&table.state());
    let rewrite_chunk = |index: usize, emit: &mut dyn FnMut(PackedRow) -> Result<()>| {
        let ChunkRewrite { chunk, recode, rows, .. } = &rewrites[index];
        let (tensor_id, origin) = &chunk.key;
        let spec = specs.by_id.get(tensor_id).filter(|_| *recode);
        let mut recoder = spec.map(|spec| {
            Recoder::new(Coder { spec, origin }, rows.len(), &features, table.chain_factor(), 2 * table.batch_bytes())
        });
        for (offset, id) in rows.iter().enumerate() {
            check_interrupt()?;
            let chain = follower.take(first_chains[index] + offset)?;
            let has_cells = materializes || !chain[0].header.codec.is_link();
            let row = match &mut recoder {
                Some(recoder) if has_cells => recoder.next(&chain, chunk.uses[id])?,
                _ => links.repack(&chain[0])?,
            };
            table.meter().bytes_processed.add(row.header.size);
            emit(row)?;
        }
        Ok(())
    };
    push_in_order(table, rewrites, rewrite_chunk, push)
}

/// Runs `rewrite_chunk` for the index of each rewrite, on all cores, and gives `push` the rows that it emits in order.
fn push_in_order(
    table: &DeltaTable,
    rewrites: &[ChunkRewrite],
    rewrite_chunk: impl Fn(usize, &mut dyn FnMut(PackedRow) -> Result<()>) -> Result<()> + Sync,
    mut push: impl FnMut(FileKind, PackedRow) -> Result<()>,
) -> Result<()> {
    // The last chunk is the one that filled the batch, and its history may be of any size. If it is too large to
    // buffer, it goes straight to the file after the others.
    let huge = rewrites.last().filter(|rewrite| rewrite.weight > table.batch_bytes());
    let buffered = parallel::map(rewrites.len() - usize::from(huge.is_some()), |index| {
        let mut rows = Vec::new();
        rewrite_chunk(index, &mut |row| {
            rows.push(row);
            Ok(())
        })?;
        Ok(rows)
    })?;

    for (rewrite, rows) in rewrites.iter().zip(buffered) {
        for row in rows {
            push(rewrite.kind, row)?;
        }
    }
    if let Some(rewrite) = huge {
        rewrite_chunk(rewrites.len() - 1, &mut |row| push(rewrite.kind, row))?;
    }
    Ok(())
}
