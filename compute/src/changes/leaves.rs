//! Compares the fields that have no inputs: tensors by the hashes of their chunks, and labels by their values.

use std::collections::BTreeSet;
use std::ops::Range;

use ndlake_core::{Axis, Region, Result, Selection, Tensor};

use super::patches::Patch;
use super::step_map::StepMap;
use crate::arrays::holds;
use crate::context::budget;
use crate::expr::{Expr, Function};
use crate::field::{Counting, Held, Operator, Stored};

/// The most boxes that have moved by different distances, beyond which a tensor counts as changed everywhere.
const MOST_MOVES: usize = 256;
/// The memory that one chunk takes while tensors are compared.
const CHUNK_BYTES: u64 = 512;

/// A box of the new field, and how much further on the old field has it.
struct Move {
    region: Region,
    by: Vec<i64>,
}

fn moves(maps: &[StepMap]) -> Option<Vec<Move>> {
    let mut all = vec![Move { region: Region::default(), by: Vec::new() }];
    for map in maps {
        let longer = |earlier: &Move, (steps, by): (Range<u64>, i64)| Move {
            region: Region {
                origin: [&earlier.region.origin[..], &[steps.start]].concat(),
                extent: [&earlier.region.extent[..], &[steps.end - steps.start]].concat(),
            },
            by: [&earlier.by[..], &[by]].concat(),
        };
        let each = all.iter().flat_map(|earlier| map.runs().map(move |run| longer(earlier, run)));
        all = each.take(MOST_MOVES + 1).collect();
    }
    (all.len() <= MOST_MOVES).then_some(all)
}

/// The chunks of a box that `old` does not have with the same cells at the place that `moved` gives.
fn moved_changes(new: &Tensor, old: &Tensor, moved: &Move) -> Result<Vec<Patch>> {
    // Each chunk as its ends on each axis of the new tensor, and its hash.
    let chunks_of = |tensor: &Tensor, by: &[i64]| -> Result<BTreeSet<_>> {
        let origin = moved.region.origin.iter().zip(by).map(|(at, &by)| at.wrapping_add_signed(by)).collect();
        let chunks = tensor.stored_chunks(&Selection::of_region(&Region { origin, ..moved.region.clone() }))?;
        let ends = |region: &Region| {
            Vec::from_iter(
                (0..by.len()).map(|axis| [region.origin[axis], region.end(axis)].map(|at| at as i64 - by[axis])),
            )
        };
        Ok(chunks.iter().map(|chunk| (ends(chunk.region()), chunk.hash().copied())).collect())
    };

    let before = chunks_of(old, &moved.by)?;
    let after = chunks_of(new, &vec![0; moved.by.len()])?;
    let patch = |ends: &[[i64; 2]]| {
        let steps = ends.iter().map(|[start, end]| vec![*start.max(&0) as u64..*end.max(&0) as u64; 1]);
        Patch(steps.collect()).within(&moved.region)
    };
    Ok(before.symmetric_difference(&after).map(|(ends, _)| patch(ends)).collect())
}

/// The cells of `new` that may differ; `None` for all.
pub(super) fn of_tensors(new: &Stored, old: &Stored, maps: &[StepMap]) -> Result<Option<Vec<Patch>>> {
    let (after, before) = (new.tensor(), old.tensor());
    let are_alike = new.coding().reads_like(old.coding())
        && after.spec().fill == before.spec().fill
        && after.spec().layout == before.spec().layout;
    if !are_alike {
        return Ok(None);
    }

    let most_chunks = budget(after.lake()) / CHUNK_BYTES;
    let are_few = after.chunk_count() + before.chunk_count() <= most_chunks;
    let is_in_place = maps.iter().flat_map(StepMap::runs).all(|(_, by)| by == 0);
    if is_in_place
        && (are_few || before.changed_chunks(after)?.is_some_and(|count| count <= most_chunks))
        && let Some(regions) = before.changed_regions(after)?
    {
        let whole = Region::whole(after.shape());
        return Ok(Some(regions.iter().map(|region| Patch::of(region).within(&whole)).collect()));
    }

    let Some(moves) = moves(maps).filter(|_| are_few) else { return Ok(None) };
    let each = moves.iter().map(|moved| moved_changes(after, before, moved));
    Ok(Some(each.collect::<Result<Vec<_>>>()?.concat()))
}

/// The cells of `new` that differ; `None` for all.
pub(super) fn of_held(new: &Held, old: &Held, maps: &[StepMap]) -> Result<Option<Vec<Patch>>> {
    let [map] = maps else {
        let is_in_place = maps.iter().flat_map(StepMap::runs).all(|(_, by)| by == 0);
        let all = Selection::all(new.shape());
        let are_equal = is_in_place && new.shape() == old.shape() && *new.read(&all)? == *old.read(&all)?;
        return Ok(are_equal.then(Vec::new));
    };

    let differs = Function::Differs.of([Expr::Column(0), Expr::Column(1)]);
    let mut changed = Vec::new();
    for (steps, by) in map.runs() {
        let read = |field: &Held, by: i64| {
            let moved = steps.start.wrapping_add_signed(by)..steps.end.wrapping_add_signed(by);
            field.read(&Selection::from_axes(vec![Axis::range(moved)]))
        };
        let found = differs.evaluate(vec![read(new, 0)?, read(old, by)?], (steps.end - steps.start) as usize)?;
        changed.extend(
            holds(&found).set_slices().map(|(start, end)| steps.start + start as u64..steps.start + end as u64),
        );
    }
    Ok(Some(vec![Patch::whole(new.shape()).with(0, changed)]))
}

/// The steps at which `new` has another number.
pub(super) fn of_counting(new: &Counting, old: &Counting, map: &StepMap) -> Vec<Patch> {
    let changed = map.runs().filter(|&(_, by)| old.offset.checked_add(by) != Some(new.offset));
    vec![Patch::whole(&new.shape).with(0, changed.map(|(steps, _)| steps).collect())]
}
