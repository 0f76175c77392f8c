//! Appending a file's variables to those in the lake, without ever changing what a value means.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};

use ndlake_core::{
    Array, Cells, CfTime, DType, DenseSource, Error, Region, Result, Scalar, Selection, Source, SparseSource,
    TensorSpec, Transaction, WriteOptions, fail, slabs,
};

use crate::import::{Combine, ImportOptions};
use crate::input::InputTensor;
use crate::meaning::{check_meaning, expressed, instants, time_units, values};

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

/// Appends, unless the source lists cells that seem to be numbered for the whole tensor.
pub(crate) fn append(tx: &mut Transaction, name: &str, axis: usize, source: Source<'_>) -> Result<()> {
    if let (Source::Sparse(cells), None) = (source, source.shape())
        && axis < cells.rank()
    {
        let mut lowest = u64::MAX;
        let searched = cells.stream(&mut |cells| {
            lowest = cells.iter().fold(lowest, |lowest, (point, _)| lowest.min(point[axis]));
            if lowest == 0 { Err(Error::Interrupted) } else { Ok(()) }
        });
        if lowest != 0 {
            searched?;
        }
        if !matches!(lowest, 0 | u64::MAX) {
            fail!(
                Invalid,
                "its cells begin at index {lowest}, which an append counts from the tensor's end; to keep their indices, resize the tensor and write with --update, or else give --shape"
            );
        }
    }
    tx.append(name, axis, source)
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

    /// Overwrites the steps of `dim` whose labels the file has.
    pub fn overwrite(&mut self, tx: &mut Transaction, tensors: &[(String, &InputTensor)], dim: &str) -> Result<()> {
        let coordinate =
            tensors.iter().find(|(name, tensor)| name.rsplit('/').next() == Some(dim) && tensor.source().rank() == 1);
        let Some((coordinate, Source::Dense(given), own)) =
            coordinate.map(|(name, tensor)| (name, tensor.source(), &tensor.options))
        else {
            fail!(Invalid, "the file has no coordinate {dim:?}, to say where it belongs")
        };
        let (spec, stored) = (tx.spec(coordinate)?, Appender::committed(tx, coordinate)?);
        let (known, labels) = match (
            time_units(spec.dtype, Some(&spec.attributes)),
            time_units(given.dtype(), own.attributes.as_ref()),
        ) {
            (Some(ours), Some(theirs)) => (
                instants(&stored, &ours)?.into_iter().map(Scalar::Int).collect(),
                instants(given, &theirs)?.into_iter().map(Scalar::Int).collect(),
            ),
            _ => check_meaning(&spec, own, &[]).and_then(|()| Ok((values(&stored)?, values(given)?)))?,
        };
        let starts: Vec<usize> = (0..known.len()).filter(|&start| known[start..].starts_with(&labels)).collect();
        let [start] = starts[..] else {
            fail!(
                Invalid,
                "its labels of {dim:?} must be one run of the stored ones, and occur {} times; a new step is appended",
                starts.len()
            )
        };
        for (name, tensor) in tensors.iter().filter(|(name, _)| name != coordinate) {
            let (spec, source) = (tx.spec(name)?, tensor.source());
            let Some(axis) = spec.dims.iter().position(|name| name == dim) else {
                self.compare(tx, name, &spec, source, &tensor.options)
                    .map_err(|error| error.about(format_args!("tensor {name:?}")))?;
                continue;
            };
            let mut region = Region::whole(&spec.shape);
            (region.origin[axis], region.extent[axis]) = (start as u64, labels.len() as u64);
            check_meaning(&spec, &tensor.options, &[]).map_err(|error| error.about(format_args!("tensor {name:?}")))?;
            tx.assign(name, &Selection::of_region(&region), source)?;
        }
        Ok(())
    }

    fn begin(&mut self, name: &str, source: Source<'_>, own: &WriteOptions, grows: bool) -> Result<()> {
        match (source, time_units(source.dtype(), own.attributes.as_ref())) {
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
        let (Source::Dense(added), Some(theirs), Some(ours), 1) = (
            source,
            time_units(source.dtype(), own.attributes.as_ref()),
            time_units(stored.dtype, Some(&stored.attributes)),
            source.rank(),
        ) else {
            return check_meaning(stored, own, &[]).and_then(|()| append(tx, name, axis, source));
        };
        check_meaning(stored, own, &["units", "calendar", "_FillValue"])?;
        let mut all = self.times.remove(name).map_or_else(|| instants(&Appender::committed(tx, name)?, &ours), Ok)?;
        let new = instants(added, &theirs)?;
        if new.iter().any(|time| all.contains(time)) {
            warnings.push(format!("{name:?} repeats a time that it already has"));
        } else if all.is_sorted() && all.last().zip(new.first()).is_some_and(|(last, next)| next < last) {
            warnings.push(format!("{name:?} is out of order now, since the new times are earlier than its last"));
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
