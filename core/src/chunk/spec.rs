//! A tensor's description: everything about it but its cells.
//!
//! Cells are stored in *rows* of the Delta table, and the layout says which cells a row holds. A *step* is one position
//! along an axis, such as one time. *Open* cells are dense numbers stored as Parquet lists, which other engines can
//! read.

use std::ops::Range;

use ndlake_array::limits::check_shape;
use ndlake_array::{DType, Error, MAX_CHUNK_BYTES, Result, fail, volume};

use super::derived::Derived;
use crate::attributes::Attributes;

/// The most cells in a BSGS block, since they are numbered with a BIGINT.
pub(crate) const MAX_BLOCK_VOLUME: u64 = 1 << 62;
/// The most cells in a chunk with the codec `open`. Engines hold each number of a list in 8 bytes.
const MAX_OPEN_CELLS: u64 = MAX_CHUNK_BYTES as u64 / 16;
/// The most bytes in the fill value of a text tensor, with its length prefix.
const MAX_TEXT_FILL: usize = 1024 + ndlake_array::text::PREFIX;
const MAX_ATTRIBUTE_BYTES: usize = 4 << 20;

/// How a tensor's cells are divided among rows.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// Dense: one row per chunk of this shape.
    Ftsf(Vec<u64>),
    /// Sparse: one row per non-empty block of this shape.
    Bsgs(Vec<u64>),
    /// Sparse: one row per range of coordinates, compared in this order of axes.
    Csf(Vec<usize>),
}

impl Layout {
    /// `ftsf`, `bsgs` or `csf`.
    pub fn name(&self) -> &'static str {
        match self {
            Layout::Ftsf(_) => "ftsf",
            Layout::Bsgs(_) => "bsgs",
            Layout::Csf(_) => "csf",
        }
    }

    /// Whether only cells that differ from the fill value are stored and listed.
    pub fn is_sparse(&self) -> bool {
        !matches!(self, Layout::Ftsf(_))
    }

    /// The shape of a chunk or block, for layouts with a regular grid.
    pub fn chunks(&self) -> Option<&[u64]> {
        match self {
            Layout::Ftsf(chunks) | Layout::Bsgs(chunks) => Some(chunks),
            Layout::Csf(_) => None,
        }
    }
}

/// How a tensor's rows are encoded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Codec {
    /// The smallest of the lossless codecs and deltas, chosen per chunk.
    #[default]
    Auto,
    /// Bare little-endian cells, compressed only by Parquet, and never a delta.
    Raw,
    /// Dense cells and their deltas as Parquet lists of numbers, which other engines read in SQL.
    Open,
}

impl Codec {
    /// `auto`, `raw` or `open`.
    pub fn name(self) -> &'static str {
        match self {
            Codec::Auto => "auto",
            Codec::Raw => "raw",
            Codec::Open => "open",
        }
    }
}

impl std::str::FromStr for Codec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Codec::Auto),
            "raw" => Ok(Codec::Raw),
            "open" => Ok(Codec::Open),
            _ => fail!(Invalid, "unknown codec {text:?}; use auto, raw or open"),
        }
    }
}

/// The prefix of `layout_reason` if ndlake chose a sparse layout for dense input.
const CAME_DENSE: &str = "dense input: ";
/// The prefix of `layout_reason` if ndlake chose a dense layout for sparse input.
const CAME_SPARSE: &str = "sparse input: ";

/// A tensor's description at one version.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// The type of the cells.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<u64>,
    /// The bytes of a cell that was never written.
    pub fill: Vec<u8>,
    /// A name for each axis, or none at all.
    pub dims: Vec<String>,
    /// The user's attributes.
    pub attributes: Attributes,
    /// How cells are divided among rows.
    pub layout: Layout,
    /// Why ndlake chose this layout; `None` if the user gave all of it.
    pub layout_reason: Option<String>,
    /// How rows are encoded.
    pub codec: Codec,
    /// How far a stored float may be from the one that was written. `None` if every bit is kept.
    pub tolerance: Option<f64>,
    /// Its part in a materialized view; `None` for an ordinary tensor.
    pub derived: Option<Derived>,
    /// For each axis, a number that changes whenever steps of it are dropped or moved. Empty if none ever were.
    pub(crate) step_ids: Vec<i64>,
    /// For each axis, how many steps have been dropped from its start while the chunks kept their keys. Empty if none.
    pub(crate) offset: Vec<u64>,
}

impl TensorSpec {
    /// Describes dense cells that are not stored, and have neither attributes nor dimension names.
    pub fn new(dtype: DType, shape: Vec<u64>) -> Self {
        TensorSpec {
            dtype,
            fill: vec![0; dtype.size()],
            dims: Vec::new(),
            attributes: Attributes::new(),
            layout: Layout::Ftsf(vec![1; shape.len()]),
            layout_reason: None,
            codec: Codec::default(),
            tolerance: None,
            derived: None,
            step_ids: Vec::new(),
            offset: Vec::new(),
            shape,
        }
    }

