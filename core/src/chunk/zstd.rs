//! zstd compression, with contexts that each thread reuses.

use std::cell::RefCell;
use std::io::Cursor;

use ndlake_array::{Result, fail};
use zstd::zstd_safe::{self, CCtx, CParameter, DCtx};

/// Higher levels gain next to nothing on shuffled numbers.
const LEVEL: i32 = 1;

/// A shorter input is not worth sampling.
const MIN_SAMPLED_BYTES: usize = 16 << 10;

/// How hard zstd looks for repeats.
#[derive(Clone, Copy)]
enum Search {
    Normal,
    /// Hardly at all, so that the gain comes from coding frequent bytes in fewer bits.
    Minimal,
}

thread_local! {
    /// The contexts for a normal and for a minimal search.
    static COMPRESSORS: RefCell<[CCtx<'static>; 2]> = RefCell::new([CCtx::create(), CCtx::create()]);
    static DECOMPRESSOR: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// Appends `bytes` as one zstd frame, and returns the frame's size.
fn put_frame(bytes: &[u8], search: Search, out: &mut Vec<u8>) -> Result<usize> {
    out.reserve(zstd_safe::compress_bound(bytes.len()));
    let end = out.len() as u64;
    let mut tail = Cursor::new(out);
    tail.set_position(end);

    let size = COMPRESSORS.with_borrow_mut(|[normal, minimal]| match search {
        Search::Normal => normal.compress(&mut tail, bytes, LEVEL),
        Search::Minimal => {
            for parameter in [CParameter::CompressionLevel(LEVEL), CParameter::HashLog(6), CParameter::MinMatch(7)] {
                minimal.set_parameter(parameter)?;
            }
            minimal.compress2(&mut tail, bytes)
        }
    });
    size.or_else(|code| fail!(Limit, "zstd cannot compress a chunk: {}", zstd_safe::get_error_name(code)))
}

/// A sixteenth of `bytes`. It comes from the same place in each quarter, so that it shows whether the slices of a chunk
/// along its first axis repeat each other.
fn sample_of(bytes: &[u8]) -> Vec<u8> {
    let quarters = bytes.chunks_exact(bytes.len() / 4);
    let pieces: Vec<&[u8]> = quarters.map(|quarter| &quarter[quarter.len() / 2..][..bytes.len() / 64]).collect();
    pieces.concat()
}

/// Appends `bytes` as one zstd frame.
///
/// Skewed noise, such as the exponents of weights, is full of chance repeats. Searching for them takes twice the time
/// and gives a larger frame, so a sample decides whether to search.
pub(crate) fn compress_into(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    if bytes.len() >= MIN_SAMPLED_BYTES {
        let start = out.len();
        let sample = sample_of(bytes);
        let searched_ratio = put_frame(&sample, Search::Normal, out)? as f64 / sample.len() as f64;
        out.truncate(start);

        // In plain noise, and in long runs, the search is quick anyway.
        if (0.1..0.97).contains(&searched_ratio) {
            let size = put_frame(bytes, Search::Minimal, out)?;
            if (size as f64) < searched_ratio * bytes.len() as f64 {
                return Ok(());
            }
            out.truncate(start);
        }
    }

    put_frame(bytes, Search::Normal, out)?;
    Ok(())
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

/// Decompresses a frame that must hold exactly `len` bytes.
pub(crate) fn decompress(frame: &[u8], len: usize) -> Result<Vec<u8>> {
    let mut out = vec![0; len];
    decompress_into(frame, &mut out)?;
    Ok(out)
}
