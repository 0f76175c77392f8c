//! Rewrites the rows of chunks for compaction, in the process that made the plan or in a worker. Each row is dropped,
//! re-encoded ("recoded") or copied as it is.
//!
//! A row is at the head if the newest version of `main` uses it. A link is a row that refers to cells in files outside
//! the lake, and to materialize it is to copy those cells in.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use ndlake_array::{Result, fail};

use super::fate::Fate;
use super::inventory::{ChunkRows, StoredRow};
use super::links::LinkAction;
use super::parts::Specs;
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
    pub chunk: ChunkRows,
    pub kind: FileKind,
    /// The rows to write, in their new order.
    pub rows: Vec<RowId>,
    /// Those of `rows` that are recoded.
    pub recoded: BTreeSet<RowId>,
    pub dropped: BTreeSet<RowId>,
    /// A whole row that stays as it is, and on which the recoded rows may stand.
    pub anchor: Option<RowId>,
    /// The rough cost of the rewrite, in bytes.
    pub weight: u64,
}

/// The order in which the rows of a chunk are written.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum WriteOrder {
    /// Rows at the head come first, oldest first. There are several if a tensor was copied or written like another. The
    /// oldest is then stored whole, and the others may be deltas on it.
    AtHead(RowId),
    /// Then come the other rows, newest first.
    Behind(Reverse<RowId>),
}

impl WriteOrder {
    fn of(chunk: &ChunkRows, id: RowId) -> Self {
        if chunk.need(id).at_head { WriteOrder::AtHead(id) } else { WriteOrder::Behind(Reverse(id)) }
    }
}

impl ChunkRewrite {
    /// The rewrite of each chunk that has rows in the plan's chosen files, in key order.
    pub fn all<'a>(plan: &'a Plan<'_>, specs: &'a Specs) -> impl Iterator<Item = Result<ChunkRewrite>> + 'a {
        plan.inventory.chunks().filter_map(|chunk| chunk.map(|chunk| ChunkRewrite::of(plan, specs, chunk)).transpose())
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// Whether a writer's new delta for the chunk could stand on a row that is no longer as it was.
    pub fn changes_rows(&self) -> bool {
        !self.dropped.is_empty() || !self.recoded.is_empty()
    }

    /// `None` if the chunk has no row in a chosen file.
    fn of(plan: &Plan<'_>, specs: &Specs, chunk: ChunkRows) -> Option<ChunkRewrite> {
        let chosen = || chunk.stored.iter().filter(|row| plan.is_chosen(row));
        let kind = plan.inventory.live_file(chosen().next()?.file_index).kind?;
        let is_apart = |row: &StoredRow| plan.files[row.file_index].is_apart;
        let Fate { dropped, recoded, .. } = Fate::of(&chunk, plan.scope, specs, |row| plan.is_chosen(row), is_apart);

        let mut rows = Vec::from_iter(chosen().map(|row| row.header().id()).filter(|id| !dropped.contains(id)));
        rows.sort_by_key(|&id| WriteOrder::of(&chunk, id));
        rows.dedup();

        let staying =
            chunk.used().map(StoredRow::header).filter(|row| !recoded.is_empty() && !recoded.contains(&row.id()));
        let whole = staying.filter(|row| row.chain.is_empty() && !row.codec.is_link()).map(|row| row.id());
        let anchor = whole.min_by_key(|&id| WriteOrder::of(&chunk, id));

        let anchor_weight = anchor.and_then(|id| chunk.find(id)).map_or(0, |row| row.header().size);
        let weight = anchor_weight + chosen().map(|row| plan.scope.links.weight(row.header())).sum::<u64>();
        Some(ChunkRewrite { chunk, kind, rows, recoded, dropped, anchor, weight })
    }

    /// The rows to fetch: the anchor, and then those to write.
    fn fetched(&self) -> impl Iterator<Item = RowId> + '_ {
        self.anchor.into_iter().chain(self.rows.iter().copied())
    }

    /// What to fetch for the row `id`: its whole chain to recode it, or else the row alone.
    fn chain_to_fetch(&self, id: RowId) -> Result<Chain> {
        if self.recoded.contains(&id) {
            follow_bases(id, |id| Ok(self.chunk.find(id).cloned()))?.or_else(|_| missing_row())
        } else {
            self.chunk.find(id).map_or_else(missing_row, |row| Ok(vec![row.clone()]))
        }
    }
}

/// Gives `push` the new rows of some chunks, each chunk's side by side, and each with the index of its rewrite.
pub(super) fn write_rows(
    table: &DeltaTable,
    specs: &Specs,
    links: LinkAction<'_>,
    rewrites: &[ChunkRewrite],
    push: impl FnMut(usize, PackedRow) -> Result<()>,
) -> Result<()> {
    // `first_chains` says where each chunk's chains begin.
    let mut chains = Vec::new();
    let mut first_chains = Vec::with_capacity(rewrites.len());
    for rewrite in rewrites {
        first_chains.push(chains.len());
        chains.extend(rewrite.fetched().map(|id| rewrite.chain_to_fetch(id)));
    }
    let fetch = Fetch::new(table, chains);
    let wanted = rewrites.iter().flat_map(|rewrite| {
        let spec = specs.by_id.get(&rewrite.chunk.key.0);
        rewrite
            .fetched()
            .map(move |id| Some(WantedCells { spec: spec.filter(|_| rewrite.recoded.contains(&id))?, only: None }))
    });
    let follower = LinkFollower::new(table, &fetch, wanted);

    let features = features::allowed(&table.state());
    let rewrite_chunk = |index: usize, emit: &mut dyn FnMut(PackedRow) -> Result<()>| {
        let ChunkRewrite { chunk, recoded, rows, anchor, .. } = &rewrites[index];
        let (tensor_id, origin) = &chunk.key;
        let mut chains = (first_chains[index]..).map(|number| follower.take(number));
        let mut recoder = specs.by_id.get(tensor_id).filter(|_| !recoded.is_empty()).map(|spec| {
            Recoder::new(
                Coder { spec, origin },
                recoded.len(),
                &features,
                table.chain_factor(),
                2 * table.batch_bytes(),
            )
        });
        if let (Some((&id, chain)), Some(recoder)) = (anchor.iter().zip(&mut chains).next(), &mut recoder) {
            recoder.stand_on(&chain?, chunk.need(id))?;
        }

        for (id, chain) in rows.iter().zip(chains) {
            check_interrupt()?;
            let row = match &mut recoder {
                _ if !recoded.contains(id) => links.repack(&chain?[0])?,
                Some(recoder) => recoder.next(&chain?, chunk.need(*id))?,
                None => fail!(Damaged, "no kept version describes the tensor of a row that is in use"),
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
    mut push: impl FnMut(usize, PackedRow) -> Result<()>,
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

    for (index, rows) in buffered.into_iter().enumerate() {
        for row in rows {
            push(index, row)?;
        }
    }
    if huge.is_some() {
        rewrite_chunk(rewrites.len() - 1, &mut |row| push(rewrites.len() - 1, row))?;
    }
    Ok(())
}
