//! An inner join of two grids is one grid, if the keys give each axis of the one from an axis of the other:
//! the same, one at an offset, or a function of it such as the month.

use std::collections::HashMap;

use arrow::array::Array;
use ndlake_array::volume;
use ndlake_core::{Axis, Selection};

use super::plan::Scan;
use crate::boxes::{Boxes, Condition, Ranges, ranges_of, steps_of};
use crate::context::room;
use crate::expr::{Comparison, Expr, Function};
use crate::field::{Along, Field, Operator, Placed, SetCells, Stored};
use crate::grid::{Column, Dependence, Grid, Listing};
use crate::keys::KeyTable;

/// Two grids, of which the leader gives the rows. Each key is over the leader's columns, and then the follower's.
struct Sides<'a> {
    leader: &'a Grid,
    follower: &'a Grid,
    keys: Vec<[&'a Expr; 2]>,
    nulls_match: bool,
}

impl Sides<'_> {
    /// The selected step of an axis of the follower that has the keys of each step of the leader's, and the steps that have one.
    fn matched(&self, [own_axis, axis]: [usize; 2], selected: &Axis, keys: &[[&Expr; 2]]) -> Option<(Along, Ranges)> {
        if let [[own, other]] = keys
            && let Some(((_, own), (_, other))) = self.leader.as_index(own).zip(self.follower.as_index(other))
            && selected.runs().all(|run| run.step == 1)
        {
            let by = own.checked_sub(other)?;
            let back = |step: u64| step.saturating_add_signed(by.saturating_neg());
            let steps = selected.runs().map(|run| back(run.start)..back(run.start + run.count));
            return Some((Along::Shift { axis: own_axis, by }, steps.collect()));
        }
        self.follower.can_list(axis).then_some(())?;
        let own = keys.iter().map(|[own, _]| self.leader.labels_of(own, own_axis)).collect::<Option<Vec<_>>>()?;
        let other =
            keys.iter().map(|[_, other]| self.follower.values_at(other, selected).ok()).collect::<Option<Vec<_>>>()?;
        own.iter().zip(&other).all(|(own, other)| own.data_type() == other.data_type()).then_some(())?;
        let mut table = KeyTable::default();
        table.number(&other, selected.len() as usize, None).ok()?;
        (table.len() as u64 == selected.len()).then_some(())?;

        let steps = Vec::from_iter(steps_of(selected));
        let numbers = table.number(&own, own[0].len(), None).ok()?;
        let can_match = |row: usize| self.nulls_match || own.iter().all(|labels| labels.is_valid(row));
        let found = Vec::from_iter(
            numbers.iter().enumerate().map(|(row, &number)| steps.get(number).copied().filter(|_| can_match(row))),
        );
        let pairs = || (0..).zip(&found).filter_map(|(step, other)| Some((step, (*other)?)));
        let distance = |(step, other): (u64, u64)| other as i64 - step as i64;
        let shift = pairs().next().map(distance).filter(|&by| pairs().all(|pair| distance(pair) == by));
        let matching = ranges_of(pairs().map(|(step, _)| step));
        Some((
            shift.map_or(Along::Lookup { axis: own_axis, steps: found.into() }, |by| Along::Shift {
                axis: own_axis,
                by,
            }),
            matching,
        ))
    }

    /// How the leader gives each axis of the follower, and the leader's cells that have a partner.
    /// It takes the keys that it has used out of `self`.
    fn aligned(&mut self) -> Option<(Vec<Along>, Boxes)> {
        let nothing = Selection::all(&vec![0; self.follower.shape.len()]);
        let (selection, mut boxes) = match &self.follower.boxes.list[..] {
            [] => (&nothing, Boxes::none()),
            [only] => (only, self.leader.boxes.clone()),
            _ => return None,
        };
        let mut outer = Vec::new();
        for (axis, selected) in selection.axes().iter().enumerate() {
            let own_axis = |[own, other]: &[&Expr; 2]| {
                self.leader.axis_of(own).filter(|_| self.follower.axis_of(other) == Some(axis))
            };
            let Some(first) = self.keys.iter().find_map(own_axis) else {
                (selected.len() <= 1).then_some(())?;
                outer.push(Along::Fixed(selected.span().start));
                continue;
            };
            let (used, rest): (Vec<_>, Vec<_>) = self.keys.iter().partition(|key| own_axis(key) == Some(first));
            let (along, steps) = self.matched([first, axis], selected, &used)?;
            self.keys = rest;
            boxes = boxes.restricted(&Condition::on(first, steps));
            outer.push(along);
        }
        Some((outer, boxes))
    }

    /// Whether a field is cheap to look up at the set cells of a sparse leader, row after row of that.
    fn suits(&self, sparse: &Stored, placed: &Placed) -> bool {
        let is_cut_alike = placed.is_straight(sparse.shape().len())
            && sparse.tensor().spec().layout.chunks() == Some(&placed.field.chunks());
        is_cut_alike || volume(placed.field.shape()) <= room(&self.leader.lake)
    }

    /// The follower's columns and filters on the leader's axes.
    fn followed(&self, outer: &[Along]) -> Option<Grid> {
        let mut follower = self.follower.clone();
        let rank = follower.shape.len();
        match (&self.leader.listing, &self.follower.listing) {
            (Listing::Every, Listing::Every) => {}
            (Listing::Set(own), Listing::Set(other)) => {
                let is_straight = outer.iter().cloned().eq((0..self.leader.shape.len()).map(Along::same));
                (is_straight && own.tensor().spec().layout == other.tensor().spec().layout && !other.may_be_null())
                    .then_some(())?;
                let listed = follower.columns.iter().position(|column| matches!(column, Column::Listed(..)))?;
                follower.columns[listed] = Column::Cells(Placed::on(Field::new(SetCells(other.clone())), 0..rank));
                follower.filters.insert(0, Expr::Column(listed).is_known());
            }
            (Listing::Set(own), Listing::Every) => {
                let follower = follower.through(outer, &self.leader.shape)?;
                let suits = |column: &Column| !matches!(column, Column::Cells(placed) if !self.suits(own, placed));
                return follower.columns.iter().all(suits).then_some(follower);
            }
            _ => return None,
        }
        follower.through(outer, &self.leader.shape)
    }

    /// One grid, with the leader's columns first or last.
    fn joined(mut self, is_leader_first: bool) -> Option<Grid> {
        let (outer, boxes) = self.aligned()?;
        let follower = self.followed(&outer)?;
        let [first, last] = if is_leader_first { [self.leader, &follower] } else { [&follower, self.leader] };
        let count = first.columns.len();
        let columns = [&first.columns[..], &last.columns].concat();
        let filters =
            first.filters.iter().cloned().chain(last.filters.iter().map(|filter| filter.moved(count))).collect();
        let mut grid = Grid { columns, filters, boxes, ..self.leader.clone() };
        for [own, other] in &self.keys {
            let sides = if is_leader_first {
                [(*own).clone(), other.moved(count)]
            } else {
                [own.moved(count), (*other).clone()]
            };
            let are_equal = Function::Compare(Comparison::Equal).of(sides.clone());
            let are_null = Function::And.of(sides.map(|side| Function::IsNull.of([side])));
            grid.filter(&if self.nulls_match { Function::Or.of([are_equal, are_null]) } else { are_equal });
        }
        Some(grid)
    }
}

