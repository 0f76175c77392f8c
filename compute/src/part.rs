//! The parts of a scan, which other processes can run.

use arrow::array::RecordBatch;
use ndlake_core::{Error, Lake, Result, fail};
use serde::de::DeserializeOwned;

use crate::context::Context;
use crate::field::{Arranged, Field, Held, Operator, SetCells, Stored, with_decoder};
use crate::grid::{Computed, Reduced};
use crate::operators::{Contraction, Frames, Lists, Neighbours, Sampled, SparseProduct, Windows};
use crate::scan::{Portion, Scan};
use crate::wire::{self};

const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Some of the rows, or of the partial aggregates, of a scan.
#[derive(Debug, Clone)]
pub struct Part(Scan);

impl Scan {
    /// About `count` parts that together have each row once, and seldom share a chunk. Each has the limit of the whole.
    pub fn parts(&self, count: usize) -> Result<Vec<Part>> {
        Ok(self.split(count)?.into_iter().map(Part).collect())
    }

    /// A part without rows, which [`Part::with`] turns into any of the scan's [portions](Scan::portions).
    pub fn template(&self) -> Part {
        Part(self.stripped())
    }
}

/// Deserializes a field from the name of its type and its bytes. Every operator must be listed here.
fn decode(name: &str, bytes: &[u8]) -> Option<Field> {
    fn decode_as<T: Operator + DeserializeOwned>(name: &str, bytes: &[u8]) -> Option<Field> {
        if name != std::any::type_name::<T>() {
            return None;
        }
        postcard::from_bytes::<T>(bytes).ok().map(Field::new)
    }
    let decoders = [
        decode_as::<Stored>,
        decode_as::<SetCells>,
        decode_as::<Held>,
        decode_as::<Arranged>,
        decode_as::<Computed>,
        decode_as::<Reduced>,
        decode_as::<Contraction>,
        decode_as::<SparseProduct>,
        decode_as::<Frames>,
        decode_as::<Lists>,
        decode_as::<Neighbours>,
        decode_as::<Sampled>,
        decode_as::<Windows>,
    ];
    decoders.iter().find_map(|decode| decode(name, bytes))
}

impl Part {
    /// Serializes the part for another process of the same release. The bytes name tensors and versions, and hold no
    /// stored cells or credentials.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        postcard::to_stdvec(&(RELEASE, self.0.lake().location(), &self.0)).map_err(Error::invalid)
    }

    /// Reads what [`Part::to_bytes`] wrote, which must come from a process that is trusted.
    /// `lake` is this process's handle on the scan's lake.
    pub fn from_bytes(lake: &Lake, bytes: &[u8]) -> Result<Part> {
        let Ok(((release, location), scan)) = postcard::take_from_bytes::<(&str, &str)>(bytes) else {
            fail!(Invalid, "these bytes are no part of a scan")
        };
        if release != RELEASE {
            fail!(Unsupported, "this part of a scan is not from the release {RELEASE}, which would have to run it");
        }
        with_decoder(decode, || wire::from_bytes(scan, location, lake)).map(Part)
    }

    /// The scan of one portion, if this is the [template](Scan::template) of the scan that it comes from.
    pub fn with(self, portion: Portion) -> Scan {
        self.0.only(portion)
    }

    /// Gives the part's batches to `sink`, as [`Scan::run`] does.
    pub fn run(&self, context: &Context, sink: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        self.0.run(context, sink)
    }
}
