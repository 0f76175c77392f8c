//! What a caller can say about a tensor that is written whole.

use std::str::FromStr;

use ndlake_array::{Error, Result, fail};

use crate::attributes::Attributes;
use crate::chunk::spec::Codec;

/// Which layout to use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LayoutChoice {
    /// That of the tensor being replaced if it still suits, else the smallest by estimate.
    #[default]
    Auto,
    Ftsf,
    Bsgs,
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
    /// Keep the last.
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

/// Whatever is `None` is taken from the tensor being replaced, or else has its default.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct WriteOptions {
    /// The layout.
    pub layout: LayoutChoice,
    /// Keeps [`LayoutChoice::Auto`] from storing a dense source that is mostly fill as sparse, and a
    /// list of cells that is mostly full as dense.
    pub keep_kind: bool,
    /// The shape of an FTSF chunk or a BSGS block.
    pub chunks: Option<Vec<u64>>,
    /// CSF's order of the axes, outermost first.
    pub axis_order: Option<Vec<usize>>,
    /// A name for each axis.
    pub dims: Option<Vec<String>>,
    /// For a sparse source: the shape, if it is larger than the source says.
    pub shape: Option<Vec<u64>>,
    /// The bytes of the fill value. For a sparse source the default is always zero.
    pub fill: Option<Vec<u8>>,
    /// The codec.
    pub codec: Option<Codec>,
    /// How far each stored float may be from the given one; 0 for not at all. Other dtypes are always exact.
    pub tolerance: Option<f64>,
    /// All of its attributes.
    pub attributes: Option<Attributes>,
}
