//! An open Delta table: its store, its newest known state and its cache.
//!
//! A *handle* is one opened table. It must notice if its lake is replaced by another, so it remembers the last log
//! entry that it has read, and the newest version that it has *seen*: read or written. A *preview* is a table whose
//! state includes a commit that is not in the log.
//!
//! A *gap* means that the remembered log entry was found gone or changed, and the state was rebuilt from a checkpoint.
//! Each state counts its `gaps`. A version is identified by the key of its catalog's root page, whose `slot` is the
//! version's number.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use arc_swap::{ArcSwap, ArcSwapOption};
use ndlake_array::{Error, Fault, Result, fail};
use parking_lot::Mutex;

use super::cache::Cache;
use super::engine::{Engine, Through};
use super::paths::FOLDER;
use super::replay;
use super::state::LogState;
use crate::history::tree::PageRef;
use crate::meter::Meter;
use crate::options::Options;
use crate::spill::map::SpillSpace;
use crate::store::backend::{Backend, Store};
use crate::store::linked::LinkedFiles;
use ndlake_runtime::parallel::Pending;
use ndlake_runtime::process::PerProcess;

/// The test of whether the store can create a file only if it is absent, on which commits rely.
#[derive(Default)]
enum Probe {
    #[default]
    Untested,
    Running(Pending<bool>),
    Passed,
}

/// Tells whether a state has the version whose catalog is this page. The layer that reads metadata rows provides it.
pub(crate) type HasVersion = fn(&DeltaTable, &LogState, PageRef) -> Result<bool>;

pub(crate) struct DeltaTable {
    pub store: Arc<Store>,
    pub options: Options,
    /// Access to the outside files in which linked cells are.
    pub links: LinkedFiles,
    pub(crate) cache: Cache,
    /// Local copies of recently saved rows, which spare downloading the bases of the next deltas.
    pub(crate) copies: PerProcess<Mutex<crate::spill::copies::Copies>>,
    /// The newest known state. It has no lock, so that a forked child can read it.
    state: ArcSwap<LogState>,
    /// The catalog of the newest version that has been read or written through this handle.
    newest_seen: ArcSwapOption<PageRef>,
    has_version: HasVersion,
    probe: PerProcess<Mutex<Probe>>,
    /// Keeps the threads of one handle from racing each other for the next log entry.
    pub(crate) commit_lock: PerProcess<Mutex<()>>,
    /// Since when the handle has been committing without having to wait for other writers.
    pub(crate) run_began: PerProcess<Mutex<Option<Instant>>>,
    /// The folder of a temporary lake, which is deleted when the table is dropped.
    pub scratch: Option<tempfile::TempDir>,
    /// Set in a preview. It holds whatever must live as long as the preview does.
    preview: Option<Box<dyn Any + Send + Sync>>,
    /// Set if another engine reads the rows. The table then has no log and no files.
    pub through: Option<Through>,
}

impl DeltaTable {
    pub fn open(location: &str, options: Options, has_version: HasVersion) -> Result<Self> {
        DeltaTable::load(Arc::new(Store::connect(location, &options)?), options, has_version)
    }

    /// A new handle on the same store, which reads the log afresh and has an empty cache.
    pub fn reopened(&self) -> Result<Self> {
        let table = DeltaTable::load(self.store.clone(), self.options.clone(), self.has_version)?;
        table.store.early.forget(|_| true);
        Ok(table)
    }

    /// Makes a preview with `state` on the same store. The preview keeps `owned` alive, which may be a value that
    /// deletes the state's files when it is dropped.
    pub fn with_uncommitted_state(&self, state: LogState, owned: Box<dyn Any + Send + Sync>) -> Result<Self> {
        let mut table = DeltaTable::without_state(self.store.clone(), self.options.clone(), self.has_version)?;
        table.state = ArcSwap::from_pointee(state);
        table.preview = Some(owned);
        Ok(table)
    }

