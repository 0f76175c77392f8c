//! Writing the metadata rows of one commit into files: its tree pages, its version and its commit row.
//!
//! All rows of a commit share a `slot` and a `write_id`, and differ in their `ordinal`: it is negative for the commit
//! row, 0 for the version, 1 for the root of its catalog, and higher for the other pages. The *weight* of a row is
//! roughly the number of entries in it.

use std::sync::Arc;

use ndlake_array::Result;

use super::meta_file;
use crate::delta::column_mapping::FieldIds;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use crate::history::entry::TensorEntry;
use crate::history::head::Commit;
use crate::history::ids::VersionNumber;
use crate::history::record::{Paged, Record};
use crate::history::tree::{Node, PageRef};
use crate::history::update::PageSink;
use crate::rows::row::new_write_id;
use crate::store::backend::Store;
use crate::store::object::Put;

pub(crate) struct PageWriter {
    store: Arc<Store>,
    /// The highest version number as of this commit.
    pub slot: VersionNumber,
    pub write_id: i64,
    /// The earliest time that the name of a new file may carry, in microseconds.
    pub vacuum_cutoff: i64,
    next_ordinal: i64,
    /// The weight of held rows at which they are written to a file.
    file_weight: usize,
    field_ids: FieldIds,
    /// The rows that are not yet in a file.
    held: Vec<Arc<Record>>,
    held_weight: usize,
    /// The files that have been written. Dropping the writer deletes them, so a commit that lands empties this list.
    pub files: Vec<Arc<LiveFile>>,
}

impl PageWriter {
    /// A version's catalog root takes this ordinal, which sorts it right behind the version.
    const ROOT: i64 = 1;

    pub fn new(table: &DeltaTable, head: &Commit) -> Result<Self> {
        Ok(PageWriter {
            store: table.store.clone(),
            slot: head.latest,
            write_id: new_write_id(),
            vacuum_cutoff: head.vacuum_cutoff,
            next_ordinal: Self::ROOT + 1,
            file_weight: meta_file::file_weight(table),
            field_ids: FieldIds::of(&table.state())?,
            held: Vec::new(),
            held_weight: 0,
            files: Vec::new(),
        })
    }

    /// The key of this commit's row with that ordinal.
    pub fn key(&self, ordinal: i64) -> PageRef {
        PageRef { slot: self.slot, write_id: self.write_id, ordinal }
    }

    pub fn push(&mut self, record: Record) {
        self.held_weight += record.weight();
        self.held.push(meta_file::sealed(record));
    }

    pub fn put_catalog_root(&mut self, node: Node<TensorEntry>) -> PageRef {
        self.put_at(Self::ROOT, node)
    }

    fn put_at<T: Paged>(&mut self, ordinal: i64, node: Node<T>) -> PageRef {
        let mut record = Record::new(self.key(ordinal));
        T::store(Arc::new(node), &mut record);
        self.push(record);
        self.key(ordinal)
    }

    /// Stores the rows that are held, and returns them.
    pub fn flush(&mut self) -> Result<Vec<Arc<Record>>> {
        let mut records = std::mem::take(&mut self.held);
        self.held_weight = 0;
        records.sort_by_key(|record| record.key());

        // The rows up to the catalog root are made late, but sort first. If pages of this commit are in earlier files,
        // those rows get a file of their own. Otherwise the new file's key bounds would cover the earlier files too.
        let split =
            if self.files.is_empty() { 0 } else { records.partition_point(|record| record.ordinal <= Self::ROOT) };
        let mut uploads = Vec::new();
        for run in [&records[..split], &records[split..]].into_iter().filter(|run| !run.is_empty()) {
            let (file, bytes) = meta_file::encode(run, self.vacuum_cutoff, &self.field_ids)?;
            uploads.push(self.store.put(&file.path, bytes, Put::Fresh));
            self.files.push(file);
        }
        for upload in uploads {
            upload.wait_despite_interrupt()?;
        }
        Ok(records)
    }
}

impl<T: Paged> PageSink<T> for PageWriter {
    fn put(&mut self, node: Node<T>) -> Result<PageRef> {
        if self.held_weight >= self.file_weight {
            self.flush()?;
        }
        let ordinal = self.next_ordinal;
        self.next_ordinal += 1;
        Ok(self.put_at(ordinal, node))
    }
}

impl Drop for PageWriter {
    fn drop(&mut self) {
        self.store.discard(self.files.iter().map(|file| file.path.to_string()).collect());
    }
}
