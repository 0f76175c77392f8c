//! `INSERT`, which sets cells by index or by label.
//!
//! A *step* is a position along a dimension, and a *label* is the value of the dimension's coordinate at a step. The
//! *key* columns of the inserted rows give indices or labels. A label that the coordinate lacks gets a new step.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, NullArray};
use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::common::Column;
use datafusion::dataframe::DataFrame;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};
use ndlake_array::volume;
use ndlake_compute::KeyTable;
use ndlake_core::{SparseSource, Transaction, fail};
use ndlake_dataset::internal::add_steps;

use super::axes::Key;
use super::cells::{Packing, RowCells};
use super::coordinates::Coordinate;
use super::destination::Destination;
use super::outcome::Outcome;
use super::shape::{groups_read, has_labels};
use super::target::Target;
use crate::dialect::ambiguity;
use crate::error::{LakeResult, external, lake_error, wrong_query};
use crate::exec::Statement;
use crate::lineage::origins;
use crate::origin::{Origin, Role, TensorAxis};
use crate::table::{Inserter, LakeTable};

/// One key column of the inserted rows.
struct KeyColumn {
    /// The number of the matching column in the target's table.
    dim: usize,
    axis: TensorAxis,
    /// The name of the axis's coordinate if the column holds labels; `None` if it holds indices.
    coordinate: Option<String>,
}

/// Where the columns of the inserted rows go. The rows have the keys first, and then the values.
struct InsertColumns {
    target: Target,
    dims: Vec<KeyColumn>,
    /// For each value column, the number of its variable in the target.
    variables: Vec<usize>,
}

/// The variables that have no mark for a missing cell, and whose new steps must therefore be given whole.
#[derive(Default)]
struct Unmarked {
    /// The name of each, with its number of cells before the statement.
    variables: BTreeMap<String, u64>,
    /// The new steps of each key column, sorted.
    steps: BTreeMap<usize, Vec<i64>>,
}

/// The steps that were added to one dimension.
#[derive(Default)]
struct NewSteps {
    steps: Vec<i64>,
    /// The variables that have grown, and have no way to mark their new cells as missing.
    unmarked: Vec<String>,
}

impl InsertColumns {
    /// Adds a step to the coordinate `name` for each new label, and tells `key` the step of every label.
    fn add_labels(tx: &mut Transaction, given: &KeyColumn, name: &str, key: &mut Key) -> LakeResult<NewSteps> {
        let Some(found) = key.distinct_labels(&DataType::Null)?.filter(|found| !found.is_empty()) else {
            return Ok(Default::default());
        };

        let before = Coordinate::read(tx, name)?;
        let is_new = arrow::compute::is_null(&before.find(&found)?).map_err(wrong_query)?;
        let mut distinct = KeyTable::default();
        distinct.number(&[before.normalized(&found)?], found.len(), Some(is_new.values()))?;
        let mut unmarked = Vec::new();
        if let Some(labels) = distinct.keys()?.pop() {
            let sorted = arrow::compute::sort(&labels, None).map_err(wrong_query)?;
            unmarked = add_steps(tx, given.axis.tensor.name(), given.axis.axis, &sorted)?;
        }

        let after = Coordinate::read(tx, name)?;
        let steps = after.find(&found)?;
        if steps.null_count() > 0 || after.step_count() != before.step_count() + distinct.len() as u64 {
            fail!(Query, "a new label is too close to another for {name:?} to tell them apart");
        }
        key.set_steps(steps.values().iter().copied());
        let new_steps = is_new.values().set_indices().map(|label| steps.value(label)).collect();
        Ok(NewSteps { steps: new_steps, unmarked })
    }

    /// Lengthens a group's dimension that has no labels to reach the greatest index of `key`. It refuses to add more
    /// steps than there are `rows`, which would leave a gap.
    fn add_indices(tx: &mut Transaction, given: &KeyColumn, key: &Key, rows: u64) -> LakeResult<NewSteps> {
        let len = given.axis.tensor.shape()[given.axis.axis] as i64;
        let end = if let Key::Indices { span, .. } = key { span.end } else { 0 };
        if end <= len {
            return Ok(Default::default());
        }
        if end.abs_diff(len) > rows || given.axis.coordinate()?.is_some() {
            fail!(OutOfRange, "the index {} leaves a gap after the {len} steps that there are", end - 1);
        }
        let count: ArrayRef = Arc::new(NullArray::new((end - len) as usize));
        let unmarked = add_steps(tx, given.axis.tensor.name(), given.axis.axis, &count)?;
        Ok(NewSteps { steps: (len..end).collect(), unmarked })
    }

