//! Decides which chunks compaction re-encodes, and which files it rewrites.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ndlake_array::Result;

use super::census::{Census, ChunkKey};
use super::inventory::{Family, Inventory};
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
}

/// What a row costs to rewrite, as bytes.
pub(super) fn weight(row: &RowLocation) -> u64 {
    row.header().size.clamp(2 << 10, 1 << 32)
}

pub(super) struct Plan<'a> {
    pub census: &'a Census,
    pub inventory: Inventory,
    scope: Scope<'a>,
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
        let mut small: HashMap<_, usize> = HashMap::new();
        files.iter().filter(|file| is_small(file)).for_each(|file| *small.entry(file.0.live.kind).or_default() += 1);
        let is_untidy =
            |file: &(Arc<RowFile>, usize)| file.0.foreign.is_some() || is_small(file) && small[&file.0.live.kind] > 1;
        let mut weights: Vec<(bool, u64)> = files.iter().map(|file| (scope.tidy && is_untidy(file), 0)).collect();
        let (mut recoded, mut dropped) = (0, 0);
        for family in plan.inventory.families(census) {
            let family = family?;
            let recodes = plan.recodes(&family);
            family
                .rows
                .iter()
                .for_each(|(file, row)| weights[*file] = (weights[*file].0 || recodes, weights[*file].1 + weight(row)));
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
            let is_far = usage.at_head && !header.chain.is_empty() || usage.linked && header.chain.len() > 1;
            self.scope.tidy && !is_raw && (is_far || !header.settled && family.rows.len() > 1)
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
