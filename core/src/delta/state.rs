//! The table as of one Delta version: its live files, its settings and its tombstones.
//!
//! An *entry* is the JSON file of one Delta version. A *tombstone* is the `remove` action of a file that was removed
//! lately. A *section* is a row group of a checkpoint.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ndlake_array::Result;

use super::actions::{Action, Domain, Metadata, Protocol, Remove, Txn, commit_time};
use super::file_list::{FileList, Paths};
use super::last_entry::{EntryDigest, LastEntry};
use super::live_file::{FileKind, KeyBounds, LiveFile, decode_path};
use super::section::Section;
use crate::store::backend::Store;
use ndlake_runtime::parallel;

const DEFAULT_CHAIN_FACTOR: f64 = 2.0;

#[derive(Debug, Clone)]
pub(crate) struct LogState {
    /// The Delta version; -1 before the table exists.
    pub version: i64,
    /// The version of the newest checkpoint that we know of, or -1.
    pub checkpoint: i64,
    /// The digest of the entry of `version`, to notice a lake that was deleted and made anew.
    pub entry_digest: Option<EntryDigest>,
    /// The version of a checkpoint, and the bytes of the entries that have been read since it became known.
    entry_bytes: (i64, u64),
    /// How often the handle has found the last entry that it knew gone or changed, and has restarted from a checkpoint.
    /// The lake then has the same versions, but may have been put back from a backup and compacted differently. So
    /// when this number changes, nothing that was learnt about how rows are stored can be trusted.
    pub gaps: u64,
    /// The in-commit timestamp of the entry of `version`, in milliseconds.
    pub commit_time: Option<i64>,
    /// The data files at index 0, and the metadata files at index 1. Data files pile up between compactions, and
    /// looking up a page must not have to pass them.
    files: [FileList; 2],
    /// The tombstones that have been decoded, which leaves out those in `unread_tombstones`.
    tombstones: Arc<Vec<Arc<Remove>>>,
    /// The sections of the checkpoint that hold only tombstones. They are decoded on demand, since few callers need
    /// them.
    unread_tombstones: Vec<Section>,
    pub txns: BTreeMap<String, Txn>,
    pub metadata: Option<Arc<Metadata>>,
    pub protocol: Option<Protocol>,
    pub domains: BTreeMap<String, Domain>,
    /// While a v2 checkpoint is loaded, the files with more of its actions that are still to be read.
    pub sidecars: Vec<String>,
}

impl LogState {
    pub fn empty() -> Self {
        LogState {
            version: -1,
            checkpoint: -1,
            entry_digest: None,
            entry_bytes: (-1, 0),
            gaps: 0,
            files: Default::default(),
            tombstones: Arc::default(),
            unread_tombstones: Vec::new(),
            txns: BTreeMap::new(),
            metadata: None,
            protocol: None,
            commit_time: None,
            domains: BTreeMap::new(),
            sidecars: Vec::new(),
        }
    }

    /// Adds what some sections of a checkpoint hold.
    pub fn add_sections(&mut self, version: i64, sections: Vec<Section>) -> Result<()> {
        let (unread_tombstones, wanted): (Vec<_>, Vec<_>) =
            sections.into_iter().partition(Section::has_only_tombstones);
        let parts = parallel::map(wanted.len(), |index| {
            let mut part = LogState::empty();
            part.apply(version, wanted[index].actions()?)?;
            Ok(part)
        })?;
        self.version = version;
        self.unread_tombstones.extend(unread_tombstones);
        for part in parts {
            for (all, files) in self.files.iter_mut().zip(part.files) {
                all.append(files);
            }
            Arc::make_mut(&mut self.tombstones).extend(Arc::unwrap_or_clone(part.tombstones));
            self.txns.extend(part.txns);
            self.domains.extend(part.domains);
            self.sidecars.extend(part.sidecars);
            if part.metadata.is_some() {
                self.metadata = part.metadata;
            }
            if part.protocol.is_some() {
                self.protocol = part.protocol;
            }
        }
        Ok(())
    }

    /// Records the digest and the timestamp of the entry of `version`. Pass `None` if log clean-up has deleted that
    /// entry.
    pub fn note_entry(&mut self, entry: Option<&[u8]>) {
        self.entry_digest = entry.map(EntryDigest::of);
        let added = entry.filter(|_| self.version > self.checkpoint).map_or(0, <[u8]>::len);
        self.entry_bytes = (self.checkpoint, self.bytes_since_checkpoint() + added as u64);
        self.commit_time = entry.filter(|_| self.has_writer_feature("inCommitTimestamp")).and_then(commit_time);
    }

    /// Starts to read the entry of `version`.
    pub fn read_last_entry(&self, store: &Store) -> LastEntry {
        LastEntry::at(store, self.version, self.entry_digest)
    }

    /// The size of the entries after the checkpoint, or of some of them.
    pub fn bytes_since_checkpoint(&self) -> u64 {
        let (checkpoint, bytes) = self.entry_bytes;
        if checkpoint == self.checkpoint { bytes } else { 0 }
    }

