//! What stored values mean: their packing, their units and the times that they stand for.

use ndlake_core::{
    Array, Attributes, CfTime, DType, DenseSource, Region, Result, Scalar, TensorSpec, WriteOptions, fail,
};

/// Attributes that say how to read the stored values.
const MEANING: [&str; 7] =
    ["scale_factor", "add_offset", "units", "calendar", "_FillValue", "missing_value", "_Unsigned"];

/// Refuses cells whose dimensions, packing, units or missing values differ from the stored ones.
pub(crate) fn check_meaning(stored: &TensorSpec, own: &WriteOptions, except: &[&str]) -> Result<()> {
    if let Some(dims) = own.dims.as_ref().filter(|dims| !stored.dims.is_empty() && **dims != stored.dims) {
        fail!(Invalid, "its dimensions are {dims:?} in the file but {:?} in the lake", stored.dims);
    }
    let Some(attributes) = &own.attributes else { return Ok(()) };
    // NaN stands for a missing value whether or not an attribute says so.
    let show = |attributes: &Attributes, key| {
        attributes.get(key).filter(|value| *value != "NaN").map_or("absent".to_owned(), |value| {
            value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string())
        })
    };
    match MEANING
        .into_iter()
        .find(|key| !except.contains(key) && show(attributes, *key) != show(&stored.attributes, *key))
    {
        Some(key) => fail!(
            Invalid,
            "the attribute {key} is {} in the file but {} in the lake, so the same values would mean something else",
            show(attributes, key),
            show(&stored.attributes, key)
        ),
        None => Ok(()),
    }
}

/// The units of a time axis, whether its attributes give them or its dtype does.
pub(crate) fn time_units(dtype: DType, attributes: Option<&Attributes>) -> Option<CfTime> {
    let DType::DateTime64(unit) = dtype else { return CfTime::of(attributes?) };
    let known = ["D", "h", "m", "s", "ms", "us", "ns"].iter().position(|base| *base == unit.to_string())?;
    CfTime::of(
        &[("units".to_owned(), format!("{} since 1970-01-01", CfTime::UNITS[known].0).into())].into_iter().collect(),
    )
}

pub(crate) fn values(source: &dyn DenseSource) -> Result<Vec<Scalar>> {
    let cells = source.read(&Region::whole(source.shape()))?.into_bytes()?;
    Ok(cells.chunks_exact(source.dtype().size()).map(|cell| source.dtype().decode(cell)).collect())
}

pub(crate) fn instants(source: &dyn DenseSource, units: &CfTime) -> Result<Vec<i128>> {
    let times = values(source)?.into_iter().map(|value| units.instant(value));
    times.collect::<Option<_>>().map_or_else(|| fail!(Invalid, "a time is not a finite number"), Ok)
}

/// The times as values of `dtype` in `units`, if those hold them exactly.
pub(crate) fn expressed(times: &[i128], units: &CfTime, dtype: DType) -> Option<Array<'static>> {
    let mut cells = Vec::new();
    for &time in times {
        let (span, unit) = (time - units.epoch_nanos, i128::from(units.unit_nanos));
        dtype
            .encode(
                if span % unit == 0 { Scalar::Int(span / unit) } else { Scalar::Float(span as f64 / unit as f64) },
                &mut cells,
            )
            .ok()?;
        units.instant(dtype.decode(&cells[cells.len() - dtype.size()..])).filter(|&back| back == time)?;
    }
    Array::new(dtype, &[times.len() as u64], cells).ok()
}
