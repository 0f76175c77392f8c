//! Cuts a grid into blocks of rows, and shares those out among the cores.
//!
//! A grid is a table over the cells of a shape. Its listing says which cells are rows, and its boxes narrow those down.
//!
//! The leader is a sparse tensor whose stored cells are the rows, or a dense tensor that is the only array read and has
//! just the grid's axes. If there is a leader, its stored chunks are the blocks. If every cell is a row, slabs (boxes
//! of whole chunks) can be the blocks. The other listings make their own blocks. A wave is the blocks that are worked
//! on together before their results are handed over.

use ndlake_core::{ChunkInfo, Result, Selection};
use ndlake_dataset::Summary;
use ndlake_runtime::parallel;
use parking_lot::Mutex;

use super::block::{Block, plan};
use super::chunk_rows::ChunkRows;
use super::column::Column;
use super::listing::Listing;
use super::pipeline::{Leader, Pipeline};
use crate::context::{Context, threads};
use crate::field::Stored;

/// How many blocks are worked on before their results are handed over.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    /// Few blocks, since the results are as large as the blocks, and a limit may need only the first.
    Rows,
    /// Many blocks, since the work only updates totals and its results take no room.
    Totals,
    /// One block, on this thread, since the other cores have work of their own.
    Alone,
}

/// Takes the summary (statistics) of a chunk in place of its cells. Returns false if the cells are needed after all.
pub(crate) type Summarise<'a> = &'a mut dyn FnMut(&ChunkInfo, &Summary) -> Result<bool>;

/// How many of the first chunks make a wave. A wave ends at `most_chunks` chunks, or once it has `most_cells` cells.
fn chunks_in_wave(chunks: &[ChunkInfo], most_chunks: usize, most_cells: u64) -> usize {
    let mut cells = 0u64;
    let mut count = 0;
    while count < chunks.len().min(most_chunks) && cells < most_cells {
        cells = cells.saturating_add(chunks[count].cell_count());
        count += 1;
    }
    count
}

impl Pipeline {
    /// Calls `work` with each block on any core, and `done` with the results in the order of the blocks.
    pub fn run<T: Send>(
        &self,
        context: &Context,
        pace: Pace,
        summarise: Option<Summarise<'_>>,
        work: impl Fn(&Block) -> Result<T> + Sync,
        mut done: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let grid = &self.grid;
        let mut in_turn = |block: Block| done(work(&block)?);
        match (&grid.listing, self.leader()) {
            _ if grid.boxes.list.is_empty() => Ok(()),
            (Listing::Every, _) if pace == Pace::Alone => self.by_slabs(pace, work, done),
            (Listing::Every, None) => {
                self.count_chunks_outside(context);
                self.by_slabs(pace, work, done)
            }
            (_, Some(leader)) => self.by_chunks(context, pace, leader, summarise, work, done),
            (Listing::History(history), _) => history.each_block(&grid.boxes, &mut in_turn),
            (Listing::Diff(diff), _) => diff.each_block(&grid.boxes, &mut in_turn),
            (Listing::Chunks(rows), _) => {
                rows.each_block(self.used.iter().any(|&column| column >= ChunkRows::CELLS), &mut in_turn)
            }
            (Listing::Nearest(search), _) => {
                let (points, scores) = search.run(&grid.lake, context)?;
                in_turn(Block::of_points(points, &grid.boxes, vec![scores])?)
            }
            (Listing::Set(_), None) => Ok(()),
        }
    }

    /// Counts as skipped the chunks of the used tensors that lie outside the bounds of the grid's boxes.
    pub fn count_chunks_outside(&self, context: &Context) {
        let outside = |&column: &usize| {
            let Column::Cells(placed) = &self.grid.columns[column] else { return None };
            let tensor = placed.field.downcast::<Stored>()?.tensor();
            let region = placed.field_selection(&Selection::of_region(&self.grid.boxes.bounds()?))?.bounds();
            let along = |(axis, &len): (usize, &u64)| region.end(axis).div_ceil(len) - region.origin[axis] / len;
            let inside = tensor.spec().layout.chunks()?.iter().enumerate().map(along).fold(1, u64::saturating_mul);
            Some(tensor.grid_size().saturating_sub(inside))
        };
        let skipped = self.used.iter().filter_map(outside).fold(0, u64::saturating_add);
        context.count(|counts| counts.chunks_skipped = counts.chunks_skipped.saturating_add(skipped));
    }

    /// Whether the statistics of a chunk allow that some row passes the filters. `column` has the values of `stored`.
    fn may_pass(&self, column: usize, stored: &Stored, chunk: &ChunkInfo) -> bool {
        let filters = &self.grid.filters;
        filters.is_empty()
            || stored
                .summary(chunk)
                .is_none_or(|summary| filters.iter().all(|filter| filter.may_hold(column, &summary)))
    }

