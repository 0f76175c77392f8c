//! How much space a lake and its tensors take, and whether compaction would pay.

use std::collections::HashSet;

use ndlake_array::{Result, Selection};

use super::plan::SMALL_FILE_BYTES;
use crate::delta::live_file::FileKind;
use crate::handle::Lake;
use crate::metadata::records;
use crate::read::tensor::Tensor;
use crate::rows::locate::{Locator, RowLocation};
use crate::rows::packer::Staged;
use crate::stream::counted;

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

impl Tensor {
    /// Measures the tensor's rows. It reads the chunk map and the files' indexes, and no payload.
    pub fn usage(&self) -> Result<TensorUsage> {
        let table = &*self.lake.table;
        let spec = self.spec();
        let all = Selection::all(self.shape());
        let mut text_bytes = 0;
        let mut usage = TensorUsage::default();
        let mut files = HashSet::new();
        let mut deltas = 0;
        for batch in counted(self.stored(&all)?, 4096) {
            let batch = batch?;
            let entries: Vec<_> = batch.iter().filter_map(|chunk| chunk.entry.as_ref()).collect();
            let chains = table.retrying(|state| {
                let chains = Locator::chains(table, state, &Staged::default(), self.entry.tensor_id, spec, &entries)?;
                chains.into_iter().collect::<Result<Vec<_>>>()
            });
            for (entry, chain) in entries.iter().zip(self.in_context(chains)?) {
                usage.chunks += 1;
                usage.stored_cells += entry.cell_count();
                usage.linked_chunks += u64::from(chain[0].header().codec.is_link());
                if spec.dtype.is_text() {
                    text_bytes += entry.text_bytes();
                }
                usage.max_chain = usage.max_chain.max(chain.len() as u64 - 1);
                deltas += chain.len() - 1;
                for row in &chain {
                    usage.stored_bytes += row.header().size;
                    if let RowLocation::File { file, .. } = row {
                        files.insert(file.live.path.clone());
                    }
                }
            }
        }

        let size = spec.dtype.size() as u64;
        let logical_bytes = if spec.layout.is_sparse() {
            usage.stored_cells * (size + 8 * spec.shape.len() as u64)
        } else if spec.dtype.is_text() {
            text_bytes
        } else {
            all.volume().saturating_mul(size)
        };
        Ok(TensorUsage {
            logical_bytes,
            files: files.len() as u64,
            mean_chain: deltas as f64 / usage.chunks.max(1) as f64,
            ..usage
        })
    }
}