    /// Whether the tensor consists of all its cells, and not only of those that differ from the fill value. If the user
    /// chose the layout, the layout decides. Otherwise it is whether the cells were written as a dense array.
    pub fn is_dense(&self) -> bool {
        let reason = self.layout_reason.as_deref().unwrap_or_default();
        if self.layout.is_sparse() { reason.starts_with(CAME_DENSE) } else { !reason.starts_with(CAME_SPARSE) }
    }

    /// Records in `layout_reason` whether the input was dense, if ndlake has chosen a layout of the other kind.
    pub(crate) fn note_form(&mut self, came_dense: bool) {
        let is_other_kind = self.layout.is_sparse() == came_dense;
        let Some(reason) = &mut self.layout_reason else { return };
        let plain = reason.trim_start_matches(CAME_DENSE).trim_start_matches(CAME_SPARSE);
        let form = if came_dense { CAME_DENSE } else { CAME_SPARSE };
        *reason = if is_other_kind { format!("{form}{plain}") } else { plain.to_owned() };
    }

    /// A number that is the same in two versions of a tensor unless steps of `axis` were dropped or moved between them.
    pub fn step_id(&self, axis: usize) -> i64 {
        self.step_ids.get(axis).copied().unwrap_or(0)
    }

    /// How many steps have been dropped from the start of `axis` in whole chunks, at no cost.
    pub fn steps_dropped(&self, axis: usize) -> u64 {
        self.offset.get(axis).copied().unwrap_or(0)
    }

    /// Gives `axis` a new step id after its steps were dropped or moved. The id is a hash of the old id and of the runs
    /// in `steps`, so workers that make the same change get the same id.
    pub(crate) fn change_step_id(&mut self, axis: usize, steps: &[Range<u64>]) {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.step_id(axis).to_le_bytes());
        for run in steps {
            hasher.update(&run.start.to_le_bytes()).update(&run.end.to_le_bytes());
        }

        // The id has 48 bits, so that it survives a JSON reader that parses numbers as doubles.
        let id = hasher.finalize().as_bytes()[..6].iter().fold(0, |id, &byte| id << 8 | i64::from(byte));
        self.step_ids.resize(self.shape.len(), 0);
        self.step_ids[axis] = id;
    }

    /// The name of each axis: its own, else `d0`, `d1` and so on.
    pub fn dim_names(&self) -> Vec<String> {
        (0..self.shape.len()).map(|axis| self.dims.get(axis).cloned().unwrap_or_else(|| format!("d{axis}"))).collect()
    }

    /// The bytes of memory to plan for each cell. For text it is a guess from the size of the chunks.
    pub fn cell_bytes(&self) -> u64 {
        const TEXT_CHUNK_BYTES: u64 = 8 << 20;
        match self.layout.chunks().filter(|_| self.dtype.is_text()) {
            Some(chunks) => (TEXT_CHUNK_BYTES / volume(chunks)).max(32),
            None => self.dtype.size() as u64,
        }
    }

    /// Whether dense numbers are stored as lists. Sparse cells and text are open with any codec.
    pub(crate) fn has_open_cells(&self) -> bool {
        self.codec == Codec::Open && !self.layout.is_sparse() && !self.dtype.is_text()
    }

    /// Fails if the parts of the description do not fit together, or exceed a limit of the format.
    pub(crate) fn check(&self) -> Result<()> {
        check_shape(&self.shape)?;
        self.check_cells()?;
        self.check_dims()?;
        self.check_offset()?;
        self.check_layout()
    }

    fn check_cells(&self) -> Result<()> {
        if self.dtype.is_text() && (self.layout.is_sparse() || self.fill.len() > MAX_TEXT_FILL) {
            fail!(
                Invalid,
                "{} takes the layout ftsf, in which a chunk without cells costs nothing, and a fill value of at most 1 KiB",
                self.dtype
            );
        }
        if let Some(tolerance) = self.tolerance.filter(|tolerance| !(tolerance.is_finite() && *tolerance > 0.0)) {
            fail!(Invalid, "a tolerance must be a positive number, or 0 for none, and not {tolerance}");
        }
        if !self.dtype.is_cell(&self.fill) {
            fail!(Invalid, "a fill value of {} bytes does not fit {}", self.fill.len(), self.dtype);
        }
        Ok(())
    }

    fn check_dims(&self) -> Result<()> {
        let rank = self.shape.len();
        if !self.dims.is_empty() && self.dims.len() != rank {
            fail!(Invalid, "{} dimension names for a tensor of rank {rank}", self.dims.len());
        }
        for dim in &self.dims {
            if dim.is_empty() || dim.len() > 256 || dim.chars().any(char::is_control) {
                fail!(Invalid, "{dim:?} cannot name a dimension: use 1 to 256 bytes without control characters");
            }
        }
        Ok(())
    }

    fn check_offset(&self) -> Result<()> {
        let chunks = self.layout.chunks().unwrap_or_default();
        let fits = |((offset, chunk), len): ((&u64, &u64), &u64)| {
            offset.is_multiple_of(*chunk) && offset.saturating_add(*len) <= i64::MAX as u64
        };
        let is_valid = self.offset.len() == chunks.len() && self.offset.iter().zip(chunks).zip(&self.shape).all(fits);
        if !self.offset.is_empty() && !is_valid {
            fail!(
                Limit,
                "the shape {:?} does not fit behind the {:?} steps that were dropped",
                self.shape,
                self.offset
            );
        }
        Ok(())
    }

    fn check_layout(&self) -> Result<()> {
        let rank = self.shape.len();
        if self.layout.is_sparse() && rank == 0 {
            fail!(Invalid, "a tensor of rank 0 cannot be sparse; use the layout ftsf");
        }
        if let Some(chunks) = self.layout.chunks() {
            check_chunks(chunks, rank)?;
        }

        match &self.layout {
            Layout::Ftsf(chunks) if volume(chunks).saturating_mul(self.fill.len() as u64) > MAX_CHUNK_BYTES as u64 => {
                fail!(
                    Limit,
                    "chunks of shape {chunks:?} exceed the limit of {} MiB; choose smaller ones",
                    MAX_CHUNK_BYTES >> 20
                )
            }
            Layout::Ftsf(chunks) if self.has_open_cells() && volume(chunks) > MAX_OPEN_CELLS => {
                fail!(Limit, "with the codec open a chunk has at most {MAX_OPEN_CELLS} cells, and {chunks:?} has more")
            }
            Layout::Bsgs(block) if volume(block) > MAX_BLOCK_VOLUME => {
                fail!(Limit, "blocks of shape {block:?} exceed the limit of 2^62 cells; choose smaller ones")
            }
            Layout::Csf(order) if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) => {
                fail!(Invalid, "the axis order {order:?} must list each of the {rank} axes once, counting from 0")
            }
            _ => Ok(()),
        }
    }

    /// The attributes as the JSON text that a catalog stores. Fails if the text is too large or could not be read back.
    pub(crate) fn attributes_text(attributes: &Attributes) -> Result<String> {
        let text = serde_json::Value::Object(crate::typed::without_stale_types(attributes)).to_string();
        if text.len() > MAX_ATTRIBUTE_BYTES {
            fail!(Limit, "the attributes take {} bytes as JSON; the limit is {MAX_ATTRIBUTE_BYTES}", text.len());
        }
        // What the parser refuses, such as very deep nesting, could be written but never read.
        if let Err(error) = serde_json::from_str::<Attributes>(&text) {
            fail!(Limit, "the attributes cannot be stored: {error}");
        }
        Ok(text)
    }
}

