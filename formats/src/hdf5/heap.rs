//! Checking a global heap before the library reads it. A global heap holds a file's values of variable length. It has
//! no checksum, and the library loops for ever on an object in it whose size is zero.

use bytes::Bytes;
use ndlake_core::{Result, fail};

use crate::common::magic;

/// The signature of a global heap, followed by its version.
const HEAP_MAGIC: &[u8] = b"GCOL\x01";
/// The size of a heap's header and of each object's. Both have a length in their second half.
const HEADER: u64 = 16;

/// The bytes that a length takes in the file, if `bytes` begin its superblock.
pub(super) fn length_size(bytes: &[u8]) -> Option<usize> {
    let version = *bytes.strip_prefix(magic::HDF5)?.first()?;
    bytes.get(if version < 2 { 14 } else { 10 }).map(|&size| usize::from(size).min(8))
}

/// If the bytes `start` begin a heap, walks its objects as the library will, and fails on one of an impossible length.
/// `room` is the number of bytes from there to the end of the file. `read` takes an offset in the heap and a length.
pub(super) fn check(
    start: &[u8],
    room: u64,
    length_size: usize,
    mut read: impl FnMut(u64, u64) -> Result<Bytes>,
) -> Result<()> {
    if !start.starts_with(HEAP_MAGIC) || (start.len() as u64) < HEADER {
        return Ok(());
    }
    let length =
        |header: &[u8]| header[8..][..length_size].iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    let size = length(start);
    // The library itself refuses a heap that overruns the file, and the bytes may be cells that only look like a heap.
    if size > room {
        return Ok(());
    }

    let mut offset = HEADER;
    while offset.saturating_add(HEADER) <= size {
        let header = match start.get(offset as usize..(offset + HEADER) as usize) {
            Some(header) => Bytes::copy_from_slice(header),
            None => read(offset, HEADER)?,
        };
        let is_free_space = header[..2] == [0, 0];
        let taken = match length(&header) {
            len if is_free_space => Some(len),
            len => len.checked_next_multiple_of(8).and_then(|len| len.checked_add(HEADER)),
        };
        match taken {
            Some(taken @ 1..) => offset = offset.saturating_add(taken),
            _ => fail!(BadFile, "the file is corrupt: an object in a global heap has an impossible length"),
        }
    }
    Ok(())
}
