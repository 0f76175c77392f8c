//! Runs a query.

use std::sync::Arc;

use futures::TryStreamExt;
use ndlake_core::{At, Lake, Result};
use ndlake_datafusion::datafusion::common::ScalarValue;
use ndlake_datafusion::datafusion::dataframe::DataFrame;
use ndlake_datafusion::{Parameters, Session, SharedTransaction, Views, lake_error};
use pyo3::prelude::*;

use crate::batches::{Batches, QueryResult};
use crate::buffer::Memory;
use crate::call::committing;
use crate::functions::PythonFunction;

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
    /// The functions from Python, with their names.
    functions: Vec<(String, PythonFunction)>,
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

    /// Adds the request's files, tables and functions to the session, and reads its parameters.
    fn in_session(session: Session, lake: &Lake, request: Request) -> Result<Self> {
        for (name, location) in &request.files {
            session.add_file(name, location)?;
        }
        for (name, rows) in request.tables {
            session.add_table(&name, rows.schema, rows.batches)?;
        }
        for (name, function) in request.functions {
            session.add_function(&name, Arc::new(function))?;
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
        let planned = self.planned();
        Batches::of(move |sink| {
            ndlake_datafusion::run(async move {
                let mut stream = planned.await?.execute_stream().await.map_err(lake_error)?;
                let schema = stream.schema();
                let mut batches = Vec::new();
                loop {
                    let item = QueryResult { schema: schema.clone(), batches };
                    tokio::task::block_in_place(|| sink(item))?;
                    let Some(batch) = stream.try_next().await.map_err(lake_error)? else { return Ok(()) };
                    batches = vec![batch];
                }
            })
        })
    }
}
