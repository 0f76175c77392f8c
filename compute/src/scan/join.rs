//! Inner joins that need no hash table of rows.
//!
//! A join of two grids is one grid, if the keys give each axis of one grid from an axis of the other: the same step, a
//! step at an offset, or a function of it such as the month. The grid that gives the rows is the leader. The other is
//! the follower, whose columns are looked up at each of those rows.
//!
//! A grid is a table with a row for each cell of a shape, and a step is an index along one of its axes. Its listing
//! says which cells are rows: `Every` cell, or the `Set` cells of a sparse tensor, which differ from the fill value.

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

/// The two grids of a join.
struct Sides<'a> {
    leader: &'a Grid,
    follower: &'a Grid,
    /// Each key as an expression over the leader's columns, and one over the follower's.
    keys: Vec<[&'a Expr; 2]>,
    nulls_match: bool,
}

impl Sides<'_> {
    /// Matches an axis of the leader with the `selected` steps of an axis of the follower, by keys that depend only on
    /// those axes. Returns the follower's step for each step of the leader, and the leader's steps that have a partner.
    fn matched(
        &self,
        leader_axis: usize,
        follower_axis: usize,
        selected: &Axis,
        keys: &[[&Expr; 2]],
    ) -> Option<(Along, Ranges)> {
        if let [[leader_key, follower_key]] = keys
            && let Some((_, leader_offset)) = self.leader.as_index(leader_key)
            && let Some((_, follower_offset)) = self.follower.as_index(follower_key)
            && selected.runs().all(|run| run.step == 1)
        {
            let by = leader_offset.checked_sub(follower_offset)?;
            let back = |step: u64| step.saturating_add_signed(by.saturating_neg());
            let steps = selected.runs().map(|run| back(run.start)..back(run.start + run.count));
            return Some((Along::Shift { axis: leader_axis, by }, steps.collect()));
        }
        if !self.follower.can_list(follower_axis) {
            return None;
        }

        let partners = self.partners(leader_axis, selected, keys)?;
        let pairs = || (0..).zip(&partners).filter_map(|(step, partner)| Some((step, (*partner)?)));
        let distance = |(step, partner): (u64, u64)| partner as i64 - step as i64;
        let shift = pairs().next().map(distance).filter(|&by| pairs().all(|pair| distance(pair) == by));
        let matching = ranges_of(pairs().map(|(step, _)| step));
        let along = match shift {
            Some(by) => Along::Shift { axis: leader_axis, by },
            None => Along::Lookup { axis: leader_axis, steps: partners.into() },
        };
        Some((along, matching))
    }

    /// For each step of the leader's axis, the one of the follower's `selected` steps that has the same keys, if any.
    /// Returns `None` if the keys cannot be evaluated, differ in type, or repeat in the follower.
    fn partners(&self, leader_axis: usize, selected: &Axis, keys: &[[&Expr; 2]]) -> Option<Vec<Option<u64>>> {
        let leading =
            keys.iter().map(|[key, _]| self.leader.labels_of(key, leader_axis)).collect::<Option<Vec<_>>>()?;
        let following =
            keys.iter().map(|[_, key]| self.follower.values_at(key, selected).ok()).collect::<Option<Vec<_>>>()?;
        if leading.iter().zip(&following).any(|(left, right)| left.data_type() != right.data_type()) {
            return None;
        }

        let mut table = KeyTable::default();
        table.number(&following, selected.len() as usize, None).ok()?;
        if table.len() as u64 != selected.len() {
            return None;
        }

        // The follower's keys have the first numbers, in the order of its steps. A later number has no partner.
        let steps = Vec::from_iter(steps_of(selected));
        let numbers = table.number(&leading, leading[0].len(), None).ok()?;
        let can_match = |row: usize| self.nulls_match || leading.iter().all(|labels| labels.is_valid(row));
        Some(
            numbers
                .iter()
                .enumerate()
                .map(|(row, &number)| steps.get(number).copied().filter(|_| can_match(row)))
                .collect(),
        )
    }

    /// Returns how each axis of the follower follows the leader, and the leader's cells that have a partner. The keys
    /// that this accounts for are removed from `self.keys`.
    fn aligned(&mut self) -> Option<(Vec<Along>, Boxes)> {
        let nothing = Selection::all(&vec![0; self.follower.shape.len()]);
        let (selection, mut boxes) = match &self.follower.boxes.list[..] {
            [] => (&nothing, Boxes::none()),
            [only] => (only, self.leader.boxes.clone()),
            _ => return None,
        };

        let mut outer = Vec::new();
        for (axis, selected) in selection.axes().iter().enumerate() {
            let leader_axis = |[own, other]: &[&Expr; 2]| {
                self.leader.axis_of(own).filter(|_| self.follower.axis_of(other) == Some(axis))
            };
            let Some(first) = self.keys.iter().find_map(leader_axis) else {
                if selected.len() > 1 {
                    return None;
                }
                outer.push(Along::Fixed(selected.span().start));
                continue;
            };
            let (used, rest): (Vec<_>, Vec<_>) = self.keys.iter().partition(|key| leader_axis(key) == Some(first));
            let (along, steps) = self.matched(first, axis, selected, &used)?;
            self.keys = rest;
            boxes = boxes.restricted(&Condition::on(first, steps));
            outer.push(along);
        }
        Some((outer, boxes))
    }

    /// Whether a field is cheap to look up at the set cells of a sparse leader, one chunk of the leader after another.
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
                if !is_straight || own.tensor().spec().layout != other.tensor().spec().layout || other.may_be_null() {
                    return None;
                }
                // The follower is read as an array with NULL in the cells that are not set, and a filter drops those.
                // That is why its own values must never be NULL.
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

    /// The joined grid, with the leader's columns first or last. The keys that align no axis become filters.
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
    /// The pairs of grids that can have rows in common. If both scans have several grids, they are paired by a key that
    /// is constant in each grid, such as the tensor's name. Without such a key this returns `None`.
    fn pairs_of_grids(&self, other: &Scan, keys: &[[Expr; 2]]) -> Option<Vec<[usize; 2]>> {
        if self.grids.len() == 1 || other.grids.len() == 1 {
            return Some(
                (0..self.grids.len()).flat_map(|own| (0..other.grids.len()).map(move |other| [own, other])).collect(),
            );
        }

        let is_constant =
            |[own, theirs]: &&[Expr; 2]| [self.dependence(own), other.dependence(theirs)] == [Dependence::Nothing; 2];
        let [own, theirs] = keys.iter().find(is_constant)?;
        let own = self.values_over(own, Dependence::Nothing)?;
        let theirs = other.values_over(theirs, Dependence::Nothing)?;
        if own.data_type() != theirs.data_type() {
            return None;
        }

        let mut table = KeyTable::default();
        let mut partners = HashMap::<usize, Vec<usize>>::new();
        for (grid, number) in table.number(&[theirs], other.grids.len(), None).ok()?.into_iter().enumerate() {
            partners.entry(number).or_default().push(grid);
        }
        let mut pairs = Vec::new();
        for (grid, number) in table.number(&[own], self.grids.len(), None).ok()?.into_iter().enumerate() {
            for &partner in partners.get(&number).into_iter().flatten() {
                pairs.push([grid, partner]);
            }
        }
        Some(pairs)
    }

    /// The inner join on some keys. Each key is an expression over this scan's columns and one over those of `other`.
    /// The result has the columns of both.
    ///
    /// Returns `None` unless each row of one side has at most one partner, at a place that its indices or labels give.
    pub fn join(&self, other: &Scan, keys: &[[Expr; 2]], nulls_match: bool) -> Option<Scan> {
        if !self.is_open() || !other.is_open() {
            return None;
        }
        let inner = Vec::from_iter(keys.iter().map(|[own, theirs]| [self.inner(own), other.inner(theirs)]));
        let joined = |[own, theirs]: [usize; 2]| {
            let grids = [&self.grids[own], &other.grids[theirs]];
            // Try each side as the leader.
            [0, 1].into_iter().find_map(|first| {
                let keys = inner.iter().map(|key| [&key[first], &key[1 - first]]).collect();
                Sides { leader: grids[first], follower: grids[1 - first], keys, nulls_match }.joined(first == 0)
            })
        };

        let grids = self.pairs_of_grids(other, keys)?.into_iter().map(joined).collect::<Option<Vec<_>>>()?;
        let count = self.grids[0].columns.len();
        let outputs =
            self.outputs.iter().cloned().chain(other.outputs.iter().map(|output| output.moved(count))).collect();
        if grids.is_empty() {
            return None;
        }
        Scan::unnamed(grids, outputs).ok()
    }
}
