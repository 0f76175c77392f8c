//! Committing: metadata rows and changes of files become one entry of the Delta log.
//!
//! An *attempt* builds a commit on the newest known state of the log. If another writer takes the next entry first, a
//! new attempt builds on that writer's state. Each commit adds a *commit row*, which holds the branches and the rest of
//! the lake's current state. The newest commit row is the *head*. Readers find it through two of Delta's `txn` ids,
//! which hold its sequence number and the highest version number.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ndlake_array::{Error, Result, fail};

use super::contention::{Patience, until_won};
use super::page_writer::PageWriter;
use super::records;
use crate::chunk::codec::table::FeatureSet;
use crate::delta::actions::{Action, Add, Format, LATEST_TXN, Metadata, Protocol, Remove, SEQUENCE_TXN, Txn};
use crate::delta::append::append;
use crate::delta::features::{self, FORMAT_VERSION};
use crate::delta::lineage::check_present;
use crate::delta::live_file::{KEY_COLUMNS, LiveFile, PARTITION_COLUMN, begun_at};
use crate::delta::properties::check_may_drop_rows;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::delta::text_map::TextMap;
use crate::history::head::{Commit, Name};
use crate::history::ids::VersionNumber;
use crate::history::record::Record;
use crate::history::tree;
use crate::history::update::{PageSink, updated};
use crate::random::random_uuid;
use crate::rows::schema::delta_schema;
use ndlake_runtime::interrupt::check_interrupt;
use ndlake_runtime::parallel::{Pending, wait_for_all};

/// Compaction keeps this many of the newest commit rows, so that a writer can look up whether its commit has landed.
pub(crate) const KEPT_COMMITS: u64 = 4096;

/// The date that our `txn` ids carry, in milliseconds. With `delta.setTransactionRetentionDuration` set, other engines
/// drop the ids that are undated or old.
const END_OF_9999: i64 = 253_402_300_799_000;

/// One try at a commit, on top of `state`.
pub(crate) struct Attempt {
    pub state: Arc<LogState>,
    /// A copy of the newest commit row. The caller edits it, and it becomes this commit's row.
    pub head: Commit,
    pub pages: PageWriter,
    pub files: FileChanges,
    /// The features that writers may use from this commit on.
    pub allows: FeatureSet,
    /// The table properties to set.
    pub properties: Vec<(&'static str, String)>,
    /// Data files that must be durable before the log names them.
    pub uploads: Vec<Pending<()>>,
    /// How many files at the end of `files.add` were uploaded just now. The commit checks that the others still exist.
    pub just_uploaded: usize,
}

impl Attempt {
    pub fn new(table: &DeltaTable, state: Arc<LogState>, head: &Commit) -> Result<Self> {
        Ok(Attempt {
            state,
            head: head.clone(),
            pages: PageWriter::new(table, head)?,
            files: FileChanges::default(),
            allows: FeatureSet::new(),
            properties: Vec::new(),
            uploads: Vec::new(),
            just_uploaded: 0,
        })
    }

    /// Points each key of the tree of names at a version, or with `None` removes it. An attempt can do so only once.
    pub fn set_names(&mut self, table: &DeltaTable, names: BTreeMap<String, Option<VersionNumber>>) -> Result<()> {
        let update = |(name, version): (String, Option<VersionNumber>)| {
            Ok((name.clone(), version.map(|version| Name { name, version })))
        };
        let old = tree::load_one::<Name>(table, self.head.names)?;
        let root = updated(&old, table, names.into_iter().map(update), &mut self.pages)?;
        self.head.names = Some(self.pages.put(root)?);
        Ok(())
    }

    /// Adds the commit row, and stores all rows that are not yet in a file. Returns those rows.
    fn store_rows(&mut self) -> Result<Vec<Arc<Record>>> {
        self.head.sequence += 1;
        self.pages.vacuum_cutoff = self.head.vacuum_cutoff;
        // The ordinal of a commit row is minus its sequence number.
        let key = self.pages.key(-(self.head.sequence as i64));
        self.pages.push(Record { commit: Some(Arc::new(self.head.clone())), ..Record::new(key) });
        self.pages.flush()
    }

