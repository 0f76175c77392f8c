//! Which tensors of a file are linked, and in what chunks.

use ndlake_core::{
    Array, DType, DenseSource, Occupied, Piece, Region, Result, Source, Transaction, WriteOptions, fail,
};

use super::place::Destination;
use crate::files::opener::Opener;
use crate::source::input::{InputTensor, ReadOptions};

/// Below these, a tensor or a chunk of a file takes less room than its link.
const TINY_TENSOR: u64 = 4 << 10;
const TINY_CHUNK: u64 = 64;
const CHUNK_BYTES: u64 = 1 << 20;
/// A compressed chunk is cut only beyond this, since each part must decode all of it.
const LARGE_CHUNK: u64 = 16 << 20;
const PIECES_IN_A_CHUNK: u64 = 256;

/// A source without its links.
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

/// Chunks that follow the file's `first` piece: several of it if it is small, and a contiguous part if it is large.
/// None is longer than the file, so that the next file begins its own.
fn chunks_like(first: &Piece, shape: &[u64], cell: u64) -> Vec<u64> {
    let mut chunks = Region::of_chunk(&vec![0; shape.len()], &first.region.extent, shape).extent;
    let bytes = |chunks: &[u64]| Region::whole(chunks).volume().saturating_mul(cell);
    let mut axes = Vec::from_iter(0..shape.len());
    axes.sort_by_key(|&axis| std::cmp::Reverse(first.strides[axis]));
    let most = if first.filters.is_empty() { CHUNK_BYTES } else { LARGE_CHUNK };
    for axis in axes {
        let fitting = (most / (bytes(&chunks) / chunks[axis]).max(1)).max(1);
        chunks[axis] = chunks[axis].div_ceil(chunks[axis].div_ceil(fitting));
    }
    let mut room =
        if 4 * bytes(&chunks) < CHUNK_BYTES { (CHUNK_BYTES / bytes(&chunks)).min(PIECES_IN_A_CHUNK) } else { 1 };
    for (chunk, &len) in chunks.iter_mut().zip(shape).rev() {
        let count = len.div_ceil(*chunk).min(room);
        (*chunk, room) = (len.min(*chunk * count), room / count);
    }
    chunks
}

impl InputTensor {
    /// Readies it to be linked, unless it is better copied. Says false if it should be linked and cannot be.
    pub(crate) fn for_linking(mut self, is_wanted: bool) -> Result<(Self, bool)> {
        let Source::Dense(source) = self.source() else { return Ok((self, false)) };
        let shape = source.shape();
        let cell = source.dtype().size() as u64;
        // A model's small files go with its lake.
        let is_needed = self.options.attributes.as_ref().is_some_and(crate::common::model::is_file);
        let is_wanted = is_wanted && !is_needed && Region::whole(shape).volume().saturating_mul(cell) >= TINY_TENSOR;
        let pieces = if is_wanted { source.pieces(&Region::whole(&vec![1; shape.len()]))? } else { None };
        match pieces.iter().flatten().next().filter(|first| first.region.volume().saturating_mul(cell) >= TINY_CHUNK) {
            Some(first) => {
                self.options.chunks = Some(chunks_like(first, shape, cell));
                Ok((self, true))
            }
            None => Ok((self.map_dense(|source| Box::new(Copied(source))), !is_wanted)),
        }
    }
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
    tensor.for_linking(true)?.0.write(tx, name, &Destination::Whole, &storing)?;
    let dims = tx.spec(name)?.dims;
    for other in others.into_iter().filter(|other| other.source().rank() == 1) {
        let own_name = other.name.as_deref().map(|name| ndlake_core::split_name(name).1);
        if let Some(dim) = dims.iter().find(|dim| Some(&dim[..]) == own_name && dim.parse::<usize>().is_err()) {
            other.for_linking(true)?.0.write(tx, dim, &Destination::Whole, &storing)?;
        }
    }
    Ok(())
}

/// Links one variable of each file, or its only tensor, as a tensor that is named by the file's number in `files`.
/// That of the first file comes with its coordinates.
/// It reads the files as the lake at `lake` would, whose options `options.store` are. With `skips`, a file may lack the variable.
pub fn link_variable(
    tx: &mut Transaction,
    files: &[&str],
    variable: Option<&str>,
    skips: bool,
    (lake, options): (&str, &ReadOptions),
) -> Result<()> {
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
            (None, Some(_)) if skips => {}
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
