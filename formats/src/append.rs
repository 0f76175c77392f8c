//! Appending a file's variables to those in the lake, without ever changing what a value means.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};

use ndlake_core::{
    Array, Attributes, Cells, CfTime, DType, DenseSource, Region, Result, Scalar, Selection, Source, SparseSource,
    TensorSpec, Transaction, WriteOptions, fail, slabs,
};

use crate::import::{Combine, ImportOptions};
use crate::input::InputTensor;

/// Attributes that say how to read the stored values.
const MEANING: [&str; 7] =
    ["scale_factor", "add_offset", "units", "calendar", "_FillValue", "missing_value", "_Unsigned"];

/// A source with a new first axis of length 1.
struct Stacked<'a> {
    source: Source<'a>,
    shape: Vec<u64>,
}

impl DenseSource for Stacked<'_> {
    fn dtype(&self) -> DType {
        self.source.dtype()
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        let Source::Dense(source) = self.source else { fail!(Invalid, "a sparse source cannot be read by regions") };
        source
            .read(&Region { origin: region.origin[1..].to_vec(), extent: region.extent[1..].to_vec() })
            .map(Array::with_leading_axis)
    }
}

impl SparseSource for Stacked<'_> {
    fn dtype(&self) -> DType {
        self.source.dtype()
    }

    fn rank(&self) -> usize {
        self.source.rank() + 1
    }

    fn shape(&self) -> Option<Vec<u64>> {
        self.source.shape().map(|_| self.shape.clone())
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        self.source.stream(&[], &mut |cells| {
            let coords = cells.iter().flat_map(|(point, _)| std::iter::once(&0).chain(point)).copied().collect();
            sink(&Cells::from_parts(self.source.dtype(), self.source.rank() + 1, coords, cells.values().to_vec())?)
        })
    }
}

fn digest(source: Source<'_>) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    match source {
        Source::Dense(source) => slabs(source.shape(), 1 << 20)
            .try_for_each(|slab| source.read(&slab)?.into_bytes().map(|cells| hasher.write(&cells)))?,
        Source::Sparse(_) => fail!(Invalid, "a sparse tensor must have the dimension that is appended to"),
    }
    Ok(hasher.finish())
}

