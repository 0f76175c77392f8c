//! Picks and runs the codec of a row.
//!
//! A row is either *whole*, and decodes alone, or a *delta*, which stores the change from an earlier state of the
//! chunk, its *base*. A codec that older releases cannot read has a *feature*, which the lake must allow.
//!
//! *Open* cells are dense numbers stored as lists that SQL can read. A tensor has them only if the user asked for them,
//! so their codecs are used even if the lake does not allow their feature yet.

use ndlake_array::{Region, Result, fail};

use super::codec::contract::{Change, ChunkOf};
use super::codec::table::{FeatureSet, RowCodec};
use super::content::Content;
use super::page::{Form, Page, Payload};
use super::spec::{Layout, TensorSpec};

/// A payload, ready for a file.
#[derive(Debug)]
pub(crate) struct Encoded {
    pub codec: RowCodec,
    /// The `extent` column: a dense chunk's own extent, or the shape of a BSGS block.
    pub extent: Vec<u64>,
    /// The checksum of the payload's content.
    pub digest: u64,
    pub pages: Vec<Page>,
}

impl Encoded {
    pub fn new(codec: RowCodec, extent: &[u64], payload: &Payload, form: Form) -> Result<Self> {
        Ok(Encoded { codec, extent: extent.to_vec(), digest: payload.digest(), pages: payload.pack(form)? })
    }

    /// The stored bytes of the pages, without their headers.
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
    fn chunk(&self) -> ChunkOf<'_> {
        ChunkOf { spec: self.spec, origin: self.origin }
    }

    /// Whether `codec` can be used for this tensor's kind of cells: text, open numbers or any other.
    fn suits(&self, codec: RowCodec) -> bool {
        (!self.spec.dtype.is_text() || codec.implementation().takes_text())
            && codec.implementation().is_open() == self.spec.has_open_cells()
    }

    /// Lazily encodes `content` with each usable codec that accepts it, in the order of the codec table. With a `base`
    /// the rows are deltas. The base comes with the extent that it had before it was cropped or padded.
    fn offers<'a>(
        &'a self,
        base: Option<(&'a Content, &'a [u64])>,
        content: &'a Content,
        features: &'a FeatureSet,
    ) -> impl Iterator<Item = Result<Encoded>> {
        let extent = match content {
            Content::Dense { extent, .. } => extent,
            Content::Sparse(_) => self.spec.layout.chunks().unwrap_or_default(),
        };
        let change = base.map(|(base, base_extent)| Change::between(base, base_extent, content, self.spec.dtype));
        let is_usable = move |codec: &RowCodec| {
            self.suits(*codec)
                && codec.is_delta() == base.is_some()
                && codec.feature().is_none_or(|feature| features.contains(feature) || self.spec.has_open_cells())
        };

        RowCodec::all().filter(is_usable).filter_map(move |codec| {
            let payload = match &change {
                Some(change) => codec.implementation().encode_delta(self.chunk(), change),
                None => codec.implementation().encode(self.chunk(), content),
            };
            let form = if self.spec.dtype.is_text() { Form::CompressedByParquet } else { codec.form() };
            payload.transpose().map(|payload| Encoded::new(codec, extent, &payload?, form))
        })
    }

    /// Encodes a whole row with the first codec that accepts `content` and needs no feature beyond `features`.
    pub fn whole(&self, content: &Content, features: &FeatureSet) -> Result<Encoded> {
        self.offers(None, content, features).next().unwrap_or_else(|| fail!(Damaged, "a row does not fit its tensor"))
    }

    /// The smallest delta from `base` to `content`; `None` if no codec suits the change.
    pub fn delta(&self, base: &Content, content: &Content, features: &FeatureSet) -> Result<Option<Encoded>> {
        let conformed = match (base, content) {
            (Content::Dense { extent: from, .. }, Content::Dense { extent, .. }) if from != extent => {
                // Other engines take a text cell from the last row of a chain that lists it. They would not see that
                // a delta has cropped it away, so a chunk of text that shrinks is stored whole.
                if self.spec.dtype.is_text() && from.iter().zip(extent).any(|(old, new)| old > new) {
                    return Ok(None);
                }
                Some(Content::Dense { cells: base.clone().into_dense(extent, self.spec)?, extent: extent.clone() })
            }
            _ => None,
        };
        let base_extent = if let Content::Dense { extent, .. } = base { &extent[..] } else { &[] };
        let base = conformed.as_ref().unwrap_or(base);

        let offers = self.offers(Some((base, base_extent)), content, features).collect::<Result<Vec<_>>>()?;
        Ok(offers.into_iter().min_by_key(Encoded::size))
    }

    /// The delta that only crops a base to the extent of `content`, and so holds no cell.
    pub fn crop(&self, content: &Content, features: &FeatureSet) -> Result<Option<Encoded>> {
        self.delta(content, content, features)
    }

    /// The content of a row, given that of its base if it is a delta.
    pub fn decode(&self, codec: RowCodec, extent: &[u64], payload: &Payload, base: Option<Content>) -> Result<Content> {
        let fits = match (&self.spec.layout, codec.form()) {
            (Layout::Ftsf(chunks), form) => {
                (form == Form::Lists) == self.spec.has_open_cells()
                    && extent.len() == chunks.len()
                    && extent.iter().zip(chunks).all(|(len, most)| len <= most)
            }
            (_, form) => form == Form::Lists,
        };
        if !fits || !self.suits(codec) || codec.is_delta() != base.is_some() {
            fail!(Damaged, "a row with codec {} does not fit its tensor or its chain", codec.name());
        }
        codec.implementation().decode(self.chunk(), extent, payload, base)
    }

    /// The BLAKE3 hash of the cells, their extent or coordinates, the fill value and the dtype. The bulk data comes
    /// first, which keeps it aligned for SIMD.
    pub fn hash(&self, content: &Content) -> [u8; 32] {
        let keys: Vec<u64>;
        let (first, second): (&[u8], &[u8]) = match content {
            // The hash of a block must not change when the steps before it are dropped.
            Content::Sparse(cells) if !self.spec.offset.is_empty() => {
                keys = cells
                    .coords()
                    .iter()
                    .zip(self.spec.offset.iter().cycle())
                    .map(|(at, offset)| at + offset)
                    .collect();
                (bytemuck::cast_slice(&keys), cells.values())
            }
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
