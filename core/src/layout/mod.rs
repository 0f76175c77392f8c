//! What a row of each layout holds, and how its cells become a payload and back. No I/O.

mod bsgs;
pub(crate) mod choose;
mod csf;
mod stats;
mod values;

pub use stats::Stats;

use crate::codec::page::{Page, Payload};
use crate::codec::{RowCodec, dense};
use crate::tensor::{byte_size, lanes};
use crate::{Cells, Codec, Layout, MAX_CHUNK_BYTES, Region, Result, TensorSpec, fail};

/// The cells that a sparse row aims at: enough to compress well, few enough to slice finely.
pub(crate) const SPARSE_ROW_CELLS: usize = 16_384;

/// The decoded cells of one row.
#[derive(Debug, Clone)]
pub(crate) enum Content {
    /// C order. Cells of the chunk beyond `extent` are fill.
    Dense { extent: Vec<u64>, cells: Vec<u8> },
    /// Sorted. For CSF the coordinates are in the layout's axis order.
    Sparse(Cells),
}

impl Content {
    pub fn byte_size(&self) -> usize {
        match self {
            Content::Dense { cells, .. } => cells.len(),
            Content::Sparse(cells) => cells.byte_size(),
        }
    }

    pub fn is_fill(&self, fill: &[u8]) -> bool {
        match self {
            Content::Dense { cells, .. } => crate::codec::kernels::is_constant(cells, fill),
            Content::Sparse(cells) => cells.is_empty(),
        }
    }

    /// The cells of a dense chunk, cropped or padded to `to`.
    pub fn into_dense(self, to: &[u64], fill: &[u8]) -> Result<Vec<u8>> {
        match self {
            Content::Dense { extent, cells } if extent.len() == to.len() => {
                Ok(lanes::conform(cells, &extent, to, fill))
            }
            _ => fail!(Damaged, "a row does not fit its dense tensor"),
        }
    }

    pub fn as_sparse(&self) -> Result<&Cells> {
        match self {
            Content::Sparse(cells) => Ok(cells),
            Content::Dense { .. } => fail!(Damaged, "a dense row in a sparse tensor"),
        }
    }
}

/// A payload, ready for a file.
#[derive(Debug)]
pub(crate) struct Encoded {
    pub codec: RowCodec,
    /// The `extent` column: a dense chunk's own extent, or the shape of a BSGS block.
    pub extent: Vec<u64>,
    pub digest: u64,
    pub pages: Vec<Page>,
}

impl Encoded {
    pub fn new(codec: RowCodec, extent: &[u64], payload: &Payload) -> Result<Self> {
        Ok(Encoded { codec, extent: extent.to_vec(), digest: payload.digest(), pages: payload.pack(codec)? })
    }

    fn dense((codec, bytes): (RowCodec, Vec<u8>), extent: &[u64]) -> Result<Self> {
        Encoded::new(codec, extent, &Payload::Dense(bytes.into()))
    }

    pub fn size(&self) -> u64 {
        self.pages.iter().map(|page| page.body.len() as u64).sum()
    }
}

/// Encodes and decodes the rows of one chunk, block or range.
#[derive(Clone, Copy)]
pub(crate) struct Coder<'a> {
    pub spec: &'a TensorSpec,
    pub origin: &'a [u64],
}

