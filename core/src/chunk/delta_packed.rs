//! Parquet's DELTA_BINARY_PACKED encoding of 64-bit integers.
//!
//! The encoding stores the first value, and then the differences between neighbours (*deltas*) in blocks. Each block
//! has a minimum, and packs each delta's *offset* from that minimum at one bit width for each miniblock.
//!
//! The format leaves a writer free to pick any large enough bit width and any small enough minimum. With whole bytes
//! and one minimum per list, equal gaps become equal bytes, which zstd then codes near their entropy. Library writers
//! do not offer that choice.

use std::borrow::Cow;

use ndlake_array::kernels::vectorised;
use ndlake_array::{Result, fail};

use super::wire::{Reader, put_signed, put_varint};

/// The number of deltas that share a minimum.
const BLOCK: usize = 128;
/// The number of deltas that share a bit width.
const MINIBLOCK: usize = 32;

/// Appends the lists as one sequence. With `whole_bytes`, bit widths are multiples of 8 and the blocks of a list share
/// a minimum where they can. Without it, both are as tight as possible.
pub(crate) fn encode(lists: &[&[i64]], whole_bytes: bool, out: &mut Vec<u8>) {
    vectorised(
        #[inline(always)]
        || encode_with(lists, whole_bytes, out),
    )
}

#[inline(always)]
fn encode_with(lists: &[&[i64]], whole_bytes: bool, out: &mut Vec<u8>) {
    let values = if let [list] = lists { Cow::Borrowed(*list) } else { lists.concat().into() };
    for header in [BLOCK, BLOCK / MINIBLOCK, values.len()] {
        put_varint(out, header as u64);
    }
    put_signed(out, values.first().copied().unwrap_or_default());
    let deltas: Vec<i64> = values.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();

    // For each list, where it ends in the sequence, and its least delta.
    let mut minima: Vec<(usize, i64)> = Vec::new();
    if whole_bytes {
        let mut end = 0;
        for list in lists {
            end += list.len();
            let least = list.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).min();
            minima.push((end, least.unwrap_or(i64::MAX)));
        }
    }

    for (index, block) in deltas.chunks(BLOCK).enumerate() {
        let least_of_list = minima.iter().find(|(end, _)| index * BLOCK < *end).map_or(i64::MAX, |&(_, least)| least);
        let least = block.iter().copied().fold(least_of_list, i64::min);
        put_signed(out, least);

        let widths_start = out.len();
        out.extend([0; BLOCK / MINIBLOCK]);
        for (slot, miniblock) in block.chunks(MINIBLOCK).enumerate() {
            let mut offsets = [0u64; MINIBLOCK];
            offsets.iter_mut().zip(miniblock).for_each(|(offset, delta)| *offset = delta.wrapping_sub(least) as u64);
            let tight = 64 - offsets.iter().fold(0, |all, offset| all | offset).leading_zeros();
            let width = if whole_bytes { tight.next_multiple_of(8) } else { tight };
            out[widths_start + slot] = width as u8;
            pack(offsets, width, out);
        }
    }
}

/// Appends the low `width` bits of each offset.
#[inline(always)]
fn pack(offsets: [u64; MINIBLOCK], width: u32, out: &mut Vec<u8>) {
    match width {
        0 => {}
        8 => out.extend(offsets.map(|offset| offset as u8)),
        16 => out.extend(offsets.map(|offset| (offset as u16).to_le_bytes()).as_flattened()),
        _ => {
            let mut pending = 0u128;
            let mut bits = 0;
            for offset in offsets {
                pending |= u128::from(offset) << bits;
                bits += width;
                if bits >= 64 {
                    out.extend_from_slice(&(pending as u64).to_le_bytes());
                    pending >>= 64;
                    bits -= 64;
                }
            }
            out.extend_from_slice(&pending.to_le_bytes()[..bits as usize / 8]);
        }
    }
}

/// The offsets of a miniblock, from its `4 * width` bytes. `padded` is scratch space, in which a wide load can run past
/// the last offset.
#[inline(always)]
fn unpack(bytes: &[u8], width: usize, padded: &mut [u8; 8 * MINIBLOCK + 16]) -> [u64; MINIBLOCK] {
    /// Unpacks offsets of a few bits. With a constant width, every shift is a constant too.
    #[inline(always)]
    fn narrow<const WIDTH: usize>(bytes: &[u8]) -> [u64; MINIBLOCK] {
        let mut offsets = [0; MINIBLOCK];
        for (eight, bytes) in offsets.as_chunks_mut::<8>().0.iter_mut().zip(bytes.as_chunks::<WIDTH>().0) {
            let mut word = [0; 8];
            word[..WIDTH].copy_from_slice(bytes);
            *eight = std::array::from_fn(|at| u64::from_le_bytes(word) >> (at * WIDTH) & ((1 << WIDTH) - 1));
        }
        offsets
    }

    match (width, bytes.first_chunk::<MINIBLOCK>(), bytes.as_chunks().0.first_chunk::<MINIBLOCK>()) {
        (0, ..) => [0; MINIBLOCK],
        (1, ..) => narrow::<1>(bytes),
        (2, ..) => narrow::<2>(bytes),
        (3, ..) => narrow::<3>(bytes),
        (4, ..) => narrow::<4>(bytes),
        (8, Some(bytes), _) => bytes.map(u64::from),
        (16, _, Some(pairs)) => pairs.map(|pair| u16::from_le_bytes(pair).into()),
        _ => {
            padded[..bytes.len()].copy_from_slice(bytes);
            std::array::from_fn(|index| {
                let rest = &padded[index * width / 8..];
                let shift = index * width % 8;
                let bits = match width {
                    ..=56 => rest.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes)) >> shift,
                    _ => (rest.first_chunk().map_or(0, |bytes| u128::from_le_bytes(*bytes)) >> shift) as u64,
                };
                bits & u64::MAX >> (64 - width)
            })
        }
    }
}

/// Reads what [`encode`] wrote, which must be `count` values.
pub(crate) fn decode(input: &mut Reader<'_>, count: usize) -> Result<Vec<i64>> {
    vectorised(
        #[inline(always)]
        || decode_with(input, count),
    )
}

#[inline(always)]
fn decode_with(input: &mut Reader<'_>, count: usize) -> Result<Vec<i64>> {
    // Each block takes at least five bytes, which bounds the allocation by the input.
    let is_plausible = count / BLOCK <= input.0.len() / 5;
    let header = [input.varint()?, input.varint()?, input.varint()?];
    let expected = [BLOCK, BLOCK / MINIBLOCK, count].map(|number| number as u64);
    if header != expected || !is_plausible {
        fail!(Damaged, "a list of integers has a wrong header");
    }

    let mut last = input.signed()?;
    let mut values = vec![last; count];
    let mut padded = [0u8; 8 * MINIBLOCK + 16];
    for block in values.get_mut(1..).unwrap_or_default().chunks_mut(BLOCK) {
        let least = input.signed()?;
        for (miniblock, width) in block.chunks_mut(MINIBLOCK).zip(input.array::<4>()?) {
            let width = usize::from(width);
            if width > 64 {
                fail!(Damaged, "a list of integers has a bit width of {width}");
            }
            let offsets = unpack(input.take(4 * width)?, width, &mut padded);
            let deltas = offsets.map(|offset| least.wrapping_add(offset as i64));
            for (value, delta) in miniblock.iter_mut().zip(deltas) {
                last = last.wrapping_add(delta);
                *value = last;
            }
        }
    }
    Ok(values)
}
