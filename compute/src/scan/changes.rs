//! The rows of a table that an older version of it lacks, or has with other values.
//!
//! Rows are matched by their labels, so a window that has moved changes only its new steps. A grid is a table with a row
//! for each cell of a shape, and a step is an index along one of its axes.

use std::collections::{BTreeSet, HashMap};
use std::iter::once;

use arrow::array::ArrayRef;
use ndlake_core::{Region, Result, Selection, Tensor};

use super::plan::Scan;
use crate::boxes::{Boxes, Condition, Ranges, ranges_of};
use crate::expr::{Expr, Function};
use crate::field::{Along, Placed, Stored};
use crate::grid::{Column, Grid, Listing};
use crate::keys::KeyTable;

/// How the steps of one axis correspond to those of the older table.
struct Matched {
    /// The old step of each of the `common` steps.
    old: Along,
    common: Ranges,
    added: Ranges,
}

impl Matched {
    /// An axis whose steps have kept their indices.
    fn in_place(axis: usize, old_len: u64) -> Matched {
        Matched { old: Along::same(axis), common: once(0..old_len).collect(), added: once(old_len..u64::MAX).collect() }
    }

    fn by_labels(axis: usize, old: &ArrayRef, new: &ArrayRef) -> Result<Matched> {
        let shared = old.len().min(new.len());
        if *old.slice(0, shared) == *new.slice(0, shared) {
            return Ok(Matched::in_place(axis, old.len() as u64));
        }
        let mut labels = KeyTable::default();
        let mut number = |values: &ArrayRef| labels.number(std::slice::from_ref(values), values.len(), None);
        let old_steps: HashMap<usize, u64> = number(old)?.into_iter().zip(0..).collect();
        let steps = Vec::from_iter(number(new)?.iter().map(|label| old_steps.get(label).copied()));

        let those = |are_old: bool| {
            ranges_of((0..).zip(&steps).filter(|(_, old)| old.is_some() == are_old).map(|(step, _)| step))
        };
        let (common, added) = (those(true), those(false));
        let shifts = BTreeSet::from_iter((0..).zip(&steps).filter_map(|(step, old)| Some((*old)? as i64 - step)));
        let old = match shifts.first() {
            Some(&by) if shifts.len() == 1 => Along::Shift { axis, by },
            _ => Along::Lookup { axis, steps: steps.into() },
        };
        Ok(Matched { old, common, added })
    }
}

/// The boxes of the chunks that differ, if the steps of `new` lie `shifts` further on in `old`. `None` if the chunks
/// cannot be compared.
fn changed_boxes(old: &Tensor, new: &Tensor, shifts: &[i64]) -> Result<Option<Vec<Region>>> {
    if shifts.iter().all(|&shift| shift == 0) {
        return old.changed_regions(new);
    }
    if !old.shares_rows_with(new) || new.spec().layout.is_sparse() {
        return Ok(None);
    }
    // Each chunk as its place in the new tensor, and its hash. A chunk may begin before that tensor does.
    let chunks_of = |tensor: &Tensor, shifts: &[i64]| -> Result<BTreeSet<_>> {
        let chunks = tensor.stored_chunks(&Selection::all(tensor.shape()))?;
        let place = |region: &Region| {
            let ends = |axis: usize| [region.origin[axis], region.end(axis)].map(|end| end as i64 - shifts[axis]);
            Vec::from_iter((0..shifts.len()).map(ends))
        };
        Ok(chunks.iter().map(|chunk| (place(chunk.region()), chunk.hash().copied())).collect())
    };
    let before = chunks_of(old, shifts)?;
    let after = chunks_of(new, &vec![0; shifts.len()])?;
    let region = |place: &Vec<[i64; 2]>| {
        let inside = place.iter().map(|ends| ends.map(|end| end.max(0) as u64));
        let (origin, extent) = inside.map(|[start, end]| (start, end - start)).unzip();
        Region { origin, extent }
    };
    Ok(Some(before.symmetric_difference(&after).map(|(place, _)| region(place)).collect()))
}

/// The boxes of a grid of `shape` in which a variable may have changed; `None` for anywhere.
fn changed_in_grid(old: &Placed, new: &Placed, shape: &[u64]) -> Result<Option<Vec<Region>>> {
    let shift = |along: &Along| if let Along::Shift { by, .. } = along { Some(*by) } else { None };
    let shifts = old.axes.iter().map(shift).collect::<Option<Vec<_>>>();
    let stored = old.field.downcast::<Stored>().zip(new.field.downcast::<Stored>());
    let Some((shifts, (before, after))) = shifts.zip(stored) else { return Ok(None) };
    if !before.coding().reads_like(after.coding()) {
        return Ok(None);
    }
    let in_grid = |own: Region| {
        let mut region = Region::whole(shape);
        for (own_axis, axis) in new.axes.iter().filter_map(Along::axis).enumerate() {
            region.origin[axis] = own.origin[own_axis];
            region.extent[axis] = own.extent[own_axis];
        }
        region
    };
    Ok(changed_boxes(before.tensor(), after.tensor(), &shifts)?.map(|boxes| boxes.into_iter().map(in_grid).collect()))
}

/// Narrows a grid to the chunks that some regions touch.
fn narrow(grid: &mut Grid, regions: &[Region]) {
    let chunks = grid.chunks(&grid.used_by(&[]));
    let origins = BTreeSet::from_iter(regions.iter().flat_map(|region| Selection::of_region(region).grid(&chunks)));
    let inside = |origin| grid.boxes.within(&Region { origin, extent: chunks.clone() }).list;
    grid.boxes = Boxes::of(origins.into_iter().flat_map(inside), grid.boxes.are_apart);
}

