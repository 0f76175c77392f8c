//! Where cells lie in a file outside the lake, so that a tensor can link to them instead of copying them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::region::{Region, c_strides};

/// The facts that show whether a file has changed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// In bytes.
    pub size: u64,
    /// The time of the last change, in microseconds since 1970.
    pub modified: i64,
    /// The ETag, without quotes. If there is one, it is compared in place of `modified`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
}

/// A file as it was when it was linked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkedFile {
    /// An absolute path, or a URL.
    pub url: String,
    /// The file's size, time and ETag.
    pub stamp: Stamp,
}

/// A box of cells in a range of a file, or a box of one value.
///
/// Undoing the filters turns the range into `size` bytes. In those, the cell that is `index` away from
/// the box's corner begins at `start + index · strides`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Piece {
    pub region: Region,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<Arc<LinkedFile>>,
    /// Where the range begins in the file.
    pub offset: u64,
    /// The bytes of the range, as stored.
    pub length: u64,
    /// The filters, such as compression, in the order in which they were applied, and as the format spells them.
    pub filters: Arc<[String]>,
    pub size: u64,
    pub start: u64,
    pub strides: Vec<u64>,
    pub big_endian: bool,
    /// Without a file, the bytes of every cell.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub value: Vec<u8>,
}

impl Piece {
    /// Bare little-endian cells of `cell` bytes in C order, from byte `offset` on.
    pub fn bare(file: Arc<LinkedFile>, offset: u64, region: Region, cell: usize) -> Self {
        let size = region.volume().saturating_mul(cell as u64);
        let strides = c_strides(&region.extent, cell).into_iter().map(|stride| stride as u64).collect();
        Piece { region, file: Some(file), offset, length: size, size, strides, ..Piece::default() }
    }

    /// A box in which every cell has these bytes.
    pub fn constant(region: Region, value: Vec<u8>) -> Self {
        Piece { strides: vec![0; region.origin.len()], region, size: value.len() as u64, value, ..Piece::default() }
    }

    /// The same cells with axis `order[i]` as the `i`-th.
    pub fn permuted(self, order: &[usize]) -> Self {
        let picked = |items: &[u64]| order.iter().map(|&axis| items[axis]).collect();
        let region = Region { origin: picked(&self.region.origin), extent: picked(&self.region.extent) };
        Piece { region, strides: picked(&self.strides), ..self }
    }

    /// The same cells with a new first axis of length 1.
    pub fn with_leading_axis(mut self) -> Self {
        self.region.origin.insert(0, 0);
        self.region.extent.insert(0, 1);
        self.strides.insert(0, 0);
        self
    }

    /// The bytes from the first cell to the end of the last, saturating. `cell` is the size of one cell.
    pub fn span(&self, cell: usize) -> u64 {
        let reaches = self.region.extent.iter().zip(&self.strides);
        reaches.fold(cell as u64, |span, (len, stride)| span.saturating_add((len - 1).saturating_mul(*stride)))
    }

    /// The piece's cells inside `to`, if there are any. Without filters, the range in the file shrinks with them.
    pub fn cropped(&self, to: &Region, cell: usize) -> Option<Piece> {
        let region = Some(self.region.intersection(to)).filter(|region| region.volume() > 0)?;
        let skipped = region.origin.iter().zip(&self.region.origin).zip(&self.strides);
        let start = self.start + skipped.map(|((at, low), stride)| (at - low) * stride).sum::<u64>();
        let piece = Piece { region, start, ..self.clone() };
        if piece.file.is_none() || !piece.filters.is_empty() {
            return Some(piece);
        }
        let size = piece.span(cell);
        Some(Piece { offset: piece.offset + start, start: 0, length: size, size, ..piece })
    }
}
