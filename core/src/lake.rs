//! The methods of [`Lake`]. Most hand over to a module of `read`, `write` or `maintain`.

use std::collections::BTreeMap;
use std::sync::Arc;

use ndlake_array::Result;

use crate::delta::features::Features;
use crate::delta::mark::Mark;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::ids::VersionNumber;
use crate::history::version::{At, MAIN, Version};
use crate::maintain::compact::{self, CompactOptions, CompactReport};
use crate::maintain::expire::{self, ExpireOptions, ExpireReport};
use crate::maintain::retention::{self, Retention};
use crate::maintain::routine::{self, MaintainOptions, MaintainReport};
use crate::maintain::tasks::{self, Workers};
use crate::maintain::usage::{self, LakeUsage, VersionCounts};
use crate::maintain::vacuum::{self, VacuumOptions, VacuumReport};
use crate::maintain::verify::{self, VerifyReport};
use crate::metadata::attempt::Step;
use crate::metadata::names::{self, Ref, RefKind};
use crate::metadata::{ancestry, records};
use crate::meter::IoStats;
use crate::options::Options;
use crate::read::history;
use crate::read::snapshot::Snapshot;
use crate::read::tensor::Tensor;
use crate::write::merge::{self, Merged, Replay};
use crate::write::refs;
use crate::write::transaction::Transaction;

impl Tensor {
    /// A snapshot of the whole lake at the version that this tensor belongs to.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.lake().at(self.version())
    }
}

impl Lake {
    /// Opens the lake in a folder, or at an `s3://`, `gs://` or `az://` URL. The lake need not exist yet: the first
    /// commit creates it.
    pub fn open(location: &str) -> Result<Lake> {
        Lake::open_with(location, Options::default())
    }

    /// Like [`Lake::open`], with options such as credentials and the memory budget.
    pub fn open_with(location: &str, options: Options) -> Result<Lake> {
        options.check()?;
        Ok(Lake {
            table: Arc::new(DeltaTable::open(location, options, records::has_version)?),
            housekeeper: Arc::default(),
        })
    }

    /// Opens a new lake in a temporary folder (under `TMPDIR`), which is deleted when the last handle is dropped.
    pub fn temporary(options: Options) -> Result<Lake> {
        options.check()?;
        let folder = tempfile::tempdir().map_err(|error| ndlake_array::Error::io(std::env::temp_dir(), &error))?;
        let options = Options { object_store: None, ..options };
        let mut table = DeltaTable::open(&folder.path().to_string_lossy(), options, records::has_version)?;
        table.scratch = Some(folder);
        Ok(Lake { table: Arc::new(table), housekeeper: Arc::default() })
    }

    /// The path or URL that was opened.
    pub fn location(&self) -> &str {
        &self.table.store.location
    }

    /// The options that the lake was opened with.
    pub fn options(&self) -> &Options {
        &self.table.options
    }

    /// Whether a first commit has created the lake.
    pub fn exists(&self) -> bool {
        self.table.state().version >= 0
    }

    /// Reads the commits that other writers have made, so that this handle sees them.
    pub fn refresh(&self) -> Result<()> {
        self.table.refresh().map(drop)
    }

    /// A token that identifies the lake and the history that this handle has seen. Give it to [`Lake::continues`]
    /// later, or in another process.
    pub fn mark(&self) -> String {
        serde_json::to_string(&Mark::of(&self.table)).unwrap_or_default()
    }

    /// Whether this lake has the history for which [`Lake::mark`] gave `mark`. It does not if the lake has since been
    /// created anew, or put back from an earlier backup.
    pub fn continues(&self, mark: &str) -> Result<bool> {
        match serde_json::from_str::<Mark>(mark) {
            Ok(mark) => mark.is_in(&self.table),
            Err(error) => ndlake_array::fail!(Invalid, "this is not the mark of a lake: {error}"),
        }
    }

    /// Counts of the requests, bytes and chunks that this handle and its clones have handled so far.
    pub fn stats(&self) -> IoStats {
        self.table.meter().read()
    }

