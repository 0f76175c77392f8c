//! Running a query, and handing its rows to any Arrow library.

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

use crate::call::{committing, released};
use crate::convert::Memory;

const STREAM: &std::ffi::CStr = c"arrow_array_stream";

#[pyclass(frozen)]
pub struct QueryResult(SchemaRef, Vec<RecordBatch>);

impl FromPyObject<'_, '_> for QueryResult {
    type Error = PyErr;

    /// From anything that gives a stream of Arrow batches.
    fn extract(object: pyo3::Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let capsule = object.call_method0("__arrow_c_stream__")?.cast_into::<PyCapsule>()?;
        // SAFETY: by the protocol, a capsule of this name holds such a stream, which its consumer may take.
        let reader =
            unsafe { ArrowArrayStreamReader::from_raw(capsule.pointer_checked(Some(STREAM))?.as_ptr().cast()) };
        let rows = reader.and_then(|reader| Ok(QueryResult(reader.schema(), reader.collect::<Result<_, _>>()?)));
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
        // The protocol lets a producer ignore the wish.
        drop(requested_schema);
        let batches = RecordBatchIterator::new(self.1.clone().into_iter().map(Ok), self.0.clone());
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(batches)), STREAM)
    }
}

/// A statement with all that it names.
#[derive(FromPyObject)]
pub struct Request {
    text: String,
    /// One row, with a column for each.
    parameters: Option<QueryResult>,
    files: Vec<(String, String)>,
    tables: Vec<(String, QueryResult)>,
}

#[pyclass(frozen)]
pub struct Query {
    lake: Lake,
    session: Arc<Session>,
    text: String,
    parameters: Parameters,
}

impl Query {
    /// Without `at`, only the lake's options count.
    pub fn new(lake: &Lake, views: Views, at: Option<At>, request: Request) -> Result<Self> {
        let session = match at {
            Some(at) => Session::for_query(lake, at, &request.text)?,
            None => Session::without_lake(lake.options())?,
        };
        Query::on(session.with_views(views), lake, request)
    }

    pub fn in_transaction(transaction: &SharedTransaction, views: Views, request: Request) -> Result<Self> {
        let session = Session::in_transaction(transaction)?;
        let lake = session.lake();
        Query::on(session.with_views(views), &lake, request)
    }

    fn on(session: Session, lake: &Lake, request: Request) -> Result<Self> {
        let mut parameters = Parameters::new();
        request.files.iter().try_for_each(|(name, location)| session.add_file(name, location))?;
        request.tables.into_iter().try_for_each(|(name, rows)| session.add_table(&name, rows.0, rows.1))?;
        for row in request.parameters.iter().flat_map(|rows| &rows.1) {
            for (field, column) in row.schema_ref().fields().iter().zip(row.columns()) {
                parameters.insert(field.name().clone(), ScalarValue::try_from_array(column, 0).map_err(lake_error)?);
            }
        }
        Ok(Query { lake: lake.clone(), session: session.into(), text: request.text, parameters })
    }

    fn planned(&self) -> impl Future<Output = Result<DataFrame>> + use<> {
        let session = self.session.clone();
        let text = self.text.clone();
        let parameters = self.parameters.clone();
        async move { session.sql_with(&text, &parameters).await.map_err(lake_error) }
    }

    pub fn rows(&self) -> Result<QueryResult> {
        let planned = self.planned();
        ndlake_datafusion::run(async move {
            let stream = planned.await?.execute_stream().await.map_err(lake_error)?;
            Ok(QueryResult(stream.schema(), stream.try_collect().await.map_err(lake_error)?))
        })
    }
}

#[pymethods]
impl Query {
    fn table(&self, py: Python<'_>) -> PyResult<QueryResult> {
        committing(py, &self.lake, || self.rows())
    }

    /// The dtype, the shape and the cells.
    fn array(&self, py: Python<'_>) -> PyResult<(String, Vec<u64>, Memory)> {
        let planned = self.planned();
        let array = committing(py, &self.lake, || {
            ndlake_datafusion::run(async { ndlake_datafusion::to_array(planned.await?).await })
        })?;
        Ok((array.dtype.to_string(), array.shape, array.cells.into()))
    }

    /// Its first item has no rows, and gives the schema.
    fn batches(&self) -> Batches {
        let (sender, receiver) = mpsc::sync_channel(2);
        let is_dropped = Arc::new(AtomicBool::new(false));
        let planned = self.planned();
        let endings = sender.clone();
        let must_stop = is_dropped.clone();
        let rows = async move {
            let mut stream = planned.await?.execute_stream().await.map_err(lake_error)?;
            let schema = stream.schema();
            let mut batches = Vec::new();
            while tokio::task::block_in_place(|| sender.send(Ok(Some(QueryResult(schema.clone(), batches))))).is_ok()
                && let Some(batch) = stream.try_next().await.map_err(lake_error)?
            {
                batches = vec![batch];
            }
            Ok(())
        };
        std::thread::spawn(move || {
            let ended = ndlake_core::with_interrupt(move || must_stop.load(Relaxed), || ndlake_datafusion::run(rows));
            // A closed channel means that nobody reads any more.
            endings.send(ended.map(|()| None)).ok();
        });
        Batches { receiver: Mutex::new(receiver), ending: OnceLock::new(), is_dropped }
    }
}

/// A query that runs on a thread of its own, just ahead of its reader.
#[pyclass(frozen)]
pub struct Batches {
    /// Only `None` ends the rows. A channel that closes without it has lost some.
    receiver: Mutex<mpsc::Receiver<Result<Option<QueryResult>>>>,
    ending: OnceLock<Result<()>>,
    is_dropped: Arc<AtomicBool>,
}

impl Drop for Batches {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
    }
}

#[pymethods]
impl Batches {
    fn next(&self, py: Python<'_>) -> PyResult<Option<QueryResult>> {
        released(py, || {
            loop {
                if let Some(ending) = self.ending.get() {
                    return ending.clone().map(|()| None);
                }
                let receiver = self.receiver.lock().unwrap_or_else(PoisonError::into_inner);
                let ending = match receiver.recv_timeout(Duration::from_millis(20)) {
                    Ok(Ok(Some(rows))) => return Ok(Some(rows)),
                    Ok(last) => last.map(drop),
                    Err(mpsc::RecvTimeoutError::Disconnected) => {
                        Err(Error::Unsupported("the query's thread has ended before its last row".into()))
                    }
                    Err(mpsc::RecvTimeoutError::Timeout) => {
                        // The check takes the GIL, which a thread that waits for this lock must not hold up.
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
