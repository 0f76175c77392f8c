//! A transaction's state, its calls that touch no cells, and the editors that it lends to the calls that do.
//!
//! The *base* is the version from which a transaction began. A *draft* holds its changes to one tensor, or to the
//! attributes of one group. A row is *staged* if the transaction has written it. A *receipt* carries the drafts of
//! another process, a *worker*, into the transaction that commits them. An *editor* changes the chunks of one draft.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use ndlake_array::{Error, Result, fail};
use parking_lot::Mutex;

use super::encode::{Editor, Encoder};
use super::options::Duplicates;
use crate::attributes::{Attributes, with_notes_of};
use crate::chunk::codec::table::FeatureSet;
use crate::chunk::derived::Derived;
use crate::chunk::spec::TensorSpec;
use crate::delta::features;
use crate::delta::mark::Mark;
use crate::delta::state::LogState;
use crate::handle::Lake;
use crate::history::draft::{Change, Draft};
use crate::history::entry::TensorEntry;
use crate::history::ids::VersionNumber;
use crate::history::name::{check_tensor, group_key, group_prefix};
use crate::history::version::{At, MAIN};
use crate::metadata::{names, records};
use crate::meter::Counter;
use crate::read::snapshot::Snapshot;
use crate::read::tensor::Tensor;
use crate::rows::packer::{FileLimits, Packer};
use crate::rows::row::RowIds;
use crate::spill::map::{SpillMap, SpillSpace};
use ndlake_runtime::parallel;
use ndlake_runtime::process::Process;

/// Where [`Transaction::write_like`] finds a tensor's namesake, against which the tensor is stored as deltas. The
/// namesake of `{written_prefix}x` is `{namesake_prefix}x` in `snapshot`.
pub(super) struct Like {
    pub snapshot: Snapshot,
    pub namesake_prefix: String,
    pub written_prefix: String,
}

/// What a transaction knows about the earlier tries at its work, each of which ended in a conflict.
#[derive(Clone)]
pub(super) struct Repeat {
    /// The base of the first try.
    pub first_base: Option<Snapshot>,
    /// How many tries have failed.
    pub count: u32,
}

/// The changes that a transaction has taken over with [`Transaction::build_on`].
#[derive(Default)]
pub(super) struct Prepared {
    /// The paths of their data files.
    pub files: BTreeSet<String>,
    pub drafts: BTreeMap<String, PreparedDraft>,
}

#[derive(Default)]
pub(super) struct PreparedDraft {
    /// By origin. A change leaves this map when a worker's change replaces it.
    pub changes: BTreeMap<Vec<u64>, Change>,
    /// How many of the draft's cleared boxes came with the changes. They are the first.
    pub cleared: usize,
}

/// A set of changes to any number of tensors, which [`commit`](Transaction::commit) turns into one version.
/// [`Lake::begin`] starts one. Dropping it discards the changes.
///
/// Cells are encoded and uploaded as they are given, so a transaction holds little memory. If a write fails half-way,
/// the transaction can no longer commit.
///
/// A transaction belongs to the process that began it: a forked child can only drop it, which changes nothing.
pub struct Transaction {
    pub(super) lake: Lake,
    pub(super) branch: String,
    /// `None` in a lake without versions.
    pub(super) base: Option<Snapshot>,
    /// For each tensor that came with a receipt, the version from which the worker began.
    pub(super) absorbed_bases: BTreeMap<String, VersionNumber>,
    pub(super) prepared: Prepared,
    pub(super) began: Instant,
    pub(super) repeat: Option<Repeat>,
    /// The state of the log against which the deltas were made.
    pub(super) state: Arc<LogState>,
    /// The maintenance epoch of `state`. It rises whenever maintenance re-encodes or drops rows.
    pub(super) epoch: u64,
    /// By name. The key of a group ends in a slash.
    pub(super) drafts: BTreeMap<String, Draft>,
    /// Where the drafts keep the changes that do not fit in memory.
    pub(super) space: SpillSpace,
    /// An upper bound on the number of changed chunks that all drafts hold in memory.
    pub(super) changes_in_memory: usize,
    /// Counts the calls that have changed a draft.
    edit_count: u64,
    owner: Process,
    pub(super) packer: Packer,
    pub(super) ids: RowIds,
    /// Counts the chunks that were copied, though their source offered links to its cells in outside files.
    pub(super) unlinked: Counter,
    /// The features that the lake allows its writers.
    pub(super) features: FeatureSet,
    /// The marks of the absorbed receipts. A mark identifies the lake and the history that a worker saw, and each has
    /// been checked to belong to this lake's history.
    pub(super) marks: Vec<Mark>,
    /// The version and the name of each tensor whose pages and rows are reused, and which must not expire meanwhile.
    pub(super) reused: BTreeSet<(VersionNumber, String)>,
    /// The idempotency key, as `key/KEY`.
    pub(super) key: Option<String>,
    pub(super) duplicates_rule: Duplicates,
    pub(super) duplicates_found: u64,
    /// Whether a staged row may be listed in two places, so that none can be dropped when it is overwritten.
    shares_rows: bool,
    pub(super) like: Option<Like>,
    /// The argument of [`Transaction::write_like`], until a tensor has been written against a namesake.
    pub(super) unused_like: Option<String>,
    /// Whether the tensors of materialized views may be changed.
    is_deriving: bool,
    /// The tensors of views that were removed like any other. They cannot be written anew, as a replacement would do.
    removed_views: BTreeSet<String>,
    /// By the name of a source, the refreshed tensors whose stamp of it is left to the commit.
    pub(super) watchers: BTreeMap<String, BTreeSet<String>>,
    /// The error that interrupted a change half-way.
    pub(super) broken: Option<Error>,
}

