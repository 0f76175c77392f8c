//! The totals of a fold for all groups.
//!
//! A [`Fold`] keeps `K` numbers for each group, called words, and takes `A` arguments in each row. Each word has a
//! column of its own, so that the loops vectorise. Their inner arrays have `LANES` entries, one for each SIMD lane.
//! The lanes of `Assignment::Lanes` are something else: runs of consecutive rows that go to one group, or each to the
//! next group.
//!
//! A state is the totals as Arrow arrays, one for each word. For window functions the rows have the shape
//! `[outer, len, inner]`. A line is the `len` rows with the same outer and inner index, a frame is a range of them, and
//! each frame of each line is a group. The carry is the state of the rows that came before in each line.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, PrimitiveArray};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{ArrowNativeType, ArrowPrimitiveType, DataType};
use ndlake_array::kernels::vectorised;
use ndlake_core::{Result, fail};

use super::folds::{Fold, Word};
use super::totals::{Assignment, Sliding, Totals};
use crate::arrays::numbers;

/// How many totals are updated side by side.
const LANES: usize = 16;
/// How many copies of its totals each group gets, if there are few groups.
const COPIES: usize = 4;
/// How many neighbouring lines are slid along at once.
const TILE: usize = 128;

/// The totals of the fold `F`: `words[word][group]`.
pub(super) struct Columns<F: Fold<K, A>, const K: usize, const A: usize> {
    words: [Vec<F::Word>; K],
    fold: PhantomData<F>,
}

/// The `A` arguments of some rows. If `MASKED`, only the rows for which `included` is true count.
#[derive(Clone, Copy)]
struct Rows<'a, T, const A: usize, const MASKED: bool> {
    arguments: [&'a [T]; A],
    included: &'a [bool],
}

fn words<W: Word, const N: usize>(arrays: &[ArrayRef]) -> Result<[ScalarBuffer<W>; N]> {
    buffers::<W::Type, N>(arrays)
}

/// The values of the first `N` arrays as numbers of type `T`.
fn buffers<T: ArrowPrimitiveType, const N: usize>(arrays: &[ArrayRef]) -> Result<[ScalarBuffer<T::Native>; N]> {
    let buffers =
        arrays.iter().take(N).map(|array| Ok(numbers::<T>(array)?.values().clone())).collect::<Result<Vec<_>>>()?;
    buffers.try_into().or_else(|_| fail!(Invalid, "an aggregate needs {N} columns, and has {}", arrays.len()))
}

