//! zstd with one context per thread.

use std::cell::RefCell;
use std::io::Cursor;

use ndlake_array::{Result, fail};
use zstd::zstd_safe::{self, CCtx, CParameter, DCtx};

/// Higher levels gain next to nothing on shuffled numbers.
const LEVEL: i32 = 1;

/// A shorter input is not worth sampling.
const SAMPLED_FROM: usize = 16 << 10;

thread_local! {
    /// One that searches for repeats, and one that next to only counts bytes.
    static COMPRESSORS: RefCell<[CCtx<'static>; 2]> = RefCell::new([CCtx::create(), CCtx::create()]);
    static DECOMPRESSOR: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// Appends one frame, and returns its size.
fn frame(bytes: &[u8], searches: bool, out: &mut Vec<u8>) -> Result<usize> {
    out.reserve(zstd_safe::compress_bound(bytes.len()));
    let end = out.len() as u64;
    let mut tail = Cursor::new(out);
    tail.set_position(end);
    let size = COMPRESSORS.with_borrow_mut(|[searching, counting]| {
        if searches {
            return searching.compress(&mut tail, bytes, LEVEL);
        }
        for parameter in [CParameter::CompressionLevel(LEVEL), CParameter::HashLog(6), CParameter::MinMatch(7)] {
            counting.set_parameter(parameter)?;
        }
        counting.compress2(&mut tail, bytes)
    });
    size.or_else(|code| fail!(Limit, "zstd cannot compress a chunk: {}", zstd_safe::get_error_name(code)))
}

/// Appends one frame.
///
/// Skewed noise, such as the exponents of weights, is full of chance repeats. Searching for them
/// takes twice the time and gives a larger frame, so a sample decides whether to.
pub(crate) fn compress_into(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    if bytes.len() >= SAMPLED_FROM {
        // The same place in each quarter, to notice steps of a chunk that repeat each other.
        let pieces =
            bytes.chunks_exact(bytes.len() / 4).map(|quarter| &quarter[quarter.len() / 2..][..bytes.len() / 64]);
        let sample = pieces.collect::<Vec<_>>().concat();
        let start = out.len();
        let share = frame(&sample, true, out)? as f64 / sample.len() as f64;
        out.truncate(start);
        // In plain noise, and in long runs, the search is quick anyway.
        if (0.1..0.97).contains(&share) && (frame(bytes, false, out)? as f64) < share * bytes.len() as f64 {
            return Ok(());
        }
        out.truncate(start);
    }
    frame(bytes, true, out).map(drop)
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
