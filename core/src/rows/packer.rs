//! Packs rows into data files that no commit names yet, and deletes them unless one does.

use crate::chunk::page::Form;
use crate::delta::column_mapping::FieldIds;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ndlake_array::Result;

use super::data_writer::DataWriter;
use super::row::PackedRow;
use super::row_index::MAX_FILE_ROWS;
use crate::chunk::codec::table::FeatureSet;
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::table::DeltaTable;
use crate::history::entry::RowId;
use crate::parallel::{Pending, wait_for_all};
use crate::process::Process;

/// When a file is full.
#[derive(Clone, Copy)]
pub(crate) struct FileLimits {
    bytes: u64,
    pub rows: usize,
}

impl FileLimits {
    /// Smaller files reach the disk while the next one is encoded.
    pub const WRITE: FileLimits = FileLimits { bytes: 128 << 20, rows: MAX_FILE_ROWS / 4 };
    pub const COMPACT: FileLimits = FileLimits { bytes: 512 << 20, rows: MAX_FILE_ROWS };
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
    pub vacuum_cutoff: i64,
    /// By partition, and by whether the payloads are lists.
    open: BTreeMap<(FileKind, bool), DataWriter>,
    uploads: Vec<Pending<()>>,
    pub files: Vec<Arc<LiveFile>>,
    /// Those that the rows need.
    pub features: FeatureSet,
    pub keeps_copies: bool,
    /// Deleted when this is dropped.
    owned: Vec<String>,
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
            None => DataWriter::new(kind, has_lists, self.vacuum_cutoff, &FieldIds::of(&self.table.state())?)
                .inspect(|writer| self.owned.push(writer.path.clone()))?,
        };
        self.features.extend(row.header.codec.feature().map(str::to_owned));
        if self.keeps_copies {
            self.table.copies.get().lock().put(row.header.copy_key(), &row.pages);
        }
        writer.push(&self.table, row)?;
        if writer.rows() >= self.limits.rows || writer.bytes_written() >= self.limits.bytes {
            return self.close(writer);
        }
        self.open.insert((kind, has_lists), writer);
        Ok(())
    }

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
        std::mem::take(&mut self.open).into_values().try_for_each(|writer| self.close(writer))?;
        Ok(std::mem::take(&mut self.uploads))
    }

    pub fn seal_and_wait(&mut self) -> Result<()> {
        wait_for_all(self.seal()?)
    }

    /// Makes these rows readable, if they are ours.
    pub fn expose(&mut self, ids: &HashSet<RowId>) -> Result<Staged> {
        if self.open.values().flat_map(|writer| &writer.written).any(|row| ids.contains(&row.header.id())) {
            self.seal_and_wait()?;
        }
        if self
            .files
            .iter()
            .any(|file| ids.iter().any(|id| file.bounds.admits([None, None, Some(id.write_id), Some(id.ordinal)])))
        {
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
            self.open.values_mut().for_each(|writer| writer.retain(|row| !ids.contains(&row.header.id())));
        }
    }

    /// The files are, or may be, someone else's now.
    pub fn release(&mut self) {
        self.owned.clear();
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            // The parent goes on with these files and uploads.
            return std::mem::forget((std::mem::take(&mut self.open), std::mem::take(&mut self.uploads)));
        }
        self.open.clear();
        // An upload still under way would bring its file back. Whether it fails no longer matters.
        drop(wait_for_all(self.uploads.drain(..)));
        self.table.store.discard(std::mem::take(&mut self.owned));
    }
}
