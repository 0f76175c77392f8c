//! The native side of `ndlake.spark` and `ndlake.decoder`. Plans cross as bytes, so that Python can send them to tasks.
//!
//! A *selector* is a Python function that runs a query in Spark. It takes the columns, the condition, the order and the
//! limit, and returns Arrow rows.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::RecordBatch;
use ndlake_core::internal::{Engine, Select, check_table, open_through};
use ndlake_core::{Error, Options, Result};
use ndlake_engines::{Decoder, Frame, Planned, Queried, Settings, TensorRow, from_bytes, to_bytes};
use pyo3::prelude::*;

use crate::batches::{Batches, QueryResult};
use crate::call::{committing_json, raise, released};
use crate::convert::When;
use crate::lake::Lake;
use crate::snapshot::Snapshot;

struct Selector {
    select: Py<PyAny>,
    /// The exception from `select`. It is raised again in place of the error that stands for it in the library.
    raised: Mutex<Option<PyErr>>,
}

impl Selector {
    fn new(select: Py<PyAny>) -> Self {
        Selector { select, raised: Mutex::new(None) }
    }

    fn own_error_or(&self, other: PyErr) -> PyErr {
        self.raised.lock().unwrap_or_else(PoisonError::into_inner).take().unwrap_or(other)
    }
}

impl Engine for Selector {
    fn select(&self, query: &Select) -> Result<Vec<RecordBatch>> {
        let arguments = (&query.columns, &query.condition, &query.order, query.limit);
        let rows = Python::attach(|py| self.select.call1(py, arguments)?.extract::<QueryResult>(py));
        rows.map(|rows| rows.batches).map_err(|raised| {
            let error = Error::Invalid(raised.to_string());
            *self.raised.lock().unwrap_or_else(PoisonError::into_inner) = Some(raised);
            error
        })
    }
}

/// The Python tuple `(reading, condition, plan, tasks)`. The last three are those of [`ndlake_engines::Excerpts`].
type TableRead = (Vec<u8>, String, QueryResult, u64);

/// A table that Spark reads: its name, its columns, its properties, and whether its rows stay as they are.
#[derive(FromPyObject)]
pub struct Table(String, Vec<String>, BTreeMap<String, String>, bool);

/// Plans the read of `name` from a lake that tasks open themselves. Returns the reading and its parts.
#[pyfunction]
pub fn plan_read(
    py: Python<'_>,
    snapshot: &Snapshot,
    name: &str,
    settings: BTreeMap<String, String>,
) -> PyResult<(Vec<u8>, Vec<Vec<u8>>)> {
    released(py, || {
        let reading = ndlake_engines::Reading::new(&snapshot.0, name, &Settings(settings))?;
        let parts = reading.parts(&snapshot.0)?.iter().map(to_bytes).collect::<Result<_>>()?;
        Ok((to_bytes(&reading)?, parts))
    })
}

/// Plans the read of `name` from a table whose rows only Spark can read.
#[pyfunction]
pub fn plan_table_read(
    py: Python<'_>,
    table: Table,
    select: Py<PyAny>,
    when: When,
    name: &str,
    settings: BTreeMap<String, String>,
) -> PyResult<TableRead> {
    let Table(table, columns, properties, is_fixed) = table;
    let selector = Arc::new(Selector::new(select));
    let plan = || {
        check_table(&table, &columns, &properties)?;
        let snapshot = open_through(&table, selector.clone(), Options::default())?.at(when.at()?)?;
        let reading = ndlake_engines::Reading::new(&snapshot, name, &Settings(settings))?;
        let excerpts = reading.excerpts(&snapshot, is_fixed)?;
        Ok((to_bytes(&reading)?, excerpts.condition, QueryResult::of(excerpts.plan), excerpts.tasks))
    };
    released(py, plan).map_err(|error| selector.own_error_or(error))
}

/// The names of the columns that a data row has.
#[pyfunction]
pub fn data_columns() -> Vec<String> {
    ndlake_core::internal::data_schema().fields().iter().map(|field| field.name().clone()).collect()
}

/// A planned read, in a task.
#[pyclass(frozen)]
pub struct Reading(Arc<ndlake_engines::Reading>);

#[pymethods]
impl Reading {
    #[new]
    fn new(py: Python<'_>, reading: &[u8]) -> PyResult<Self> {
        released(py, || Ok(Reading(Arc::new(from_bytes(reading)?))))
    }

    /// A table without rows that has the result's columns.
    fn empty(&self) -> QueryResult {
        QueryResult::of(RecordBatch::new_empty(self.0.schema()))
    }

    fn run(&self, snapshot: &Snapshot, part: Vec<u8>) -> Batches {
        let reading = self.0.clone();
        let snapshot = snapshot.0.clone();
        Batches::of(move |sink| reading.run(&snapshot, &from_bytes(&part)?, &mut |batch| sink(QueryResult::of(batch))))
    }

