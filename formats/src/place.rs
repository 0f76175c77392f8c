//! Writing one tensor of a file, as a whole tensor or as a part of one.

use ndlake_core::{
    Cells, DType, Layout, LayoutChoice, Result, Source, SparseSource, TensorSpec, Transaction, WriteOptions, fail,
    overlaid,
};

use ndlake_dataset::{append_cells, check_meaning};

use crate::input::InputTensor;
use crate::text::LABEL_KEYS;

/// Where a file's cells go.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    /// They create or replace the tensor.
    Whole,
    /// They replace the box that begins here.
    At(Vec<u64>),
    /// They go at the end of the dimension with this name or number, or create the tensor.
    Append(String),
    /// The listed cells are set, and all others stay.
    Cells,
    /// They are added to the stored ones, or create the tensor.
    Add,
}

impl InputTensor {
    /// Writes it to `tx` under `name`. The attributes of `options` are added to those that it has.
    pub fn write(&self, tx: &mut Transaction, name: &str, place: &Destination, options: &WriteOptions) -> Result<()> {
        tx.as_one(|tx| self.write_steps(tx, name, place, options))
    }

    /// The user's options, with the attributes that stay of the `old` tensor.
    fn over(&self, old: Option<&TensorSpec>, options: &WriteOptions, is_whole: bool) -> WriteOptions {
        let mut options = options.clone();
        let Some(old) = old else { return options };
        let replaces = is_whole && self.options.attributes.is_some();
        let mut kept = old.attributes_for(self.source().dtype());
        if replaces && self.has_only_labels {
            kept.retain(|key, _| !LABEL_KEYS.contains(&key.as_str()));
            options.attributes = Some(overlaid(kept, options.attributes.unwrap_or_default()));
        } else if !replaces {
            options.attributes = options.attributes.map(|given| overlaid(kept, given));
        }
        options
    }

    /// Its cells, in the shape that the user has given to a list of them.
    pub(crate) fn shaped<'a>(&'a self, shape: Option<&'a [u64]>) -> Option<Shaped<'a>> {
        match (self.source(), shape) {
            (Source::Sparse(cells), Some(shape)) if shape.len() == cells.rank() => Some(Shaped(cells, shape)),
            _ => None,
        }
    }

    fn write_steps(&self, tx: &mut Transaction, name: &str, place: &Destination, options: &WriteOptions) -> Result<()> {
        let old = tx.find(name)?;
        let shaped = self.shaped(options.shape.as_deref());
        let part = shaped.as_ref().map_or(self.source(), |cells| Source::Sparse(cells));
        let is_whole =
            *place == Destination::Whole || matches!(place, Destination::Append(_) | Destination::Add) && old.is_none();
        let options = self.over(old.as_ref(), options, is_whole);
        if is_whole {
            return tx.write(name, self.source(), &self.options_with(&options, old.is_none()));
        }
        let spec = tx.spec(name)?;
        check_storage(name, &spec, &options)?;
        let own_shape = if matches!(place, Destination::Cells | Destination::Add) {
            Some(spec.shape.clone())
        } else {
            part.shape()
        };
        if let Some(shape) = options.shape.as_ref().filter(|&shape| Some(shape) != own_shape.as_ref()) {
            fail!(
                Invalid,
                "the shape {shape:?} does not fit this part of {name:?}; leave it out, or resize the tensor"
            );
        }
        check_meaning(&spec, &self.options)?;
        match (place, part) {
            (Destination::At(origin), _) => tx.write_at(name, origin, part)?,
            (Destination::Append(dim), _) => {
                match spec.dim_names().iter().position(|known| known == dim).or(dim.parse().ok()) {
                    Some(axis) => append_cells(tx, name, axis, part)?,
                    None => fail!(Invalid, "{name:?} has no dimension {dim:?}"),
                }
            }
            (Destination::Add, _) => tx.add_cells(name, part)?,
            (_, Source::Sparse(cells)) => tx.set_cells(name, cells)?,
            _ => fail!(Invalid, "--update takes a list of cells, and this file is dense; use --at"),
        }
        options.dims.into_iter().try_for_each(|dims| tx.set_dims(name, dims))?;
        options.attributes.into_iter().try_for_each(|attributes| tx.set_attributes(name, attributes))
    }

    /// What to tell the user if a dense tensor has become a sparse one without being asked to.
    pub fn layout_note(&self, name: &str, stored: &TensorSpec) -> Option<String> {
        (matches!(self.source(), Source::Dense(_)) && stored.layout.is_sparse() && stored.layout_reason.is_some()).then(|| {
            format!("few cells of {name:?} are set, so it is stored sparse and SQL lists only those; --layout ftsf keeps it dense")
        })
    }
}

/// [`Destination::Whole`] for several tensors, side by side.
pub(crate) fn write_whole(tx: &mut Transaction, tensors: &[(String, &InputTensor)], user: &WriteOptions) -> Result<()> {
    for tensors in tensors.chunks(256) {
        let options = |(name, tensor): &(String, &InputTensor)| {
            let old = tx.find(name)?;
            // The file's chunks would keep it from being stored as deltas against a namesake.
            let has_namesake = match tensor.source() {
                Source::Dense(cells) => tx.namesake(name, cells.dtype(), cells.shape())?.is_some(),
                _ => false,
            };
            Ok(tensor.options_with(&tensor.over(old.as_ref(), user, true), old.is_none() && !has_namesake))
        };
        let options = tensors.iter().map(options).collect::<Result<Vec<_>>>()?;
        let all = tensors.iter().zip(&options).map(|((name, tensor), options)| (&name[..], tensor.source(), options));
        tx.write_all(&Vec::from_iter(all))?;
    }
    Ok(())
}

/// Refuses options for a part of a tensor that ask for another way of storing than the tensor has.
pub(crate) fn check_storage(name: &str, spec: &TensorSpec, options: &WriteOptions) -> Result<()> {
    let is_float = spec.dtype.component().kind() == ndlake_core::Kind::Float;
    let is_kept = [LayoutChoice::Auto, spec.layout.name().parse()?].contains(&options.layout)
        && options.chunks.as_deref().is_none_or(|chunks| Some(chunks) == spec.layout.chunks())
        && options.axis_order.clone().is_none_or(|order| spec.layout == Layout::Csf(order))
        && options.codec.is_none_or(|codec| codec == spec.codec)
        && options.tolerance.is_none_or(|tolerance| !is_float || tolerance == spec.tolerance.unwrap_or(0.0))
        && options.fill.as_ref().is_none_or(|fill| *fill == spec.fill);
    if !is_kept {
        fail!(
            Invalid,
            "writing a part of {name:?} cannot change its layout, chunks, codec, tolerance or fill value; rechunk it"
        );
    }
    Ok(())
}

/// A list of cells with the shape that the caller gives it.
pub(crate) struct Shaped<'a>(&'a dyn SparseSource, &'a [u64]);

impl SparseSource for Shaped<'_> {
    fn dtype(&self) -> DType {
        self.0.dtype()
    }

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn shape(&self) -> Option<Vec<u64>> {
        Some(self.1.to_vec())
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        self.0.stream(sink)
    }
}
