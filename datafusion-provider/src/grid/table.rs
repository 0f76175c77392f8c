//! Fields over the same axes as the columns of one table: dense tensors, datasets, operators and their joins.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{Field as ArrowField, Schema, SchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use ndlake_array::lanes::Lane;
use ndlake_array::{c_strides, volume};
use ndlake_core::{Axis, Lake, Region, Selection, Tensor};

use super::fetch::Variable;
use super::field::{Field, Kept, UNIT_CELLS, coordinates, plain_chunks};
use super::pick::picked;
use crate::boxes::{Boxes, Condition, ranges_of};
use crate::exec::LakeResult;
use crate::gather::dim_fields;
use crate::prune::{depends_only_on, evaluate};

#[derive(Clone)]
pub(crate) enum Column {
    /// The coordinate along an axis, plus a number.
    Index(usize, i64),
    /// A value for each step of an axis, and the tensor that they come from.
    Labels(usize, ArrayRef, Option<Tensor>),
    Cells(Variable),
}

impl Column {
    /// The one axis on which it depends.
    pub fn axis(&self) -> Option<usize> {
        if let Column::Index(axis, _) | Column::Labels(axis, ..) = self { Some(*axis) } else { None }
    }

    /// Its values at some steps of that axis.
    pub fn along(&self, steps: &Axis) -> LakeResult<ArrayRef> {
        match self {
            Column::Labels(_, labels, _) => {
                let mut to = 0;
                let lane = |run: ndlake_core::Run| {
                    to += run.count as i64;
                    Lane {
                        from: run.start as i64,
                        from_step: run.step,
                        to: to - run.count as i64,
                        to_step: 1,
                        count: run.count as i64,
                    }
                };
                picked(labels, vec![steps.runs().map(lane).collect()], steps.len() as usize)
            }
            Column::Index(_, by) => {
                Ok(Arc::new(Int64Array::from_iter_values(coordinates(steps).map(|at| (at as i64).wrapping_add(*by)))))
            }
            Column::Cells(_) => ndlake_core::fail!(Invalid, "a column of cells depends on more than one axis"),
        }
    }

    /// A value for each selected cell.
    pub fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        let own = match self {
            Column::Cells(variable) => return variable.read(selection),
            Column::Index(axis, _) | Column::Labels(axis, ..) => *axis,
        };
        let (counts, strides) = (selection.counts(), c_strides(&selection.counts(), 1));
        let axes = (0..counts.len()).map(|axis| vec![Lane::along((axis == own).into(), strides[axis], counts[axis])]);
        picked(&self.along(&selection.axes()[own])?, axes.collect(), selection.volume() as usize)
    }
}

/// The cells of one box that a thread takes at a time.
pub(crate) struct Unit {
    pub cells: Selection,
    /// The earlier boxes that may have had some of them.
    pub earlier: Vec<Selection>,
}

#[derive(Clone)]
pub(crate) struct GridTable {
    pub lake: Lake,
    pub schema: SchemaRef,
    pub shape: Vec<u64>,
    pub columns: Vec<Column>,
    pub boxes: Boxes,
    /// Whether no two boxes touch one chunk. They are then read apart, however near they lie.
    pub are_boxes_apart: bool,
    /// Whether it is what `dataset()` gives.
    pub is_dataset: bool,
}

impl GridTable {
    pub fn new(lake: &Lake, shape: &[u64], columns: Vec<(ArrowField, Column)>) -> Self {
        let (fields, columns): (Vec<_>, _) = columns.into_iter().unzip();
        let (lake, schema, boxes) = (lake.clone(), Arc::new(Schema::new(fields)), Boxes::all(shape));
        GridTable { lake, schema, shape: shape.to_vec(), columns, boxes, are_boxes_apart: false, is_dataset: false }
    }

    /// With the columns `c0`, `c1` and so on.
    pub fn unnamed(lake: &Lake, shape: &[u64], columns: Vec<Column>) -> Self {
        let named = |(index, column): (usize, Column)| {
            let data_type = match &column {
                Column::Index(..) => arrow::datatypes::DataType::Int64,
                Column::Labels(_, labels, _) => labels.data_type().clone(),
                Column::Cells(variable) => variable.field.data_type(),
            };
            (ArrowField::new(format!("c{index}"), data_type, !matches!(column, Column::Index(..))), column)
        };
        GridTable::new(lake, shape, columns.into_iter().enumerate().map(named).collect())
    }

