//! Reading a tensor inside a transaction, with the changes that are not committed yet.

use ndlake_array::{Cells, Region, Result, Selection, fail};

use super::encode::Editor;
use super::transaction::Transaction;
use crate::chunk::content::Content;
use crate::history::draft::Draft;
use crate::history::entry::ChunkEntry;
use crate::read::chunk_info::Chunk;
use crate::read::collected::Collected;
use crate::rows::row::Row;
use crate::stream::batched;

impl Transaction {
    /// Reads a box of a tensor, including this transaction's changes. The cells are little-endian and in C order.
    pub fn read(&mut self, name: &str, region: &Region) -> Result<Vec<u8>> {
        self.read_selection(name, &Selection::of_region(region))
    }

    /// Like [`Transaction::read`], for any selection.
    pub fn read_selection(&mut self, name: &str, selection: &Selection) -> Result<Vec<u8>> {
        let spec = self.spec(name)?;
        selection.check(&spec.shape)?;
        if let Some(base) = self.base_if_untouched(name) {
            return base.tensor(name)?.read(selection);
        }
        let output = Collected::new(selection, &spec)?;
        self.visit(name, selection, |region, chunk| output.add(region, &chunk))?;
        Ok(output.finish())
    }

    /// Calls `sink` with batches of the cells that a sparse tensor stores, including this transaction's changes. The
    /// batches come in no order, and from several threads.
    pub fn stream_cells(&mut self, name: &str, sink: impl Fn(&Cells) + Sync) -> Result<()> {
        let all = Selection::all(&self.spec(name)?.shape);
        self.visit(name, &all, |_, chunk| match chunk {
            Chunk::Sparse(cells) => {
                sink(&cells);
                Ok(())
            }
            _ => fail!(Invalid, "tensor {name:?} is dense, and so lists no cells"),
        })
    }

    /// The box around each stored chunk of a tensor, including this transaction's changes. Every cell outside them has
    /// the fill value.
    pub fn stored_regions(&self, name: &str) -> Result<Vec<Region>> {
        self.spec(name)?;
        // A draft holds the changes to one tensor. A tensor without any is read through an empty draft.
        let committed = Draft::new(self.entry(name)?, &self.space);
        let entries = self.drafts.get(name).unwrap_or(&committed).select(&*self.lake.table, |_| true);
        entries.map(|entry| Ok(entry?.region())).collect()
    }

    /// Gives `sink` each stored chunk that the selection touches, whole, with its box.
    pub(super) fn visit(
        &mut self,
        name: &str,
        selection: &Selection,
        sink: impl Fn(&Region, Chunk) -> Result<()> + Sync,
    ) -> Result<()> {
        let spec = self.spec(name)?;
        let emit = |entry: &ChunkEntry, content: Content| match content {
            Content::Sparse(mut cells) => {
                cells.permute(&spec.natural_order());
                sink(&entry.region(), Chunk::Sparse(cells))
            }
            dense => {
                let chunk = Region::of_chunk(&entry.origin, &spec.grid(), &spec.shape);
                sink(&chunk, Chunk::Dense(dense.into_dense(&chunk.extent, &spec)?))
            }
        };

        let read = |editor: &mut Editor<'_>| {
            let encoder = editor.encoder;
            let touched = editor.draft.select(encoder.table, |region| selection.touches(region));
            let bytes = |entry: &ChunkEntry| entry.cell_count() * spec.cell_bytes().max(16);
            for batch in batched(touched, encoder.table.batch_bytes(), bytes) {
                let batch = batch?;
                let entries: Vec<&ChunkEntry> = batch.iter().collect();
                editor.with_reader(&entries, |reader| {
                    reader.visit(&entries, |index, chain| {
                        let entry = entries[index];
                        emit(entry, Row::decode_chain(encoder.coder(&entry.origin), None, chain)?)
                    })
                })?;
            }
            Ok(())
        };
        self.unguarded(|tx| tx.edit(name, read))
    }
}
