//! From chunks to rows: which chunks a union of boxes touches, and which of their cells.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, new_null_array};
use arrow::datatypes::{DataType, Field};
use ndlake_core::{Axis, Chunk, ChunkInfo, DType, Kind, Region, Run, Selection, Tensor};

use crate::boxes::Boxes;
use crate::exec::LakeResult;

/// A column for each axis. Names that clash with each other or with `taken` get a number.
pub(crate) fn dim_fields(names: &[String], taken: &[&str]) -> Vec<Field> {
    let mut used: HashSet<String> = taken.iter().map(|&name| name.to_owned()).collect();
    let field = |(axis, name): (usize, &String)| {
        let mut candidates = std::iter::successors(Some(name.clone()), |name| Some(format!("{name}_{axis}")));
        Field::new(candidates.find(|name| used.insert(name.clone())).unwrap_or_default(), DataType::Int64, false)
    };
    names.iter().enumerate().map(field).collect()
}

pub(crate) fn value_field(name: &str, dtype: DType) -> Field {
    Field::new(name, dtype.arrow_type(), dtype.kind() == Kind::Time)
}

/// Visits the plan of each box, without the chunks that an earlier box has had.
pub(crate) fn plan(
    tensor: &Tensor,
    boxes: &Boxes,
    mut visit: impl FnMut(Vec<ChunkInfo>) -> LakeResult<()>,
) -> LakeResult<()> {
    for (index, selection) in boxes.0.iter().enumerate() {
        for batch in tensor.plan(selection)? {
            visit(
                batch?
                    .into_iter()
                    .filter(|chunk| !boxes.0[..index].iter().any(|earlier| earlier.touches(chunk.region())))
                    .collect(),
            )?;
        }
    }
    Ok(())
}

/// Visits the runs of `selection` along the last axis, in C order. `visit` gets the first cell's
/// coordinates, its index among the cells of `region`, and the run. The selection lies in `region`.
pub(crate) fn each_run(selection: &Selection, region: &Region, visit: &mut impl FnMut(&[u64], usize, Run)) {
    fn descend(
        axes: &[Axis],
        region: &Region,
        point: &mut Vec<u64>,
        offset: u64,
        visit: &mut impl FnMut(&[u64], usize, Run),
    ) {
        let axis = point.len();
        let place = |at: u64| offset * region.extent[axis] + at - region.origin[axis];
        for run in axes[axis].runs() {
            for at in (0..if axis + 1 < axes.len() { run.count } else { 1 }).map(|index| run.at(index)) {
                point.push(at);
                if point.len() < axes.len() {
                    descend(axes, region, point, place(at), visit)
                } else {
                    visit(point, place(at) as usize, run)
                }
                point.pop();
            }
        }
    }
    match selection.axes() {
        [] => visit(&[], 0, (0..1).into()),
        axes => descend(axes, region, &mut Vec::with_capacity(axes.len()), 0, visit),
    }
}

/// Cells as columns.
#[derive(Clone)]
pub(crate) struct CellColumns {
    /// `None` for an axis that nobody asked for.
    coords: Vec<Option<Vec<i64>>>,
    pub values: Vec<u8>,
    pub len: usize,
}

impl CellColumns {
    pub fn new(wanted: impl Iterator<Item = bool>) -> Self {
        CellColumns { coords: wanted.map(|wanted| wanted.then(Vec::new)).collect(), values: Vec::new(), len: 0 }
    }

    pub fn push(&mut self, point: &[u64], value: &[u8]) {
        self.coords
            .iter_mut()
            .zip(point)
            .for_each(|(column, &at)| column.iter_mut().for_each(|column| column.push(at as i64)));
        self.values.extend_from_slice(value);
        self.len += 1;
    }

    /// Adds the coordinates of a run along the last axis.
    pub fn push_run(&mut self, point: &[u64], run: Run) {
        self.len += run.count as usize;
        for (axis, column) in self.coords.iter_mut().enumerate() {
            match column {
                Some(column) if axis + 1 == point.len() => {
                    column.extend((0..run.count).map(|index| run.at(index) as i64))
                }
                Some(column) => column.resize(self.len, point[axis] as i64),
                None => {}
            }
        }
    }

    /// Adds the cells of a chunk that are in any of the boxes, each once.
    pub fn gather(mut self, chunk: &Chunk, region: &Region, dtype: DType, boxes: &Boxes) -> Self {
        let near = Boxes(boxes.0.iter().filter(|selection| selection.touches(region)).cloned().collect());
        let cells = match chunk {
            Chunk::Dense(cells) => cells,
            Chunk::Sparse(cells) => {
                let is_covered = near.0.iter().any(|selection| selection.covers(region));
                cells
                    .iter()
                    .filter(|(point, _)| is_covered || near.0.iter().any(|selection| selection.contains(point)))
                    .for_each(|(point, value)| self.push(point, value));
                return self;
            }
        };
        let (size, texts) = (dtype.size(), dtype.is_text().then(|| Vec::from_iter(dtype.split(cells))));
        for (index, selection) in near.within(region).0.iter().enumerate() {
            each_run(selection, region, &mut |point, first, run| {
                let cell = |number: u64| {
                    let at = first + number as usize * run.step as usize;
                    texts.as_ref().map_or_else(|| &cells[at * size..][..size], |texts| texts[at])
                };
                if texts.is_none() && index == 0 && run.step == 1 {
                    self.values.extend_from_slice(&cells[first * size..][..run.count as usize * size]);
                    return self.push_run(point, run);
                }
                let mut point = point.to_vec();
                for number in 0..run.count {
                    point.last_mut().into_iter().for_each(|last| *last = run.at(number));
                    if !near.0[..index].iter().any(|earlier| earlier.contains(&point)) {
                        self.push(&point, cell(number));
                    }
                }
            });
        }
        self
    }

    /// The column of an axis, which can be taken once. NULL beyond the rank.
    pub fn take_axis(&mut self, axis: usize) -> ArrayRef {
        match self.coords.get_mut(axis).and_then(Option::take) {
            Some(column) => Arc::new(Int64Array::from(column)),
            None => new_null_array(&DataType::Int64, self.len),
        }
    }

    /// The column of values, which can be taken once.
    pub fn take_values(&mut self, dtype: DType, as_type: &DataType) -> LakeResult<ArrayRef> {
        let strictly = arrow::compute::CastOptions { safe: false, ..Default::default() };
        arrow::compute::cast_with_options(&dtype.to_arrow(std::mem::take(&mut self.values))?, as_type, &strictly)
            .map_err(crate::exec::invalid)
    }
}
