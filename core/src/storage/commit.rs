//! Committing: compare-and-swap on the next Delta log entry, with a truthful answer.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::file::{LiveFile, begun_at};
use super::log::actions::{self, Action, Add, Remove, Txn};
use super::log::{self, LogState, replay};
use super::meta_file;
use super::records::{LATEST_TXN, SEQUENCE_TXN};
use super::row::{new_write_id, random_bits};
use super::store::Put;
use super::table::Table;
use crate::codec::checksum;
use crate::history::{Commit, PageWriter, Record};
use crate::parallel::{Pending, check_interrupt, with_interrupt};
use crate::{Error, Fault, Result, fail};

const GIVE_UP_AFTER: Duration = Duration::from_secs(600);
const PUT_ATTEMPTS: u32 = 4;
/// With `delta.setTransactionRetentionDuration` set, engines drop the `txn` ids that are undated or old.
const END_OF_9999: i64 = 253_402_300_799_000;

/// One try at a commit, on top of `state`.
pub(crate) struct Attempt {
    pub state: Arc<LogState>,
    /// A copy of the newest commit row, to be changed.
    pub head: Commit,
    pub pages: PageWriter,
    pub files: FileChanges,
    /// Data files that must be durable before the log names them.
    pub uploads: Vec<Pending<()>>,
}

#[derive(Default)]
pub(crate) struct FileChanges {
    pub add: Vec<Arc<LiveFile>>,
    pub remove: Vec<Arc<LiveFile>>,
}

impl FileChanges {
    /// Refuses what a vacuum may have deleted, and what someone else has rewritten already.
    fn check(&self, state: &LogState, head: &Commit) -> Result<()> {
        if self.add.iter().any(|file| begun_at(&file.path).is_none_or(|begun| begun < head.vacuum_cutoff)) {
            fail!(Stale, "a vacuum ran with a grace period shorter than this write, and may have deleted its files");
        }
        if self.remove.is_empty() {
            return Ok(());
        }
        let intact = state.live_among(&self.remove).into_iter().filter(|file| file.check_intact().is_ok());
        let live: HashSet<_> = intact.map(|file| &file.path).collect();
        if !self.remove.iter().all(|file| live.contains(&file.path)) {
            fail!(Stale, "another maintenance job rewrote the same files");
        }
        Ok(())
    }

    /// Files that replace others hold the same cells, so they are no data change for Delta.
    fn actions(&self) -> Vec<Action> {
        let (data_change, now) = (self.remove.is_empty(), chrono::Utc::now().timestamp_millis());
        let add = self.add.iter().map(|file| Action {
            add: Some(Arc::new(Add { data_change, ..(*file.add).clone() })),
            ..Action::default()
        });
        let remove = self.remove.iter().map(|file| Remove {
            path: file.add.path.clone(),
            deletion_timestamp: Some(now),
            data_change,
        });
        add.chain(remove.map(|remove| Action { remove: Some(Arc::new(remove)), ..Action::default() })).collect()
    }
}

/// What `build` decided.
pub(crate) enum Step<T> {
    Commit(T),
    /// There is nothing to do.
    Skip(T),
}

fn unknown(error: Error) -> Error {
    if matches!(error, Error::OutcomeUnknown(_)) { error } else { Error::OutcomeUnknown(error.to_string()) }
}

pub(crate) fn back_off(attempt: u32, unit: Duration) {
    std::thread::sleep(unit.mul_f64(f64::from(1 << attempt.min(5)) * (random_bits() % 1000) as f64 / 1000.0));
}

fn insisting<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    (1..PUT_ATTEMPTS).fold(call(), |result, _| result.or_else(|_| call()))
}

impl Table {
    /// Commits what `build` makes of the newest state, and builds again after each lost race.
    /// After any error but [`Error::OutcomeUnknown`], the commit has not landed and never will.
    pub fn commit<T>(&self, operation: &str, mut build: impl FnMut(&mut Attempt) -> Result<Step<T>>) -> Result<T> {
        let started = Instant::now();
        for round in 0.. {
            check_interrupt()?;
            let (guard, began) = (self.commit_lock.lock(), Instant::now());
            let (state, head) = self.head()?;
            state.check_writable()?;
            let pages = PageWriter { slot: head.latest, write_id: new_write_id(), records: Vec::new() };
            let mut attempt =
                Attempt { state, head: (*head).clone(), pages, files: FileChanges::default(), uploads: Vec::new() };
            let value = match build(&mut attempt)? {
                Step::Commit(value) => value,
                Step::Skip(value) => return Ok(value),
            };
            attempt.files.check(&attempt.state, &head)?;
            if self.try_commit(operation, attempt)? {
                return Ok(value);
            }
            drop(guard);
            if started.elapsed() > GIVE_UP_AFTER {
                break;
            }
            if round > 0 {
                back_off(round, began.elapsed().min(Duration::from_millis(300)));
            }
            self.refresh()?;
        }
        fail!(Stale, "other writers kept committing first for {} minutes", GIVE_UP_AFTER.as_secs() / 60)
    }