impl Scan {
    /// The pairs of grids that can have rows in common. Where both have several, a key such as the name must pair them.
    fn pairs_of_grids(&self, other: &Scan, keys: &[[Expr; 2]]) -> Option<Vec<[usize; 2]>> {
        if self.grids.len() == 1 || other.grids.len() == 1 {
            return Some(
                (0..self.grids.len()).flat_map(|own| (0..other.grids.len()).map(move |other| [own, other])).collect(),
            );
        }
        let is_constant =
            |[own, theirs]: &&[Expr; 2]| [self.dependence(own), other.dependence(theirs)] == [Dependence::Nothing; 2];
        let [own, theirs] = keys.iter().find(is_constant)?;
        let [own, theirs] =
            [self.values_over(own, Dependence::Nothing)?, other.values_over(theirs, Dependence::Nothing)?];
        (own.data_type() == theirs.data_type()).then_some(())?;
        let mut table = KeyTable::default();
        let mut partners = HashMap::<usize, Vec<usize>>::new();
        for (grid, number) in table.number(&[theirs], other.grids.len(), None).ok()?.into_iter().enumerate() {
            partners.entry(number).or_default().push(grid);
        }
        let numbers = table.number(&[own], self.grids.len(), None).ok()?.into_iter().enumerate();
        Some(
            numbers
                .flat_map(|(grid, number)| partners.get(&number).into_iter().flatten().map(move |&other| [grid, other]))
                .collect(),
        )
    }

    /// The inner join on some keys, each over its own columns and then the other's. It has the columns of both.
    ///
    /// It is `None` unless each row of one side has at most one partner, at a place that its indices or labels give.
    pub fn join(&self, other: &Scan, keys: &[[Expr; 2]], nulls_match: bool) -> Option<Scan> {
        (self.is_open() && other.is_open()).then_some(())?;
        let inner = Vec::from_iter(keys.iter().map(|[own, theirs]| [self.inner(own), other.inner(theirs)]));
        let joined = |[own, theirs]: [usize; 2]| {
            let grids = [&self.grids[own], &other.grids[theirs]];
            [0, 1].into_iter().find_map(|first| {
                let keys = inner.iter().map(|key| [&key[first], &key[1 - first]]).collect();
                Sides { leader: grids[first], follower: grids[1 - first], keys, nulls_match }.joined(first == 0)
            })
        };
        let grids = self.pairs_of_grids(other, keys)?.into_iter().map(joined).collect::<Option<Vec<_>>>()?;
        let count = self.grids[0].columns.len();
        let outputs =
            self.outputs.iter().cloned().chain(other.outputs.iter().map(|output| output.moved(count))).collect();
        (!grids.is_empty()).then(|| Scan::unnamed(grids, outputs).ok())?
    }
}
