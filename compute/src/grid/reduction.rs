//! Aggregates grouped by functions of single axes. The groups then form a grid too, and each aggregate is a field on it.

use std::iter::once;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use ndlake_array::lanes::{self, Lane};
use ndlake_array::{c_strides, volume};
use ndlake_core::{ChunkInfo, Region, Result, Selection, fail, slabs};
use ndlake_dataset::Summary;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::block::Place;
use super::drive::Pace;
use super::pipeline::{Piece, Pipeline};
use super::table::Grid;
use crate::arrays::{joined, lanes_of};
use crate::boxes::{Condition, as_range, ranges_of, steps_of};
use crate::context::{Context, budget, new_id, threads};
use crate::expr::{Expr, Function};
use crate::field::{Along, Field, Held, Operator, plain_chunks};
use crate::reduce::{Aggregate, Assignment, Reducer};
use crate::wire;

/// An aggregate of some expressions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Call {
    pub function: Aggregate,
    pub arguments: Vec<Expr>,
    /// Only the rows for which this is true count, and only in those can an argument fail.
    pub filter: Option<Expr>,
}

impl Call {
    /// Of all rows.
    pub fn new(function: Aggregate, arguments: impl Into<Vec<Expr>>) -> Call {
        Call { function, arguments: arguments.into(), filter: None }
    }

    pub(crate) fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.arguments.iter().chain(&self.filter)
    }

    /// The same with other expressions, in the order of [`Call::exprs`].
    pub(crate) fn mapped(&self, mut map: impl FnMut(&Expr) -> Expr) -> Call {
        Call {
            function: self.function,
            arguments: self.arguments.iter().map(&mut map).collect(),
            filter: self.filter.as_ref().map(map),
        }
    }

    pub(crate) fn reducer(&self, grid: &Grid) -> Result<Reducer> {
        Reducer::new(
            self.function,
            &self.arguments.iter().map(|argument| grid.type_of(argument)).collect::<Result<Vec<_>>>()?,
        )
    }

    /// Without the casts to a wider type that the reducer makes anyway, as the cells go by.
    pub(crate) fn unwidened(&self, grid: &Grid) -> Call {
        let is_needless = |from: DataType, to: &DataType| match self.function {
            Aggregate::Count | Aggregate::Min | Aggregate::Max | Aggregate::Quantile { .. } | Aggregate::Mode => false,
            _ if from == DataType::Float32 => *to == DataType::Float64,
            Aggregate::Sum | Aggregate::Product | Aggregate::Position { .. } => {
                from.is_signed_integer() && *to == DataType::Int64
            }
            _ => from.is_integer() && *to == DataType::Float64,
        };
        self.mapped(|expr| match expr {
            Expr::Call(Function::Cast(to), inner)
                if grid.type_of(&inner[0]).is_ok_and(|from| is_needless(from, to)) =>
            {
                inner[0].clone()
            }
            _ => expr.clone(),
        })
    }

    /// Adds the rows of a piece to the totals of their groups.
    pub(crate) fn add(&self, piece: &Piece<'_>, groups: Assignment<'_>, reducer: &mut Reducer) -> Result<()> {
        let mask = self.filter.as_ref().map(|filter| piece.passing(filter)).transpose()?.or(piece.mask.clone());
        let arguments = self.arguments.iter().map(|argument| piece.evaluate(argument, mask.as_ref()));
        reducer.add_assigned(groups, &arguments.collect::<Result<Vec<_>>>()?, mask.as_ref())
    }

    /// A pipeline for some expressions and calls, and those calls in its terms.
    pub(crate) fn pipeline(
        grid: &Grid,
        exprs: &[Expr],
        calls: &[Call],
        context: &Context,
    ) -> Result<(Pipeline, Vec<Call>)> {
        let all = Vec::from_iter(exprs.iter().chain(calls.iter().flat_map(Call::exprs)).cloned());
        let pipeline = Pipeline::new(grid, &all, context)?;
        let mut next = pipeline.exprs[exprs.len()..].iter();
        let calls = calls.iter().map(|call| call.mapped(|given| next.next().unwrap_or(given).clone())).collect();
        Ok((pipeline, calls))
    }
}

/// An axis that is grouped by.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Key {
    pub axis: usize,
    /// The group of each step that has rows.
    pub groups: Along,
    pub count: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Reduction {
    id: u64,
    grid: Grid,
    /// In the order of their axes.
    pub keys: Vec<Key>,
    pub shape: Vec<u64>,
    calls: Vec<Call>,
}

/// One pass over the cells of a slab of the groups.
struct Pass<'a> {
    keys: &'a [Key],
    calls: &'a [Call],
    groups: &'a Region,
    strides: Vec<i64>,
}

