//! Aggregates grouped by functions of single axes. The groups then form a grid too, and each aggregate is a field on it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array, Int64Array, UInt64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::DataType;
use ndlake_array::lanes::{self, Lane};
use ndlake_array::{c_strides, volume};
use ndlake_core::{Region, Selection, slabs};
use parking_lot::Mutex;

use super::accumulators::{Runs, Total, Totals};
use super::field::{Field, coordinates, plain_chunks, selected};
use super::kernels::rank;
use super::pick::lanes_of;
use super::program::{Piece, Program, both, holds};
use super::table::Unit;
use crate::boxes::{Condition, ranges_of};
use crate::exec::{LakeResult, invalid, threads};

/// A total of some of the program's outputs, over the cells for which another is true.
#[derive(PartialEq)]
pub(crate) struct Term {
    pub total: Total,
    pub arguments: Vec<usize>,
    pub filter: Option<usize>,
}

/// What an aggregate makes of the totals with these numbers.
pub(crate) enum Output {
    Count(usize),
    /// With the count.
    Sum(usize, usize),
    Mean(usize, usize),
    /// With what is taken from the count, and whether to take the root.
    Covariance(usize, f64, bool),
    Extreme(usize),
    /// Where the extreme lies, as the label of its step along an axis.
    Place(usize, usize, ArrayRef),
}

/// An axis that is grouped by: the group of each step, and the number of groups.
pub(crate) struct Key {
    pub axis: usize,
    pub groups: Arc<[Option<u64>]>,
    pub count: u64,
}

pub(crate) struct Reduction {
    pub program: Program,
    /// In the order of their axes.
    pub keys: Vec<Key>,
    pub shape: Vec<u64>,
    pub terms: Vec<Term>,
    pub outputs: Vec<(Output, DataType)>,
    pub result: Mutex<Option<Arc<[ArrayRef]>>>,
}

impl Reduction {
    /// Lanes from the cells of a piece to their groups. `offsets` has those of each position of each key in the unit.
    fn lanes(&self, positions: &Region, offsets: &[Vec<i64>]) -> Vec<Lane> {
        let strides = c_strides(&positions.extent, 1);
        let along = |axis: usize| match self.keys.iter().position(|key| key.axis == axis) {
            Some(key) => {
                let own = &offsets[key][positions.origin[axis] as usize..positions.end(axis) as usize];
                if own.len() > 1 && own.iter().zip(own[0]..).fold(true, |all, (&at, next)| all & (at == next)) {
                    return vec![Lane { to: own[0], ..Lane::along(strides[axis], 1, own.len() as u64) }];
                }
                lanes_of(own.iter().copied().map(Some), strides[axis]).into_iter().map(Lane::reversed).collect()
            }
            None => vec![Lane::along(strides[axis], 0, positions.extent[axis])],
        };
        let mut all = Vec::new();
        lanes::walk((0..strides.len()).map(along).collect(), 0, 0, &mut |lane| match (lane.from_step, lane.to_step) {
            (1, 0 | 1) => all.push(lane),
            _ => all.extend(lane.steps().map(|(from, to)| Lane {
                from: from as i64,
                to: to as i64,
                ..Lane::along(1, 0, 1)
            })),
        });
        all
    }

    fn add(&self, program: &Program, groups: &Region, all: &mut [Totals], unit: &Unit) -> LakeResult<()> {
        let strides = c_strides(&groups.extent, 1);
        let offsets = |(number, key): (usize, &Key)| {
            let offset =
                |at: u64| (key.groups[at as usize].unwrap_or(0) - groups.origin[number]) as i64 * strides[number];
            coordinates(&unit.cells.axes()[key.axis]).map(offset).collect()
        };
        let offsets: Vec<Vec<i64>> = self.keys.iter().enumerate().map(offsets).collect();
        let has_places = self.outputs.iter().any(|output| matches!(output.0, Output::Place(..)));
        let steps = Vec::from_iter(
            unit.cells.axes().iter().filter(|_| has_places).map(|axis| Vec::from_iter(coordinates(axis))),
        );
        let cell_strides = c_strides(&program.table.shape, 1);
        program.run(unit, |Piece { positions, mask, values }| {
            let lanes = self.lanes(&positions, &offsets);
            let number = |mut cell: usize| {
                let along = |axis: usize| {
                    let (position, len) = (positions.origin[axis] as usize, positions.extent[axis] as usize);
                    let step = steps[axis][position + cell % len];
                    cell /= len;
                    step * cell_strides[axis] as u64
                };
                (0..steps.len()).rev().map(along).sum()
            };
            for (term, totals) in self.terms.iter().zip(&mut *all) {
                let arguments = Vec::from_iter(term.arguments.iter().map(|&index| &values[index]));
                let mut mask = both(term.filter.map(|filter| holds(&values[filter])), mask.as_ref());
                if !matches!(term.total, Total::Extreme { nulls_first: Some(_), .. }) {
                    for known in arguments
                        .iter()
                        .filter_map(|argument| argument.logical_nulls())
                        .filter(|known| known.null_count() > 0)
                    {
                        mask = both(mask, Some(known.inner()));
                    }
                }
                totals.add(
                    term.total,
                    Runs { lanes: &lanes, mask, number: has_places.then_some(&number) },
                    &arguments,
                )?;
            }
            Ok(())
        })
    }

