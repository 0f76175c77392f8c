//! Selections: NumPy basic indexing, and lists of coordinates per axis.

use crate::axis::{Axis, Run};
use crate::error::Result;
use crate::fail;
use crate::region::{Region, volume};

/// One term of a NumPy index.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Index {
    /// One coordinate, counted from the end if negative. The axis is dropped.
    At(i64),
    /// `start:stop:step`, clipped to the axis.
    Slice(Option<i64>, Option<i64>, Option<i64>),
    /// These coordinates in this order. Several lists select their outer product.
    List(Vec<i64>),
    /// `...`
    Ellipsis,
    /// `None`
    NewAxis,
}

impl Index {
    /// Parses the text between NumPy's square brackets, such as `0:10, ::2, -1`.
    pub fn parse_all(text: &str) -> Result<Vec<Index>> {
        let inner = text.trim();
        let inner = inner.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(inner).trim();
        let number = |part: &str| match part.trim() {
            "" => Ok(None),
            digits => match digits.parse::<i128>() {
                Ok(value) => Ok(Some(value.clamp(-i128::from(i64::MAX), i64::MAX.into()) as i64)),
                Err(_) => fail!(Invalid, "cannot read {digits:?} in the selection {text:?}; write it like 0:10,::2,-1"),
            },
        };
        let term = |term: &str| match term.trim().split(':').collect::<Vec<_>>()[..] {
            ["..."] => Ok(Index::Ellipsis),
            ["None"] => Ok(Index::NewAxis),
            [at] if !at.is_empty() => Ok(Index::At(number(at)?.unwrap_or_default())),
            [start, stop] => Ok(Index::Slice(number(start)?, number(stop)?, None)),
            [start, stop, step] => Ok(Index::Slice(number(start)?, number(stop)?, number(step)?)),
            _ => fail!(Invalid, "cannot read {term:?} in the selection {text:?}; write it like 0:10,::2,-1"),
        };
        inner.split_terminator(',').map(term).collect()
    }
}

/// The outer product of a sequence of coordinates on each axis of a tensor.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Selection {
    axes: Vec<Axis>,
    /// For each axis of the result, the tensor's axis; `None` for a new one.
    result: Vec<Option<usize>>,
}

/// The coordinate that an index means on an axis of length `len`. A negative index counts from the end.
fn coordinate(index: i64, axis: usize, len: u64) -> Result<u64> {
    let from_start = if index < 0 { len.checked_sub(index.unsigned_abs()) } else { Some(index as u64) };
    match from_start {
        Some(at) if at < len => Ok(at),
        _ => fail!(OutOfRange, "index {index} is out of range for axis {axis} of length {len}"),
    }
}

/// The coordinates of a Python slice on an axis of length `len`.
fn slice(start: Option<i64>, stop: Option<i64>, step: i64, len: u64) -> Result<Run> {
    if step == 0 {
        fail!(Invalid, "a slice's step cannot be zero");
    }
    let len = i128::from(len);
    let (lowest, highest) = if step > 0 { (0, len) } else { (-1, len - 1) };
    let clip = |index: i64| (i128::from(index) + if index < 0 { len } else { 0 }).clamp(lowest, highest);
    let start = start.map_or(if step > 0 { lowest } else { highest }, clip);
    let stop = stop.map_or(if step > 0 { highest } else { lowest }, clip);
    let distance = ((stop - start) * i128::from(step.signum())).max(0) as u64;
    Ok(Run { start: start.max(0) as u64, count: distance.div_ceil(step.unsigned_abs()), step })
}

impl Selection {
    /// One [`Axis`] for each axis of the tensor; none is dropped.
    pub fn from_axes(axes: Vec<Axis>) -> Self {
        Selection { result: (0..axes.len()).map(Some).collect(), axes }
    }

    /// The same cells, with the axes for which `kept` is false dropped from the result. Only an axis with exactly one
    /// coordinate is dropped.
    pub fn keeping(mut self, kept: &[bool]) -> Self {
        self.result.retain(|axis| axis.is_none_or(|axis| kept[axis] || self.axes[axis].len() != 1));
        self
    }

    /// Every cell.
    pub fn all(shape: &[u64]) -> Self {
        Selection::of_region(&Region::whole(shape))
    }

    /// The cells of a box.
    pub fn of_region(region: &Region) -> Self {
        let runs = region.origin.iter().zip(&region.extent).map(|(&start, &count)| Run { start, count, step: 1 });
        Selection::from_axes(runs.map(|run| Axis::new([run])).collect())
    }

    /// Parses NumPy basic indexing for a tensor of this shape.
    pub fn parse(text: &str, shape: &[u64]) -> Result<Self> {
        Selection::new(&Index::parse_all(text)?, shape)
    }

