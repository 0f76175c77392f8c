//! A transaction's state, and its changes that touch no cells.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use ndlake_array::{Error, Result, fail};
use parking_lot::Mutex;

use super::encode::{Editor, Encoder};
use super::options::Duplicates;
use crate::attributes::{Attributes, with_notes_of};
use crate::chunk::codec::table::FeatureSet;
use crate::chunk::spec::TensorSpec;
use crate::delta::features;
use crate::delta::mark::Mark;
use crate::delta::state::LogState;
use crate::handle::Lake;
use crate::history::draft::Draft;
use crate::history::entry::TensorEntry;
use crate::history::name::{check_tensor, group_key};
use crate::history::version::{At, MAIN};
use crate::metadata::{names, records};
use crate::meter::Counter;
use crate::parallel;
use crate::process::Process;
use crate::read::snapshot::Snapshot;
use crate::read::tensor::Tensor;
use crate::rows::packer::{FileLimits, Packer};
use crate::rows::row::RowIds;
use crate::spill::map::{SpillMap, SpillSpace};

/// The namesake of `to` and some rest is `from` and that rest.
pub(super) struct Like {
    pub snapshot: Snapshot,
    pub from: String,
    pub to: String,
}

/// What a transaction knows of those that have done its work before, and lost a race.
#[derive(Clone)]
pub(super) struct Repeat {
    pub first_base: Option<Snapshot>,
    pub count: u32,
}

/// Changes to any number of tensors that become one version, or nothing if it is dropped.
///
/// Cells are encoded and uploaded as they are given, so a transaction holds little memory.
/// It belongs to the process that began it: a forked child can only drop it, which changes nothing.
pub struct Transaction {
    pub(super) lake: Lake,
    pub(super) branch: String,
    /// `None` in a lake without versions.
    pub(super) base: Option<Snapshot>,
    /// For each tensor that came with a receipt, the version from which the worker began.
    pub(super) absorbed_bases: BTreeMap<String, u64>,
    pub(super) began: Instant,
    pub(super) repeat: Option<Repeat>,
    /// The table and the maintenance epoch against which deltas were made.
    pub(super) state: Arc<LogState>,
    pub(super) epoch: u64,
    pub(super) drafts: BTreeMap<String, Draft>,
    pub(super) space: SpillSpace,
    /// At least the number of the drafts' changes that are in memory.
    pub(super) held: usize,
    /// Counts the calls that have changed a draft.
    edits: u64,
    owner: Process,
    pub(super) packer: Packer,
    pub(super) ids: RowIds,
    pub(super) unlinked: Counter,
    /// Those that the codecs may use.
    pub(super) features: FeatureSet,
    /// Those of the receipts that it has absorbed.
    pub(super) marks: Vec<Mark>,
    /// Versions whose pages and rows are reused, and which therefore must not expire meanwhile.
    pub(super) reused: BTreeSet<u64>,
    pub(super) key: Option<String>,
    pub(super) duplicates: (Duplicates, u64),
    shares_rows: bool,
    pub(super) like: Option<Like>,
    /// What tensors were asked to be like, until one has been.
    pub(super) unused_like: Option<String>,
    /// The error that interrupted a change half-way.
    pub(super) broken: Option<Error>,
}

impl Transaction {
    /// Begins on the head of `branch`, or on one of its earlier versions.
    pub(crate) fn begin(lake: &Lake, branch: &str, version: Option<u64>) -> Result<Transaction> {
        lake.table.start_probe();
        lake.table.check_folder()?;
        features::check_writable(&*lake.table.refresh()?)?;
        let (state, head) = records::head(&lake.table)?;
        let base = if head.latest == 0 && branch == MAIN {
            None
        } else {
            Some(Snapshot::at(lake, &At::Version(version.unwrap_or(head.tip(branch)?)))?)
        };
        Ok(Transaction {
            lake: lake.clone(),
            branch: branch.to_owned(),
            base,
            absorbed_bases: BTreeMap::new(),
            began: Instant::now(),
            repeat: None,
            features: features::allowed(&state),
            state,
            epoch: head.epoch,
            drafts: BTreeMap::new(),
            space: lake.table.spill_space(),
            held: 0,
            edits: 0,
            owner: Process::current(),
            packer: Packer::new(&lake.table, FileLimits::WRITE, head.vacuum_cutoff),
            ids: RowIds::new(),
            unlinked: Counter::default(),
            marks: Vec::new(),
            reused: BTreeSet::new(),
            key: None,
            duplicates: Default::default(),
            shares_rows: false,
            like: None,
            unused_like: None,
            broken: None,
        })
    }
    /// The lake that it will commit to.
    pub fn lake(&self) -> &Lake {
        &self.lake
    }

