//! The *ledger*: what one run of maintenance leaves for the next, so that this need not walk the whole lake.
//!
//! It counts the uses of each row and page. The kept versions form a tree, and the count is the number of versions that
//! have the part, less the number of edges whose two ends have it. So it is 0 only for garbage, and it is 1 unless the
//! part was copied, restored or merged. When a version comes or goes, only the parts in which it differs from a
//! neighbour change their counts.
//!
//! A *scope* is a tensor or a group that has expired in some versions, or else the root. It has a tree of its own, for
//! the chunk maps that are in no scope inside it.
//!
//! Versions never change, so an old ledger is still true of its own. It is used only if the lake has those versions, and
//! every data file that it knows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use ndlake_array::Result;
use serde::{Deserialize, Serialize};

use super::counts::Counts;
use super::parts::RowKey;
use super::version_tree::VersionTree;
use crate::chunk::wire::checksum;
use crate::delta::live_file::{FileKind, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::TensorEntry;
use crate::history::expiries::Expiries;
use crate::history::head::Commit;
use crate::history::ids::{TensorId, VersionNumber};
use crate::history::tree::PageRef;
use crate::metadata::memo::Memo;
use crate::metadata::meta_file::{self, RowKinds};
use crate::metadata::{names, records};
use crate::rows::data_file::DataFile;

/// The ledger from which compaction and expiry go on.
pub(super) const PATH: &str = "_ndlake/ledger";
/// The ledger that vacuum keeps where nothing else has run. It does not list garbage, so no rows are dropped by it.
pub(super) const VACUUM_PATH: &str = "_ndlake/checked";

/// How a file came about, which tells how soon it will be rewritten.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Role {
    /// Compaction has not looked at it yet.
    Fresh,
    /// The last compaction re-encoded its rows, and the next may do so again.
    Warm,
    /// Its rows have settled. It is merged with files of about its size.
    Cold,
    /// It is full, or its rows are next in line to expire. It is not merged.
    Apart,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct DataNote {
    pub role: Role,
    /// Whether the payloads are lists. Only files that agree in this can be merged.
    pub has_lists: bool,
    /// The least and the greatest write id among the bases that its rows have in other files.
    pub outside_bases: Option<(i64, i64)>,
}

impl DataNote {
    pub fn of(file: &DataFile, role: Role) -> Self {
        let bases = file.headers().flat_map(|row| &row.chain).filter(|&&base| file.find(base).is_none());
        let writes = bases.map(|base| (base.write_id, base.write_id));
        let outside_bases = writes.reduce(|(low, high), (write, _)| (low.min(write), high.max(write)));
        DataNote { role, has_lists: file.file.has_lists, outside_bases }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct MetaNote {
    pub role: Role,
    pub rows: u64,
}

/// Stands for a file with its deletion vector.
pub(super) fn digest(file: &LiveFile) -> u64 {
    checksum(file.identity().as_bytes())
}

pub(super) fn data_files(state: &LogState) -> impl Iterator<Item = &Arc<LiveFile>> {
    state.files().filter(|file| file.kind.is_some_and(|kind| kind != FileKind::Meta))
}

/// Whether another engine has written the file, or has deleted rows from it.
pub(super) fn is_foreign(file: &LiveFile) -> bool {
    file.tail().is_none() || file.add.deletion_vector.is_some()
}

/// The versions that a run is to keep.
pub(super) struct Kept {
    pub head: Arc<Commit>,
    pub expiries: Arc<Expiries>,
}

impl Kept {
    /// What the commit `head` keeps.
    pub fn at(table: &DeltaTable, head: Arc<Commit>) -> Result<Self> {
        Ok(Kept { expiries: names::expiries(table, &head)?, head })
    }

    /// Whether nothing more has expired by now.
    pub fn is_current(&self, table: &DeltaTable) -> Result<bool> {
        let now = Kept::at(table, records::current_commit(table)?)?;
        Ok(now.head.expired == self.head.expired && now.expiries == self.expiries)
    }

    /// Whether a tensor or a scope is kept in `version`.
    pub fn has(&self, name: &str, version: VersionNumber) -> bool {
        !self.head.is_expired(version) && !self.expiries.has(name, version)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Ledger {
    /// The catalog of the newest version that has been counted. Its slot is that version's number.
    pub landmark: PageRef,
    /// By scope. The root's name is empty.
    pub trees: BTreeMap<String, VersionTree>,
    pub counts: Counts,
    /// By the digests of the files.
    pub data: BTreeMap<u64, DataNote>,
    pub meta: BTreeMap<u64, MetaNote>,
    /// The rows that nothing uses and that are still stored, each with its slot.
    pub garbage: Vec<(RowKey, i64)>,
    /// The tensors whose rows have come or gone since the last compaction, without their chunk maps.
    pub touched: BTreeMap<(TensorId, String), TensorEntry>,
    /// The ids under which more than one name may have rows.
    pub shared_ids: BTreeSet<TensorId>,
    /// The head of `main` at the last compaction, or the version that has taken its place.
    pub tidied: Option<VersionNumber>,
    /// The versions that have been given skip links, each with its time in microseconds.
    pub linked: BTreeMap<VersionNumber, i64>,
}

impl Memo for Ledger {
    const LAYOUT: u64 = 1;
}

impl Ledger {
    pub fn latest(&self) -> VersionNumber {
        self.landmark.slot
    }

    pub fn is_blank(&self) -> bool {
        self.latest() == VersionNumber::NONE
    }

    /// The role of a data file that the ledger knows.
    pub fn role(&self, file: &LiveFile) -> Option<Role> {
        self.data.get(&digest(file)).map(|note| note.role)
    }

    /// Notes that compaction has looked at all data files. If any were fresh, the warm ones have now had their chance.
    pub fn cool_down(&mut self) {
        if self.data.values().any(|note| note.role == Role::Fresh) {
            self.data.values_mut().for_each(|note| note.role = note.role.max(Role::Cold));
        }
    }

    /// Whether the lake has only gained versions and files, and expired versions, since this ledger was true.
    pub fn is_continued_by(&self, table: &DeltaTable, state: &LogState, kept: &Kept) -> Result<bool> {
        let is_counted = |(scope, tree): (&String, &VersionTree)| {
            let older = kept.head.kept().take_while(|&version| version <= self.latest());
            older.filter(|&version| kept.has(scope, version)).all(|version| tree.has(version))
        };
        let is_known = |file: &LiveFile| self.data.contains_key(&digest(file)) || self.meta.contains_key(&digest(file));
        Ok(records::is_landmark(table, &kept.head, self.landmark)?
            && self.trees.iter().all(is_counted)
            && data_files(state).filter(|file| is_known(file)).count() == self.data.len()
            && state.files().all(|file| file.kind.is_none() || !is_foreign(file) || is_known(file))
            && self.has_all_records(table, state)?)
    }

    /// Whether the records of the metadata files that have gone are in the new ones, as they are after writers have
    /// merged small files. Another engine may have deleted them instead.
    fn has_all_records(&self, table: &DeltaTable, state: &LogState) -> Result<bool> {
        let live: HashMap<u64, _> = state.files_of(FileKind::Meta).map(|file| (digest(file), file)).collect();
        let gone: u64 =
            self.meta.iter().filter(|(digest, _)| !live.contains_key(digest)).map(|(_, note)| note.rows).sum();
        if gone == 0 {
            return Ok(true);
        }

        let latest = self.latest().to_slot();
        let new =
            live.iter().filter(|(digest, file)| !self.meta.contains_key(digest) && file.bounds.slots().0 <= latest);
        let (old, mixed): (Vec<_>, Vec<_>) =
            new.map(|(_, &file)| file).partition(|file| file.bounds.slots().1 <= latest);
        let mut found: u64 = old.iter().map(|file| file.rows).sum();
        meta_file::read(
            table,
            &mixed,
            RowKinds::All,
            |bounds| bounds.slots().0 <= latest,
            |_, records| {
                found += records.iter().filter(|record| record.slot <= self.latest()).count() as u64;
                Ok(())
            },
        )?;
        Ok(found >= gone)
    }

    /// Notes the metadata files of `state`, of which the new ones are cold.
    pub fn note_metadata(&mut self, state: &LogState) {
        let note = |file: &Arc<LiveFile>| {
            let role = self.meta.get(&digest(file)).map_or(Role::Cold, |note| note.role);
            (digest(file), MetaNote { role, rows: file.rows })
        };
        self.meta = state.files_of(FileKind::Meta).map(note).collect();
    }
}
