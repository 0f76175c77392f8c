//! Calls the library from Python: releases the GIL, lets Ctrl-C stop the call, and turns errors into exceptions.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ndlake_core::{Class, Error, Lake, Result, Setting};
use pyo3::prelude::*;

/// How often a running call lets Python's signal handlers run.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// How Python spells a setting that an error recommends, if it has that setting.
fn argument_for(setting: Setting) -> Option<&'static str> {
    Some(match setting {
        Setting::AllowLinks => "allow_links=[PREFIX]",
        Setting::Copied => "copied=True",
        Setting::Materialize => "compact(materialize=True)",
        Setting::Prefix => "prefix=",
        Setting::Combine => "append= or stack=",
        Setting::Coordinates => "coordinates=True or False",
        _ => return None,
    })
}

/// The name of the class in `ndlake.errors` that stands for an error.
fn class_name(error: &Error) -> &'static str {
    match error.class() {
        Class::OutOfRange => "OutOfRangeError",
        Class::NotFound => "NotFoundError",
        Class::Conflict => "ConflictError",
        Class::Damaged => "DamagedError",
        Class::Storage => "StorageError",
        Class::OutcomeUnknown => "OutcomeUnknownError",
        _ => match error {
            Error::BadFile(_) => "BadFileError",
            Error::Mismatch(_) => "MismatchError",
            Error::Exists(_) => "ExistsError",
            Error::Query(_) => "QueryError",
            _ => "InvalidError",
        },
    }
}

/// The Python exception for an error. Its message names the argument that would avoid the error, if there is one.
pub fn raise(py: Python<'_>, error: Error) -> PyErr {
    if error.class() == Class::Interrupted {
        return pyo3::exceptions::PyKeyboardInterrupt::new_err(error.to_string());
    }
    let message = match error.setting().and_then(argument_for) {
        Some(argument) => format!("{error} (use {argument})"),
        None => error.to_string(),
    };
    match new_exception(py, error, message) {
        Ok(exception) => PyErr::from_value(exception),
        Err(failure) => failure,
    }
}

/// Makes an instance of the error's class. For a conflict, its `conflicts` lists the tensors and regions concerned.
fn new_exception(py: Python<'_>, error: Error, message: String) -> PyResult<Bound<'_, PyAny>> {
    let exception = py.import("ndlake.errors")?.getattr(class_name(&error))?.call1((message,))?;
    if let Error::Conflict(conflicts) = error {
        let place = |conflict: ndlake_core::Conflict| {
            (conflict.tensor, conflict.region.map(|region| (region.origin, region.extent)))
        };
        exception.setattr("conflicts", conflicts.into_iter().map(place).collect::<Vec<_>>())?;
    }
    Ok(exception)
}

/// Runs `work` with the GIL released, taking it briefly now and then to run signal handlers.
pub fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let (result, signal) = py.detach(|| {
        // The exception that a signal handler has raised, such as `KeyboardInterrupt`.
        let signal = Rc::new(RefCell::new(None));
        let last_check = Cell::new(Instant::now());
        let raised = signal.clone();
        let must_stop = move || {
            if raised.borrow().is_none() && last_check.get().elapsed() > SIGNAL_INTERVAL {
                last_check.set(Instant::now());
                raised.replace(Python::attach(|py| py.check_signals()).err());
            }
            raised.borrow().is_some()
        };
        let result = ndlake_core::with_interrupt(must_stop, work);
        (result, signal.take())
    });

    // Run any pending handler now. If Python ran it later, its exception would replace the error of the call.
    match (signal.or_else(|| py.check_signals().err()), result) {
        (None, result) => result.map_err(|error| raise(py, error)),
        (Some(signal), Ok(_) | Err(Error::Interrupted)) => Err(signal),
        // The error must not be lost, since it may say that something was committed.
        (Some(signal), Err(error)) => Err(with_note(py, signal, &error.to_string())),
    }
}

/// Adds a note to an exception, which Python prints below its message.
fn with_note(py: Python<'_>, error: PyErr, note: &str) -> PyErr {
    error.value(py).call_method1("add_note", (note,)).err().unwrap_or(error)
}

/// Like [`released`], for a call that may commit. It logs the lake's warnings. If a signal comes too late to stop a
/// commit, the exception says so.
pub fn committing<T: Send>(py: Python<'_>, lake: &Lake, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let commits_before = lake.stats().commits;
    let is_ndlake_error = |error: &PyErr| {
        py.import("ndlake.errors")
            .and_then(|module| module.getattr("Error"))
            .is_ok_and(|class| error.is_instance(py, &class))
    };
    match released(py, work).and_then(|value| log_warnings(py, lake).map(|()| value)) {
        Err(error) if lake.stats().commits > commits_before && !is_ndlake_error(&error) => {
            Err(with_note(py, error, "a change had been committed by then, which the log shows"))
        }
        result => result,
    }
}

/// Sends the lake's warnings to Python's `logging`. They are not given to `warnings.warn`, since a filter could then
/// make a call that has succeeded raise an exception.
fn log_warnings(py: Python<'_>, lake: &Lake) -> PyResult<()> {
    for warning in lake.take_warnings() {
        let logger = py.import("logging")?.call_method1("getLogger", ("ndlake",))?;
        logger.call_method1("warning", ("%s", warning))?;
    }
    Ok(())
}

/// For destructors: if `lake` is the last handle, waits for its background work without the GIL. Dropping the handle
/// would wait too, but with the GIL held.
pub fn settle(lake: &Lake) {
    if lake.is_last_handle() {
        Python::try_attach(|py| {
            py.detach(|| lake.settle());

            // A destructor may run while an exception is being raised, which is set aside during the logging.
            let raised = PyErr::take(py);
            // There is no caller to tell if logging fails.
            let _ = log_warnings(py, lake);
            if let Some(error) = raised {
                error.restore(py);
            }
        });
    }
}

fn to_json<T: serde::Serialize>(report: T) -> String {
    serde_json::json!(report).to_string()
}

/// Like [`released`], but returns the result as JSON text for Python to parse.
pub fn json<T: serde::Serialize>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<String> {
    released(py, || work().map(to_json))
}

/// Like [`committing`], but returns the result as JSON text.
pub fn committing_json<T: serde::Serialize>(
    py: Python<'_>,
    lake: &Lake,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<String> {
    committing(py, lake, || work().map(to_json))
}
