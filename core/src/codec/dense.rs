//! Picks and runs the codec of a dense chunk.

use super::kernels::{self, Word, by_width, count_changed};
use super::wire::Reader;
use super::{RowCodec, patch, planes, predict};
use crate::{DType, Kind, Result, fail};

/// The width of a dtype's words, and whether they are floats.
fn words_of(dtype: DType) -> (usize, bool) {
    (dtype.component().size(), dtype.component().kind() == Kind::Float)
}

/// Encodes a chunk whole.
pub(crate) fn encode(cells: &[u8], dtype: DType, extent: &[u64]) -> Result<(RowCodec, Vec<u8>)> {
    fn run<W: Word>(cells: &[u8], float: bool, extent: &[u64]) -> Result<(RowCodec, Vec<u8>)> {
        let mut out = Vec::new();
        match predict::choose::<W>(cells, float, extent)? {
            Some(strides) => predict::encode::<W>(cells, float, &strides, &mut out).map(|()| (RowCodec::Predict, out)),
            None => planes::encode(cells, W::BYTES, &mut out).map(|()| (RowCodec::Shuffle, out)),
        }
    }
    let (width, float) = words_of(dtype);
    by_width!(width, run(cells, float, &[extent, &[(dtype.size() / width) as u64]].concat()))
}

/// Decodes a whole chunk of `count` cells.
pub(crate) fn decode(codec: RowCodec, payload: &[u8], dtype: DType, count: usize) -> Result<Vec<u8>> {
    use predict::decode as predicted;
    let (width, float) = words_of(dtype);
    let mut input = Reader(payload);
    let mut cells = vec![0; count * dtype.size()];
    match codec {
        RowCodec::Raw => {
            let raw = input.take(cells.len())?;
            cells.copy_from_slice(raw);
        }
        RowCodec::Shuffle => planes::decode_into(&mut input, width, &mut cells)?,
        RowCodec::Predict => by_width!(width, predicted(&mut input, float, &mut cells))?,
        _ => fail!(Damaged, "a row with codec {} has no base", codec.name()),
    }
    input.finish().map(|()| cells)
}

/// Encodes `new` as the smaller of a patch and a subtraction, where either could win.
pub(crate) fn encode_delta(old: &[u8], new: &[u8], dtype: DType) -> Result<(RowCodec, Vec<u8>)> {
    fn subtract<W: Word>(old: &[u8], new: &[u8], float: bool) -> Result<Vec<u8>> {
        planes::with_scratch(new.len(), |differences| {
            differences.copy_from_slice(new);
            kernels::combine(differences, old, |new: W, old| new.difference(old, float));
            let mut out = Vec::new();
            planes::encode(differences, W::BYTES, &mut out).map(|()| out)
        })
    }
    use patch::encode as patch;
    let (width, float) = words_of(dtype);
    let patched = || by_width!(width, patch(old, new, float)).map(|bytes| (RowCodec::Patch, bytes));
    let subtracted = || by_width!(width, subtract(old, new, float)).map(|bytes| (RowCodec::Subtract, bytes));
    match 100 * by_width!(width, count_changed(old, new)) / (new.len() / width).max(1) {
        0..25 => patched(),
        25..80 => Ok(std::cmp::min_by_key(patched()?, subtracted()?, |delta| delta.1.len())),
        _ => subtracted(),
    }
}

/// Turns the base's cells into the row's.
pub(crate) fn apply_delta(codec: RowCodec, payload: &[u8], dtype: DType, cells: &mut [u8]) -> Result<()> {
    fn add<W: Word>(input: &mut Reader<'_>, float: bool, cells: &mut [u8]) -> Result<()> {
        // Small enough that the differences never leave the first-level cache.
        const BLOCK_BYTES: usize = 8192;
        planes::decode(input, W::BYTES, cells.len() / W::BYTES, |planes| {
            let mut differences = [0; BLOCK_BYTES];
            for (index, block) in cells.chunks_mut(BLOCK_BYTES).enumerate() {
                kernels::unshuffle(planes, index * BLOCK_BYTES / W::BYTES, &mut differences[..block.len()]);
                kernels::combine(block, &differences, |old: W, difference| old.with_difference(difference, float));
            }
        })
    }
    use patch::apply as patch;
    let (width, float) = words_of(dtype);
    let mut input = Reader(payload);
    match codec {
        RowCodec::Subtract => by_width!(width, add(&mut input, float, cells))?,
        RowCodec::Patch => by_width!(width, patch(&mut input, float, cells))?,
        _ => fail!(Damaged, "a row with codec {} has a base", codec.name()),
    }
    input.finish()
}