    /// Runs with the chunks of the leader as blocks. They are fetched ahead of the threads that decode them.
    fn by_chunks<T: Send>(
        &self,
        context: &Context,
        pace: Pace,
        leader: Leader<'_>,
        mut summarise: Option<Summarise<'_>>,
        work: impl Fn(&Block) -> Result<T> + Sync,
        mut done: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let Leader { column, stored } = leader;
        let boxes = &self.grid.boxes;
        let tensor = stored.tensor();
        let lists_all = self.grid.listing.is_every();
        let most_cells = if pace == Pace::Rows { self.grid.most_cells(&self.used) } else { u64::MAX };
        let mut most_chunks = if pace == Pace::Rows { 1 } else { usize::MAX };
        let mut kept = 0;

        plan(tensor, boxes, |chunks| {
            let mut wanted = Vec::new();
            for chunk in chunks {
                if column.is_some_and(|column| !self.may_pass(column, stored, &chunk)) {
                    continue;
                }
                kept += 1;
                // A summary covers all cells of a dense chunk, or the set cells of a sparse one. They must all be rows.
                let is_summary_of_rows = lists_all != tensor.spec().layout.is_sparse()
                    && boxes.list.iter().any(|selection| selection.covers(chunk.region()));
                if let Some(summarise) = summarise.as_mut().filter(|_| is_summary_of_rows)
                    && let Some(summary) = stored.summary(&chunk)
                    && summarise(&chunk, &summary)?
                {
                    context.count(|counts| counts.chunks_from_statistics += 1);
                    continue;
                }
                wanted.push(chunk);
            }

            let mut rest = &wanted[..];
            while !rest.is_empty() {
                let (wave, later) = rest.split_at(chunks_in_wave(rest, most_chunks, most_cells));
                let results = Vec::from_iter(wave.iter().map(|_| Mutex::new(Vec::new())));
                tensor.read_chunks_for(boxes.only(), wave, |index, chunk| {
                    let blocks = Block::of_chunk(stored, chunk, wave[index].region(), boxes, lists_all)?;
                    *results[index].lock() = blocks.iter().map(&work).collect::<Result<_>>()?;
                    Ok(())
                })?;
                results.into_iter().flat_map(Mutex::into_inner).try_for_each(&mut done)?;
                most_chunks = most_chunks.saturating_mul(2);
                rest = later;
            }
            Ok(())
        })?;

        context.count(|counts| {
            counts.chunks_skipped = counts.chunks_skipped.saturating_add(tensor.grid_size().saturating_sub(kept))
        });
        Ok(())
    }

    /// Whether the statistics of some stored column show that no cell of a box passes.
    fn is_ruled_out(&self, cells: &Selection) -> Result<bool> {
        for column in self.grid.filters.iter().flat_map(|filter| filter.columns()) {
            let Column::Cells(placed) = &self.grid.columns[column] else { continue };
            let stored = placed.field.downcast::<Stored>().filter(|stored| !stored.tensor().spec().layout.is_sparse());
            let Some((stored, selection)) = stored.zip(placed.field_selection(cells)) else { continue };
            let chunks = stored.tensor().plan(&selection)?.collect::<Result<Vec<_>>>()?;
            if !chunks.iter().flatten().any(|chunk| self.may_pass(column, stored, chunk)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Runs with slabs of the boxes as blocks. Each field is read for each slab.
    fn by_slabs<T: Send>(
        &self,
        pace: Pace,
        work: impl Fn(&Block) -> Result<T> + Sync,
        mut done: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let boxes = &self.grid.boxes;
        let chunks = self.grid.chunks(&self.used);
        let cells = self.grid.unit_cells(&self.used);
        let slabs = boxes
            .list
            .iter()
            .enumerate()
            .flat_map(|(index, selection)| selection.slabs(&chunks, cells).map(move |slab| (index, slab)));
        let mut slabs = slabs.peekable();

        let wave_len = match pace {
            Pace::Rows => threads(),
            Pace::Totals => 64 * threads(),
            Pace::Alone => 1,
        };
        while slabs.peek().is_some() {
            let wave = Vec::from_iter(slabs.by_ref().take(wave_len));
            let results = parallel::map(wave.len(), |number| {
                let (index, slab) = &wave[number];
                let selection = boxes.list[*index].within(slab);
                if self.is_ruled_out(&selection)? {
                    return Ok(None);
                }
                work(&Block::of_box(selection, &boxes.before(*index, slab), Vec::new())).map(Some)
            })?;
            results.into_iter().flatten().try_for_each(&mut done)?;
        }
        Ok(())
    }
}
