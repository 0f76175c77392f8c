//! One aggregate of a reduction as a field on the grid of its groups.
//!
//! A key is an axis that is grouped by, with the group of each of its steps (indices).

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_core::{Result, Selection, fail};
use serde::{Deserialize, Serialize};

use super::call::Call;
use super::computed::Computed;
use super::pass::Key;
use super::reduction::Reduction;
use super::table::Grid;
use crate::boxes::{Ranges, ranges_in, tidy};
use crate::context::Context;
use crate::expr::Expr;
use crate::field::{Along, Excerpt, Field, Held, Input, Operator, Reach, Uses, plain_chunks};
use crate::wire;

impl Key {
    /// The steps of the key's axis that each group has. `number` is the key's axis in the grid of groups.
    fn members(&self, number: usize) -> Uses {
        let steps = match &self.groups {
            Along::Lookup { steps, .. } => steps,
            &Along::Shift { by, .. } => return Uses::of(&Along::Shift { axis: number, by: -by }),
            fixed => return Uses::of(fixed),
        };
        let mut members = vec![Vec::new(); self.count as usize];
        for (step, group) in (0..).zip(steps.iter()) {
            if let Some(group) = group {
                members[*group as usize].push(step..step + 1);
            }
        }
        Uses::Listed { axis: number, steps: members.into_iter().map(tidy).collect() }
    }

    /// The key with only the `wanted` groups, or a few more, numbered from 0. Also returns which groups those are.
    fn narrowed(&self, wanted: &Ranges) -> (Key, Ranges) {
        let (groups, kept) = match (&self.groups, wanted.first().zip(wanted.last())) {
            (&Along::Shift { axis, by }, Some((first, last))) => {
                (Along::Shift { axis, by: by - first.start as i64 }, vec![first.start..last.end; 1])
            }
            (Along::Lookup { axis, steps }, _) => {
                let places = Excerpt::places(wanted, steps.iter().map(|group| group.unwrap_or(u64::MAX)));
                (Along::Lookup { axis: *axis, steps: places.into() }, wanted.clone())
            }
            (groups, _) => (groups.clone(), wanted.clone()),
        };
        let count = kept.iter().map(|groups| groups.end - groups.start).sum();
        (Key { axis: self.axis, groups, count }, kept)
    }
}

impl Reduction {
    fn used(&self) -> Vec<usize> {
        self.grid.used_by(&Vec::from_iter(self.calls.iter().flat_map(Call::exprs).cloned()))
    }

    /// For each axis of the cells, the steps that a group has.
    fn uses(&self) -> Vec<Uses> {
        let of_axis = |axis: usize| match self.keys.iter().position(|key| key.axis == axis) {
            Some(number) => self.keys[number].members(number),
            None => Uses::Fixed(ranges_in(&self.grid.boxes.steps(axis))),
        };
        (0..self.grid.shape.len()).map(of_axis).collect()
    }

    /// A reduction of the `wanted` groups, or a few more, and which groups it has.
    fn narrowed(&self, wanted: &[Ranges]) -> (Reduction, Vec<Ranges>) {
        let (keys, kept): (Vec<Key>, Vec<Ranges>) =
            self.keys.iter().zip(wanted).map(|(key, wanted)| key.narrowed(wanted)).unzip();
        let needed = |(uses, &len): (&Uses, &u64)| uses.needed(uses.axis().map_or(&[], |axis| &kept[axis]), len);
        let steps = Vec::from_iter(self.uses().iter().zip(&self.grid.shape).map(needed));

        // The calls that are narrowed alike must still share one id.
        let mut id = DefaultHasher::new();
        (self.id, &kept).hash(&mut id);
        let shape = keys.iter().map(|key| key.count).collect();
        let grid = self.grid.narrowed(&steps, &self.used());
        (Reduction { id: id.finish(), grid, keys, shape, calls: self.calls.clone() }, kept)
    }
}

/// The results of one call of a reduction, as a field on the grid of groups.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reduced {
    pub reduction: Arc<Reduction>,
    /// The index of the call in the reduction.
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

    fn reach(&self) -> Option<Reach> {
        let Reduction { grid, calls, .. } = &*self.reduction;
        let listed = grid.listing_input();
        if grid.boxes.as_one().is_none() || !grid.listing.is_every() && listed.is_none() {
            return None;
        }

        // The constant lets a count of rows see how many it has.
        let call = &calls[self.call];
        let one = Expr::integer(1);
        let unfiltered = Grid { filters: Vec::new(), ..grid.clone() };
        let computed =
            call.exprs().chain(&grid.filters).chain([&one]).map(|expr| Computed::whole(&unfiltered, expr).ok());
        let fields = computed.chain(listed.map(|input| Some(input.field))).collect::<Option<Vec<_>>>()?;

        let axes = self.reduction.uses();
        let inputs = fields.into_iter().map(|field| Input { field, axes: axes.clone() }).collect();
        Some(Reach::new(&(call.function, call.arguments.len(), grid.listing.is_every()), inputs))
    }

    fn inputs(&self) -> Vec<Field> {
        self.reduction.grid.fields(&self.reduction.used())
    }

    fn narrowed(&self, wanted: &[Ranges]) -> Option<Field> {
        if wanted.iter().any(Vec::is_empty) {
            return Some(Excerpt::blank(self));
        }
        let (reduction, steps) = self.reduction.narrowed(wanted);
        let is_whole = reduction.shape == self.shape();
        let known =
            Field::new(Reduced { reduction: Arc::new(reduction), call: self.call, data_type: self.data_type() });
        Some(if is_whole { known } else { Field::new(Excerpt { known, steps, shape: self.shape().to_vec() }) })
    }
}
