//! Reads a box together with its halo: the cells around it that windows and stencils need.

use arrow::array::{ArrayRef, new_null_array};
use ndlake_array::volume;
use ndlake_core::{Region, Result, Selection, fail};
use serde::{Deserialize, Serialize};

use crate::field::{Along, Field, Placed};

/// What lies beyond the ends of an axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Edge {
    Null,
    Zero,
    Nearest,
    Wrap,
}

/// Reads the box at `corner`, which may reach beyond the shape. The cells out there follow `edge`, except that they are
/// NULL for [`Edge::Zero`] too, and the caller fills them in.
pub(super) fn padded(field: &Field, corner: &[i128], extent: &[u64], edge: Edge) -> Result<ArrayRef> {
    let shape = field.shape();
    if (0..shape.len()).all(|axis| corner[axis] >= 0 && corner[axis] + i128::from(extent[axis]) <= shape[axis].into()) {
        let origin = corner.iter().map(|&at| at as u64).collect();
        return field.read(&Selection::of_region(&Region { origin, extent: extent.to_vec() }));
    }
    if shape.contains(&0) {
        return Ok(new_null_array(&field.data_type(), volume(extent) as usize));
    }

    let along = |axis: usize| {
        let len = i128::from(shape[axis]);
        let inside = |at: i128| match edge {
            Edge::Nearest => Some(at.clamp(0, len - 1) as u64),
            Edge::Wrap => Some(at.rem_euclid(len) as u64),
            _ => (0..len).contains(&at).then_some(at as u64),
        };
        Along::listed(axis, (corner[axis]..).take(extent[axis] as usize).map(inside).collect())
    };
    Placed { field: field.clone(), axes: (0..shape.len()).map(along).collect() }.read(&Selection::all(extent))
}

/// A chunk shape for a result, such that the input of a chunk has at most `most` cells and is not mostly halo.
///
/// Along each axis, one step of the result covers `steps` steps of `field`, and a chunk needs `halos` more.
pub(super) fn chunks_with_halo(field: &Field, steps: &[u64], halos: &[u64], most: u64) -> Result<Vec<u64>> {
    let shape = field.shape();
    let grid = field.chunks();
    let axes = 0..shape.len();
    let worthwhile =
        |axis: usize| halos[axis].saturating_mul(4).max(1).next_multiple_of(grid[axis]).min(shape[axis].max(1));
    let wanted = Vec::from_iter(axes.clone().map(worthwhile));
    let wide = ndlake_array::chunking::slab(&wanted, shape, most / 4 / volume(&wanted).max(1));
    let mut chunks = Vec::from_iter(axes.clone().map(|axis| wide[axis].min(shape[axis].max(1)).div_ceil(steps[axis])));

    // Halve the axis on which the halo costs least, until the input fits.
    let input = |chunks: &[u64], axis: usize| chunks[axis].saturating_mul(steps[axis]).saturating_add(halos[axis]);
    while axes.clone().map(|axis| input(&chunks, axis)).fold(1, u64::saturating_mul) > most {
        let divisible = axes.clone().filter(|&axis| chunks[axis] > 1);
        let Some(axis) = divisible.max_by_key(|&axis| chunks[axis] * steps[axis] / (halos[axis] + 1)) else {
            fail!(Limit, "one window has more than the {most} cells that the memory budget allows")
        };
        chunks[axis] = chunks[axis].div_ceil(2);
    }
    Ok(chunks)
}
