//! The options of a write.

use std::str::FromStr;

use ndlake_array::{Error, Result, fail};

use crate::attributes::Attributes;
use crate::chunk::spec::Codec;

/// How a tensor's cells are to be stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayoutChoice {
    /// Let ndlake choose: the layout of the tensor being replaced if it still suits, and otherwise one that suits the
    /// cells.
    #[default]
    Auto,
    /// Dense: chunks of one shape, each with all its cells.
    Ftsf,
    /// Sparse: blocks of one shape, each with only the cells that differ from the fill value.
    Bsgs,
    /// Sparse: the cells sorted by their coordinates, and cut into ranges of similar size.
    Csf,
}

impl FromStr for LayoutChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "ftsf" => Ok(Self::Ftsf),
            "bsgs" => Ok(Self::Bsgs),
            "csf" => Ok(Self::Csf),
            _ => fail!(Invalid, "unknown layout {text:?}; use auto, ftsf, bsgs or csf"),
        }
    }
}

/// What to do when a sparse source gives a coordinate more than once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Duplicates {
    /// Add the values, in the order given.
    #[default]
    Sum,
    /// Keep the value that was given last.
    Last,
    /// Refuse the write.
    Error,
}

impl FromStr for Duplicates {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "sum" => Ok(Self::Sum),
            "last" => Ok(Self::Last),
            "error" => Ok(Self::Error),
            _ => fail!(Invalid, "unknown rule for duplicates {text:?}; use sum, last or error"),
        }
    }
}

/// How to store and describe a tensor that is created or replaced.
///
/// Start from `WriteOptions::default()` and set fields. A field that is `None` is taken from the tensor being replaced,
/// or else has its default.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct WriteOptions {
    /// Whether to store the tensor as dense or sparse, and how. By default ndlake chooses.
    pub layout: LayoutChoice,
    /// Keeps [`LayoutChoice::Auto`] from storing a dense source that is mostly fill as sparse, and a
    /// list of cells that is mostly full as dense.
    pub keep_kind: bool,
    /// The shape of a dense chunk (FTSF) or a sparse block (BSGS).
    pub chunks: Option<Vec<u64>>,
    /// The order of the axes by which CSF sorts the cells, outermost first.
    pub axis_order: Option<Vec<usize>>,
    /// A name for each axis.
    pub dims: Option<Vec<String>>,
    /// The tensor's shape, for a sparse source. By default it is the shape that the source states, or else the smallest
    /// that holds its cells.
    pub shape: Option<Vec<u64>>,
    /// The value of the cells that are not stored, as the little-endian bytes of one cell. The default is zero. A
    /// sparse source never takes it from the tensor being replaced, but may state its own.
    pub fill: Option<Vec<u8>>,
    /// How chunks are compressed.
    pub codec: Option<Codec>,
    /// How far each stored float may be from the given one, which lets it compress better; 0 stores it exactly. Other
    /// dtypes are always exact.
    pub tolerance: Option<f64>,
    /// The tensor's attributes. They replace all that it had.
    pub attributes: Option<Attributes>,
}