    fn finish(&self, (output, data_type): &(Output, DataType), all: &[Totals]) -> LakeResult<ArrayRef> {
        let wholes = |term: usize| if let Totals::Wholes(wholes) = &all[term] { &wholes[..] } else { &[] };
        let best = |term: usize| if let Totals::Best(best) = &all[term] { &best[..] } else { &[] };
        let known = |len: usize, is_known: &dyn Fn(usize) -> bool| {
            Some(NullBuffer::new(BooleanBuffer::collect_bool(len, is_known))).filter(|known| known.null_count() > 0)
        };
        let counted = |count: usize| known(wholes(count).len(), &|group| wholes(count)[group] > 0);
        let integers = |values: Vec<i64>, nulls, flip: i64| -> ArrayRef {
            match data_type {
                DataType::UInt64 => {
                    Arc::new(UInt64Array::new(values.into_iter().map(|value| (value ^ flip) as u64).collect(), nulls))
                }
                _ => Arc::new(Int64Array::new(values.into(), nulls)),
            }
        };
        let values: ArrayRef = match *output {
            Output::Count(count) => integers(wholes(count).to_vec(), None, 0),
            Output::Sum(sum, count) | Output::Mean(sum, count) => match &all[sum] {
                Totals::Reals(sums) if matches!(output, Output::Sum(..)) => {
                    Arc::new(Float64Array::new(sums.clone().into(), counted(count)))
                }
                Totals::Reals(sums) => Arc::new(Float64Array::new(
                    sums.iter().zip(wholes(count)).map(|(sum, &count)| sum / count as f64).collect(),
                    counted(count),
                )),
                _ => integers(wholes(sum).to_vec(), counted(count), 0),
            },
            Output::Covariance(term, less, is_root) => {
                let Totals::Moments(moments) = &all[term] else {
                    ndlake_core::fail!(Invalid, "a covariance has no moments")
                };
                let nulls = known(moments.counts.len(), &|group| moments.counts[group] > less);
                Arc::new(Float64Array::new(moments.covariances(less, is_root).into(), nulls))
            }
            Output::Extreme(term) => {
                let flip = -i64::from(matches!(self.terms[term].total, Total::Extreme { is_least: true, .. }));
                let (ranks, nulls) = (
                    best(term).iter().map(|best| best.0 ^ flip),
                    known(best(term).len(), &|group| best(term)[group].1 > 0),
                );
                match data_type.is_floating() {
                    true => Arc::new(Float64Array::new(
                        ranks.map(|own| f64::from_bits(rank(f64::from_bits(own as u64)) as u64)).collect(),
                        nulls,
                    )),
                    false => integers(ranks.collect(), nulls, i64::MIN),
                }
            }
            Output::Place(term, axis, ref labels) => {
                let shape = &self.program.table.shape;
                let steps = best(term)
                    .iter()
                    .map(|best| Some(best.1.checked_sub(1)? / volume(&shape[axis + 1..]) % shape[axis]));
                arrow::compute::take(labels, &UInt64Array::from_iter(steps), None).map_err(invalid)?
            }
        };
        arrow::compute::cast(&values, data_type).map_err(invalid)
    }