    /// Advances to `version`, whose log entry or checkpoint has these actions.
    pub fn apply(&mut self, version: i64, actions: Vec<Action>) -> Result<()> {
        // An add replaces a live file of the same path, and wins over a remove beside it.
        let paths = actions.iter().flat_map(|action| {
            action.add.iter().map(|add| &add.path).chain(action.remove.iter().map(|remove| &remove.path))
        });
        if self.files().next().is_some() {
            let paths: Vec<String> = paths.map(|path| decode_path(path)).collect::<Result<_>>()?;
            let gone: Paths<'_> = paths.iter().map(String::as_str).collect();
            for files in &mut self.files {
                files.remove(&gone);
            }
        }

        for Action { txn, add, remove, meta_data, protocol, domain_metadata, sidecar } in actions {
            if let Some(sidecar) = sidecar {
                self.sidecars.push(sidecar.path);
            }
            if let Some(domain) = domain_metadata {
                if domain.removed {
                    self.domains.remove(&domain.domain);
                } else {
                    self.domains.insert(domain.domain.clone(), domain);
                }
            }
            if let Some(txn) = txn {
                self.txns.insert(txn.app_id.clone(), txn);
            }
            if let Some(file) = add.map(LiveFile::from_add).transpose()? {
                self.files[usize::from(file.kind == Some(FileKind::Meta))].push(file);
            }
            if let Some(remove) = remove {
                Arc::make_mut(&mut self.tombstones).push(remove);
            }
            if meta_data.is_some() {
                self.metadata = meta_data;
            }
            if protocol.is_some() {
                self.protocol = protocol;
            }
        }
        self.version = version;
        Ok(())
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<LiveFile>> {
        self.files.iter().flat_map(|files| files.within(|_| true))
    }

    pub fn file_count(&self) -> usize {
        self.files.iter().map(FileList::len).sum()
    }

    pub fn files_of(&self, kind: FileKind) -> impl Iterator<Item = &Arc<LiveFile>> {
        self.files_within(kind, |_| true)
    }

    /// The files of one kind whose bounds pass `wanted`. If `wanted` passes some bounds, it must also pass all wider
    /// ones.
    pub fn files_within(
        &self,
        kind: FileKind,
        wanted: impl Fn(&KeyBounds) -> bool + Copy,
    ) -> impl Iterator<Item = &Arc<LiveFile>> {
        self.files[usize::from(kind == FileKind::Meta)].within(wanted).filter(move |file| file.kind == Some(kind))
    }

    /// The live files that have the path of one of `files`.
    pub fn live_among(&self, files: &[Arc<LiveFile>]) -> Vec<&Arc<LiveFile>> {
        let paths: Paths<'_> = files.iter().map(|file| &*file.path).collect();
        self.files.iter().flat_map(|files| files.named(&paths)).collect()
    }

    /// The files that were removed lately, oldest first.
    pub fn tombstones(&self) -> Result<Vec<Arc<Remove>>> {
        let older = self.unread_tombstones.iter().map(Section::actions).collect::<Result<Vec<_>>>()?;
        let older = older.into_iter().flatten().filter_map(|action| action.remove);
        Ok(older.chain(self.tombstones.iter().cloned()).collect())
    }

    /// Whether any of `files` is live or has a tombstone.
    pub fn knows_any(&self, files: &[Arc<LiveFile>]) -> Result<bool> {
        let paths: HashSet<&str> = files.iter().map(|file| file.add.path.as_str()).collect();
        Ok(!self.live_among(files).is_empty() || self.tombstones()?.iter().any(|remove| paths.contains(&*remove.path)))
    }

    pub fn live_paths(&self) -> HashSet<&str> {
        self.files().map(|file| &*file.path).collect()
    }

    /// The id of the Delta table.
    pub fn id(&self) -> Option<&str> {
        self.metadata.as_ref().map(|metadata| metadata.id.as_str())
    }

    /// The value of a table property.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.metadata.as_ref()?.configuration.get(key)
    }

    /// Whether a table property is set to true.
    pub fn is_on(&self, key: &str) -> bool {
        self.setting(key).is_some_and(|flag| flag.trim().eq_ignore_ascii_case("true"))
    }

    /// Whether a table property is set to false, for one that is on by default.
    pub fn is_off(&self, key: &str) -> bool {
        self.setting(key).is_some_and(|flag| flag.trim().eq_ignore_ascii_case("false"))
    }

    pub fn has_writer_feature(&self, feature: &str) -> bool {
        self.protocol.iter().flat_map(|protocol| protocol.writer_features.iter().flatten()).any(|name| name == feature)
    }

    /// The stored chain factor: a chunk's chain of deltas may take this many times the bytes of the chunk stored whole.
    pub fn chain_factor(&self) -> Option<f64> {
        self.setting("ndlake.chainFactor").and_then(|text| text.parse().ok())
    }

    /// The stored chain factor, or else the `requested` one, or else the default.
    pub fn chain_factor_or(&self, requested: Option<f64>) -> f64 {
        self.chain_factor().or(requested).unwrap_or(DEFAULT_CHAIN_FACTOR)
    }
}
