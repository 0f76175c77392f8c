//! The metadata rows of one commit on their way into files, which are deleted unless it lands.

use crate::delta::column_mapping::FieldIds;
use std::sync::Arc;

use ndlake_array::Result;

use super::meta_file;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use crate::history::entry::TensorEntry;
use crate::history::head::Commit;
use crate::history::record::{Paged, Record};
use crate::history::tree::{Node, PageRef};
use crate::history::update::PageSink;
use crate::parallel::Pending;
use crate::rows::row::new_write_id;
use crate::store::backend::Store;
use crate::store::object::Put;

pub(crate) struct PageWriter {
    store: Arc<Store>,
    pub slot: u64,
    pub write_id: i64,
    pub vacuum_cutoff: i64,
    next_ordinal: i64,
    file_weight: usize,
    field_ids: FieldIds,
    /// Not yet in a file, with their weight.
    held: (Vec<Arc<Record>>, usize),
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
            held: Default::default(),
            files: Vec::new(),
        })
    }

    pub fn key(&self, ordinal: i64) -> PageRef {
        PageRef { slot: self.slot, write_id: self.write_id, ordinal }
    }

    pub fn push(&mut self, record: Record) {
        self.held.1 += record.weight();
        self.held.0.push(meta_file::sealed(record));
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
        let mut records = std::mem::take(&mut self.held).0;
        records.sort_by_key(|record| record.key());
        // In one file, the first and the last keys of a large commit would seem to span all others.
        let apart =
            if self.files.is_empty() { 0 } else { records.partition_point(|record| record.ordinal <= Self::ROOT) };
        let mut uploads = Vec::new();
        for run in [&records[..apart], &records[apart..]].into_iter().filter(|run| !run.is_empty()) {
            let (file, bytes) = meta_file::encode(run, self.vacuum_cutoff, &self.field_ids)?;
            uploads.push(self.store.put(&file.path, bytes, Put::Fresh));
            self.files.push(file);
        }
        uploads.into_iter().try_for_each(Pending::wait_unhurried).map(|()| records)
    }
}

impl<T: Paged> PageSink<T> for PageWriter {
    fn put(&mut self, node: Node<T>) -> Result<PageRef> {
        if self.held.1 >= self.file_weight {
            self.flush()?;
        }
        self.next_ordinal += 1;
        Ok(self.put_at(self.next_ordinal - 1, node))
    }
}

impl Drop for PageWriter {
    fn drop(&mut self) {
        self.store.discard(self.files.iter().map(|file| file.path.to_string()).collect());
    }
}
