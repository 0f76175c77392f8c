//! Cutting a grid into blocks, and sharing those out among the cores.

use ndlake_core::{ChunkInfo, Result, Selection, on_all_cores};
use ndlake_dataset::Summary;
use parking_lot::Mutex;

use super::block::{Block, plan};
use super::chunk_rows::ChunkRows;
use super::column::Column;
use super::listing::Listing;
use super::pipeline::Pipeline;
use crate::context::{Context, threads};
use crate::field::Stored;

/// How many blocks are worked on before their results are handed over.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    /// Few, since the results are as large as the blocks, and a limit may need no more than the first.
    Rows,
    /// Many, since the results are nothing.
    Totals,
    /// One, on this thread, since the other cores have work of their own.
    Alone,
}

/// Takes the summary of a chunk in place of its cells, and says whether that was enough.
pub(crate) type Summarise<'a> = &'a mut dyn FnMut(&ChunkInfo, &Summary) -> Result<bool>;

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
            (Listing::Every, _) if pace == Pace::Alone => self.by_units(pace, work, done),
            (Listing::Every, None) => {
                self.count_chunks_outside(context);
                self.by_units(pace, work, done)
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

    /// Counts as skipped the chunks of its tensors that lie outside the bounds of its boxes.
    pub fn count_chunks_outside(&self, context: &Context) {
        let outside = |&column: &usize| {
            let Column::Cells(placed) = &self.grid.columns[column] else { return None };
            let tensor = placed.field.downcast::<Stored>()?.tensor();
            let own = placed.own(&Selection::of_region(&self.grid.boxes.bounds()?))?.bounds();
            let along = |(axis, &len): (usize, &u64)| own.end(axis).div_ceil(len) - own.origin[axis] / len;
            let inside = tensor.spec().layout.chunks()?.iter().enumerate().map(along).fold(1, u64::saturating_mul);
            Some(tensor.grid_size().saturating_sub(inside))
        };
        let skipped = self.used.iter().filter_map(outside).fold(0, u64::saturating_add);
        context.count(|counts| counts.chunks_skipped = counts.chunks_skipped.saturating_add(skipped));
    }

    fn may_pass(&self, column: usize, stored: &Stored, chunk: &ChunkInfo) -> bool {
        let filters = &self.grid.filters;
        filters.is_empty()
            || stored
                .summary(chunk)
                .is_none_or(|summary| filters.iter().all(|filter| filter.may_hold(column, &summary)))
    }

    /// The blocks are the chunks of one tensor, which are fetched ahead of the threads that decode them.
    fn by_chunks<T: Send>(
        &self,
        context: &Context,
        pace: Pace,
        (column, stored): (Option<usize>, &Stored),
        mut summarise: Option<Summarise<'_>>,
        work: impl Fn(&Block) -> Result<T> + Sync,
        mut done: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let boxes = &self.grid.boxes;
        let tensor = stored.tensor();
        let lists_all = self.grid.listing.is_every();
        let most_cells = if pace == Pace::Rows { self.grid.most_cells(&self.used) } else { u64::MAX };
        let mut most_chunks = if pace == Pace::Rows { 1 } else { usize::MAX };
        let mut kept = 0;
        plan(tensor, boxes, |chunks| {
            let mut wanted = Vec::new();
            for chunk in
                chunks.into_iter().filter(|chunk| column.is_none_or(|column| self.may_pass(column, stored, chunk)))
            {
                kept += 1;
                // The statistics of a dense chunk count the cells that are not set.
                let is_whole = lists_all != tensor.spec().layout.is_sparse()
                    && boxes.list.iter().any(|own| own.covers(chunk.region()));
                if let Some(summarise) = summarise.as_mut().filter(|_| is_whole)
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
                let mut cells = 0u64;
                let mut count = 0;
                while count < rest.len().min(most_chunks) && cells < most_cells {
                    cells = cells.saturating_add(rest[count].cell_count());
                    count += 1;
                }
                let (wave, later) = rest.split_at(count);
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
            let Some((stored, own)) = stored.zip(placed.own(cells)) else { continue };
            let chunks = stored.tensor().plan(&own)?.collect::<Result<Vec<_>>>()?;
            if !chunks.iter().flatten().any(|chunk| self.may_pass(column, stored, chunk)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The blocks are slabs of the boxes, for which each field is read.
    fn by_units<T: Send>(
        &self,
        pace: Pace,
        work: impl Fn(&Block) -> Result<T> + Sync,
        mut done: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let boxes = &self.grid.boxes;
        let chunks = self.grid.chunks(&self.used);
        let cells = self.grid.unit_cells(&self.used);
        let units = boxes
            .list
            .iter()
            .enumerate()
            .flat_map(|(index, selection)| selection.slabs(&chunks, cells).map(move |slab| (index, slab)));
        let mut units = units.peekable();
        let wave = match pace {
            Pace::Rows => threads(),
            Pace::Totals => 64 * threads(),
            Pace::Alone => 1,
        };
        while units.peek().is_some() {
            let wave = Vec::from_iter(units.by_ref().take(wave));
            let results = on_all_cores(wave.len(), |number| {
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
