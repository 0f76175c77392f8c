//! Words stored as byte planes, each compressed on its own.
//!
//! A *word* is a cell, or half of a complex cell, and plane `k` holds byte `k` of every word. With planes, noise in the
//! low bytes of a number costs no time, and does not dilute the statistics of the high bytes.

use std::cell::RefCell;

use ndlake_array::{Result, fail, kernels};

use super::wire::Reader;
use super::zstd;

/// The first byte of a plane whose bytes follow as they are.
const STORED: u8 = 0;
/// The first byte of a plane that follows as a 4-byte length and a zstd frame.
const ZSTD: u8 = 1;
/// The first byte of a plane whose bytes all equal the next one.
const CONSTANT: u8 = 2;

/// Lends `work` a buffer of `len` bytes with stale contents. Each thread reuses its buffers, which avoids page faults.
pub(crate) fn with_scratch<R>(len: usize, work: impl FnOnce(&mut [u8]) -> R) -> R {
    const KEPT_BYTES: usize = 8 << 20;
    thread_local! {
        static BUFFERS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
    }

    let mut buffer = BUFFERS.with_borrow_mut(Vec::pop).unwrap_or_default();
    if buffer.len() < len {
        buffer = vec![0; len];
    }
    let result = work(&mut buffer[..len]);
    if buffer.len() <= KEPT_BYTES {
        BUFFERS.with_borrow_mut(|buffers| buffers.push(buffer));
    }
    result
}

/// Appends the planes of `words`, each of which is `width` bytes long.
pub(crate) fn encode(words: &[u8], width: usize, out: &mut Vec<u8>) -> Result<()> {
    if words.is_empty() {
        return Ok(());
    }
    out.reserve(words.len() + words.len() / 128 + 1024);
    if width == 1 {
        return encode_plane(words, out);
    }
    with_scratch(words.len(), |planes| {
        kernels::shuffle(words, width, planes);
        for plane in planes.chunks_exact(words.len() / width) {
            encode_plane(plane, out)?;
        }
        Ok(())
    })
}

fn encode_plane(plane: &[u8], out: &mut Vec<u8>) -> Result<()> {
    if kernels::is_constant(plane, &plane[..1]) {
        out.extend([CONSTANT, plane[0]]);
        return Ok(());
    }

    let start = out.len();
    // The four zeros make room for the frame's length.
    out.extend([ZSTD, 0, 0, 0, 0]);
    zstd::compress_into(plane, out)?;

    // A plane that shrinks by under 1% is not worth decompressing.
    if out.len() - start < plane.len() - plane.len() / 128 {
        let len = (out.len() - start - 5) as u32;
        out[start + 1..start + 5].copy_from_slice(&len.to_le_bytes());
    } else {
        out.truncate(start);
        out.push(STORED);
        out.extend_from_slice(plane);
    }
    Ok(())
}

/// Reads the planes of `count` words and lends them to `work`. Uncompressed planes are not copied.
pub(crate) fn decode<R>(
    input: &mut Reader<'_>,
    width: usize,
    count: usize,
    work: impl FnOnce(&[&[u8]]) -> R,
) -> Result<R> {
    with_scratch(width * count, |scratch| {
        let mut planes: [&[u8]; 8] = [&[]; 8];
        for (plane, buffer) in planes.iter_mut().zip(scratch.chunks_exact_mut(count.max(1))) {
            *plane = match input.byte()? {
                STORED => input.take(count)?,
                ZSTD => {
                    zstd::decompress_into(input.sized()?, buffer)?;
                    buffer
                }
                CONSTANT => {
                    buffer.fill(input.byte()?);
                    buffer
                }
                mode => fail!(Damaged, "unknown plane mode {mode}"),
            };
        }
        Ok(work(&planes[..width]))
    })
}

/// Reads as many words as fill `words`.
pub(crate) fn decode_into(input: &mut Reader<'_>, width: usize, words: &mut [u8]) -> Result<()> {
    decode(input, width, words.len() / width, |planes| kernels::unshuffle(planes, 0, words))
}