/// Adds the name of a tensor to an error.
pub(super) fn about(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("tensor {name:?}"))
}

impl Transaction {
    /// Begins on the head of `branch`, or on one of its earlier versions.
    pub(crate) fn begin(lake: &Lake, branch: &str, version: Option<VersionNumber>) -> Result<Transaction> {
        lake.table.start_probe();
        lake.table.check_folder()?;
        features::check_writable(&*lake.table.refresh()?)?;
        let (state, head) = records::head(&lake.table)?;
        let base = if head.latest == VersionNumber::NONE && branch == MAIN {
            None
        } else {
            Some(Snapshot::at(lake, &At::Version(version.unwrap_or(head.tip(branch)?).into()))?)
        };

        Ok(Transaction {
            lake: lake.clone(),
            branch: branch.to_owned(),
            base,
            absorbed_bases: BTreeMap::new(),
            prepared: Prepared::default(),
            began: Instant::now(),
            repeat: None,
            features: features::allowed(&state),
            state,
            epoch: head.epoch,
            drafts: BTreeMap::new(),
            space: lake.table.spill_space(),
            changes_in_memory: 0,
            edit_count: 0,
            owner: Process::current(),
            packer: Packer::new(&lake.table, FileLimits::WRITE, head.vacuum_cutoff),
            ids: RowIds::new(),
            unlinked: Counter::default(),
            marks: Vec::new(),
            reused: BTreeSet::new(),
            key: None,
            duplicates_rule: Duplicates::default(),
            duplicates_found: 0,
            shares_rows: false,
            like: None,
            unused_like: None,
            is_deriving: false,
            removed_views: BTreeSet::new(),
            watchers: BTreeMap::new(),
            broken: None,
        })
    }

    /// The lake that the transaction will commit to.
    pub fn lake(&self) -> &Lake {
        &self.lake
    }

    /// The version that the transaction began from; `None` if the lake had no version.
    pub fn base(&self) -> Option<&Snapshot> {
        self.base.as_ref()
    }

    /// The number of the base version; 0 in a lake without versions.
    pub(super) fn base_number(&self) -> VersionNumber {
        self.base.as_ref().map_or(VersionNumber::NONE, |base| base.version().id())
    }

    /// Whether anything has been written, or removed.
    pub fn has_changes(&self) -> bool {
        self.drafts.values().any(Draft::changes_anything)
    }

    /// The rule for coordinates that a sparse source repeats.
    pub fn duplicates_rule(&self) -> Duplicates {
        self.duplicates_rule
    }

    /// Sets what later writes do when a sparse source lists a coordinate more than once. By default the values are
    /// summed.
    pub fn on_duplicates(&mut self, rule: Duplicates) {
        self.duplicates_rule = rule;
    }

    /// Marks this transaction as one of a series that rewrites the same tensors, such as the checkpoints of a model.
    ///
    /// On an object store, the lake handle then keeps the rows that it writes or builds on in a temporary file. The
    /// next such transaction takes the bases of its deltas from there, and need not download them. On a disk, this does
    /// nothing.
    pub fn keep_bases(&mut self) {
        if self.lake.table.store.is_remote() && !self.packer.keeps_copies {
            self.packer.keeps_copies = true;
            self.lake.table.copies.get().lock().begin_save();
        }
    }

