//! Takes a census: brings the ledger up to date with the versions and files that have come and gone, and so finds the
//! *garbage*, the rows and pages that no kept version uses. From a blank ledger, that is a walk of the whole lake which
//! reads each page about once.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Fault, Result, fail};

use super::ledger::{self, DataNote, Kept, Ledger, Role, data_files, digest};
use super::parts::{Comparison, Part, RowKey, Specs, row_key};
use crate::delta::live_file::{FileKind, KeyValues, LiveFile};
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::history::entry::{RowId, TensorEntry};
use crate::history::expiries::outwards;
use crate::history::head::Span;
use crate::history::ids::{TensorId, VersionNumber};
use crate::history::tree::{Node, PageRef};
use crate::history::version::Version;
use crate::metadata::{ancestry, memo, records};
use crate::rows::data_file::DataFile;
use crate::spill::map::SpillMap;
use crate::stream::joined;

/// A ledger with more runs of counts, or more rows of garbage, is not kept.
const MOST_LISTED: usize = 1 << 19;

pub(super) struct Census {
    pub ledger: Ledger,
    /// The fingerprint of the stored ledger from which it began.
    resumed: Option<u64>,
    /// Whether the census began from a blank ledger, and so has seen every file.
    pub is_full: bool,
    /// False once the ledger has outgrown its limit, and cannot be brought further.
    is_countable: bool,
    /// The specs of the touched tensors.
    pub specs: Specs,
    /// The unused rows that may still be stored, each with its slot.
    pub garbage: SpillMap<RowKey, i64>,
    /// Rows that versions have begun to use, and that should be in files which were known before. Each has its slot.
    pub reused: SpillMap<RowKey, i64>,
    /// New data files that are missing or unreadable.
    pub lost: Vec<Arc<LiveFile>>,
    /// For each page whose count has changed, whether it is in use.
    pub pages: SpillMap<PageRef, bool>,
    /// The versions that had expired, wholly or in part, before they could be counted. Of the pages that were written
    /// with them, only those in `pages` are in use.
    pub uncounted: Vec<Span>,
}

/// By how much the counts change.
struct Changes {
    /// Each row also has its slot.
    rows: SpillMap<RowKey, (i64, i64)>,
    pages: SpillMap<PageRef, i64>,
}

fn id_of(page: PageRef) -> RowId {
    RowId { write_id: page.write_id, ordinal: page.ordinal }
}

