//! Runs a query, and hands its rows to any Arrow library through the Arrow PyCapsule protocol.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use arrow::array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::ffi_stream::{ArrowArrayStreamReader, FFI_ArrowArrayStream};
use futures::TryStreamExt;
use ndlake_core::{At, Error, Lake, Result};
use ndlake_datafusion::datafusion::common::ScalarValue;
use ndlake_datafusion::datafusion::dataframe::DataFrame;
use ndlake_datafusion::{Parameters, Session, SharedTransaction, Views, lake_error};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::buffer::Memory;
use crate::call::{committing, released};

/// The name that the protocol gives a capsule with a stream of batches.
const STREAM: &std::ffi::CStr = c"arrow_array_stream";

/// Rows in memory: the result of a query, or a table that Python gives to one.
#[pyclass(frozen)]
pub struct QueryResult {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
}

impl FromPyObject<'_, '_> for QueryResult {
    type Error = PyErr;

    /// Reads all the batches of any object that has `__arrow_c_stream__`.
    fn extract(object: pyo3::Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let capsule = object.call_method0("__arrow_c_stream__")?.cast_into::<PyCapsule>()?;
        // SAFETY: by the protocol, a capsule of this name holds such a stream, which its consumer may take.
        let reader =
            unsafe { ArrowArrayStreamReader::from_raw(capsule.pointer_checked(Some(STREAM))?.as_ptr().cast()) };
        let rows = reader.and_then(|reader| {
            let schema = reader.schema();
            Ok(QueryResult { schema, batches: reader.collect::<Result<_, _>>()? })
        });
        rows.map_err(|error| crate::call::raise(object.py(), Error::Invalid(error.to_string())))
    }
}

#[pymethods]
impl QueryResult {
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // The protocol lets a producer ignore the requested schema.
        drop(requested_schema);
        let batches = RecordBatchIterator::new(self.batches.clone().into_iter().map(Ok), self.schema.clone());
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(batches)), STREAM)
    }
}

/// A SQL statement, with the parameters and the outside tables that it uses.
#[derive(FromPyObject)]
pub struct Request {
    text: String,
    /// One row, with a column for each parameter.
    parameters: Option<QueryResult>,
    /// The name and the location of each file that is used as a table.
    files: Vec<(String, String)>,
    /// The name and the rows of each table from Python.
    tables: Vec<(String, QueryResult)>,
}

/// A statement that is ready to run. Each of its Python methods runs it anew.
#[pyclass(frozen)]
pub struct Query {
    lake: Lake,
    session: Arc<Session>,
    text: String,
    parameters: Parameters,
}

impl Query {
    /// A query on the version `at`. Without `at`, it uses the lake's options but sees none of its tensors.
    pub fn new(lake: &Lake, views: Views, at: Option<At>, request: Request) -> Result<Self> {
        let session = match at {
            Some(at) => Session::for_query(lake, at, &request.text)?,
            None => Session::without_lake(lake.options())?,
        };
        Query::in_session(session.with_views(views), lake, request)
    }

    pub fn in_transaction(transaction: &SharedTransaction, views: Views, request: Request) -> Result<Self> {
        let session = Session::in_transaction(transaction)?;
        let lake = session.lake();
        Query::in_session(session.with_views(views), &lake, request)
    }

    /// Adds the request's files and tables to the session, and reads its parameters.
    fn in_session(session: Session, lake: &Lake, request: Request) -> Result<Self> {
        for (name, location) in &request.files {
            session.add_file(name, location)?;
        }
        for (name, rows) in request.tables {
            session.add_table(&name, rows.schema, rows.batches)?;
        }

        let mut parameters = Parameters::new();
        for row in request.parameters.iter().flat_map(|rows| &rows.batches) {
            for (field, column) in row.schema_ref().fields().iter().zip(row.columns()) {
                parameters.insert(field.name().clone(), ScalarValue::try_from_array(column, 0).map_err(lake_error)?);
            }
        }
        Ok(Query { lake: lake.clone(), session: session.into(), text: request.text, parameters })
    }

    /// Plans the statement. The future borrows nothing, so that another thread can run it.
    fn planned(&self) -> impl Future<Output = Result<DataFrame>> + use<> {
        let session = self.session.clone();
        let text = self.text.clone();
        let parameters = self.parameters.clone();
        async move { session.sql_with(&text, &parameters).await.map_err(lake_error) }
    }

