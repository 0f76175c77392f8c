//! What catalogs and chunk maps list.

use ndlake_array::Scalar;
use ndlake_array::{MAX_CHUNK_BYTES, Region, Result, Stats, damaged, fail, volume};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::tree::{Item, Node};
use crate::attributes::Attributes;
use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::chunk::spec::{Layout, TensorSpec};

/// The part of a row's key that makes it unique in the lake.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct RowId {
    pub write_id: i64,
    pub ordinal: i64,
}

/// One stored chunk, block or range of a tensor.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChunkEntry {
    /// The lowest coordinate that the row may hold; for CSF, in the layout's axis order.
    pub origin: Vec<u64>,
    /// Sparse only: where the box around the stored cells begins. A dense one begins at `origin`.
    pub low: Vec<u64>,
    pub extent: Vec<u64>,
    /// CSF: the last cell, in axis order. It must lie below the next entry's origin.
    /// A dense chunk that has moved: the origin that its rows state.
    pub last: Vec<u64>,
    pub row: RowId,
    /// A hint: the write ids in the row's chain when it was written.
    pub chain_writes: Vec<i64>,
    pub hash: [u8; 32],
    pub stats: Vec<i64>,
}

impl ChunkEntry {
    /// The entry for `content`, which is not all fill, still without its row.
    pub fn describe(coder: Coder<'_>, content: &Content, hash: [u8; 32]) -> Self {
        let Region { origin: low, extent } = coder.bounds(content);
        let (values, low, last) = match content {
            Content::Dense { cells, .. } => (&cells[..], Vec::new(), &[][..]),
            Content::Sparse(cells) if coder.spec.layout.chunks().is_some() => (cells.values(), low, &[][..]),
            Content::Sparse(cells) => (cells.values(), low, cells.point(cells.len() - 1)),
        };
        let stats = Stats::of(coder.spec.dtype, values).to_list();
        ChunkEntry {
            origin: coder.origin.to_vec(),
            low,
            extent,
            last: last.to_vec(),
            row: RowId::default(),
            chain_writes: Vec::new(),
            hash,
            stats,
        }
    }

    /// The entry for a link, whose cells nobody has read. Its hash is that of the link.
    pub fn unseen(chunk: Region, hash: [u8; 32]) -> Self {
        ChunkEntry {
            stats: vec![chunk.volume() as i64],
            origin: chunk.origin,
            low: Vec::new(),
            extent: chunk.extent,
            last: Vec::new(),
            row: RowId::default(),
            chain_writes: Vec::new(),
            hash,
        }
    }

    /// Whether it was made for a link. It stays so when compaction copies the cells in.
    pub fn is_unseen(&self) -> bool {
        self.stats.len() == 1
    }

    /// The origin under which its rows are filed.
    pub fn home(&self) -> &Vec<u64> {
        if self.low.is_empty() && !self.last.is_empty() { &self.last } else { &self.origin }
    }

    /// The same dense chunk at another place.
    pub fn moved_to(self, origin: Vec<u64>) -> Self {
        ChunkEntry { last: if *self.home() == origin { Vec::new() } else { self.home().clone() }, origin, ..self }
    }

    /// The number of stored cells.
    pub fn cell_count(&self) -> u64 {
        self.stats.first().map_or(0, |&count| count as u64)
    }

    /// For text, the bytes of the stored cells in memory.
    pub fn text_bytes(&self) -> u64 {
        let lengths = self.stats.get(5).map_or(0, |&sum| sum as u64);
        lengths.saturating_add(self.cell_count() * ndlake_array::text::PREFIX as u64).min(MAX_CHUNK_BYTES as u64)
    }

