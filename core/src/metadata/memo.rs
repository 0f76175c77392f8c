//! *Memos*: files in `_ndlake/` that remember what a job has worked out. They are hints, so one that is lost, corrupt
//! or of another release is simply not there, and a failure to write one is no failure of the job.

use bytes::Bytes;
use ndlake_array::{Error, Result, damaged};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::chunk::wire::checksum;
use crate::delta::table::DeltaTable;
use crate::store::object::Put;

/// What a memo holds.
pub(crate) trait Memo: Serialize + DeserializeOwned {
    /// The encoding does not describe itself, so this must change whenever a field or its meaning does.
    const LAYOUT: u64;
}

fn decode<T: Memo>(file: &[u8]) -> Option<T> {
    let (sum, frame) = file.split_first_chunk()?;
    if u64::from_le_bytes(*sum) != checksum(frame) ^ T::LAYOUT {
        return None;
    }
    postcard::from_bytes(&zstd::decode_all(frame).ok()?).ok()
}

/// Differs for memos that differ.
pub(crate) fn fingerprint<T: Memo>(memo: &T) -> Result<u64> {
    Ok(checksum(&postcard::to_stdvec(memo).map_err(damaged)?))
}

pub(crate) fn read<T: Memo>(table: &DeltaTable, path: &str) -> Result<Option<T>> {
    match table.store.read(path, None).wait() {
        Err(Error::Interrupted) => Err(Error::Interrupted),
        file => Ok(file.ok().and_then(|file| decode(&file))),
    }
}

pub(crate) fn write<T: Memo>(table: &DeltaTable, path: &str, memo: &T) -> Result<()> {
    let frame = zstd::encode_all(&postcard::to_stdvec(memo).map_err(damaged)?[..], 1).map_err(damaged)?;
    let sum = checksum(&frame) ^ T::LAYOUT;
    let file = Bytes::from([&sum.to_le_bytes()[..], &frame].concat());
    match table.store.put(path, file, Put::Hint).wait() {
        Err(Error::Interrupted) => return Err(Error::Interrupted),
        Err(error) => tracing::info!("could not write the hint {path}: {error}"),
        Ok(()) => {}
    }
    Ok(())
}