    fn try_commit(&self, operation: &str, attempt: Attempt) -> Result<bool> {
        let Attempt { state, mut head, pages, mut files, mut uploads } = attempt;
        head.sequence += 1;
        let (sequence, latest, cutoff, write_id) = (head.sequence, head.latest, head.vacuum_cutoff, pages.write_id);
        let own = Record { commit: Some(Arc::new(head)), ..Record::new(pages.key(-(sequence as i64))) };
        let mut records: Vec<Arc<Record>> = pages.records.into_iter().chain([own]).map(meta_file::sealed).collect();
        records.sort_by_key(|record| record.key());
        let mut written = Vec::new();
        let outcome = (|| {
            for run in meta_file::runs(&records, meta_file::FILE_WEIGHT) {
                let (file, bytes) = meta_file::encode(run, cutoff)?;
                written.push(file.path.to_string());
                uploads.push(self.store.put(&file.path, bytes, Put::Fresh));
                files.add.push(file);
            }
            uploads.into_iter().try_for_each(Pending::wait)?;
            let mut actions =
                if state.version < 0 { LogState::creation(self.options.chain_factor)?.to_vec() } else { Vec::new() };
            actions.extend(files.actions());
            for (id, number) in [(SEQUENCE_TXN, sequence), (LATEST_TXN, latest)] {
                actions.push(Action {
                    txn: Some(Txn { app_id: id.to_owned(), version: number as i64, last_updated: Some(END_OF_9999) }),
                    ..Action::default()
                });
            }
            self.append(operation, &state, actions, || match self.find_commit(sequence, latest)? {
                Some(record) => Ok(record.write_id == write_id),
                None if self.head()?.1.sequence < sequence + KEPT_COMMITS => Ok(false),
                None => fail!(Stale, "its commit row may have been cleaned up"),
            })
        })();
        match &outcome {
            Ok(true) => records.iter().for_each(|record| self.remember(record)),
            Err(Error::OutcomeUnknown(_)) => {}
            _ => self.store.discard(written),
        }
        outcome
    }

    /// Swaps files for others with the same rows, as any engine's OPTIMIZE may. It makes no commit
    /// row, so it disturbs nobody's plans. False if it lost a race.
    pub fn swap_files(&self, files: &FileChanges) -> Result<bool> {
        let _guard = self.commit_lock.lock();
        let (state, head) = self.head()?;
        state.check_writable().and_then(|()| files.check(&state, &head))?;
        self.append("OPTIMIZE", &state, files.actions(), || self.state().knows_any(&files.add))
    }

    /// Writes the entry after `state`; false if someone else did first. `is_visible` says whether
    /// the current state shows this commit.
    fn append(
        &self,
        operation: &str,
        state: &LogState,
        actions: Vec<Action>,
        is_visible: impl Fn() -> Result<bool>,
    ) -> Result<bool> {
        self.check_conditional_put()?;
        let (version, entry) = (state.version + 1, Bytes::from(actions::to_entry(operation, &actions)?));
        let mut next = state.clone();
        next.apply(version, actions)?;
        next.entry_digest = Some(checksum(&entry));
        // From here on the caller must learn what happened, so nothing interrupts.
        with_interrupt(
            || false,
            || {
                let (is_ours, is_certain) = self.put_entry(&log::entry_path(version), &entry)?;
                if is_certain && !is_ours {
                    return Ok(false);
                }
                if insisting(|| replay::is_overtaken(&self.store, version)).map_err(unknown)? {
                    return insisting(|| self.refresh().and_then(|_| is_visible())).map_err(unknown);
                }
                if is_ours {
                    self.install(next);
                }
                Ok(is_ours)
            },
        )
    }

    /// Whether the entry at `path` is now ours, and whether no earlier PUT of ours can have landed
    /// unseen. A PUT can take effect and still fail, so the entry itself has the last word.
    fn put_entry(&self, path: &str, entry: &Bytes) -> Result<(bool, bool)> {
        let mut doubt: Option<Error> = None;
        for attempt in 0..PUT_ATTEMPTS {
            match self.store.put(path, entry.clone(), Put::Create).wait() {
                Ok(()) => return Ok((true, doubt.is_none())),
                Err(error) if error.is(Fault::AlreadyExists) => {}
                Err(error) if doubt.is_none() && !(self.store.is_remote() && error.is(Fault::Other)) => {
                    return Err(error);
                }
                Err(error) => doubt = Some(error),
            }
            match self.store.read_if_present(path) {
                Ok(Some(found)) => return Ok((found == entry, doubt.is_none())),
                Ok(None) => back_off(attempt, Duration::from_millis(50)),
                Err(error) => doubt = Some(error),
            }
        }
        Err(Error::OutcomeUnknown(
            doubt.map_or_else(|| format!("{path} is taken but cannot be read"), |error| error.to_string()),
        ))
    }
}

/// Compaction keeps this many of the newest commit rows, for writers that need to find their own.
pub(crate) const KEPT_COMMITS: u64 = 4096;