    /// The version that it began from.
    pub fn base(&self) -> Option<&Snapshot> {
        self.base.as_ref()
    }

    /// The number of the version that it began from; 0 in a lake without versions.
    pub(super) fn base_number(&self) -> u64 {
        self.base.as_ref().map_or(0, |base| base.version().number)
    }

    /// The rule for coordinates that a sparse source repeats.
    pub fn duplicates_rule(&self) -> Duplicates {
        self.duplicates.0
    }

    /// Sets the rule for coordinates that a sparse source repeats.
    pub fn on_duplicates(&mut self, rule: Duplicates) {
        self.duplicates.0 = rule;
    }

    /// Says that this is one of a series of checkpoints. On an object store, the handle then keeps the rows that it
    /// writes or builds on in a temporary file, from which the next such transaction takes the bases of its deltas.
    pub fn keep_bases(&mut self) {
        if self.lake.table.store.is_remote() && !std::mem::replace(&mut self.packer.keeps_copies, true) {
            self.lake.table.copies.get().lock().begin_save();
        }
    }

    /// How many chunks so far were copied, though their source had links for them.
    pub fn chunks_not_linked(&self) -> u64 {
        self.unlinked.get()
    }

    /// How many cells so far repeated a coordinate.
    pub fn duplicates_found(&self) -> u64 {
        self.duplicates.1
    }

    /// Makes the commit a no-op if one with this key has landed, and returns that one's version
    /// if it has already.
    pub fn set_idempotency_key(&mut self, key: &str) -> Result<Option<u64>> {
        self.check_owner()?;
        if key.is_empty() || key.len() > 1024 {
            fail!(Invalid, "an idempotency key must have 1 to 1024 bytes");
        }
        self.key = Some(format!("key/{key}"));
        self.version_with_key()
    }

    /// The version that a commit with this one's idempotency key has made.
    pub(super) fn version_with_key(&self) -> Result<Option<u64>> {
        let Some(key) = &self.key else { return Ok(None) };
        names::named(&self.lake.table, &records::head(&self.lake.table)?.1, key.clone())
    }

    fn committed(&self, name: &str) -> Result<Option<TensorEntry>> {
        self.base.as_ref().map_or(Ok(None), |base| base.entry(name))
    }

    pub(super) fn check_owner(&self) -> Result<()> {
        if !self.owner.is_current() {
            fail!(Invalid, "the transaction belongs to the process that began it; begin another in this one");
        }
        Ok(())
    }