    /// A table whose rows `engine` reads. `name` is for messages.
    pub fn through(name: &str, engine: Arc<dyn Engine>, options: Options, has_version: HasVersion) -> Result<Self> {
        let options = Options { object_store: Some(Arc::new(object_store::memory::InMemory::new())), ..options };
        let mut table = DeltaTable::without_state(Arc::new(Store::connect(name, &options)?), options, has_version)?;
        table.through = Some(Through { engine, head: Default::default() });
        Ok(table)
    }

    /// A table that has not read its log.
    fn without_state(store: Arc<Store>, options: Options, has_version: HasVersion) -> Result<Self> {
        // A walk of the history needs a few decoded row groups at once, or it would fetch each again and again.
        const LEAST_CACHE_BYTES: usize = 8 << 20;
        let cache = Cache::new(LEAST_CACHE_BYTES.max(options.memory_budget / 8));
        Ok(DeltaTable {
            preview: None,
            through: None,
            links: LinkedFiles::new(&store.location, &options)?,
            scratch: None,
            store,
            options,
            cache,
            state: ArcSwap::from_pointee(LogState::empty()),
            newest_seen: ArcSwapOption::empty(),
            has_version,
            probe: PerProcess::new(),
            copies: PerProcess::new(),
            commit_lock: PerProcess::new(),
            run_began: PerProcess::new(),
        })
    }

    /// Reads the log, and refuses a location that cannot be a lake or options that contradict the lake.
    fn load(store: Arc<Store>, options: Options, has_version: HasVersion) -> Result<Self> {
        if let Backend::Local(folder) = &store.backend
            && folder.root.is_file()
        {
            return Err(store.not_a_lake("it is a file, and a lake is a folder"));
        }
        let table = DeltaTable::without_state(store, options, has_version)?;
        if table.refresh()?.version < 0
            && let Backend::Local(folder) = &table.store.backend
            && let Some(name) = folder.foreign_entry()
        {
            let reason = format!("the folder has no Delta log and holds other files, such as {name:?}");
            return Err(table.store.not_a_lake(&reason));
        }
        if let (Some(asked), Some(stored)) = (table.options.chain_factor, table.state().chain_factor())
            && asked != stored
        {
            fail!(Invalid, "the lake has the chain factor {stored}, not {asked}; it is chosen when a lake is created");
        }
        Ok(table)
    }

    pub fn meter(&self) -> &Meter {
        &self.store.meter
    }

    /// The bytes of cells or payloads that one step of a pipeline works on.
    pub fn batch_bytes(&self) -> u64 {
        self.options.memory_budget as u64 / 16
    }

    /// The space for one job's maps that overflow to disk.
    pub fn spill_space(&self) -> SpillSpace {
        SpillSpace::new(self.batch_bytes())
    }

    pub fn chain_factor(&self) -> f64 {
        self.state().chain_factor_or(self.options.chain_factor)
    }

    pub fn state(&self) -> Arc<LogState> {
        self.state.load_full()
    }

    /// Adopts `state` unless a newer one is known.
    pub fn install(&self, state: LogState) {
        let state = Arc::new(state);
        self.state.rcu(|current| {
            if current.version >= 0 && (state.id() != current.id() || state.gaps > current.gaps) {
                self.cache.clear();
            }
            let mut newer = Arc::clone(if state.version >= current.version { &state } else { current });
            let checkpoint = state.checkpoint.max(current.checkpoint);
            if newer.checkpoint < checkpoint {
                Arc::make_mut(&mut newer).checkpoint = checkpoint;
            }
            newer
        });
    }

    pub fn newest_seen(&self) -> Option<PageRef> {
        self.newest_seen.load().as_deref().copied()
    }

    /// Whether `state` has the version whose catalog is `seen`; true for `None`. This shows that a history is the same
    /// one after log clean-up has deleted the known entry, since the rows of versions stay for ever.
    pub fn has_seen(&self, state: &LogState, seen: Option<PageRef>) -> Result<bool> {
        seen.map_or(Ok(true), |catalog| (self.has_version)(self, state, catalog))
    }

