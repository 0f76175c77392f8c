//! Time axes, which are converted to the stored units as they grow.

use std::collections::HashMap;

use ndlake_core::{
    Array, Attributes, CfTime, DType, DenseSource, Region, Result, Scalar, Source, TensorSpec, Transaction,
    WriteOptions, fail,
};

use super::append::append;
use super::committed;
use super::meaning::check_meaning;

/// The units of a time axis, whether its attributes give them or its dtype does.
pub(super) fn time_units(dtype: DType, attributes: Option<&Attributes>) -> Option<CfTime> {
    let DType::DateTime64(unit) = dtype else { return CfTime::of(attributes?) };
    let known = ["D", "h", "m", "s", "ms", "us", "ns"].iter().position(|base| *base == unit.to_string())?;
    CfTime::of(
        &[("units".to_owned(), format!("{} since 1970-01-01", CfTime::UNITS[known].0).into())].into_iter().collect(),
    )
}

pub(super) fn values(source: &dyn DenseSource) -> Result<Vec<Scalar>> {
    let cells = source.read(&Region::whole(source.shape()))?.into_bytes()?;
    Ok(cells.chunks_exact(source.dtype().size()).map(|cell| source.dtype().decode(cell)).collect())
}

pub(super) fn instants(source: &dyn DenseSource, units: &CfTime) -> Result<Vec<i128>> {
    let times = values(source)?.into_iter().map(|value| units.instant(value));
    times.collect::<Option<_>>().map_or_else(|| fail!(Invalid, "a time is not a finite number"), Ok)
}

/// The times as values of `dtype` in `units`, if those hold them exactly.
fn expressed(times: &[i128], units: &CfTime, dtype: DType) -> Option<Array<'static>> {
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

/// The instants of each time axis so far, by name.
#[derive(Default)]
pub(super) struct TimeAxes(HashMap<String, Vec<i128>>);

impl TimeAxes {
    /// Notes a variable that this transaction creates, if it is a time axis.
    pub fn begin(&mut self, name: &str, source: Source<'_>, own: &WriteOptions) {
        if let (Source::Dense(times), Some(units), 1) =
            (source, time_units(source.dtype(), own.attributes.as_ref()), source.rank())
        {
            self.0.extend(instants(times, &units).ok().map(|times| (name.to_owned(), times)))
        }
    }

    /// Appends to a stored variable: a time axis in the stored units, any other as it is.
    pub fn extend(
        &mut self,
        tx: &mut Transaction,
        name: &str,
        stored: &TensorSpec,
        axis: usize,
        (source, own): (Source<'_>, &WriteOptions),
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let (Source::Dense(added), Some(theirs), Some(ours), 1) = (
            source,
            time_units(source.dtype(), own.attributes.as_ref()),
            time_units(stored.dtype, Some(&stored.attributes)),
            source.rank(),
        ) else {
            return check_meaning(stored, own, &[]).and_then(|()| append(tx, name, axis, source));
        };
        check_meaning(stored, own, &["units", "calendar", "_FillValue"])?;
        let mut all = self.0.remove(name).map_or_else(|| instants(&committed(tx, name)?, &ours), Ok)?;
        let new = instants(added, &theirs)?;
        if new.iter().any(|time| all.contains(time)) {
            warnings.push(format!("{name:?} repeats a time that it already has"));
        } else if all.is_sorted() && all.last().zip(new.first()).is_some_and(|(last, next)| next < last) {
            warnings.push(format!("{name:?} is out of order now, since the new times are earlier than its last"));
        }
        all.extend(&new);
        let all = self.0.entry(name.to_owned()).or_insert(all);
        if theirs == ours && source.dtype() == stored.dtype {
            return tx.append(name, 0, source);
        }
        if let Some(converted) = expressed(&new, &ours, stored.dtype) {
            return tx.append(name, 0, &converted);
        }
        // The stored units are too coarse, so the whole axis is written in the coarsest that will do.
        let old = stored.attributes.get("units").and_then(|units| units.as_str()).unwrap_or_default();
        for (unit, _) in CfTime::UNITS {
            let (mut attributes, units) = (
                stored.attributes.clone(),
                format!("{unit} since {}", old.split_once(" since ").unwrap_or_default().1),
            );
            attributes.retain(|key, _| key != "_FillValue");
            attributes.insert("units".to_owned(), units.clone().into());
            if let Some(converted) = CfTime::of(&attributes).and_then(|finer| expressed(all, &finer, DType::Int64)) {
                warnings.push(format!(
                    "{name:?} is now int64 in {units:?}, since {} in {old:?} cannot hold the new times",
                    stored.dtype
                ));
                let mut options = WriteOptions::default();
                options.attributes = Some(attributes);
                return tx.write(name, &converted, &options);
            }
        }
        fail!(Invalid, "no time unit holds both the stored and the new times")
    }
}