    /// Applies NumPy's rules to a tensor of this shape.
    pub fn new(indices: &[Index], shape: &[u64]) -> Result<Self> {
        let given = indices.iter().filter(|index| !matches!(index, Index::Ellipsis | Index::NewAxis)).count();
        if given > shape.len() {
            fail!(OutOfRange, "{given} indices for a tensor of rank {}", shape.len());
        }
        // Without a `...`, the indices are followed by an implied one.
        let implied = match indices.iter().filter(|index| **index == Index::Ellipsis).count() {
            0 => Some(&Index::Ellipsis),
            1 => None,
            _ => fail!(OutOfRange, "a selection can have only one '...'"),
        };

        let mut axes = Vec::new();
        let mut result = Vec::new();
        for index in indices.iter().chain(implied) {
            let axis = axes.len();
            let single = |&at: &i64| coordinate(at, axis, shape[axis]).map(|at| Run::from(at..at + 1));
            match index {
                Index::NewAxis => result.push(None),
                Index::At(at) => axes.push(Axis::new([single(at)?])),
                Index::Slice(start, stop, step) => {
                    axes.push(Axis::new([slice(*start, *stop, step.unwrap_or(1), shape[axis])?]))
                }
                Index::List(list) => axes.push(Axis::new(list.iter().map(single).collect::<Result<Vec<_>>>()?)),
                Index::Ellipsis => {
                    axes.extend(shape[axis..axis + shape.len() - given].iter().map(|&len| Axis::range(0..len)))
                }
            }
            if !matches!(index, Index::At(_)) {
                result.extend((axis..axes.len()).map(Some));
            }
        }
        Ok(Selection { axes, result })
    }

    /// The coordinates taken on each axis of the tensor.
    #[inline]
    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    /// For each axis of the result, the tensor's axis that it comes from; `None` for a new axis.
    pub fn result_axes(&self) -> &[Option<usize>] {
        &self.result
    }

    /// The selected cells inside `region`; no axis is dropped.
    pub fn within(&self, region: &Region) -> Selection {
        let part = |(index, axis): (usize, &Axis)| {
            Axis::new(axis.within(region.origin[index]..region.end(index)).map(|(_, run)| run))
        };
        Selection::from_axes(self.axes.iter().enumerate().map(part).collect())
    }

    /// The shape of the result.
    pub fn shape(&self) -> Vec<u64> {
        self.result.iter().map(|axis| axis.map_or(1, |axis| self.axes[axis].len())).collect()
    }

    /// The box around the selected cells.
    pub fn bounds(&self) -> Region {
        let (origin, extent) = self.axes.iter().map(Axis::span).map(|span| (span.start, span.end - span.start)).unzip();
        Region { origin, extent }
    }

    /// The number of coordinates on each axis of the tensor.
    pub fn counts(&self) -> Vec<u64> {
        self.axes.iter().map(Axis::len).collect()
    }

    /// The number of cells, saturating.
    pub fn volume(&self) -> u64 {
        volume(&self.counts())
    }

    /// Refuses a selection that does not fit a tensor of this shape.
    pub fn check(&self, shape: &[u64]) -> Result<()> {
        if self.axes.len() != shape.len() {
            fail!(Invalid, "the region has rank {} but the tensor has rank {}", self.axes.len(), shape.len());
        }
        match self.axes.iter().zip(shape).position(|(axis, &len)| !axis.fits(len)) {
            Some(axis) => fail!(OutOfRange, "the region is out of range on axis {axis} of shape {shape:?}"),
            None => Ok(()),
        }
    }

    /// Whether any selected cell lies in `region`.
    pub fn touches(&self, region: &Region) -> bool {
        let inside =
            |(index, axis): (usize, &Axis)| axis.within(region.origin[index]..region.end(index)).next().is_some();
        self.axes.iter().enumerate().all(inside)
    }

    /// Whether every cell of `region` is known to be selected.
    pub fn covers(&self, region: &Region) -> bool {
        self.axes.iter().enumerate().all(|(index, axis)| axis.covers(region.origin[index]..region.end(index)))
    }

    /// Whether the cell at `point` is selected.
    #[inline]
    pub fn contains(&self, point: &[u64]) -> bool {
        self.axes.iter().zip(point).all(|(axis, &at)| axis.contains(at))
    }

    /// The selection that yields the box `part` of this one's result.
    pub fn cut(&self, part: &Region) -> Selection {
        let mut cut = self.clone();
        for (index, axis) in self.result.iter().enumerate() {
            if let Some(axis) = *axis {
                cut.axes[axis] = self.axes[axis].cut(part.origin[index]..part.end(index));
            }
        }
        cut
    }

    /// The origins of the touched chunks of a regular grid, in C order.
    pub fn grid(&self, chunks: &[u64]) -> impl Iterator<Item = Vec<u64>> + Send + use<> {
        self.grid_within(chunks, Region::whole(&vec![u64::MAX; chunks.len()]))
    }

    /// [`Selection::grid`] inside a box that begins on the grid.
    pub fn grid_within(&self, chunks: &[u64], bounds: Region) -> impl Iterator<Item = Vec<u64>> + Send + use<> {
        let axes = self.axes.clone();
        let chunks = chunks.to_vec();
        let lows = bounds.origin.clone();
        let sizes = chunks.clone();
        // The origin of the chunk that has the first selected coordinate from `low` on.
        let seek = move |axis: usize, low: u64| {
            axes[axis].first_from(low).filter(|&at| at < bounds.end(axis)).map(|at| at - at % sizes[axis])
        };

        let first: Option<Vec<u64>> = lows.iter().enumerate().map(|(axis, &low)| seek(axis, low)).collect();
        let restart = first.clone().unwrap_or_default();
        std::iter::successors(first, move |current| {
            let mut next = current.clone();
            for axis in (0..next.len()).rev() {
                if let Some(origin) = seek(axis, current[axis] + chunks[axis]) {
                    next[axis] = origin;
                    return Some(next);
                }
                next[axis] = restart[axis];
            }
            None
        })
    }
}
