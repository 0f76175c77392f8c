//! Random access to the bytes of a file, wherever it is.
//!
//! A [`Blob`] is a range of bytes in a stored file, in a temporary file, or in several other blobs. It remembers the
//! first failure to read it, because other libraries' parsers keep only the text of an error, or hide it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ndlake_core::{Error, Files, LinkedFile, Result, Stamp, fail};
use parking_lot::Mutex;

/// How many bytes are read at once from a file that is being linked, of which only the description is wanted.
pub(crate) const LINK_BLOCK: u64 = 16 << 10;

/// The first failure to read a blob, which it shares with its clones and its parts.
#[derive(Clone, Default)]
struct Failure(Arc<Mutex<Option<Error>>>);

struct StoredFile {
    files: Files,
    path: String,
    /// The version that was opened. Every read is of that one.
    stamp: Stamp,
    /// What links to this file refer to. `None` unless the import links to it.
    link: Option<Arc<LinkedFile>>,
    /// Parts that have been fetched ahead, by their offsets.
    known: Vec<(u64, Bytes)>,
}

impl StoredFile {
    /// Reads the `ranges`, and fetches only those that are not known yet.
    fn read(&self, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let known = |range: &Range<u64>| {
            let (start, bytes) = self
                .known
                .iter()
                .find(|(start, bytes)| *start <= range.start && range.end <= start + bytes.len() as u64)?;
            Some(bytes.slice((range.start - start) as usize..(range.end - start) as usize))
        };
        let unknown = Vec::from_iter(ranges.iter().filter(|range| known(range).is_none()).cloned());
        let mut fetched = self.files.read(&self.path, &self.stamp, &unknown)?.into_iter();
        Ok(ranges.iter().filter_map(|range| known(range).or_else(|| fetched.next())).collect())
    }
}

#[derive(Clone)]
enum Origin {
    Stored(Arc<StoredFile>),
    Temporary(Arc<Mutex<File>>),
    /// Parts of other blobs, each with its offset in this one.
    Joined(Arc<[(u64, Blob)]>),
}

/// A file, or a part of one.
#[derive(Clone)]
pub(crate) struct Blob {
    origin: Origin,
    start: u64,
    pub len: u64,
    /// The first failure to read any part of this input.
    failure: Failure,
}

fn temp_failure(error: io::Error) -> Error {
    Error::io(std::env::temp_dir(), &error)
}

/// The ndlake error that is among the causes of another library's `error`, and else a `BadFile` error.
pub(crate) fn read_failure(error: impl std::error::Error + 'static) -> Error {
    Error::within(&error).unwrap_or_else(|| Error::bad_file(&error))
}

impl Blob {
    /// The version `stamp` of the file `path` of `files`.
    pub fn stored(files: &Files, path: &str, stamp: Stamp) -> Self {
        Blob::of(StoredFile { files: files.clone(), path: path.to_owned(), stamp, link: None, known: Vec::new() })
    }

    fn of(file: StoredFile) -> Self {
        let len = file.stamp.size;
        Blob { origin: Origin::Stored(Arc::new(file)), start: 0, len, failure: Failure::default() }
    }

    /// Like [`Blob::stored`], with the parts `known` already fetched, by their offsets. With `links`, an import can
    /// link to the file.
    pub fn stamped(files: &Files, path: &str, stamp: Stamp, links: bool, known: Vec<(u64, Bytes)>) -> Result<Self> {
        let link = links.then(|| files.linked(path, stamp.clone())).transpose()?.map(Arc::new);
        Ok(Blob::of(StoredFile { files: files.clone(), path: path.to_owned(), stamp, link, known }))
    }

    /// The file to link to, and where this blob begins in it; `None` if the blob cannot be linked to.
    pub fn link(&self) -> Option<(Arc<LinkedFile>, u64)> {
        let Origin::Stored(file) = &self.origin else { return None };
        Some((file.link.clone()?, self.start))
    }

    /// The same blob, whose failures are from now on noted with those of `other`.
    pub fn sharing_failures_with(self, other: &Blob) -> Self {
        Blob { failure: other.failure.clone(), ..self }
    }

    /// The first noted failure to read. A read that fails because the file is too short is not noted.
    pub fn failure(&self) -> Option<Error> {
        self.failure.0.lock().clone()
    }

    /// Keeps `error` for the caller of a library that would hide it.
    pub fn note_failure(&self, error: &Error) {
        self.failure.0.lock().get_or_insert_with(|| error.clone());
    }

