//! How much space a lake and its tensors take, and whether compaction would pay.

use ndlake_array::{Error, Result, volume};

use super::plan::SMALL_FILE_BYTES;
use super::usage_memo::{Tally, tallies};
use crate::delta::live_file::FileKind;
use crate::handle::Lake;
use crate::history::version::MAIN;
use crate::metadata::records;
use crate::read::snapshot::Snapshot;
use crate::read::tensor::Tensor;

/// The files of a lake, from its log alone.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct LakeUsage {
    /// Live files with chunks.
    pub data_files: u64,
    /// The size of the data files, for all kept versions together.
    pub data_bytes: u64,
    /// Live files with versions, catalogs and chunk maps.
    pub metadata_files: u64,
    /// The size of the metadata files.
    pub metadata_bytes: u64,
    /// Data files under 32 MiB.
    pub fragments: u64,
    /// Files that another engine wrote, from which single chunks cannot be fetched.
    pub foreign_files: u64,
}

/// The rows of one tensor at one version.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct TensorUsage {
    /// Chunks, blocks or ranges with a row.
    pub chunks: u64,
    /// The chunks whose cells lie in linked files.
    pub linked_chunks: u64,
    /// The cells in all chunks that have a row.
    pub stored_cells: u64,
    /// The size of all cells of a dense tensor, or of the stored cells of a sparse one with 8 bytes per coordinate.
    pub logical_bytes: u64,
    /// What a full read fetches: the rows with their chains.
    pub stored_bytes: u64,
    /// The files that hold those rows.
    pub files: u64,
    /// The most deltas that one chunk needs.
    pub max_chain: u64,
    /// The mean number of deltas per chunk.
    pub mean_chain: f64,
}

impl LakeUsage {
    /// Why compaction would pay, if it would, given the tensors at the head of `main`.
    pub fn advice(&self, head: &[TensorUsage]) -> Option<String> {
        let longest = head.iter().map(|tensor| tensor.max_chain).max().unwrap_or(0);
        if self.foreign_files > 0 {
            Some(format!("another engine rewrote {} files, which slows reads", self.foreign_files))
        } else if self.fragments > 32 {
            Some(format!("{} small files can be merged", self.fragments))
        } else if longest > 2 {
            Some(format!("the newest chunks need up to {longest} deltas"))
        } else {
            None
        }
    }
}

pub(crate) fn of_lake(lake: &Lake) -> Result<LakeUsage> {
    records::last_commit(&lake.table)?;
    let mut usage = LakeUsage::default();
    for file in lake.table.state().files().filter(|file| file.kind.is_some()) {
        if file.kind == Some(FileKind::Meta) {
            usage.metadata_files += 1;
            usage.metadata_bytes += file.size();
        } else {
            usage.data_files += 1;
            usage.data_bytes += file.size();
            usage.fragments += u64::from(file.size() < SMALL_FILE_BYTES);
        }
        usage.foreign_files += u64::from(file.tail().is_none());
    }
    Ok(usage)
}

/// How many versions a lake has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VersionCounts {
    /// All versions, which is also the number of the newest.
    pub all: u64,
    /// Those of them that have expired.
    pub expired: u64,
}

impl Snapshot {
    /// [`Tensor::usage`] for each tensor at any depth in a group, sorted by name. Those that have expired in this version
    /// are left out.
    ///
    /// It reads the index of each file once. For the whole of a large lake it leaves a hint in the lake, if it may write
    /// there, so that the next call reads only what has changed.
    pub fn usages(&self, group: &str) -> Result<Vec<(Tensor, TensorUsage)>> {
        let mut tensors = Vec::new();
        for tensor in self.tensors_of(group)? {
            match tensor.check_kept() {
                Err(Error::ExpiredTensor { .. }) => {}
                kept => tensors.push(kept.map(|()| tensor)?),
            }
        }
        let table = &*self.lake().table;
        let is_whole_head = group.trim_matches('/').is_empty()
            && records::last_commit(table)?.branch(MAIN) == Some(self.version().id());
        let tallies = table.retrying(|state| tallies(table, state, &tensors, is_whole_head))?;
        let usages = Vec::from_iter(tensors.iter().zip(tallies).map(|(tensor, tally)| tensor.usage_from(tally)));
        Ok(tensors.into_iter().zip(usages).collect())
    }
}

impl Tensor {
    /// Measures the tensor's rows. It reads the chunk map and the files' indexes, and no payload.
    pub fn usage(&self) -> Result<TensorUsage> {
        let table = &*self.lake.table;
        self.check_kept()?;
        let found = table.retrying(|state| tallies(table, state, std::slice::from_ref(self), false));
        Ok(self.usage_from(self.in_context(found)?.pop().unwrap_or_default()))
    }

    fn usage_from(&self, tally: Tally) -> TensorUsage {
        let spec = self.spec();
        let size = spec.dtype.size() as u64;
        let logical_bytes = if spec.layout.is_sparse() {
            tally.cells * (size + 8 * spec.shape.len() as u64)
        } else if spec.dtype.is_text() {
            tally.text_bytes
        } else {
            volume(&spec.shape).saturating_mul(size)
        };
        TensorUsage {
            chunks: tally.chunks,
            linked_chunks: tally.linked_chunks,
            stored_cells: tally.cells,
            logical_bytes,
            stored_bytes: tally.stored_bytes,
            files: tally.files.len() as u64,
            max_chain: tally.max_chain,
            mean_chain: tally.deltas as f64 / tally.chunks.max(1) as f64,
        }
    }
}