    /// Runs several calls as one: if `work` fails after it has changed something, the transaction cannot commit.
    pub fn as_one<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let edits = self.edits;
        work(self).inspect_err(|error| {
            if self.edits != edits {
                self.broken.get_or_insert_with(|| error.clone());
            }
        })
    }

    /// Spills the changes of all drafts if together they have outgrown their room.
    pub(super) fn keep_to_budget(&mut self) -> Result<()> {
        if self.held > self.space.room {
            self.held = 0;
            self.drafts.values_mut().try_for_each(|draft| draft.changes.spill())?;
        }
        Ok(())
    }

    pub(super) fn entry(&self, name: &str) -> Result<Option<TensorEntry>> {
        self.check_owner()?;
        self.drafts.get(name).map_or_else(|| self.committed(name), |draft| Ok(draft.after.clone()))
    }

    pub(super) fn draft(&mut self, name: &str) -> Result<&mut Draft> {
        self.check_owner()?;
        self.edits += 1;
        let before = if self.drafts.contains_key(name) { None } else { self.committed(name)? };
        Ok(self.drafts.entry(name.to_owned()).or_insert_with(|| Draft::new(before, &self.space)))
    }

    /// A tensor's description with the changes so far; `None` if there is no such tensor.
    pub fn find(&self, name: &str) -> Result<Option<TensorSpec>> {
        self.entry(name)?.filter(|entry| !entry.is_group()).map(|entry| entry.spec()).transpose()
    }

    /// [`Transaction::find`] for a tensor that must exist.
    pub fn spec(&self, name: &str) -> Result<TensorSpec> {
        self.find(name)?.ok_or_else(|| Error::unknown_tensor(name, self.base_number()))
    }

    /// The names of all tensors with the changes so far, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        self.names_of(|entry| !entry.is_group())
    }

    /// The same for the groups that have attributes.
    pub fn group_names(&self) -> Result<Vec<String>> {
        self.names_of(TensorEntry::is_group)
    }

    fn names_of(&self, wanted: impl Fn(&TensorEntry) -> bool) -> Result<Vec<String>> {
        let committed = self.base.as_ref().map_or(Ok(Vec::new()), Snapshot::entries)?;
        let kept = committed.iter().filter(|entry| !self.drafts.contains_key(&entry.name));
        let all = kept.chain(self.drafts.values().filter_map(|draft| draft.after.as_ref()));
        let names = all.filter(|entry| wanted(entry)).map(|entry| entry.name.trim_end_matches('/').to_owned());
        Ok(names.collect::<BTreeSet<_>>().into_iter().collect())
    }

    /// Changes a tensor's description in ways that leave its rows valid.
    pub(super) fn describe(&mut self, name: &str, change: impl FnOnce(&mut TensorSpec)) -> Result<()> {
        let mut spec = self.spec(name)?;
        change(&mut spec);
        let described = TensorEntry::new(name, &spec).map_err(|error| error.about(format_args!("tensor {name:?}")))?;
        if let Some(entry) = &mut self.draft(name)?.after {
            *entry = TensorEntry { tensor_id: entry.tensor_id, map: std::mem::take(&mut entry.map), ..described };
        }
        Ok(())
    }

    /// Replaces a tensor's attributes. The notes that adapters keep under `_ndlake:` stay.
    pub fn set_attributes(&mut self, name: &str, attributes: Attributes) -> Result<()> {
        self.describe(name, |spec| spec.attributes = with_notes_of(&spec.attributes, attributes))
    }

    /// [`Transaction::set_attributes`] for an adapter, which replaces the notes too.
    pub fn set_attributes_and_notes(&mut self, name: &str, attributes: Attributes) -> Result<()> {
        self.describe(name, |spec| spec.attributes = attributes)
    }

    /// Replaces a tensor's dimension names.
    pub fn set_dims(&mut self, name: &str, dims: Vec<String>) -> Result<()> {
        self.describe(name, |spec| spec.dims = dims)
    }

    /// The attributes of a group with the changes so far.
    pub fn group_attributes(&self, group: &str) -> Result<Attributes> {
        self.entry(&group_key(group))?.map_or(Ok(Attributes::new()), |entry| entry.parsed_attributes())
    }

    /// Replaces the attributes of a group; the root group's name is empty. The notes that adapters keep under
    /// `_ndlake:` stay, unless a group other than the root is left with neither attributes nor tensors, and so is gone.
    pub fn set_group_attributes(&mut self, group: &str, attributes: &Attributes) -> Result<()> {
        let with_notes = with_notes_of(&self.group_attributes(group)?, attributes.clone());
        let key = group_key(group);
        let is_gone = attributes.is_empty()
            && !with_notes.is_empty()
            && key.len() > 1
            && !self.names()?.iter().any(|name| name.starts_with(&key));
        self.set_group_attributes_and_notes(group, if is_gone { attributes } else { &with_notes })
    }

    /// [`Transaction::set_group_attributes`] for an adapter, which replaces the notes too.
    pub fn set_group_attributes_and_notes(&mut self, group: &str, attributes: &Attributes) -> Result<()> {
        let key = group_key(group);
        if key.len() > 1 {
            check_tensor(&key[..key.len() - 1])?;
        }
        let entry = (!attributes.is_empty()).then(|| TensorEntry::group(&key, attributes)).transpose()?;
        if entry != self.entry(&key)? {
            self.draft(&key)?.reset(entry);
        }
        Ok(())
    }

    /// Removes a tensor. Earlier versions keep it.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.spec(name)?;
        self.draft(name).map(|draft| draft.reset(None))
    }

    /// Makes `to` a copy of `from` that shares its rows, replacing any tensor of that name.
    pub fn copy(&mut self, from: &str, to: &str) -> Result<()> {
        self.spec(from).and_then(|_| check_tensor(to))?;
        let changes = self.drafts.get(from).map_or_else(|| SpillMap::new(&self.space), |draft| draft.changes.clone());
        let entry = self.entry(from)?.map(|entry| TensorEntry { name: to.to_owned(), ..entry });
        self.share_rows();
        let draft = self.draft(to)?;
        draft.reset(entry);
        draft.changes = changes;
        Ok(())
    }

    /// From now on, rows of the base and staged ones may be listed at a second place.
    pub(super) fn share_rows(&mut self) {
        self.reused.extend(self.base.as_ref().map(|base| base.version().number));
        self.shares_rows = true;
    }

    /// [`Transaction::copy`] from a tensor of any kept version of this lake.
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
            // Each handle then vouches for the log that is there now, and so both are on one history.
            from.lake.refresh()?;
            self.lake.refresh()?;
        }
        self.reused.insert(from.version());
        self.draft(to).map(|draft| draft.reset(Some(TensorEntry { name: to.to_owned(), ..(*from.entry).clone() })))
    }

    /// Renames a tensor, replacing any tensor of the new name.
    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        self.copy(from, to)?;
        if from == to { Ok(()) } else { self.remove(from) }
    }

    /// Rows that vanish under a write are no damage if maintenance has run since it began.
    fn unless_overtaken(&self, error: Error) -> Error {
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
            let value = work(&mut editors[0]).and_then(|value| editors[0].pack().map(|()| value));
            value.map_err(|error| error.about(format_args!("tensor {name:?}")))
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
                work(index, editor)
                    .and_then(|()| editor.pack())
                    .map_err(|error| error.about(format_args!("tensor {:?}", names[index])))
            })
        })
    }

    fn edit_each<T>(&mut self, names: &[&str], work: impl FnOnce(&mut [Editor<'_>]) -> Result<T>) -> Result<T> {
        let specs = names
            .iter()
            .map(|name| self.spec(name).and_then(|spec| self.draft(name).map(|_| spec)))
            .collect::<Result<Vec<_>>>()?;
        let mut drafts = Vec::from_iter(names.iter().filter_map(|name| self.drafts.remove_entry(*name)));
        let held = |drafts: &[(String, Draft)]| drafts.iter().map(|(_, draft)| draft.changes.held()).sum::<usize>();
        let idle = Packer::new(&self.lake.table, FileLimits::WRITE, 0);
        let before = held(&drafts);
        let packer = Mutex::new(std::mem::replace(&mut self.packer, idle));
        let editors = drafts.iter_mut().zip(&specs).map(|((_, draft), spec)| {
            let tensor_id = draft.after.as_ref().map_or(0, |entry| entry.tensor_id);
            let encoder = Encoder {
                table: &self.lake.table,
                ids: &self.ids,
                unlinked: &self.unlinked,
                features: &self.features,
                spec,
                tensor_id,
            };
            Editor { encoder, draft, packer: &packer, shares_rows: self.shares_rows, adds: false, unpacked: Vec::new() }
        });
        let result = work(&mut Vec::from_iter(editors));
        self.packer = packer.into_inner();
        self.held += held(&drafts).saturating_sub(before);
        self.drafts.extend(drafts);
        let result = result.and_then(|value| self.keep_to_budget().map(|()| value));
        let result = records::unless_expired(&self.lake.table, self.base_number(), result);
        let result = result.map_err(|error| self.unless_overtaken(error));
        result.map_err(|error| self.broken.insert(error).clone())
    }
}
