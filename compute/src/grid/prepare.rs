//! The work that is done once on a grid before its blocks are read: evaluating the expressions that depend on one axis,
//! and reading into memory the small fields that many blocks need.
//!
//! A grid is a table with a row for each cell of a shape, and its fields are the arrays behind its columns. A block is
//! the rows that one thread works on at a time. A step is an index along one axis.

use std::collections::BTreeSet;

use ndlake_core::{Region, Result, Selection};

use super::column::Column;
use super::table::Grid;
use crate::boxes::{Boxes, ranges_in};
use crate::context::{Context, budget};
use crate::expr::Expr;
use crate::field::{Along, Field, Held, Placed, SetCells, Stored, Uses};

/// The tensor that a column reads directly, if there is one.
fn stored_of(column: &Column) -> Option<Stored> {
    if let Column::Cells(placed) = column { placed.field.downcast::<Stored>().cloned() } else { None }
}

/// The box around the cells of a field that some boxes of the grid use.
fn looked_up(placed: &Placed, boxes: &Boxes) -> Region {
    let span = |(along, &len): (&Along, &u64)| {
        let outer = along.axis().map(|axis| ranges_in(&boxes.steps(axis))).unwrap_or_default();
        let steps = Uses::of(along).needed(&outer, len);
        steps.first().zip(steps.last()).map_or((0, 0), |(first, last)| (first.start, last.end - first.start))
    };
    let (origin, extent) = placed.axes.iter().zip(placed.field.shape()).map(span).unzip();
    Region { origin, extent }
}

impl Grid {
    /// Replaces each largest part of `expr` that depends on one axis by a new column of labels, so that the part is
    /// evaluated once for each step and not for each row.
    pub(super) fn hoisted(&mut self, expr: Expr) -> Expr {
        if let Some(axis) = self.axis_of(&expr)
            && expr.as_column().is_none()
            && self.shape[axis].saturating_mul(2) <= self.rows()
            && let Some(values) = self.labels_of(&expr, axis)
        {
            return self.push(Column::Labels { axis, values });
        }
        match expr {
            Expr::Call(function, arguments) => {
                Expr::Call(function, arguments.into_iter().map(|argument| self.hoisted(argument)).collect())
            }
            other => other,
        }
    }

    /// The columns that the filters and `exprs` read, in ascending order.
    pub fn used_by(&self, exprs: &[Expr]) -> Vec<usize> {
        Vec::from_iter(BTreeSet::from_iter(self.filters.iter().chain(exprs).flat_map(Expr::columns)))
    }

    /// Decodes a small tensor once if several columns read most of it, as a value and its `lag` do.
    fn hold_shared(&mut self, used: &[usize], bounds: &Region) -> Result<()> {
        if !self.listing.is_every() || self.boxes.only().is_none() {
            return Ok(());
        }
        for &first in used {
            let Some(stored) = stored_of(&self.columns[first]) else { continue };
            let reads_it =
                |column: &usize| stored_of(&self.columns[*column]).is_some_and(|other| other.is_same(&stored));
            let readers = Vec::from_iter(used.iter().copied().filter(reads_it));

            let whole = Region::whole(stored.tensor().shape());
            let is_mostly_read = whole.volume() / 2 <= bounds.volume().min(self.rows());
            let bytes = whole.volume().saturating_mul(stored.tensor().spec().cell_bytes().max(8));
            if readers.len() > 1 && is_mostly_read && bytes <= budget(&self.lake) / 16 {
                let held = Held::read_from(&Field::new(stored), whole)?;
                for column in readers {
                    if let Column::Cells(placed) = &mut self.columns[column] {
                        placed.field = held.clone();
                    }
                }
            }
        }
        Ok(())
    }

    /// Prepares the fields of the columns `used`, and reads into memory the small ones that many blocks need.
    pub(super) fn prepare(&mut self, used: &[usize], context: &Context) -> Result<()> {
        let Some(bounds) = self.boxes.bounds() else { return Ok(()) };
        let chunks = self.chunks(used);
        self.hold_shared(used, &bounds)?;

        for &column in used {
            let Column::Cells(placed) = &mut self.columns[column] else { continue };
            *placed = placed.prepared(context)?;

            // Many blocks need the same cells of a field that is repeated along an axis with several chunks.
            let spans_chunks = |axis: usize| bounds.extent[axis] > chunks[axis];
            // A lookup in a field at most half as long as the axis, such as one of months, counts as repeating it.
            let has_own_steps = |axis: usize| {
                placed.axes.iter().zip(placed.field.shape()).any(|(along, &len)| match along {
                    Along::Lookup { axis: followed, .. } => *followed == axis && 2 * len > bounds.extent[axis],
                    _ => along.axis() == Some(axis),
                })
            };
            let is_repeated =
                self.boxes.only().is_some() && (0..chunks.len()).any(|axis| spans_chunks(axis) && !has_own_steps(axis));
            // If only some cells are rows, the field is read at scattered points. `SetCells` is sparse, and is not
            // expanded in memory.
            let is_looked_up = !self.listing.is_every() && placed.field.downcast::<SetCells>().is_none();

            if !is_repeated && !is_looked_up {
                continue;
            }

            let region = match placed.field_selection(&Selection::of_region(&bounds)) {
                Some(selection) => selection.bounds(),
                None if !is_looked_up => looked_up(placed, &self.boxes),
                None => Region::whole(placed.field.shape()),
            };
            if region.volume() > 0
                && region.volume().saturating_mul(placed.field.cell_bytes().max(8)) <= budget(&self.lake) / 16
            {
                placed.field = Held::read_from(&placed.field, region)?;
            }
        }
        Ok(())
    }
}
