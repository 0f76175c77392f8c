//! A tensor or a group at one version, as a table of Spark.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use ndlake_compute::{Boxes, Expr, GroupTable, Scan, Stored};
use ndlake_core::{Error, Result, Snapshot, fail};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::connector::access::{Given, OF_READS, Pin, snapshot_at};
use crate::connector::names::is_table;
use crate::connector::schema::{fields_to_json, schema_of_json};
use crate::options::Settings;
use crate::read::{Form, PARTITION_BYTES, Reading};
use crate::types::{DIM_NOTE, ORDER_NOTE, column_names, spark_type};

/// How many tables the driver keeps open. Planning one query asks for its table several times.
const KEPT_TABLES: usize = 8;

/// Says which table is read.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::connector) struct Source {
    pub(super) given: Given,
    pub(super) pin: Pin,
    pub(super) name: String,
    /// Whether the table is the catalog's, which is that of ndlake's SQL. Otherwise it is what `read` gives.
    is_sql: bool,
    /// The columns that a stream began with, as Spark's JSON. A version may lack them, or have more.
    stream_schema: Option<serde_json::Value>,
}

/// An open table.
pub(in crate::connector) struct Table {
    /// The columns, in Spark's types.
    pub(super) schema: SchemaRef,
    /// How many of the first columns say where a row lies.
    pub(super) dims: usize,
    /// The names of the columns that Spark shows first, in that order.
    order: Vec<String>,
    /// The columns along a dimension that the rows do not run over, which no query may use.
    pub(super) foreign: Vec<usize>,
    /// The cells, with a column for each of `schema` unless there is a `reading`.
    pub(super) scan: Scan,
    /// The read and its snapshot, if the rows are vectors or chunks.
    pub(super) reading: Option<(Reading, Snapshot)>,
    pub(super) partition_bytes: Option<u64>,
}

impl Table {
    /// A table that begins with dimensions, each of which has labels or not. Its names are made distinct in any letter case.
    fn of_scan(scan: Scan, have_labels: Vec<bool>) -> Table {
        let own = scan.schema().fields();
        let dims = have_labels.len();
        let names = Vec::from_iter(own.iter().map(|field| &field.name()[..]));
        let field = |(column, name): (usize, String)| {
            let comment = |&has_labels| {
                if has_labels { "a dimension, by its labels" } else { "a dimension, by its indices from 0" }
            };
            let notes =
                have_labels.get(column).into_iter().flat_map(|own| [("comment", comment(own)), (DIM_NOTE, "true")]);
            let notes = notes.map(|(key, note)| (key.to_owned(), note.to_owned()));
            Field::new(name, spark_type(own[column].data_type()), true).with_metadata(notes.collect())
        };
        let fields = Vec::from_iter(column_names(&names[..dims], &names[dims..]).into_iter().enumerate().map(field));
        Table {
            schema: Arc::new(Schema::new(fields)),
            dims,
            order: Vec::new(),
            foreign: Vec::new(),
            scan,
            reading: None,
            partition_bytes: None,
        }
    }

    /// The columns as Spark's JSON, in the order in which it shows them.
    pub fn description(&self) -> Result<serde_json::Value> {
        let fields = self.schema.fields();
        let mut columns = Vec::from_iter(0..fields.len());
        columns.sort_by_key(|&column| {
            self.order.iter().position(|name| name == fields[column].name()).unwrap_or(usize::MAX)
        });
        fields_to_json(&columns.iter().map(|&column| fields[column].clone()).collect())
    }

    fn of_tensor(stored: Stored) -> Table {
        let shape = stored.tensor().shape().to_vec();
        Table::of_scan(Scan::of_tensor(stored, Boxes::all(&shape)), vec![false; shape.len()])
    }

    /// The table of a group, whose rows run over the dimensions of its largest variable.
    fn of_group(GroupTable { scan, coordinates, variables, .. }: GroupTable) -> Result<Table> {
        let rank = variables[0].1.len();
        let others = Vec::from_iter(rank..coordinates.len());
        let is_foreign = |variable: &usize| variables[*variable].1.iter().any(|&dim| dim >= rank);
        let foreign = (0..variables.len()).filter(is_foreign).map(|variable| coordinates.len() + variable);
        Ok(Table {
            foreign: others.iter().copied().chain(foreign).collect(),
            dims: rank,
            ..Table::of_scan(scan.without_axes(&others)?, coordinates.iter().map(Option::is_some).collect())
        })
    }

    fn open(snapshot: &Snapshot, name: &str, settings: &Settings, is_sql: bool) -> Result<Table> {
        let reading = Reading::new(snapshot, name, settings)?;
        let chosen = settings.names("variables").filter(|names| !names.is_empty());
        let group = || GroupTable::open(snapshot, name.trim_matches('/'), chosen.as_deref(), |_| false);
        let dims = reading.selection.axes().len();
        let mut table = match snapshot.find_tensor(name)? {
            Some(tensor) if is_sql => Table::of_tensor(Stored::values(tensor)),
            Some(tensor) => Table::of_tensor(Stored::new(tensor, reading.coding().clone())),
            None if is_sql => {
                let note = snapshot.group_attributes(name)?.get(ORDER_NOTE).cloned().unwrap_or_default();
                Table { order: serde_json::from_value(note).unwrap_or_default(), ..Table::of_group(group()?)? }
            }
            None => Table::of_scan(group()?.scan, vec![true; dims]),
        };

        let axes = reading.selection.axes()[..table.dims].to_vec();
        table.scan = table.scan.within(&ndlake_core::Selection::from_axes(axes));
        table.partition_bytes = settings.text("partitionbytes").map(|_| reading.partition_bytes);
        if !is_sql || reading.form != Form::Cells {
            table.schema = reading.schema();
        }
        if reading.form != Form::Cells {
            table.dims = usize::from(reading.form == Form::Vectors);
            table.foreign.clear();
            table.reading = Some((reading, snapshot.clone()));
        }
        Ok(table)
    }

