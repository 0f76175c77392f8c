//! Variable-length integers, checksums, and a reader for bytes that may be corrupt.

use ndlake_array::{Result, fail};

/// Appends `value` as unsigned LEB128: seven bits to a byte, lowest first.
pub(crate) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Appends the varint of the zigzag value, which maps 0, -1, 1, -2 to 0, 1, 2, 3.
pub(crate) fn put_signed(out: &mut Vec<u8>, value: i64) {
    put_varint(out, ((value << 1) ^ (value >> 63)) as u64);
}

/// Reads from the front of a slice, and holds the bytes that are still unread. A read past the end is an error.
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let Some((head, rest)) = self.0.split_at_checked(len) else { fail!(Damaged, "a payload ends early") };
        self.0 = rest;
        Ok(head)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    /// Reads a little-endian `u32` length, and returns that many bytes.
    pub fn sized(&mut self) -> Result<&'a [u8]> {
        let len = u32::from_le_bytes(self.array()?);
        self.take(len as usize)
    }

    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        fail!(Damaged, "an integer in a payload is too long")
    }

    /// Reads what [`put_signed`] wrote.
    pub fn signed(&mut self) -> Result<i64> {
        self.varint().map(|value| (value >> 1) as i64 ^ -((value & 1) as i64))
    }

    /// Reads a varint that sizes something, and so must not exceed `limit`.
    pub fn count(&mut self, limit: usize) -> Result<usize> {
        match self.varint()? {
            count if count <= limit as u64 => Ok(count as usize),
            count => fail!(Damaged, "a payload claims {count} items where at most {limit} fit"),
        }
    }

    /// Fails if any bytes are left unread.
    pub fn finish(self) -> Result<()> {
        if !self.0.is_empty() {
            fail!(Damaged, "a payload has {} bytes too many", self.0.len());
        }
        Ok(())
    }
}

pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}
