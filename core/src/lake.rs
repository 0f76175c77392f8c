//! Every call on a lake. Each hands over to its pipeline.

use crate::Workers;
use std::sync::Arc;

use ndlake_array::Result;

use crate::delta::features::Features;
use crate::delta::mark::Mark;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::version::{At, MAIN, Version};
use crate::maintain::compact::{self, CompactOptions, CompactReport};
use crate::maintain::expire::{self, ExpireOptions, ExpireReport};
use crate::maintain::usage::{self, LakeUsage};
use crate::maintain::vacuum::{self, VacuumOptions, VacuumReport};
use crate::maintain::verify::{self, VerifyReport};
use crate::metadata::attempt::Step;
use crate::metadata::names::{self, Ref, RefKind};
use crate::metadata::records;
use crate::meter::IoStats;
use crate::options::Options;
use crate::read::snapshot::{self, Snapshot};
use crate::read::tensor::Tensor;
use crate::write::merge::{self, Merged};
use crate::write::refs;
use crate::write::transaction::Transaction;

impl Tensor {
    /// The lake at the version at which this tensor is read.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.lake().at(self.version())
    }
}

impl Lake {
    /// Opens a folder or an `s3://`, `gs://` or `az://` URL. The first commit creates the lake.
    pub fn open(location: &str) -> Result<Lake> {
        Lake::open_with(location, Options::default())
    }

    /// [`Lake::open`] with options.
    pub fn open_with(location: &str, options: Options) -> Result<Lake> {
        options.check()?;
        Ok(Lake {
            table: Arc::new(DeltaTable::open(location, options, records::has_version)?),
            housekeeper: Arc::default(),
        })
    }

    /// A lake in `TMPDIR`, which is deleted with its last handle.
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

    /// The options that it was opened with.
    pub fn options(&self) -> &Options {
        &self.table.options
    }

    /// Whether a first commit has created the lake.
    pub fn exists(&self) -> bool {
        self.table.state().version >= 0
    }

    /// Catches up with other writers.
    pub fn refresh(&self) -> Result<()> {
        self.table.refresh().map(drop)
    }

    /// What this handle knows of the history, for [`Lake::continues`] in another process.
    pub fn mark(&self) -> String {
        serde_json::to_string(&Mark::of(&self.table)).unwrap_or_default()
    }

    /// Whether this is the lake that gave `mark`, and not one that was made anew or put back from an earlier backup.
    pub fn continues(&self, mark: &str) -> Result<bool> {
        match serde_json::from_str::<Mark>(mark) {
            Ok(mark) => mark.is_in(&self.table),
            Err(error) => ndlake_array::fail!(Invalid, "this is not the mark of a lake: {error}"),
        }
    }

    /// The work done through this handle so far.
    pub fn stats(&self) -> IoStats {
        self.table.meter().read()
    }

    /// Waits for the checkpoint that a commit may have started in the background. Dropping the
    /// last clone does too. No commit's durability depends on it.
    pub fn settle(&self) {
        self.housekeeper.wait();
    }

    /// Whether no clone, snapshot, tensor or transaction shares this handle, so that dropping it would settle.
    pub fn is_last_handle(&self) -> bool {
        Arc::strong_count(&self.housekeeper) == 1
    }

