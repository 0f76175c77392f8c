//! An open Delta table: its store, its newest known state and its cache.

use std::sync::Arc;

use arc_swap::ArcSwap;
use ndlake_array::{Error, Fault, Result, fail};
use parking_lot::Mutex;

use super::cache::Cache;
use super::replay;
use super::state::LogState;
use crate::meter::Meter;
use crate::options::Options;
use crate::parallel::Pending;
use crate::process::PerProcess;
use crate::spill::map::SpillSpace;
use crate::store::backend::{Backend, Store};
use crate::store::linked::LinkedFiles;

/// What we know about whether the store honours put-if-absent.
#[derive(Default)]
enum Probe {
    #[default]
    Untested,
    Running(Pending<bool>),
    Passed,
}

pub(crate) struct DeltaTable {
    pub store: Arc<Store>,
    pub options: Options,
    pub links: LinkedFiles,
    pub(crate) cache: Cache,
    pub(crate) copies: PerProcess<Mutex<crate::spill::copies::Copies>>,
    /// Without a lock, so that a forked child can read it.
    state: ArcSwap<LogState>,
    probe: PerProcess<Mutex<Probe>>,
    /// Keeps the threads of one handle from racing each other for the next log entry.
    pub(crate) commit_lock: PerProcess<Mutex<()>>,
    /// The folder of a temporary lake, which goes with it.
    pub scratch: Option<tempfile::TempDir>,
}

impl DeltaTable {
    pub fn open(location: &str, options: Options) -> Result<Self> {
        DeltaTable::on(Arc::new(Store::connect(location, &options)?), options)
    }

    /// The same store, with nothing known or cached.
    pub fn reopened(&self) -> Result<Self> {
        DeltaTable::on(self.store.clone(), self.options.clone()).inspect(|table| table.store.early.forget(|_| true))
    }

    fn on(store: Arc<Store>, options: Options) -> Result<Self> {
        if let Backend::Local(folder) = &store.backend
            && folder.root.is_file()
        {
            return Err(store.not_a_lake("it is a file, and a lake is a folder"));
        }

        let cache = Cache::new(options.memory_budget / 8);
        let table = DeltaTable {
            links: LinkedFiles::new(&store.location, &options)?,
            scratch: None,
            store,
            options,
            cache,
            state: ArcSwap::from_pointee(LogState::empty()),
            probe: PerProcess::new(),
            copies: PerProcess::new(),
            commit_lock: PerProcess::new(),
        };
        if table.refresh()?.version < 0
            && let Backend::Local(folder) = &table.store.backend
            && let Some(name) = folder.stranger()
        {
            return Err(table
                .store
                .not_a_lake(&format!("the folder has no Delta log and holds other files, such as {name:?}")));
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

    /// For the maps of one job.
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
        let (state, id) =
            (Arc::new(state), |state: &LogState| state.metadata.as_ref().map(|metadata| metadata.id.clone()));
        self.state.rcu(|current| {
            if current.version >= 0 && id(&state) != id(current) {
                self.cache.clear();
            }
            let mut newer = if state.version >= current.version { &state } else { current }.clone();
            let checkpoint = state.checkpoint.max(current.checkpoint);
            if newer.checkpoint < checkpoint {
                Arc::make_mut(&mut newer).checkpoint = checkpoint;
            }
            newer
        });
    }

    pub fn refresh(&self) -> Result<Arc<LogState>> {
        if let Some(state) = replay::refresh(&self.store, &self.state())? {
            self.install(state);
        }
        Ok(self.state())
    }

    /// Runs `work` on the known state, and again on the current one if vacuum has deleted a file
    /// under it. A row means the same wherever it has moved.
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
