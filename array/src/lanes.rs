//! Strided copies between two arrays: the inner loop of cutting and placing chunks.
//!
//! A [`Lane`] is one evenly spaced run through a source and a target. A copy is described by a list of lanes for each
//! axis, and [`walk`] visits their outer product.

use crate::axis::{Axis, Run};
use crate::dtype::DType;
use crate::region::{Region, c_strides, volume};
use crate::selection::Selection;

/// `count` steps through a source and a target. Offsets and steps share one unit per side.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Lane {
    pub from: i64,
    pub from_step: i64,
    pub to: i64,
    pub to_step: i64,
    pub count: i64,
}

impl Lane {
    const POINT: Lane = Lane { from: 0, from_step: 0, to: 0, to_step: 0, count: 1 };

    /// `count` steps from the start of both sides.
    pub fn along(from_step: i64, to_step: i64, count: u64) -> Lane {
        Lane { from_step, to_step, count: count as i64, ..Lane::POINT }
    }

    /// The same lane with source and target swapped.
    pub fn reversed(self) -> Lane {
        Lane { from: self.to, from_step: self.to_step, to: self.from, to_step: self.from_step, count: self.count }
    }

    /// The source's and the target's offset at each step.
    pub fn steps(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count).map(move |index| {
            ((self.from + index * self.from_step) as usize, (self.to + index * self.to_step) as usize)
        })
    }

    /// This lane with `inner` run at each of its steps, if that is again a lane.
    fn join(self, inner: Lane) -> Option<Lane> {
        let from = self.from + inner.from;
        let to = self.to + inner.to;
        let adjacent = self.from_step == inner.from_step * inner.count && self.to_step == inner.to_step * inner.count;
        if inner.count == 1 {
            Some(Lane { from, to, ..self })
        } else {
            (self.count == 1 || adjacent).then_some(Lane { from, to, count: self.count * inner.count, ..inner })
        }
    }

    /// Copies cells of `size` bytes; offsets and steps are in bytes.
    #[inline]
    pub fn copy(self, source: &[u8], target: &mut [u8], size: usize) {
        fn strided<const N: usize>(lane: Lane, source: &[u8], target: &mut [u8]) {
            for index in 0..lane.count {
                let from = (lane.from + index * lane.from_step) as usize;
                let to = (lane.to + index * lane.to_step) as usize;
                target[to..to + N].copy_from_slice(&source[from..from + N]);
            }
        }
        if self.from_step == size as i64 && self.to_step == size as i64 {
            let len = self.count as usize * size;
            target[self.to as usize..][..len].copy_from_slice(&source[self.from as usize..][..len]);
            return;
        }
        match size {
            1 => strided::<1>(self, source, target),
            2 => strided::<2>(self, source, target),
            4 => strided::<4>(self, source, target),
            8 => strided::<8>(self, source, target),
            _ => strided::<16>(self, source, target),
        }
    }
}

/// For each axis, the lanes from the C-order cells of `chunk` to the selection's result, whose
/// strides are `to_strides`. The chunk's side is in bytes.
pub fn between(selection: &Selection, chunk: &Region, size: usize, to_strides: &[i64]) -> Vec<Vec<Lane>> {
    let from_strides = c_strides(&chunk.extent, size);
    let lanes = |(index, axis): (usize, &Axis)| {
        let lane = |(position, run): (u64, Run)| Lane {
            from: (run.start - chunk.origin[index]) as i64 * from_strides[index],
            from_step: if run.count > 1 { run.step } else { 1 } * from_strides[index],
            to: position as i64 * to_strides[index],
            to_step: to_strides[index],
            count: run.count as i64,
        };
        axis.within(chunk.origin[index]..chunk.end(index)).map(lane).collect()
    };
    selection.axes().iter().enumerate().map(lanes).collect()
}

/// Visits the outer product of the axes' lanes, joined into as few and as long innermost lanes as possible. `from` and
/// `to` are added to all offsets.
pub fn walk(mut axes: Vec<Vec<Lane>>, from: i64, to: i64, visit: &mut impl FnMut(Lane)) {
    fn descend(axes: &[Vec<Lane>], from: i64, to: i64, visit: &mut impl FnMut(Lane)) {
        match axes {
            [] => visit(Lane { from, to, ..Lane::POINT }),
            [last] => last.iter().for_each(|lane| visit(Lane { from: from + lane.from, to: to + lane.to, ..*lane })),
            [first, rest @ ..] => {
                for lane in first {
                    for index in 0..lane.count {
                        descend(
                            rest,
                            from + lane.from + index * lane.from_step,
                            to + lane.to + index * lane.to_step,
                            visit,
                        );
                    }
                }
            }
        }
    }
    if axes.iter().any(|lanes| lanes.iter().all(|lane| lane.count == 0)) {
        return;
    }

    // The two innermost axes become one, for as long as their lanes can be joined.
    while let [.., outer, inner] = &axes[..] {
        let [inner] = inner[..] else { break };
        let Some(joined) = outer.iter().map(|lane| lane.join(inner)).collect() else { break };
        axes.truncate(axes.len() - 2);
        axes.push(joined);
    }
    descend(&axes, from, to, visit);
}

/// Crops C-order cells, or pads them with `fill`, from one extent to another.
pub fn conform(dtype: DType, cells: Vec<u8>, from: &[u64], to: &[u64], fill: &[u8]) -> Vec<u8> {
    if from == to {
        return cells;
    }
    let size = if dtype.is_text() { 1 } else { dtype.size() };
    let from_strides = c_strides(from, size);
    let to_strides = c_strides(to, size);
    let axes =
        (0..to.len()).map(|axis| vec![Lane::along(from_strides[axis], to_strides[axis], from[axis].min(to[axis]))]);
    if dtype.is_text() {
        let source = Vec::from_iter(dtype.split(&cells));
        let mut target = vec![fill; volume(to) as usize];
        walk(axes.collect(), 0, 0, &mut |lane| lane.steps().for_each(|(from, to)| target[to] = source[from]));
        return target.concat();
    }
    let mut target = fill.repeat(volume(to) as usize);
    walk(axes.collect(), 0, 0, &mut |lane| lane.copy(&cells, &mut target, size));
    target
}

/// Sets every cell to `fill`.
#[inline]
pub fn fill_cells(cells: &mut [u8], fill: &[u8]) {
    if fill.iter().all(|&byte| byte == fill[0]) {
        cells.fill(fill[0]);
    } else {
        cells.chunks_exact_mut(fill.len()).for_each(|cell| cell.copy_from_slice(fill));
    }
}
