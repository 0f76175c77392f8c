//! Packs rows into new data files. The packer owns those files, and deletes them when it is dropped, unless it has
//! released them to a commit.
//!
//! A handle's local copies are rows that it keeps in a temporary file, so that it need not download them again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ndlake_array::Result;

use super::data_writer::DataWriter;
use super::row::PackedRow;
use super::row_index::MAX_FILE_ROWS;
use crate::chunk::codec::table::FeatureSet;
use crate::chunk::page::Form;
use crate::delta::column_mapping::FieldIds;
use crate::delta::live_file::{FileKind, KeyValues, LiveFile};
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use ndlake_runtime::parallel::{Pending, wait_for_all};
use ndlake_runtime::process::Process;

/// The size, the number of rows and the number of tensors at which a file is full.
#[derive(Clone, Copy)]
pub(crate) struct FileLimits {
    bytes: u64,
    pub rows: usize,
    tensors: usize,
}

impl FileLimits {
    /// Writers make smaller files than compaction, so that one reaches the disk while the next is encoded. Whoever
    /// reads one tensor fetches the row index of all in its file, so those are few.
    pub const WRITE: FileLimits = FileLimits { bytes: 128 << 20, rows: MAX_FILE_ROWS / 4, tensors: 1024 };
    /// A limit on tensors would keep the files of wide commits from ever being merged.
    pub const COMPACT: FileLimits = FileLimits { bytes: 512 << 20, rows: MAX_FILE_ROWS, tensors: usize::MAX };

    fn is_reached_by(&self, writer: &DataWriter) -> bool {
        writer.rows() >= self.rows || writer.bytes_written() >= self.bytes || writer.tensors.len() >= self.tensors
    }
}

/// Uncommitted rows that a read should see too.
#[derive(Default)]
pub(crate) struct Staged {
    pub files: Vec<Arc<LiveFile>>,
    pub rows: HashMap<RowId, Arc<PackedRow>>,
    /// Whether to use the handle's local copies of rows, and add to them.
    pub keeps_copies: bool,
}

pub(crate) struct Packer {
    table: Arc<DeltaTable>,
    limits: FileLimits,
    /// The lake's vacuum cut-off when the write began. Vacuum may delete uncommitted files whose names hold an earlier
    /// time, so the time in a new file's name is no earlier.
    pub vacuum_cutoff: i64,
    /// The files being written, by their partition and by whether their payloads are lists.
    open: BTreeMap<(FileKind, bool), DataWriter>,
    /// The uploads of finished files that may still be under way.
    uploads: Vec<Pending<()>>,
    pub files: Vec<Arc<LiveFile>>,
    /// The format features that the rows need.
    pub features: FeatureSet,
    /// Whether to add each row to the handle's local copies, which spare later reads a fetch.
    pub keeps_copies: bool,
    /// The paths to delete when the packer is dropped.
    owned: Vec<String>,
    /// The process that made the packer. A forked child must leave the files alone.
    owner: Process,
}

impl Packer {
    pub fn new(table: &Arc<DeltaTable>, limits: FileLimits, vacuum_cutoff: i64) -> Self {
        Packer {
            table: table.clone(),
            limits,
            vacuum_cutoff,
            open: BTreeMap::new(),
            uploads: Vec::new(),
            files: Vec::new(),
            features: FeatureSet::new(),
            keeps_copies: false,
            owned: Vec::new(),
            owner: Process::current(),
        }
    }

    pub fn push(&mut self, kind: FileKind, row: PackedRow) -> Result<()> {
        let has_lists = row.header.codec.form() == Form::Lists;
        let mut writer = match self.open.remove(&(kind, has_lists)) {
            Some(writer) => writer,
            None => self.begin_file(kind, has_lists)?,
        };
        if let Some(feature) = row.header.codec.feature() {
            self.features.insert(feature.to_owned());
        }
        if self.keeps_copies {
            self.table.copies.get().lock().put(row.header.copy_key(), &row.pages);
        }
        writer.push(&self.table, row)?;
        if self.limits.is_reached_by(&writer) {
            return self.close(writer);
        }
        self.open.insert((kind, has_lists), writer);
        Ok(())
    }

    fn begin_file(&mut self, kind: FileKind, has_lists: bool) -> Result<DataWriter> {
        let writer = DataWriter::new(kind, has_lists, self.vacuum_cutoff, &FieldIds::of(&self.table.state())?)?;
        self.owned.push(writer.path.clone());
        Ok(writer)
    }

    /// Ends a file, and waits for the oldest uploads if too many are under way.
    fn close(&mut self, writer: DataWriter) -> Result<()> {
        const FILES_IN_FLIGHT: usize = 2;
        if let Some((file, upload)) = writer.finish(&self.table)? {
            self.files.push(file);
            self.uploads.push(upload);
        }
        let excess = self.uploads.len().saturating_sub(FILES_IN_FLIGHT);
        wait_for_all(self.uploads.drain(..excess))
    }

    /// Ends the open files. They are durable once the result has been waited for.
    pub fn seal(&mut self) -> Result<Vec<Pending<()>>> {
        for writer in std::mem::take(&mut self.open).into_values() {
            self.close(writer)?;
        }
        Ok(std::mem::take(&mut self.uploads))
    }

    pub fn seal_and_wait(&mut self) -> Result<()> {
        wait_for_all(self.seal()?)
    }

    /// Makes those of the rows `ids` that this packer holds readable before their commit. It finishes files and waits
    /// for uploads only if it must.
    pub fn expose(&mut self, ids: &HashSet<RowId>) -> Result<Staged> {
        if self.open.values().flat_map(|writer| &writer.written).any(|row| ids.contains(&row.header.id())) {
            self.seal_and_wait()?;
        }
        let may_hold_some = |file: &Arc<LiveFile>| {
            let key_of =
                |id: &RowId| KeyValues { write_id: Some(id.write_id), ordinal: Some(id.ordinal), ..KeyValues::ANY };
            ids.iter().any(|id| file.bounds.admits(key_of(id)))
        };
        if self.files.iter().any(may_hold_some) {
            wait_for_all(self.uploads.drain(..))?;
        }
        let buffered =
            self.open.values().flat_map(|writer| &writer.buffered).filter(|row| ids.contains(&row.header.id()));
        Ok(Staged {
            files: self.files.clone(),
            keeps_copies: self.keeps_copies,
            rows: buffered.map(|row| (row.header.id(), Arc::new(row.clone()))).collect(),
        })
    }

    /// Drops rows that nothing refers to any more, if they have not been written yet.
    pub fn forget(&mut self, ids: &HashSet<RowId>) {
        if !ids.is_empty() {
            for writer in self.open.values_mut() {
                writer.retain(|row| !ids.contains(&row.header.id()));
            }
        }
    }

    /// Gives up the files, so that dropping the packer leaves them. Call it once a commit names them, or may do so.
    pub fn release(&mut self) {
        self.owned.clear();
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            // This is a forked child, and the parent goes on with these files and uploads.
            std::mem::forget(std::mem::take(&mut self.open));
            std::mem::forget(std::mem::take(&mut self.uploads));
            return;
        }
        self.open.clear();
        // An upload still under way would bring its file back. Whether it fails no longer matters.
        let _ = wait_for_all(self.uploads.drain(..));
        self.table.store.discard(std::mem::take(&mut self.owned));
    }
}
