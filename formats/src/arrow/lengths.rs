//! Checking the lengths that an Arrow IPC file or stream states. Arrow's reader allocates whatever length it is told,
//! so a corrupt file could otherwise exhaust memory.

use arrow::ipc::{Message, root_as_footer, root_as_message};
use ndlake_core::{Error, Result, fail};

use crate::common::magic;
use crate::source::blob::Blob;

/// The highest compression ratio that Zstandard reaches, on a run of one byte.
const MAX_RATIO: u64 = 1 << 15;
const MAX_BATCH_BYTES: u64 = 16 << 30;
/// The bytes that follow a file's footer: the footer's length, and the magic.
const FOOTER_END: u64 = 10;

fn length(number: i64) -> Result<u64> {
    u64::try_from(number).or_else(|_| fail!(BadFile, "the Arrow file states the negative length {number}"))
}

/// The little-endian, signed number of `size` bytes at `at`.
fn number(blob: &Blob, at: u64, size: u64) -> Result<i64> {
    let bytes = blob.read(at, size)?;
    let signed_top = i64::from(bytes[bytes.len() - 1] as i8);
    Ok(bytes.iter().rev().skip(1).fold(signed_top, |high, &byte| high << 8 | i64::from(byte)))
}

/// Checks that each buffer of a batch lies within `body`, and that compressed buffers state plausible sizes.
fn check_body(message: Message<'_>, body: &Blob) -> Result<()> {
    let Some(batch) = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data()) else {
        return Ok(());
    };
    let mut total = 0u64;
    for buffer in batch.buffers().into_iter().flatten() {
        let stored = body.part(length(buffer.offset())?, length(buffer.length())?)?;
        if batch.compression().is_some() && stored.len > 0 {
            // A compressed buffer begins with its uncompressed size, or with -1 if it was stored uncompressed.
            let size = match number(&stored, 0, 8)? {
                -1 => stored.len,
                size => length(size)?,
            };
            total = total.saturating_add(size);
            if size > stored.len.saturating_mul(MAX_RATIO) {
                fail!(BadFile, "an Arrow buffer of {} bytes claims to hold {size}", stored.len);
            }
        }
    }
    if total > MAX_BATCH_BYTES {
        fail!(Limit, "a compressed Arrow batch of {total} bytes exceeds the limit of 16 GiB");
    }
    length(batch.length()).map(drop)
}

/// Checks the message at `at`, and returns where its body begins and ends; `None` for the end of a stream.
fn check_message(blob: &Blob, at: u64) -> Result<Option<(u64, u64)>> {
    // The length of a message follows a marker of -1, which older streams lack.
    let start = at + if number(blob, at, 4)? == -1 { 8 } else { 4 };
    let len = length(number(blob, start - 4, 4)?)?;
    if len == 0 {
        return Ok(None);
    }
    let bytes = blob.read(start, len)?;
    let message = root_as_message(&bytes).map_err(Error::bad_file)?;
    let body = blob.part(start + len, length(message.bodyLength())?)?;
    check_body(message, &body)?;
    Ok(Some((start + len, start + len + body.len)))
}

/// Checks every message of a stream, or every message that a file's footer lists.
pub(crate) fn check_lengths(blob: &Blob) -> Result<()> {
    if !blob.head(6)?.starts_with(magic::ARROW_FILE) {
        let mut at = 0;
        while at < blob.len
            && let Some((_, end)) = check_message(blob, at)?
        {
            at = end;
        }
        return Ok(());
    }

    let end = blob.len.saturating_sub(FOOTER_END);
    let len = length(number(blob, end, 4)?)?;
    let bytes = blob.read(end.saturating_sub(len), len)?;
    let footer = root_as_footer(&bytes).map_err(Error::bad_file)?;
    for block in footer.recordBatches().into_iter().chain(footer.dictionaries()).flatten() {
        let at = length(block.offset())?;
        let body = at.saturating_add(length(block.metaDataLength().into())?);
        if check_message(blob, at)? != Some((body, body.saturating_add(length(block.bodyLength())?))) {
            fail!(BadFile, "the Arrow file's footer disagrees with the batch at byte {at}");
        }
    }
    Ok(())
}
