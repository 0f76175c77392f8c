//! An open Delta table: its store, its newest known state and its cache.

use std::any::Any;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::cache::{Cache, Key};
use super::file::LiveFile;
use super::log::{LogState, replay};
use super::parquet_file::ParquetFile;
use super::store::{Backend, Store};
use crate::meter::Meter;
use crate::parallel::{self, Pending};
use crate::{Error, Fault, Options, Result, fail};

/// What we know about whether the store honours put-if-absent.
enum Probe {
    Untested,
    Running(Pending<bool>),
    Passed,
}

pub(crate) struct Table {
    pub store: Arc<Store>,
    pub options: Options,
    pub(super) cache: Cache,
    state: Mutex<Arc<LogState>>,
    probe: Mutex<Probe>,
    /// Keeps the threads of one handle from racing each other for the next log entry.
    pub(crate) commit_lock: Mutex<()>,
}

impl Table {
    pub fn open(location: &str, options: Options) -> Result<Self> {
        Table::on(Arc::new(Store::connect(location, &options)?), options)
    }

    /// The same store, with nothing known or cached.
    pub fn reopened(&self) -> Result<Self> {
        Table::on(self.store.clone(), self.options.clone())
    }

    fn on(store: Arc<Store>, options: Options) -> Result<Self> {
        if let Backend::Local(folder) = &store.backend
            && folder.root.is_file()
        {
            return Err(store.not_a_lake("it is a file, and a lake is a folder"));
        }
        let probe = Mutex::new(if store.is_remote() { Probe::Untested } else { Probe::Passed });
        let cache = Cache::new(options.memory_budget / 8);
        let table = Table {
            store,
            options,
            cache,
            state: Mutex::new(Arc::new(LogState::empty())),
            probe,
            commit_lock: Mutex::new(()),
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

    pub fn chain_factor(&self) -> f64 {
        self.state().chain_factor_or(self.options.chain_factor)
    }

    pub fn state(&self) -> Arc<LogState> {
        self.state.lock().clone()
    }

    /// Adopts `state` unless a newer one is known.
    pub fn install(&self, mut state: LogState) {
        let mut current = self.state.lock();
        if state.metadata.as_ref().map(|metadata| &metadata.id)
            != current.metadata.as_ref().map(|metadata| &metadata.id)
            && current.version >= 0
        {
            self.cache.clear();
        }
        state.checkpoint = state.checkpoint.max(current.checkpoint);
        if state.version >= current.version {
            *current = Arc::new(state);
        } else if state.checkpoint > current.checkpoint {
            Arc::make_mut(&mut current).checkpoint = state.checkpoint;
        }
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

    /// Fetches the tails of the files that are not cached, all at once, and gives each to `open`,
    /// which returns its size in memory and the opened file.
    pub(super) fn open_files<T: Any + Send + Sync>(
        &self,
        files: &[&Arc<LiveFile>],
        open: impl Fn(&Arc<LiveFile>, Bytes) -> Result<(usize, T)> + Sync,
    ) -> Result<Vec<Result<Arc<T>>>> {
        let cached = |file: &LiveFile| {
            self.cache.get::<T>(&Key::File(file.path.clone())).filter(|_| file.check_intact().is_ok())
        };
        let start = |file: &LiveFile| {
            self.store
                .read(&file.path, Some(file.tail().map_or_else(|| ParquetFile::likely_footer(file), |tail| tail.range)))
        };
        let known: Vec<Option<Arc<T>>> = files.iter().map(|file| cached(file)).collect();
        let missing = files.iter().zip(&known).filter(|(_, known)| known.is_none());
        let reads: Vec<_> =
            missing.map(|(file, _)| (*file, Mutex::new(self.store.is_remote().then(|| start(file))))).collect();
        let finish = |file: &Arc<LiveFile>, read: Option<Pending<Bytes>>| {
            file.check_intact()?;
            let bytes = read.unwrap_or_else(|| start(file)).wait()?;
            let (size, opened) = open(file, file.tail().map_or(Ok(bytes.clone()), |tail| tail.verify(bytes))?)?;
            let opened = Arc::new(opened);
            self.cache.put(Key::File(file.path.clone()), opened.clone(), size);
            Ok(opened)
        };
        let fresh = parallel::map(reads.len(), |index| {
            let (file, read) = &reads[index];
            Ok(finish(file, read.lock().take()).map_err(|error: Error| error.about(&file.path)))
        })?;
        let mut fresh = fresh.into_iter();
        Ok(known.into_iter().filter_map(|known| known.map(Ok).or_else(|| fresh.next())).collect())
    }

    /// Begins to test the store's conditional PUT, so that the answer is there by the commit.
    pub fn start_probe(&self) {
        let mut probe = self.probe.lock();
        if let (Probe::Untested, Backend::Remote(remote)) = (&*probe, &self.store.backend) {
            self.meter().requests.add(1);
            *probe = Probe::Running(remote.honours_conditions());
        }
    }

    pub(super) fn check_conditional_put(&self) -> Result<()> {
        self.start_probe();
        let mut probe = self.probe.lock();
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
