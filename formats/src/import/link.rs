//! Which tensors of a file are linked, and in what chunks.
//!
//! A *link* refers to cells that stay in the outside file. A *piece* is a box of cells that the file stores together,
//! such as one chunk of an HDF5 dataset. One chunk of the lake may link to several pieces, or to a part of one.

use std::collections::BTreeMap;

use ndlake_core::{
    Array, DType, DenseSource, Occupied, Piece, Region, Result, Source, Transaction, WriteOptions, fail,
};
use ndlake_dataset::{Combine, Role};

use super::place::Destination;
use crate::files::opener::Opener;
use crate::source::input::{Input, InputTensor, ReadOptions};

/// A tensor of fewer bytes is copied, since its cells take less room than links would.
const TINY_TENSOR: u64 = 4 << 10;
/// A tensor whose pieces have fewer bytes is copied, for the same reason.
const TINY_CHUNK: u64 = 64;
/// The size that a chunk of the lake aims at.
const CHUNK_BYTES: u64 = 1 << 20;
/// A compressed piece is cut only beyond this size, since reading any part of it decodes all of it.
const LARGE_CHUNK: u64 = 16 << 20;
/// The most pieces that one chunk links to.
const PIECES_IN_A_CHUNK: u64 = 256;

/// A source that offers no pieces to link to, so that its cells are copied.
struct Copied(Box<dyn DenseSource>);

impl DenseSource for Copied {
    fn dtype(&self) -> DType {
        self.0.dtype()
    }

    fn shape(&self) -> &[u64] {
        self.0.shape()
    }

    fn read(&self, region: &Region) -> Result<Array<'_>> {
        self.0.read(region)
    }

    fn occupied(&self) -> Option<Occupied> {
        self.0.occupied()
    }
}

/// The chunk shape for a tensor whose pieces are like `first`: several pieces if they are small, and a contiguous part
/// of one if they are large. No chunk is longer than `shape`, so that the next file begins a chunk of its own.
fn chunks_like(first: &Piece, shape: &[u64], cell_bytes: u64) -> Vec<u64> {
    let mut chunks = Region::of_chunk(&vec![0; shape.len()], &first.region.extent, shape).extent;
    let bytes = |chunks: &[u64]| Region::whole(chunks).volume().saturating_mul(cell_bytes);

    // Cut a large piece evenly, first along the axes with the longest strides.
    let mut axes = Vec::from_iter(0..shape.len());
    axes.sort_by_key(|&axis| std::cmp::Reverse(first.strides[axis]));
    let most = if first.filters.is_empty() { CHUNK_BYTES } else { LARGE_CHUNK };
    for axis in axes {
        let fitting = (most / (bytes(&chunks) / chunks[axis]).max(1)).max(1);
        chunks[axis] = chunks[axis].div_ceil(chunks[axis].div_ceil(fitting));
    }

    // Put small pieces together, first along the last axes. `room` is how many still fit into one chunk.
    let mut room =
        if 4 * bytes(&chunks) < CHUNK_BYTES { (CHUNK_BYTES / bytes(&chunks)).min(PIECES_IN_A_CHUNK) } else { 1 };
    for (chunk, &len) in chunks.iter_mut().zip(shape).rev() {
        let count = len.div_ceil(*chunk).min(room);
        *chunk = len.min(*chunk * count);
        room /= count;
    }
    chunks
}

impl InputTensor {
    /// Gives the tensor chunks that suit its links, or makes it one to copy if links are not wanted, not worth it, or
    /// not possible. The flag is false if the tensor is sparse, or if it should be linked and cannot be.
    pub(crate) fn for_linking(mut self, is_wanted: bool) -> Result<(Self, bool)> {
        let Source::Dense(source) = self.source() else { return Ok((self, false)) };
        let shape = source.shape();
        let cell_bytes = source.dtype().size() as u64;
        // A model's small files, such as its configuration, are always copied.
        let is_model_file = self.options.attributes.as_ref().is_some_and(crate::common::model::is_file);
        let is_wanted =
            is_wanted && !is_model_file && Region::whole(shape).volume().saturating_mul(cell_bytes) >= TINY_TENSOR;
        let pieces = if is_wanted { source.pieces(&Region::whole(&vec![1; shape.len()]))? } else { None };
        match pieces
            .iter()
            .flatten()
            .next()
            .filter(|first| first.region.volume().saturating_mul(cell_bytes) >= TINY_CHUNK)
        {
            Some(first) => {
                self.options.chunks = Some(chunks_like(first, shape, cell_bytes));
                Ok((self, true))
            }
            None => Ok((self.map_dense(|source| Box::new(Copied(source))), !is_wanted)),
        }
    }
}

