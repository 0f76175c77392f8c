//! A tensor as a plain map from coordinates to bytes, and random inputs for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use fastrand::Rng;
use ndlake_core::{Array, Cells, Codec, DType, Index, LayoutChoice, WriteOptions};

#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub fill: Vec<u8>,
    /// Those that differ from the fill value.
    pub cells: BTreeMap<Vec<u64>, Vec<u8>>,
}

/// The outer product of the axes, in C order.
pub fn points(axes: &[Vec<u64>]) -> Vec<Vec<u64>> {
    axes.iter().fold(vec![Vec::new()], |points, axis| {
        points.iter().flat_map(|point| axis.iter().map(move |&at| [point, &[at][..]].concat())).collect()
    })
}

pub fn ranges(shape: &[u64]) -> Vec<Vec<u64>> {
    shape.iter().map(|&len| (0..len).collect()).collect()
}

pub fn dtypes() -> Vec<DType> {
    let times =
        ["datetime64[ns]", "datetime64[s]", "datetime64[D]", "timedelta64[6h]"].map(|name| name.parse().unwrap());
    [DType::PLAIN, &times].concat()
}

impl Model {
    pub fn random(random: &mut Rng, dtype: DType, shape: Vec<u64>) -> Model {
        let mut model = Model { dtype, shape, fill: vec![0; dtype.size()], cells: BTreeMap::new() };
        if random.u8(..4) == 0 {
            model.fill = model.random_cell(random);
        }
        let share = [0, 30, 200, 255][random.usize(..4)];
        for point in points(&ranges(&model.shape)) {
            if random.u8(..255) < share {
                model.set(point, model.random_cell(random));
            }
        }
        model
    }

    /// Any bits, with a liking for zeros, -0.0, NaNs and extremes.
    pub fn random_cell(&self, random: &mut Rng) -> Vec<u8> {
        let size = self.dtype.size();
        let with_top = |rest: u8, top: u8| [vec![rest; size - 1], vec![top]].concat();
        match random.u8(..12) {
            _ if self.dtype == DType::Bool => vec![random.u8(..2)],
            0 => self.fill.clone(),
            1 => with_top(0, 0x80),
            2 => with_top(0xff, [0x7f, 0xff][random.usize(..2)]),
            _ => (0..size).map(|_| random.u8(..)).collect(),
        }
    }

    pub fn get(&self, point: &[u64]) -> &[u8] {
        self.cells.get(point).unwrap_or(&self.fill)
    }

    pub fn set(&mut self, point: Vec<u64>, value: Vec<u8>) {
        if value == self.fill {
            self.cells.remove(&point)
        } else {
            self.cells.insert(point, value)
        };
    }

    pub fn resize(&mut self, shape: &[u64]) {
        self.shape = shape.to_vec();
        self.cells.retain(|point, _| point.iter().zip(shape).all(|(at, len)| at < len));
    }

    /// Drops all but these steps of an axis.
    pub fn keep(&mut self, axis: usize, steps: std::ops::Range<u64>) {
        self.shape[axis] = steps.end - steps.start;
        let kept = std::mem::take(&mut self.cells).into_iter().filter(|(point, _)| steps.contains(&point[axis]));
        for (mut point, value) in kept {
            point[axis] -= steps.start;
            self.cells.insert(point, value);
        }
    }

    pub fn read(&self, axes: &[Vec<u64>]) -> Vec<u8> {
        points(axes).iter().flat_map(|point| self.get(point)).copied().collect()
    }

    pub fn array(&self) -> Array<'static> {
        Array::new(self.dtype, &self.shape, self.read(&ranges(&self.shape))).unwrap()
    }

    /// The rows of its SQL table whose coordinates pass `keep`.
    pub fn batch(&self, is_sparse: bool, keep: impl Fn(&[u64]) -> bool) -> RecordBatch {
        let mut all = if is_sparse { self.cells.keys().cloned().collect() } else { points(&ranges(&self.shape)) };
        all.retain(|point| keep(point));
        let axis = |axis: usize| {
            (
                format!("d{axis}"),
                Arc::new(Int64Array::from_iter_values(all.iter().map(|point| point[axis] as i64))) as ArrayRef,
            )
        };
        let values = self.dtype.to_arrow(all.iter().flat_map(|point| self.get(point)).copied().collect()).unwrap();
        RecordBatch::try_from_iter((0..self.shape.len()).map(axis).chain([("value".to_owned(), values)])).unwrap()
    }

    pub fn shuffled_cells(&self, random: &mut Rng) -> Cells {
        let mut cells = Cells::new(self.dtype, self.shape.len());
        let mut all = self.cells.iter().collect::<Vec<_>>();
        random.shuffle(&mut all);
        all.into_iter().for_each(|(point, value)| cells.push(point, value));
        cells
    }

    /// Any layout and codec that can hold it.
    pub fn random_options(&self, random: &mut Rng) -> WriteOptions {
        let mut options = WriteOptions::default();
        let rank = self.shape.len();
        options.layout = [LayoutChoice::Ftsf, LayoutChoice::Ftsf, LayoutChoice::Bsgs, LayoutChoice::Csf]
            [if rank == 0 { 0 } else { random.usize(..4) }];
        if options.layout == LayoutChoice::Csf {
            random.shuffle(options.axis_order.insert((0..rank).collect()));
        } else {
            options.chunks = Some(self.shape.iter().map(|&len| random.u64(1..=len + 2)).collect());
        }
        (options.fill, options.codec) =
            (Some(self.fill.clone()), Some(if random.u8(..8) == 0 { Codec::Raw } else { Codec::Auto }));
        options
    }

    /// An index for each axis, and the coordinates that it takes.
    pub fn random_index(&self, random: &mut Rng, with_lists: bool) -> (Vec<Index>, Vec<Vec<u64>>) {
        let axis = |&len: &u64| {
            let a = random.u64(..len.max(1));
            let b = random.u64(..len.max(1));
            let step = [1, 1, 2, 5][random.usize(..4)];
            let low = a.min(b);
            let high = a.max(b);
            match random.u8(..if len == 0 { 1 } else { 5 + u8::from(with_lists) }) {
                0 | 1 => (Index::Slice(None, None, None), (0..len).collect()),
                2 => (Index::At(a as i64 - if random.bool() { len as i64 } else { 0 }), vec![a]),
                3 => (
                    Index::Slice(Some(low as i64), Some(high as i64 + 1), Some(step as i64)),
                    (low..=high).step_by(step).collect(),
                ),
                4 => (
                    Index::Slice(Some(high as i64), None, Some(-(step as i64))),
                    (0..=high).rev().step_by(step).collect(),
                ),
                _ => (Index::List(vec![b as i64, a as i64, b as i64]), vec![b, a, b]),
            }
        };
        self.shape.iter().map(axis).unzip()
    }
}

pub fn random_shape(random: &mut Rng) -> Vec<u64> {
    let rank = [0, 1, 2, 2, 2, 3, 3, 4][random.usize(..8)];
    let longest = [1, 600, 40, 12, 6][rank];
    (0..rank).map(|_| if random.u8(..30) == 0 { 0 } else { random.u64(1..=longest) }).collect()
}