    /// Grows the dimensions to hold the rows. Returns a `Key` for each key column, which maps its values to steps, and
    /// the variables whose new cells must all be given.
    fn add_new_steps(&self, tx: &mut Transaction, outcome: &Outcome) -> LakeResult<(Vec<Key>, Unmarked)> {
        let mut keys = Vec::from_iter(
            self.dims.iter().map(|given| if given.coordinate.is_some() { Key::labels() } else { Key::indices() }),
        );
        let names = Vec::from_iter(self.dims.iter().map(|given| self.target.column_name(given.dim).clone()));
        Key::survey(&mut keys, outcome, &names)?;

        let mut unmarked = Unmarked::default();
        for (column, (given, key)) in self.dims.iter().zip(&mut keys).enumerate() {
            let added = match &given.coordinate {
                Some(name) => InsertColumns::add_labels(tx, given, name, key),
                None if self.target.is_group => InsertColumns::add_indices(tx, given, key, outcome.count),
                None => continue,
            };
            let NewSteps { mut steps, unmarked: variables } =
                added.map_err(|error| error.about(format_args!("the dimension {:?}", names[column])))?;
            steps.sort_unstable();
            unmarked.steps.insert(column, steps);
            for name in variables {
                let before = volume(given.axis.tensor.snapshot()?.tensor(&name)?.shape());
                unmarked.variables.insert(name, before);
            }
        }
        Ok((keys, unmarked))
    }

    /// How many of the rows' cells lie in a new step.
    fn count_new(tx: &Transaction, rows: &RowCells<'_>, unmarked: &Unmarked) -> LakeResult<u64> {
        let is_new = |(key, &step): (&usize, &u64)| {
            unmarked.steps.get(key).is_some_and(|steps| steps.binary_search(&(step as i64)).is_ok())
        };
        let mut count = 0;
        rows.cell_list(tx).stream(&mut |cells| {
            count += cells.iter().filter(|(point, _)| rows.axes.iter().zip(*point).any(is_new)).count() as u64;
            Ok(())
        })?;
        Ok(count)
    }

    fn write(&self, tx: &mut Transaction, outcome: &Outcome) -> LakeResult<()> {
        let (keys, mut unmarked) = self.add_new_steps(tx, outcome)?;
        for (value, &variable) in self.variables.iter().enumerate() {
            let variable = &self.target.variables[variable];
            let name = variable.stored.tensor().name();
            let axes = Vec::from_iter(
                variable.axes.iter().filter_map(|&dim| self.dims.iter().position(|given| given.dim == dim)),
            );
            let rows = RowCells { outcome, keys: &keys, axes: &axes, value, packing: Packing::of(&variable.stored) };
            rows.set(tx, &variable.stored)?;
            if let Some(before) = unmarked.variables.get(name)
                && before + InsertColumns::count_new(tx, &rows, &unmarked)? == volume(&tx.spec(name)?.shape)
            {
                unmarked.variables.remove(name);
            }
        }

        match unmarked.variables.keys().next() {
            Some(name) => {
                fail!(Query, "{name:?} cannot have missing cells, so new steps need all of its values; insert it too")
            }
            None => Ok(()),
        }
    }

    async fn insert(self: &Arc<Self>, outcome: Outcome) -> LakeResult<u64> {
        let columns = self.clone();
        let change = self.target.destination.change(self.to_string(), move |tx| {
            columns.write(tx, &outcome)?;
            Ok(outcome.count)
        });
        change.await
    }
}

impl fmt::Display for InsertColumns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "INSERT INTO {}", self.target.name)
    }
}

impl KeyColumn {
    /// A group takes labels wherever it has a coordinate. A tensor takes labels if the column `has_labels`, and else
    /// indices. Numbers that could be either are refused.
    fn new(target: &Target, dim: usize, origin: &Origin, has_labels: bool) -> LakeResult<KeyColumn> {
        let axis = target.axis(dim)?;
        // The axis to check for numbers that could be either indices or labels. For a group, that is the axis which the
        // given column indexes, if any. For a tensor it is its own, unless the column's kind is known.
        let doubtful = if target.is_group {
            origin.index_of.as_ref()
        } else if !has_labels && origin.role != Role::Index {
            Some(&axis)
        } else {
            None
        };
        if let Some(doubtful) = doubtful
            && doubtful.is_ambiguous()?
            && axis.is_ambiguous()?
        {
            fail!(Query, "{}", ambiguity(doubtful, "..."));
        }

        let coordinate = axis.coordinate()?.filter(|_| target.is_group || has_labels);
        Ok(KeyColumn { dim, coordinate: coordinate.map(|coordinate| coordinate.tensor().name().to_owned()), axis })
    }
}

pub(crate) struct Insert {
    columns: Arc<InsertColumns>,
    rows: DataFrame,
}

