//! `INSERT`. It sets cells by index or by label, and gives new labels their steps.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, NullArray};
use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::dataframe::DataFrame;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};
use ndlake_array::volume;
use ndlake_compute::KeyTable;
use ndlake_core::{SparseSource, Transaction, fail};
use ndlake_dataset::add_steps;

use super::axes::Key;
use super::cells::{Packing, RowCells};
use super::coordinates::Coordinate;
use super::destination::Destination;
use super::outcome::Outcome;
use super::shape::{groups_read, has_labels};
use super::target::Target;
use crate::dialect::ambiguity;
use crate::error::{LakeResult, external, invalid, lake_error};
use crate::exec::Statement;
use crate::lineage::origins;
use crate::origin::{Origin, Role, TensorAxis};
use crate::table::{Inserter, LakeTable};

/// One key column of the rows.
struct Given {
    /// Its column in the table.
    dim: usize,
    axis: TensorAxis,
    /// The name of the coordinate, if it has that one's labels.
    coordinate: Option<String>,
}

/// What the columns of the rows are for: first the dimensions, then the variables.
struct Columns {
    target: Target,
    dims: Vec<Given>,
    variables: Vec<usize>,
}

/// The variables that have no mark for a missing cell, and whose new steps must therefore be given whole.
#[derive(Default)]
struct Unmarked {
    /// With its number of cells before the statement.
    variables: BTreeMap<String, u64>,
    /// The new steps of each key column, sorted.
    steps: BTreeMap<usize, Vec<i64>>,
}

impl Columns {
    /// Gives the labels of a key their steps. It returns the new ones, and the variables that have no mark for them.
    fn place(tx: &mut Transaction, given: &Given, name: &str, key: &mut Key) -> LakeResult<(Vec<i64>, Vec<String>)> {
        let Some(found) = key.found(&DataType::Null)?.filter(|found| !found.is_empty()) else {
            return Ok(Default::default());
        };
        let before = Coordinate::read(tx, name)?;
        let is_new = arrow::compute::is_null(&before.find(&found)?).map_err(invalid)?;
        let mut distinct = KeyTable::default();
        distinct.number(&[before.spelled(&found)?], found.len(), Some(is_new.values()))?;
        let mut unmarked = Vec::new();
        if let Some(labels) = distinct.keys()?.pop() {
            unmarked = add_steps(
                tx,
                given.axis.tensor.name(),
                given.axis.axis,
                &arrow::compute::sort(&labels, None).map_err(invalid)?,
            )?;
        }
        let after = Coordinate::read(tx, name)?;
        let steps = after.find(&found)?;
        if steps.null_count() > 0 || after.step_count() != before.step_count() + distinct.len() as u64 {
            fail!(Invalid, "a new label is too close to another for {name:?} to tell them apart");
        }
        key.place(steps.values().iter().copied());
        Ok((is_new.values().set_indices().map(|label| steps.value(label)).collect(), unmarked))
    }

    /// Makes a group's dimension without labels long enough for some indices, which must leave no step out.
    fn extend(tx: &mut Transaction, given: &Given, key: &Key, rows: u64) -> LakeResult<(Vec<i64>, Vec<String>)> {
        let len = given.axis.tensor.shape()[given.axis.axis] as i64;
        let end = if let Key::Indices { span, .. } = key { span.end } else { 0 };
        if end <= len {
            return Ok(Default::default());
        }
        if end.abs_diff(len) > rows || given.axis.coordinate()?.is_some() {
            fail!(OutOfRange, "the index {} leaves a gap after the {len} steps that there are", end - 1);
        }
        let count: ArrayRef = Arc::new(NullArray::new((end - len) as usize));
        Ok(((len..end).collect(), add_steps(tx, given.axis.tensor.name(), given.axis.axis, &count)?))
    }

