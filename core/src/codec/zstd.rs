//! zstd with one context per thread.

use std::cell::RefCell;
use std::io::Cursor;

use zstd::zstd_safe::{self, CCtx, DCtx};

use crate::{Result, fail};

/// Higher levels gain next to nothing on shuffled numbers.
const LEVEL: i32 = 1;

thread_local! {
    static COMPRESSOR: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
    static DECOMPRESSOR: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// Appends one frame.
pub(crate) fn compress_into(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    out.reserve(zstd_safe::compress_bound(bytes.len()));
    let end = out.len() as u64;
    let mut tail = Cursor::new(out);
    tail.set_position(end);
    match COMPRESSOR.with_borrow_mut(|context| context.compress(&mut tail, bytes, LEVEL)) {
        Ok(_) => Ok(()),
        Err(code) => fail!(Limit, "zstd cannot compress a chunk: {}", zstd_safe::get_error_name(code)),
    }
}

pub(crate) fn compress(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    compress_into(bytes, &mut out)?;
    out.shrink_to_fit();
    Ok(out)
}

/// Decompresses a frame that must fill `out` exactly.
pub(crate) fn decompress_into(frame: &[u8], out: &mut [u8]) -> Result<()> {
    match DECOMPRESSOR.with_borrow_mut(|context| context.decompress(out, frame)) {
        Ok(len) if len == out.len() => Ok(()),
        Ok(len) => fail!(Damaged, "a zstd frame holds {len} bytes instead of {}", out.len()),
        Err(code) => fail!(Damaged, "a zstd frame is corrupt: {}", zstd_safe::get_error_name(code)),
    }
}

pub(crate) fn decompress(frame: &[u8], len: usize) -> Result<Vec<u8>> {
    let mut out = vec![0; len];
    decompress_into(frame, &mut out)?;
    Ok(out)
}
