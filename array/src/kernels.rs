//! The loops that touch every cell. Each is written once, portably, and compiled again for AVX2 and for
//! AVX-512; [`vectorised`] picks at run time. Every 64-bit Arm has NEON, so there the portable code uses it.

/// Runs `work` with the widest vector instructions that this processor has.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(test)]
    if tests::PORTABLE.get() {
        return work();
    }
    #[cfg(target_arch = "x86_64")]
    {
        use std::is_x86_feature_detected as has;
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,bmi1,bmi2")]
        fn avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,bmi1,bmi2")]
        fn avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        if has!("avx2") && has!("bmi1") && has!("bmi2") {
            // Processors from before VBMI slow their clock for 512-bit instructions, so they get AVX2.
            let is_wide = has!("avx512vbmi") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            // SAFETY: the processor has what the function requires.
            return unsafe { if is_wide { avx512(work) } else { avx2(work) } };
        }
    }
    work()
}

/// A bit for each of `len` items, the first in the lowest bit of the first word.
///
/// `mark` is called for each block of up to 64 items, with the number of the first item and a zero byte for each item.
/// It sets the bytes of the wanted items to 1. A loop that makes bytes vectorises much better than one that makes bits.
#[inline(always)]
pub fn packed_bits(len: usize, mark: impl Fn(usize, &mut [u8])) -> Vec<u64> {
    /// Multiplying by this moves the lowest bit of each byte to the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut words = vec![0u64; len.div_ceil(64)];
    vectorised(
        #[inline(always)]
        || {
            for (first, word) in (0..).step_by(64).zip(&mut words) {
                let mut marks = [0u8; 64];
                if first + 64 <= len {
                    mark(first, &mut marks)
                } else {
                    mark(first, &mut marks[..len - first])
                }
                for (number, eight) in marks.as_chunks::<8>().0.iter().enumerate() {
                    *word |= (u64::from_le_bytes(*eight).wrapping_mul(GATHER) >> 56) << (8 * number);
                }
            }
        },
    );
    words
}

/// An unsigned integer as wide as a cell, or as half of a complex cell. Arithmetic wraps.
pub trait Word: Copy + Ord + Default {
    /// The width in bytes.
    const BYTES: usize;
    /// Reads a little-endian word from exactly [`Word::BYTES`] bytes.
    fn load(bytes: &[u8]) -> Self;
    /// Writes the word to exactly [`Word::BYTES`] bytes.
    fn store(self, bytes: &mut [u8]);
    /// The sum.
    fn plus(self, other: Self) -> Self;
    /// The difference.
    fn minus(self, other: Self) -> Self;
    /// Maps 0, -1, 1, -2 to 0, 1, 2, 3.
    fn zigzag(self) -> Self;
    /// The inverse of [`Word::zigzag`].
    fn unzigzag(self) -> Self;
    /// For floats, flips the magnitude of negative values, so that near numbers get near
    /// integers. It is its own inverse.
    fn ordered(self, float: bool) -> Self;
    /// The same number as a `u64`.
    fn widen(self) -> u64;

    /// The low bits of a number.
    fn narrow(number: u64) -> Self;
    /// How far the word is from `base`, as a number that is small if the two are near.
    #[inline(always)]
    fn difference(self, base: Self, float: bool) -> Self {
        self.ordered(float).minus(base.ordered(float)).zigzag()
    }

    /// The word that has this [`Word::difference`] from `self`.
    #[inline(always)]
    fn with_difference(self, difference: Self, float: bool) -> Self {
        self.ordered(float).plus(difference.unzigzag()).ordered(float)
    }
}

macro_rules! word {
    ($($unsigned:ty, $signed:ty;)*) => {$(
        impl Word for $unsigned {
            const BYTES: usize = size_of::<Self>();
            #[inline(always)]
            fn load(bytes: &[u8]) -> Self {
                let mut array = [0; size_of::<Self>()];
                array.copy_from_slice(bytes);
                Self::from_le_bytes(array)
            }
            #[inline(always)]
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_le_bytes());
            }
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }
            #[inline(always)]
            fn zigzag(self) -> Self {
                (self << 1) ^ ((self as $signed) >> (Self::BITS - 1)) as Self
            }
            #[inline(always)]
            fn unzigzag(self) -> Self {
                (self >> 1) ^ (self & 1).wrapping_neg()
            }
            #[inline(always)]
            fn ordered(self, float: bool) -> Self {
                let magnitude = if float { Self::MAX >> 1 } else { 0 };
                self ^ (((self as $signed) >> (Self::BITS - 1)) as Self & magnitude)
            }
            #[inline(always)]
            fn widen(self) -> u64 {
                self.into()
            }
            #[inline(always)]
            fn narrow(number: u64) -> Self {
                number as Self
            }
        }
    )*};
}
word!(u8, i8; u16, i16; u32, i32; u64, i64;);

/// Calls `function::<W>(...)` with the word type of the given width.
#[macro_export]
macro_rules! by_width {
    ($width:expr, $function:ident($($argument:expr),*)) => {
        match $width {
            1 => $function::<u8>($($argument),*),
            2 => $function::<u16>($($argument),*),
            4 => $function::<u32>($($argument),*),
            _ => $function::<u64>($($argument),*),
        }
    };
}

