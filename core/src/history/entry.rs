//! The entries of a catalog, which lists the tensors of a version, and of a chunk map, which lists a tensor's rows.
//!
//! A row holds a dense chunk (layout FTSF), a sparse block (BSGS) or a sparse range of coordinates (CSF). A row that is
//! a delta has a *chain*: the rows that must be decoded before it. A *note* is an attribute whose key begins with
//! `_ndlake:`. Notes store the parts of a tensor's description that have no column, and users do not see them.
//!
//! A dense chunk has *moved* if dropping or reordering steps of an axis gave it another origin, while its rows stayed.

use ndlake_array::Scalar;
use ndlake_array::{MAX_CHUNK_BYTES, Region, Result, Stats, damaged, fail, volume};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ids::TensorId;
use super::tree::{Item, Node};
use crate::attributes::Attributes;
use crate::chunk::coder::Coder;
use crate::chunk::content::Content;
use crate::chunk::derived::Derived;
use crate::chunk::spec::{Layout, TensorSpec};

/// The part of a row's key that makes it unique in the lake: the write that made the row, and a number that tells that
/// write's rows apart.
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
    /// For a sparse row, where the box around the stored cells begins. Empty for a dense chunk, whose box begins at
    /// `origin`.
    pub low: Vec<u64>,
    /// The size of the box around the stored cells.
    pub extent: Vec<u64>,
    /// For CSF, the last cell, in axis order. It must lie below the next entry's origin. For a dense chunk that has
    /// moved, the origin that its rows were written for. Otherwise empty.
    pub last: Vec<u64>,
    pub row: RowId,
    /// The write ids in the row's chain when it was written. They let a reader open the chain's files together, and
    /// are only a hint, since maintenance may change the chain.
    pub chain_writes: Vec<i64>,
    /// The BLAKE3 hash of the cells, by which chunks are compared without reading them.
    pub hash: [u8; 32],
    /// The numbers of cells, of NaNs and of negative NaNs. If the cells have a range, the minimum, the maximum and the
    /// low and high halves of the sum follow. An entry that was made for a link has only the number of cells.
    pub stats: Vec<i64>,
}

impl ChunkEntry {
    /// The entry for `content`, which must not be all fill. The caller sets `row` and `chain_writes`.
    pub fn describe(coder: Coder<'_>, content: &Content, hash: [u8; 32]) -> Self {
        let Region { origin: corner, extent } = coder.bounds(content);
        let is_csf = coder.spec.layout.chunks().is_none();
        let (values, low) = match content {
            Content::Dense { cells, .. } => (&cells[..], Vec::new()),
            Content::Sparse(cells) => (cells.values(), corner),
        };
        let last = match content {
            Content::Sparse(cells) if is_csf => cells.point(cells.len() - 1).to_vec(),
            _ => Vec::new(),
        };

        ChunkEntry {
            origin: coder.origin.to_vec(),
            low,
            extent,
            last,
            row: RowId::default(),
            chain_writes: Vec::new(),
            hash,
            stats: Stats::of(coder.spec.dtype, values).to_list(),
        }
    }

    /// The entry for a link to cells in an outside file. Nobody has read those cells, so the entry has no statistics
    /// but their number, and `hash` is the hash of the link.
    pub fn for_link(chunk: Region, hash: [u8; 32]) -> Self {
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

    /// Whether the entry was made for a link. That stays true after compaction has copied the cells into the lake.
    pub fn is_for_link(&self) -> bool {
        self.stats.len() == 1
    }

    /// The origin under which the chunk's rows are stored. It differs from `origin` only if a dense chunk has moved.
    pub fn row_origin(&self) -> &Vec<u64> {
        if self.low.is_empty() && !self.last.is_empty() { &self.last } else { &self.origin }
    }

    /// The column `slot` of the chunk's rows, for an entry as the tensor with this `spec` sees it.
    pub fn slot(&self, spec: &TensorSpec) -> i64 {
        if self.low.is_empty() { spec.slot(self.row_origin()) } else { spec.slot(&spec.key(&self.origin)) }
    }

    /// The entry of the same dense chunk at another origin. The chunk's rows stay as they are.
    pub fn moved_to(self, origin: Vec<u64>) -> Self {
        let last = if *self.row_origin() == origin { Vec::new() } else { self.row_origin().clone() };
        ChunkEntry { origin, last, ..self }
    }

    /// The number of stored cells.
    pub fn cell_count(&self) -> u64 {
        self.stats.first().map_or(0, |&count| count as u64)
    }

    /// For a chunk of text, the bytes that its cells take in memory.
    pub fn text_bytes(&self) -> u64 {
        // The statistics count a text as its length, so their sum is the length of all texts.
        const SUM_INDEX: usize = 5;
        let lengths = self.stats.get(SUM_INDEX).map_or(0, |&sum| sum as u64);
        let prefixes = self.cell_count() * ndlake_array::text::PREFIX as u64;
        lengths.saturating_add(prefixes).min(MAX_CHUNK_BYTES as u64)
    }

    /// Whether the entry has this rank, and sizes that a row can have.
    pub fn is_sound(&self, rank: usize) -> bool {
        let max_volume = if self.low.is_empty() { MAX_CHUNK_BYTES as u64 } else { u64::MAX };
        let is_valid_axis = |(at, &len): (&u64, &u64)| len > 0 && at.saturating_add(len) <= i64::MAX as u64;

        self.origin.len() == rank
            && self.extent.len() == rank
            && [&self.low, &self.last].iter().all(|point| [0, rank].contains(&point.len()))
            && self.corner().iter().zip(&self.extent).all(is_valid_axis)
            && volume(&self.extent) <= max_volume
            && self.cell_count() <= MAX_CHUNK_BYTES as u64
    }

    /// Where the box around the stored cells begins.
    fn corner(&self) -> &[u64] {
        if self.low.is_empty() { &self.origin } else { &self.low }
    }

    /// The box around the stored cells.
    pub fn region(&self) -> Region {
        Region { origin: self.corner().to_vec(), extent: self.extent.clone() }
    }
}

/// The `layout` of an entry that holds a group's attributes.
const GROUP: &str = "group";

/// One tensor of a catalog, or the attributes of a group under its name with a final `/`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TensorEntry {
    pub name: String,
    pub tensor_id: TensorId,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub fill: Vec<u8>,
    pub dims: Vec<String>,
    /// A JSON object of the user's attributes and the notes.
    pub attributes: String,
    pub layout: String,
    /// The chunk or block shape, or CSF's axis order.
    pub grid: Vec<u64>,
    pub layout_reason: Option<String>,
    pub codec: String,
    /// The root of the chunk map.
    pub map: Node<ChunkEntry>,
}

