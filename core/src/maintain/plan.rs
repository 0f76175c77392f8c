//! Decides which chunks compaction re-encodes, and which files it rewrites.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ndlake_array::Result;

use super::census::{Census, ChunkKey};
use super::inventory::{Family, Inventory};
use super::links::Links;
use crate::chunk::spec::Codec;
use crate::delta::live_file::LiveFile;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::rows::data_file::RowFile;
use crate::rows::locate::RowLocation;
use crate::rows::packer::FileLimits;

pub(super) const SMALL_FILE_BYTES: u64 = 32 << 20;

/// How much to do.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    /// False to do no more than get rid of expired rows.
    pub tidy: bool,
    /// Chunks to leave as they are, because writers keep building on them. `None` for all.
    pub busy: Option<&'a HashSet<ChunkKey>>,
    pub links: Links<'a>,
}

pub(super) struct Plan<'a> {
    pub census: &'a Census,
    pub inventory: Inventory,
    pub scope: Scope<'a>,
    /// For each file, the weight of its rows if it is to be rewritten.
    pub chosen: Vec<Option<u64>>,
    pub chunks_recoded: u64,
    pub rows_dropped: u64,
}

impl<'a> Plan<'a> {
    pub fn new(table: &DeltaTable, state: &LogState, census: &'a Census, scope: Scope<'a>) -> Result<Self> {
        let mut plan = Plan {
            census,
            inventory: Inventory::take(table, state)?,
            scope,
            chosen: Vec::new(),
            chunks_recoded: 0,
            rows_dropped: 0,
        };
        let files = &plan.inventory.files;
        let is_small = |(file, rows): &(Arc<RowFile>, usize)| {
            file.live.size() < SMALL_FILE_BYTES && *rows < FileLimits::COMPACT.rows / 2
        };
        let sort = |file: &RowFile| (file.live.kind, file.has_lists);
        let mut small: HashMap<_, usize> = HashMap::new();
        files.iter().filter(|file| is_small(file)).for_each(|file| *small.entry(sort(&file.0)).or_default() += 1);
        let is_untidy = |file: &(Arc<RowFile>, usize)| {
            file.0.foreign.is_some()
                || file.0.live.add.deletion_vector.is_some()
                || is_small(file) && small[&sort(&file.0)] > 1
        };
        let mut weights: Vec<(bool, u64)> = files.iter().map(|file| (scope.tidy && is_untidy(file), 0)).collect();
        let mut recoded = 0;
        let mut dropped = 0;
        for family in plan.inventory.families(census) {
            let family = family?;
            let recodes = plan.recodes(&family);
            for (file, row) in &family.rows {
                let moves = matches!(scope.links, Links::Move(_)) && row.header().codec.is_link();
                weights[*file] = (weights[*file].0 || recodes || moves, weights[*file].1 + scope.links.weight(row));
            }
            if recodes {
                (recoded, dropped) = (
                    recoded + u64::from(!family.uses.is_empty()),
                    dropped + (family.rows.len() - family.uses.len()) as u64,
                );
            }
        }
        plan.chosen = weights.into_iter().map(|(is_chosen, weight)| is_chosen.then_some(weight)).collect();
        (plan.chunks_recoded, plan.rows_dropped) = (recoded, dropped);
        Ok(plan)
    }

    /// Whether the chunk's rows are encoded anew, without those that no version needs.
    pub fn recodes(&self, family: &Family) -> bool {
        let is_raw = self.census.specs.0.get(&family.key.0).is_some_and(|spec| spec.codec == Codec::Raw);
        let is_degraded = |(_, row): &(usize, RowLocation)| {
            let (header, Some(usage)) = (row.header(), family.uses.get(&row.header().id())) else { return true };
            let is_shared =
                matches!(header.chain[..], [base] if family.uses.get(&base).is_some_and(|base| base.at_head));
            let is_far =
                usage.at_head && !header.chain.is_empty() && !is_shared || usage.linked && header.chain.len() > 1;
            matches!(self.scope.links, Links::Materialize) && header.codec.is_link()
                || self.scope.tidy && !is_raw && (is_far || !header.settled && family.rows.len() > 1)
        };
        self.scope.busy.is_some_and(|busy| !busy.contains(&family.key)) && family.rows.iter().any(is_degraded)
    }

    pub fn chosen_files(&self) -> impl Iterator<Item = (usize, &Arc<LiveFile>)> {
        self.inventory
            .files
            .iter()
            .map(|file| &file.0.live)
            .enumerate()
            .filter(|(index, _)| self.chosen[*index].is_some())
    }
}