    /// The same rows with other, unnamed columns.
    pub fn with_columns(&self, columns: Vec<Column>) -> Self {
        let GridTable { schema, columns, .. } = GridTable::unnamed(&self.lake, &self.shape, columns);
        GridTable { schema, columns, ..self.clone() }
    }

    /// The dimensions, with their labels if they have any, and `value`.
    pub fn of(lake: &Lake, dims: &[(String, Column)], field: Arc<dyn Field>) -> Self {
        let names = dim_fields(&Vec::from_iter(dims.iter().map(|dim| dim.0.clone())), &["value"]);
        let typed = |(name, (_, column)): (ArrowField, &(String, Column))| match column {
            Column::Labels(_, labels, _) => {
                (name.with_data_type(labels.data_type().clone()).with_nullable(true), column.clone())
            }
            _ => (name, column.clone()),
        };
        let value = (
            ArrowField::new("value", field.data_type(), true),
            Column::Cells(Variable::on(field.clone(), 0..dims.len())),
        );
        GridTable::new(lake, field.shape(), names.into_iter().zip(dims).map(typed).chain([value]).collect())
    }

    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.columns
            .iter()
            .filter_map(|column| if let Column::Cells(variable) = column { Some(variable) } else { None })
    }

    pub fn description(&self) -> String {
        let mut names = Vec::from_iter(self.variables().map(|variable| variable.field.name()));
        names.dedup();
        names.join(", ")
    }

    /// What a filter means for the axes, if it compares indices with integers or depends on the labels of one axis.
    pub fn condition(&self, filter: &Expr) -> Result<Option<Condition>> {
        let column = |name: &str| self.schema.index_of(name).ok().map(|index| &self.columns[index]);
        let plain = |name: &str| if let Column::Index(axis, 0) = column(name)? { Some(*axis) } else { None };
        if let Some(condition) = Condition::of(filter, &plain) {
            return Ok(Some(condition));
        }
        let axis = filter.column_refs().iter().find_map(|used| column(&used.name)?.axis());
        let is_along =
            |axis: &usize| depends_only_on(filter, |name| column(name).and_then(Column::axis) == Some(*axis));
        let Some((axis, steps)) = axis.filter(is_along).and_then(|axis| Some((axis, self.steps(axis)?))) else {
            return Ok(None);
        };
        // What fails on a step that another filter leaves out is for DataFusion to evaluate.
        let passes = evaluate(filter, &steps).ok();
        Ok(passes.map(|passes| Condition::on(axis, ranges_of(passes.values().set_indices().map(|index| index as u64)))))
    }

    /// The columns that depend on just this axis, with a row for each step; `None` if there are too many steps.
    pub fn steps(&self, axis: usize) -> Option<RecordBatch> {
        const MAX_INDICES: u64 = 1 << 22;
        let own = Vec::from_iter((0..self.columns.len()).filter(|&index| self.columns[index].axis() == Some(axis)));
        let has_labels = own.iter().any(|&index| matches!(self.columns[index], Column::Labels(..)));
        let all = Some(Axis::range(0..self.shape[axis])).filter(|all| has_labels || all.len() <= MAX_INDICES)?;
        let columns = own.iter().map(|&index| self.columns[index].along(&all).ok()).collect::<Option<_>>()?;
        RecordBatch::try_new(self.schema.project(&own).ok()?.into(), columns).ok()
    }

    /// With the filters applied that are conditions on its axes.
    pub fn narrowed(&self, filters: &[Expr]) -> Result<GridTable> {
        let mut table = self.clone();
        for filter in filters {
            self.condition(filter)?.iter().for_each(|condition| table.boxes = table.boxes.restricted(condition));
        }
        Ok(table)
    }

    /// Makes the columns `used` ready to be read, and keeps in memory the small fields that many units need.
    pub fn prepare(&mut self, used: &[usize]) -> LakeResult<()> {
        let (chunks, room) = (self.chunks(used), self.lake.options().memory_budget as u64 / 128);
        let Some(bounds) = self.boxes.0.iter().map(Selection::bounds).reduce(|a, b| a.hull(&b)) else { return Ok(()) };
        for &index in used {
            let Column::Cells(variable) = &mut self.columns[index] else { continue };
            let is_shifted = |axis: usize| {
                variable.axes.iter().any(|own| own.0 == axis && matches!(own.1, super::fetch::Map::Shift(_)))
            };
            let is_repeated = (0..chunks.len()).any(|axis| !is_shifted(axis) && bounds.extent[axis] > chunks[axis]);
            let region = variable
                .own(&Selection::of_region(&bounds))
                .map_or_else(|| Region::whole(variable.field.shape()), |own| own.bounds());
            if is_repeated && self.boxes.0.len() == 1 && region.volume() <= room {
                variable.field = Kept::of(variable.field.clone(), region);
            }
            variable.field.prepare()?;
        }
        Ok(())
    }

    /// A grid on which the columns `used` are cheap to read.
    pub fn chunks(&self, used: &[usize]) -> Vec<u64> {
        let grid = |&index: &usize| {
            let Column::Cells(variable) = &self.columns[index] else { return None };
            let (mut grid, own) = (vec![0; self.shape.len()], variable.field.chunks());
            let shifted =
                variable.axes.iter().zip(own).filter(|((_, map), _)| matches!(map, super::fetch::Map::Shift(_)));
            shifted.for_each(|((axis, _), len)| grid[*axis] = len.clamp(1, self.shape[*axis].max(1)));
            (!grid.contains(&0)).then_some(grid)
        };
        let widest = |a: Vec<u64>, b: Vec<u64>| {
            let both = Vec::from_iter(a.iter().zip(b).map(|(a, b)| b.max(*a)));
            if volume(&both) <= 2 * self.most_cells() { both } else { a }
        };
        used.iter().filter_map(grid).reduce(widest).unwrap_or_else(|| plain_chunks(&self.shape))
    }

    fn most_cells(&self) -> u64 {
        let widest =
            self.variables().filter_map(|variable| variable.field.tensor()).map(|tensor| tensor.spec().cell_bytes());
        (self.lake.options().memory_budget as u64 / (16 * widest.fold(16, u64::max))).clamp(1, 1 << 21)
    }

    /// On an object store a unit has many chunks, since those are fetched side by side.
    pub fn units<'a>(&'a self, used: &[usize]) -> impl Iterator<Item = Unit> + Send + use<'a> {
        let is_near = crate::exec::is_near(&self.lake);
        let (chunks, cells) = (self.chunks(used), self.most_cells().min(if is_near { UNIT_CELLS } else { u64::MAX }));
        self.boxes.0.iter().enumerate().flat_map(move |(index, selection)| {
            let earlier = &self.boxes.0[..if self.are_boxes_apart { 0 } else { index }];
            selection.slabs(&chunks, cells).map(move |slab| Unit {
                cells: selection.within(&slab),
                earlier: earlier.iter().filter(|other| other.touches(&slab)).cloned().collect(),
            })
        })
    }
}

impl std::fmt::Debug for GridTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.description())
    }
}

impl Unit {
    /// Which of its cells no earlier box has; `None` for all.
    pub fn fresh(&self) -> Option<arrow::array::BooleanArray> {
        let axes = (!self.earlier.is_empty())
            .then(|| Vec::from_iter(self.cells.axes().iter().map(|axis| Vec::from_iter(coordinates(axis)))))?;
        let (all, mut point) = (Region::whole(&self.cells.counts()), vec![0; axes.len()]);
        let is_fresh = |cell: usize| {
            all.point_at(cell as u64, &mut point);
            point.iter_mut().zip(&axes).for_each(|(at, axis)| *at = axis[*at as usize]);
            !self.earlier.iter().any(|other| other.contains(&point))
        };
        Some(arrow::buffer::BooleanBuffer::collect_bool(all.volume() as usize, is_fresh).into())
    }
}
