//! Running a query, and handing its rows to any Arrow library.

use arrow::array::{RecordBatch, RecordBatchIterator};
use arrow::datatypes::SchemaRef;
use arrow::ffi_stream::FFI_ArrowArrayStream;
use futures::TryStreamExt;
use ndlake_core::{At, Lake, Result};
use ndlake_datafusion::{Session, lake_error};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

#[pyclass(frozen)]
pub struct QueryResult(SchemaRef, Vec<RecordBatch>);

pub fn run(lake: &Lake, at: At, query: &str) -> Result<QueryResult> {
    let (session, query) = (Session::at(lake, at)?, query.to_owned());
    let rows = async move {
        let stream = session.sql(&query).await?.execute_stream().await?;
        Ok(QueryResult(stream.schema(), stream.try_collect().await?))
    };
    ndlake_datafusion::run(async { rows.await.map_err(lake_error) })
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
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(batches)), c"arrow_array_stream")
    }
}
