//! Reading a field along other axes than its own: transposed, repeated, shifted or looked up.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use ndlake_array::c_strides;
use ndlake_array::lanes::Lane;
use ndlake_core::{Axis, Run, Selection};

use super::field::{Field, axis_of, coordinates};
use super::pick::{lanes_of, picked};
use crate::exec::LakeResult;

/// From a coordinate of a table to one of a field.
#[derive(Debug, Clone)]
pub(crate) enum Map {
    Shift(i64),
    /// `None` where the field has no cell.
    Lookup(Arc<[Option<u64>]>),
}

impl Map {
    pub fn at(&self, coordinate: u64) -> Option<u64> {
        match self {
            Map::Shift(by) => coordinate.checked_add_signed(*by),
            Map::Lookup(table) => table.get(coordinate as usize).copied().flatten(),
        }
    }

    /// First this, and then `next`. `len` is the length of the table's axis.
    pub fn then(&self, next: &Map, len: u64) -> Map {
        match (self, next) {
            (Map::Shift(a), Map::Shift(b)) => Map::Shift(a.wrapping_add(*b)),
            _ => Map::Lookup((0..len).map(|at| next.at(self.at(at)?)).collect()),
        }
    }
}

/// For each cell of an array of shape `counts`, a cell of `field`. Each axis of the field is given by an axis of the
/// array, and a coordinate for each position along that.
pub(crate) fn listed(field: &dyn Field, counts: &[u64], axes: &[(usize, Vec<Option<u64>>)]) -> LakeResult<ArrayRef> {
    let distinct = |(_, wanted): &(usize, Vec<Option<u64>>)| {
        let mut sorted = Vec::from_iter(wanted.iter().flatten().copied());
        sorted.sort_unstable();
        sorted.dedup();
        sorted
    };
    let distinct: Vec<Vec<u64>> = axes.iter().map(distinct).collect();
    let (own, len) = (
        Selection::from_axes(distinct.iter().map(|all| axis_of(all.iter().copied())).collect()),
        ndlake_array::volume(counts),
    );
    if own.volume() == 0 {
        return Ok(new_null_array(&field.data_type(), len as usize));
    }
    let (strides, to_strides) = (c_strides(&own.counts(), 1), c_strides(counts, 1));
    let along = |axis: usize| {
        let mine = Vec::from_iter((0..axes.len()).filter(|&own| axes[own].0 == axis));
        if mine.is_empty() {
            return vec![Lane::along(0, to_strides[axis], counts[axis])];
        }
        let offset = |position: usize| {
            mine.iter()
                .map(|&own| Some(distinct[own].binary_search(&axes[own].1[position]?).ok()? as i64 * strides[own]))
                .sum()
        };
        lanes_of((0..counts[axis] as usize).map(offset), to_strides[axis])
    };
    picked(&field.read(&own)?, (0..counts.len()).map(along).collect(), len as usize)
}

/// A field among the axes of a table.
#[derive(Clone)]
pub(crate) struct Variable {
    pub field: Arc<dyn Field>,
    /// For each of its axes, the table's. It is repeated along the others.
    pub axes: Vec<(usize, Map)>,
}

impl Variable {
    pub fn on(field: Arc<dyn Field>, axes: impl IntoIterator<Item = usize>) -> Self {
        Variable { field, axes: axes.into_iter().map(|axis| (axis, Map::Shift(0))).collect() }
    }

    /// The field's own selection, if its axes only are shifted and each is another one of the table.
    pub fn own(&self, selection: &Selection) -> Option<Selection> {
        let shifted = |(own, (axis, map)): (usize, &(usize, Map))| match map {
            Map::Shift(by) if self.axes[..own].iter().all(|earlier| earlier.0 != *axis) => Some(Axis::new(
                selection.axes()[*axis].runs().map(|run| Run { start: run.start.wrapping_add_signed(*by), ..run }),
            )),
            _ => None,
        };
        self.axes.iter().enumerate().map(shifted).collect::<Option<_>>().map(Selection::from_axes)
    }

    /// A value for each cell of the table's `selection`, in C order.
    pub fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        let counts = selection.counts();
        let Some(own) = self.own(selection) else {
            let wanted = |(axis, map): &(usize, Map)| {
                (*axis, coordinates(&selection.axes()[*axis]).map(|at| map.at(at)).collect())
            };
            return listed(&*self.field, &counts, &Vec::from_iter(self.axes.iter().map(wanted)));
        };
        let (strides, to_strides) = (c_strides(&own.counts(), 1), c_strides(&counts, 1));
        let along = |axis: usize| {
            let stride = self.axes.iter().position(|own| own.0 == axis).map_or(0, |own| strides[own]);
            vec![Lane::along(stride, to_strides[axis], counts[axis])]
        };
        picked(&self.field.read(&own)?, (0..counts.len()).map(along).collect(), selection.volume() as usize)
    }
}
