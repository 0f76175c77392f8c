//! The CF decoder, for adapters that have decoded numbers to store.

use ndlake_core::{Attributes, DType, DenseSource, Result, TensorSpec};
use ndlake_dataset::Coding;
use pyo3::prelude::*;

use crate::call::released;
use crate::convert::{Data, Memory, attributes};

/// The name of a dtype, and the JSON of attributes.
type Described = (String, String);

fn parse((dtype, json): &Described) -> Result<(DType, Attributes)> {
    Ok((dtype.parse()?, attributes(json)?))
}

/// The JSON of the attributes that the decoded numbers `own` have once they are packed like the tensor `stored`, and
/// whether they must be packed for that. `None` if they are still packed. `earlier` is how they were packed before.
#[pyfunction]
pub fn as_stored(
    py: Python<'_>,
    stored: Described,
    own: Described,
    earlier: Option<Described>,
) -> PyResult<Option<(String, bool)>> {
    released(py, || {
        let (dtype, stored_attributes) = parse(&stored)?;
        let (own_dtype, own_attributes) = parse(&own)?;
        let mut spec = TensorSpec::new(dtype, Vec::new());
        spec.attributes = stored_attributes;
        let earlier = earlier.as_ref().map(parse).transpose()?;
        let Some(attributes) = ndlake_dataset::as_stored(&spec, &own_attributes, earlier) else { return Ok(None) };
        let coding = Coding::new(dtype, &attributes);
        // Dates are converted to the stored units, and only then to the stored dtype.
        let packs = !coding.is_date() && !coding.takes_as_they_are(own_dtype);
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