    /// Runs the query, and collects all its rows.
    pub fn rows(&self) -> Result<QueryResult> {
        let planned = self.planned();
        ndlake_datafusion::run(async move {
            let stream = planned.await?.execute_stream().await.map_err(lake_error)?;
            let schema = stream.schema();
            Ok(QueryResult { schema, batches: stream.try_collect().await.map_err(lake_error)? })
        })
    }
}

/// The Python tuple `(dtype, shape, cells)`.
type DenseResult = (String, Vec<u64>, Memory);

#[pymethods]
impl Query {
    fn table(&self, py: Python<'_>) -> PyResult<QueryResult> {
        committing(py, &self.lake, || self.rows())
    }

    /// Runs the query, and returns its result as a dense array.
    fn array(&self, py: Python<'_>) -> PyResult<DenseResult> {
        let planned = self.planned();
        let array = committing(py, &self.lake, || {
            ndlake_datafusion::run(async { ndlake_datafusion::to_array(planned.await?).await })
        })?;
        Ok((array.dtype.to_string(), array.shape, array.cells.into()))
    }

    /// Starts the query on another thread. The first item of the result has no rows, and gives the schema.
    fn batches(&self) -> Batches {
        let (sender, receiver) = mpsc::sync_channel(2);
        let is_dropped = Arc::new(AtomicBool::new(false));
        let planned = self.planned();
        let ending_sender = sender.clone();
        let must_stop = is_dropped.clone();
        let rows = async move {
            let mut stream = planned.await?.execute_stream().await.map_err(lake_error)?;
            let schema = stream.schema();
            let mut batches = Vec::new();
            loop {
                let item = QueryResult { schema: schema.clone(), batches };
                let has_reader = tokio::task::block_in_place(|| sender.send(Ok(Some(item)))).is_ok();
                if !has_reader {
                    break;
                }
                let Some(batch) = stream.try_next().await.map_err(lake_error)? else { break };
                batches = vec![batch];
            }
            Ok(())
        };

        std::thread::spawn(move || {
            let ended = ndlake_core::with_interrupt(move || must_stop.load(Relaxed), || ndlake_datafusion::run(rows));
            // A closed channel means that nobody reads any more.
            let _ = ending_sender.send(ended.map(|()| None));
        });
        Batches { receiver: Mutex::new(receiver), ending: OnceLock::new(), is_dropped }
    }
}

/// A query that runs on a thread of its own, just ahead of its reader.
#[pyclass(frozen)]
pub struct Batches {
    /// The query ends by sending `Ok(None)` or an error. If the channel closes without either, rows have been lost.
    receiver: Mutex<mpsc::Receiver<Result<Option<QueryResult>>>>,
    /// How the query ended, which every later call of `next` repeats.
    ending: OnceLock<Result<()>>,
    /// Tells the query's thread to stop.
    is_dropped: Arc<AtomicBool>,
}

impl Drop for Batches {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
    }
}

#[pymethods]
impl Batches {
    /// Waits for the next batch. Returns `None` after the last.
    fn next(&self, py: Python<'_>) -> PyResult<Option<QueryResult>> {
        released(py, || {
            loop {
                if let Some(ending) = self.ending.get() {
                    return ending.clone().map(|()| None);
                }
                let receiver = self.receiver.lock().unwrap_or_else(PoisonError::into_inner);
                let ending = match receiver.recv_timeout(Duration::from_millis(20)) {
                    Ok(Ok(Some(rows))) => return Ok(Some(rows)),
                    Ok(Ok(None)) => Ok(()),
                    Ok(Err(error)) => Err(error),
                    Err(mpsc::RecvTimeoutError::Disconnected) => {
                        Err(Error::Unsupported("the query's thread has ended before its last row".into()))
                    }
                    Err(mpsc::RecvTimeoutError::Timeout) => {
                        // The check waits for the GIL, so the lock is released first.
                        drop(receiver);
                        ndlake_core::check_interrupt()?;
                        continue;
                    }
                };
                self.ending.get_or_init(|| ending);
            }
        })
    }
}