    /// The actions of the log entry. The rows must have been stored.
    fn actions(&self, table: &DeltaTable) -> Result<Vec<Action>> {
        let mut actions = settings_actions(table, self)?;
        actions.extend(self.files.actions());
        // The commit's own metadata files always count as a data change, even if all other rows have only moved.
        actions.extend(self.pages.files.iter().map(|file| Action { add: Some(file.add.clone()), ..Action::default() }));

        for (id, number) in [(SEQUENCE_TXN, self.head.sequence), (LATEST_TXN, self.head.latest.into())] {
            let txn = Txn { app_id: id.to_owned(), version: number as i64, last_updated: Some(END_OF_9999) };
            actions.push(Action { txn: Some(txn), ..Action::default() });
        }
        Ok(actions)
    }

    /// Makes a preview: the table as it would be after this commit, with nothing written to the log. Dropping the
    /// preview deletes its metadata files.
    pub fn preview(mut self, table: &DeltaTable) -> Result<DeltaTable> {
        self.store_rows()?;
        let mut state = (*self.state).clone();
        state.apply(state.version + 1, self.actions(table)?)?;
        table.with_uncommitted_state(state, Box::new(self.pages))
    }
}

/// The files that a commit adds to the table and removes from it.
#[derive(Clone, Default)]
pub(crate) struct FileChanges {
    pub add: Vec<Arc<LiveFile>>,
    pub remove: Vec<Arc<LiveFile>>,
    /// The features that the added rows need.
    pub features: FeatureSet,
    /// Whether the removed files have rows that the added ones lack or encode differently.
    pub drops_rows: bool,
}

impl FileChanges {
    /// Refuses to add a file that a vacuum may have deleted, or to remove one that another job has rewritten already.
    /// Also refuses to drop rows from an append-only table.
    fn check(&self, state: &LogState, head: &Commit) -> Result<()> {
        if self.add.iter().any(|file| begun_at(&file.path).is_none_or(|begun| begun < head.vacuum_cutoff)) {
            fail!(Stale, "a vacuum ran with a grace period shorter than this write, and may have deleted its files");
        }
        if self.remove.is_empty() {
            return Ok(());
        }

        if self.drops_rows {
            check_may_drop_rows(state)?;
        }
        let live: HashSet<_> = state.live_among(&self.remove).into_iter().map(|file| file.identity()).collect();
        if !self.remove.iter().all(|file| live.contains(&file.identity())) {
            fail!(Stale, "another maintenance job rewrote the same files");
        }
        Ok(())
    }

