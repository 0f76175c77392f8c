//! Back-filling: a file's steps replace the stored ones that have their labels.

use ndlake_core::{Region, Result, Scalar, Selection, Source, Transaction, fail};

use super::committed;
use super::meaning::check_meaning;
use super::repeated::Repeated;
use super::times::{instants, time_units, values};
use crate::InputTensor;

/// Overwrites the steps of `dim` whose labels the file has.
pub(crate) fn overwrite(tx: &mut Transaction, tensors: &[(String, &InputTensor)], dim: &str) -> Result<()> {
    let coordinate =
        tensors.iter().find(|(name, tensor)| name.rsplit('/').next() == Some(dim) && tensor.source().rank() == 1);
    let Some((coordinate, Source::Dense(given), own)) =
        coordinate.map(|(name, tensor)| (name, tensor.source(), &tensor.options))
    else {
        fail!(Invalid, "the file has no coordinate {dim:?}, to say where it belongs")
    };
    let (spec, stored) = (tx.spec(coordinate)?, committed(tx, coordinate)?);
    let (known, labels) =
        match (time_units(spec.dtype, Some(&spec.attributes)), time_units(given.dtype(), own.attributes.as_ref())) {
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
            Repeated::default()
                .check(tx, name, &spec, source, &tensor.options)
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
