//! Measures the rows of tensors, and remembers the totals below some pages of their chunk maps for the next time.
//!
//! A page never changes, and its rows change only if their files are replaced. So a *tally* holds for as long as the files
//! in it are live. Appends and rolling windows change the pages along the two edges of a tree, so the memo has a
//! tally for each child of those pages, and for each row of the leaves among them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ndlake_array::Result;
use serde::{Deserialize, Serialize};

use super::inventory::{Inventory, Need, Unopened, no_needs};
use super::ledger::{data_files, digest};
use super::parts::{RowKey, row_key};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::{ChunkEntry, RowId};
use crate::history::scan;
use crate::history::tree::{self, Child, Node, PageRef, check_depth};
use crate::metadata::memo::{self, Memo};
use crate::read::tensor::Tensor;
use crate::rows::locate::{follow_bases, missing_row};
use crate::spill::map::SpillMap;
use crate::stream::next_if;

const PATH: &str = "_ndlake/usage";
/// The memo is neither read nor written for tensors with fewer chunks.
const WORTH_REMEMBERING: u64 = 2048;

/// Totals over some chunks.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub chunks: u64,
    pub linked_chunks: u64,
    pub cells: u64,
    pub text_bytes: u64,
    pub stored_bytes: u64,
    pub deltas: u64,
    pub max_chain: u64,
    /// The digests of the files.
    pub files: BTreeSet<u64>,
}

impl Tally {
    fn add(&mut self, other: &Tally) {
        self.chunks += other.chunks;
        self.linked_chunks += other.linked_chunks;
        self.cells += other.cells;
        self.text_bytes += other.text_bytes;
        self.stored_bytes += other.stored_bytes;
        self.deltas += other.deltas;
        self.max_chain = self.max_chain.max(other.max_chain);
        self.files.extend(&other.files);
    }
}

/// What a memo knows about the part of a chunk map below one page.
#[derive(Clone, Serialize, Deserialize)]
enum Note {
    Total(Tally),
    /// The page is on an edge, and each of these children has a note.
    Pages(Vec<PageRef>),
    /// The page is a leaf on an edge, and each of these rows has a tally.
    Rows(Vec<RowId>),
}

#[derive(Default, Serialize, Deserialize)]
struct Remembered {
    pages: BTreeMap<PageRef, Note>,
    rows: BTreeMap<RowId, Tally>,
}

impl Memo for Remembered {
    const LAYOUT: u64 = 1;
}

impl Remembered {
    /// Forgets what depends on a file that is not `live`.
    fn retain(&mut self, live: &HashSet<u64>) {
        let is_valid = |tally: &Tally| tally.files.iter().all(|file| live.contains(file));
        self.rows.retain(|_, tally| is_valid(tally));
        self.pages.retain(|_, note| !matches!(note, Note::Total(tally) if !is_valid(tally)));
    }

    /// Whether all below `page` is known.
    fn has(&self, page: PageRef) -> bool {
        match self.pages.get(&page) {
            Some(Note::Total(_)) => true,
            Some(Note::Pages(children)) => children.iter().all(|&child| self.has(child)),
            Some(Note::Rows(rows)) => rows.iter().all(|row| self.rows.contains_key(row)),
            None => false,
        }
    }
}

/// What a tally is remembered as.
#[derive(Clone, Copy)]
enum Place {
    Nowhere,
    Page(PageRef),
    Row(RowId),
}

/// A part of one tensor's map that has a tally of its own.
struct Branch {
    tensor: usize,
    place: Place,
    tally: Tally,
}

struct Survey<'a> {
    table: &'a DeltaTable,
    tensors: &'a [Tensor],
    remembered: Remembered,
    branches: Vec<Branch>,
    /// The notes of the pages on the edges.
    edges: BTreeMap<PageRef, Note>,
    /// The rows to measure, each with the index of a branch that has it and a number that tells equal ones apart.
    rows: SpillMap<(RowKey, usize, u64), ()>,
    inventory: Inventory,
    measured: u64,
}

