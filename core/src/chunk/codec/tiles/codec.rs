//! The payload: a tile's shape, the lengths of the parts, and the parts, which are the dictionary and each tile.

use bytes::Bytes;
use ndlake_array::kernels::Word;
use ndlake_array::limits::byte_size;
use ndlake_array::{DType, Region, Result, by_width, fail, volume};

use super::choose::{Values, best_axes};
use super::tile::{self, Recipe};
use super::{dictionary, grid};
use crate::chunk::codec::contract::{Boxes, ChunkCodec, ChunkOf, words_of};
use crate::chunk::content::Content;
use crate::chunk::page::{Parts, Payload};
use crate::chunk::planes::with_scratch;
use crate::chunk::wire::{Reader, put_varint};

/// A smaller chunk gains nothing that pays for the choice.
const LEAST_WORDS: usize = 4096;

pub(in crate::chunk::codec) struct Tiles;

/// The words of a chunk, or their ranks.
#[derive(Clone, Copy)]
struct Field<'a> {
    words: &'a [u8],
    extent: &'a [u64],
    cell_size: usize,
    float: bool,
}

impl Field<'_> {
    /// Lends a copy of a tile's words, and their extent.
    fn with_tile<W: Word, R>(&self, tile: &Region, work: impl FnOnce(&mut [u8], &[u64]) -> R) -> R {
        with_scratch(tile.volume() as usize * self.cell_size, |words| {
            grid::runs(self.extent, tile, self.cell_size, |lane| lane.copy(self.words, words, self.cell_size));
            work(words, &[&tile.extent, &[(self.cell_size / W::BYTES) as u64][..]].concat())
        })
    }

    fn encode<W: Word>(&self, tile: &Region, recipe: &Recipe<W>, out: &mut Vec<u8>) -> Result<()> {
        self.with_tile::<W, _>(tile, |words, extent| tile::encode(words, extent, self.float, recipe, out))
    }

    fn recipe<W: Word>(&self, trial: &Region, special: Option<W>) -> Recipe<W> {
        Recipe {
            axes: self.with_tile::<W, _>(trial, |words, extent| best_axes(words, extent, self.float, special)),
            special,
        }
    }
}

fn encode<W: Word>(field: Field<'_>) -> Result<Vec<u8>> {
    let shape = grid::tile_shape(field.extent, field.cell_size);
    let tiles = Vec::from_iter(grid::tiles(field.extent, &shape));
    let values = Values::<W>::of(field.words, field.float);
    let (words, ranks) =
        if values.are_few { dictionary::ranked::<W>(field.words, field.float) } else { Default::default() };
    let common_rank = words.chunks_exact(W::BYTES).position(|word| Some(W::load(word)) == values.common);
    let table = values.are_few.then(|| dictionary::encode::<W>(words, field.float)).transpose()?;
    let mut ways = vec![(field, &[][..], None)];
    ways.extend(values.common.map(|word| (field, &[][..], Some(word))));
    if let Some(table) = &table {
        let ranked = Field { words: &ranks, float: false, ..field };
        ways.push((ranked, table, None));
        ways.extend(common_rank.map(|rank| (ranked, &table[..], Some(W::narrow(rank as u64)))));
    }
    let trial = &tiles[tiles.len() / 2];
    let mut best = None;
    let mut out = Vec::with_capacity(field.words.len() + 4096);
    for &(field, table, special) in &ways {
        let recipe = field.recipe(trial, special);
        if ways.len() > 1 {
            field.encode(trial, &recipe, &mut out)?;
        }
        let size = out.len() as u64 * volume(field.extent) / trial.volume() + table.len() as u64;
        if best.as_ref().is_none_or(|best: &(u64, _, _, _)| size < best.0) {
            best = Some((size, field, table, recipe));
        }
        out.clear();
    }
    let Some((_, field, table, recipe)) = best else { fail!(Invalid, "there is no way to encode a chunk") };
    shape.iter().for_each(|&len| put_varint(&mut out, len));
    let lengths = out.len();
    out.extend((table.len() as u32).to_le_bytes());
    out.resize(out.len() + 4 * tiles.len(), 0);
    out.extend_from_slice(table);
    for (number, tile) in tiles.iter().enumerate() {
        let start = out.len();
        field.encode(tile, &recipe, &mut out)?;
        let len = (out.len() - start) as u32;
        out[lengths + 4 + 4 * number..][..4].copy_from_slice(&len.to_le_bytes());
    }
    Ok(out)
}