/// Writes byte `k` of every word to the `k`-th of `width` equal parts of `planes`.
pub fn shuffle(words: &[u8], width: usize, planes: &mut [u8]) {
    #[inline(always)]
    fn run<const N: usize>(words: &[u8], planes: &mut [u8]) {
        let words = words.as_chunks::<N>().0;
        let mut parts = planes.chunks_exact_mut(words.len().max(1));
        let mut planes: [&mut [u8]; N] = std::array::from_fn(|_| &mut parts.next().unwrap_or_default()[..words.len()]);
        for (index, word) in words.iter().enumerate() {
            for (plane, &byte) in planes.iter_mut().zip(word) {
                plane[index] = byte;
            }
        }
    }
    match width {
        1 => planes.copy_from_slice(words),
        2 => vectorised(
            #[inline(always)]
            || run::<2>(words, planes),
        ),
        4 => vectorised(
            #[inline(always)]
            || run::<4>(words, planes),
        ),
        _ => vectorised(
            #[inline(always)]
            || run::<8>(words, planes),
        ),
    }
}

/// The inverse of [`shuffle`]: fills `words` from the planes, beginning with word `first`.
pub fn unshuffle(planes: &[&[u8]], first: usize, words: &mut [u8]) {
    #[inline(always)]
    fn run<const N: usize>(planes: &[&[u8]], first: usize, words: &mut [u8]) {
        let words = words.as_chunks_mut::<N>().0;
        let planes: [&[u8]; N] = std::array::from_fn(|k| &planes[k][first..][..words.len()]);
        for (index, word) in words.iter_mut().enumerate() {
            for (byte, plane) in word.iter_mut().zip(planes) {
                *byte = plane[index];
            }
        }
    }
    match planes.len() {
        1 => words.copy_from_slice(&planes[0][first..][..words.len()]),
        2 => vectorised(
            #[inline(always)]
            || run::<2>(planes, first, words),
        ),
        4 => vectorised(
            #[inline(always)]
            || run::<4>(planes, first, words),
        ),
        _ => vectorised(
            #[inline(always)]
            || run::<8>(planes, first, words),
        ),
    }
}

/// Replaces each word of `target` by `combine(word, other_word)`, where `other_word` is at the same place in `other`.
#[inline(always)]
pub fn combine<W: Word>(target: &mut [u8], other: &[u8], combine: impl Fn(W, W) -> W) {
    vectorised(
        #[inline(always)]
        || {
            for (word, other) in target.chunks_exact_mut(W::BYTES).zip(other.chunks_exact(W::BYTES)) {
                combine(W::load(word), W::load(other)).store(word);
            }
        },
    )
}

/// Replaces each word by `change(word)`.
#[inline(always)]
pub fn update<W: Word>(words: &mut [u8], change: impl Fn(W) -> W) {
    vectorised(
        #[inline(always)]
        || words.chunks_exact_mut(W::BYTES).for_each(|word| change(W::load(word)).store(word)),
    )
}

/// The number of words that differ.
pub fn count_changed<W: Word>(old: &[u8], new: &[u8]) -> usize {
    let pairs = old.chunks_exact(W::BYTES).zip(new.chunks_exact(W::BYTES));
    vectorised(
        #[inline(always)]
        || pairs.map(|(old, new)| u32::from(W::load(old) != W::load(new))).sum::<u32>(),
    ) as usize
}

/// Whether every cell has the bits of `cell`.
#[inline]
pub fn is_constant(cells: &[u8], cell: &[u8]) -> bool {
    cells.is_empty() || cells.starts_with(cell) && cells[cell.len()..] == cells[..cells.len() - cell.len()]
}

/// Whether any cell has the bits of `cell`.
pub fn contains(cells: &[u8], cell: &[u8]) -> bool {
    fn run<W: Word>(cells: &[u8], cell: &[u8]) -> bool {
        cells.chunks_exact(W::BYTES).any(|word| W::load(word) == W::load(cell))
    }
    if cell.len() > 8 {
        cells.chunks_exact(cell.len()).any(|other| other == cell)
    } else {
        by_width!(cell.len(), run(cells, cell))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;
    use crate::{DType, Stats};

    thread_local! {
        pub(super) static PORTABLE: Cell<bool> = const { Cell::new(false) };
    }

    fn subtract<W: Word>(new: &mut [u8], old: &[u8]) -> usize {
        let changed = count_changed::<W>(old, new);
        combine(new, old, |new: W, old| new.difference(old, true));
        update(new, W::unzigzag);
        changed
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn vector_and_portable_kernels_agree(
            dtype in prop::sample::select(DType::PLAIN),
            bytes in prop::collection::vec(any::<(u8, u8)>(), 0..3000),
        ) {
            let (old, new): (Vec<u8>, Vec<u8>) = bytes[..bytes.len() / 16 * 16].iter().copied().unzip();
            let width = dtype.component().size();
            let run = |portable| {
                PORTABLE.set(portable);
                let (mut planes, mut back, mut differences) = (old.clone(), new.clone(), new.clone());
                shuffle(&old, width, &mut planes);
                let len = old.len() / width;
                unshuffle(&(0..width).map(|plane| &planes[plane * len..][..len]).collect::<Vec<_>>(), 0, &mut back);
                assert_eq!(back, old);
                let changed = by_width!(width, subtract(&mut differences, &old));
                (planes, changed, differences, Stats::of(dtype, &old).to_list())
            };
            prop_assert_eq!(run(true), run(false));
        }
    }
}