impl TensorEntry {
    /// A tensor with no stored cell.
    pub fn new(name: &str, spec: &TensorSpec) -> Result<Self> {
        spec.check()?;
        Ok(TensorEntry {
            name: name.to_owned(),
            tensor_id: TensorId::of(name, spec),
            dtype: spec.dtype.to_string(),
            shape: spec.shape.clone(),
            fill: spec.fill.clone(),
            dims: spec.dims.clone(),
            attributes: TensorSpec::attributes_text(&attributes_with_notes(spec))?,
            layout: spec.layout.name().to_owned(),
            grid: spec.grid(),
            layout_reason: spec.layout_reason.clone(),
            codec: spec.codec.name().to_owned(),
            map: Node::default(),
        })
    }

    /// The entry for a group's attributes. `key` is the group's name with a final `/`.
    pub fn group(key: &str, attributes: &Attributes) -> Result<Self> {
        let attributes = TensorSpec::attributes_text(attributes)?;
        Ok(TensorEntry { name: key.to_owned(), layout: GROUP.to_owned(), attributes, ..Default::default() })
    }

    pub fn is_group(&self) -> bool {
        self.layout == GROUP
    }

    /// Whether a row of this tensor would mean the same cells in `other`.
    pub fn shares_grid_with(&self, other: &TensorEntry) -> bool {
        (&self.dtype, &self.fill, &self.layout, &self.grid, &self.codec)
            == (&other.dtype, &other.fill, &other.layout, &other.grid, &other.codec)
    }

    /// The attributes, including the notes.
    pub fn parsed_attributes(&self) -> Result<Attributes> {
        serde_json::from_str(&self.attributes).map_err(damaged)
    }

    /// The offset of the chunk map's keys; empty if there is none. [`TensorEntry::spec`] refuses a malformed one.
    pub fn offset(&self) -> Vec<u64> {
        let attributes = self.attributes.contains(OFFSET_NOTE).then(|| self.parsed_attributes().ok()).flatten();
        let note = attributes.and_then(|mut attributes| attributes.remove(OFFSET_NOTE));
        note.and_then(|note| serde_json::from_value(note).ok()).unwrap_or_default()
    }

    /// The tensor's part in a materialized view, if it has one.
    pub fn derived(&self) -> Result<Option<Derived>> {
        if !self.attributes.contains(DERIVED_NOTE) {
            return Ok(None);
        }
        self.parsed_attributes()?.remove(DERIVED_NOTE).map(serde_json::from_value).transpose().map_err(damaged)
    }

    /// The same entry with this part in a materialized view, or with none.
    pub fn with_derived(mut self, derived: Option<&Derived>) -> Result<Self> {
        if derived.is_some() || self.attributes.contains(DERIVED_NOTE) {
            let mut attributes = self.parsed_attributes()?;
            note_derived(&mut attributes, derived);
            self.attributes = TensorSpec::attributes_text(&attributes)?;
        }
        Ok(self)
    }

    /// Whether steps along an axis were dropped or moved between this version of the tensor and `other`.
    pub fn has_other_steps_than(&self, other: &TensorEntry) -> Result<bool> {
        Ok(self.attributes != other.attributes && self.spec()?.step_ids != other.spec()?.step_ids)
    }

