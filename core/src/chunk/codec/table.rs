//! The table of all row codecs, and the handle by which a row names one.
//!
//! A *row index* is the part of a data file that says where each of its rows lies. A *reader feature* is a name that a
//! lake records once it uses a newer codec, so that releases without that codec refuse the lake.

use std::fmt;

use ndlake_array::{Error, Result, fail};
use serde::{Deserialize, Serialize};

use super::contract::ChunkCodec;
use super::{cells, patch, predict, raw, shuffle, subtract};
use crate::chunk::page::Form;

struct Entry {
    /// The codec's number in a data file's row index.
    number: u8,
    /// The reader feature that a lake names once it has such a row.
    feature: Option<&'static str>,
    codec: &'static dyn ChunkCodec,
}

/// The feature of the codecs that store dense numbers as lists.
pub(crate) const OPEN_CELLS: &str = "openCells";

const TILES_NUMBER: u8 = 9;
const LINK_NUMBER: u8 = 10;

/// The order matters: a whole row gets the first codec that accepts it. A delta gets the one that makes it smallest.
static CODECS: &[Entry] = &[
    Entry { number: 0, feature: None, codec: &raw::Raw },
    #[cfg(test)]
    Entry { number: 255, feature: Some("countingCodec"), codec: &super::counting::Counting },
    Entry { number: TILES_NUMBER, feature: Some("tiledChunks"), codec: &super::tiles::Tiles },
    Entry { number: 2, feature: None, codec: &predict::Predict },
    Entry { number: 1, feature: None, codec: &shuffle::Shuffle },
    Entry { number: 4, feature: None, codec: &patch::Patch },
    Entry { number: 3, feature: None, codec: &subtract::Subtract },
    Entry { number: 5, feature: None, codec: &cells::AllCells },
    Entry { number: 6, feature: None, codec: &cells::ChangedCells },
    Entry { number: 7, feature: Some(OPEN_CELLS), codec: &super::open::Values },
    Entry { number: 8, feature: Some(OPEN_CELLS), codec: &super::open::Updates },
    Entry { number: LINK_NUMBER, feature: Some("linkedChunks"), codec: &super::link::Link },
];

/// Names of ndlake features.
pub(crate) type FeatureSet = std::collections::BTreeSet<String>;

/// The `codec` column: what a row's payload means.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(into = "u8", try_from = "u8")]
pub(crate) struct RowCodec(&'static Entry);

impl RowCodec {
    pub fn all() -> impl Iterator<Item = RowCodec> {
        CODECS.iter().map(RowCodec)
    }

    pub fn named(name: &str) -> Result<Self> {
        match Self::all().find(|codec| codec.name() == name) {
            Some(codec) => Ok(codec),
            None => fail!(Damaged, "unknown codec {name:?}"),
        }
    }

    pub fn numbered(number: u8) -> Result<Self> {
        match Self::all().find(|codec| codec.number() == number) {
            Some(codec) => Ok(codec),
            None => fail!(Damaged, "unknown codec number {number}"),
        }
    }

    pub fn number(self) -> u8 {
        self.0.number
    }

    pub fn feature(self) -> Option<&'static str> {
        self.0.feature
    }

    pub fn implementation(self) -> &'static dyn ChunkCodec {
        self.0.codec
    }

    pub fn name(self) -> &'static str {
        self.0.codec.name()
    }

    pub fn form(self) -> Form {
        self.0.codec.form()
    }

    /// Whether the codec's payloads have parts that can be fetched alone. A row index says where those lie.
    pub fn has_parts(self) -> bool {
        self.number() == TILES_NUMBER
    }

    /// Whether the codec's rows refer to cells in outside files.
    pub fn is_link(self) -> bool {
        self.number() == LINK_NUMBER
    }

    pub fn is_delta(self) -> bool {
        self.0.codec.is_delta()
    }
}

impl PartialEq for RowCodec {
    fn eq(&self, other: &Self) -> bool {
        self.number() == other.number()
    }
}

impl fmt::Debug for RowCodec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl From<RowCodec> for u8 {
    fn from(codec: RowCodec) -> u8 {
        codec.number()
    }
}

impl TryFrom<u8> for RowCodec {
    type Error = Error;

    fn try_from(number: u8) -> Result<Self> {
        RowCodec::numbered(number)
    }
}
