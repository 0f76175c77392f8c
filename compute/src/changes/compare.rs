//! Compares two fields, by comparing their inputs and following the differences up again.

use std::collections::HashMap;

use ndlake_core::Result;

use super::leaves;
use super::pairing::{Pairing, Side};
use super::patches::{Patch, simplified};
use super::step_map::StepMap;
use crate::boxes::{Ranges, shared};
use crate::field::{Arranged, Counting, Field, Held, Input, Reach, Stored, Uses};

/// Whether each change to a tensor under `field` can be followed to the cells that it reaches.
pub(crate) fn is_traceable(field: &Field) -> bool {
    match field.reach() {
        Some(reach) => reach.inputs.iter().all(|input| is_traceable(&input.field)),
        None => field.inputs().is_empty(),
    }
}

/// The reach of both fields. A field that needed no arranging at one version is matched with one that did at the other.
fn reaches(new: &Field, old: &Field) -> Option<[Reach; 2]> {
    let is_arranged = |field: &Field| field.downcast::<Arranged>().is_some();
    let reach = |own: &Field, other: &Field| {
        if is_arranged(other) && !is_arranged(own) {
            let axes = (0..own.shape().len()).map(Uses::same).collect();
            return Some(Reach::new(&(), vec![Input { field: own.clone(), axes }]));
        }
        own.reach()
    };
    let are_alike = is_arranged(new) || is_arranged(old) || new.is_of_kind(old);
    Some([reach(new, old)?, reach(old, new)?]).filter(|[new, old]| are_alike && new.is_like(old))
}

/// The cells of a result of this `shape` that may differ because of one input; `None` for all.
fn through_input(new: &Input, old: &Input, shape: &[u64], maps: &[StepMap]) -> Result<Option<Vec<Patch>>> {
    if !new.axes.iter().map(Uses::axis).eq(old.axes.iter().map(Uses::axis)) {
        return Ok(None);
    }

    let mut found = Vec::new();
    let mut inner_maps = Vec::new();
    for (axis, (own, other)) in new.axes.iter().zip(&old.axes).enumerate() {
        let [own_side, other_side] =
            [(own, new), (other, old)].map(|(uses, input)| Side { uses, len: input.field.shape()[axis] });
        let Pairing { inner, unpaired } = Pairing::of(own_side, other_side, own.axis().map(|outer| &maps[outer]));
        match own.axis() {
            Some(outer) => found.push(Patch::whole(shape).with(outer, unpaired)),
            None if unpaired.is_empty() => {}
            None => return Ok(None),
        }
        inner_maps.push(inner);
    }

    // Many patches have the same steps on some axis.
    let mut reached = HashMap::<(usize, Ranges), Ranges>::new();
    'patches: for Patch(inner) in changes(&new.field, &old.field, &inner_maps)? {
        let mut patch = Patch::whole(shape);
        for (axis, (uses, steps)) in new.axes.iter().zip(inner).enumerate() {
            let outer_len = uses.axis().map_or(1, |outer| shape[outer]);
            let reaching = |(_, steps): &(usize, Ranges)| uses.reaching(steps, new.field.shape()[axis], outer_len);
            let outer_steps = reached.entry((axis, steps)).or_insert_with_key(reaching);
            match uses.axis() {
                _ if outer_steps.is_empty() => continue 'patches,
                Some(outer) => patch.0[outer] = shared(&patch.0[outer], outer_steps),
                None => {}
            }
        }
        found.push(patch);
    }
    Ok(Some(found))
}

fn changes_or_all(new: &Field, old: &Field, maps: &[StepMap]) -> Result<Option<Vec<Patch>>> {
    if new.data_type() != old.data_type() || new.shape().len() != old.shape().len() {
        return Ok(None);
    }
    if let Some((new, old)) = new.downcast::<Stored>().zip(old.downcast()) {
        return leaves::of_tensors(new, old, maps);
    }
    if let Some((new, old)) = new.downcast::<Held>().zip(old.downcast()) {
        return leaves::of_held(new, old, maps);
    }
    if let Some((new, old)) = new.downcast::<Counting>().zip(old.downcast()) {
        return Ok(Some(leaves::of_counting(new, old, &maps[0])));
    }

    let Some([own, other]) = reaches(new, old) else { return Ok(None) };
    let mut found = Vec::new();
    for (own, other) in own.inputs.iter().zip(&other.inputs) {
        let Some(patches) = through_input(own, other, new.shape(), maps)? else { return Ok(None) };
        found.extend(patches);
    }
    Ok(Some(found))
}

/// The cells of `new` that may differ from those of `old` to which `maps` take them. Nothing is said of a cell that has
/// an unmapped step.
pub(crate) fn changes(new: &Field, old: &Field, maps: &[StepMap]) -> Result<Vec<Patch>> {
    ndlake_core::check_interrupt()?;
    let mapped = Patch(maps.iter().map(StepMap::mapped).collect());
    if mapped.is_empty() {
        return Ok(Vec::new());
    }
    let Some(patches) = changes_or_all(new, old, maps)? else { return Ok(vec![mapped]) };
    let among_mapped = |Patch(axes): Patch| Patch(axes.iter().zip(&mapped.0).map(|(a, b)| shared(a, b)).collect());
    Ok(simplified(patches.into_iter().map(among_mapped).collect(), new.shape()))
}
