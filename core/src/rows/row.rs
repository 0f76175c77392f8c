//! Data rows: one chunk each, whole or as a delta.

use crate::chunk::page::Parts;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use ndlake_array::{Result, fail};
use serde::{Deserialize, Serialize};

use crate::chunk::codec::table::RowCodec;
use crate::chunk::coder::{Coder, Encoded};
use crate::chunk::content::Content;
use crate::chunk::page::{Page, Payload};
use crate::chunk::wire::checksum;
use crate::columnar::column::Column;
use crate::history::entry::RowId;
use crate::random::random_bits;

/// No chunk is ever more deltas away from a whole row.
pub(crate) const MAX_CHAIN: usize = 16;

/// Every column of a data row but its payload.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RowHeader {
    pub tensor_id: i64,
    pub slot: i64,
    pub write_id: i64,
    pub ordinal: i64,
    pub checksum: i64,
    pub origin: Vec<u64>,
    pub extent: Vec<u64>,
    pub codec: RowCodec,
    /// The whole row that this one leads back to, then each delta up to its base.
    pub chain: Vec<RowId>,
    /// For a writer's delta: the chunk's changes since it was last whole or compacted.
    pub step: u64,
    /// Whether compaction chose this encoding.
    pub settled: bool,
    /// The stored bytes of the payload.
    pub size: u64,
}

impl RowHeader {
    pub fn id(&self) -> RowId {
        RowId { write_id: self.write_id, ordinal: self.ordinal }
    }

    pub fn copy_key(&self) -> [i64; 3] {
        [self.write_id, self.ordinal, self.checksum]
    }

    fn checksum_with(&self, payload_digest: u64) -> i64 {
        let mut bytes = Vec::with_capacity(256);
        RowHeader { checksum: payload_digest as i64, ..self.clone() }.digest(&mut bytes);
        checksum(&bytes) as i64
    }
}

/// A row whose checksum has been verified.
#[derive(Debug)]
pub(crate) struct Row {
    pub header: RowHeader,
    pub payload: Payload,
}

impl Row {
    pub fn verified(header: &RowHeader, payload: Payload) -> Result<Arc<Row>> {
        if header.checksum_with(payload.digest()) != header.checksum {
            fail!(Damaged, "checksum mismatch in the row for the chunk at {:?}", header.origin);
        }
        Ok(Arc::new(Row { header: header.clone(), payload }))
    }

    pub fn decode(&self, coder: Coder<'_>, base: Option<Content>) -> Result<Content> {
        coder.decode(self.header.codec, &self.header.extent, &self.payload, base)
    }

    /// Applies `rows` in turn to `base`.
    pub fn decode_chain(coder: Coder<'_>, base: Option<Content>, rows: &[Arc<Row>]) -> Result<Content> {
        match rows.iter().try_fold(base, |base, row| row.decode(coder, base).map(Some))? {
            Some(content) => Ok(content),
            None => fail!(Damaged, "a chunk has no row"),
        }
    }

    pub fn repacked(&self) -> Result<PackedRow> {
        Ok(PackedRow::of(self.header.clone(), self.payload.pack(self.header.codec.form())?))
    }
}

/// A row on its way into a file.
#[derive(Debug, Clone)]
pub(crate) struct PackedRow {
    pub header: RowHeader,
    pub pages: Vec<Page>,
    pub parts: PartSums,
}

/// What it takes to fetch and check some of the parts with which a payload ends. Empty unless there are several tiles.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct PartSums {
    pub tile: Vec<u64>,
    /// The length of each, and the low half of its checksum.
    pub parts: Vec<(u32, u32)>,
}

/// Where a new row stands among the rows of its chunk.
#[derive(Default)]
pub(crate) struct Lineage {
    pub chain: Vec<RowId>,
    pub step: u64,
    pub settled: bool,
}

impl PackedRow {
    pub fn new(tensor_id: i64, id: RowId, coder: Coder<'_>, encoded: Encoded, lineage: Lineage) -> Self {
        let mut header = RowHeader {
            tensor_id,
            slot: coder.spec.slot(coder.origin),
            write_id: id.write_id,
            ordinal: id.ordinal,
            checksum: 0,
            origin: coder.origin.to_vec(),
            size: encoded.size(),
            extent: encoded.extent,
            codec: encoded.codec,
            chain: lineage.chain,
            step: lineage.step,
            settled: lineage.settled,
        };
        header.checksum = header.checksum_with(encoded.digest);
        PackedRow::of(header, encoded.pages)
    }

    /// Another payload under an old header.
    pub fn replacing(old: &RowHeader, encoded: Encoded) -> Self {
        let mut header = RowHeader { size: encoded.size(), ..old.clone() };
        header.checksum = header.checksum_with(encoded.digest);
        PackedRow::of(header, encoded.pages)
    }

    fn of(header: RowHeader, pages: Vec<Page>) -> Self {
        let parts = pages.first().and_then(|page| header.codec.implementation().parts(&header.extent, &page.body));
        let sums = |Parts { tile, parts }| PartSums {
            tile,
            parts: parts
                .into_iter()
                .flatten()
                .map(|part: bytes::Bytes| (part.len() as u32, checksum(&part) as u32))
                .collect(),
        };
        PackedRow { header, pages, parts: parts.filter(|split| split.parts.len() > 2).map(sums).unwrap_or_default() }
    }

    /// The bytes that an engine holds in memory for the payload.
    pub fn plain_size(&self) -> usize {
        self.pages.iter().map(|page| page.body.len().max(page.plain_len).max(8 * page.values)).sum()
    }
}

/// Whether a delta of `delta` bytes on a chain of `chain` bytes and `depth` rows is worth storing,
/// and keeps the bounds, for a chunk that takes `whole` bytes on its own.
pub(crate) fn delta_pays(delta: u64, chain: u64, depth: usize, whole: u64, chain_factor: f64) -> bool {
    depth <= MAX_CHAIN && delta * 10 <= whole * 9 && (chain + delta) as f64 <= chain_factor * whole as f64
}

/// Time-ordered, so that files of merged rows still have narrow statistics.
pub(crate) fn new_write_id() -> i64 {
    (chrono::Utc::now().timestamp_micros() << 10 | (random_bits() & 0x3ff) as i64) & i64::MAX
}

/// Gives out the ids of one write's rows. The ordinal's upper half is random too, so two writers
/// collide only if they start in the same microsecond and draw the same 41 bits.
#[derive(Debug)]
pub(crate) struct RowIds {
    write_id: i64,
    next: AtomicI64,
}

impl RowIds {
    pub fn new() -> Self {
        RowIds { write_id: new_write_id(), next: AtomicI64::new((random_bits() >> 33 << 32) as i64) }
    }

    pub fn next(&self) -> RowId {
        RowId { write_id: self.write_id, ordinal: self.next.fetch_add(1, Ordering::Relaxed) }
    }
}