    /// Waits for the checkpoint of the Delta log that a commit may have started in the background. Dropping the last
    /// handle waits too. A commit is durable without it.
    pub fn settle(&self) {
        self.housekeeper.wait();
    }

    /// Whether no clone, snapshot, tensor or transaction shares this handle, so that dropping it would wait as
    /// [`Lake::settle`] does.
    pub fn is_last_handle(&self) -> bool {
        Arc::strong_count(&self.housekeeper) == 1
    }

    /// Returns and forgets the failures that did not fail a call, such as that of a checkpoint or of deleting
    /// uncommitted files.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.table.store.warnings.get().lock())
    }

    /// A snapshot of the newest version of the branch `main` that this handle has seen. Call [`Lake::refresh`] first to
    /// see other writers' commits.
    pub fn head(&self) -> Result<Snapshot> {
        self.at(At::Head)
    }

    /// A snapshot of the lake at a version number, a tag, a branch or a time. See [`At`].
    pub fn at(&self, at: impl Into<At>) -> Result<Snapshot> {
        Snapshot::at(self, &at.into())
    }

    /// Every version of every branch, oldest first. Expired versions are listed too, though they can no longer be read.
    pub fn versions(&self) -> Result<Vec<Version>> {
        records::versions_after(&self.table, &*records::last_commit(&self.table)?, VersionNumber::NONE)
    }

    /// How many versions there are. It reads none of them.
    pub fn count_versions(&self) -> Result<VersionCounts> {
        let head = records::last_commit(&self.table)?;
        let expired = head.expired.iter().map(|span| span.last.0 + 1 - span.first.0).sum();
        Ok(VersionCounts { all: head.latest.0, expired })
    }

    /// The version `at`, even if it has expired.
    pub fn version(&self, at: impl Into<At>) -> Result<Version> {
        let (head, number) = names::find(&self.table, &at.into())?;
        records::version(&self.table, &head, number)
    }

    /// The version `at` and all its ancestors, newest first.
    pub fn log(&self, at: impl Into<At>) -> Result<Vec<Version>> {
        self.recent(at, usize::MAX)
    }

    /// The first `count` versions of [`Lake::log`]. It does not read the others.
    pub fn recent(&self, at: impl Into<At>, count: usize) -> Result<Vec<Version>> {
        let (head, number) = names::find(&self.table, &at.into())?;
        ancestry::newest(&self.table, &head, number, count)
    }

    /// The numbers above `after` of the version `at` and its ancestors by first parents, oldest first. Expired versions
    /// are left out.
    pub fn line_since(&self, after: u64, at: impl Into<At>) -> Result<Vec<u64>> {
        let (head, number) = names::find(&self.table, &at.into())?;
        let graph = ancestry::graph(&self.table, &head)?;
        let line = graph.line(number).take_while(|version| version.0 > after);
        let mut numbers = Vec::from_iter(line.filter(|&version| !head.is_expired(version)).map(u64::from));
        numbers.reverse();
        Ok(numbers)
    }

    /// The history of the tensor `name` up to `at`, oldest first: each version that created, changed or removed it,
    /// with the tensor as it then was, or `None` where it was removed. Expired versions are left out.
    pub fn history(&self, name: &str, at: impl Into<At>) -> Result<Vec<(Version, Option<Tensor>)>> {
        history::history(self, name, &at.into())
    }

    /// The versions up to `at` that changed the tensor `name`, or anything in the group `name`, newest first. Expired
    /// versions are left out.
    pub fn log_of(&self, name: &str, at: impl Into<At>) -> Result<Vec<Version>> {
        self.recent_of(name, at, usize::MAX)
    }

    /// The first `count` versions of [`Lake::log_of`]. It reads no further back than the last of them.
    pub fn recent_of(&self, name: &str, at: impl Into<At>, count: usize) -> Result<Vec<Version>> {
        history::log_of(self, name, &at.into(), count)
    }

    /// Begins a transaction on the newest version of the branch `main`.
    pub fn begin(&self) -> Result<Transaction> {
        self.begin_on(MAIN)
    }

    /// Begins a transaction on the newest version of a branch.
    pub fn begin_on(&self, branch: &str) -> Result<Transaction> {
        Transaction::begin(self, branch, None)
    }

    /// Begins a transaction on a branch as it was at `version`, for changes that were computed from that version. The
    /// commit treats everything committed since then as concurrent, and so may conflict with it.
    pub fn begin_from(&self, branch: &str, version: u64) -> Result<Transaction> {
        Transaction::begin(self, branch, Some(VersionNumber(version)))
    }

    /// All branches, then all tags, each sorted by name.
    pub fn refs(&self) -> Result<Vec<Ref>> {
        names::with_names(&self.table, |head| names::refs(&self.table, &head))
    }

    /// Creates a tag or a branch at the version `at`, and returns that version's number. It fails if a tag or a branch
    /// already has the name.
    pub fn create_ref(&self, kind: RefKind, name: &str, at: impl Into<At>) -> Result<u64> {
        refs::create_ref(self, kind, name, at.into(), "").map(u64::from)
    }

    /// Creates a tag with a message of at most 4 KiB at the version `at`, and returns that version's number. With
    /// `replaces`, a tag that has the name is moved there, and loses its own message.
    pub fn tag(&self, name: &str, at: impl Into<At>, message: &str, replaces: bool) -> Result<u64> {
        let number = if replaces {
            refs::move_tag(self, name, at.into(), message)
        } else {
            refs::create_ref(self, RefKind::Tag, name, at.into(), message)
        };
        number.map(u64::from)
    }

    /// Points a tag at the version `at`, and returns that version's number. It creates the tag if there is none.
    pub fn move_tag(&self, name: &str, at: impl Into<At>) -> Result<u64> {
        self.tag(name, at, "", true)
    }

    /// Deletes a tag or a branch other than `main`. Its versions stay until they are expired.
    pub fn delete_ref(&self, kind: RefKind, name: &str) -> Result<()> {
        refs::delete_ref(self, kind, name)
    }

    /// Makes a new version on `branch` in which everything is as it was at `at`. The versions in between stay in the
    /// history, and no cell is copied.
    pub fn restore(&self, at: impl Into<At>, branch: &str, message: &str) -> Result<Version> {
        self.restore_only("", at, branch, message)
    }

    /// Like [`Lake::restore`], for only the tensor `name`, or the group `name` with all that is below it.
    pub fn restore_only(&self, name: &str, at: impl Into<At>, branch: &str, message: &str) -> Result<Version> {
        merge::restore(self, name, at.into(), branch, message)
    }

    /// Brings the changes of `source`, usually another branch, into `branch`.
    ///
    /// It fails with [`Error::Conflict`](crate::Error::Conflict) if both changed a cell differently since their common
    /// ancestor, or if a change of one depends on something that the other has changed.
    pub fn merge(&self, source: impl Into<At>, branch: &str, message: &str) -> Result<Merged> {
        merge::merge(self, source.into(), branch, message)
    }

    /// Makes a new version on `branch` that undoes what the version `at` changed, and keeps all later changes. For a merge,
    /// that is what it brought to its first parent. It conflicts as [`Lake::merge`] does.
    pub fn revert(&self, at: impl Into<At>, branch: &str, message: &str) -> Result<Version> {
        merge::replay(self, Replay::Revert, at.into(), branch, message)
    }

    /// Makes a new version on `branch` with what the version `at` changed, without the changes that came before it. It
    /// conflicts as [`Lake::merge`] does.
    pub fn cherry_pick(&self, at: impl Into<At>, branch: &str, message: &str) -> Result<Version> {
        merge::replay(self, Replay::CherryPick, at.into(), branch, message)
    }

    /// Reports how much storage the lake's live files take.
    pub fn usage(&self) -> Result<LakeUsage> {
        usage::of_lake(self)
    }

    /// The optional features of the format that the lake uses, and those that it could use.
    pub fn features(&self) -> Result<Features> {
        records::last_commit(&self.table)?;
        Ok(Features::of(&self.table.state()))
    }

    /// Lets writers use every feature of this release, and returns the names of those that are new to the lake. Once a
    /// writer has used one, older releases that lack it refuse the lake. It changes no version.
    pub fn upgrade(&self) -> Result<Vec<String>> {
        change(self, "UPGRADE", |attempt| {
            let gained = Features::of(&attempt.state).available;
            attempt.allows.extend(gained.clone());
            Ok(if gained.is_empty() { Step::Skip(gained) } else { Step::Commit(gained) })
        })
    }

    /// The rules by which [`Lake::maintain`] expires, by the name of a tensor or a group. The empty name is for whole
    /// versions.
    pub fn retention(&self) -> Result<BTreeMap<String, Retention>> {
        records::last_commit(&self.table)?;
        retention::stored_rules(&self.table.state())
    }

    /// Stores one of the rules of [`Lake::retention`] in the lake, or with `None` removes it. It expires nothing yet.
    pub fn set_retention(&self, name: &str, rule: Option<Retention>) -> Result<()> {
        retention::set_rule(self, name, rule)
    }

    /// Does whatever is due: expires by the lake's [retention](Lake::retention), if it has any, then compacts and vacuums.
    pub fn maintain(&self, options: &MaintainOptions) -> Result<MaintainReport> {
        routine::maintain(self, options)
    }

    /// Reorganises what has changed since the last run: merges small files, stores the newest chunks of `main` whole, and
    /// re-encodes older ones as deltas against newer ones. A large file is not rewritten for the sake of a few chunks,
    /// which then stay one small delta away from a row in it.
    ///
    /// It commits in steps, is safe to interrupt, and changes no version. The files that it replaces stay until
    /// [`vacuum`](Lake::vacuum) deletes them.
    pub fn compact(&self, options: &CompactOptions) -> Result<CompactReport> {
        compact::compact(self, options, None)
    }

    /// Like [`Lake::compact`], but `workers` has other processes rewrite the data files, and one commit replaces them
    /// all.
    pub fn compact_on(&self, workers: &dyn Workers, options: &CompactOptions) -> Result<CompactReport> {
        compact::compact(self, options, Some(workers))
    }

    /// Runs one task of [`Lake::compact_on`] in a worker, and returns the result to send back. The task must come from
    /// the same release of ndlake. Running it more than once is safe.
    pub fn run_compaction_task(&self, task: &[u8]) -> Result<Vec<u8>> {
        tasks::run_task(self, task)
    }

    /// Updates the links to outside files after those files have moved from the prefix `from` to the prefix `to`. It
    /// applies to every version, and returns the number of chunks concerned.
    ///
    /// Each file must be at its new place with the same size. Unless `is_copy` is true, it must also have the same
    /// modification time or ETag.
    pub fn relink(&self, from: &str, to: &str, is_copy: bool) -> Result<u64> {
        compact::relink(self, from, to, is_copy)
    }

    /// Fails if a tensor of any version links to cells in this file or folder on disk. Call it before you replace or
    /// delete one.
    pub fn check_not_linked_to(&self, path: &std::path::Path) -> Result<()> {
        crate::read::linked::check_not_linked_to(&self.table, path)
    }

    /// Drops old versions, or one tensor or group in them, which then can no longer be read. Deltas that depended on their rows are re-encoded. The
    /// dropped cells are physically gone after the next [`vacuum`](Lake::vacuum).
    pub fn expire(&self, options: &ExpireOptions) -> Result<ExpireReport> {
        expire::expire(self, options)
    }

    /// Deletes the files that compaction and expiry replaced, and those of writers that crashed.
    pub fn vacuum(&self, options: &VacuumOptions) -> Result<VacuumReport> {
        vacuum::vacuum(self, options)
    }

    /// Checks the lake for damage, without trusting any cache.
    ///
    /// It checks the references, delta chains, links, checksums, hashes and statistics of every version that has not
    /// expired, and that other Delta and Parquet readers see the same files and rows.
    pub fn verify(&self) -> Result<VerifyReport> {
        verify::verify(self)
    }
}
