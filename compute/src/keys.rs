//! Numbers the distinct values of some columns, as grouping and joining need it.
//!
//! A word is a value of at most 64 bits. Each column is numbered alone. The numbers of several columns are then packed
//! into words in pairs, and numbered again.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, UInt64Array};
use arrow::buffer::BooleanBuffer;
use arrow::row::{RowConverter, SortField};
use ndlake_core::{Error, Result};

use crate::arrays::{canonical, joined};

/// The number of a row that a mask leaves out, or whose key is not known.
pub const NO_KEY: usize = usize::MAX;

/// A word and its number. A free slot has the number [`NO_KEY`].
#[derive(Clone, Copy)]
struct Slot {
    word: u64,
    number: usize,
}

const FREE: Slot = Slot { word: 0, number: NO_KEY };

/// A hash table with linear probing that numbers words in the order in which they first come.
struct Words {
    /// At most half of the slots are used.
    slots: Vec<Slot>,
    count: usize,
}

impl Default for Words {
    fn default() -> Self {
        Words { slots: vec![FREE; 1 << 10], count: 0 }
    }
}

/// The slot at which the search for a word starts. `slots` is a power of two.
#[inline(always)]
fn first_slot(word: u64, slots: usize) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - slots.trailing_zeros())) as usize
}

impl Words {
    /// The fast path: numbers words until one is not in its first slot. Returns how many it has numbered.
    fn look_up<W: Copy + Into<u64>>(&self, words: &[W], numbers: &mut [usize]) -> usize {
        let slots = &self.slots[..];
        for (done, (number, &word)) in numbers.iter_mut().zip(words).enumerate() {
            let slot = slots[first_slot(word.into(), slots.len())];
            if slot.word != word.into() || slot.number == NO_KEY {
                return done;
            }
            *number = slot.number;
        }
        numbers.len()
    }

    /// The slot that has `word`, or else the free slot where it belongs.
    #[inline(always)]
    fn slot(&self, word: u64) -> usize {
        let mut slot = first_slot(word, self.slots.len());
        while self.slots[slot].word != word && self.slots[slot].number != NO_KEY {
            slot = (slot + 1) & (self.slots.len() - 1);
        }
        slot
    }

    #[inline(always)]
    fn number(&mut self, word: u64) -> usize {
        match self.slots[self.slot(word)].number {
            NO_KEY => self.insert(word),
            number => number,
        }
    }

    #[cold]
    fn insert(&mut self, word: u64) -> usize {
        if 2 * self.count >= self.slots.len() {
            let larger = vec![FREE; 4 * self.slots.len()];
            for entry in std::mem::replace(&mut self.slots, larger).into_iter().filter(|entry| entry.number != NO_KEY) {
                let slot = self.slot(entry.word);
                self.slots[slot] = entry;
            }
        }
        let slot = self.slot(word);
        self.slots[slot] = Slot { word, number: self.count };
        self.count += 1;
        self.count - 1
    }
}

/// Numbers the values of one column. NULL is a value.
#[derive(Default)]
struct Column {
    words: Words,
    /// The number of NULL, once there has been one.
    null: Option<usize>,
    /// The numbers of values that are not words, by their bytes in Arrow's row format.
    wide: HashMap<Box<[u8]>, usize>,
}

impl Column {
    fn number_words<W: Copy + Into<u64>>(&mut self, words: &[W], numbers: &mut [usize]) {
        let mut done = 0;
        while done < numbers.len() {
            done += self.words.look_up(&words[done..], &mut numbers[done..]);
            if let Some(number) = numbers.get_mut(done) {
                *number = self.words.number(words[done].into());
                done += 1;
            }
        }
    }

    /// Numbers values that are not words, such as text.
    fn number_rows(&mut self, column: &ArrayRef, runs: &[(usize, usize)], numbers: &mut [usize]) -> Result<()> {
        let converter = RowConverter::new(vec![SortField::new(column.data_type().clone())]).map_err(Error::invalid)?;
        let rows = converter.convert_columns(std::slice::from_ref(column)).map_err(Error::invalid)?;
        for row in runs.iter().flat_map(|&(start, end)| start..end) {
            let bytes = rows.row(row).data();
            let next = self.wide.len();
            numbers[row] = self.wide.get(bytes).copied().unwrap_or(next);
            if numbers[row] == next {
                self.wide.insert(bytes.into(), next);
            }
        }
        Ok(())
    }