    /// Whether the two tensors have the same attributes, apart from the notes on dropped and moved steps.
    pub fn has_attributes_of(&self, other: &TensorEntry) -> Result<bool> {
        let without_ids = |entry: &TensorEntry| {
            let mut attributes = entry.parsed_attributes()?;
            attributes.remove(STEP_IDS_NOTE);
            attributes.remove(OFFSET_NOTE);
            Ok::<_, ndlake_array::Error>(attributes)
        };
        Ok(self.attributes == other.attributes || without_ids(self)? == without_ids(other)?)
    }

    /// Parses and checks the tensor's description.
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
        let derived = attributes.shift_remove(DERIVED_NOTE).map(serde_json::from_value).transpose().map_err(damaged)?;
        attributes.remove(FILL_NOTE);
        let tolerance = attributes.remove(TOLERANCE_NOTE).and_then(|note| note.as_f64());
        let step_ids = match attributes.remove(STEP_IDS_NOTE) {
            Some(Value::Array(ids)) => ids.iter().map(|id| id.as_i64().unwrap_or(0)).collect(),
            Some(id) => vec![id.as_i64().unwrap_or(0); self.shape.len()],
            None => Vec::new(),
        };
        let offset = attributes.remove(OFFSET_NOTE).map(serde_json::from_value).transpose().map_err(damaged)?;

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
            derived,
            step_ids,
            offset: offset.unwrap_or_default(),
        };
        spec.check().map_err(damaged)?;
        if !self.map.is_sound() || rank_of(&self.map).is_some_and(|rank| rank != spec.shape.len()) {
            fail!(Damaged, "the chunk map of {:?} is malformed", self.name);
        }
        Ok(spec)
    }
}

/// With the codec `open`, the fill value as text, or its two parts if it is complex. SQL cannot turn bits into a
/// number.
const FILL_NOTE: &str = "_ndlake:fill";

/// The most by which a writer may change a float that it is given.
const TOLERANCE_NOTE: &str = "_ndlake:tolerance";

/// Ids that change when steps of an axis are dropped or moved: a list with one for each axis, or one id for all axes.
/// Every writer of format 1 compares this note to find conflicts.
const STEP_IDS_NOTE: &str = "_ndlake:moved";

/// For each axis, by how much the keys of the chunk map exceed the origins of their chunks.
const OFFSET_NOTE: &str = "_ndlake:offset";

/// The tensor's part in a materialized view.
const DERIVED_NOTE: &str = "_ndlake:derived";

fn note_derived(attributes: &mut Attributes, derived: Option<&Derived>) {
    attributes.shift_remove(DERIVED_NOTE);
    if let Some(derived) = derived {
        attributes.insert(DERIVED_NOTE.to_owned(), serde_json::json!(derived));
    }
}

/// The tensor's attributes, with notes for the parts of its description that have no field of their own.
fn attributes_with_notes(spec: &TensorSpec) -> Attributes {
    let mut attributes = spec.attributes.clone();

    attributes.remove(TOLERANCE_NOTE);
    if let Some(tolerance) = spec.tolerance {
        attributes.insert(TOLERANCE_NOTE.to_owned(), tolerance.into());
    }

    attributes.remove(STEP_IDS_NOTE);
    if let Some(&first) = spec.step_ids.first() {
        let is_one_id = spec.step_ids.iter().all(|&id| id == first);
        let ids: Value = if is_one_id { first.into() } else { spec.step_ids.clone().into() };
        attributes.insert(STEP_IDS_NOTE.to_owned(), ids);
    }

    attributes.remove(OFFSET_NOTE);
    if !spec.offset.is_empty() {
        attributes.insert(OFFSET_NOTE.to_owned(), spec.offset.clone().into());
    }

    if spec.has_open_cells() {
        let component = spec.dtype.component();
        let text = |bits: &[u8]| match component.decode(bits) {
            Scalar::Int(whole) => whole.to_string(),
            number => format!("{:?}", number.to_f64()),
        };
        attributes.insert(FILL_NOTE.to_owned(), spec.fill.chunks(component.size()).map(text).collect());
    }
    note_derived(&mut attributes, spec.derived.as_ref());
    attributes
}

/// The length of the first key in a node of a chunk map; `None` if the node is empty.
fn rank_of(map: &Node<ChunkEntry>) -> Option<usize> {
    map.entries.first().map(|entry| entry.origin.len()).or(map.pages.first().map(|child| child.first.len()))
}

impl Item for ChunkEntry {
    type Key = Vec<u64>;
    const PAGE_WIDTH: usize = 64;
    // The root is small because it is stored in the catalog, and every commit to a neighbouring tensor rewrites it.
    const ROOT_ENTRIES: usize = 4;
    const ROOT_CHILDREN: usize = 32;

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

/// Whether two chunks hold the same cells, judged by their hashes. `None` is a chunk that is all fill.
pub(crate) fn same_cells(a: Option<&ChunkEntry>, b: Option<&ChunkEntry>) -> bool {
    a.map(|entry| entry.hash) == b.map(|entry| entry.hash)
}
