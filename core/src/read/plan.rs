//! The plan stage: which chunks a selection touches.

use std::sync::Arc;

use crate::history::tree::Pages;
use crate::history::{ChunkEntry, TensorEntry};
use crate::{Layout, Region, Result, Selection, Stats, Tensor, TensorSpec};

/// A plan comes in batches of this many chunks, so that it never has to fit in memory.
const BATCH: usize = 4096;

/// One chunk of a dense tensor, or one row of a sparse one, before it is read.
#[derive(Debug, Clone)]
pub struct ChunkInfo {
    region: Region,
    spec: Arc<TensorSpec>,
    pub(crate) entry: Option<ChunkEntry>,
}

impl ChunkInfo {
    /// Dense: the chunk, cut off at the tensor's shape. Sparse: the box around the row's cells.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Identifies the stored cells; `None` for a dense chunk that is all fill and has no row.
    pub fn hash(&self) -> Option<&[u8; 32]> {
        self.entry.as_ref().map(|entry| &entry.hash)
    }

    /// A summary of the cells that reading it would give.
    pub fn stats(&self) -> Option<Stats> {
        let TensorSpec { dtype, fill, layout, .. } = &*self.spec;
        let stored =
            self.entry.as_ref().map_or(Some(Stats::of(*dtype, &[])), |entry| Stats::from_list(*dtype, &entry.stats))?;
        let filled = if layout.is_sparse() { 0 } else { self.region.volume().checked_sub(stored.count)? };
        Some(if filled == 0 { stored } else { stored.merged(Stats::repeated(*dtype, fill, filled)) })
    }

    /// Roughly the memory that it takes when decoded.
    pub fn byte_size(&self) -> u64 {
        let size = self.spec.dtype.size() as u64;
        match &self.entry {
            Some(entry) if self.spec.layout.is_sparse() => {
                entry.cell_count().saturating_mul(size + 8 * self.region.origin.len() as u64)
            }
            _ => self.region.volume() * size,
        }
    }
}

impl Tensor {
    pub(crate) fn info(&self, origin: &[u64], entry: Option<ChunkEntry>) -> ChunkInfo {
        let region = match (&self.spec.layout, &entry) {
            (Layout::Ftsf(chunks), _) => Region::of_chunk(origin, chunks, self.shape()),
            (_, entry) => entry.as_ref().map(ChunkEntry::region).unwrap_or_default(),
        };
        ChunkInfo { region, spec: self.spec.clone(), entry }
    }

    /// The stored chunks that `selection` touches, in storage order.
    pub fn stored_chunks(&self, selection: &Selection) -> Result<Vec<ChunkInfo>> {
        self.begin_read(selection)?;
        let entries = self.explained(self.entry.map.select(&*self.lake.table, |region| selection.touches(region)))?;
        Ok(entries.into_iter().map(|entry| self.info(&entry.origin.clone(), Some(entry))).collect())
    }

    /// The chunks that `selection` touches, in storage order and in batches. For a dense tensor
    /// that includes those without a row. It reads metadata only.
    pub fn plan(&self, selection: &Selection) -> Result<Box<dyn Iterator<Item = Result<Vec<ChunkInfo>>> + Send>> {
        let Layout::Ftsf(chunks) = &self.spec.layout else {
            let mut rows = self.stored_chunks(selection)?.into_iter().peekable();
            return Ok(Box::new(std::iter::from_fn(move || {
                rows.peek().is_some().then(|| Ok(rows.by_ref().take(BATCH).collect()))
            })));
        };
        self.begin_read(selection)?;
        let (tensor, mut grid) = (self.clone(), selection.grid(chunks).peekable());
        Ok(Box::new(std::iter::from_fn(move || {
            grid.peek()?;
            Some(tensor.explained(tensor.look_up(&grid.by_ref().take(BATCH).collect::<Vec<_>>())))
        })))
    }

    pub(crate) fn look_up(&self, origins: &[Vec<u64>]) -> Result<Vec<ChunkInfo>> {
        let (table, TensorEntry { map, .. }) = (&*self.lake.table, &*self.entry);
        // On an object store, the map pages of one write come in together, since the next read
        // is likely to want them and they lie side by side.
        if let (true, Some(origin)) = (table.store.is_remote(), origins.first())
            && let Some(first) = map.pages.iter().rfind(|child| child.first <= *origin)
        {
            table.records(
                &map.pages
                    .iter()
                    .map(|child| child.page)
                    .filter(|page| page.write_id == first.page.write_id)
                    .collect::<Vec<_>>(),
            )?;
        }
        let entries = map.get_many(table, &origins.iter().collect::<Vec<_>>())?;
        Ok(origins.iter().zip(entries).map(|(origin, entry)| self.info(origin, entry)).collect())
    }
}
