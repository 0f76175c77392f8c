//! Bytes that consist of *sections*. Each has its length in 8 bytes, then its content, and then zeros up to a multiple
//! of 8.

use ndlake_core::{Result, fail};

/// The zeros after content of this length.
pub(crate) fn padding(len: usize) -> &'static [u8] {
    &[0; 8][..len.next_multiple_of(8) - len]
}

/// Appends a section.
pub(crate) fn put_section(out: &mut Vec<u8>, content: &[u8]) {
    out.extend((content.len() as u64).to_le_bytes());
    out.extend_from_slice(content);
    out.extend_from_slice(padding(content.len()));
}

/// The sections that are still to be read.
pub(crate) struct Sections<'a>(pub &'a [u8]);

impl<'a> Sections<'a> {
    /// Takes a bare number of 8 bytes.
    pub fn number(&mut self) -> Result<u64> {
        let Some((number, rest)) = self.0.split_first_chunk() else {
            fail!(Invalid, "some rows from Spark are cut off")
        };
        self.0 = rest;
        Ok(u64::from_le_bytes(*number))
    }

    /// Takes a section, and returns its content.
    pub fn take(&mut self) -> Result<&'a [u8]> {
        let len = self.number()? as usize;
        let Some((padded, rest)) = len.checked_next_multiple_of(8).and_then(|end| self.0.split_at_checked(end)) else {
            fail!(Invalid, "some rows from Spark are cut off")
        };
        self.0 = rest;
        Ok(&padded[..len])
    }
}
