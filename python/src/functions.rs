//! A Python function as a function of SQL. Its arguments and its result cross as Arrow tables.

use std::cell::Cell;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_empty_array};
use arrow::datatypes::DataType;
use ndlake_core::{Error, Result};
use ndlake_datafusion::{BlockFunction, Session};
use pyo3::prelude::*;

use crate::batches::QueryResult;
use crate::call::released;

thread_local! {
    static IS_IN_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread runs a Python function for a query, which then must not wait for a lock that the query may hold.
pub fn is_in_function() -> bool {
    IS_IN_FUNCTION.get()
}

/// A `Function` of `_functions.py`. It is called with a table of the arguments, and gives a table of one column. For no
/// rows it gives the type alone.
#[derive(FromPyObject)]
#[pyo3(transparent)]
pub struct PythonFunction(Py<PyAny>);

impl BlockFunction for PythonFunction {
    fn result_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(self.call(&Vec::from_iter(arguments.iter().map(new_empty_array)))?.data_type().clone())
    }

    fn call(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let named = arguments.iter().enumerate().map(|(index, values)| (index.to_string(), values.clone(), true));
        let rows = RecordBatch::try_from_iter_with_nullable(named).map_err(Error::invalid)?;
        let call = |py: Python<'_>| {
            let result = self.0.call1(py, (QueryResult::of(rows),)).and_then(|table| table.extract::<QueryResult>(py));
            result.map_err(|error| Error::Query(error.value(py).to_string()))
        };
        let was_in_function = IS_IN_FUNCTION.replace(true);
        let outcome = Python::try_attach(call);
        IS_IN_FUNCTION.set(was_in_function);
        // A query that is read in batches may still run when the interpreter ends.
        let result = outcome.ok_or(Error::Interrupted)??;
        let batch = arrow::compute::concat_batches(&result.schema, &result.batches).map_err(Error::invalid)?;
        batch.columns().first().cloned().ok_or_else(|| Error::Query("the function gave no column".to_owned()))
    }
}

/// Raises if SQL cannot take a function under this name.
#[pyfunction]
pub fn check_function(py: Python<'_>, name: &str, function: PythonFunction) -> PyResult<()> {
    released(py, || Session::without_lake(&Default::default())?.add_function(name, Arc::new(function)))
}