    /// The decoded bytes that one task reads. One that aggregates takes more, since it makes no rows.
    pub(super) fn bytes_of_a_task(&self, aggregates: bool) -> u64 {
        self.partition_bytes.unwrap_or(if aggregates { 8 * PARTITION_BYTES } else { PARTITION_BYTES })
    }

    /// Gives the table the columns of a stream. A variable that this version lacks is NULL.
    fn conform(&mut self, wanted: Schema) -> Result<()> {
        let mut wanted = wanted.fields().to_vec();
        wanted.sort_by_key(|field| self.schema.index_of(field.name()).unwrap_or(usize::MAX));
        let mut columns = Vec::new();
        for field in &wanted {
            let own = self.schema.column_with_name(field.name()).filter(|(column, _)| !self.foreign.contains(column));
            columns.push(match own {
                Some((column, own)) if own.data_type() == field.data_type() => {
                    (self.scan.schema().field(column).clone(), Expr::Column(column))
                }
                None if columns.len() >= self.dims => (Field::clone(field), Expr::null(field.data_type())),
                _ => fail!(Mismatch, "the column {:?} is not as when the stream began; start it again", field.name()),
            });
        }
        if (0..self.dims).any(|dim| columns.get(dim).is_none_or(|(_, expr)| expr.as_column() != Some(dim))) {
            fail!(Mismatch, "the dimensions are not those that the stream began with; start it again");
        }
        self.scan = self.scan.clone().select(columns)?;
        self.schema = Arc::new(Schema::new(wanted));
        self.foreign.clear();
        Ok(())
    }
}

type Kept = ((Pin, String, Settings, bool), Arc<Table>);

/// The tables that were last opened, from the oldest on.
static KEPT: Mutex<VecDeque<Kept>> = Mutex::new(VecDeque::new());

impl Source {
    /// Whether the table exists at a version.
    pub(super) fn is_in(&self, snapshot: &Snapshot) -> Result<bool> {
        is_table(snapshot, self.name.trim_matches('/'))
    }

    /// Whether this is a batch of a stream whose table does not exist at its version.
    pub(super) fn is_stream_without_table(&self) -> Result<bool> {
        if self.stream_schema.is_none() {
            return Ok(false);
        }
        let snapshot = snapshot_at(&*self.pin.lake()?, self.pin.version)?;
        snapshot.map_or(Ok(true), |snapshot| Ok(!self.is_in(&snapshot)?))
    }

    fn open(&self, settings: &Settings) -> Result<Table> {
        let lake = self.pin.lake()?;
        // A lake without versions says by itself that it is none.
        let snapshot = snapshot_at(&lake, self.pin.version)?.map_or_else(|| lake.head(), Ok)?;
        let mut table = Table::open(&snapshot, &self.name, settings, self.is_sql)?;
        if table.reading.is_some() && (self.pin.since.is_some() || self.stream_schema.is_some()) {
            fail!(Unsupported, "changes and streams have a row for each cell, so leave out the option rows");
        }
        if let Some(wanted) = &self.stream_schema {
            let about = |error: Error| error.about(format_args!("{:?} at version {}", self.name, self.pin.version));
            table.conform(schema_of_json(wanted)?).map_err(about)?;
        }

        if let Some(old) = snapshot_at(&lake, self.pin.since.unwrap_or(0))?
            && self.is_in(&old)?
        {
            // The old table may lack the variables and the steps that the options name.
            let mut whole = settings.clone();
            whole.0.retain(|name, _| name != "slice");
            let old_table = Table::open(&old, &self.name, &whole, self.is_sql)
                .or_else(|_| Table::open(&old, &self.name, &Settings::default(), self.is_sql))?;
            table.scan = table.scan.changed_since(&old_table.scan)?;
        }
        Ok(table)
    }

    /// The table for planning alone. If its changes cannot be read, that fails only once they are, since a stream that
    /// goes on from its checkpoint no longer needs the version at which it once began.
    pub fn table_to_plan(&self) -> Result<Arc<Table>> {
        self.table().or_else(|error| match self.pin.since {
            Some(_) => Source { pin: Pin { since: None, ..self.pin.clone() }, ..self.clone() }.table().or(Err(error)),
            None => Err(error),
        })
    }

    /// Opens the table, or finds it among those that are kept.
    pub fn table(&self) -> Result<Arc<Table>> {
        let (_, settings) = self.given.sorted_out(OF_READS)?;
        if self.stream_schema.is_some() {
            return self.open(&settings).map(Arc::new);
        }
        let key = (self.pin.clone(), self.name.clone(), settings, self.is_sql);
        if let Some((_, table)) = KEPT.lock().iter().find(|(known, _)| *known == key) {
            return Ok(table.clone());
        }
        let table = Arc::new(self.open(&key.2)?);
        let mut kept = KEPT.lock();
        kept.push_back((key, table.clone()));
        if kept.len() > KEPT_TABLES {
            kept.pop_front();
        }
        Ok(table)
    }
}
