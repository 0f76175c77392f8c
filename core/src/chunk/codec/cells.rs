//! The codecs of sparse rows: `cells` lists all stored cells, and the delta `changes` those that differ from the base.
//! In a delta, a cell with the fill value deletes the base's cell.

use ndlake_array::{Cells, MAX_CHUNK_BYTES, Result, fail};

use super::contract::{Change, ChunkCodec, ChunkOf};
use crate::chunk::content::Content;
use crate::chunk::layout::{bsgs, csf, values};
use crate::chunk::page::{Form, Lists, Payload};

pub(super) struct AllCells;
pub(super) struct ChangedCells;

/// The values of `cells`, with their coordinates as offsets in a block (layout BSGS) or as a tree (CSF).
fn to_lists(chunk: ChunkOf<'_>, cells: &Cells) -> Result<Lists> {
    if cells.byte_size() > MAX_CHUNK_BYTES {
        fail!(
            Limit,
            "the block at {:?} would hold {} cells, over the limit of {} MiB; choose smaller blocks or the layout csf",
            chunk.origin,
            cells.len(),
            MAX_CHUNK_BYTES >> 20
        );
    }

    let mut lists = values::to_lists(chunk.spec.dtype, cells.values());
    match chunk.spec.layout.chunks() {
        Some(block) => lists.offsets = bsgs::offsets(cells, chunk.origin, block),
        None => {
            let (fptr, fids) = csf::tree(cells, chunk.origin.len());
            lists.fptr = fptr;
            lists.fids = fids;
        }
    }
    Ok(lists)
}

/// The inverse of [`to_lists`].
fn from_lists(chunk: ChunkOf<'_>, payload: &Payload) -> Result<Cells> {
    let lists = payload.lists()?;
    let dtype = chunk.spec.dtype;
    let rank = chunk.spec.shape.len();
    let values = values::from_lists(dtype, lists)?;
    let count = values.len() / dtype.size();
    if count * 8 * rank > MAX_CHUNK_BYTES {
        fail!(Damaged, "a sparse row claims {count} cells");
    }

    let coords = match chunk.spec.layout.chunks() {
        Some(block) => bsgs::coordinates(&lists.offsets, count, chunk.origin, block)?,
        None => csf::coordinates(&lists.fptr, &lists.fids, count, rank)?,
    };
    Cells::from_parts(dtype, rank, coords, values)
}

impl ChunkCodec for AllCells {
    fn name(&self) -> &'static str {
        "cells"
    }

    fn form(&self) -> Form {
        Form::Lists
    }

    fn encode(&self, chunk: ChunkOf<'_>, content: &Content) -> Result<Option<Payload>> {
        let Content::Sparse(cells) = content else { return Ok(None) };
        Ok(Some(Payload::Lists(to_lists(chunk, cells)?)))
    }

    fn decode(&self, chunk: ChunkOf<'_>, _: &[u64], payload: &Payload, _: Option<Content>) -> Result<Content> {
        from_lists(chunk, payload).map(Content::Sparse)
    }
}

impl ChunkCodec for ChangedCells {
    fn name(&self) -> &'static str {
        "changes"
    }

    fn form(&self) -> Form {
        Form::Lists
    }

    fn is_delta(&self) -> bool {
        true
    }

    fn encode_delta(&self, chunk: ChunkOf<'_>, change: &Change<'_>) -> Result<Option<Payload>> {
        let Content::Sparse(cells) = change.content else { return Ok(None) };
        let mut changes = cells.empty();
        let fill = &chunk.spec.fill[..];
        change.base.as_sparse()?.zip_sorted(cells, |point, old, new| {
            if old != new {
                changes.push(point, new.unwrap_or(fill));
            }
        });
        if changes.len() >= cells.len() {
            return Ok(None);
        }

        let deleted =
            (0..).zip(changes.iter()).filter(|(_, (_, value))| *value == fill).map(|(index, _)| index).collect();
        Ok(Some(Payload::Lists(Lists { deleted, ..to_lists(chunk, &changes)? })))
    }

    fn decode(&self, chunk: ChunkOf<'_>, _: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        let Some(base) = base else { fail!(Damaged, "a delta has no base") };
        let base = base.as_sparse()?;
        let changes = from_lists(chunk, payload)?;
        Ok(Content::Sparse(base.overlaid(&changes, &chunk.spec.fill)))
    }
}