    fn run_excerpt(&self, excerpt: Vec<u8>, rows: QueryResult) -> Batches {
        let reading = self.0.clone();
        Batches::of(move |sink| reading.run_excerpt(&excerpt, rows.batches, &mut |batch| sink(QueryResult::of(batch))))
    }
}

/// The Python tuple `(version, writing, labels)`: either the JSON of the version that has the idempotency key already,
/// or a writing and the table of labels for each of its keys.
type PlannedWrite = (Option<String>, Vec<u8>, Vec<Option<QueryResult>>);

/// Plans the write of a frame that has the columns of `empty`. Without `select`, nobody can query the frame.
#[pyfunction]
pub fn plan_write(
    py: Python<'_>,
    lake: &Lake,
    name: &str,
    empty: QueryResult,
    settings: BTreeMap<String, String>,
    overwrites: bool,
    select: Option<Py<PyAny>>,
) -> PyResult<PlannedWrite> {
    let selector = select.map(Selector::new);
    let plan = || {
        let queried = selector.as_ref().map(|selector| Queried(selector));
        let frame = queried.as_ref().map(|queried| queried as &dyn Frame);
        Ok(
            match ndlake_engines::Writing::plan(
                &lake.lake,
                name,
                &empty.schema,
                &Settings(settings),
                overwrites,
                frame,
            )? {
                Planned::Committed(version) => (Some(serde_json::json!(version).to_string()), Vec::new(), Vec::new()),
                Planned::Ready(writing, labels) => {
                    (None, to_bytes(&writing)?, labels.into_iter().map(|steps| steps.map(QueryResult::of)).collect())
                }
            },
        )
    };
    released(py, plan).map_err(|error| selector.iter().fold(error, |error, selector| selector.own_error_or(error)))
}

/// A planned write. Its methods are those of [`ndlake_engines::Writing`].
#[pyclass(frozen)]
pub struct Writing(ndlake_engines::Writing);

#[pymethods]
impl Writing {
    #[new]
    fn new(py: Python<'_>, writing: &[u8]) -> PyResult<Self> {
        released(py, || from_bytes(writing).map(Writing))
    }

    fn columns(&self) -> (Vec<usize>, Vec<usize>) {
        self.0.columns()
    }

    fn units(&self) -> Option<Vec<u64>> {
        self.0.units().map(<[u64]>::to_vec)
    }

    fn sorting(&self) -> Vec<u64> {
        self.0.sorting()
    }

    fn row_bytes(&self) -> u64 {
        self.0.row_bytes()
    }

    /// Runs one task on an iterator of Arrow batches, and returns its report.
    fn run(&self, py: Python<'_>, lake: &Lake, batches: Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
        let mut task = released(py, || ndlake_engines::Task::new(&lake.lake, self.0.clone()))?;
        let mut push_all = || {
            for rows in batches.try_iter()? {
                let rows: QueryResult = rows?.extract()?;
                released(py, || rows.batches.iter().try_for_each(|batch| task.push(batch)))?;
            }
            Ok(())
        };
        let pushed: PyResult<()> = push_all();

        // A task that has failed deletes its files, which must not happen with the GIL held.
        let has_failed = pushed.is_err();
        let report = released(py, move || if has_failed { Ok(Vec::new()) } else { task.finish() });
        pushed.and(report)
    }

    fn commit(&self, py: Python<'_>, lake: &Lake, reports: Vec<Vec<u8>>) -> PyResult<String> {
        committing_json(py, &lake.lake, || self.0.commit(&lake.lake, &reports))
    }
}

/// The fields of a tensor's entry in the catalog.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Entry {
    dtype: String,
    shape: Vec<u64>,
    fill: Vec<u8>,
    dims: Vec<String>,
    layout: String,
    grid: Vec<u64>,
    codec: String,
}

#[pyfunction]
pub fn decode_chunk(py: Python<'_>, entry: Entry, origin: Vec<u64>, rows: QueryResult) -> PyResult<QueryResult> {
    let Entry { dtype, shape, fill, dims, layout, grid, codec } = entry;
    let decoder =
        Decoder::new(&TensorRow { dtype, fill, layout, grid, codec }, shape).map_err(|error| raise(py, error))?;
    released(py, || decoder.cells(&dims, &origin, &rows.batches).map(QueryResult::of))
}

/// The pieces for one request of a view.
#[pyfunction]
pub fn answer(py: Python<'_>, request: &str) -> PyResult<Vec<String>> {
    released(py, || {
        let mut pieces = Vec::new();
        ndlake_engines::answer(request, &mut |piece| {
            pieces.push(piece);
            Ok(())
        })?;
        Ok(pieces)
    })
}
