//! `ndlake._native`: a thin layer over the Rust crates. The Python package gives it its shape.

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod call;
mod convert;
mod lake;
mod sql;
mod tensor;
mod transaction;

use pyo3::prelude::*;

/// Runs the command line, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| ndlake::run(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("MEANING", [&ndlake_core::CF_PACKING[..], &ndlake_core::CF_UNITS].concat())?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_class::<lake::Lake>()?;
    module.add_class::<lake::Snapshot>()?;
    module.add_class::<tensor::Tensor>()?;
    module.add_class::<transaction::Transaction>()
}
