//! Packing by the CF conventions, for adapters such as xarray's that have decoded numbers to store. To *pack* numbers
//! is to turn them into stored cells, by attributes such as `scale_factor`, `add_offset` and `_FillValue`.

use ndlake_core::{Attributes, DType, DenseSource, Result, TensorSpec};
use ndlake_dataset::Coding;
use pyo3::prelude::*;

use crate::buffer::{Data, Memory};
use crate::call::released;
use crate::convert::attributes;

/// The name of a variable's dtype, and its attributes as JSON.
type Described = (String, String);

fn parse(described: &Described) -> Result<(DType, Attributes)> {
    let (dtype, attributes_json) = described;
    Ok((dtype.parse()?, attributes(attributes_json)?))
}

/// Works out how to store decoded numbers, described by `own`, in the tensor described by `stored`. `earlier` describes
/// the numbers as they were before they were decoded.
///
/// Returns the attributes that they then have, as JSON, and whether they must go through [`pack`]. Returns `None` if
/// `own` shows that the numbers are still packed.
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

        let Some(attributes) = ndlake_dataset::internal::as_stored(&spec, &own_attributes, earlier) else {
            return Ok(None);
        };
        let coding = Coding::new(dtype, &attributes);
        // Dates are converted to the stored units, and only then to the stored dtype.
        let needs_packing = !coding.is_date() && !coding.takes_as_they_are(own_dtype);
        Ok(Some((serde_json::Value::Object(attributes).to_string(), needs_packing)))
    })
}

/// Packs numbers into cells of `dtype`, by the attributes in `json`. Integer cells without a scale take a fraction only
/// if `rounds` is true.
#[pyfunction]
pub fn pack(py: Python<'_>, numbers: Data, dtype: &str, json: &str, rounds: bool) -> PyResult<Memory> {
    released(py, || {
        let numbers = numbers.array()?;
        let coding = Coding::new(dtype.parse()?, &attributes(json)?);
        Ok(coding.pack(numbers.dtype(), &numbers.into_bytes()?, rounds)?.into())
    })
}