    /// Sets the numbers of the rows in `runs`. New values get the next numbers, in the order of the rows.
    fn number(&mut self, column: &ArrayRef, runs: &[(usize, usize)], numbers: &mut [usize]) -> Result<()> {
        let Some(width @ (1 | 2 | 4 | 8)) = column.data_type().primitive_width() else {
            return self.number_rows(column, runs, numbers);
        };
        let data = column.to_data();
        for &(mut start, run_end) in runs {
            while start < run_end {
                let is_null = column.is_null(start);
                let changes = |row: &usize| column.is_null(*row) != is_null;
                let end =
                    if column.null_count() == 0 { run_end } else { (start..run_end).find(changes).unwrap_or(run_end) };
                let out = &mut numbers[start..end];
                match width {
                    _ if is_null => out.fill(*self.null.get_or_insert_with(|| {
                        self.words.count += 1;
                        self.words.count - 1
                    })),
                    1 => self.number_words(&data.buffer::<u8>(0)[start..], out),
                    2 => self.number_words(&data.buffer::<u16>(0)[start..], out),
                    4 => self.number_words(&data.buffer::<u32>(0)[start..], out),
                    _ => self.number_words(&data.buffer::<u64>(0)[start..], out),
                }
                start = end;
            }
        }
        Ok(())
    }
}

/// Numbers the distinct rows of some columns from 0, in the order in which they first come.
///
/// NULL equals NULL, NaN equals NaN, and the two zeros are equal.
#[derive(Default)]
pub struct KeyTable {
    columns: Vec<Column>,
    /// For each column after the first, numbers for the pairs of its number and that of the columns before it.
    pairs: Vec<Words>,
    /// For each column, the values of the keys in pieces.
    values: Vec<Vec<ArrayRef>>,
    len: usize,
}

impl KeyTable {
    /// The number of distinct keys so far.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there has been no key yet.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of each of `len` rows. Those that `mask` leaves out get [`NO_KEY`].
    pub fn number(&mut self, columns: &[ArrayRef], len: usize, mask: Option<&BooleanBuffer>) -> Result<Vec<usize>> {
        let columns = Vec::from_iter(columns.iter().map(canonical));
        let runs = mask.map_or_else(|| vec![(0, len)], |mask| mask.set_slices().collect());
        self.columns.resize_with(columns.len(), Column::default);
        self.pairs.resize_with(columns.len().saturating_sub(1), Words::default);
        self.values.resize_with(columns.len(), Vec::new);

        let mut numbers = vec![NO_KEY; len];
        match columns.first() {
            Some(first) => self.columns[0].number(first, &runs, &mut numbers)?,
            None => runs.iter().for_each(|&(start, end)| numbers[start..end].fill(0)),
        }
        for (index, column) in columns.iter().enumerate().skip(1) {
            let mut column_numbers = vec![NO_KEY; len];
            self.columns[index].number(column, &runs, &mut column_numbers)?;
            for row in runs.iter().flat_map(|&(start, end)| start..end) {
                numbers[row] = self.pairs[index - 1].number((numbers[row] as u64) << 32 | column_numbers[row] as u64);
            }
        }
        self.keep_new(&columns, &numbers)?;
        Ok(numbers)
    }

    /// Keeps the values of each key that `numbers` has for the first time.
    fn keep_new(&mut self, columns: &[ArrayRef], numbers: &[usize]) -> Result<()> {
        let count = match (self.pairs.last(), self.columns.first()) {
            (Some(pairs), _) => pairs.count,
            (None, Some(only)) => only.words.count + only.wide.len(),
            (None, None) => 1,
        };
        if count == self.len {
            return Ok(());
        }
        let mut firsts = Vec::new();
        for (row, &number) in numbers.iter().enumerate() {
            if number == self.len {
                firsts.push(row as u64);
                self.len += 1;
            }
        }
        let firsts = UInt64Array::from(firsts);
        for (values, column) in self.values.iter_mut().zip(columns) {
            values.push(arrow::compute::take(column, &firsts, None).map_err(Error::invalid)?);
        }
        Ok(())
    }

    /// For each column, its value in each key. The list is empty before the first key.
    pub fn keys(&self) -> Result<Vec<ArrayRef>> {
        let known = self.values.iter().filter_map(|pieces| Some((pieces, pieces.first()?.data_type())));
        known.map(|(pieces, data_type)| joined(pieces, data_type)).collect()
    }

    /// Roughly the memory that the table takes.
    pub fn bytes(&self) -> usize {
        self.len * 96 * self.columns.len()
    }
}

/// Sorts the rows of some columns, keeping the order of equal rows. Returns the row numbers in sorted order, and the
/// unsorted rows in a form that can be compared.
pub fn sorted_rows(columns: &[(ArrayRef, arrow::compute::SortOptions)]) -> Result<(Vec<usize>, arrow::row::Rows)> {
    let fields = columns.iter().map(|(column, order)| SortField::new_with_options(column.data_type().clone(), *order));
    let values = Vec::from_iter(columns.iter().map(|(column, _)| canonical(column)));
    let rows = RowConverter::new(fields.collect()).and_then(|converter| converter.convert_columns(&values));
    let rows = rows.map_err(Error::invalid)?;
    let mut order = Vec::from_iter(0..rows.num_rows());
    order.sort_by_key(|&row| rows.row(row));
    Ok((order, rows))
}
