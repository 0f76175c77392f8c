//! The plan stage finds the chunks that a selection touches, from the tensor's chunk map alone.
//!
//! A dense tensor (layout FTSF) has a grid of chunks, and a chunk that is all fill is not stored. The chunks of a
//! sparse tensor are only those that its map lists. Storage order is the order of the map, by origin.

use ndlake_array::{Region, Result, Selection};

use super::chunk_info::ChunkInfo;
use super::tensor::Tensor;
use crate::chunk::spec::Layout;
use crate::history::entry::ChunkEntry;
use crate::history::scan::Frontier;
use crate::history::tree::{self, Child};
use crate::stream::counted;

/// A plan comes in batches of this many chunks, so that it never has to fit in memory.
pub(crate) const BATCH: usize = 4096;

impl Tensor {
    /// Describes the chunk at `origin`, given its entry in the chunk map if it has one.
    pub(crate) fn info(&self, origin: &[u64], entry: Option<ChunkEntry>) -> ChunkInfo {
        let region = match (&self.spec.layout, &entry) {
            (Layout::Ftsf(chunks), _) => Region::of_chunk(origin, chunks, self.shape()),
            (_, entry) => entry.as_ref().map(ChunkEntry::region).unwrap_or_default(),
        };
        ChunkInfo { region, spec: self.spec.clone(), entry }
    }

    /// The stored chunks that `selection` touches, in storage order. [`Tensor::plan`] gives them a batch at a time.
    pub fn stored_chunks(&self, selection: &Selection) -> Result<Vec<ChunkInfo>> {
        self.stored(selection)?.collect()
    }

    /// [`Tensor::stored_chunks`], found as they are needed.
    pub(crate) fn stored(
        &self,
        selection: &Selection,
    ) -> Result<impl Iterator<Item = Result<ChunkInfo>> + Send + use<>> {
        self.begin_read(selection)?;
        let tensor = self.clone();
        let selection = selection.clone();
        let offset = self.offset();
        let is_touched = move |stored: Region| offset.passes(stored, |region| selection.touches(region));
        let mut frontier = Frontier::new(&self.entry.map, &mut |child, _| is_touched(child.region()));
        let offset = self.offset();
        Ok(std::iter::from_fn(move || {
            let enter = &mut |child: &Child<Vec<u64>>, _: Option<&Vec<u64>>| is_touched(child.region());
            let entry = frontier.next(&*tensor.lake.table, enter, |entry| is_touched(entry.region()));
            tensor.in_context(entry).map(|entry| Some(tensor.info_of(offset.seen(entry?)?))).transpose()
        }))
    }

    /// Describes a stored chunk.
    pub(crate) fn info_of(&self, entry: ChunkEntry) -> ChunkInfo {
        self.info(&entry.origin.clone(), Some(entry))
    }

    /// The chunks that `selection` touches, in storage order and in batches. For a dense tensor
    /// that includes those without a row. It reads metadata only.
    pub fn plan(&self, selection: &Selection) -> Result<Box<dyn Iterator<Item = Result<Vec<ChunkInfo>>> + Send>> {
        let Layout::Ftsf(chunks) = &self.spec.layout else {
            return Ok(Box::new(counted(self.stored(selection)?, BATCH)));
        };
        self.begin_read(selection)?;
        let tensor = self.clone();
        let mut grid = selection.grid(chunks).peekable();
        Ok(Box::new(std::iter::from_fn(move || {
            grid.peek()?;
            let origins: Vec<_> = grid.by_ref().take(BATCH).collect();
            Some(tensor.in_context(tensor.look_up(&origins)))
        })))
    }

    /// Describes the dense chunks at `origins`, whether they are stored or not.
    pub(crate) fn look_up(&self, origins: &[Vec<u64>]) -> Result<Vec<ChunkInfo>> {
        let table = &*self.lake.table;
        let map = &self.entry.map;
        // On an object store, the map pages of one write come in together, since the next read
        // is likely to want them and they lie side by side.
        if table.store.is_remote()
            && let Some(origin) = origins.first()
            && let Some(first) = map.pages.iter().rfind(|child| child.first <= self.spec.key(origin))
        {
            let pages = map.pages.iter().map(|child| child.page);
            let of_same_write: Vec<_> = pages.filter(|page| page.write_id == first.page.write_id).collect();
            tree::load::<ChunkEntry>(table, &of_same_write)?;
        }

        let entries = self.chunk_map().get_many(&origins.iter().collect::<Vec<_>>())?;
        Ok(origins.iter().zip(entries).map(|(origin, entry)| self.info(origin, entry)).collect())
    }
}