/// Decides for each tensor of a file whether it is linked or copied, and warns of those that cannot be linked. `labels`
/// has the role of each tensor that describes others.
pub(super) fn choose_links(input: &mut Input, combine: &Combine, labels: &BTreeMap<String, Role>) -> Result<()> {
    let along = match combine {
        Combine::Append(dim) | Combine::Insert(dim) | Combine::Upsert(dim) | Combine::Region(dim) => Some(dim),
        _ => None,
    };
    let has_axis =
        |tensor: &InputTensor, dim: &String| tensor.options.dims.as_ref().is_none_or(|dims| dims.contains(dim));
    // The dimension counts only if some tensor of the file names it.
    let along =
        along.filter(|dim| input.tensors.iter().any(|tensor| tensor.options.dims.is_some() && has_axis(tensor, dim)));

    for tensor in std::mem::take(&mut input.tensors) {
        // A variable that every file repeats is compared with the stored one, so its cells are read anyway.
        let is_repeated = along.is_some_and(|dim| !has_axis(&tensor, dim));
        // Every reader of a dataset needs its coordinates.
        let is_coordinate = tensor.name.as_ref().and_then(|name| labels.get(name)) == Some(&Role::Coordinate);
        let (tensor, is_as_asked) = tensor.for_linking(!is_repeated && !is_coordinate)?;
        if !is_as_asked {
            let name = tensor.name.as_ref().map_or("its tensor".to_owned(), |name| format!("{name:?}"));
            input.warnings.push(format!("{name} is stored in a way that cannot be linked, and is copied"));
        }
        input.tensors.push(tensor);
    }
    Ok(())
}

/// Links a tensor, and those among `others` that have the name of one of its dimensions.
fn link_with_coordinates(
    tx: &mut Transaction,
    name: &str,
    tensor: InputTensor,
    others: Vec<InputTensor>,
) -> Result<()> {
    let mut storing = WriteOptions::default();
    storing.keep_kind = true;
    let (tensor, _) = tensor.for_linking(true)?;
    tensor.write(tx, name, &Destination::Whole, &storing)?;

    let dims = tx.spec(name)?.dims;
    for other in others.into_iter().filter(|other| other.source().rank() == 1) {
        let own_name = other.name.as_deref().map(|name| ndlake_core::split_name(name).1);
        if let Some(dim) = dims.iter().find(|dim| Some(&dim[..]) == own_name && dim.parse::<usize>().is_err()) {
            let (coordinate, _) = other.for_linking(true)?;
            coordinate.write(tx, dim, &Destination::Whole, &storing)?;
        }
    }
    Ok(())
}

/// Links one variable of each file, or the file's only tensor, as a tensor that is named by the file's number in
/// `files`. The variable of the first file comes with its coordinates. With `skip_missing`, a file may lack the
/// variable.
///
/// `reading` is the location of a lake, and options whose `store` is that lake's. The files are read as that lake would
/// read them.
pub fn link_variable(
    tx: &mut Transaction,
    files: &[&str],
    variable: Option<&str>,
    skip_missing: bool,
    reading: (&str, &ReadOptions),
) -> Result<()> {
    let (lake, options) = reading;
    let mut opener = Opener::new(options, files, Some(lake.to_owned()));
    for (index, file) in files.iter().enumerate() {
        let mut input = opener.open(index)?;
        let names = Vec::from_iter(input.tensors.iter().map(|tensor| tensor.name.as_deref()));
        let position = match (variable.map(|name| name.trim_start_matches('/')), &names[..]) {
            (None, [_]) | (_, [None]) => Some(0),
            (None, _) => None,
            (name, _) => names.iter().position(|own| *own == name),
        };
        let known = || Vec::from_iter(names.iter().flatten().take(20));
        match (position, variable) {
            (Some(position), _) => {
                let tensor = input.tensors.swap_remove(position);
                let others = if index == 0 { input.tensors } else { Vec::new() };
                link_with_coordinates(tx, &index.to_string(), tensor, others)
                    .map_err(|error| error.about(file.escape_debug()))?
            }
            (None, None) => fail!(Invalid, "{file:?} has several variables; name one of {:?}", known()),
            (None, Some(name)) if input.skipped.iter().any(|skipped| skipped == name) => {
                fail!(Invalid, "{file:?}: {}", input.warnings.join("; "))
            }
            (None, Some(_)) if skip_missing => {}
            (None, Some(name)) => {
                fail!(
                    Invalid,
                    "{file:?} has no variable {name:?}, only {:?}; skip_missing => true allows that",
                    known()
                )
            }
        }
    }
    Ok(())
}
