//! Writing one tensor of a file, as a whole tensor or as a part of one.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_core::{Result, Source, TensorSpec, Transaction, WriteOptions, fail, split_name};
use ndlake_dataset::internal::check_storage;
use ndlake_dataset::{Group, IfStored, NewVariable};

use crate::source::input::{Input, InputTensor, join};

/// Where a file's cells go.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    /// The cells create or replace the tensor.
    Whole,
    /// The cells replace the box that begins at these coordinates.
    At(Vec<u64>),
    /// The cells go at the end of the dimension with this name or number, or create the tensor.
    Append(String),
    /// The listed cells are set, and all others stay.
    Cells,
    /// The cells are added to the stored ones, or create the tensor.
    Add,
}

impl Input {
    /// [`InputTensor::write`] for one of the file's tensors. Where the file and the lake both have a coordinate for an axis,
    /// the cells are put in the order of the lake's. Returns the warnings.
    pub fn write(
        &self,
        tensor: &InputTensor,
        tx: &mut Transaction,
        name: &str,
        place: &Destination,
        options: &WriteOptions,
    ) -> Result<Vec<String>> {
        let named = self.tensors.iter().filter_map(|other| Some(other.as_described(other.name.clone()?)));
        let mut named = BTreeMap::from_iter(named.map(|variable| (variable.name.clone(), variable)));
        let file = Group::described(named.iter().map(|(name, new)| (name.clone(), new.spec())))?;

        let mut coordinates = Vec::new();
        if let Some(own) = tensor.name.as_ref().and_then(|own| file.get(own)) {
            for (axis, dimension) in own.dimensions().iter().enumerate() {
                let coordinate = file.coordinate_of(own, axis).filter(|coordinate| coordinate.name() != own.name());
                let Some(mut labels) = coordinate.and_then(|coordinate| named.remove(coordinate.name())) else {
                    continue;
                };
                // The coordinate is not written. It gets the name that the lake's would have, so that their labels are
                // compared.
                labels.name = join(split_name(name).0, dimension.name());
                labels.if_stored = IfStored::Refer;
                if labels.name != name {
                    coordinates.push(labels);
                }
            }
        }
        tx.as_one(|tx| tensor.write_beside(coordinates, tx, name, place, options))
    }
}

impl InputTensor {
    /// Writes the tensor to `tx` under `name`. The attributes of `options` are added to its own.
    pub fn write(&self, tx: &mut Transaction, name: &str, place: &Destination, options: &WriteOptions) -> Result<()> {
        tx.as_one(|tx| self.write_beside(Vec::new(), tx, name, place, options))?;
        Ok(())
    }

    /// Writes the tensor, whose axes the file's `coordinates` label, and returns the warnings.
    fn write_beside(
        &self,
        coordinates: Vec<NewVariable<'_>>,
        tx: &mut Transaction,
        name: &str,
        place: &Destination,
        options: &WriteOptions,
    ) -> Result<Vec<String>> {
        let creates = matches!(place, Destination::Append(_) | Destination::Add) && tx.find(name)?.is_none();
        let shaped = self.shaped(options.shape.as_deref());
        let mut variables = coordinates;
        if *place == Destination::Whole || creates {
            let mut whole = self.as_asked(tx, name, options)?;
            whole.if_stored = IfStored::Force;
            variables.push(whole);
            return Ok(ndlake_dataset::write(tx, &variables, &BTreeSet::new())?.warnings);
        }

        let mut part = self.as_described(name.to_owned());
        part.source = shaped.as_ref().map_or(self.source(), |cells| Source::Sparse(cells));
        part.added_attributes = options.attributes.clone().unwrap_or_default();
        check_part(name, &tx.spec(name)?, part.source, place, options)?;
        variables.push(part);

        let joined = match place {
            Destination::At(origin) => ndlake_dataset::write_at(tx, &variables, origin),
            Destination::Append(dim) => ndlake_dataset::append(tx, &variables, dim, false),
            Destination::Add => ndlake_dataset::add(tx, &variables, true),
            _ => ndlake_dataset::set_cells(tx, &variables),
        }?;
        if let Some(dims) = &options.dims {
            tx.set_dims(name, dims.clone())?;
        }
        Ok(joined.warnings)
    }
}

/// Refuses options that would have no effect on a part of a tensor.
fn check_part(
    name: &str,
    spec: &TensorSpec,
    part: Source<'_>,
    place: &Destination,
    options: &WriteOptions,
) -> Result<()> {
    check_storage(name, spec, options)?;
    let own_shape =
        if matches!(place, Destination::Cells | Destination::Add) { Some(spec.shape.clone()) } else { part.shape() };
    if let Some(shape) = options.shape.as_ref().filter(|&shape| Some(shape) != own_shape.as_ref()) {
        fail!(Mismatch, "the shape {shape:?} does not fit this part of {name:?}; leave it out, or resize the tensor");
    }
    Ok(())
}
