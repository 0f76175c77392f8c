//! Every row codec.

use std::fmt;

use ndlake_array::{Error, Result, fail};
use serde::{Deserialize, Serialize};

use super::contract::ChunkCodec;
use super::{cells, patch, predict, raw, shuffle, subtract};
use crate::chunk::page::Form;

struct Entry {
    /// Its number in a row index.
    number: u8,
    /// The reader feature that a lake names once it has such a row.
    feature: Option<&'static str>,
    codec: &'static dyn ChunkCodec,
}

pub(crate) const OPEN_CELLS: &str = "openCells";

/// A whole row gets the first codec that takes it, and a delta the smallest.
static CODECS: &[Entry] = &[
    Entry { number: 0, feature: None, codec: &raw::Raw },
    #[cfg(test)]
    Entry { number: 255, feature: Some("countingCodec"), codec: &super::counting::Counting },
    Entry { number: 9, feature: Some("tiledChunks"), codec: &super::tiles::Tiles },
    Entry { number: 2, feature: None, codec: &predict::Predict },
    Entry { number: 1, feature: None, codec: &shuffle::Shuffle },
    Entry { number: 4, feature: None, codec: &patch::Patch },
    Entry { number: 3, feature: None, codec: &subtract::Subtract },
    Entry { number: 5, feature: None, codec: &cells::AllCells },
    Entry { number: 6, feature: None, codec: &cells::ChangedCells },
    Entry { number: 7, feature: Some(OPEN_CELLS), codec: &super::open::Values },
    Entry { number: 8, feature: Some(OPEN_CELLS), codec: &super::open::Updates },
    Entry { number: 10, feature: Some("linkedChunks"), codec: &super::link::Link },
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
        Self::all().find(|codec| codec.name() == name).map_or_else(|| fail!(Damaged, "unknown codec {name:?}"), Ok)
    }

    pub fn numbered(number: u8) -> Result<Self> {
        Self::all()
            .find(|codec| codec.number() == number)
            .map_or_else(|| fail!(Damaged, "unknown codec number {number}"), Ok)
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

    /// Whether a row index says where the parts of its payloads lie.
    pub fn has_parts(self) -> bool {
        self.number() == 9
    }

    pub fn is_link(self) -> bool {
        self.number() == 10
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