    /// What has failed since the last call without failing the call that caused it, such as a
    /// checkpoint, or the deletion of uncommitted files.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.table.store.warnings.get().lock())
    }

    /// The newest known version of `main`.
    pub fn head(&self) -> Result<Snapshot> {
        self.at(At::Head)
    }

    /// The lake at a version number, a tag, a branch or a time.
    pub fn at(&self, at: impl Into<At>) -> Result<Snapshot> {
        Snapshot::at(self, &at.into())
    }

    /// Every version of every branch, oldest first, with the stubs of expired ones.
    pub fn versions(&self) -> Result<Vec<Version>> {
        records::versions(&self.table, &*records::last_commit(&self.table)?)
    }

    /// A version and its ancestors, newest first.
    pub fn log(&self, at: impl Into<At>) -> Result<Vec<Version>> {
        let (head, number) = names::find(&self.table, &at.into())?;
        let all = records::versions(&self.table, &head)?;
        let ancestry = all[number as usize - 1].ancestry(&all);
        Ok(all.into_iter().rev().filter(|version| ancestry.contains(&version.number)).collect())
    }

    /// The kept versions on the line to `at` that created, changed or removed a tensor, oldest
    /// first, each with the tensor as it then was.
    pub fn history(&self, name: &str, at: impl Into<At>) -> Result<Vec<(Version, Option<Tensor>)>> {
        snapshot::history(self, name, &at.into())
    }

    /// The kept versions on the line to `at` that changed a tensor, or anything in a group, newest first.
    pub fn log_of(&self, name: &str, at: impl Into<At>) -> Result<Vec<Version>> {
        snapshot::log_of(self, name, &at.into())
    }

    /// Begins a transaction on `main`.
    pub fn begin(&self) -> Result<Transaction> {
        self.begin_on(MAIN)
    }

    /// Begins a transaction on a branch.
    pub fn begin_on(&self, branch: &str) -> Result<Transaction> {
        Transaction::begin(self, branch, None)
    }

    /// Begins a transaction on a branch as it was at `version`, for changes that were computed
    /// from that version. What others have changed since then conflicts as if they were concurrent.
    pub fn begin_from(&self, branch: &str, version: u64) -> Result<Transaction> {
        Transaction::begin(self, branch, Some(version))
    }

    /// All branches, then all tags, each sorted by name.
    pub fn refs(&self) -> Result<Vec<Ref>> {
        names::with_names(&self.table, |head| names::refs(&self.table, &head))
    }

    /// Names a version with a new tag or branch, and returns its number.
    pub fn create_ref(&self, kind: RefKind, name: &str, at: impl Into<At>) -> Result<u64> {
        refs::create_ref(self, kind, name, at.into())
    }

    /// Points a tag at a version in one commit, whether or not the tag exists, and returns its number.
    pub fn move_tag(&self, name: &str, at: impl Into<At>) -> Result<u64> {
        refs::move_tag(self, name, at.into())
    }

    /// Deletes a tag or a branch other than `main`. Its versions stay until they are expired.
    pub fn delete_ref(&self, kind: RefKind, name: &str) -> Result<()> {
        refs::delete_ref(self, kind, name)
    }

    /// Makes a new version on `branch` in which everything is as it was at `at`.
    pub fn restore(&self, at: impl Into<At>, branch: &str, message: &str) -> Result<Version> {
        self.restore_only("", at, branch, message)
    }

    /// [`Lake::restore`] for one tensor, or for one group with all that is below it.
    pub fn restore_only(&self, name: &str, at: impl Into<At>, branch: &str, message: &str) -> Result<Version> {
        merge::restore(self, name, at.into(), branch, message)
    }

    /// Brings the changes of `source` into `branch`. It fails with [`Error::Conflict`](crate::Error::Conflict)
    /// if both changed a chunk differently since their common ancestor.
    pub fn merge(&self, source: impl Into<At>, branch: &str, message: &str) -> Result<Merged> {
        merge::merge(self, source.into(), branch, message)
    }

    /// Counts the live files.
    pub fn usage(&self) -> Result<LakeUsage> {
        usage::of_lake(self)
    }

    /// The features that it uses, and those that it could.
    pub fn features(&self) -> Result<Features> {
        records::last_commit(&self.table).map(|_| Features::of(&self.table.state()))
    }

    /// Lets writers use every feature of this release, and returns those that are new to the lake.
    /// Once one of them is used, the releases that lack it refuse the lake. It changes no version.
    pub fn upgrade(&self) -> Result<Vec<String>> {
        change(self, "UPGRADE", |attempt| {
            let gained = Features::of(&attempt.state).available;
            attempt.allows.extend(gained.clone());
            Ok(if gained.is_empty() { Step::Skip(gained) } else { Step::Commit(gained) })
        })
    }

    /// Merges small files, makes the head of `main` whole, and re-encodes older states as backward
    /// deltas. It commits in steps, is safe to interrupt, and changes no version.
    pub fn compact(&self, options: &CompactOptions) -> Result<CompactReport> {
        compact::compact(self, options, None)
    }

    /// [`Lake::compact`] in which other processes rewrite the data files, and one commit replaces them all.
    pub fn compact_on(&self, workers: &dyn Workers, options: &CompactOptions) -> Result<CompactReport> {
        compact::compact(self, options, Some(workers))
    }

    /// Does one task of [`Lake::compact_on`], which must come from the same release. It may be done more than once.
    pub fn run_compaction_task(&self, task: &[u8]) -> Result<Vec<u8>> {
        crate::maintain::tasks::run_task(self, task)
    }

    /// Points the links under the prefix `from` to `to`, in every version, and returns how many chunks that concerns.
    /// Each file must be there, with its size and, unless it `is_copy`, its time or ETag.
    pub fn relink(&self, from: &str, to: &str, is_copy: bool) -> Result<u64> {
        compact::relink(self, from, to, is_copy)
    }

    /// Refuses a file or folder on disk into which any tensor of any version links. Call it before replacing one.
    pub fn check_not_linked_to(&self, path: &std::path::Path) -> Result<()> {
        crate::read::linked::check_not_linked_to(&self.table, path)
    }

    /// Drops old versions, and re-bases the rows that depended on theirs. Their cells are
    /// physically gone after the next [`vacuum`](Lake::vacuum).
    pub fn expire(&self, options: &ExpireOptions) -> Result<ExpireReport> {
        expire::expire(self, options)
    }

    /// Deletes the files that compaction and expiry replaced, and those of writers that crashed.
    pub fn vacuum(&self, options: &VacuumOptions) -> Result<VacuumReport> {
        vacuum::vacuum(self, options)
    }

    /// Checks every kept version's references, chains, links, checksums, hashes and statistics, and that
    /// other Delta and Parquet readers see the same files and rows. It trusts no cache.
    pub fn verify(&self) -> Result<VerifyReport> {
        verify::verify(self)
    }
}