    /// How many chunks so far were copied, though their source had links for them.
    pub fn chunks_not_linked(&self) -> u64 {
        self.unlinked.get()
    }

    /// How many of the cells written so far repeated the coordinates of another.
    pub fn duplicates_found(&self) -> u64 {
        self.duplicates_found
    }

    /// Makes it safe to run this transaction twice: of all commits with the same key, only the first makes a version,
    /// and the others return that version.
    ///
    /// Returns the number of that version if it exists already, so that the caller can skip the work. A key has 1 to
    /// 1024 bytes.
    pub fn set_idempotency_key(&mut self, key: &str) -> Result<Option<u64>> {
        self.check_owner()?;
        if key.is_empty() || key.len() > 1024 {
            fail!(Invalid, "an idempotency key must have 1 to 1024 bytes");
        }
        self.key = Some(format!("key/{key}"));
        Ok(self.version_with_key()?.map(u64::from))
    }

    /// The version that an earlier commit with the same idempotency key has made.
    pub(super) fn version_with_key(&self) -> Result<Option<VersionNumber>> {
        let Some(key) = &self.key else { return Ok(None) };
        let (_, head) = records::head(&self.lake.table)?;
        names::named(&self.lake.table, &head, key.clone())
    }

    /// The base version, if `name` is still as it is there.
    pub(super) fn base_if_untouched(&self, name: &str) -> Option<&Snapshot> {
        if self.drafts.contains_key(name) { None } else { self.base.as_ref() }
    }

    /// The catalog entry of `name` in the base version.
    fn committed(&self, name: &str) -> Result<Option<TensorEntry>> {
        self.base.as_ref().map_or(Ok(None), |base| base.entry(name))
    }

    /// Refuses a call from a forked child.
    pub(super) fn check_owner(&self) -> Result<()> {
        if !self.owner.is_current() {
            fail!(Invalid, "the transaction belongs to the process that began it; begin another in this one");
        }
        Ok(())
    }

