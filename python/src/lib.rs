//! `ndlake._native`: a thin layer over the Rust crates. The Python package builds the public API on it, and
//! `_native.pyi` there declares its types. Reports and attributes cross as JSON text.

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod batches;
mod buffer;
mod call;
mod claims;
mod coding;
mod convert;
mod credentials;
mod engines;
mod functions;
mod join;
mod lake;
mod snapshot;
mod sql;
mod tensor;
mod transaction;
mod values;

use pyo3::prelude::*;

/// Runs the command line, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| ndlake::run(arguments))
}

/// The place on disk that a location names; `None` for the URL of an object store.
#[pyfunction]
fn local_path(py: Python<'_>, location: &str) -> PyResult<Option<std::path::PathBuf>> {
    ndlake_core::local_path(location).map_err(|error| call::raise(py, error))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    ndlake_runtime::log::start_from_environment()
        .map_err(|error| pyo3::exceptions::PyValueError::new_err(error.to_string()))?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(local_path, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(values::join_texts, module)?)?;
    module.add_function(wrap_pyfunction!(values::split_texts, module)?)?;
    module.add_function(wrap_pyfunction!(values::typed_attribute, module)?)?;
    module.add_function(wrap_pyfunction!(values::shown_attributes, module)?)?;
    module.add_function(wrap_pyfunction!(coding::as_stored, module)?)?;
    module.add_function(wrap_pyfunction!(coding::pack, module)?)?;
    module.add_function(wrap_pyfunction!(engines::plan_read, module)?)?;
    module.add_function(wrap_pyfunction!(engines::plan_table_read, module)?)?;
    module.add_function(wrap_pyfunction!(engines::data_columns, module)?)?;
    module.add_function(wrap_pyfunction!(engines::plan_write, module)?)?;
    module.add_function(wrap_pyfunction!(engines::decode_chunk, module)?)?;
    module.add_function(wrap_pyfunction!(engines::answer, module)?)?;
    module.add_function(wrap_pyfunction!(functions::check_function, module)?)?;
    module.add("FUNCTION", ndlake_engines::FUNCTION)?;
    module.add_class::<engines::Reading>()?;
    module.add_class::<engines::Writing>()?;
    module.add_class::<lake::Lake>()?;
    module.add_class::<snapshot::Snapshot>()?;
    module.add_class::<tensor::Tensor>()?;
    module.add_class::<transaction::Transaction>()
}
