//! Calling the library without the GIL, with Ctrl-C and with Python's exceptions.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ndlake_core::{Class, Error, Lake, Result, Setting};
use pyo3::prelude::*;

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

pub fn raise(py: Python<'_>, error: Error) -> PyErr {
    if error.class() == Class::Interrupted {
        return pyo3::exceptions::PyKeyboardInterrupt::new_err(error.to_string());
    }
    let message = match error.setting().and_then(argument_for) {
        Some(argument) => format!("{error} (use {argument})"),
        None => error.to_string(),
    };
    let name = class_name(&error);
    let exception = py.import("ndlake.errors").and_then(|module| module.getattr(name)?.call1((message,)));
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
        let signal = Rc::new(RefCell::new(None));
        let checked = Cell::new(Instant::now());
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
    // A handler that ran later would replace the error.
    match (signal.or_else(|| py.check_signals().err()), result) {
        (None, result) => result.map_err(|error| raise(py, error)),
        (Some(signal), Ok(_) | Err(Error::Interrupted)) => Err(signal),
        // It may say that something was committed.
        (Some(signal), Err(error)) => Err(noted(py, signal, &error.to_string())),
    }
}

fn noted(py: Python<'_>, error: PyErr, note: &str) -> PyErr {
    error.value(py).call_method1("add_note", (note,)).err().unwrap_or(error)
}

/// [`released`] for a call that may commit. It passes on the lake's warnings, and if a signal comes too
/// late to stop a commit, the exception says so.
pub fn committing<T: Send>(py: Python<'_>, lake: &Lake, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let before = lake.stats().commits;
    let is_ours = |error: &PyErr| {
        py.import("ndlake.errors")
            .and_then(|module| module.getattr("Error"))
            .is_ok_and(|class| error.is_instance(py, &class))
    };
    match released(py, work).and_then(|value| pass_on_warnings(py, lake).map(|()| value)) {
        Err(error) if lake.stats().commits > before && !is_ours(&error) => {
            Err(noted(py, error, "a change had been committed by then, which the log shows"))
        }
        result => result,
    }
}

/// They go to the log, since a filter can turn a warning into an exception, and the call has succeeded.
fn pass_on_warnings(py: Python<'_>, lake: &Lake) -> PyResult<()> {
    lake.take_warnings().into_iter().try_for_each(|warning| {
        py.import("logging")?.call_method1("getLogger", ("ndlake",))?.call_method1("warning", ("%s", warning)).map(drop)
    })
}

/// For destructors. Dropping a lake's last handle waits for its background work, and must not hold the GIL then.
pub fn settle(lake: &Lake) {
    if lake.is_last_handle() {
        Python::try_attach(|py| {
            py.detach(|| lake.settle());
            // There is no caller to tell that logging has failed too.
            let raised = PyErr::take(py);
            pass_on_warnings(py, lake).ok();
            raised.into_iter().for_each(|error| error.restore(py));
        });
    }
}

fn to_json<T: serde::Serialize>(report: T) -> String {
    serde_json::json!(report).to_string()
}

/// [`released`] for a report, which Python parses.
pub fn json<T: serde::Serialize>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<String> {
    released(py, || work().map(to_json))
}

/// [`committing`] for a report.
pub fn committing_json<T: serde::Serialize>(
    py: Python<'_>,
    lake: &Lake,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<String> {
    committing(py, lake, || work().map(to_json))
}