    /// Whether it has this rank, and sizes that a row can have.
    pub fn is_sound(&self, rank: usize) -> bool {
        let (corner, most) =
            if self.low.is_empty() { (&self.origin, MAX_CHUNK_BYTES as u64) } else { (&self.low, u64::MAX) };
        self.origin.len() == rank
            && self.extent.len() == rank
            && [&self.low, &self.last].iter().all(|point| [0, rank].contains(&point.len()))
            && corner.iter().zip(&self.extent).all(|(at, &len)| len > 0 && at.saturating_add(len) <= i64::MAX as u64)
            && volume(&self.extent) <= most
            && self.cell_count() <= MAX_CHUNK_BYTES as u64
    }

    /// The box around the stored cells.
    pub fn region(&self) -> Region {
        Region {
            origin: if self.low.is_empty() { &self.origin } else { &self.low }.clone(),
            extent: self.extent.clone(),
        }
    }
}

const GROUP: &str = "group";

/// One tensor of a catalog, or the attributes of a group under its name with a final `/`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TensorEntry {
    pub name: String,
    pub tensor_id: i64,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub fill: Vec<u8>,
    pub dims: Vec<String>,
    pub attributes: String,
    pub layout: String,
    /// The chunk or block shape, or CSF's axis order.
    pub grid: Vec<u64>,
    pub layout_reason: Option<String>,
    pub codec: String,
    pub map: Node<ChunkEntry>,
}

impl TensorEntry {
    /// A tensor with no stored cell.
    pub fn new(name: &str, spec: &TensorSpec) -> Result<Self> {
        spec.check()?;
        Ok(TensorEntry {
            name: name.to_owned(),
            tensor_id: spec.id(name),
            dtype: spec.dtype.to_string(),
            shape: spec.shape.clone(),
            fill: spec.fill.clone(),
            dims: spec.dims.clone(),
            attributes: TensorSpec::attributes_text(&with_description(spec))?,
            layout: spec.layout.name().to_owned(),
            grid: spec.grid(),
            layout_reason: spec.layout_reason.clone(),
            codec: spec.codec.name().to_owned(),
            map: Node::default(),
        })
    }

    pub fn group(key: &str, attributes: &Attributes) -> Result<Self> {
        let attributes = TensorSpec::attributes_text(attributes)?;
        Ok(TensorEntry { name: key.to_owned(), layout: GROUP.to_owned(), attributes, ..Default::default() })
    }

    pub fn is_group(&self) -> bool {
        self.layout == GROUP
    }

    /// Whether rows of the one mean the same in the other.
    pub fn shares_grid_with(&self, other: &TensorEntry) -> bool {
        (&self.dtype, &self.fill, &self.layout, &self.grid, &self.codec)
            == (&other.dtype, &other.fill, &other.layout, &other.grid, &other.codec)
    }

    pub fn parsed_attributes(&self) -> Result<Attributes> {
        serde_json::from_str(&self.attributes).map_err(damaged)
    }

    /// Whether steps were dropped or moved on the way from one to the other.
    pub fn has_other_steps_than(&self, other: &TensorEntry) -> Result<bool> {
        Ok(self.attributes != other.attributes && self.spec()?.step_ids != other.spec()?.step_ids)
    }

    /// Whether the two have the same attributes, whatever has happened to their steps.
    pub fn has_attributes_of(&self, other: &TensorEntry) -> Result<bool> {
        let without_ids = |entry: &TensorEntry| {
            let mut attributes = entry.parsed_attributes()?;
            attributes.remove(STEP_IDS_NOTE);
            Ok::<_, ndlake_array::Error>(attributes)
        };
        Ok(self.attributes == other.attributes || without_ids(self)? == without_ids(other)?)
    }

