//! Masks: buffers with one bit for each row, which say what rows count.

use std::array::from_fn;
use std::sync::LazyLock;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::{BooleanBuffer, Buffer};
use ndlake_array::kernels::packed_bits;

/// The result of `test` for each pair of values, as bits. The loop vectorises.
#[inline(always)]
pub(crate) fn bits<A: Copy, B: Copy>(left: &[A], right: &[B], test: impl Fn(A, B) -> bool) -> BooleanBuffer {
    let words = packed_bits(
        left.len(),
        #[inline(always)]
        |first, marks| {
            let pairs = left[first..][..marks.len()].iter().zip(&right[first..][..marks.len()]);
            marks.iter_mut().zip(pairs).for_each(|(mark, (&left, &right))| *mark = u8::from(test(left, right)));
        },
    );
    BooleanBuffer::new(Buffer::from_vec(words), 0, left.len())
}

/// A `bool` for each bit of a mask, which loops can use without shifting.
pub(crate) fn flags(mask: &BooleanBuffer) -> Vec<bool> {
    static OF_BYTES: LazyLock<[[bool; 8]; 256]> = LazyLock::new(|| from_fn(|byte| from_fn(|bit| byte >> bit & 1 == 1)));
    let of_bytes = &*OF_BYTES;
    let blocks = mask.bit_chunks().iter_padded().map(|word| word.to_le_bytes().map(|byte| of_bytes[usize::from(byte)]));
    let mut flags = Vec::from_iter(blocks).into_flattened().into_flattened();
    flags.truncate(mask.len());
    flags
}

/// The intersection of two masks. `None` stands for all rows.
pub(crate) fn both(left: Option<BooleanBuffer>, right: Option<&BooleanBuffer>) -> Option<BooleanBuffer> {
    match (left, right) {
        (Some(left), Some(right)) => Some(&left & right),
        (left, right) => left.or(right.cloned()),
    }
}

/// The rows in which a condition is true, and not false or NULL.
pub fn holds(condition: &ArrayRef) -> BooleanBuffer {
    match condition.as_boolean_opt() {
        Some(booleans) => {
            booleans.nulls().map_or_else(|| booleans.values().clone(), |known| known.inner() & booleans.values())
        }
        None => BooleanBuffer::new_unset(condition.len()),
    }
}
