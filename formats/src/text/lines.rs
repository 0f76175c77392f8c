//! Lines of text, whatever the encoding and line ending.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use ndlake_core::{Error, Result, fail};

use crate::source::blob::{Blob, read_failure};

const MAX_LINE_BYTES: usize = 64 << 20;

/// Reads the file as UTF-8, converting it from UTF-16 if its byte-order mark says so.
pub(crate) fn decoded(blob: &Blob) -> impl Read + use<> {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(blob.reader())
}

/// A cursor over the lines of a file. Bytes that are not UTF-8 become replacement characters.
pub(crate) struct Lines {
    reader: BufReader<Box<dyn Read>>,
    line: String,
    /// Whether the last line ended in `\r`, so that a `\n` after it belongs to the same ending.
    after_return: bool,
    /// The number of the current line, from 1.
    pub number: u64,
    /// The first line of bare separators that the last `advance` has skipped. It is padding, or a row of missing
    /// values.
    pub gap: Option<u64>,
}

impl Lines {
    pub fn new(blob: &Blob) -> Self {
        Lines {
            reader: BufReader::with_capacity(1 << 16, Box::new(decoded(blob))),
            line: String::new(),
            after_return: false,
            number: 0,
            gap: None,
        }
    }

    pub fn line(&self) -> &str {
        &self.line
    }

    /// Moves to the next line that has anything but separators; false at the end.
    pub fn advance(&mut self) -> Result<bool> {
        self.gap = None;
        while self.read_line()? {
            if self.line.bytes().any(|byte| !b" \t,;\"\x1a".contains(&byte)) {
                return Ok(true);
            }
            if self.line.contains([',', ';', '"', '\t']) {
                self.gap.get_or_insert(self.number);
            }
        }
        Ok(false)
    }

    /// Reads the next line, whatever it holds, and returns false at the end of the file.
    fn read_line(&mut self) -> Result<bool> {
        let mut bytes = std::mem::take(&mut self.line).into_bytes();
        bytes.clear();
        self.number += 1;
        let is_line = loop {
            let buffer = self.reader.fill_buf().map_err(read_failure)?;
            if std::mem::take(&mut self.after_return) && buffer.first() == Some(&b'\n') {
                self.reader.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let len = buffer.len();
            bytes.extend_from_slice(&buffer[..end.unwrap_or(len)]);
            self.after_return = end.is_some_and(|end| buffer[end] == b'\r');
            self.reader.consume(end.map_or(len, |end| end + 1));
            if bytes.len() > MAX_LINE_BYTES {
                fail!(Limit, "line {} is longer than {} MiB", self.number, MAX_LINE_BYTES >> 20);
            }
            if end.is_some() || len == 0 {
                break end.is_some() || !bytes.is_empty();
            }
        };
        self.line =
            String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
        Ok(is_line)
    }

    /// Adds the line's number to an error.
    pub fn locate(&self, error: Error) -> Error {
        error.about(format_args!("line {}", self.number))
    }
}

/// The beginnings of the file's first `count` lines that are not blank, from which its format and dialect are told.
pub(crate) fn first(blob: &Blob, count: usize) -> Result<Vec<String>> {
    let mut lines = Lines::new(&blob.part(0, blob.len.min(1 << 20))?);
    let mut found = Vec::new();
    while found.len() < count && lines.advance()? {
        found.push(lines.line().chars().take(4096).collect());
    }
    Ok(found)
}