    pub fn spec(&self) -> Result<TensorSpec> {
        let layout = match self.layout.as_str() {
            "ftsf" => Some(Layout::Ftsf(self.grid.clone())),
            "bsgs" => Some(Layout::Bsgs(self.grid.clone())),
            "csf" => Some(Layout::Csf(self.grid.iter().map(|&axis| axis as usize).collect())),
            _ => None,
        };
        let (Some(layout), Ok(dtype), Ok(codec)) = (layout, self.dtype.parse(), self.codec.parse()) else {
            fail!(
                Unsupported,
                "tensor {:?} ({:?}, layout {:?}, codec {:?}) needs a newer ndlake",
                self.name,
                self.dtype,
                self.layout,
                self.codec
            );
        };
        let mut attributes = self.parsed_attributes()?;
        attributes.remove(FILL_NOTE);
        let tolerance = attributes.remove(TOLERANCE_NOTE).and_then(|note| note.as_f64());
        let step_ids = match attributes.remove(STEP_IDS_NOTE) {
            Some(Value::Array(ids)) => ids.iter().map(|id| id.as_i64().unwrap_or(0)).collect(),
            Some(id) => vec![id.as_i64().unwrap_or(0); self.shape.len()],
            None => Vec::new(),
        };
        let spec = TensorSpec {
            dtype,
            shape: self.shape.clone(),
            fill: self.fill.clone(),
            dims: self.dims.clone(),
            attributes,
            layout,
            layout_reason: self.layout_reason.clone(),
            codec,
            tolerance,
            step_ids,
        };
        spec.check().map_err(damaged)?;
        if !self.map.is_sound() || rank_of(&self.map).is_some_and(|rank| rank != spec.shape.len()) {
            fail!(Damaged, "the chunk map of {:?} is malformed", self.name);
        }
        Ok(spec)
    }
}

/// The fill value's parts as text, since SQL cannot make a number of bits.
const FILL_NOTE: &str = "_ndlake:fill";

const TOLERANCE_NOTE: &str = "_ndlake:tolerance";

/// A list with an id for each axis, or one id for all. Every writer of format 1 compares this key.
const STEP_IDS_NOTE: &str = "_ndlake:moved";

/// The attributes, and the parts of the description that have no field of their own.
fn with_description(spec: &TensorSpec) -> Attributes {
    let mut attributes = spec.attributes.clone();
    let part = spec.dtype.component();
    attributes.remove(TOLERANCE_NOTE);
    attributes.extend(spec.tolerance.map(|tolerance| (TOLERANCE_NOTE.to_owned(), tolerance.into())));
    attributes.remove(STEP_IDS_NOTE);
    if let Some(&first) = spec.step_ids.first() {
        let is_one_id = spec.step_ids.iter().all(|&id| id == first);
        attributes
            .insert(STEP_IDS_NOTE.to_owned(), if is_one_id { first.into() } else { spec.step_ids.clone().into() });
    }
    if spec.has_open_cells() {
        let text = |bits: &[u8]| match part.decode(bits) {
            Scalar::Int(whole) => whole.to_string(),
            number => format!("{:?}", number.to_f64()),
        };
        attributes.insert(FILL_NOTE.to_owned(), spec.fill.chunks(part.size()).map(text).collect());
    }
    attributes
}

fn rank_of(map: &Node<ChunkEntry>) -> Option<usize> {
    map.entries.first().map(|entry| entry.origin.len()).or(map.pages.first().map(|child| child.first.len()))
}

impl Item for ChunkEntry {
    type Key = Vec<u64>;
    const PAGE_WIDTH: usize = 64;
    /// The root lives in the catalog, which every commit to a neighbouring tensor rewrites.
    const ROOT_WIDTH: (usize, usize) = (4, 32);

    fn key(&self) -> &Vec<u64> {
        &self.origin
    }
    fn bounds(&self) -> Region {
        self.region()
    }

    fn are_sound(node: &Node<Self>) -> bool {
        let rank = rank_of(node).unwrap_or(0);
        node.entries.iter().all(|entry| entry.is_sound(rank))
            && node.pages.iter().all(|child| (child.first.len(), child.bounds.len()) == (rank, 2 * rank))
    }
}

impl Item for TensorEntry {
    type Key = String;
    const PAGE_WIDTH: usize = 32;

    fn key(&self) -> &String {
        &self.name
    }
}

pub(crate) fn same_cells(a: Option<&ChunkEntry>, b: Option<&ChunkEntry>) -> bool {
    a.map(|entry| entry.hash) == b.map(|entry| entry.hash)
}
