//! Appending a file's variables to those in the lake.

use std::collections::HashMap;

use ndlake_core::{Error, Result, Source, Transaction, fail};

use super::Combine;
use super::repeated::Repeated;
use super::stacked::Stacked;
use super::times::TimeAxes;
use crate::{ImportOptions, InputTensor};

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

/// Appends one file after another.
#[derive(Default)]
pub(crate) struct Appender {
    repeated: Repeated,
    times: TimeAxes,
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
            let stacked = Stacked::new(source);
            let is_coordinate =
                own.dims.as_ref().is_some_and(|dims| dims.len() == 1 && name.rsplit('/').next() == Some(&dims[0]));
            if matches!(options.combine, Combine::Stack(_)) && !is_coordinate {
                stacked.extend_options(&mut own, dim);
                source = stacked.source();
            }
            let dims = own.dims.clone().or(stored.as_ref().map(|stored| stored.dims.clone())).unwrap_or_default();
            let axis = dims.iter().position(|name| name == dim).or(dim
                .trim_start_matches('d')
                .parse()
                .ok()
                .filter(|&axis| axis < source.rank()));
            let result = match (&stored, axis) {
                (None, Some(_)) => {
                    self.times.begin(name, source, &own);
                    tx.write(name, source, &own)
                }
                (None, None) => self.repeated.begin(name, source).and_then(|()| tx.write(name, source, &own)),
                (Some(stored), Some(axis)) => self.times.extend(tx, name, stored, axis, (source, &own), warnings),
                (Some(stored), None) => self.repeated.check(tx, name, stored, source, &own),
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
}
