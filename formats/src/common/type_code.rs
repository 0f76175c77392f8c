//! NumPy's codes for dtypes, which Zarr and h5py use too.

use ndlake_core::{DType, Kind};

/// NumPy's code for a dtype, without the byte order; `None` for those that it lacks.
pub(crate) fn type_code(dtype: DType) -> Option<String> {
    let letter = match (dtype, dtype.kind()) {
        (DType::DateTime64(unit), _) => return Some(format!("M8[{unit}]")),
        (DType::TimeDelta64(unit), _) => return Some(format!("m8[{unit}]")),
        (DType::BFloat16, _) | (_, Kind::Text) => return None,
        (_, Kind::Float) if dtype.size() == 1 => return None,
        (_, Kind::Bool) => 'b',
        (_, Kind::Signed) => 'i',
        (_, Kind::Unsigned) => 'u',
        (_, Kind::Complex) => 'c',
        _ => 'f',
    };
    Some(format!("{letter}{}", dtype.size()))
}

/// The dtype for one of NumPy's codes, such as `<f4`. The byte order is ignored.
pub(crate) fn parse_descr(descr: &str) -> Option<DType> {
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    match code.split_at_checked(2) {
        Some(("M8", unit)) => format!("datetime64{unit}").parse().ok(),
        Some(("m8", unit)) => format!("timedelta64{unit}").parse().ok(),
        // TensorStore writes a name such as `bfloat16` in Zarr v2.
        _ if code.contains("float") => code.parse().ok(),
        _ => DType::PLAIN.iter().copied().find(|&dtype| type_code(dtype).as_deref() == Some(code)),
    }
}