impl Survey<'_> {
    /// Adds a branch whose rows are to be measured.
    fn add_entries(
        &mut self,
        index: usize,
        place: Place,
        entries: impl Iterator<Item = Result<ChunkEntry>>,
    ) -> Result<()> {
        let tensor = &self.tensors[index];
        let mut tally = Tally::default();
        for entry in entries {
            let entry = entry?;
            tally.chunks += 1;
            tally.cells += entry.cell_count();
            tally.text_bytes += if tensor.dtype().is_text() { entry.text_bytes() } else { 0 };
            let key = row_key(&tensor.entry, &entry);
            let slot = tensor.spec().slot(entry.row_origin());
            self.inventory.needs.insert(key.clone(), Need { slot, ..Need::default() })?;
            self.rows.insert((key, self.branches.len(), tally.chunks), ())?;
        }
        self.measured += tally.chunks;
        self.branches.push(Branch { tensor: index, place, tally });
        Ok(())
    }

    /// Adds the branch of a row if it is remembered, and returns whether it is.
    fn recall_row(&mut self, tensor: usize, row: RowId) -> bool {
        let tally = self.remembered.rows.get(&row).cloned();
        let is_known = tally.is_some();
        self.branches.extend(tally.map(|tally| Branch { tensor, place: Place::Row(row), tally }));
        is_known
    }

    /// Adds the branches below a page that is remembered. If it is no longer `on_edge`, they become one.
    fn recall_page(&mut self, tensor: usize, page: PageRef, on_edge: bool) {
        let first = self.branches.len();
        let note = self.remembered.pages[&page].clone();
        match &note {
            Note::Total(tally) => {
                return self.branches.push(Branch { tensor, place: Place::Page(page), tally: tally.clone() });
            }
            Note::Pages(children) => children.iter().for_each(|&child| self.recall_page(tensor, child, on_edge)),
            Note::Rows(rows) => rows.iter().for_each(|&row| _ = self.recall_row(tensor, row)),
        }
        if on_edge {
            self.edges.insert(page, note);
        } else {
            let mut tally = Tally::default();
            self.branches.drain(first..).for_each(|branch| tally.add(&branch.tally));
            self.branches.push(Branch { tensor, place: Place::Page(page), tally });
        }
    }

    /// Adds branches for all that is below `node`. `edges` says whether it is on the first and on the last edge of its map.
    fn add_children(&mut self, index: usize, node: &Node<ChunkEntry>, edges: [bool; 2], depth: usize) -> Result<()> {
        check_depth(depth)?;
        let table = self.table;
        let unknown = node.pages.iter().map(|child| child.page).filter(|&page| !self.remembered.has(page));
        tree::load::<ChunkEntry>(table, &Vec::from_iter(unknown))?;
        for (position, &Child { page, .. }) in node.pages.iter().enumerate() {
            let edges = [edges[0] && position == 0, edges[1] && position + 1 == node.pages.len()];
            if self.remembered.has(page) {
                self.recall_page(index, page, edges.contains(&true));
                continue;
            }

            let below = tree::load_one::<ChunkEntry>(table, Some(page))?;
            let children = Vec::from_iter(below.pages.iter().map(|child| child.page));
            let rows = Vec::from_iter(below.entries.iter().map(|entry| entry.row));
            let is_partly_known = children.iter().any(|child| self.remembered.pages.contains_key(child))
                || rows.iter().any(|row| self.remembered.rows.contains_key(row));
            if !is_partly_known && !edges.contains(&true) {
                self.add_entries(index, Place::Page(page), scan::walk(&below, table, |_, _| true, |_| true))?;
                continue;
            }

            self.add_children(index, &below, edges, depth + 1)?;
            for entry in &below.entries {
                if !self.recall_row(index, entry.row) {
                    self.add_entries(index, Place::Row(entry.row), [Ok(entry.clone())].into_iter())?;
                }
            }
            self.edges.insert(page, if rows.is_empty() { Note::Pages(children) } else { Note::Rows(rows) });
        }
        Ok(())
    }

    /// Finds the chain of each row, and adds it to the tally of its branch.
    fn measure_rows(&mut self) -> Result<()> {
        self.inventory.complete(self.table)?;
        let mut rows = self.rows.iter().peekable();
        for chunk in self.inventory.chunks() {
            let chunk = chunk?;
            while let Some((((_, id), branch, _), ())) = next_if(&mut rows, |(((key, _), ..), ())| *key == chunk.key)? {
                let Branch { tensor, tally, .. } = &mut self.branches[branch];
                let chain = follow_bases(id, |id| Ok(chunk.find(id).cloned()));
                let chain =
                    self.tensors[*tensor].in_context(chain.and_then(|chain| chain.or_else(|_| missing_row())))?;
                tally.linked_chunks += u64::from(chain[0].header().codec.is_link());
                tally.deltas += chain.len() as u64 - 1;
                tally.max_chain = tally.max_chain.max(chain.len() as u64 - 1);
                tally.stored_bytes += chain.iter().map(|row| row.header().size).sum::<u64>();
                tally.files.extend(chain.iter().filter_map(|row| row.file()).map(|file| digest(file)));
            }
        }
        Ok(())
    }

    fn into_memo(self) -> Remembered {
        let mut memo = Remembered { pages: self.edges, rows: BTreeMap::new() };
        for Branch { place, tally, .. } in self.branches {
            match place {
                Place::Nowhere => {}
                Place::Page(page) => _ = memo.pages.insert(page, Note::Total(tally)),
                Place::Row(row) => _ = memo.rows.insert(row, tally),
            }
        }
        memo
    }
}

/// The tally of each tensor. It reads chunk maps and the files' indexes, each once, and no payload. With `remembers`, it
/// replaces the memo if it had anything to add.
pub(super) fn tallies(table: &DeltaTable, state: &LogState, tensors: &[Tensor], remembers: bool) -> Result<Vec<Tally>> {
    let is_large = tensors.iter().map(Tensor::chunk_count).sum::<u64>() >= WORTH_REMEMBERING;
    let mut remembered = if is_large { memo::read(table, PATH)?.unwrap_or_default() } else { Remembered::default() };
    if !remembered.pages.is_empty() {
        remembered.retain(&data_files(state).map(|file| digest(file)).collect());
    }

    let unopened = data_files(state).map(|live| Unopened { live: live.clone(), outside_bases: None });
    let mut survey = Survey {
        table,
        tensors,
        remembered,
        branches: Vec::new(),
        edges: BTreeMap::new(),
        rows: SpillMap::new(&table.spill_space()),
        inventory: Inventory::new(table, unopened.collect(), no_needs(table)),
        measured: 0,
    };
    for (index, tensor) in tensors.iter().enumerate() {
        tensor.in_context(survey.add_children(index, &tensor.entry.map, [true; 2], 0))?;
    }
    let has_news = survey.measured > 0;
    for (index, tensor) in tensors.iter().enumerate() {
        survey.add_entries(index, Place::Nowhere, tensor.entry.map.entries.iter().cloned().map(Ok))?;
    }
    survey.measure_rows()?;

    let mut totals = vec![Tally::default(); tensors.len()];
    for branch in &survey.branches {
        totals[branch.tensor].add(&branch.tally);
    }
    if remembers && is_large && has_news {
        memo::write(table, PATH, &survey.into_memo())?;
    }
    Ok(totals)
}
