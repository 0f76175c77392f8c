//! Rows that cross to and from any Arrow library through the Arrow PyCapsule protocol, all at once or as they are made.

use arrow::array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::ffi_stream::{ArrowArrayStreamReader, FFI_ArrowArrayStream};
use ndlake_core::{Error, Result};
use ndlake_runtime::ahead::{Ahead, Sink};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::call::released;

/// The name that the protocol gives a capsule with a stream of batches.
const STREAM: &std::ffi::CStr = c"arrow_array_stream";

/// Rows in memory: the result of a query, or a table that Python gives to one.
#[pyclass(frozen)]
pub struct QueryResult {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl QueryResult {
    pub fn of(batch: RecordBatch) -> Self {
        QueryResult { schema: batch.schema(), batches: vec![batch] }
    }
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

/// Work that makes rows on a thread of its own, just ahead of its reader.
#[pyclass(frozen)]
pub struct Batches(Ahead<QueryResult>);

impl Batches {
    /// Starts `work`.
    pub fn of(work: impl FnOnce(Sink<QueryResult>) -> Result<()> + Send + 'static) -> Batches {
        Batches(Ahead::of(work))
    }
}

#[pymethods]
impl Batches {
    /// Waits for the next batch. Returns `None` after the last.
    fn next(&self, py: Python<'_>) -> PyResult<Option<QueryResult>> {
        released(py, || self.0.next())
    }
}
