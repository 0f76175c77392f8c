//! Converts text cells and typed attributes between Python's objects and the library's buffers.
//!
//! JSON has no dtypes, so the dtype of a *typed attribute* is recorded in a *note*: an extra key that users do not see.

use ndlake_core::{Attributes, DType, DenseSource, Error, TypedAttribute};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString};

use crate::buffer::{Borrowed, Data};
use crate::call::raise;
use crate::convert::attributes;

/// Encodes a list of `str` if `is_string`, and otherwise of `bytes`, as one buffer of text cells.
#[pyfunction]
pub fn join_texts(py: Python<'_>, items: Bound<'_, PyList>, is_string: bool) -> PyResult<Vec<u8>> {
    let dtype = if is_string { DType::String } else { DType::Bytes };
    let mut cells = Vec::new();
    for item in items {
        let text = if is_string {
            item.cast::<PyString>().ok().and_then(|text| text.to_str().ok()).map(str::as_bytes)
        } else {
            item.cast::<PyBytes>().ok().map(|text| text.as_bytes())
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
    let item = |text| {
        if is_string {
            PyString::new(py, &String::from_utf8_lossy(text)).into_any()
        } else {
            PyBytes::new(py, text).into_any()
        }
    };
    PyList::new(py, Vec::from_iter(DType::Bytes.texts(&cells).map(item)))
}

/// Encodes an array as the attribute `key`. Returns the JSON of attributes that hold it and the note of its dtype.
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

/// An attribute with a dtype, as the Python tuple `(key, dtype, shape, cells)`.
type TypedParts = (String, String, Vec<u64>, Vec<u8>);

/// Returns the JSON of the attributes without ndlake's own notes, and separately each attribute whose dtype those notes
/// record.
#[pyfunction]
pub fn shown_attributes(py: Python<'_>, json: &str) -> PyResult<(String, Vec<TypedParts>)> {
    let all = attributes(json).map_err(|error| raise(py, error))?;
    let typed_parts = |key: &String| {
        TypedAttribute::noted(&all, key).map(|typed| (key.clone(), typed.dtype.to_string(), typed.shape, typed.cells))
    };
    let shown = ndlake_core::without_notes(&all);
    let typed = shown.keys().filter_map(typed_parts).collect();
    Ok((serde_json::Value::Object(shown).to_string(), typed))
}