    /// The `add` and `remove` actions. Moving the same rows to other files is no data change for Delta.
    fn actions(&self) -> Vec<Action> {
        let data_change = self.remove.is_empty() || self.drops_rows;
        let now = chrono::Utc::now().timestamp_millis();

        let adds = self.add.iter().map(|file| Action {
            add: Some(Arc::new(Add { data_change, ..(*file.add).clone() })),
            ..Action::default()
        });
        let removals = self.remove.iter().map(|file| Remove {
            path: file.add.path.clone(),
            deletion_timestamp: Some(now),
            data_change,
            extended_file_metadata: Some(true),
            partition_values: Some(file.add.partition_values.clone()),
            size: Some(file.add.size),
            deletion_vector: file.add.deletion_vector.clone(),
            base_row_id: file.add.base_row_id,
            default_row_commit_version: file.add.default_row_commit_version,
        });
        let removes = removals.map(|remove| Action { remove: Some(Arc::new(remove)), ..Action::default() });
        adds.chain(removes).collect()
    }
}

/// The actions that create the table, or that record its new properties and features: those that the commit's rows
/// need, and those that writers may use from now on.
fn settings_actions(table: &DeltaTable, attempt: &Attempt) -> Result<Vec<Action>> {
    let uses = &attempt.files.features;
    let action = |metadata| Action { meta_data: Some(Arc::new(metadata)), ..Action::default() };
    if let Some(metadata) = &attempt.state.metadata {
        let mut changed = features::recorded(metadata, uses, &attempt.allows);
        for (key, value) in &attempt.properties {
            changed.get_or_insert_with(|| (**metadata).clone()).configuration.set(key, value.clone());
        }
        return Ok(Vec::from_iter(changed.map(action)));
    }

    let metadata = Metadata {
        id: random_uuid(),
        name: None,
        description: Some("Versioned tensors in the ndlake format".to_owned()),
        format: Format { provider: "parquet".to_owned(), options: TextMap::default() },
        schema_string: delta_schema()?,
        partition_columns: vec![PARTITION_COLUMN.to_owned()],
        configuration: TextMap::of([
            ("ndlake.formatVersion", FORMAT_VERSION.to_string()),
            ("ndlake.chainFactor", table.chain_factor().to_string()),
            ("delta.dataSkippingNumIndexedCols", KEY_COLUMNS.len().to_string()),
        ]),
        created_time: Some(chrono::Utc::now().timestamp_millis()),
    };
    let protocol =
        Protocol { min_reader_version: 1, min_writer_version: 2, reader_features: None, writer_features: None };
    let metadata = features::recorded(&metadata, uses, &features::known()).unwrap_or(metadata);
    Ok(vec![Action { protocol: Some(protocol), ..Action::default() }, action(metadata)])
}

/// What the `build` function of [`commit`] has decided, with the value that `commit` is to return.
pub(crate) enum Step<T> {
    Commit(T),
    /// There is nothing to do.
    Skip(T),
}

/// Commits what `build` makes of the newest state, and builds again after each lost race.
/// After any error but [`Error::OutcomeUnknown`], the commit has not landed and never will.
pub(crate) fn commit<T>(
    table: &DeltaTable,
    operation: &str,
    mut build: impl FnMut(&mut Attempt) -> Result<Step<T>>,
) -> Result<T> {
    until_won(table, Patience::Job, || {
        let (state, head) = records::head(table)?;
        features::check_writable(&state)?;

        let mut attempt = Attempt::new(table, state, &head)?;
        let value = match build(&mut attempt)? {
            Step::Commit(value) => value,
            Step::Skip(value) => return Ok(Some(value)),
        };
        attempt.files.check(&attempt.state, &head)?;
        if !try_commit(table, operation, attempt)? {
            return Ok(None);
        }
        table.meter().commits.add(1);
        Ok(Some(value))
    })
}

/// Stores the attempt's rows and appends its log entry. Returns false if another writer committed first.
fn try_commit(table: &DeltaTable, operation: &str, mut attempt: Attempt) -> Result<bool> {
    let last = attempt.state.read_last_entry(&table.store);
    let stored = attempt.store_rows();
    // The uploads must end even if storing the rows has failed, or a file could land after it was discarded.
    wait_for_all(std::mem::take(&mut attempt.uploads))?;
    check_interrupt()?;
    let records = stored?;

    let uploaded_earlier = attempt.files.add.len() - attempt.just_uploaded;
    check_present(&table.store, &attempt.files.add[..uploaded_earlier])?;

    let actions = attempt.actions(table)?;
    let Attempt { state, head: Commit { sequence, latest, .. }, mut pages, .. } = attempt;
    let write_id = pages.write_id;
    // Whether the table has this commit. `append` asks only if a checkpoint already covers the new entry.
    let is_visible = || match records::find_commit(table, sequence, latest)? {
        Some(record) => Ok(record.write_id == write_id),
        None if records::head(table)?.1.sequence < sequence + KEPT_COMMITS => Ok(false),
        None => fail!(Stale, "its commit row may have been cleaned up"),
    };
    let outcome = append(table, operation, &state, last, actions, is_visible);

    if matches!(outcome, Ok(true) | Err(Error::OutcomeUnknown(_))) {
        // The log may name these files now, so dropping `pages` must not delete them.
        pages.files.clear();
    }
    if matches!(outcome, Ok(true)) {
        for record in &records {
            records::remember(table, record);
        }
    }
    outcome
}

/// Replaces files by others, as any engine's OPTIMIZE may. This makes no commit row, so it conflicts with no
/// transaction.
pub(crate) fn swap_files(table: &DeltaTable, files: &FileChanges, patience: Patience) -> Result<()> {
    until_won(table, patience, || {
        let (state, head) = records::head(table)?;
        features::check_writable(&state)?;
        files.check(&state, &head)?;

        let last = state.read_last_entry(&table.store);
        check_present(&table.store, &files.add)?;
        let has_landed =
            append(table, "OPTIMIZE", &state, last, files.actions(), || table.state().knows_any(&files.add))?;
        Ok(has_landed.then_some(()))
    })
}
