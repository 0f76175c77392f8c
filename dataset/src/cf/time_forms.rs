//! Other forms in which the same times can be stored. A *form* is a dtype with the attributes that give its unit.

use ndlake_core::{Attributes, DType, Kind};

use super::keys::{PACKING, RANGES, text};
use super::time::{NANOSECONDS, SECONDS, Time, UNITS, Unit, split_units};

/// The hidden attribute in which the xarray adapter keeps the units, calendar and dtype that times had in their file.
const XARRAY_NOTE: &str = "_ndlake:xarray";

/// NumPy's code of a unit. Units coarser than a second get that of seconds, since xarray has nothing coarser.
fn xarray_code(unit: &Unit) -> &'static str {
    if unit.nanos > SECONDS.nanos { SECONDS.code } else { unit.code }
}

/// The forms that could replace that of a variable of times, with units no coarser than its own. The coarsest comes
/// first.
pub(crate) fn finer_forms(dtype: DType, attributes: &Attributes) -> Vec<(DType, Attributes)> {
    let Some(time) = Time::of_dtype(dtype).or(Time::of_attributes(attributes)) else { return Vec::new() };
    let form = |unit: &Unit| {
        let mut attributes = attributes.clone();
        if dtype.kind() == Kind::Time {
            let kind = if time.calendar.is_some() { "datetime64" } else { "timedelta64" };
            return Some((format!("{kind}[{}]", xarray_code(unit)).parse().ok()?, attributes));
        }
        let units = match split_units(text(&attributes, "units")?) {
            Some((_, epoch)) => format!("{} since {epoch}", unit.name),
            None => unit.name.to_owned(),
        };
        attributes.insert("units".to_owned(), units.into());
        attributes.retain(|key, _| !PACKING.iter().chain(&RANGES).any(|stale| stale == key));
        if time.calendar.is_none() && unit.nanos < SECONDS.nanos && attributes.contains_key("dtype") {
            attributes.insert("dtype".to_owned(), "timedelta64[ns]".into());
        }
        Some((DType::Int64, attributes))
    };
    UNITS.iter().filter(|unit| unit.nanos <= time.unit_nanos).filter_map(form).collect()
}

/// The dtypes and further attributes with which NetCDF could hold a tensor of NumPy's times, the best first:
/// those that its file had, and then whole numbers of ever finer units.
pub fn forms_for_a_file(dtype: DType, attributes: &Attributes) -> Vec<(DType, Attributes)> {
    let Some(time) = Time::of_dtype(dtype) else { return Vec::new() };
    let form = |stored: DType, units: String, calendar: Option<&str>| {
        let (key, value) = match time.calendar {
            Some(_) => ("calendar", calendar.unwrap_or("proleptic_gregorian").to_owned()),
            // xarray recognises durations by this attribute.
            None => {
                let own = UNITS.iter().find(|unit| time.unit_nanos % unit.nanos == 0).unwrap_or(&NANOSECONDS);
                ("dtype", format!("timedelta64[{}]", xarray_code(own)))
            }
        };
        (stored, Attributes::from_iter([("units".to_owned(), units.into()), (key.to_owned(), value.into())]))
    };
    let mut forms = Vec::new();
    if let Some(note) = attributes.get(XARRAY_NOTE).and_then(|note| note.as_object())
        && let Some(units) = text(note, "units")
    {
        let noted = text(note, "dtype").and_then(|name| name.parse().ok());
        let dtypes =
            noted.into_iter().chain([DType::Int64]).filter(|dtype| dtype.size() > 1 && dtype.kind() != Kind::Time);
        forms.extend(dtypes.map(|stored| form(stored, units.to_owned(), text(note, "calendar"))));
    }
    let since = if time.calendar.is_some() { " since 1970-01-01" } else { "" };
    forms.extend(UNITS.iter().map(|unit| form(DType::Int64, format!("{}{since}", unit.name), None)));
    forms
}
