//! Text for formats in which every cell has one width.

use ndlake_core::{DType, DenseSource, Result, Slice, fail, slabs};

use super::output::slab_cells;

/// What a pass over a slice of text has found.
#[derive(Default)]
pub(crate) struct Survey {
    /// The most bytes in a cell, or characters in a string.
    pub longest: usize,
    /// Whether any cell has a zero byte.
    pub has_zeros: bool,
}

impl Survey {
    pub fn of(slice: &Slice) -> Result<Survey> {
        let mut survey = Survey::default();
        let dtype = slice.dtype();
        for slab in slabs(slice.shape(), slab_cells(slice)) {
            for text in dtype.texts(&slice.read(&slab)?.into_bytes()?) {
                let starts_character = |byte: &&u8| dtype == DType::Bytes || **byte & 0xc0 != 0x80;
                survey.longest = survey.longest.max(text.iter().filter(starts_character).count());
                survey.has_zeros |= text.contains(&0);
            }
        }
        Ok(survey)
    }
}

/// Pads each cell with zeros to `width` bytes, after converting strings to UTF-32. A cell that ends in a zero is
/// refused, since that could not be told from the padding.
pub(crate) fn padded(dtype: DType, cells: &[u8], width: usize) -> Result<Vec<u8>> {
    let mut items = Vec::new();
    for text in dtype.texts(cells) {
        if text.last() == Some(&0) {
            fail!(Invalid, "a cell ends in a zero byte, which this format would drop; write .zarr or .parquet instead");
        }
        let end = items.len() + width;
        match dtype {
            DType::String => {
                items.extend(String::from_utf8_lossy(text).chars().flat_map(|c| u32::from(c).to_le_bytes()))
            }
            _ => items.extend_from_slice(text),
        }
        items.resize(end, 0);
    }
    Ok(items)
}
