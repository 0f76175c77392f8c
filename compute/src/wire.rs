//! How Arrow's types and the handles of a lake are serialized, for `#[serde(with = ...)]`.
//!
//! A lake travels as its location, and a tensor as its lake's location, its version and its name. The reader opens them
//! again. Serde has no way to pass the open lakes along, so they are kept in a thread-local while a value is read.

use std::cell::RefCell;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use ndlake_core::{Error, Lake, Result, Snapshot, fail};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// A batch in Arrow's stream format, as partial aggregates travel between processes.
pub fn batch_to_bytes(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref()).map_err(Error::invalid)?;
    writer.write(batch).and_then(|()| writer.into_inner()).map_err(Error::invalid)
}

/// Reads what [`batch_to_bytes`] wrote.
pub fn batch_from_bytes(bytes: &[u8]) -> Result<RecordBatch> {
    match StreamReader::try_new(bytes, None).map_err(Error::invalid)?.next() {
        Some(batch) => batch.map_err(Error::invalid),
        None => fail!(Invalid, "the bytes hold no batch"),
    }
}

/// The lakes and the snapshot that have been opened while one value is deserialized.
struct Opened {
    /// Each lake with the location that the writer knew. The first is the reader's own handle.
    lakes: Vec<(String, Lake)>,
    last_snapshot: Option<Snapshot>,
    /// The error from opening a lake or a tensor. Serde itself keeps only the text of an error.
    failure: Option<Error>,
}

thread_local! {
    static OPENED: RefCell<Option<Opened>> = const { RefCell::new(None) };
}

/// Reads a value in which the lake at `location` is `lake`. Other lakes are opened with its options.
pub(crate) fn from_bytes<T: de::DeserializeOwned>(bytes: &[u8], location: &str, lake: &Lake) -> Result<T> {
    OPENED.set(Some(Opened { lakes: vec![(location.to_owned(), lake.clone())], last_snapshot: None, failure: None }));
    let value = postcard::from_bytes(bytes);
    let failure = OPENED.take().and_then(|opened| opened.failure);
    value.map_err(|error| {
        failure.unwrap_or_else(|| Error::invalid(format_args!("these bytes are no part of a scan: {error}")))
    })
}

/// Runs `open` with this thread's [`Opened`], and keeps its error there.
fn opening<T, E: de::Error>(open: impl FnOnce(&mut Opened) -> Result<T>) -> Result<T, E> {
    OPENED.with_borrow_mut(|opened| {
        let opened = opened.as_mut().ok_or_else(|| E::custom("a scan is read by Part::from_bytes"))?;
        open(opened).map_err(|error| E::custom(opened.failure.insert(error)))
    })
}

impl Opened {
    fn lake(&mut self, location: &str) -> Result<Lake> {
        if let Some((_, lake)) = self.lakes.iter().find(|(known, _)| known == location) {
            return Ok(lake.clone());
        }
        let lake = Lake::open_with(location, self.lakes[0].1.options().clone())?;
        self.lakes.push((location.to_owned(), lake.clone()));
        Ok(lake)
    }

    fn snapshot(&mut self, location: &str, version: u64) -> Result<&Snapshot> {
        let lake = self.lake(location)?;
        let is_wanted = |last: &Snapshot| last.version().number == version && last.lake().location() == lake.location();
        let snapshot = match self.last_snapshot.take().filter(is_wanted) {
            Some(last) => last,
            // The writer may know of a later version than this handle does.
            None => lake.at(version).or_else(|_| lake.refresh().and_then(|()| lake.at(version)))?,
        };
        Ok(self.last_snapshot.insert(snapshot))
    }
}

pub(crate) mod lake {
    use super::*;

    pub fn serialize<S: Serializer>(lake: &Lake, to: S) -> Result<S::Ok, S::Error> {
        lake.location().serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Lake, D::Error> {
        let location = String::deserialize(from)?;
        opening(|opened| opened.lake(&location))
    }
}

pub(crate) mod tensor {
    use ndlake_core::Tensor;

    use super::*;

    /// What identifies a tensor in another process.
    #[derive(Serialize, Deserialize)]
    struct TensorName {
        location: String,
        version: u64,
        name: String,
    }

    pub fn serialize<S: Serializer>(tensor: &Tensor, to: S) -> Result<S::Ok, S::Error> {
        let location = tensor.lake().location().to_owned();
        TensorName { location, version: tensor.version(), name: tensor.name().to_owned() }.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Tensor, D::Error> {
        let TensorName { location, version, name } = TensorName::deserialize(from)?;
        opening(|opened| opened.snapshot(&location, version)?.tensor(&name))
    }
}

pub(crate) mod array {
    use super::*;

    pub fn serialize<S: Serializer>(array: &ArrayRef, to: S) -> Result<S::Ok, S::Error> {
        let batch = RecordBatch::try_from_iter([("", array.clone())]).map_err(ser::Error::custom)?;
        batch_to_bytes(&batch).map_err(ser::Error::custom)?.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<ArrayRef, D::Error> {
        let batch = batch_from_bytes(&Vec::deserialize(from)?).map_err(de::Error::custom)?;
        batch.columns().first().cloned().ok_or_else(|| de::Error::custom("an array is missing"))
    }
}

pub(crate) mod data_type {
    use arrow::datatypes::DataType;

    use super::*;

    pub fn serialize<S: Serializer>(data_type: &DataType, to: S) -> Result<S::Ok, S::Error> {
        array::serialize(&arrow::array::new_empty_array(data_type), to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<DataType, D::Error> {
        array::deserialize(from).map(|empty| empty.data_type().clone())
    }
}

pub(crate) mod schema {
    use arrow::datatypes::SchemaRef;

    use super::*;

    pub fn serialize<S: Serializer>(schema: &SchemaRef, to: S) -> Result<S::Ok, S::Error> {
        batch_to_bytes(&RecordBatch::new_empty(schema.clone())).map_err(ser::Error::custom)?.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SchemaRef, D::Error> {
        batch_from_bytes(&Vec::deserialize(from)?).map(|empty| empty.schema()).map_err(de::Error::custom)
    }
}