/// The number of the target's column for each name, in any letter case; all columns if there are no names.
fn named_columns(target: &Target, names: &[String]) -> LakeResult<Vec<usize>> {
    let all = Vec::from_iter(target.schema.fields().iter().map(|field| field.name()));
    let mut columns = Vec::new();
    for name in names {
        let alike = Vec::from_iter((0..all.len()).filter(|&column| all[column].to_lowercase() == name.to_lowercase()));
        match (target.schema.index_of(name), &alike[..]) {
            (Ok(column), _) | (_, &[column]) if !columns.contains(&column) => columns.push(column),
            _ => fail!(Query, "the column {name:?} is given twice, or is none of {all:?}"),
        }
    }
    Ok(if names.is_empty() { (0..all.len()).collect() } else { columns })
}

/// Refuses to match several variables with columns by position alone. A group does not keep the order in which its
/// variables were written, so the table's order may not be the one that the user has in mind.
fn check_order(target: &Target, given: &[Column]) -> LakeResult<()> {
    let has_its_name = |column: usize| given[column].name() == target.column_name(column);
    if target.variables.len() == 1 || (target.rank..given.len()).all(has_its_name) {
        return Ok(());
    }
    let columns = Vec::from_iter((0..given.len()).map(|column| format!("{:?}", target.column_name(column))));
    fail!(
        Query,
        "the variables of a group have no fixed order, so list the columns, as in INSERT INTO {:?} ({})",
        target.name,
        columns.join(", ")
    )
}

impl Insert {
    /// `names` are the columns that the statement lists.
    pub fn new(target: Target, names: &[String], rows: DataFrame) -> LakeResult<Insert> {
        let listed = named_columns(&target, names)?;
        let given = rows.schema().columns();
        if given.len() != listed.len() {
            let names = Vec::from_iter(listed.iter().map(|&column| target.column_name(column)));
            fail!(Query, "the rows have {} columns, and INSERT INTO {:?} takes {names:?}", given.len(), target.name);
        }
        if names.is_empty() {
            check_order(&target, &given)?;
        }

        let mut order = Vec::from_iter(0..listed.len());
        order.sort_by_key(|&position| listed[position]);
        let (dims, variables) = order.split_at(listed.iter().filter(|&&column| column < target.rank).count());
        let variables = Vec::from_iter(variables.iter().map(|&position| listed[position] - target.rank));
        if variables.is_empty() {
            fail!(Query, "INSERT needs a column of values, such as {:?}", target.column_name(target.rank));
        }
        if let Some(&dim) =
            variables.iter().flat_map(|&variable| &target.variables[variable].axes).find(|dim| !listed.contains(dim))
        {
            fail!(Query, "INSERT needs the column {:?}, which says where the values go", target.column_name(dim));
        }

        let origins = origins(rows.logical_plan());
        let reads_group = !groups_read(rows.logical_plan())?.is_empty();
        let key = |&position: &usize| {
            let has_labels = has_labels(&origins[position], rows.schema().field(position).data_type(), reads_group);
            KeyColumn::new(&target, listed[position], &origins[position], has_labels)
        };
        let dims = dims.iter().map(key).collect::<LakeResult<_>>()?;
        let ordered = order.iter().map(|&position| Expr::Column(given[position].clone()));
        Ok(Insert {
            rows: rows.select(ordered).map_err(lake_error)?,
            columns: Arc::new(InsertColumns { target, dims, variables }),
        })
    }
}

impl fmt::Display for Insert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.columns.fmt(f)
    }
}

#[async_trait]
impl Statement for Insert {
    async fn run(&self) -> LakeResult<Option<u64>> {
        let outcome = Outcome::of(self.rows.clone(), self.columns.dims.len()).await?;
        self.columns.insert(outcome).await.map(Some)
    }
}

/// The sink of an `INSERT` that DataFusion has planned, whose rows have exactly the columns of the table.
struct Sink {
    columns: Arc<InsertColumns>,
    schema: SchemaRef,
}

impl Inserter for Destination {
    fn plan(&self, table: &LakeTable, rows: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
        let target = Target::of(table, self.clone()).map_err(external)?;
        let dims = (0..target.rank).map(|dim| KeyColumn::new(&target, dim, &Origin::of(Role::Index), false));
        let dims = dims.collect::<LakeResult<_>>().map_err(external)?;
        let columns = InsertColumns { dims, variables: (0..target.variables.len()).collect(), target };
        let sink = Sink { columns: Arc::new(columns), schema: rows.schema() };
        Ok(Arc::new(DataSinkExec::new(rows, Arc::new(sink), None)))
    }
}

impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.columns)
    }
}

impl DisplayAs for Sink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.columns)
    }
}

#[async_trait]
impl DataSink for Sink {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    async fn write_all(&self, batches: SendableRecordBatchStream, _: &Arc<TaskContext>) -> Result<u64> {
        let outcome = Outcome::of_stream(batches, self.columns.dims.len()).await.map_err(external)?;
        self.columns.insert(outcome).await.map_err(external)
    }
}
