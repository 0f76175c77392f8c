//! Sets of cells as unions of *patches*. A patch is all combinations of some steps (indices) on each axis.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use ndlake_core::{Axis, Region, Selection};

use crate::boxes::{Ranges, tidy, within};

/// A union with more patches than this is made coarser.
const MOST_PATCHES: usize = 512;

/// All combinations of some steps on each axis.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Patch(pub(crate) Vec<Ranges>);

impl Patch {
    /// The cells of a box.
    pub fn of(region: &Region) -> Patch {
        Patch((0..region.origin.len()).map(|axis| tidy(vec![region.origin[axis]..region.end(axis); 1])).collect())
    }

    /// All cells of a shape.
    pub fn whole(shape: &[u64]) -> Patch {
        Patch::of(&Region::whole(shape))
    }

    /// The same patch with other steps on one axis.
    pub fn with(mut self, axis: usize, steps: Vec<Range<u64>>) -> Patch {
        self.0[axis] = tidy(steps);
        self
    }

    /// The sorted steps of one axis.
    pub fn steps(&self, axis: usize) -> &[Range<u64>] {
        &self.0[axis]
    }

    /// Whether it has no cell.
    pub fn is_empty(&self) -> bool {
        self.0.iter().any(Vec::is_empty)
    }

    /// Its cells.
    pub fn selection(&self) -> Selection {
        Selection::from_axes(self.0.iter().map(|steps| Axis::new(steps.iter().cloned().map(Into::into))).collect())
    }

    /// The number of its [`Patch::regions`].
    pub fn region_count(&self) -> u64 {
        self.0.iter().map(|steps| steps.len() as u64).fold(1, u64::saturating_mul)
    }

    /// The boxes that it consists of.
    pub fn regions(&self) -> impl Iterator<Item = Region> + '_ {
        let counts = Region::whole(&Vec::from_iter(self.0.iter().map(|steps| steps.len() as u64)));
        (0..self.region_count()).map(move |number| {
            let mut picks = vec![0; self.0.len()];
            counts.point_at(number, &mut picks);
            let ranges = self.0.iter().zip(picks).map(|(steps, pick)| &steps[pick as usize]);
            let (origin, extent) = ranges.map(|steps| (steps.start, steps.end - steps.start)).unzip();
            Region { origin, extent }
        })
    }

    /// Its cells inside a box.
    pub fn within(&self, region: &Region) -> Patch {
        Patch(
            self.0
                .iter()
                .enumerate()
                .map(|(axis, steps)| within(steps, region.origin[axis]..region.end(axis)))
                .collect(),
        )
    }

    /// The whole chunks that it touches in a tensor of this shape.
    pub fn widened(&self, chunks: &[u64], shape: &[u64]) -> Patch {
        let axis = |((steps, &chunk), &len): ((&Ranges, &u64), &u64)| {
            let whole = |steps: &Range<u64>| {
                steps.start / chunk * chunk..steps.end.div_ceil(chunk).saturating_mul(chunk).min(len)
            };
            tidy(steps.iter().map(whole).collect())
        };
        Patch(self.0.iter().zip(chunks).zip(shape).map(axis).collect())
    }
}

/// Joins the patches that differ on one axis only.
fn joined(mut patches: Vec<Patch>, rank: usize) -> Vec<Patch> {
    patches.retain(|patch| !patch.is_empty());
    patches.truncate(if rank == 0 { 1 } else { usize::MAX });
    for axis in (0..rank).rev() {
        let mut places = HashMap::<Patch, usize>::new();
        let mut merged = Vec::<Patch>::new();
        for mut patch in patches {
            let steps = std::mem::take(&mut patch.0[axis]);
            let place = *places.entry(patch).or_insert_with_key(|rest| {
                merged.push(rest.clone());
                merged.len() - 1
            });
            merged[place].0[axis].extend(steps);
        }
        for patch in &mut merged {
            patch.0[axis] = tidy(std::mem::take(&mut patch.0[axis]));
        }
        patches = merged;
    }
    patches
}

/// A short list of patches that has at least the same cells of a shape.
pub(super) fn simplified(patches: Vec<Patch>, shape: &[u64]) -> Vec<Patch> {
    let mut patches = joined(patches, shape.len());
    let mut parts = 1u64 << 12;
    while patches.len() > MOST_PATCHES {
        parts /= 2;
        let chunks = Vec::from_iter(shape.iter().map(|len| len.div_ceil(parts).next_power_of_two()));
        patches = joined(patches.iter().map(|patch| patch.widened(&chunks, shape)).collect(), shape.len());
    }
    patches
}

/// Patches that have the same cells on the axes from `axis` on, and no cell twice.
fn apart_from(patches: &[&Patch], axis: usize) -> Vec<Vec<Ranges>> {
    let Some(first) = patches.first() else { return Vec::new() };
    if axis == first.0.len() {
        return vec![Vec::new()];
    }

    let ends = patches.iter().flat_map(|patch| &patch.0[axis]).flat_map(|steps| [steps.start, steps.end]);
    let cuts = Vec::from_iter(BTreeSet::from_iter(ends));
    let has = |patch: &Patch, step: u64| {
        let steps = &patch.0[axis];
        steps.get(steps.partition_point(|steps| steps.end <= step)).is_some_and(|steps| steps.start <= step)
    };

    // The stretches between two cuts, by the patches that have them.
    let mut stretches = Vec::<(Vec<usize>, Ranges)>::new();
    let mut places = HashMap::new();
    for cut in cuts.windows(2) {
        let active = Vec::from_iter((0..patches.len()).filter(|&index| has(patches[index], cut[0])));
        let place = *places.entry(active).or_insert_with_key(|active| {
            stretches.push((active.clone(), Vec::new()));
            stretches.len() - 1
        });
        stretches[place].1.push(cut[0]..cut[1]);
    }

    let mut found = Vec::new();
    for (active, steps) in stretches {
        let steps = tidy(steps);
        for rest in apart_from(&Vec::from_iter(active.into_iter().map(|index| patches[index])), axis + 1) {
            found.push([vec![steps.clone()], rest].concat());
        }
    }
    found
}

/// Patches that have at least the same cells of a shape, and no cell twice.
pub fn apart(patches: Vec<Patch>, shape: &[u64]) -> Vec<Patch> {
    let patches = simplified(patches, shape);
    joined(apart_from(&Vec::from_iter(&patches), 0).into_iter().map(Patch).collect(), shape.len())
}
