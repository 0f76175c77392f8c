//! Reading a tensor as a transaction has it so far.

use ndlake_array::limits::byte_size;
use ndlake_array::{Region, Result, Selection, c_strides, lanes};
use parking_lot::Mutex;

use super::encode::Encoder;
use super::transaction::Transaction;
use crate::chunk::content::Content;
use crate::history::entry::ChunkEntry;
use crate::rows::row::Row;
use crate::stream::batched;

impl Transaction {
    /// The cells of a box with the changes so far, little-endian and in C order.
    pub fn read(&mut self, name: &str, region: &Region) -> Result<Vec<u8>> {
        let (spec, selection) = (self.spec(name)?, Selection::of_region(region));
        selection.check(&spec.shape)?;
        if let (Some(base), false) = (&self.base, self.drafts.contains_key(name)) {
            return base.tensor(name)?.read(&selection);
        }
        let (size, order) = (spec.dtype.size(), spec.storage_order());
        let (output, strides) =
            (Mutex::new(spec.fill.repeat(byte_size(&region.extent, size)? / size)), c_strides(&region.extent, size));
        let place = |entry: &ChunkEntry, content: Content| {
            let (mut output, mut point) = (output.lock(), region.origin.clone());
            if let Content::Sparse(cells) = &content {
                for (stored, value) in cells.iter() {
                    order.iter().zip(stored).for_each(|(&axis, &at)| point[axis] = at);
                    if selection.contains(&point) {
                        let offset: u64 = (0..point.len())
                            .map(|axis| (point[axis] - region.origin[axis]) * strides[axis] as u64)
                            .sum();
                        output[offset as usize..][..size].copy_from_slice(value);
                    }
                }
            } else {
                let chunk = Region::of_chunk(&entry.origin, &spec.grid(), &spec.shape);
                let cells = content.into_dense(&chunk.extent, &spec.fill)?;
                lanes::walk(lanes::between(&selection, &chunk, size, &strides), 0, 0, &mut |lane| {
                    lane.copy(&cells, &mut output, size)
                });
            }
            Ok(())
        };
        self.edit(name, |editor| {
            let encoder @ Encoder { table, .. } = editor.encoder;
            let entries = editor.draft.select(table, |region| selection.touches(region));
            batched(entries, table.batch_bytes(), |entry| entry.cell_count() * 16).try_for_each(|batch| {
                let batch = batch?;
                let entries: Vec<&ChunkEntry> = batch.iter().collect();
                editor.with_reader(&entries, |reader| {
                    reader
                        .visit(&entries, |index, chain| {
                            place(
                                entries[index],
                                Row::decode_chain(encoder.coder(&entries[index].origin), None, chain)?,
                            )
                        })
                        .map(drop)
                })
            })
        })?;
        Ok(output.into_inner())
    }
}
