//! A query whose rows are the cells of a box, as an array that is computed part by part without any rows.

use std::sync::Arc;

use arrow::array::{Array as _, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::logical_expr::LogicalPlan;
use ndlake_core::{Axis, Selection, Tensor};

use super::flat::{leaf_index, on_grid};
use crate::boxes::Boxes;
use crate::exec::LakeResult;
use crate::grid::fetch::{Map, Variable};
use crate::grid::field::{Field, coordinates};
use crate::grid::keys::{by_key, rows_of};
use crate::grid::program::{Computed, Program};
use crate::grid::table::Column;

#[derive(Clone)]
pub(crate) struct Dim {
    pub name: String,
    /// Without them, its column counts up from `first`.
    pub labels: Option<ArrayRef>,
    pub first: u64,
    /// The coordinate whose labels these are, if they are all of them.
    pub source: Option<Tensor>,
}

pub(crate) struct Dense {
    pub dims: Vec<Dim>,
    pub field: Arc<dyn Field>,
    pub is_dataset: bool,
}

/// The selected cells of a field, with its axes in another order.
struct Arranged {
    cells: Variable,
    shape: Vec<u64>,
}

impl Field for Arranged {
    fn name(&self) -> String {
        self.cells.field.name()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        self.cells.field.data_type()
    }

    fn chunks(&self) -> Vec<u64> {
        let mut chunks = self.shape.clone();
        let own = self.cells.axes.iter().zip(self.cells.field.chunks());
        let moving = own.filter(|((_, map), _)| !matches!(map, Map::Lookup(steps) if steps.first() == steps.last()));
        moving.for_each(|((axis, _), len)| chunks[*axis] = len.min(chunks[*axis]).max(1));
        chunks
    }

    fn prepare(&self) -> LakeResult<()> {
        self.cells.field.prepare()
    }

    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        self.cells.read(selection)
    }
}

/// The first of some integers that count up.
fn counts_from(labels: &ArrayRef) -> Option<u64> {
    let numbers = arrow::compute::cast(labels, &DataType::Int64).ok().filter(|_| labels.data_type().is_integer())?;
    let numbers = numbers.as_primitive::<Int64Type>().values();
    numbers.is_sorted_by(|a, b| a.checked_add(1) == Some(*b)).then(|| u64::try_from(*numbers.first()?).ok()).flatten()
}

impl Dense {
    /// `plan` has been optimised. Its columns must tell the steps of an axis each, and then give a value.
    pub fn of(plan: &LogicalPlan) -> Option<Dense> {
        // An array has no order of rows.
        if let LogicalPlan::Sort(sort) = plan {
            return Dense::of(&sort.input).filter(|_| sort.fetch.is_none());
        }
        let (table, flat) = on_grid(plan)?;
        let ((value, keys), []) = (flat.columns.split_last()?, &flat.predicates[..]) else { return None };
        let [selection] = &table.boxes.0[..] else { return None };
        let axes = keys.iter().map(|key| table.axis_of(key)).collect::<Option<Vec<_>>>()?;
        let (mut dims, mut shape, mut maps) = (Vec::new(), Vec::new(), vec![None; table.shape.len()]);
        for (place, (key, &axis)) in keys.iter().zip(&axes).enumerate() {
            let (steps, name) = (&selection.axes()[axis], plan.schema().field(place).name().clone());
            let run = steps.as_run().filter(|run| run.step == 1);
            let dim = match (leaf_index(key).map(|index| &table.columns[index]), run) {
                (Some(Column::Index(_, by)), Some(run)) => {
                    Dim { name, labels: None, first: run.start.checked_add_signed(*by)?, source: None }
                }
                (column, _) => {
                    let labels = Column::Labels(axis, table.labels_of(key)?, None).along(steps).ok()?;
                    let columns = [labels.clone()];
                    (by_key(&rows_of(&columns)?, &columns, 0..steps.len()).len() == labels.len()).then_some(())?;
                    let source = if let Some(Column::Labels(.., source)) = column { source.clone() } else { None };
                    match counts_from(&labels).filter(|_| !table.is_dataset) {
                        Some(first) => Dim { name, labels: None, first, source: None },
                        None => Dim {
                            name,
                            labels: Some(labels),
                            first: 0,
                            source: source.filter(|_| steps.len() == table.shape[axis]),
                        },
                    }
                }
            };
            let map = run.map_or_else(
                || Map::Lookup(coordinates(steps).map(Some).collect()),
                |run| Map::Shift(run.start as i64),
            );
            maps[axis].replace((place, map)).is_none().then_some(())?;
            dims.push(dim);
            shape.push(steps.len());
        }
        // An axis of which one step is taken needs no column.
        let fixed = |steps: &Axis| {
            (steps.len() == 1 && shape.first()? < &(1 << 22))
                .then(|| (0, Map::Lookup(vec![Some(steps.span().start); shape[0] as usize].into())))
        };
        let maps = maps
            .into_iter()
            .zip(selection.axes())
            .map(|(map, steps)| map.or_else(|| fixed(steps)))
            .collect::<Option<Vec<_>>>()?;
        let computed = Computed::of(Program::new(table.clone(), &[], std::slice::from_ref(value))?);
        Some(Dense {
            dims,
            field: Arc::new(Arranged { cells: Variable { field: computed, axes: maps }, shape }),
            is_dataset: table.is_dataset,
        })
    }
}

/// The boxes of one tensor, if the plan's rows are just their cells.
pub(crate) fn boxes_of(plan: &LogicalPlan) -> Option<Boxes> {
    let flat = super::flat::flatten(plan).filter(|flat| flat.predicates.is_empty())?;
    if let super::flat::Leaf::Cells(table) = flat.leaf { Some(table.members.into_iter().next()?.boxes) } else { None }
}
