//! Cells of `string` and `bytes`. In a buffer each is its length in four bytes and then its content, so
//! that buffers can be joined, repeated and compared as those of numbers are.

use crate::dtype::{DType, Kind};
use crate::error::Result;
use crate::fail;
use crate::limits::MAX_CHUNK_BYTES;

/// The number of bytes that hold a text cell's length.
pub const PREFIX: usize = 4;

/// The cells of a buffer, one by one.
#[derive(Debug, Clone)]
pub struct Split<'a> {
    rest: &'a [u8],
    /// The bytes of one cell; `None` for text, whose cells state their lengths.
    size: Option<usize>,
}

impl<'a> Iterator for Split<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let size = self.size.or_else(|| Some(PREFIX + u32::from_le_bytes(*self.rest.first_chunk()?) as usize))?;
        let (cell, rest) = self.rest.split_at_checked(size)?;
        self.rest = rest;
        Some(cell)
    }
}

/// The text cell that begins at byte `start` of a valid buffer.
pub fn cell_at(cells: &[u8], start: usize) -> &[u8] {
    DType::Bytes.split(&cells[start..]).next().unwrap_or_default()
}

impl DType {
    /// Whether the dtype is `string` or `bytes`. In a buffer such a cell is its length, as a little-endian `u32`, and
    /// then its content.
    #[inline]
    pub fn is_text(self) -> bool {
        self.kind() == Kind::Text
    }

    /// The bytes of each cell of a buffer.
    #[inline]
    pub fn split(self, cells: &[u8]) -> Split<'_> {
        Split { rest: cells, size: (!self.is_text()).then(|| self.size()) }
    }

    /// The number of cells in a buffer.
    #[inline]
    pub fn count(self, cells: &[u8]) -> usize {
        if self.is_text() { self.split(cells).count() } else { cells.len() / self.size() }
    }

    /// The content of each text cell of a buffer.
    pub fn texts(self, cells: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
        DType::Bytes.split(cells).map(|cell| &cell[PREFIX..])
    }

    /// Appends the text cell with this content.
    pub fn push_text(self, text: &[u8], cells: &mut Vec<u8>) -> Result<()> {
        if text.len() > MAX_CHUNK_BYTES - PREFIX {
            fail!(Limit, "a cell of {} bytes exceeds the limit of {} MiB", text.len(), MAX_CHUNK_BYTES >> 20);
        }
        cells.extend((text.len() as u32).to_le_bytes());
        cells.extend_from_slice(text);
        Ok(())
    }

    /// A buffer of text cells with these contents.
    pub fn join_texts(self, texts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<Vec<u8>> {
        let mut cells = Vec::new();
        for text in texts {
            self.push_text(text.as_ref(), &mut cells)?;
        }
        Ok(cells)
    }

    /// Where each text cell begins. Fails for a partial cell, and for a string that is not UTF-8.
    pub(crate) fn starts(self, cells: &[u8]) -> Result<Vec<usize>> {
        let mut starts = Vec::new();
        let mut end = 0;
        for cell in self.split(cells) {
            if self == DType::String && str::from_utf8(&cell[PREFIX..]).is_err() {
                fail!(Invalid, "the string \"{}\" is not UTF-8", cell[PREFIX..cell.len().min(80)].escape_ascii());
            }
            starts.push(end);
            end += cell.len();
        }
        if end != cells.len() {
            fail!(Invalid, "a buffer of {self} ends inside a cell");
        }
        Ok(starts)
    }

    /// Whether these are the bytes of exactly one cell.
    #[inline]
    pub fn is_cell(self, cell: &[u8]) -> bool {
        if self.is_text() { self.starts(cell).is_ok_and(|starts| starts.len() == 1) } else { cell.len() == self.size() }
    }
}

/// A histogram of the sizes of text cells. Class `n` has the cells whose size rounds up to `2^n` bytes.
#[derive(Debug, Clone, Default)]
pub struct Lengths([SizeClass; 32]);

/// The number of cells in one class of [`Lengths`], and their total bytes.
#[derive(Debug, Clone, Copy, Default)]
struct SizeClass {
    count: u64,
    bytes: u64,
}

impl Lengths {
    /// The histogram of the cells of a buffer.
    pub fn of(cells: &[u8]) -> Self {
        let mut lengths = Lengths::default();
        lengths.add(cells);
        lengths
    }

    /// Adds the cells of a buffer to the histogram.
    pub fn add(&mut self, cells: &[u8]) {
        for cell in DType::Bytes.split(cells) {
            let class = &mut self.0[(cell.len().next_power_of_two().ilog2() as usize).min(31)];
            class.count += 1;
            class.bytes += cell.len() as u64;
        }
    }

    /// The bytes of an average cell.
    pub fn mean(&self) -> u64 {
        let count: u64 = self.0.iter().map(|class| class.count).sum();
        let bytes: u64 = self.0.iter().map(|class| class.bytes).sum();
        (bytes / count.max(1)).max(PREFIX as u64)
    }

    /// How many cells are sure to fit in `bytes`, even if they are the longest; `u64::MAX` if all cells fit.
    pub fn fitting(&self, mut bytes: u64) -> u64 {
        let mut cells = 0;
        for (power, class) in self.0.iter().enumerate().rev() {
            if class.bytes > bytes {
                return cells + (bytes >> power);
            }
            cells += class.count;
            bytes -= class.bytes;
        }
        u64::MAX
    }
}