/// Evaluates `$body` with `$rows` bound to the arguments as [`Rows`]. Arguments of the word's narrow type, such as
/// Float32, are read as they are. Any others are first converted to words.
macro_rules! with_rows {
    ($arguments:expr, $included:expr, |$rows:ident| $body:expr) => {
        if A > 0 && $arguments.iter().all(|array| *array.data_type() == <F::Word as Word>::Narrow::DATA_TYPE) {
            with_rows!(@ <F::Word as Word>::Narrow, $arguments, $included, |$rows| $body)
        } else {
            with_rows!(@ <F::Word as Word>::Type, $arguments, $included, |$rows| $body)
        }
    };
    (@ $type:ty, $arguments:expr, $included:expr, |$rows:ident| $body:expr) => {{
        let buffers = buffers::<$type, A>($arguments)?;
        let arguments = buffers.each_ref().map(|buffer| &buffer[..]);
        match $included {
            Some(included) => {
                let $rows = Rows::<_, A, true> { arguments, included };
                vectorised(#[inline(always)] || $body)
            }
            None => {
                let $rows = Rows::<_, A, false> { arguments, included: &[] };
                vectorised(#[inline(always)] || $body)
            }
        }
    }};
}

impl<T: Copy, const A: usize, const MASKED: bool> Rows<'_, T, A, MASKED> {
    /// Returns `totals` with one row added, unless that row is left out.
    #[inline(always)]
    fn add_one<F: Fold<K, A>, const K: usize>(&self, totals: [F::Word; K], row: usize) -> [F::Word; K]
    where
        T: Into<F::Word>,
    {
        if MASKED && !self.included[row] {
            return totals;
        }
        F::add(totals, from_fn(|argument| self.arguments[argument][row].into()))
    }

    /// Adds the rows from `first` on, one to each lane.
    #[inline(always)]
    fn add_block<F: Fold<K, A>, const K: usize>(&self, lanes: &mut [[F::Word; LANES]; K], first: usize)
    where
        T: Into<F::Word>,
    {
        let arguments: [&[T]; A] = from_fn(|argument| &self.arguments[argument][first..][..LANES]);
        let included = if MASKED { &self.included[first..][..LANES] } else { &[true; LANES] };
        for lane in 0..LANES {
            let old: [F::Word; K] = from_fn(|word| lanes[word][lane]);
            let new = F::add(old, from_fn(|argument| arguments[argument][lane].into()));
            for word in 0..K {
                lanes[word][lane] = if included[lane] { new[word] } else { old[word] };
            }
        }
    }
}

impl<F: Fold<K, A>, const K: usize, const A: usize> Columns<F, K, A> {
    pub fn boxed() -> Box<dyn Totals> {
        Box::new(Columns::<F, K, A> { words: from_fn(|_| Vec::new()), fold: PhantomData })
    }

    #[inline(always)]
    fn get(&self, group: usize) -> [F::Word; K] {
        from_fn(|word| self.words[word][group])
    }

    #[inline(always)]
    fn set(&mut self, group: usize, totals: [F::Word; K]) {
        for (column, word) in self.words.iter_mut().zip(totals) {
            column[group] = word;
        }
    }

    /// Adds all rows in `range` to one group.
    #[inline(always)]
    fn add_to_one<T: Copy + Into<F::Word>, const MASKED: bool>(
        &mut self,
        group: usize,
        rows: Rows<'_, T, A, MASKED>,
        mut range: Range<usize>,
    ) {
        let mut totals = self.get(group);
        if range.len() >= 4 * LANES {
            let mut lanes = F::EMPTY.map(|word| [word; LANES]);
            let blocks = range.len() / LANES;
            for _ in 0..blocks {
                rows.add_block::<F, K>(&mut lanes, range.start);
                range.start += LANES;
            }
            if F::ENDS_WITH_COUNT && !MASKED {
                // This makes counting in the loop needless, and the compiler leaves that out.
                lanes[K - 1] = [F::Word::usize_as(blocks); LANES];
            }

            // Merge the lanes in pairs, until the first has it all.
            let mut width = LANES;
            while width > 1 {
                width /= 2;
                for lane in 0..width {
                    let merged = F::merge(from_fn(|word| lanes[word][lane]), from_fn(|word| lanes[word][lane + width]));
                    (0..K).for_each(|word| lanes[word][lane] = merged[word]);
                }
            }
            totals = F::merge(totals, from_fn(|word| lanes[word][0]));
        }
        self.set(group, range.fold(totals, |totals, row| rows.add_one::<F, K>(totals, row)));
    }

    /// Adds the first row in `range` to `group`, and each further row to the next group.
    #[inline(always)]
    fn add_to_each<T: Copy + Into<F::Word>, const MASKED: bool>(
        &mut self,
        mut group: usize,
        rows: Rows<'_, T, A, MASKED>,
        mut range: Range<usize>,
    ) {
        while range.len() >= LANES {
            let mut lanes = F::EMPTY.map(|word| [word; LANES]);
            for (lanes, column) in lanes.iter_mut().zip(&self.words) {
                lanes.copy_from_slice(&column[group..][..LANES]);
            }
            rows.add_block::<F, K>(&mut lanes, range.start);
            for (lanes, column) in lanes.iter().zip(&mut self.words) {
                column[group..][..LANES].copy_from_slice(lanes);
            }
            range.start += LANES;
            group += LANES;
        }
        for (group, row) in (group..).zip(range) {
            self.set(group, rows.add_one::<F, K>(self.get(group), row));
        }
    }

    /// Adds each row to its group, where there are few groups. Neighbouring rows then often share a group. They go to
    /// different copies of its totals, so that they need not wait for each other.
    #[inline(always)]
    fn add_to_few<T: Copy + Into<F::Word>, const MASKED: bool>(
        &mut self,
        groups: &[usize],
        rows: Rows<'_, T, A, MASKED>,
    ) {
        let mut copies = vec![[F::EMPTY; COPIES]; self.words[0].len()];
        for (row, &group) in groups.iter().enumerate().filter(|&(row, _)| !MASKED || rows.included[row]) {
            let totals = &mut copies[group][row % COPIES];
            *totals = rows.add_one::<F, K>(*totals, row);
        }
        for (group, copies) in copies.into_iter().enumerate() {
            self.set(group, copies.into_iter().fold(self.get(group), F::merge));
        }
    }

    #[inline(always)]
    fn add_rows<T: Copy + Into<F::Word>, const MASKED: bool>(
        &mut self,
        assignment: Assignment<'_>,
        rows: Rows<'_, T, A, MASKED>,
    ) {
        match assignment {
            Assignment::Lanes(lanes) => {
                for lane in lanes {
                    let range = lane.from as usize..(lane.from + lane.count) as usize;
                    match lane.to_step {
                        0 => self.add_to_one(lane.to as usize, rows, range),
                        _ => self.add_to_each(lane.to as usize, rows, range),
                    }
                }
            }
            Assignment::Each(groups) if self.words[0].len() * 8 * COPIES <= groups.len() => {
                self.add_to_few(groups, rows)
            }
            Assignment::Each(groups) => {
                let mut columns = self.words.each_mut().map(|column| &mut column[..]);
                for (row, &group) in groups.iter().enumerate().filter(|&(row, _)| !MASKED || rows.included[row]) {
                    let totals = rows.add_one::<F, K>(from_fn(|word| columns[word][group]), row);
                    columns.iter_mut().zip(totals).for_each(|(column, word)| column[group] = word);
                }
            }
        }
    }

    /// Computes the totals of each frame of some neighbouring lines. Nothing is ever subtracted, so no rounding error
    /// or NaN outlasts its frame.
    ///
    /// The rows of a frame are split at `middle`. `before` has the totals from each earlier row up to `middle`, and
    /// `after` has the totals of the rows from `middle` on, which start as the carry. When a frame starts beyond
    /// `middle`, the end of that frame becomes the new `middle`.
    #[inline(always)]
    fn slide_lines<T: Copy + Into<F::Word>, const MASKED: bool>(
        &mut self,
        sliding: &Sliding<'_>,
        rows: Rows<'_, T, A, MASKED>,
        outer: usize,
        lines: Range<usize>,
        mut after: Vec<[F::Word; K]>,
    ) {
        let width = lines.len();
        let first_row = |step: usize| (outer * sliding.len + step) * sliding.inner + lines.start;
        let mut before: Vec<[F::Word; K]> = Vec::new();
        let mut middle = 0;
        let mut end = 0;
        for (number, frame) in sliding.frames.iter().enumerate() {
            if frame.start > middle {
                middle = frame.end;
                end = frame.end;
                after.fill(F::EMPTY);
                before.clear();
                before.resize((frame.len() + 1) * width, F::EMPTY);
                for (depth, step) in frame.clone().rev().enumerate() {
                    let (later, current) = before[depth * width..].split_at_mut(width);
                    for (line, (current, later)) in current.iter_mut().zip(later).enumerate() {
                        *current = rows.add_one::<F, K>(*later, first_row(step) + line);
                    }
                }
            }

            for step in end..frame.end {
                for (line, totals) in after.iter_mut().enumerate() {
                    *totals = rows.add_one::<F, K>(*totals, first_row(step) + line);
                }
            }
            end = frame.end;

            let first_group = (outer * sliding.frames.len() + number) * sliding.inner + lines.start;
            let earlier = before.get((middle - frame.start) * width..).filter(|_| frame.start < middle);
            for (line, &later) in after.iter().enumerate() {
                self.set(first_group + line, earlier.map_or(later, |earlier| F::merge(earlier[line], later)));
            }
        }
    }
}

impl<F: Fold<K, A>, const K: usize, const A: usize> Totals for Columns<F, K, A> {
    fn state_types(&self) -> Vec<DataType> {
        vec![<F::Word as Word>::Type::DATA_TYPE; K]
    }

    fn len(&self) -> usize {
        self.words[0].len()
    }

    fn grow(&mut self, groups: usize) {
        for (column, word) in self.words.iter_mut().zip(F::EMPTY) {
            column.resize(groups.max(column.len()), word);
        }
    }

    fn add(&mut self, assignment: Assignment<'_>, arguments: &[ArrayRef], included: Option<&[bool]>) -> Result<()> {
        with_rows!(arguments, included, |rows| self.add_rows(assignment, rows));
        Ok(())
    }

    fn merge(&mut self, groups: &mut dyn Iterator<Item = usize>, state: &[ArrayRef]) -> Result<()> {
        let state = words::<F::Word, K>(state)?;
        for (row, group) in groups.take(state[0].len()).enumerate() {
            self.set(group, F::merge(self.get(group), from_fn(|word| state[word][row])));
        }
        Ok(())
    }

    fn take_state(&mut self, groups: usize) -> Vec<ArrayRef> {
        let take = |column: &mut Vec<F::Word>| {
            let rest = column.split_off(groups);
            let taken = std::mem::replace(column, rest);
            Arc::new(PrimitiveArray::<<F::Word as Word>::Type>::new(taken.into(), None)) as ArrayRef
        };
        self.words.iter_mut().map(take).collect()
    }

    fn slide(&mut self, sliding: &Sliding<'_>, arguments: &[ArrayRef], included: Option<&[bool]>) -> Result<()> {
        self.grow(sliding.outer * sliding.frames.len() * sliding.inner);
        let carry = sliding.carry.map(words::<F::Word, K>).transpose()?;
        let start = |line: usize| carry.as_ref().map_or(F::EMPTY, |carry| from_fn(|word| carry[word][line]));
        with_rows!(arguments, included, |rows| {
            for outer in 0..sliding.outer {
                for first in (0..sliding.inner).step_by(TILE) {
                    let lines = first..sliding.inner.min(first + TILE);
                    let after = lines.clone().map(|line| start(outer * sliding.inner + line)).collect();
                    self.slide_lines(sliding, rows, outer, lines, after);
                }
            }
        });
        Ok(())
    }

    fn bytes(&self) -> usize {
        K * 8 * self.words[0].capacity()
    }
}
