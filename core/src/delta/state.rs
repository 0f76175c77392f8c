//! The table as of one Delta version.

use crate::chunk::wire::checksum;
use crate::delta::actions::Domain;
use crate::delta::actions::commit_time;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ndlake_array::Result;

use super::actions::{Action, Metadata, Protocol, Remove, Txn};
use super::file_list::{FileList, Paths};
use super::live_file::{FileKind, KeyBounds, LiveFile, decode_path};
use super::section::Section;
use crate::parallel;

const DEFAULT_CHAIN_FACTOR: f64 = 2.0;

#[derive(Debug, Clone)]
pub(crate) struct LogState {
    /// -1 before the table exists.
    pub version: i64,
    /// The newest checkpoint that we know of, or -1.
    pub checkpoint: i64,
    /// Of the log entry of `version`, to notice a lake that was deleted and made anew.
    pub entry_digest: Option<u64>,
    /// How often the handle has found that entry gone, and has gone on from a checkpoint of the same versions.
    /// The maintenance behind that checkpoint may be another than the handle has seen.
    pub gaps: u64,
    /// The in-commit timestamp of that entry.
    pub commit_time: Option<i64>,
    /// Data files, and metadata files. The former pile up between compactions, and looking up a
    /// page must not have to pass them.
    files: [FileList; 2],
    tombstones: Arc<Vec<Arc<Remove>>>,
    /// Older tombstones, which only maintenance needs.
    unread: Vec<Section>,
    pub txns: BTreeMap<String, Txn>,
    pub metadata: Option<Arc<Metadata>>,
    pub protocol: Option<Protocol>,
    pub domains: BTreeMap<String, Domain>,
    /// While a checkpoint is loaded, its files that have yet to be.
    pub sidecars: Vec<String>,
}

impl LogState {
    pub fn empty() -> Self {
        LogState {
            version: -1,
            checkpoint: -1,
            entry_digest: None,
            gaps: 0,
            files: Default::default(),
            tombstones: Arc::default(),
            unread: Vec::new(),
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
        let (unread, wanted): (Vec<_>, Vec<_>) = sections.into_iter().partition(Section::has_only_tombstones);
        let parts = parallel::map(wanted.len(), |index| {
            let mut part = LogState::empty();
            part.apply(version, wanted[index].actions()?).map(|()| part)
        })?;
        self.version = version;
        self.unread.extend(unread);
        for part in parts {
            self.files.iter_mut().zip(part.files).for_each(|(all, files)| all.append(files));
            Arc::make_mut(&mut self.tombstones).extend(Arc::unwrap_or_clone(part.tombstones));
            self.txns.extend(part.txns);
            self.domains.extend(part.domains);
            self.sidecars.extend(part.sidecars);
            self.metadata = part.metadata.or(self.metadata.take());
            self.protocol = part.protocol.or(self.protocol.take());
        }
        Ok(())
    }

    /// Remembers the log entry of its version, unless clean-up has taken that.
    pub fn note_entry(&mut self, entry: Option<&[u8]>) {
        self.entry_digest = entry.map(checksum);
        self.commit_time = entry.filter(|_| self.has_writer_feature("inCommitTimestamp")).and_then(commit_time);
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
            self.files.iter_mut().for_each(|files| files.remove(&gone));
        }
        for Action { txn, add, remove, meta_data, protocol, domain_metadata, sidecar } in actions {
            self.sidecars.extend(sidecar.map(|sidecar| sidecar.path));
            match domain_metadata {
                Some(domain) if domain.removed => drop(self.domains.remove(&domain.domain)),
                domain => self.domains.extend(domain.map(|domain| (domain.domain.clone(), domain))),
            }
            self.txns.extend(txn.map(|txn| (txn.app_id.clone(), txn)));
            if let Some(file) = add.map(LiveFile::from_add).transpose()? {
                self.files[usize::from(file.kind == Some(FileKind::Meta))].push(file);
            }
            if let Some(remove) = remove {
                Arc::make_mut(&mut self.tombstones).push(remove);
            }
            self.metadata = meta_data.or(self.metadata.take());
            self.protocol = protocol.or(self.protocol.take());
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

    /// The files whose bounds pass `wanted`, which must also pass any wider ones.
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
        let older = self.unread.iter().map(Section::actions).collect::<Result<Vec<_>>>()?;
        Ok(older
            .into_iter()
            .flatten()
            .filter_map(|action| action.remove)
            .chain(self.tombstones.iter().cloned())
            .collect())
    }

    /// Whether any of `files` is live, or was lately.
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

    pub fn setting(&self, key: &str) -> Option<&str> {
        self.metadata.as_ref()?.configuration.get(key)
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.setting(key).is_some_and(|flag| flag.trim().eq_ignore_ascii_case("true"))
    }

    /// For a property that is on unless it says otherwise.
    pub fn is_off(&self, key: &str) -> bool {
        self.setting(key).is_some_and(|flag| flag.trim().eq_ignore_ascii_case("false"))
    }

    pub fn has_writer_feature(&self, feature: &str) -> bool {
        self.protocol.iter().flat_map(|protocol| protocol.writer_features.iter().flatten()).any(|name| name == feature)
    }

    /// A chunk's chain may take this many times the bytes of the chunk stored whole.
    pub fn chain_factor(&self) -> Option<f64> {
        self.setting("ndlake.chainFactor").and_then(|text| text.parse().ok())
    }

    pub fn chain_factor_or(&self, requested: Option<f64>) -> f64 {
        self.chain_factor().or(requested).unwrap_or(DEFAULT_CHAIN_FACTOR)
    }
}