impl Pass<'_> {
    /// How far a step of the axis of a key moves the number of the group.
    #[inline]
    fn offset(&self, key: usize, step: u64) -> i64 {
        (self.keys[key].groups.at(step).unwrap_or(0) as i64 - self.groups.origin[key] as i64) * self.strides[key]
    }

    /// Lanes from the cells of a box to their groups.
    fn lanes(&self, cells: &Selection) -> Vec<Lane> {
        let counts = cells.counts();
        let strides = c_strides(&counts, 1);
        let along = |axis: usize| {
            let Some(key) = self.keys.iter().position(|key| key.axis == axis) else {
                return vec![Lane::along(strides[axis], 0, counts[axis])];
            };
            if let (Along::Shift { .. }, Some(steps)) = (&self.keys[key].groups, as_range(&cells.axes()[axis])) {
                return vec![Lane {
                    to: self.offset(key, steps.start),
                    ..Lane::along(strides[axis], self.strides[key], counts[axis])
                }];
            }
            let offsets = steps_of(&cells.axes()[axis]).map(|step| Some(self.offset(key, step)));
            lanes_of(offsets, strides[axis]).into_iter().map(Lane::reversed).collect()
        };
        let mut all = Vec::new();
        lanes::walk((0..counts.len()).map(along).collect(), 0, 0, &mut |lane| match (lane.from_step, lane.to_step) {
            (1, 0 | 1) => all.push(lane),
            _ => all.extend(lane.steps().map(|(from, to)| Lane {
                from: from as i64,
                to: to as i64,
                ..Lane::along(1, 0, 1)
            })),
        });
        all
    }

    fn group_of(&self, point: &[u64]) -> usize {
        (0..self.keys.len()).map(|key| self.offset(key, point[self.keys[key].axis])).sum::<i64>() as usize
    }

    fn add(&self, piece: &Piece<'_>, totals: &mut [Reducer]) -> Result<()> {
        let mut add = |groups: Assignment<'_>| {
            self.calls.iter().zip(&mut *totals).try_for_each(|(call, own)| call.add(piece, groups, own))
        };
        match piece.place {
            Place::Box(cells) => add(Assignment::Lanes(&self.lanes(cells))),
            Place::Points(points) if self.keys.is_empty() => {
                add(Assignment::Lanes(&[Lane::along(1, 0, points.len as u64)]))
            }
            Place::Points(points) => {
                add(Assignment::Each(&Vec::from_iter(points.iter().map(|point| self.group_of(point)))))
            }
        }
    }

    /// Adds a chunk by its summary, if it lies in one group and the summary says enough.
    fn add_summary(&self, chunk: &ChunkInfo, summary: &Summary, totals: &mut [Reducer]) -> Result<bool> {
        let region = chunk.region();
        let is_one = |Key { axis, groups, .. }: &Key| {
            (region.origin[*axis]..region.end(*axis)).all(|step| groups.at(step) == groups.at(region.origin[*axis]))
        };
        let state = |(call, own): (&Call, &Reducer)| match call.arguments[..] {
            [] => Some(vec![Arc::new(Int64Array::from(vec![i64::try_from(chunk.cell_count()).ok()?])) as ArrayRef]),
            _ => own.state_of(summary),
        };
        let states: Option<Vec<_>> =
            self.keys.iter().all(is_one).then(|| self.calls.iter().zip(&*totals).map(state).collect()).flatten();
        for (own, state) in totals.iter_mut().zip(states.iter().flatten()) {
            own.merge([self.group_of(&region.origin)], state)?;
        }
        Ok(states.is_some())
    }

    /// Whether each call counts rows, or takes the column that has summaries as it is.
    fn can_summarise(&self, pipeline: &Pipeline) -> bool {
        let Some((column, _)) = pipeline.leader() else { return false };
        let is_plain = |call: &Call| {
            call.filter.is_none()
                && call.arguments.iter().all(|argument| column.is_some() && argument.as_column() == column)
        };
        pipeline.grid.filters.is_empty() && self.calls.iter().all(is_plain)
    }

    fn run(&self, pipeline: &Pipeline, kinds: &[Reducer], pace: Pace, context: &Context) -> Result<Vec<Reducer>> {
        let len = self.groups.volume() as usize;
        let fresh = || {
            let mut totals = Vec::from_iter(kinds.iter().map(Reducer::fresh));
            totals.iter_mut().for_each(|own| own.grow(len));
            totals
        };
        // Each thread borrows a set of totals, and they are merged at the end.
        let sets = Mutex::new(Vec::new());
        let borrowing = |work: &mut dyn FnMut(&mut [Reducer]) -> Result<bool>| {
            let set = sets.lock().pop();
            let mut set = set.unwrap_or_else(fresh);
            work(&mut set).inspect(|_| sets.lock().push(set))
        };
        let mut summarise =
            |chunk: &ChunkInfo, summary: &Summary| borrowing(&mut |totals| self.add_summary(chunk, summary, totals));
        pipeline.run(
            context,
            pace,
            self.can_summarise(pipeline).then_some(&mut summarise),
            |block| {
                borrowing(&mut |totals| pipeline.each_piece(block, |piece| self.add(&piece, totals)).map(|()| true))
            },
            |_| Ok(()),
        )?;
        let mut sets = sets.into_inner();
        let mut all = sets.pop().unwrap_or_else(fresh);
        for set in sets {
            all.iter_mut().zip(set).try_for_each(|(own, mut other)| own.merge(0..len, &other.take_state(len)))?;
        }
        Ok(all)
    }
}

