//! Keeps the rows of a query until the write is planned. A task stores them in *sheaves*: scratch files of the lake, or
//! for a few rows, bytes in its message to the driver.
//!
//! A sheaf has its columns one after the other, so that each can be read alone. A column has a section for each batch,
//! with the compressed bytes that Java has sent for it.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use ndlake_core::internal::Scratch;
use ndlake_core::{Error, Lake, Result};
use serde::{Deserialize, Serialize};

use super::request::Write;
use crate::connector::access::{Borrowed, parsed};
use crate::connector::exchange::{section_count, take_column};
use crate::sections::{Sections, put_section};
use crate::wire::to_bytes;

/// A sheaf ends once it has so many compressed bytes, or four times as many before compression.
const SHEAF_BYTES: usize = 16 << 20;
/// A sheaf of at most so many compressed bytes goes to the driver.
const INLINE_BYTES: usize = 16 << 10;
/// Zstandard's level. It is quick, and takes out the repeats of the keys.
const LEVEL: i32 = -1;

#[derive(Clone, Serialize, Deserialize)]
enum Place {
    File(String),
    Inline(Vec<u8>),
}

/// Some rows of a frame.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Sheaf {
    place: Place,
    /// The rows of each batch.
    batches: Vec<usize>,
    /// Where each column begins, and where the last ends.
    starts: Vec<u64>,
    /// The size before compression.
    pub bytes: u64,
}

/// Deletes the files of some sheaves.
pub(super) fn discard_files(lake: &Lake, sheaves: &[Sheaf]) {
    let path = |sheaf: &Sheaf| if let Place::File(path) = &sheaf.place { Some(path.clone()) } else { None };
    Scratch(lake).discard(sheaves.iter().filter_map(path).collect());
}

impl Sheaf {
    pub fn rows(&self) -> u64 {
        self.batches.iter().sum::<usize>() as u64
    }

    fn stored(&self, lake: &Lake, column: usize) -> Result<Vec<u8>> {
        let range = self.starts[column]..self.starts[column + 1];
        match &self.place {
            Place::File(path) => Scratch(lake).read(path, range).map(Vec::from),
            Place::Inline(bytes) => Ok(bytes[range.start as usize..range.end as usize].to_vec()),
        }
    }

    /// Gives `visit` some columns of each batch.
    pub fn each_batch(
        &self,
        lake: &Lake,
        schema: &Schema,
        columns: &[usize],
        visit: &mut dyn FnMut(Vec<ArrayRef>) -> Result<()>,
    ) -> Result<()> {
        let stored = columns.iter().map(|&column| self.stored(lake, column)).collect::<Result<Vec<_>>>()?;
        let mut stored = Vec::from_iter(stored.iter().map(|bytes| Sections(bytes)));
        let mut decompressor = zstd::bulk::Decompressor::new().map_err(Error::invalid)?;
        for &rows in &self.batches {
            ndlake_core::check_interrupt()?;
            let mut batch = Vec::new();
            for (&column, sections) in columns.iter().zip(&mut stored) {
                let len = sections.number()? as usize;
                let bytes = decompressor.decompress(sections.take()?, len).map_err(Error::invalid)?;
                let field = schema.field(column);
                let values = take_column(&mut Sections(&bytes), field.data_type(), rows);
                batch.push(values.map_err(|error| error.about(format_args!("column {:?}", field.name())))?);
            }
            visit(batch)?;
        }
        Ok(())
    }

    /// Gives `visit` each batch.
    pub fn each_whole_batch(
        &self,
        lake: &Lake,
        schema: &SchemaRef,
        visit: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        self.each_batch(lake, schema, &Vec::from_iter(0..schema.fields().len()), &mut |columns| {
            visit(RecordBatch::try_new(schema.clone(), columns).map_err(Error::invalid)?)
        })
    }
}

/// Takes the rows of one task. Dropping it before it is finished deletes its files.
pub struct Spool {
    lake: Borrowed,
    schema: Schema,
    compressor: zstd::bulk::Compressor<'static>,
    sheaves: Vec<Sheaf>,
    /// The columns of the next sheaf.
    columns: Vec<Vec<u8>>,
    batches: Vec<usize>,
    bytes: usize,
}

impl Spool {
    /// Begins a task of the write that this JSON describes.
    pub fn new(write: &str) -> Result<Spool> {
        let write: Write = parsed(write)?;
        let schema = write.schema()?;
        Ok(Spool {
            lake: write.access()?.newest()?,
            compressor: zstd::bulk::Compressor::new(LEVEL).map_err(Error::invalid)?,
            sheaves: Vec::new(),
            columns: vec![Vec::new(); schema.fields().len()],
            batches: Vec::new(),
            bytes: 0,
            schema,
        })
    }

    /// Takes a batch.
    pub fn push(&mut self, batch: &[u8]) -> Result<()> {
        let mut sections = Sections(batch);
        self.batches.push(sections.number()? as usize);
        for (field, stored) in self.schema.fields().iter().zip(&mut self.columns) {
            let rest = sections.0;
            for _ in 0..section_count(field.data_type()) {
                sections.take()?;
            }
            let own = &rest[..rest.len() - sections.0.len()];
            stored.extend((own.len() as u64).to_le_bytes());
            put_section(stored, &self.compressor.compress(own).map_err(Error::invalid)?);
        }
        self.bytes += batch.len();
        let is_full = self.columns.iter().map(Vec::len).sum::<usize>().max(self.bytes / 4) >= SHEAF_BYTES;
        if is_full { self.end_sheaf() } else { Ok(()) }
    }

    fn end_sheaf(&mut self) -> Result<()> {
        let mut stored = Vec::new();
        let mut starts = vec![0];
        for column in &mut self.columns {
            stored.append(column);
            starts.push(stored.len() as u64);
        }
        let is_small = stored.len() <= INLINE_BYTES && self.sheaves.is_empty();
        let place = if is_small { Place::Inline(stored) } else { Place::File(Scratch(&self.lake).put(stored)?) };
        let bytes = std::mem::take(&mut self.bytes) as u64;
        self.sheaves.push(Sheaf { place, batches: std::mem::take(&mut self.batches), starts, bytes });
        Ok(())
    }

    /// Ends the task, and returns its message for the driver.
    pub fn finish(&mut self) -> Result<Vec<u8>> {
        if !self.batches.is_empty() {
            self.end_sheaf()?;
        }
        to_bytes(&std::mem::take(&mut self.sheaves))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        discard_files(&self.lake, &self.sheaves);
    }
}
