//! Text cells and typed attributes, between Python's objects and the library's buffers.

use ndlake_core::{Attributes, DType, DenseSource, Error, TypedAttribute};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString};

use crate::call::raise;
use crate::convert::{Borrowed, Data, attributes};

/// The cells of a list of `str`, or else of `bytes`.
#[pyfunction]
pub fn join_texts(py: Python<'_>, items: Bound<'_, PyList>, is_string: bool) -> PyResult<Vec<u8>> {
    let dtype = if is_string { DType::String } else { DType::Bytes };
    let mut cells = Vec::new();
    for item in items {
        let text = match is_string {
            true => item.cast::<PyString>().ok().and_then(|text| text.to_str().ok()).map(str::as_bytes),
            false => item.cast::<PyBytes>().ok().map(|text| text.as_bytes()),
        };
        let Some(text) = text else {
            let shown = String::from_iter(item.repr()?.to_string_lossy().chars().take(40));
            return Err(raise(
                py,
                Error::Invalid(format!("{shown} is no cell of {dtype}; replace what is missing, and convert the rest")),
            ));
        };
        dtype.push_text(text, &mut cells).map_err(|error| raise(py, error))?;
    }
    Ok(cells)
}

/// The inverse of [`join_texts`].
#[pyfunction]
pub fn split_texts<'py>(py: Python<'py>, cells: Borrowed, is_string: bool) -> PyResult<Bound<'py, PyList>> {
    let cells = cells.array(DType::UInt8).and_then(|array| array.into_bytes()).map_err(|error| raise(py, error))?;
    let item = |text| match is_string {
        true => PyString::new(py, &String::from_utf8_lossy(text)).into_any(),
        false => PyBytes::new(py, text).into_any(),
    };
    PyList::new(py, Vec::from_iter(DType::Bytes.texts(&cells).map(item)))
}

/// The JSON of attributes that have just this one.
#[pyfunction]
pub fn typed_attribute(py: Python<'_>, key: &str, data: Data) -> PyResult<String> {
    let array = data.array().map_err(|error| raise(py, error))?;
    let mut all = Attributes::new();
    let dtype = array.dtype();
    let shape = array.shape().to_vec();
    let cells = array.into_bytes().map_err(|error| raise(py, error))?.into_owned();
    TypedAttribute { dtype, shape, cells }.put(&mut all, key);
    Ok(serde_json::Value::Object(all).to_string())
}

/// An attribute's key, dtype, shape and cells.
type Noted = (String, String, Vec<u64>, Vec<u8>);

/// The JSON of the attributes as they are shown, and those among them whose dtype is noted.
#[pyfunction]
pub fn shown_attributes(py: Python<'_>, json: &str) -> PyResult<(String, Vec<Noted>)> {
    let all = attributes(json).map_err(|error| raise(py, error))?;
    let noted = |key: &String| {
        TypedAttribute::noted(&all, key).map(|typed| (key.clone(), typed.dtype.to_string(), typed.shape, typed.cells))
    };
    let shown = ndlake_core::without_notes(&all);
    let typed = shown.keys().filter_map(noted).collect();
    Ok((serde_json::Value::Object(shown).to_string(), typed))
}