impl Reduction {
    /// `None` if the results, or the values of one group, would not fit the memory budget.
    pub fn new(grid: Grid, keys: Vec<Key>, calls: &[Call]) -> Option<Reduction> {
        let shape = Vec::from_iter(keys.iter().map(|key| key.count));
        let calls = calls.iter().map(|call| call.unwidened(&grid)).collect();
        let reduction = Reduction { id: new_id(), grid, keys, shape, calls };
        let most = budget(&reduction.grid.lake) * 3 / 8;
        let is_mostly_empty = volume(&reduction.shape) / 4 > reduction.grid.rows().max(1 << 14);
        let fits = reduction.result_bytes() <= most && reduction.group_bytes(&reduction.reducers().ok()?) <= most;
        (fits && !is_mostly_empty).then_some(reduction)
    }

    pub fn reducers(&self) -> Result<Vec<Reducer>> {
        self.calls.iter().map(|call| call.reducer(&self.grid)).collect()
    }

    fn result_bytes(&self) -> u64 {
        volume(&self.shape).saturating_mul(8 * self.calls.len() as u64)
    }

    /// The memory that the totals of all groups take.
    pub fn totals_bytes(&self) -> u64 {
        self.reducers().map_or(u64::MAX, |kinds| self.group_bytes(&kinds).saturating_mul(volume(&self.shape)))
    }

    fn group_bytes(&self, kinds: &[Reducer]) -> u64 {
        let rows = self.grid.rows().div_ceil(volume(&self.shape).max(1));
        kinds.iter().map(|own| own.bytes_for(rows)).fold(8, u64::saturating_add)
    }

    /// The counts of a dense grid, which need no cell to be read.
    fn counts_of_a_box(&self) -> Option<Result<ArrayRef>> {
        let is_count = |call: &Call| *call == Call::new(Aggregate::Count, []);
        let selection = self.grid.boxes.only().filter(|_| self.grid.is_dense() && self.calls.iter().all(is_count))?;
        let mut counts = vec![1u64];
        for (axis, steps) in selection.axes().iter().enumerate() {
            let mut own = vec![steps.len()];
            if let Some(key) = self.keys.iter().find(|key| key.axis == axis) {
                own = vec![0; key.count as usize];
                steps_of(steps).filter_map(|step| key.groups.at(step)).for_each(|group| own[group as usize] += 1);
            }
            counts = counts.iter().flat_map(|count| own.iter().map(|own| count.saturating_mul(*own))).collect();
        }
        Some(match counts.into_iter().map(i64::try_from).collect::<Result<Vec<_>, _>>() {
            Ok(counts) => Ok(Arc::new(Int64Array::from(counts))),
            Err(_) => Err(wire::invalid("a count overflows 64 bits")),
        })
    }

    /// Many groups in slabs that share no chunk, if there are enough for all cores. Each then has one thread, whose
    /// totals stay in the cache and need no merging.
    fn slabs_apart(&self, pipeline: &Pipeline, most_groups: u64) -> Option<Vec<Region>> {
        const LEAST_GROUPS: u64 = 1 << 15;
        let key = self.keys.first().filter(|_| self.grid.listing.is_every())?;
        let Along::Shift { by, .. } = key.groups else { return None };
        let chunk = pipeline.grid.chunks(&pipeline.used)[key.axis];
        let mut slab = Region::whole(&self.shape);
        let mut slabs = Vec::new();
        while slab.origin[0] < key.count {
            let first_step = slab.origin[0].checked_add_signed(-by)?;
            let wanted = LEAST_GROUPS.div_ceil(volume(&self.shape[1..]).max(1));
            slab.extent[0] =
                ((first_step + wanted).next_multiple_of(chunk) - first_step).min(key.count - slab.origin[0]);
            slabs.push(slab.clone());
            slab.origin[0] += slab.extent[0];
        }
        let fits = |slab: &Region| (1..=most_groups).contains(&slab.volume());
        (slabs.len() >= 2 * threads() && slabs.iter().all(fits)).then_some(slabs)
    }