/// Whether the store has every live file. A listing takes one request for a thousand.
fn are_all_present(table: &DeltaTable, state: &LogState) -> Result<bool> {
    for kind in FileKind::ALL.into_iter().filter(|&kind| state.files_of(kind).next().is_some()) {
        let objects = table.store.list(&kind.folder(), "")?;
        let present: HashSet<(&str, u64)> =
            objects.iter().map(|object| (&object.path[..], object.stamp.size)).collect();
        if !state.files_of(kind).all(|file| file.tail().is_none() || present.contains(&(&file.path, file.size()))) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Census {
    /// A census that goes on from `ledger`.
    pub fn of(table: &DeltaTable, mut ledger: Ledger) -> Result<Self> {
        let space = table.spill_space();
        let mut garbage = SpillMap::new(&space);
        for (key, slot) in std::mem::take(&mut ledger.garbage) {
            garbage.insert(key, slot)?;
        }
        let mut specs = Specs::default();
        for tensor in ledger.touched.values() {
            specs.add(tensor)?;
        }
        Ok(Census {
            resumed: None,
            is_full: ledger.is_blank(),
            is_countable: true,
            ledger,
            specs,
            garbage,
            reused: SpillMap::new(&space),
            lost: Vec::new(),
            pages: SpillMap::new(&space),
            uncounted: Vec::new(),
        })
    }

    /// A census that goes on from the ledger at `path`, or from a blank one if that is lost.
    pub fn resume(table: &DeltaTable, path: &str) -> Result<Self> {
        let ledger: Ledger = memo::read(table, path)?.unwrap_or_default();
        Ok(Census { resumed: Some(memo::fingerprint(&ledger)?), ..Census::of(table, ledger)? })
    }

    /// Brings the census up to `state` and `kept`, and passes it to `work`. If the ledger does not fit the lake, or if
    /// something seems damaged, this is done again from a blank ledger, which leaves no doubt.
    pub fn update<T>(
        &mut self,
        table: &DeltaTable,
        state: &LogState,
        kept: &Kept,
        mut work: impl FnMut(&mut Census) -> Result<T>,
    ) -> Result<T> {
        if !self.ledger.is_blank() && self.is_countable {
            let mut go_on = || {
                let fits = self.ledger.is_continued_by(table, state, kept)? && are_all_present(table, state)?;
                if fits { self.count(table, state, kept).and_then(|()| work(self)).map(Some) } else { Ok(None) }
            };
            match go_on() {
                Ok(Some(value)) => return Ok(value),
                Ok(None) | Err(Error::Damaged(_)) => {
                    tracing::info!("the ledger does not fit the lake; sweeping all of it")
                }
                Err(error) => return Err(error),
            }
        }
        *self = Census::of(table, Ledger::default())?;
        self.count(table, state, kept)?;
        work(self)
    }

    fn count(&mut self, table: &DeltaTable, state: &LogState, kept: &Kept) -> Result<()> {
        // A failure leaves the ledger half-way.
        self.is_countable = false;
        let space = table.spill_space();
        let mut changes = Changes {
            rows: SpillMap::merging(&space, |(slot, older), (_, newer)| (slot, older + newer)),
            pages: SpillMap::merging(&space, |older, newer| older + newer),
        };
        self.add_scopes(kept);
        self.add_versions(table, kept, &mut changes)?;
        self.remove_versions(table, kept, &mut changes)?;

        let mut counts = SpillMap::new(&space);
        self.count_pages(&changes, &mut counts)?;
        self.count_rows(table, state, &changes, &mut counts)?;
        self.ledger.landmark = records::version(table, &kept.head, kept.head.latest)?.catalog;
        self.ledger.note_metadata(state);
        if let Some(counts) = self.ledger.counts.updated(counts.iter(), MOST_LISTED)? {
            self.ledger.counts = counts;
            self.is_countable = true;
        }
        Ok(())
    }

    /// Gives each new scope a copy of the tree that its tensors have had so far, which changes no count.
    fn add_scopes(&mut self, kept: &Kept) {
        let trees = &mut self.ledger.trees;
        trees.entry(String::new()).or_default();
        for name in kept.expiries.0.keys() {
            let tree = trees[scope_of(trees, name)].clone();
            trees.insert(name.clone(), tree);
        }
    }

    fn add_versions(&mut self, table: &DeltaTable, kept: &Kept, changes: &mut Changes) -> Result<()> {
        let head = &*kept.head;
        let counted = self.ledger.latest();
        let scopes = Vec::from_iter(self.ledger.trees.keys().cloned());
        let new = (counted.0 + 1..=head.latest.0).map(VersionNumber);
        let uncounted = new.filter(|&version| !scopes.iter().all(|scope| kept.has(scope, version)));
        Span::add_to(&mut self.uncounted, &Vec::from_iter(uncounted));

        for version in ancestry::in_turn(table, head, head.kept().skip_while(|&version| version <= counted)) {
            let version = version?;
            changes.pages.insert(version.catalog, 1)?;
            for scope in scopes.iter().filter(|scope| kept.has(scope, version.id())) {
                let anchor = self.anchor_for(table, kept, scope, &version)?;
                let near = anchor.map(|anchor| records::version(table, head, anchor)).transpose()?;
                self.walk(table, scope, version.catalog, near.map(|near| near.catalog), &[], changes, |_| 1)?;
                self.ledger.trees.entry(scope.clone()).or_default().attach(version.id(), anchor.unwrap_or_default());
            }
        }
        Ok(())
    }

    /// The nearest ancestor of `version` in the tree of a scope, or else the newest version there.
    fn anchor_for(
        &self,
        table: &DeltaTable,
        kept: &Kept,
        scope: &str,
        version: &Version,
    ) -> Result<Option<VersionNumber>> {
        let tree = &self.ledger.trees[scope];
        let newest = tree.versions().next_back();
        if newest.is_none() || version.first_parent().is_some_and(|parent| tree.has(parent)) {
            return Ok(newest.and(version.first_parent()));
        }
        Ok(ancestry::graph(table, &kept.head)?.line(version.id()).find(|&ancestor| tree.has(ancestor)).or(newest))
    }

    fn remove_versions(&mut self, table: &DeltaTable, kept: &Kept, changes: &mut Changes) -> Result<()> {
        let head = &*kept.head;
        let catalog = |version| records::version(table, head, version).map(|version| version.catalog);
        for scope in Vec::from_iter(self.ledger.trees.keys().cloned()) {
            let gone = self.ledger.trees[&scope].versions().filter(|&version| !kept.has(&scope, version));
            for version in ancestry::in_turn(table, head, Vec::from_iter(gone).into_iter()) {
                let version = version?;
                let neighbours = self.ledger.trees.entry(scope.clone()).or_default().remove(version.id());
                let near = neighbours.near.map(catalog).transpose()?;
                let far = neighbours.far.into_iter().map(catalog).collect::<Result<Vec<_>>>()?;

                // The version goes, with its edge to the near one. Its edges to the far ones now begin at the near one.
                self.walk(table, &scope, version.catalog, near, &far, changes, |in_far| in_far - 1)?;
                if let Some(near) = near.filter(|_| !far.is_empty()) {
                    self.walk(table, &scope, near, Some(version.catalog), &far, changes, |in_far| -in_far)?;
                }
                if scope.is_empty() {
                    changes.pages.insert(version.catalog, -1)?;
                    self.ledger.linked.remove(&version.id());
                    if self.ledger.tidied == Some(version.id()) {
                        self.ledger.tidied = neighbours.near;
                    }
                }
            }
        }
        Ok(())
    }

    /// Changes the count of each part of a scope that `own` has and `near` lacks. `change` is given the number of `far`
    /// versions that have the part.
    #[expect(clippy::too_many_arguments, reason = "three of them name the versions, as a comparison does")]
    fn walk(
        &mut self,
        table: &DeltaTable,
        scope: &str,
        own: PageRef,
        near: Option<PageRef>,
        far: &[PageRef],
        changes: &mut Changes,
        change: impl Fn(i64) -> i64,
    ) -> Result<()> {
        let Ledger { trees, touched, shared_ids, .. } = &mut self.ledger;
        let specs = &mut self.specs;
        let mut last_name = String::new();
        let comparison = Comparison { table, near, far, includes: &|name| scope_of(trees, name) == scope };
        comparison.walk(own, &mut |part, in_far| match (part, change(in_far as i64)) {
            (_, 0) => Ok(()),
            (Part::CatalogPage(_), _) if !scope.is_empty() => Ok(()),
            (Part::CatalogPage(page) | Part::MapPage(page), change) => changes.pages.insert(page, change),
            (Part::Row(tensor, entry), change) => {
                let spec = specs.add(tensor)?;
                if last_name != tensor.name {
                    last_name.clone_from(&tensor.name);
                    let outline =
                        || TensorEntry { attributes: "{}".to_owned(), map: Node::default(), ..tensor.clone() };
                    touched.entry((tensor.tensor_id, tensor.name.clone())).or_insert_with(outline);
                    shared_ids.extend(Some(tensor.tensor_id).filter(|&id| id != TensorId::of(&tensor.name, spec)));
                }
                changes.rows.insert(row_key(tensor, entry), (spec.slot(entry.row_origin()), change))
            }
        })
    }

    /// The count of a part after a `change`, which goes to `counts` if the ledger must learn it.
    fn recount(&self, id: RowId, was_used: bool, change: i64, counts: &mut SpillMap<RowId, i64>) -> Result<i64> {
        let before = if was_used { self.ledger.counts.get(id) } else { 0 };
        let after = before + change;
        if after < 0 {
            fail!(Damaged, "a row or a page has lost more uses than it had");
        }
        if before != after && before.max(after) > 1 {
            counts.insert(id, after)?;
        }
        Ok(after)
    }

    fn count_pages(&mut self, changes: &Changes, counts: &mut SpillMap<RowId, i64>) -> Result<()> {
        for item in changes.pages.iter() {
            let (page, change) = item?;
            let count = self.recount(id_of(page), page.slot <= self.ledger.latest(), change, counts)?;
            if count == 0 || Span::any_has(&self.uncounted, page.slot) {
                self.pages.insert(page, count > 0)?;
            }
        }
        Ok(())
    }

    fn count_rows(
        &mut self,
        table: &DeltaTable,
        state: &LogState,
        changes: &Changes,
        counts: &mut SpillMap<RowId, i64>,
    ) -> Result<()> {
        let known = Vec::from_iter(data_files(state).filter(|file| self.ledger.data.contains_key(&digest(file))));
        let unused = self.add_files(table, state)?;
        self.garbage.clear();
        for pair in joined(unused.iter(), changes.rows.iter(), |(a, _), (b, _)| a.cmp(b)) {
            let (unused, changed) = pair?;
            let is_new = unused.as_ref().is_some_and(|(_, (_, is_new))| *is_new);
            let was_used = unused.is_none();
            let Some((key, (slot, change))) = changed.or(unused.map(|(key, (slot, _))| (key, (slot, 0)))) else {
                continue;
            };
            let ((tensor_id, _), id) = &key;

            if self.recount(*id, was_used, change, counts)? > 0 {
                if was_used && change > 0 {
                    self.reused.insert(key, slot)?;
                }
                continue;
            }
            let [tensor_id, slot_value, write_id, ordinal] = [tensor_id.0, slot, id.write_id, id.ordinal].map(Some);
            if is_new
                && known
                    .iter()
                    .any(|file| file.bounds.admits(KeyValues { tensor_id, slot: slot_value, write_id, ordinal }))
            {
                fail!(Damaged, "a new file may hold a copy of a row that is in use");
            }
            self.garbage.insert(key, slot)?;
        }
        Ok(())
    }

    /// Adds the new data files to the ledger. Returns their rows and those of the garbage, none of which it has counted
    /// as used, each with its slot and whether it is new.
    fn add_files(&mut self, table: &DeltaTable, state: &LogState) -> Result<SpillMap<RowKey, (i64, bool)>> {
        let mut unused = SpillMap::new(&table.spill_space());
        for item in self.garbage.iter() {
            let (key, slot) = item?;
            unused.insert(key, (slot, false))?;
        }

        self.lost.clear();
        let new = Vec::from_iter(data_files(state).filter(|file| !self.ledger.data.contains_key(&digest(file))));
        DataFile::open_each(table, &new, |live, opened| {
            let is_still_live = || table.refresh().map(|now| !now.live_among(std::slice::from_ref(live)).is_empty());
            match opened {
                Err(Error::Damaged(_)) => self.lost.push(live.clone()),
                Err(error) if error.is(Fault::NotFound) && is_still_live()? => self.lost.push(live.clone()),
                opened => {
                    let opened = opened?;
                    for row in opened.headers() {
                        unused.insert(((row.tensor_id, row.origin.clone()), row.id()), (row.slot, true))?;
                    }
                    self.ledger.data.insert(digest(live), DataNote::of(&opened, Role::Fresh));
                }
            }
            Ok(())
        })?;
        Ok(unused)
    }

    /// Notes that a commit has replaced some data files.
    pub fn replace_files(
        &mut self,
        table: &DeltaTable,
        removed: &[Arc<LiveFile>],
        added: &[(Arc<LiveFile>, Role)],
    ) -> Result<()> {
        let mut notes = Vec::new();
        let mut roles = added.iter().map(|(_, role)| *role);
        DataFile::open_each(table, &Vec::from_iter(added.iter().map(|(file, _)| file)), |live, opened| {
            notes.push((digest(live), DataNote::of(&*opened?, roles.next().unwrap_or(Role::Fresh))));
            Ok(())
        })?;
        for file in removed {
            self.ledger.data.remove(&digest(file));
        }
        self.ledger.data.extend(notes);
        Ok(())
    }

    /// Stores the ledger for the next compaction or expiry. No page of garbage may be left.
    pub fn save(mut self, table: &DeltaTable) -> Result<()> {
        self.ledger.garbage = self.garbage.iter().take(MOST_LISTED + 1).collect::<Result<_>>()?;
        let is_too_large = !self.is_countable || self.ledger.garbage.len() > MOST_LISTED;
        if is_too_large || self.resumed == Some(memo::fingerprint(&self.ledger)?) {
            return Ok(());
        }
        memo::write(table, ledger::PATH, &self.ledger)
    }

    /// Stores the ledger for the next vacuum.
    pub fn save_for_vacuum(mut self, table: &DeltaTable) -> Result<()> {
        self.ledger.touched.clear();
        if self.is_countable { memo::write(table, ledger::VACUUM_PATH, &self.ledger) } else { Ok(()) }
    }
}

/// The innermost of `scopes` that has the tensor `name`.
fn scope_of<'a, T>(scopes: &BTreeMap<String, T>, name: &'a str) -> &'a str {
    outwards(name).find(|scope| scopes.contains_key(*scope)).unwrap_or_default()
}
