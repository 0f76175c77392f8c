//! Joining the changes that two sides of a merge have made to different cells of one chunk.
//!
//! `base` is the state from which both sides began, `ours` the one at the head of the branch, and `theirs` the one
//! that is merged in. A *draft* holds the changes from `base` to `theirs`.

use std::collections::HashMap;

use ndlake_array::{Cells, Conflict, MAX_CHUNK_BYTES, Region, Result};

use super::encode::{Encoder, Outcome};
use crate::chunk::content::Content;
use crate::chunk::spec::TensorSpec;
use crate::delta::features;
use crate::delta::live_file::FileKind;
use crate::delta::table::DeltaTable;
use crate::history::chunk_map::ChunkMap;
use crate::history::conflicts::MAX_CONFLICTS;
use crate::history::draft::{Change, Draft};
use crate::history::entry::{ChunkEntry, TensorEntry, same_cells};
use crate::meter::Counter;
use crate::read::row_reader::RowReader;
use crate::rows::packer::{Packer, Staged};
use crate::rows::row::RowIds;
use crate::stream::{batches, counted};
use ndlake_runtime::parallel;

/// The base, our and their state of one chunk; `None` where it is all fill.
type Sides<T> = [Option<T>; 3];

/// Either the joined chunk, or else a cell that both sides have changed differently, if one can be named.
type Joined<T> = Result<T, Option<Vec<u64>>>;

/// The cells that could not be joined, by the tensor's name and the origin of the region that their conflict names.
#[derive(Default)]
pub(super) struct Clashes(HashMap<(String, Vec<u64>), Vec<u64>>);

impl Clashes {
    /// Narrows a conflict over a chunk to the cell that has caused it.
    pub fn narrow(&self, conflict: Conflict) -> Conflict {
        let key = conflict.region.as_ref().map(|region| (conflict.tensor.clone(), region.origin.clone()));
        let Some(cell) = key.and_then(|key| self.0.get(&key)) else { return conflict };
        let region = Region { origin: cell.clone(), extent: vec![1; cell.len()] };
        Conflict::new(&conflict.tensor, Some(region), "both sides changed this cell")
    }
}

/// The value of the side that changed a cell; `None` if both did, and differently.
fn three_way<T: PartialEq>([base, ours, theirs]: [T; 3]) -> Option<T> {
    if ours == base || ours == theirs { Some(theirs) } else { (theirs == base).then_some(ours) }
}

fn join_dense(spec: &TensorSpec, origin: &[u64], sides: Sides<Content>) -> Result<Joined<Content>> {
    let longest = |axis: usize| sides.iter().flatten().filter_map(|side| side.extent().get(axis).copied()).max();
    let extent = Vec::from_iter((0..spec.shape.len()).filter_map(longest));
    let [base, ours, theirs] = sides.map(|side| match side {
        Some(content) => content.into_dense(&extent, spec),
        None => Ok(spec.fill.repeat(ndlake_array::volume(&extent) as usize)),
    });
    let [base, ours, theirs] = [base?, ours?, theirs?];

    let mut cells = Vec::with_capacity(ours.len());
    let all = spec.dtype.split(&base).zip(spec.dtype.split(&ours)).zip(spec.dtype.split(&theirs));
    for (index, ((base, ours), theirs)) in (0..).zip(all) {
        let Some(cell) = three_way([base, ours, theirs]) else {
            let mut point = origin.to_vec();
            Region { origin: origin.to_vec(), extent }.point_at(index, &mut point);
            return Ok(Err(Some(point)));
        };
        cells.extend_from_slice(cell);
    }
    Ok(Ok(Content::Dense { extent, cells }))
}

fn join_sparse(spec: &TensorSpec, sides: Sides<Content>) -> Result<Joined<Content>> {
    let mut cells = Cells::new(spec.dtype, spec.shape.len());
    let empty = cells.clone();
    let [base, ours, theirs] = sides.each_ref().map(|side| side.as_ref().map_or(Ok(&empty), Content::as_sparse));
    let mut rests = [base?, ours?, theirs?].map(|side| side.iter().peekable());

    while let Some(point) = rests.iter_mut().filter_map(|rest| rest.peek().map(|&(point, _)| point)).min() {
        let values = rests.each_mut().map(|rest| rest.next_if(|&(next, _)| next == point).map(|(_, value)| value));
        // A cell that a CSF range has lost may have been deleted, or may have moved to a new range.
        let is_unclear = spec.layout.chunks().is_none() && matches!(values, [Some(_), None, None]);
        match three_way(values).filter(|_| !is_unclear) {
            Some(Some(value)) => cells.push(point, value),
            Some(None) => {}
            None => return Ok(Err(spec.layout.chunks().map(|_| point.to_vec()))),
        }
    }
    Ok(Ok(Content::Sparse(cells)))
}