    /// Many groups in slabs that share no chunk, if there are enough for all cores. Each then has one thread, whose
    /// totals stay in the cache and need no merging.
    fn slabs_apart(&self, program: &Program, room: u64) -> Option<Vec<Region>> {
        const LEAST_GROUPS: u64 = 1 << 15;
        let key = self.keys.first().filter(|key| key.groups.iter().flatten().copied().eq(0..key.count))?;
        let (mut slab, mut slabs) = (Region::whole(&self.shape), Vec::new());
        for steps in key.groups.chunks(program.table.chunks(&program.used)[key.axis] as usize) {
            let Some(last) = steps.iter().flatten().last() else { continue };
            slab.extent[0] = last + 1 - slab.origin[0];
            if slab.volume() >= LEAST_GROUPS || last + 1 == key.count {
                slabs.push(slab.clone());
                slab.origin[0] = last + 1;
            }
        }
        Some(slabs).filter(|slabs| {
            slabs.len() >= 2 * threads() && slabs.iter().all(|slab| (1..=room).contains(&slab.volume()))
        })
    }

    /// Each output for a slab of the groups.
    fn pass(&self, mut program: Program, groups: &Region, is_alone: bool) -> LakeResult<Vec<ArrayRef>> {
        for (number, key) in self.keys.iter().enumerate() {
            let is_inside = |at: &u64| {
                key.groups[*at as usize]
                    .is_some_and(|group| (groups.origin[number]..groups.end(number)).contains(&group))
            };
            program.table.boxes = program
                .table
                .boxes
                .restricted(&Condition::on(key.axis, ranges_of((0..key.groups.len() as u64).filter(is_inside))));
        }
        let fresh = || Vec::from_iter(self.terms.iter().map(|term| Totals::new(term.total, groups.volume() as usize)));
        let (mut units, add) = (program.table.units(&program.used).fuse(), |totals: &mut Vec<Totals>, unit: &Unit| {
            self.add(&program, groups, totals, unit)
        });
        let mut each = if is_alone { program.fold(&mut units, fresh, add)? } else { Vec::new() };
        let mut all = each.pop().unwrap_or_else(fresh);
        each.iter().for_each(|other| all.iter_mut().zip(other).for_each(|(totals, other)| totals.merge(other)));
        units.try_for_each(|unit| ndlake_core::check_interrupt().and_then(|()| add(&mut all, &unit)))?;
        self.outputs.iter().map(|output| self.finish(output, &all)).collect()
    }

    /// If the totals of all groups exceed the budget, it makes a pass for each slab of them.
    fn compute(&self) -> LakeResult<Arc<[ArrayRef]>> {
        let bytes = |term: &Term| match term.total {
            Total::Moments(variables) => 16 + 16 * variables,
            Total::Extreme { .. } => 16,
            _ => 8,
        };
        let program = self.program.prepared()?;
        let room = program.table.lake.options().memory_budget
            / 4
            / threads()
            / self.terms.iter().map(bytes).sum::<usize>().max(8);
        let passes = match self.slabs_apart(&program, room as u64) {
            Some(slabs) => {
                ndlake_core::on_all_cores(slabs.len(), |index| self.pass(program.clone(), &slabs[index], false))?
            }
            None => slabs(&self.shape, room as u64)
                .map(|groups| self.pass(program.clone(), &groups, true))
                .collect::<LakeResult<_>>()?,
        };
        let joined = |(index, output): (usize, &(Output, DataType))| match &passes[..] {
            [] => Ok(arrow::array::new_empty_array(&output.1)),
            passes => arrow::compute::concat(&Vec::from_iter(passes.iter().map(|pass| &*pass[index]))).map_err(invalid),
        };
        self.outputs.iter().enumerate().map(joined).collect()
    }

    fn result(&self) -> LakeResult<Arc<[ArrayRef]>> {
        let mut result = self.result.lock();
        let known = result.take().map_or_else(|| self.compute(), Ok)?;
        Ok(result.insert(known).clone())
    }
}

/// One output of a reduction.
pub(crate) struct Reduced(pub Arc<Reduction>, pub usize);

impl Field for Reduced {
    fn name(&self) -> String {
        format!("aggregate of {}", self.0.program.table.description())
    }

    fn shape(&self) -> &[u64] {
        &self.0.shape
    }

    fn data_type(&self) -> DataType {
        self.0.outputs[self.1].1.clone()
    }

    fn chunks(&self) -> Vec<u64> {
        plain_chunks(self.shape())
    }

    fn prepare(&self) -> LakeResult<()> {
        self.0.result().map(drop)
    }

    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        selected(&self.0.result()?[self.1], &Region::whole(self.shape()), selection)
    }
}
