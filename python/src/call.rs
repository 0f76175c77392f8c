//! Calling the library without the GIL, with Ctrl-C and with Python's exceptions.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ndlake_core::{Error, Result};
use pyo3::prelude::*;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pub fn raise(py: Python<'_>, error: Error) -> PyErr {
    let name = match &error {
        Error::OutOfRange(_) => "OutOfRangeError",
        Error::UnknownTensor { .. } | Error::UnknownVersion(_) | Error::Expired(_) | Error::NotALake { .. } => {
            "NotFoundError"
        }
        Error::Conflict(_) | Error::Stale(_) => "ConflictError",
        Error::Damaged(_) => "DamagedError",
        Error::Storage { .. } => "StorageError",
        Error::OutcomeUnknown(_) => "OutcomeUnknownError",
        _ => "InvalidError",
    };
    let exception = py.import("ndlake.errors").and_then(|module| module.getattr(name)?.call1((error.to_string(),)));
    let described = exception.and_then(|exception| {
        if let Error::Conflict(conflicts) = error {
            let place = |conflict: ndlake_core::Conflict| {
                (conflict.tensor, conflict.region.map(|region| (region.origin, region.extent)))
            };
            exception.setattr("conflicts", conflicts.into_iter().map(place).collect::<Vec<_>>())?;
        }
        Ok(exception)
    });
    described.map_or_else(|failure| failure, PyErr::from_value)
}

/// Runs `work` with the GIL released, taking it briefly now and then to run signal handlers.
pub fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let (result, signal) = py.detach(|| {
        let (signal, checked) = (Rc::new(RefCell::new(None)), Cell::new(Instant::now()));
        let raised = signal.clone();
        let stop = move || {
            if raised.borrow().is_none() && checked.get().elapsed() > SIGNAL_INTERVAL {
                checked.set(Instant::now());
                raised.replace(Python::attach(|py| py.check_signals()).err());
            }
            raised.borrow().is_some()
        };
        (ndlake_core::with_interrupt(stop, work), signal.take())
    });
    signal.map_or_else(|| result.map_err(|error| raise(py, error)), Err)
}

/// [`released`] for a report, which Python parses.
pub fn json<T: serde::Serialize>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<String> {
    released(py, || work().map(|report| serde_json::json!(report).to_string()))
}