    fn keys(&self, tx: &mut Transaction, outcome: &Outcome) -> LakeResult<(Vec<Key>, Unmarked)> {
        let mut keys = Vec::from_iter(
            self.dims.iter().map(|given| if given.coordinate.is_some() { Key::labels() } else { Key::indices() }),
        );
        let names = Vec::from_iter(self.dims.iter().map(|given| self.target.column_name(given.dim).clone()));
        Key::survey(&mut keys, outcome, &names)?;
        let mut unmarked = Unmarked::default();
        for (column, (given, key)) in self.dims.iter().zip(&mut keys).enumerate() {
            let added = match &given.coordinate {
                Some(name) => Columns::place(tx, given, name, key),
                None if self.target.is_group => Columns::extend(tx, given, key, outcome.count),
                None => continue,
            };
            let (mut steps, variables) =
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

    /// How many of some cells lie in a new step.
    fn count_new(tx: &Transaction, rows: &RowCells<'_>, unmarked: &Unmarked) -> LakeResult<u64> {
        let is_new = |(key, &step): (&usize, &u64)| {
            unmarked.steps.get(key).is_some_and(|steps| steps.binary_search(&(step as i64)).is_ok())
        };
        let mut count = 0;
        rows.listed(tx).stream(&mut |cells| {
            count += cells.iter().filter(|(point, _)| rows.axes.iter().zip(*point).any(is_new)).count() as u64;
            Ok(())
        })?;
        Ok(count)
    }

    fn write(&self, tx: &mut Transaction, outcome: &Outcome) -> LakeResult<()> {
        let (keys, mut unmarked) = self.keys(tx, outcome)?;
        for (value, &variable) in self.variables.iter().enumerate() {
            let variable = &self.target.variables[variable];
            let name = variable.stored.tensor().name();
            let axes = Vec::from_iter(
                variable.axes.iter().filter_map(|&dim| self.dims.iter().position(|given| given.dim == dim)),
            );
            let rows = RowCells { outcome, keys: &keys, axes: &axes, value, packing: Packing::of(&variable.stored) };
            rows.set(tx, &variable.stored)?;
            if let Some(before) = unmarked.variables.get(name)
                && before + Columns::count_new(tx, &rows, &unmarked)? == volume(&tx.spec(name)?.shape)
            {
                unmarked.variables.remove(name);
            }
        }
        match unmarked.variables.keys().next() {
            Some(name) => {
                fail!(Invalid, "{name:?} cannot have missing cells, so new steps need all of its values; insert it too")
            }
            None => Ok(()),
        }
    }

    async fn insert(self: &Arc<Self>, outcome: Outcome) -> LakeResult<u64> {
        let columns = self.clone();
        self.target
            .destination
            .change(self.to_string(), move |tx| columns.write(tx, &outcome).map(|()| outcome.count))
            .await
    }
}

impl fmt::Display for Columns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "INSERT INTO {}", self.target.name)
    }
}

impl Given {
    /// A group takes labels. A tensor takes what the column has, and no number that could be either.
    fn new(target: &Target, dim: usize, origin: &Origin, has_labels: bool) -> LakeResult<Given> {
        let axis = target.axis(dim)?;
        let doubtful = match target.is_group {
            true => origin.index_of.as_ref(),
            false => Some(&axis).filter(|_| !has_labels && origin.role != Role::Index),
        };
        if let Some(doubtful) = doubtful
            && doubtful.is_ambiguous()?
            && axis.is_ambiguous()?
        {
            fail!(Invalid, "{}", ambiguity(doubtful, "..."));
        }
        let coordinate = axis.coordinate()?.filter(|_| target.is_group || has_labels);
        Ok(Given { dim, coordinate: coordinate.map(|coordinate| coordinate.tensor().name().to_owned()), axis })
    }
}

pub(crate) struct Insert {
    columns: Arc<Columns>,
    rows: DataFrame,
}