fn instants(source: &dyn DenseSource, units: &CfTime) -> Result<Vec<i128>> {
    let cells = source.read(&Region::whole(source.shape()))?.into_bytes()?;
    let instant = |cell| units.instant(source.dtype().decode(cell));
    cells
        .chunks_exact(source.dtype().size())
        .map(instant)
        .collect::<Option<_>>()
        .map_or_else(|| fail!(Invalid, "a time is not a finite number"), Ok)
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

#[derive(Default)]
pub(crate) struct Appender {
    /// Of the variables without the dimension, which every file must repeat.
    digests: HashMap<String, u64>,
    /// The time axes so far.
    times: HashMap<String, Vec<i128>>,
}

impl Appender {
    pub fn append(
        &mut self,
        tx: &mut Transaction,
        tensors: &[(String, &InputTensor)],
        dim: &str,
        options: &ImportOptions,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let (mut lengths, mut has_grown) = (HashMap::new(), false);
        for (name, tensor) in tensors {
            let stored = tx.find(name)?;
            let (mut own, mut source) = (tensor.options_with(&options.write, stored.is_none()), tensor.source());
            let stacked = Stacked { source, shape: [vec![1], source.shape().unwrap_or_default()].concat() };
            let is_coordinate =
                own.dims.as_ref().is_some_and(|dims| dims.len() == 1 && name.rsplit('/').next() == Some(&dims[0]));
            if matches!(options.combine, Combine::Stack(_)) && !is_coordinate {
                let dims =
                    own.dims.take().unwrap_or_else(|| (1..=source.rank()).map(|axis| format!("d{axis}")).collect());
                own.dims = Some(if dims.len() > source.rank() { dims } else { [vec![dim.to_owned()], dims].concat() });
                own.chunks = own
                    .chunks
                    .map(|chunks| if chunks.len() > source.rank() { chunks } else { [vec![1], chunks].concat() });
                source =
                    if matches!(source, Source::Dense(_)) { Source::Dense(&stacked) } else { Source::Sparse(&stacked) };
            }
            let dims = own.dims.clone().or(stored.as_ref().map(|stored| stored.dims.clone())).unwrap_or_default();
            let axis = dims.iter().position(|name| name == dim).or(dim
                .trim_start_matches('d')
                .parse()
                .ok()
                .filter(|&axis| axis < source.rank()));
            let result = match (&stored, axis) {
                (None, _) => self.begin(name, source, &own, axis.is_some()).and_then(|()| tx.write(name, source, &own)),
                (Some(stored), Some(axis)) => self.extend(tx, name, stored, axis, (source, &own), warnings),
                (Some(stored), None) => self.compare(tx, name, stored, source, &own),
            };
            result.map_err(|error| {
                if error.to_string().starts_with("tensor") {
                    error
                } else {
                    error.about(format_args!("tensor {name:?}"))
                }
            })?;
            has_grown |= axis.is_some();
            if let Some(axis) = axis.filter(|_| !dims.is_empty()) {
                lengths
                    .entry(name.rsplit_once('/').map_or("", |(group, _)| group))
                    .or_insert((name, tx.spec(name)?.shape[axis]));
            }
        }
        if !has_grown {
            fail!(Invalid, "no variable has the dimension {dim:?}; to join the files along a new one, use --stack");
        }
        // Every variable of a group must have got the same steps.
        for name in tx.names()?.into_iter().filter(|_| tensors[0].1.name.is_some()) {
            let Some((other, len)) = lengths.get(name.rsplit_once('/').map_or("", |(group, _)| group)) else {
                continue;
            };
            let spec = tx.spec(&name)?;
            if let Some(axis) = spec.dims.iter().position(|name| name == dim).filter(|&axis| spec.shape[axis] != *len) {
                fail!(
                    Invalid,
                    "{name:?} would have {} steps of {dim:?} and {other:?} {len}; every file must have all variables",
                    spec.shape[axis]
                );
            }
        }
        Ok(())
    }

    fn begin(&mut self, name: &str, source: Source<'_>, own: &WriteOptions, grows: bool) -> Result<()> {
        match (source, own.attributes.as_ref().and_then(CfTime::of)) {
            _ if !grows => drop(self.digests.insert(name.to_owned(), digest(source)?)),
            (Source::Dense(times), Some(units)) if source.rank() == 1 => {
                self.times.extend(instants(times, &units).ok().map(|times| (name.to_owned(), times)))
            }
            _ => {}
        }
        Ok(())
    }

    fn committed(tx: &Transaction, name: &str) -> Result<ndlake_core::Slice> {
        let Some(tensor) = tx.base().map(|base| base.tensor(name)).transpose()? else {
            fail!(Invalid, "it has uncommitted changes")
        };
        tensor.slice(Selection::all(tensor.shape()))
    }

    fn compare(
        &mut self,
        tx: &Transaction,
        name: &str,
        stored: &TensorSpec,
        source: Source<'_>,
        own: &WriteOptions,
    ) -> Result<()> {
        check_meaning(stored, own, &[])?;
        let known = self
            .digests
            .get(name)
            .copied()
            .map_or_else(|| digest(Source::Dense(&Appender::committed(tx, name)?)), Ok)?;
        self.digests.insert(name.to_owned(), known);
        if (source.dtype(), source.shape()) != (stored.dtype, Some(stored.shape.clone())) || digest(source)? != known {
            fail!(
                Invalid,
                "its values differ from the stored ones, so the file would be misaligned; reorder or regrid the file first"
            );
        }
        Ok(())
    }

    fn extend(
        &mut self,
        tx: &mut Transaction,
        name: &str,
        stored: &TensorSpec,
        axis: usize,
        (source, own): (Source<'_>, &WriteOptions),
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let (Source::Dense(added), Some(theirs), Some(ours), 1) =
            (source, own.attributes.as_ref().and_then(CfTime::of), CfTime::of(&stored.attributes), source.rank())
        else {
            return check_meaning(stored, own, &[]).and_then(|()| tx.append(name, axis, source));
        };
        check_meaning(stored, own, &["units", "calendar", "_FillValue"])?;
        let mut all = self.times.remove(name).map_or_else(|| instants(&Appender::committed(tx, name)?, &ours), Ok)?;
        let new = instants(added, &theirs)?;
        if new.iter().any(|time| all.contains(time)) {
            warnings.push(format!("{name:?} repeats a time that it already has"));
        }
        all.extend(&new);
        let all = self.times.entry(name.to_owned()).or_insert(all);
        if theirs == ours && source.dtype() == stored.dtype {
            return tx.append(name, 0, source);
        }
        if let Some(converted) = expressed(&new, &ours, stored.dtype) {
            return tx.append(name, 0, &converted);
        }
        // The stored units are too coarse, so the whole axis is written in the coarsest that will do.
        let old = stored.attributes["units"].as_str().unwrap_or_default();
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

/// Refuses cells whose dimensions, packing, units or missing values differ from the stored ones.
pub(crate) fn check_meaning(stored: &TensorSpec, own: &WriteOptions, except: &[&str]) -> Result<()> {
    if let Some(dims) = own.dims.as_ref().filter(|dims| !stored.dims.is_empty() && **dims != stored.dims) {
        fail!(Invalid, "its dimensions are {dims:?} in the file but {:?} in the lake", stored.dims);
    }
    let Some(attributes) = &own.attributes else { return Ok(()) };
    let show = |attributes: &Attributes, key| {
        attributes.get(key).map_or("absent".to_owned(), |value| {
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
