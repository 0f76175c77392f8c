//! The CF decoder, for adapters that have decoded numbers to store.

use ndlake_core::DenseSource;
use ndlake_dataset::Coding;
use pyo3::prelude::*;

use crate::call::released;
use crate::convert::{Data, Memory, attributes};

/// The JSON of the attributes that decoded numbers with `own` have once they are packed like a tensor of `dtype` with
/// `stored`, and whether they must be packed for that. `None` if they are still packed.
#[pyfunction]
pub fn as_stored(
    py: Python<'_>,
    dtype: &str,
    stored: &str,
    own: &str,
    own_dtype: &str,
) -> PyResult<Option<(String, bool)>> {
    released(py, || {
        let Some(attributes) = ndlake_dataset::as_stored(&attributes(stored)?, &attributes(own)?) else {
            return Ok(None);
        };
        let coding = Coding::new(dtype.parse()?, &attributes);
        // Dates are converted to the stored units, and only then to the stored dtype.
        let packs = !coding.is_date() && !coding.takes_as_they_are(own_dtype.parse()?);
        Ok(Some((serde_json::Value::Object(attributes).to_string(), packs)))
    })
}

/// The cells of `dtype` that stand for some numbers under these attributes.
#[pyfunction]
pub fn pack(py: Python<'_>, numbers: Data, dtype: &str, json: &str, rounds: bool) -> PyResult<Memory> {
    released(py, || {
        let numbers = numbers.array()?;
        let coding = Coding::new(dtype.parse()?, &attributes(json)?);
        Ok(coding.pack(numbers.dtype(), &numbers.into_bytes()?, rounds)?.into())
    })
}
