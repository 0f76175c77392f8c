//! What `sample` and `regions` share: a group's table at places that the rows of another table decide.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Float64Type, Schema};
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use ndlake_compute::{GroupColumns, Places, Scan, Stored, as_written, converted, distinct_names, nan_for_null};
use ndlake_core::{Error, Lake, Snapshot, fail, split_name};
use ndlake_formats::TableFile;

use super::arguments::Arguments;
use super::operand::Caller;
use crate::error::{LakeResult, external};
use crate::exec::RowSource;
use crate::origin::{Origin, Role};
use crate::table::{Content, Deferred, Dimensions, LakeTable, Subject};

/// The most rows in a table of points or regions.
const MOST_ROWS: usize = 1 << 22;

/// The first two arguments: a group or a tensor, and a table.
pub(super) struct Request {
    pub snapshot: Snapshot,
    pub path: String,
    pub group: GroupColumns,
    pub rows: LogicalPlan,
}

/// Finds the places from all rows of the table.
pub(super) type Locate = Box<dyn Fn(&RecordBatch) -> LakeResult<Places> + Send + Sync>;

/// Numbers as doubles, with NaN for NULL.
pub(super) fn doubles(values: &ArrayRef) -> LakeResult<Vec<f64>> {
    Ok(nan_for_null(&converted(values, &DataType::Float64)?).as_primitive::<Float64Type>().values().to_vec())
}

fn table_named(name: &str, lake: &Lake, caller: &mut dyn Caller) -> LakeResult<LogicalPlan> {
    if let Some(table) = caller.table(name)? {
        return Ok(table);
    }
    if caller.is_confined() || !split_name(name).1.contains('.') {
        fail!(Query, "there is no table {name:?}");
    }
    let file = TableFile::open(name, lake.options())?;
    let schema = file.schema();
    LakeTable::new(Content::Ready(RowSource::File(name.to_owned(), Arc::new(file))), schema, Vec::new())
        .into_plan("file")
}

impl Request {
    /// `table` is the name of the second argument, which may be a table's name, a file or a query.
    pub fn of(snapshot: &Snapshot, args: &mut Arguments, table: &str, caller: &mut dyn Caller) -> LakeResult<Request> {
        let path = args.required("group")?.trim_matches('/').to_owned();
        let given = args.any(table)?;
        let rows = match given.table {
            Some(rows) => rows,
            None => table_named(&given.texts.join("|"), snapshot.lake(), caller)?,
        };
        let group = match snapshot.find_tensor(&path)? {
            Some(_) => GroupColumns::of_tensor(snapshot, &path)?,
            None => GroupColumns::of_group(snapshot, &path, args.list("variables").as_deref(), |_| false)?,
        };

        let reads = caller.reads();
        let mut reads = reads.lock();
        reads.note_functions(&rows);
        let describing = group.group.variables().filter(|variable| variable.describes_others());
        reads.names.extend(describing.map(|variable| variable.name().to_owned()));
        Ok(Request { snapshot: snapshot.clone(), path, group, rows })
    }

    /// The table. It has the dimensions that are not `replaced`, the places' `columns`, and the group's variables. With
    /// `interpolates`, the numbers that change along a replaced dimension are doubles.
    pub fn table(
        self,
        replaced: &[usize],
        columns: Vec<(Field, Origin)>,
        interpolates: bool,
        locate: Locate,
    ) -> LakeTable {
        let Request { snapshot, path, group, rows } = self;
        let kept = Vec::from_iter((0..group.dims.len()).filter(|dim| !replaced.contains(dim)));

        let mut all = Vec::new();
        for dim in kept.iter().map(|&dim| &group.dims[dim]) {
            all.push(match &dim.coordinate {
                Some(coordinate) => {
                    (Field::new(&dim.name, label_type(coordinate), true), Origin::stored(Role::Label, coordinate))
                }
                None => {
                    (Field::new(&dim.name, DataType::Int64, true), Origin { is_bare: true, ..Origin::of(Role::Index) })
                }
            });
        }
        let mut dims_of_columns = vec![Vec::new(); columns.len()];
        all.extend(columns);
        let first_variable = all.len();
        for (stored, dims) in &group.variables {
            let is_sampled = dims.iter().any(|dim| replaced.contains(dim));
            let is_double = interpolates && is_sampled && stored.value_type().is_numeric();
            let data_type = if is_double { DataType::Float64 } else { stored.value_type().clone() };
            let origin = Origin { is_masked: true, ..Origin::stored(Role::Value, stored).with_same_units() };
            all.push((Field::new(split_name(stored.tensor().name()).1, data_type, true), origin));
            dims_of_columns.push(dims.iter().filter_map(|dim| kept.iter().position(|own| own == dim)).collect());
        }

        // The variables keep their names, and a column of the table that clashes with one gets a suffix.
        let (mut fields, origins): (Vec<Field>, Vec<Origin>) = all.into_iter().unzip();
        let (others, variables) = fields.split_at_mut(first_variable);
        let taken = Vec::from_iter(variables.iter().map(|field| &field.name()[..]));
        let names = distinct_names(others.iter().map(|field| &field.name()[..]), &taken);
        for (field, name) in others.iter_mut().zip(names) {
            *field = field.clone().with_name(name).with_nullable(true);
        }

        let coordinates = kept.iter().map(|&dim| group.dims[dim].coordinate.clone()).collect();
        let schema = Arc::new(Schema::new(fields.clone()));
        let deferred = AtPlaces { lake: snapshot.lake().clone(), group, fields, rows, locate };
        let mut table = LakeTable::new(Content::Deferred(Arc::new(deferred)), schema, origins);
        table.subject = Subject::AtPlaces(Arc::new(Dimensions { path, coordinates, variables: dims_of_columns }));
        table
    }
}

/// The type in which SQL sees the labels of a coordinate.
pub(super) fn label_type(coordinate: &Stored) -> DataType {
    as_written(&arrow::array::new_empty_array(coordinate.value_type())).data_type().clone()
}

struct AtPlaces {
    lake: Lake,
    group: GroupColumns,
    fields: Vec<Field>,
    rows: LogicalPlan,
    locate: Locate,
}

#[async_trait]
impl Deferred for AtPlaces {
    fn scan_for(&self, _: &[Expr]) -> Result<Option<Scan>> {
        Ok(None)
    }

    async fn scan(&self, session: &dyn Session, _: &[Expr]) -> Result<Scan> {
        let first_rows = LogicalPlanBuilder::from(self.rows.clone()).limit(0, Some(MOST_ROWS + 1))?.build()?;
        let plan = session.create_physical_plan(&first_rows).await?;
        let schema = plan.schema();
        let batches = datafusion::physical_plan::collect(plan, session.task_ctx()).await?;
        let rows = arrow::compute::concat_batches(&schema, &batches)?;
        if rows.num_rows() > MOST_ROWS {
            return Err(external(Error::Limit(format!(
                "a table of points or regions may have at most {MOST_ROWS} rows"
            ))));
        }

        let scan = || {
            let mut places = (self.locate)(&rows)?;
            // Planning may have changed the type of a column, as from a decimal to a double.
            let fields = &self.fields[self.group.dims.len() - places.along.len()..];
            for (column, field) in places.columns.iter_mut().zip(fields) {
                *column = converted(column, field.data_type())?;
            }
            Scan::at_places_of(&self.lake, &self.group.dims, &self.group.variables, places, self.fields.clone())
        };
        scan().map_err(external)
    }

    fn rows_read(&self) -> Option<&LogicalPlan> {
        Some(&self.rows)
    }
}