impl Coder<'_> {
    pub fn whole(&self, content: &Content) -> Result<Encoded> {
        match content {
            Content::Dense { extent, cells } if self.spec.codec == Codec::Raw => {
                Encoded::dense((RowCodec::Raw, cells.clone()), extent)
            }
            Content::Dense { extent, cells } => Encoded::dense(dense::encode(cells, self.spec.dtype, extent)?, extent),
            Content::Sparse(cells) => self.sparse(RowCodec::Cells, cells),
        }
    }

    /// `None` if there is nothing that a delta could say, or too much.
    pub fn delta(&self, base: &Content, content: &Content) -> Result<Option<Encoded>> {
        let (dtype, fill) = (self.spec.dtype, &self.spec.fill[..]);
        match (base, content) {
            (Content::Dense { extent: from, cells: old }, Content::Dense { extent, cells }) if from == extent => {
                Encoded::dense(dense::encode_delta(old, cells, dtype)?, extent).map(Some)
            }
            (_, Content::Dense { extent, cells }) => {
                Encoded::dense(dense::encode_delta(&base.clone().into_dense(extent, fill)?, cells, dtype)?, extent)
                    .map(Some)
            }
            (_, Content::Sparse(cells)) => {
                let mut changes = cells.empty();
                base.as_sparse()?.zip_sorted(cells, |point, old, new| {
                    if old != new {
                        changes.push(point, new.unwrap_or(fill));
                    }
                });
                (changes.len() < cells.len()).then(|| self.sparse(RowCodec::Changes, &changes)).transpose()
            }
        }
    }

    fn sparse(&self, codec: RowCodec, cells: &Cells) -> Result<Encoded> {
        if cells.byte_size() > MAX_CHUNK_BYTES {
            fail!(
                Limit,
                "the block at {:?} would hold {} cells, over the limit of {} MiB; choose smaller blocks or the layout csf",
                self.origin,
                cells.len(),
                MAX_CHUNK_BYTES >> 20
            );
        }
        let mut lists = values::to_lists(self.spec.dtype, cells.values());
        if codec == RowCodec::Changes {
            lists.deleted = (0..)
                .zip(cells.iter())
                .filter(|(_, (_, value))| *value == self.spec.fill)
                .map(|(index, _)| index)
                .collect();
        }
        let block = self.spec.layout.chunks();
        match block {
            Some(block) => lists.offsets = bsgs::offsets(cells, self.origin, block),
            None => (lists.fptr, lists.fids) = csf::tree(cells, self.origin.len()),
        }
        Encoded::new(codec, block.unwrap_or_default(), &Payload::Sparse(lists))
    }

    /// The content of a row, given that of its base if it is a delta.
    pub fn decode(&self, codec: RowCodec, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        let (dtype, fill, rank) = (self.spec.dtype, &self.spec.fill[..], self.spec.shape.len());
        match (payload, &self.spec.layout) {
            (Payload::Dense(bytes), Layout::Ftsf(chunks))
                if extent.len() == rank && extent.iter().zip(chunks).all(|(len, most)| len <= most) =>
            {
                let cells = match base {
                    None => dense::decode(codec, bytes, dtype, byte_size(extent, 1)?)?,
                    Some(base) => {
                        let mut cells = base.into_dense(extent, fill)?;
                        dense::apply_delta(codec, bytes, dtype, &mut cells).map(|()| cells)?
                    }
                };
                Ok(Content::Dense { extent: extent.to_vec(), cells })
            }
            (Payload::Sparse(lists), layout)
                if layout.is_sparse() && (codec == RowCodec::Changes) == base.is_some() =>
            {
                let values = values::from_lists(dtype, lists)?;
                let count = values.len() / dtype.size();
                if count * 8 * rank > MAX_CHUNK_BYTES {
                    fail!(Damaged, "a sparse row claims {count} cells");
                }
                let coords = match layout.chunks() {
                    Some(block) => bsgs::coordinates(&lists.offsets, count, self.origin, block)?,
                    None => csf::coordinates(&lists.fptr, &lists.fids, count, rank)?,
                };
                let cells = Cells::from_parts(dtype, rank, coords, values)?;
                Ok(Content::Sparse(match base {
                    Some(base) => base.as_sparse()?.overlaid(&cells, fill),
                    None => cells,
                }))
            }
            _ => fail!(Damaged, "a row with codec {} does not fit its tensor", codec.name()),
        }
    }

    /// BLAKE3 of the cells and what they mean. Cells come first, which keeps them aligned for SIMD.
    pub fn hash(&self, content: &Content) -> [u8; 32] {
        let (first, second): (&[u8], &[u8]) = match content {
            Content::Dense { extent, cells } => (cells, bytemuck::cast_slice(extent)),
            Content::Sparse(cells) => (bytemuck::cast_slice(cells.coords()), cells.values()),
        };
        let mut hasher = blake3::Hasher::new();
        hasher.update(first).update(second);
        hasher.update(&self.spec.fill).update(self.spec.dtype.to_string().as_bytes()).finalize().into()
    }

    /// The box that holds the stored cells, in the tensor's axes.
    pub fn bounds(&self, content: &Content) -> Region {
        let stored = match content {
            Content::Dense { extent, .. } => return Region { origin: self.origin.to_vec(), extent: extent.clone() },
            Content::Sparse(cells) => cells.bounds().unwrap_or_default(),
        };
        let order = self.spec.natural_order();
        let natural = |stored: &[u64]| order.iter().filter_map(|&level| stored.get(level).copied()).collect();
        Region { origin: natural(&stored.origin), extent: natural(&stored.extent) }
    }
}

impl TensorSpec {
    /// The permutation from the tensor's axes to those of its stored cells.
    pub(crate) fn storage_order(&self) -> Vec<usize> {
        match &self.layout {
            Layout::Csf(order) => order.clone(),
            _ => (0..self.shape.len()).collect(),
        }
    }

    /// The `grid` column: the chunk or block shape, or CSF's axis order.
    pub(crate) fn grid(&self) -> Vec<u64> {
        self.layout
            .chunks()
            .map_or_else(|| self.storage_order().iter().map(|&axis| axis as u64).collect(), <[u64]>::to_vec)
    }

    /// The inverse of [`TensorSpec::storage_order`].
    pub(crate) fn natural_order(&self) -> Vec<usize> {
        let mut inverse = vec![0; self.shape.len()];
        self.storage_order().into_iter().enumerate().for_each(|(level, axis)| inverse[axis] = level);
        inverse
    }

    /// A number that orders rows like their origins and does not change when the tensor grows.
    /// Axes share 62 bits; an index too large for its share takes the highest slot left.
    pub(crate) fn slot(&self, origin: &[u64]) -> i64 {
        let share = 62 / (origin.len() + 1) as u32;
        let (mut slot, mut below) = (0u64, share * origin.len().saturating_sub(1) as u32);
        for (axis, &at) in origin.iter().enumerate() {
            let index = at / self.layout.chunks().and_then(|chunks| chunks.get(axis)).unwrap_or(&1);
            let bits = if axis == 0 { 62 - below } else { share };
            if index >> bits != 0 {
                return (slot | ((1 << (below + bits)) - 1)) as i64;
            }
            slot |= index << below;
            below = below.saturating_sub(share);
        }
        slot as i64
    }

    /// Tensors with one id can share rows and serve as each other's bases. It depends only on
    /// the description, so that independent workers agree on it.
    pub(crate) fn id(&self, name: &str) -> i64 {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{name}\0{}\0{}\0{}\0", self.dtype, self.layout.name(), self.codec.name()).as_bytes());
        let hash = hasher.update(&self.fill).update(bytemuck::cast_slice(&self.grid())).finalize();
        (hash.as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes)) >> 2) as i64 + 1
    }
}