fn check_chunks(chunks: &[u64], rank: usize) -> Result<()> {
    if chunks.len() != rank || chunks.contains(&0) {
        fail!(Invalid, "the chunk shape {chunks:?} must have {rank} positive lengths, one for each axis");
    }
    Ok(())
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
        match &self.layout {
            Layout::Ftsf(chunks) | Layout::Bsgs(chunks) => chunks.clone(),
            Layout::Csf(order) => order.iter().map(|&axis| axis as u64).collect(),
        }
    }

    /// The inverse of [`TensorSpec::storage_order`].
    pub(crate) fn natural_order(&self) -> Vec<usize> {
        let mut inverse = vec![0; self.shape.len()];
        for (level, axis) in self.storage_order().into_iter().enumerate() {
            inverse[axis] = level;
        }
        inverse
    }

    /// The key in the chunk map of the chunk at `origin`, which is also the origin of a new row for it.
    pub(crate) fn key(&self, origin: &[u64]) -> Vec<u64> {
        let offsets = self.offset.iter().chain(std::iter::repeat(&0));
        origin.iter().zip(offsets).map(|(at, offset)| at + offset).collect()
    }

    /// The `slot` column: a number that orders rows like their origins, and does not change when the tensor grows.
    ///
    /// It packs the row's index along each axis into 62 bits, with the first axis highest. At the first index that is
    /// too large for its bits, those bits and all lower ones are set.
    pub(crate) fn slot(&self, origin: &[u64]) -> i64 {
        // Each later axis gets an equal share of the bits, and the first axis gets the rest.
        let share = 62 / (origin.len() + 1) as u32;
        let mut slot = 0u64;
        let mut shift = share * origin.len().saturating_sub(1) as u32;
        for (axis, &at) in origin.iter().enumerate() {
            let index = at / self.layout.chunks().and_then(|chunks| chunks.get(axis)).unwrap_or(&1);
            let bits = if axis == 0 { 62 - shift } else { share };
            if index >> bits != 0 {
                return (slot | ((1 << (shift + bits)) - 1)) as i64;
            }
            slot |= index << shift;
            shift = shift.saturating_sub(share);
        }
        slot as i64
    }
}