    /// Runs several calls as one: if `work` fails after it has changed something, the transaction can no longer commit.
    pub fn as_one<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let count_before = self.edit_count;
        work(self).inspect_err(|error| {
            if self.edit_count != count_before {
                self.broken.get_or_insert_with(|| error.clone());
            }
        })
    }

    /// Runs `work`, which may change the tensors of materialized views. It is meant for their refresh, and for keeping
    /// them in step with a coordinate that they share.
    pub fn deriving<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let was_deriving = std::mem::replace(&mut self.is_deriving, true);
        let result = work(self);
        self.is_deriving = was_deriving;
        result
    }

    /// Moves the changes of all drafts to disk if together they exceed their share of the memory budget.
    pub(super) fn keep_to_budget(&mut self) -> Result<()> {
        if self.changes_in_memory > self.space.room {
            self.changes_in_memory = 0;
            for draft in self.drafts.values_mut() {
                draft.changes.spill()?;
            }
        }
        Ok(())
    }

    /// The catalog entry of `name` with the changes so far.
    pub(super) fn entry(&self, name: &str) -> Result<Option<TensorEntry>> {
        self.check_owner()?;
        match self.drafts.get(name) {
            Some(draft) => Ok(draft.after.clone()),
            None => self.committed(name),
        }
    }

    /// Refuses to change `name`, which has this entry, if it belongs to a materialized view.
    fn check_not_derived(&self, name: &str, entry: Option<&TensorEntry>) -> Result<()> {
        if !self.is_deriving
            && entry.map_or(Ok(self.removed_views.contains(name)), |entry| entry.derived().map(|own| own.is_some()))?
        {
            fail!(
                Invalid,
                "{name:?} belongs to a materialized view, which only a refresh writes; change its sources, drop the view, or work on a copy"
            );
        }
        Ok(())
    }

    /// Notes that the views which this transaction has refreshed from `source` reflect a state that no version will have.
    fn outdate_views_of(&mut self, source: &str) -> Result<()> {
        for view in self.watchers.remove(source).unwrap_or_default() {
            let Some(entry) = self.drafts.get_mut(&view).and_then(|draft| draft.after.as_mut()) else { continue };
            if let Some(Derived::Variable(mut derivation)) = entry.derived()? {
                derivation.sources.digest.clear();
                *entry = entry.clone().with_derived(Some(&Derived::Variable(derivation)))?;
            }
        }
        Ok(())
    }

    /// The draft of `name`, which is begun if there is none. The call counts as a change.
    pub(super) fn draft(&mut self, name: &str) -> Result<&mut Draft> {
        self.check_owner()?;
        let before = if self.drafts.contains_key(name) { None } else { self.committed(name)? };
        self.check_not_derived(name, self.drafts.get(name).map_or(before.as_ref(), |draft| draft.after.as_ref()))?;
        self.outdate_views_of(name)?;
        self.edit_count += 1;
        Ok(self.drafts.entry(name.to_owned()).or_insert_with(|| Draft::new(before, &self.space)))
    }

    /// A tensor's description with the changes so far; `None` if there is no such tensor.
    pub fn find(&self, name: &str) -> Result<Option<TensorSpec>> {
        self.entry(name)?.filter(|entry| !entry.is_group()).map(|entry| entry.spec()).transpose()
    }

    /// Like [`Transaction::find`], but a missing tensor is an error.
    pub fn spec(&self, name: &str) -> Result<TensorSpec> {
        self.find(name)?.ok_or_else(|| match &self.base {
            // A tensor that this transaction has removed needs no hint.
            Some(base) if !self.drafts.contains_key(name) => base.unknown_tensor(name),
            _ => Error::unknown_tensor(name, self.base_number().into()),
        })
    }

    /// The names of all tensors with the changes so far, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        self.names_within("")
    }

    /// Like [`Transaction::names`], for the tensors at any depth in a group. It reads only that part of the catalog.
    pub fn names_within(&self, group: &str) -> Result<Vec<String>> {
        self.names_of(group, |entry| !entry.is_group())
    }

    /// The first `count` of [`Transaction::names_within`]. It reads little further than the last of them.
    pub fn first_names(&self, group: &str, count: usize) -> Result<Vec<String>> {
        let drafts = Vec::from_iter(self.drafts_within(&group_prefix(group)));
        let most_removed = drafts.iter().filter(|(_, draft)| draft.after.is_none()).count();
        let committed = self.base.as_ref().map(|base| base.first_names(group, count.saturating_add(most_removed)));
        let mut names = BTreeSet::from_iter(committed.transpose()?.into_iter().flatten());
        for (name, draft) in drafts {
            match &draft.after {
                Some(entry) if !entry.is_group() => names.insert(name.clone()),
                _ => names.remove(name),
            };
        }
        Ok(names.into_iter().take(count).collect())
    }

    fn drafts_within(&self, prefix: &str) -> impl Iterator<Item = (&String, &Draft)> + use<'_> {
        let prefix = prefix.to_owned();
        self.drafts.range(prefix.clone()..).take_while(move |(name, _)| name.starts_with(&prefix))
    }

    /// The names of all groups that have attributes, with the changes so far, sorted.
    pub fn group_names(&self) -> Result<Vec<String>> {
        self.group_names_within("")
    }

    /// Like [`Transaction::group_names`], for a group and those at any depth in it.
    pub fn group_names_within(&self, group: &str) -> Result<Vec<String>> {
        self.names_of(group, TensorEntry::is_group)
    }

    fn names_of(&self, group: &str, wanted: impl Fn(&TensorEntry) -> bool) -> Result<Vec<String>> {
        let prefix = group_prefix(group);
        let committed = self.base.as_ref().map_or(Ok(Vec::new()), |base| base.entries(&prefix))?;
        let kept = committed.iter().filter(|entry| !self.drafts.contains_key(&entry.name));
        let all = kept.chain(self.drafts_within(&prefix).filter_map(|(_, draft)| draft.after.as_ref()));
        let names = all.filter(|entry| wanted(entry)).map(|entry| entry.name.trim_end_matches('/').to_owned());
        Ok(names.collect::<BTreeSet<_>>().into_iter().collect())
    }

    /// Changes a tensor's description in ways that leave its rows valid.
    pub(super) fn change_spec(&mut self, name: &str, change: impl FnOnce(&mut TensorSpec)) -> Result<()> {
        let mut spec = self.spec(name)?;
        change(&mut spec);
        let described = TensorEntry::new(name, &spec).map_err(about(name))?;
        if let Some(entry) = &mut self.draft(name)?.after {
            *entry = TensorEntry { tensor_id: entry.tensor_id, map: std::mem::take(&mut entry.map), ..described };
        }
        Ok(())
    }

    /// Replaces a tensor's attributes. Its notes stay: those are the keys that begin with `_ndlake:`, in which adapters
    /// such as the one for xarray keep what only they need.
    pub fn set_attributes(&mut self, name: &str, attributes: Attributes) -> Result<()> {
        self.set_attributes_and_notes(name, with_notes_of(&self.spec(name)?.attributes, attributes))
    }

    /// Like [`Transaction::set_attributes`], but replaces the notes too. It is meant for adapters.
    pub fn set_attributes_and_notes(&mut self, name: &str, attributes: Attributes) -> Result<()> {
        let old = self.spec(name)?;
        let only_describes = old.derived.is_some() && self.lake.options().conventions.keeps_values(&old, &attributes);
        let change = |tx: &mut Self| tx.change_spec(name, |spec| spec.attributes = attributes);
        if only_describes { self.deriving(change) } else { change(self) }
    }

    /// Replaces a tensor's dimension names.
    pub fn set_dims(&mut self, name: &str, dims: Vec<String>) -> Result<()> {
        self.change_spec(name, |spec| spec.dims = dims)
    }

    /// The attributes of a group with the changes so far.
    pub fn group_attributes(&self, group: &str) -> Result<Attributes> {
        self.entry(&group_key(group))?.map_or(Ok(Attributes::new()), |entry| entry.parsed_attributes())
    }

    /// Replaces the attributes of a group. The root group's name is empty.
    ///
    /// The group's notes, whose keys begin with `_ndlake:`, stay. But a group other than the root that is left with
    /// neither attributes nor tensors ceases to exist, and loses its notes.
    pub fn set_group_attributes(&mut self, group: &str, attributes: &Attributes) -> Result<()> {
        let with_notes = with_notes_of(&self.group_attributes(group)?, attributes.clone());
        let key = group_key(group);
        let is_gone =
            attributes.is_empty() && !with_notes.is_empty() && key.len() > 1 && self.first_names(group, 1)?.is_empty();
        self.set_group_attributes_and_notes(group, if is_gone { attributes } else { &with_notes })
    }

    /// Like [`Transaction::set_group_attributes`], but replaces the notes too. It is meant for adapters.
    pub fn set_group_attributes_and_notes(&mut self, group: &str, attributes: &Attributes) -> Result<()> {
        let key = group_key(group);
        if key.len() > 1 {
            check_tensor(&key[..key.len() - 1])?;
        }
        let entry = if attributes.is_empty() { None } else { Some(TensorEntry::group(&key, attributes)?) };
        if entry != self.entry(&key)? {
            self.draft(&key)?.reset(entry);
        }
        Ok(())
    }

    /// Removes a tensor. Earlier versions keep it.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        if self.spec(name)?.derived.is_some() && !self.is_deriving {
            self.removed_views.insert(name.to_owned());
        }
        self.deriving(|tx| tx.draft(name).map(|draft| draft.reset(None)))
    }

    /// Makes `to` a copy of `from`, replacing any tensor of that name. The two share their stored chunks, so no cell is
    /// read or written. The copy of a materialized view is an ordinary tensor.
    pub fn copy(&mut self, from: &str, to: &str) -> Result<()> {
        self.spec(from)?;
        check_tensor(to)?;

        let changes = self.drafts.get(from).map_or_else(|| SpillMap::new(&self.space), |draft| draft.changes.clone());
        let entry = self.entry(from)?.map(|entry| TensorEntry { name: to.to_owned(), ..entry }.with_derived(None));
        let entry = entry.transpose()?;
        self.share_rows(from);
        let draft = self.draft(to)?;
        draft.reset(entry);
        draft.changes = changes;
        Ok(())
    }

    /// Notes that from now on, the committed and staged rows of `name` may be listed in a second place.
    pub(super) fn share_rows(&mut self, name: &str) {
        if let Some(base) = &self.base {
            self.reused.insert((base.version().id(), name.to_owned()));
        }
        self.shares_rows = true;
    }

    /// Like [`Transaction::copy`], but from a tensor of any version of this lake that has not expired.
    pub fn copy_from(&mut self, from: &Tensor, to: &str) -> Result<()> {
        check_tensor(to)?;
        let id = |lake: &Lake| (lake.table.state().id().map(str::to_owned), lake.table.store.location.clone());
        if !Arc::ptr_eq(&from.lake.table, &self.lake.table) {
            if id(&from.lake) != id(&self.lake) {
                let name = from.name();
                fail!(
                    Invalid,
                    "{name:?} is in another lake, so its rows cannot be shared; write a slice of it instead"
                );
            }
            // A refresh checks a handle against the log that is there now, so afterwards both share one history.
            from.lake.refresh()?;
            self.lake.refresh()?;
        }

        from.check_kept()?;
        self.reused.insert((VersionNumber(from.version()), from.name().to_owned()));
        let entry = TensorEntry { name: to.to_owned(), ..(*from.entry).clone() }.with_derived(None)?;
        self.draft(to)?.reset(Some(entry));
        Ok(())
    }

    /// Renames a tensor, replacing any tensor of the new name.
    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let derived = self.spec(from)?.derived;
        if from == to {
            return Ok(());
        }
        self.copy(from, to)?;
        if derived.is_some() {
            self.change_spec(to, |spec| spec.derived = derived)?;
        }
        self.remove(from)
    }

    /// Turns [`Error::Damaged`] into [`Error::Stale`] if maintenance has run since the transaction began, because
    /// maintenance may have removed the rows that are missing.
    fn stale_if_maintained(&self, error: Error) -> Error {
        let Error::Damaged(_) = error else { return error };
        match records::current_commit(&self.lake.table) {
            Ok(head) if (head.epoch, head.vacuum_cutoff) == (self.epoch, self.packer.vacuum_cutoff) => error,
            Ok(_) => Error::Stale("maintenance has removed rows that this transaction builds on".into()),
            Err(unanswered) => unanswered,
        }
    }

    /// Lends an editor for the chunks of a tensor. If it fails, the transaction cannot commit.
    pub(super) fn edit<T>(&mut self, name: &str, work: impl FnOnce(&mut Editor<'_>) -> Result<T>) -> Result<T> {
        self.edit_each(&[name], |editors| {
            let editor = &mut editors[0];
            let value = work(editor).map_err(about(name))?;
            editor.pack().map_err(about(name))?;
            Ok(value)
        })
    }

    /// [`Transaction::edit`] for several distinct tensors side by side. `work` gets the index of each.
    pub(super) fn edit_all(
        &mut self,
        names: &[&str],
        work: impl Fn(usize, &mut Editor<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        self.edit_each(names, |editors| {
            parallel::for_each_of(editors, |index, editor| {
                work(index, editor).map_err(about(names[index]))?;
                editor.pack().map_err(about(names[index]))
            })
        })
    }

    /// Lends one editor for each of `names`. If `work` fails, the transaction cannot commit.
    fn edit_each<T>(&mut self, names: &[&str], work: impl FnOnce(&mut [Editor<'_>]) -> Result<T>) -> Result<T> {
        let mut specs = Vec::with_capacity(names.len());
        for name in names {
            specs.push(self.spec(name)?);
            self.draft(name)?;
        }

        // The drafts and the packer leave the transaction while the editors use them.
        let mut drafts: Vec<(String, Draft)> = Vec::with_capacity(names.len());
        for name in names {
            drafts.extend(self.drafts.remove_entry(*name));
        }
        let in_memory =
            |drafts: &[(String, Draft)]| drafts.iter().map(|(_, draft)| draft.changes.len_in_memory()).sum::<usize>();
        let in_memory_before = in_memory(&drafts);
        let placeholder = Packer::new(&self.lake.table, FileLimits::WRITE, 0);
        let packer = Mutex::new(std::mem::replace(&mut self.packer, placeholder));

        let editors = drafts.iter_mut().zip(&specs).map(|((_, draft), spec)| {
            let tensor_id = draft.after.as_ref().map(|entry| entry.tensor_id).unwrap_or_default();
            let encoder = Encoder {
                table: &self.lake.table,
                ids: &self.ids,
                unlinked: &self.unlinked,
                features: &self.features,
                spec,
                tensor_id,
            };
            Editor {
                encoder,
                draft,
                packer: &packer,
                shares_rows: self.shares_rows,
                adds_to_stored: false,
                unpacked: Vec::new(),
            }
        });
        let result = work(&mut Vec::from_iter(editors));

        self.packer = packer.into_inner();
        self.changes_in_memory += in_memory(&drafts).saturating_sub(in_memory_before);
        self.drafts.extend(drafts);

        let result = result.and_then(|value| self.keep_to_budget().map(|()| value));
        let result = records::unless_expired(&self.lake.table, self.base_number(), result);
        let result = result.map_err(|error| self.stale_if_maintained(error));
        result.map_err(|error| self.broken.insert(error).clone())
    }
}