    /// The blob that is `parts` one after another.
    pub fn joined(parts: Vec<Blob>) -> Self {
        let mut len = 0;
        let mut placed = Vec::with_capacity(parts.len());
        for part in parts {
            let start = len;
            len += part.len;
            placed.push((start, part));
        }
        Blob { origin: Origin::Joined(placed.into()), start: 0, len, failure: Failure::default() }
    }

    /// The `len` bytes from `start` on. A part beyond the end is refused here, before anything is allocated for it.
    pub fn part(&self, start: u64, len: u64) -> Result<Blob> {
        if start.checked_add(len).is_none_or(|end| end > self.len) {
            fail!(
                BadFile,
                "the file is truncated: it has {} bytes, but should have {len} from byte {start} on",
                self.len
            );
        }
        Ok(Blob { start: self.start + start, len, ..self.clone() })
    }

    pub fn read_many(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.fetch(ranges).inspect_err(|error| {
            if !matches!(error, Error::BadFile(_)) {
                self.note_failure(error);
            }
        })
    }

    fn fetch(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        ndlake_core::check_interrupt()?;
        let in_origin = |range: &Range<u64>| {
            self.part(range.start, range.end.saturating_sub(range.start)).map(|part| part.start..part.start + part.len)
        };
        let ranges: Vec<Range<u64>> = ranges.iter().map(in_origin).collect::<Result<_>>()?;

        let read = |file: &mut File, range: Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.seek(SeekFrom::Start(range.start))
                .and_then(|_| file.read_exact(&mut bytes))
                .map(|()| bytes.into())
                .map_err(temp_failure)
        };
        match &self.origin {
            Origin::Stored(file) => file.read(ranges),
            Origin::Joined(parts) => ranges.into_iter().map(|range| read_across(parts, range)).collect(),
            Origin::Temporary(file) => ranges.into_iter().map(|range| read(&mut file.lock(), range)).collect(),
        }
    }

    pub fn read(&self, start: u64, len: u64) -> Result<Bytes> {
        Ok(self.read_many(std::slice::from_ref(&(start..start.saturating_add(len))))?.remove(0))
    }

    /// The first `len` bytes, or all if there are fewer.
    pub fn head(&self, len: u64) -> Result<Bytes> {
        self.read(0, len.min(self.len))
    }

    pub fn reader(&self) -> BufReader<Cursor> {
        BufReader::with_capacity(self.len.clamp(1, 1 << 20) as usize, Cursor { blob: self.clone(), position: 0 })
    }
}

/// Reads a range of a joined blob from the `parts` that it overlaps.
fn read_across(parts: &[(u64, Blob)], range: Range<u64>) -> Result<Bytes> {
    let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
    let near = &parts[parts.partition_point(|(start, part)| start + part.len <= range.start)..];
    for (start, part) in near.iter().take_while(|(start, _)| *start < range.end) {
        let first = range.start.saturating_sub(*start);
        bytes.extend_from_slice(&part.read(first, part.len.min(range.end - start) - first)?);
    }
    Ok(bytes.into())
}

/// A blob as a stream with a position.
pub(crate) struct Cursor {
    blob: Blob,
    position: u64,
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.blob.len.saturating_sub(self.position).min(out.len() as u64);
        if len > 0 {
            out[..len as usize].copy_from_slice(&self.blob.read(self.position, len).map_err(io::Error::other)?);
            self.position += len;
        }
        Ok(len as usize)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(offset) => self.blob.len.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// An unnamed temporary file, for what can only be read front to back.
pub(crate) struct Scratch {
    file: Arc<Mutex<File>>,
    /// The part written since the last [`Scratch::finish`].
    part: Range<u64>,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        Ok(Scratch { file: Arc::new(Mutex::new(tempfile::tempfile().map_err(temp_failure)?)), part: 0..0 })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(self.part.end)).and_then(|_| file.write_all(bytes)).map_err(temp_failure)?;
        self.part.end += bytes.len() as u64;
        Ok(())
    }

    /// The bytes that were written since the last call, as a blob.
    pub fn finish(&mut self) -> Blob {
        let blob = Blob {
            origin: Origin::Temporary(self.file.clone()),
            start: self.part.start,
            len: self.part.end - self.part.start,
            failure: Failure::default(),
        };
        self.part.start = self.part.end;
        blob
    }

    /// Writes all that `reader` gives, and finishes the blob.
    pub fn copy(&mut self, mut reader: impl Read) -> Result<Blob> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            match reader.read(&mut buffer).map_err(read_failure)? {
                0 => return Ok(self.finish()),
                len => self.write(&buffer[..len])?,
            }
        }
    }
}