impl Scan {
    /// The grid's column behind the scan's column of this name.
    fn column_named(&self, name: &str) -> Option<&Column> {
        let output = &self.outputs[self.schema.index_of(name).ok()?];
        Some(&self.grid()?.columns[output.as_column()?])
    }

    /// Matches the steps of each axis; `None` if the two tables have other dimensions.
    fn matched_axes(&self, grid: &Grid, old: &Scan) -> Result<Option<Vec<Matched>>> {
        let Some(old_grid) = old.grid().filter(|old| old.listing.is_every() && old.shape.len() == grid.shape.len())
        else {
            return Ok(None);
        };
        let mut axes = Vec::new();
        for axis in 0..grid.shape.len() {
            axes.push(match (&old_grid.columns[axis], &grid.columns[axis]) {
                _ if old.schema.field(axis).name() != self.schema.field(axis).name() => return Ok(None),
                (Column::Index { .. }, Column::Index { .. }) => Matched::in_place(axis, old_grid.shape[axis]),
                (Column::Labels { values: old, .. }, Column::Labels { values: new, .. })
                    if old.data_type() == new.data_type() =>
                {
                    Matched::by_labels(axis, old, new)?
                }
                _ => return Ok(None),
            });
        }
        Ok(Some(axes))
    }

    /// The changes of a table that has a row for every cell; `None` if all its rows are new.
    fn dense_changes(&self, grid: &Grid, old: &Scan) -> Result<Option<Scan>> {
        let Some(axes) = self.matched_axes(grid, old)? else { return Ok(None) };
        let old_steps = Vec::from_iter(axes.iter().map(|axis| axis.old.clone()));

        let mut common = grid.clone();
        let mut differs = None;
        let mut regions = Some(Vec::new());
        for (field, output) in self.schema.fields().iter().zip(&self.outputs) {
            let Some(Column::Cells(new)) = output.as_column().map(|column| &grid.columns[column]) else { continue };
            let is_alike = |before: &&Column| {
                matches!(before, Column::Cells(placed) if placed.axes == new.axes)
                    && before.data_type() == *field.data_type()
            };
            let before = old.column_named(field.name()).filter(is_alike);
            let Some(Column::Cells(before)) = before.and_then(|before| before.through(&old_steps, &grid.shape)) else {
                return Ok(None);
            };
            regions = regions.zip(changed_in_grid(&before, new, &grid.shape)?).map(|(all, more)| [all, more].concat());
            let own = Function::Differs.of([common.push(Column::Cells(before)), output.clone()]);
            differs = Some(differs.map_or(own.clone(), |earlier: Expr| Function::Or.of([earlier, own])));
        }

        // The added rows are those with a new step on the first axis, and of the others those with one on the next.
        let mut added_boxes = Vec::new();
        for (axis, matched) in axes.into_iter().enumerate() {
            added_boxes.extend(common.boxes.restricted(&Condition::on(axis, matched.added)).list);
            common.boxes = common.boxes.restricted(&Condition::on(axis, matched.common));
        }
        let added = Grid { boxes: Boxes::of(added_boxes, grid.boxes.are_apart), ..common.clone() };

        common.filters.extend(differs);
        if let Some(regions) = regions {
            narrow(&mut common, &regions);
        }
        Ok(Some(Scan { grids: vec![common, added], ..self.clone() }))
    }

    /// The changes of a sparse tensor, where a cell that is no longer set has the fill value.
    fn sparse_changes(&self, grid: &Grid, new: &Stored, old: &Scan) -> Result<Option<Scan>> {
        let before = match (old.grid().map(|old| &old.listing), old.column_named("value")) {
            (Some(Listing::Set(before)), _) => Some(before),
            (_, Some(Column::Cells(placed))) => placed.field.downcast::<Stored>(),
            _ => None,
        };
        let is_alike = |before: &&Stored| {
            let (old, own) = (before.tensor().spec(), new.tensor().spec());
            before.coding().reads_like(new.coding()) && old.fill == own.fill && old.shape.len() == own.shape.len()
        };
        let Some(before) = before.filter(is_alike) else { return Ok(None) };

        let rank = grid.shape.len();
        let mut diff = Scan::of_diff(before.clone(), new.clone())?;
        diff.grids[0].boxes = grid.boxes.clone();
        let in_diff = |column| Expr::Column(if column == rank { rank + 1 } else { column });
        let outputs = self.outputs.iter().map(|output| output.substituted(&in_diff)).collect();
        Ok(Some(Scan { grids: diff.grids, outputs, ..self.clone() }))
    }

    /// Keeps the rows that `old` lacks, or has with another value in some column of this scan.
    ///
    /// Both must be the unfiltered table of a tensor or a group, with its dimensions first. All rows stay if the two
    /// differ in their dimensions or types.
    pub fn changed_since(self, old: &Scan) -> Result<Scan> {
        let changes = match self.grid().map(|grid| (grid, &grid.listing)) {
            Some((grid, Listing::Every)) => self.dense_changes(grid, old)?,
            Some((grid, Listing::Set(new))) => self.sparse_changes(grid, new, old)?,
            _ => None,
        };
        Ok(changes.unwrap_or(self))
    }
}