fn split(extent: &[u64], bytes: &Bytes) -> Result<Parts> {
    let mut input = Reader(bytes);
    let tile = extent.iter().map(|&len| Ok(input.count(len as usize)?.max(1) as u64)).collect::<Result<Vec<_>>>()?;
    let count = volume(&Vec::from_iter(extent.iter().zip(&tile).map(|(len, step)| len.div_ceil(*step))));
    let lengths = input.take((count as usize).saturating_add(1).saturating_mul(4))?.as_chunks().0;
    let part = |&len| Ok(Some(bytes.slice_ref(input.take(u32::from_le_bytes(len) as usize)?)));
    let parts = lengths.iter().map(part).collect::<Result<_>>()?;
    input.finish().map(|()| Parts { tile, parts })
}

fn decode<W: Word>(dtype: DType, extent: &[u64], payload: &Payload, boxes: &mut dyn Boxes) -> Result<()> {
    let Parts { tile, parts } = match payload {
        Payload::Parts(parts) => parts,
        _ => &split(extent, payload.bytes()?)?,
    };
    let [Some(table), parts @ ..] = &parts[..] else { fail!(Damaged, "a row lacks its dictionary") };
    let float = words_of(dtype).1;
    let dictionary = dictionary::decode::<W>(table, float, byte_size(extent, dtype.size())? / W::BYTES)?;
    for (tile, part) in grid::tiles(extent, tile).zip(parts) {
        let Some(part) = part.as_ref().filter(|_| boxes.wants(&tile)) else { continue };
        with_scratch(tile.volume() as usize * dtype.size(), |words| {
            tile::decode::<W>(Reader(part), float && dictionary.is_empty(), words)?;
            dictionary::look_up(&dictionary, words).map(|()| boxes.take(&tile, words))
        })?;
    }
    Ok(())
}

struct Assembled<'a> {
    extent: &'a [u64],
    cell_size: usize,
    cells: Vec<u8>,
}

impl Boxes for Assembled<'_> {
    fn wants(&self, _: &Region) -> bool {
        true
    }

    fn take(&mut self, tile: &Region, cells: &[u8]) {
        grid::runs(self.extent, tile, self.cell_size, |lane| {
            lane.reversed().copy(cells, &mut self.cells, self.cell_size)
        });
    }
}

impl ChunkCodec for Tiles {
    fn name(&self) -> &'static str {
        "tiles"
    }

    fn encode(&self, chunk: ChunkOf<'_>, content: &Content) -> Result<Option<Payload>> {
        let (width, float) = words_of(chunk.spec.dtype);
        match content {
            Content::Dense { extent, cells } if cells.len() >= LEAST_WORDS * width => {
                let field = Field { words: cells, extent, cell_size: chunk.spec.dtype.size(), float };
                Ok(Some(Payload::Bytes(by_width!(width, encode(field))?.into())))
            }
            _ => Ok(None),
        }
    }

    /// Tiles that were not fetched are zeros.
    fn decode(&self, chunk: ChunkOf<'_>, extent: &[u64], payload: &Payload, _: Option<Content>) -> Result<Content> {
        let cell_size = chunk.spec.dtype.size();
        let mut all = Assembled { extent, cell_size, cells: vec![0; byte_size(extent, cell_size)?] };
        self.decode_boxes(chunk.spec.dtype, extent, payload, &mut all)?;
        Ok(Content::Dense { extent: extent.to_vec(), cells: all.cells })
    }

    fn decode_boxes(&self, dtype: DType, extent: &[u64], payload: &Payload, boxes: &mut dyn Boxes) -> Result<bool> {
        by_width!(words_of(dtype).0, decode(dtype, extent, payload, boxes)).map(|()| true)
    }

    fn parts(&self, extent: &[u64], payload: &Bytes) -> Option<Parts> {
        split(extent, payload).ok()
    }
}