    /// Notes that something may now depend on the version with this catalog.
    pub fn note_seen(&self, catalog: PageRef) {
        let is_newer = |seen: &Option<Arc<PageRef>>| seen.as_ref().is_none_or(|seen| seen.slot < catalog.slot);
        if is_newer(&self.newest_seen.load()) {
            self.newest_seen.rcu(|seen| if is_newer(seen) { Some(Arc::new(catalog)) } else { seen.clone() });
        }
    }

    /// Catches up with the log, and refuses one that does not continue the history which this handle has seen.
    pub fn refresh(&self) -> Result<Arc<LogState>> {
        if self.preview.is_some() {
            fail!(Stale, "a preview of a transaction cannot catch up with the lake, or be written to");
        }
        if self.through.is_some() {
            fail!(Unsupported, "a lake that another engine reads cannot catch up, or be written to");
        }
        // Clean-up may delete a file between the listing and the read.
        for _ in 0..3 {
            match self.catch_up() {
                Err(error) if error.is(Fault::NotFound) => {}
                result => return result,
            }
        }
        self.catch_up()
    }

    fn catch_up(&self) -> Result<Arc<LogState>> {
        // This comes before the log is read, so that the seen version cannot be newer than the state that is found.
        let seen = self.newest_seen();
        let known = self.state();
        let found = replay::catch_up(&self.store, &known);
        // Unused early reads of the log could go stale, since a log file's name can be used again after a clean-up.
        self.store.early.forget(|path| path.starts_with(FOLDER));
        if let Some(state) = found? {
            let has_gap = state.gaps > known.gaps;
            if has_gap && (state.id() != known.id() || !self.has_seen(&state, seen)?) {
                return Err(self.store.replaced());
            }
            self.install(state);
        }
        Ok(self.state())
    }

    /// Runs `work` on the known state, and again on the current one if vacuum has deleted a file
    /// under it. That is safe, since a row's key stands for the same content in whichever file the row now lies.
    pub fn retrying<T>(&self, mut work: impl FnMut(&Arc<LogState>) -> Result<T>) -> Result<T> {
        const ATTEMPTS: usize = 20;
        for _ in 0..ATTEMPTS {
            let state = self.state();
            match work(&state) {
                Err(Error::Storage { fault: Fault::NotFound, path, .. }) => {
                    let current = self.refresh()?;
                    if current.version == state.version || current.files().any(|file| path.ends_with(&*file.path)) {
                        fail!(Damaged, "the file {path} is missing");
                    }
                }
                result => return result,
            }
        }
        fail!(Stale, "files keep being vacuumed while they are read")
    }

    /// Begins to test the store's conditional PUT, so that the answer is there by the commit.
    pub fn start_probe(&self) {
        let mut probe = self.probe.get().lock();
        if let (Probe::Untested, Backend::Remote(connection)) = (&*probe, &self.store.backend) {
            self.meter().requests.add(1);
            *probe = Probe::Running(connection.start(|remote| remote.honours_conditions()));
        }
    }

    /// Refuses a folder in which no commit could be made.
    pub fn check_folder(&self) -> Result<()> {
        let mut probe = self.probe.get().lock();
        if let (Probe::Untested, Backend::Local(folder)) = (&*probe, &self.store.backend) {
            folder.check_commits()?;
            *probe = Probe::Passed;
        }
        Ok(())
    }

    /// Waits for the test of conditional PUT, and refuses an object store that fails it.
    pub(crate) fn check_conditional_put(&self) -> Result<()> {
        self.start_probe();
        let mut probe = self.probe.get().lock();
        if let Probe::Running(answer) = std::mem::replace(&mut *probe, Probe::Untested)
            && !answer.wait()?
        {
            fail!(
                Unsupported,
                "the store at {} ignores conditional PUT (If-None-Match), so concurrent commits could overwrite each other; ndlake will only read from it",
                self.store.location
            );
        }
        *probe = Probe::Passed;
        Ok(())
    }
}