/// The entry and the new row of a chunk with the changes of both sides.
fn join(
    encoder: Encoder<'_>,
    origin: &[u64],
    entries: &Sides<ChunkEntry>,
    contents: Sides<Content>,
) -> Result<Joined<Outcome>> {
    let spec = encoder.spec;
    let joined =
        if spec.layout.is_sparse() { join_sparse(spec, contents)? } else { join_dense(spec, origin, contents)? };
    let content = match joined {
        Ok(content) if content.byte_size() <= MAX_CHUNK_BYTES => content,
        joined => return Ok(Err(joined.err().flatten())),
    };

    let [_, ours, _] = entries;
    let change = Change { before: ours.clone().map(Box::new), after: None, base_bytes: 0 };
    if content.is_fill(&spec.fill) {
        return Ok(Ok(Outcome { change, row: None }));
    }
    encoder.whole(origin, &change, &content).map(Ok)
}

/// The chunks that `draft` changes, and that `ours` has changed in another way, each with its origin.
fn contested(
    table: &DeltaTable,
    changes: Vec<(Vec<u64>, Change)>,
    ours: &TensorEntry,
) -> Result<Vec<(Vec<u64>, Sides<ChunkEntry>)>> {
    let own = ChunkMap::of(ours, table).get_many(&Vec::from_iter(changes.iter().map(|(origin, _)| origin)))?;
    let mut found = Vec::new();
    for ((origin, Change { before, after, .. }), own) in changes.into_iter().zip(own) {
        if !same_cells(before.as_deref(), own.as_ref()) && !same_cells(after.as_deref(), own.as_ref()) {
            found.push((origin, [before.map(|entry| *entry), own, after.map(|entry| *entry)]));
        }
    }
    Ok(found)
}

/// Replaces each change of `draft` to a chunk that `ours` has changed too by one from our chunk to the joined chunk,
/// whose row goes to `packer`. What cannot be joined stays, and so conflicts when the draft is applied.
pub(super) fn join_cells(
    table: &DeltaTable,
    draft: &mut Draft,
    ours: &TensorEntry,
    packer: &mut Packer,
    clashes: &mut Clashes,
) -> Result<()> {
    let (Some(base), Some(theirs)) = (&draft.before, &draft.after) else { return Ok(()) };
    let has_same_steps = |side: &TensorEntry| {
        Ok::<_, ndlake_array::Error>(!side.has_other_steps_than(base)? && side.offset() == base.offset())
    };
    if draft.exclusive
        || ours.tensor_id != base.tensor_id
        || ours.map == base.map
        || !has_same_steps(ours)?
        || !has_same_steps(theirs)?
    {
        return Ok(());
    }

    let spec = &ours.spec()?;
    let tensor_id = ours.tensor_id;
    let features = &features::allowed(&table.state());
    let encoder = Encoder { table, ids: &RowIds::new(), unlinked: &Counter::default(), features, spec, tensor_id };
    let reader = RowReader { table, staged: &Staged::default(), tensor_id, spec, only: None };
    let size = |(_, sides): &(_, Sides<ChunkEntry>)| {
        sides.iter().flatten().map(|entry| entry.cell_count() * spec.cell_bytes().max(16)).sum()
    };

    for changes in counted(draft.changes.iter(), 1024) {
        for chunks in batches(&contested(table, changes?, ours)?, table.batch_bytes(), size) {
            let outcomes = parallel::map(chunks.len(), |index| {
                let (origin, entries) = &chunks[index];
                let mut stored = reader.contents(&Vec::from_iter(entries.iter().flatten()))?.into_iter();
                join(
                    encoder,
                    origin,
                    entries,
                    entries.each_ref().map(|entry| entry.as_ref().and_then(|_| stored.next())),
                )
            })?;
            for ((origin, entries), outcome) in chunks.iter().zip(outcomes) {
                match outcome {
                    Ok(Outcome { change, row }) => {
                        draft.changes.insert(origin.clone(), change)?;
                        row.map_or(Ok(()), |row| packer.push(FileKind::of(&spec.layout), row))?;
                    }
                    Err(Some(cell)) if clashes.0.len() < MAX_CONFLICTS => {
                        let named = entries.iter().flatten().next_back();
                        clashes.0.extend(named.map(|entry| ((ours.name.clone(), entry.region().origin), cell)));
                    }
                    Err(_) => {}
                }
            }
        }
    }
    Ok(())
}
