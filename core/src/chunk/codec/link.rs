//! The `link` codec, for a chunk whose cells stay in outside files.
//!
//! The stored payload is a JSON list of *pieces*. Each gives a box of the chunk, and the bytes that hold its cells: a
//! range of a file, or an inline value. The codec does no I/O. A reader first fetches the pieces and replaces the
//! payload by [`Payload::Cells`], and only that can be decoded here.
//!
//! A piece's range is the `length` bytes from `offset` on. Undoing its `filters` turns those into `size` decoded bytes,
//! in which the first cell is at byte `start`, and neighbours along each axis are `strides` bytes apart.

use ndlake_array::{DType, Piece, Region, Result, damaged, fail};

use super::contract::{Boxes, ChunkCodec, ChunkOf};
use crate::chunk::content::Content;
use crate::chunk::filter::Filter;
use crate::chunk::page::{Form, Payload};

pub(super) struct Link;

/// The payload that lists `pieces`.
pub(crate) fn payload_of(pieces: &[Piece]) -> Result<Payload> {
    serde_json::to_vec(pieces).map(|json| Payload::Bytes(json.into())).map_err(damaged)
}

/// The pieces of a payload, with no check of their bounds. Use them to learn which files are linked, and never to read
/// cells.
pub(crate) fn unchecked_pieces(payload: &Payload) -> Result<Vec<Piece>> {
    serde_json::from_slice(payload.bytes()?).map_err(damaged)
}

/// The pieces of a row of this extent, checked so that their cells can be read.
pub(crate) fn pieces_of(payload: &Payload, extent: &[u64], cell_size: usize) -> Result<Vec<Piece>> {
    let pieces = unchecked_pieces(payload)?;
    if !pieces.iter().all(|piece| is_sound(piece, extent, cell_size)) {
        fail!(Damaged, "a link does not fit its chunk or its file");
    }
    Ok(pieces)
}

/// Whether a piece's box lies within a chunk of this extent, and its cells lie within its decoded bytes.
fn is_sound(piece: &Piece, extent: &[u64], cell_size: usize) -> bool {
    let Piece { region, strides, size, .. } = piece;
    has_its_bytes(piece)
        && *size <= i64::MAX as u64
        && [&region.origin, &region.extent, strides].iter().all(|list| list.len() == extent.len())
        && (0..extent.len()).all(|axis| region.extent[axis] > 0 && region.end(axis) <= extent[axis])
        && piece.start.saturating_add(piece.span(cell_size)) <= *size
}

/// Whether a piece's inline value, or its range of a file, can give the `size` decoded bytes that the piece claims.
fn has_its_bytes(piece: &Piece) -> bool {
    let Some(file) = &piece.file else { return piece.value.len() as u64 == piece.size };
    if piece.offset.checked_add(piece.length).is_none_or(|end| end > file.stamp.size) {
        return false;
    }
    if piece.filters.is_empty() {
        return piece.size == piece.length;
    }
    piece.size <= Filter::MAX_BYTES as u64 && piece.length <= 2 * piece.size + (1 << 16)
}

impl ChunkCodec for Link {
    fn name(&self) -> &'static str {
        "link"
    }

    fn form(&self) -> Form {
        Form::CompressedByParquet
    }

    fn decode(&self, _: ChunkOf<'_>, extent: &[u64], payload: &Payload, _: Option<Content>) -> Result<Content> {
        let Payload::Cells(cells) = payload else { fail!(Damaged, "a link stands where there can be none") };
        Ok(Content::Dense { extent: extent.to_vec(), cells: cells.to_vec() })
    }

    fn decode_boxes(&self, _: DType, extent: &[u64], payload: &Payload, boxes: &mut dyn Boxes) -> Result<bool> {
        let Payload::Cells(cells) = payload else { return Ok(false) };
        boxes.take(&Region::whole(extent), cells);
        Ok(true)
    }
}

#[test]
fn a_piece_that_reaches_outside_its_chunk_its_bytes_or_its_file_is_refused() {
    use ndlake_array::{LinkedFile, Stamp};
    let file = LinkedFile { url: "/a".into(), stamp: Stamp { size: 34, ..Stamp::default() } };
    let sound = Piece::bare(file.into(), 10, Region::whole(&[2, 3]), 4);
    let parse = |piece: Piece| pieces_of(&payload_of(&[piece]).unwrap(), &[2, 3], 4);
    assert_eq!(parse(sound.clone()).unwrap(), std::slice::from_ref(&sound));
    let changes: [fn(&mut Piece); 10] = [
        |piece| piece.offset += 1,
        |piece| piece.offset = u64::MAX,
        |piece| piece.start += 1,
        |piece| piece.length -= 1,
        |piece| piece.strides[0] = u64::MAX,
        |piece| piece.strides.truncate(1),
        |piece| piece.region.origin[1] = 1,
        |piece| piece.region.extent[0] = 0,
        |piece| piece.file = None,
        |piece| (piece.filters, piece.size) = (["zlib".to_owned()].into(), 5 << 30),
    ];
    for change in changes {
        let mut piece = sound.clone();
        change(&mut piece);
        assert!(parse(piece.clone()).is_err(), "{piece:?}");
    }
}