    /// The pipeline for the cells of a slab of the groups.
    fn restricted(&self, pipeline: &Pipeline, groups: &Region) -> Pipeline {
        let mut pipeline = pipeline.clone();
        for (number, key) in self.keys.iter().enumerate().filter(|(number, key)| groups.extent[*number] < key.count) {
            let wanted = groups.origin[number]..groups.end(number);
            let steps = match &key.groups {
                Along::Shift { by, .. } => {
                    once(wanted.start.wrapping_add_signed(-by)..wanted.end.wrapping_add_signed(-by)).collect()
                }
                groups => ranges_of(
                    (0..self.grid.shape[key.axis])
                        .filter(|&step| groups.at(step).is_some_and(|own| wanted.contains(&own))),
                ),
            };
            pipeline.grid.boxes = pipeline.grid.boxes.restricted(&Condition::on(key.axis, steps));
        }
        pipeline
    }

    /// For each call, the arrays that `finish` makes of its totals, with a row for each group.
    ///
    /// If the totals of all groups exceed the memory at hand, it makes a pass for each slab of them.
    pub fn compute(
        &self,
        context: &Context,
        finish: impl Fn(&mut Reducer) -> Result<Vec<ArrayRef>> + Sync,
    ) -> Result<Vec<ArrayRef>> {
        if let Some(counts) = self.counts_of_a_box() {
            return Ok(vec![counts?; self.calls.len()]);
        }
        let kinds = self.reducers()?;
        let (pipeline, calls) = Call::pipeline(&self.grid, &[], &self.calls, context)?;
        let pass = |groups: &Region, pace: Pace| {
            let pass = Pass { keys: &self.keys, calls: &calls, groups, strides: c_strides(&groups.extent, 1) };
            let mut totals = pass.run(&self.restricted(&pipeline, groups), &kinds, pace, context)?;
            Ok(totals.iter_mut().map(&finish).collect::<Result<Vec<_>>>()?.concat())
        };
        // The threads share the values of a holistic aggregate, while each has all totals of any other.
        let copies = if calls.iter().any(|call| call.function.is_holistic()) { 1 } else { threads() as u64 };
        let group_bytes = self.group_bytes(&kinds).saturating_mul(copies);
        let wanted = group_bytes.saturating_mul(volume(&self.shape)).min(budget(&self.grid.lake) * 3 / 8);
        let passes: Vec<Vec<ArrayRef>> = context.borrowing(wanted, |granted| {
            let most_groups = (granted.max(wanted / 64) / group_bytes).max(1);
            match self.slabs_apart(&pipeline, most_groups * copies / threads() as u64) {
                Some(slabs) => {
                    pipeline.count_chunks_outside(context);
                    ndlake_core::on_all_cores(slabs.len(), |index| pass(&slabs[index], Pace::Alone))
                }
                None => slabs(&self.shape, most_groups).map(|groups| pass(&groups, Pace::Totals)).collect(),
            }
        })?;
        let Some(first) = passes.first() else {
            return Ok(kinds.iter().map(|kind| finish(&mut kind.fresh())).collect::<Result<Vec<_>>>()?.concat());
        };
        let whole = |index: usize| {
            joined(&Vec::from_iter(passes.iter().map(|pass| pass[index].clone())), first[index].data_type())
        };
        (0..first.len()).map(whole).collect()
    }
}

/// The results of one call of a reduction.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reduced {
    pub reduction: Arc<Reduction>,
    pub call: usize,
    #[serde(with = "wire::data_type")]
    pub data_type: DataType,
}

impl Operator for Reduced {
    fn name(&self) -> String {
        format!("aggregate of {}", self.reduction.grid.description())
    }

    fn shape(&self) -> &[u64] {
        &self.reduction.shape
    }

    fn data_type(&self) -> DataType {
        self.data_type.clone()
    }

    fn chunks(&self) -> Vec<u64> {
        plain_chunks(self.shape())
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        let results = context.once(self.reduction.id, || {
            context.hold(self.reduction.result_bytes(), "the result of an aggregate")?;
            self.reduction.compute(context, |totals| Ok(vec![totals.take_results(totals.groups())?]))
        })?;
        Ok(Held::whole(&self.name(), self.shape(), results[self.call].clone()))
    }

    fn read(&self, _: &Selection) -> Result<ArrayRef> {
        fail!(Invalid, "an aggregate is read before it is prepared")
    }
}
