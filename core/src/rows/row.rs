//! Data rows. Each holds one state of one chunk, either whole or as a delta on another row, its base.
//!
//! A row is a header and a payload, which is the encoded cells. [`Row`] has the payload ready to decode, and
//! [`PackedRow`] has it as Parquet pages. A row's chain is the rows that it takes to decode it: a whole row, then each
//! delta in turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use ndlake_array::{Result, fail};
use serde::{Deserialize, Serialize};

use crate::chunk::codec::table::RowCodec;
use crate::chunk::coder::{Coder, Encoded};
use crate::chunk::content::Content;
use crate::chunk::page::Parts;
use crate::chunk::page::{Page, Payload};
use crate::chunk::wire::checksum;
use crate::columnar::column::Column;
use crate::history::entry::RowId;
use crate::history::ids::TensorId;
use crate::random::random_bits;

/// No chunk is ever more deltas away from a whole row.
pub(crate) const MAX_CHAIN: usize = 16;

/// Every column of a data row but its payload.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RowHeader {
    pub tensor_id: TensorId,
    /// The chunk's position packed into one number, which orders the chunks and lets file statistics find them.
    pub slot: i64,
    /// With `ordinal`, the id of the row, which never changes.
    pub write_id: i64,
    pub ordinal: i64,
    /// Covers the header and the payload.
    pub checksum: i64,
    pub origin: Vec<u64>,
    pub extent: Vec<u64>,
    pub codec: RowCodec,
    /// The rows that this one stands on: a whole row first, its own base last. Empty if this row is whole.
    pub chain: Vec<RowId>,
    /// For a writer's delta, how often the chunk has changed since it was last whole or compacted. Otherwise 0.
    pub step: u64,
    /// Whether compaction chose this encoding. It is also set for a link, which has no encoding to improve.
    pub settled: bool,
    /// The stored bytes of the payload.
    pub size: u64,
}

impl RowHeader {
    pub fn id(&self) -> RowId {
        RowId { write_id: self.write_id, ordinal: self.ordinal }
    }

    /// Whether this row is shorter than `base` along some axis.
    pub fn crops(&self, base: &RowHeader) -> bool {
        self.extent.iter().zip(&base.extent).any(|(own, base)| own < base)
    }

    /// The values of the columns whose bounds the log records for each file.
    pub fn key_columns(&self) -> [i64; 4] {
        [self.tensor_id.0, self.slot, self.write_id, self.ordinal]
    }

    /// The key of the row among a handle's local copies. The checksum tells a re-encoded row from its earlier form.
    pub fn copy_key(&self) -> [i64; 3] {
        [self.write_id, self.ordinal, self.checksum]
    }

    /// The checksum of this header together with a payload that has the given digest.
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
    /// Joins a header and a payload, if they match the header's checksum.
    pub fn verified(header: &RowHeader, payload: Payload) -> Result<Arc<Row>> {
        if header.checksum_with(payload.digest()) != header.checksum {
            fail!(Damaged, "checksum mismatch in the row for the chunk at {:?}", header.origin);
        }
        Ok(Arc::new(Row { header: header.clone(), payload }))
    }

    pub fn decode(&self, coder: Coder<'_>, base: Option<Content>) -> Result<Content> {
        coder.decode(self.header.codec, &self.header.extent, &self.payload, base)
    }

    /// Applies `rows` in turn to `base`. Without a base, the first row must be whole.
    pub fn decode_chain(coder: Coder<'_>, base: Option<Content>, rows: &[Arc<Row>]) -> Result<Content> {
        let mut content = base;
        for row in rows {
            content = Some(row.decode(coder, content)?);
        }
        match content {
            Some(content) => Ok(content),
            None => fail!(Damaged, "a chunk has no row"),
        }
    }

    /// The same row, ready to be written to another file.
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

/// Lets a read fetch and check only some parts of a tiled payload. The parts are what all tiles share and then each
/// tile, and they end the payload. Empty unless there are several tiles.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct PartSums {
    /// The shape of a tile.
    pub tile: Vec<u64>,
    /// The length of each part, and the low 32 bits of its checksum.
    pub parts: Vec<(u32, u32)>,
}

impl PartSums {
    fn of(Parts { tile, parts }: Parts) -> Self {
        let parts = parts.into_iter().flatten().map(|part| (part.len() as u32, checksum(&part) as u32)).collect();
        PartSums { tile, parts }
    }

    /// The bytes of all parts together.
    pub fn total_len(&self) -> u64 {
        self.parts.iter().map(|&(len, _)| u64::from(len)).sum()
    }
}

/// Where a new row stands among the rows of its chunk. The fields are those of [`RowHeader`].
#[derive(Default)]
pub(crate) struct Lineage {
    pub chain: Vec<RowId>,
    pub step: u64,
    pub settled: bool,
}

impl PackedRow {
    pub fn new(tensor_id: TensorId, id: RowId, coder: Coder<'_>, encoded: Encoded, lineage: Lineage) -> Self {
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

    /// A row with the header `old` and a new payload.
    pub fn replacing(old: &RowHeader, encoded: Encoded) -> Self {
        let mut header = RowHeader { size: encoded.size(), ..old.clone() };
        header.checksum = header.checksum_with(encoded.digest);
        PackedRow::of(header, encoded.pages)
    }

    fn of(header: RowHeader, pages: Vec<Page>) -> Self {
        let split = pages.first().and_then(|page| header.codec.implementation().parts(&header.extent, &page.body));
        let parts = split.filter(|split| split.parts.len() > 2).map(PartSums::of).unwrap_or_default();
        PackedRow { header, pages, parts }
    }

    /// The bytes that an engine holds in memory for the payload.
    pub fn plain_size(&self) -> usize {
        self.pages.iter().map(|page| page.body.len().max(page.plain_len).max(8 * page.values)).sum()
    }
}

/// Whether a delta is worth storing in place of a whole row: it must save a tenth, and keep its chain within the bounds
/// on length and size. The delta takes `delta` bytes, and stands on `depth` rows that take `chain` bytes. The whole row
/// takes `whole` bytes, and a chain may take `chain_factor` times as many.
pub(crate) fn delta_pays(delta: u64, chain: u64, depth: usize, whole: u64, chain_factor: f64) -> bool {
    depth <= MAX_CHAIN && delta * 10 <= whole * 9 && (chain + delta) as f64 <= chain_factor * whole as f64
}

/// A new id for a write. Ids grow with time, so that files of merged rows still have narrow statistics.
pub(crate) fn new_write_id() -> i64 {
    (chrono::Utc::now().timestamp_micros() << 10 | (random_bits() & 0x3ff) as i64) & i64::MAX
}

/// When the write with this id began, in microseconds.
pub(crate) fn time_of_write(write_id: i64) -> i64 {
    write_id >> 10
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