/// The column of a table for each of these names, which may differ in case; or else all columns.
fn named_columns(target: &Target, names: &[String]) -> LakeResult<Vec<usize>> {
    let all = Vec::from_iter(target.schema.fields().iter().map(|field| field.name()));
    let mut columns = Vec::new();
    for name in names {
        let alike = Vec::from_iter((0..all.len()).filter(|&column| all[column].to_lowercase() == name.to_lowercase()));
        match (target.schema.index_of(name), &alike[..]) {
            (Ok(column), _) | (_, &[column]) if !columns.contains(&column) => columns.push(column),
            _ => fail!(Invalid, "the column {name:?} is given twice, or is none of {all:?}"),
        }
    }
    Ok(if names.is_empty() { (0..all.len()).collect() } else { columns })
}

impl Insert {
    /// `names` are those of the columns that the statement lists.
    pub fn new(target: Target, names: &[String], rows: DataFrame) -> LakeResult<Insert> {
        let listed = named_columns(&target, names)?;
        let given = rows.schema().columns();
        if given.len() != listed.len() {
            let names = Vec::from_iter(listed.iter().map(|&column| target.column_name(column)));
            fail!(Invalid, "the rows have {} columns, and INSERT INTO {:?} takes {names:?}", given.len(), target.name);
        }
        let mut order = Vec::from_iter(0..listed.len());
        order.sort_by_key(|&position| listed[position]);
        let (dims, variables) = order.split_at(listed.iter().filter(|&&column| column < target.rank).count());
        let variables = Vec::from_iter(variables.iter().map(|&position| listed[position] - target.rank));
        if variables.is_empty() {
            fail!(Invalid, "INSERT needs a column of values, such as {:?}", target.column_name(target.rank));
        }
        if let Some(&dim) =
            variables.iter().flat_map(|&variable| &target.variables[variable].axes).find(|dim| !listed.contains(dim))
        {
            fail!(Invalid, "INSERT needs the column {:?}, which says where the values go", target.column_name(dim));
        }

        let origins = origins(rows.logical_plan());
        let reads_group = !groups_read(rows.logical_plan())?.is_empty();
        let key = |&position: &usize| {
            let has_labels = has_labels(&origins[position], rows.schema().field(position).data_type(), reads_group);
            Given::new(&target, listed[position], &origins[position], has_labels)
        };
        let dims = dims.iter().map(key).collect::<LakeResult<_>>()?;
        let ordered = order.iter().map(|&position| Expr::Column(given[position].clone()));
        Ok(Insert {
            rows: rows.select(ordered).map_err(lake_error)?,
            columns: Arc::new(Columns { target, dims, variables }),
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
        self.columns.insert(Outcome::of(self.rows.clone(), self.columns.dims.len()).await?).await.map(Some)
    }
}

/// For an `INSERT` that DataFusion has planned, whose rows have the very columns of the table.
struct Sink(Arc<Columns>, SchemaRef);

impl Inserter for Destination {
    fn plan(&self, table: &LakeTable, rows: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
        let target = Target::of(table, self.clone()).map_err(external)?;
        let dims = (0..target.rank).map(|dim| Given::new(&target, dim, &Origin::of(Role::Index), false));
        let dims = dims.collect::<LakeResult<_>>().map_err(external)?;
        let columns = Columns { dims, variables: (0..target.variables.len()).collect(), target };
        let sink = Sink(Arc::new(columns), rows.schema());
        Ok(Arc::new(DataSinkExec::new(rows, Arc::new(sink), None)))
    }
}

impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

impl DisplayAs for Sink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

#[async_trait]
impl DataSink for Sink {
    fn schema(&self) -> &SchemaRef {
        &self.1
    }

    async fn write_all(&self, batches: SendableRecordBatchStream, _: &Arc<TaskContext>) -> Result<u64> {
        let outcome = Outcome::of_stream(batches, self.0.dims.len()).await.map_err(external)?;
        self.0.insert(outcome).await.map_err(external)
    }
}
