//! The native `Lake`: opening, history, tags and branches, and maintenance. A report is returned as JSON text.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ndlake_core::{
    At, CompactOptions, Error, ExpireOptions, MaintainOptions, Options, RefKind, Result, Retention, VacuumOptions,
};
use pyo3::prelude::*;

use crate::call::{committing, committing_json, json, released, settle};
use crate::convert::When;
use crate::credentials::Callback;
use crate::snapshot::Snapshot;
use crate::sql::{Query, Request};
use crate::transaction::Transaction;

#[pyclass(frozen)]
pub struct Lake {
    pub lake: ndlake_core::Lake,
    /// The temporary SQL views, which all queries through this handle share.
    views: ndlake_datafusion::Views,
}

impl Drop for Lake {
    fn drop(&mut self) {
        settle(&self.lake)
    }
}

/// The workers among which a compaction is shared, such as those of Spark.
struct Cluster {
    count: usize,
    /// A Python function that takes a list of tasks, runs them on the workers, and returns their results.
    run: Py<PyAny>,
    /// The first exception from `run`. It is raised again in place of the error that stands for it in the library.
    raised: OnceLock<PyErr>,
}

impl ndlake_core::Workers for Cluster {
    fn count(&self) -> usize {
        self.count
    }

    fn run(&self, tasks: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        Python::attach(|py| self.run.call1(py, (tasks,))?.extract(py))
            .map_err(|error| Error::Invalid(self.raised.get_or_init(|| error).to_string()))
    }
}

fn ref_kind(is_tag: bool) -> RefKind {
    if is_tag { RefKind::Tag } else { RefKind::Branch }
}

fn duration(seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| Error::Invalid(format!("{seconds} seconds is not a length of time")))
}

#[pymethods]
impl Lake {
    /// Opens a lake, or a temporary one if there is no `location`. Each item of `allow_links` is a prefix under which
    /// linked files may be read, with the storage settings for it if it has its own. `access` is the lake's own storage
    /// settings, and a function for its credentials if it has one.
    #[new]
    fn new(
        py: Python<'_>,
        location: Option<&str>,
        access: (BTreeMap<String, String>, Option<Py<PyAny>>),
        memory_budget: Option<usize>,
        chain_factor: Option<f64>,
        author: Option<String>,
        allow_links: Vec<(String, Option<BTreeMap<String, String>>)>,
    ) -> PyResult<Self> {
        let mut options = Options::default();
        options.conventions = ndlake_dataset::CF;
        for (prefix, link_storage) in allow_links {
            if let Some(link_storage) = link_storage {
                options.link_storage.insert(prefix.clone(), link_storage);
            }
            options.allow_links.push(prefix);
        }
        let (storage, credentials) = access;
        options.storage = storage;
        options.credentials = credentials.map(|function| Arc::new(Callback(function)) as _);
        options.chain_factor = chain_factor;
        options.memory_budget = memory_budget.unwrap_or(options.memory_budget);
        options.author = author.unwrap_or(options.author);

        let open = || match location {
            Some(location) => ndlake_core::Lake::open_with(location, options),
            None => ndlake_core::Lake::temporary(options),
        };
        released(py, || open().map(|lake| Lake { lake, views: Default::default() }))
    }

    fn exists(&self) -> bool {
        self.lake.exists()
    }

    fn refresh(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.lake.refresh())
    }

    /// A token for the history that this handle has seen, to give to `continues`.
    fn mark(&self) -> String {
        self.lake.mark()
    }

    /// Whether the lake still has the history for which `mark` was made.
    fn continues(&self, py: Python<'_>, mark: &str) -> PyResult<bool> {
        released(py, || self.lake.continues(mark))
    }

    fn stats(&self) -> String {
        serde_json::json!(self.lake.stats()).to_string()
    }

    fn at(&self, py: Python<'_>, when: When) -> PyResult<Snapshot> {
        released(py, || self.lake.at(when.at()?).map(Snapshot))
    }

    fn begin(&self, py: Python<'_>, branch: &str, version: Option<u64>) -> PyResult<Transaction> {
        released(py, || {
            let tx = match version {
                Some(version) => self.lake.begin_from(branch, version)?,
                None => self.lake.begin_on(branch)?,
            };
            Ok(Transaction::new(tx, self.views.clone()))
        })
    }

    /// Prepares a query. Without `when`, the query sees no tensors of the lake.
    fn sql(&self, py: Python<'_>, request: Request, when: Option<When>) -> PyResult<Query> {
        released(py, || {
            let at = when.map(|when| when.at()).transpose()?;
            Query::new(&self.lake, self.views.clone(), at, request)
        })
    }

    fn log(&self, py: Python<'_>, when: When, name: Option<&str>, limit: Option<usize>) -> PyResult<String> {
        let count = limit.unwrap_or(usize::MAX);
        json(py, || match name {
            Some(name) => self.lake.recent_of(name, when.at()?, count),
            None => self.lake.recent(when.at()?, count),
        })
    }

    fn refs(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.lake.refs())
    }

    fn create_branch(&self, py: Python<'_>, name: &str, when: When) -> PyResult<u64> {
        committing(py, &self.lake, || self.lake.create_ref(RefKind::Branch, name, when.at()?))
    }

    fn tag(&self, py: Python<'_>, name: &str, when: When, message: &str, replaces: bool) -> PyResult<u64> {
        committing(py, &self.lake, || self.lake.tag(name, when.at()?, message, replaces))
    }

    fn delete_ref(&self, py: Python<'_>, is_tag: bool, name: &str) -> PyResult<()> {
        committing(py, &self.lake, || self.lake.delete_ref(ref_kind(is_tag), name))
    }

    fn merge(&self, py: Python<'_>, when: When, branch: &str, message: &str) -> PyResult<String> {
        committing_json(py, &self.lake, || {
            self.lake.merge(when.at()?, branch, message).map(|merged| merged.version().clone())
        })
    }

    fn restore(&self, py: Python<'_>, name: &str, when: When, branch: &str, message: &str) -> PyResult<String> {
        committing_json(py, &self.lake, || self.lake.restore_only(name, when.at()?, branch, message))
    }

    fn revert(&self, py: Python<'_>, when: When, branch: &str, message: &str) -> PyResult<String> {
        committing_json(py, &self.lake, || self.lake.revert(when.at()?, branch, message))
    }

    fn cherry_pick(&self, py: Python<'_>, when: When, branch: &str, message: &str) -> PyResult<String> {
        committing_json(py, &self.lake, || self.lake.cherry_pick(when.at()?, branch, message))
    }

    fn retention(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.lake.retention())
    }

    /// Without either limit, it removes the rule. `older_than` is in seconds.
    fn set_retention(
        &self,
        py: Python<'_>,
        name: &str,
        keep_last: Option<u64>,
        older_than: Option<f64>,
    ) -> PyResult<()> {
        committing(py, &self.lake, || {
            let mut rule = Retention::default();
            rule.keep_last = keep_last;
            rule.older_than = older_than.map(duration).transpose()?;
            self.lake.set_retention(name, Some(rule).filter(|rule| *rule != Retention::default()))
        })
    }

    fn refresh_views(&self, py: Python<'_>, branch: &str, name: Option<&str>) -> PyResult<String> {
        committing_json(py, &self.lake, || ndlake_datafusion::refresh(&self.lake, branch, name))
    }

    /// `layout` is `(to, levels, dims)`.
    fn pyramid(
        &self,
        py: Python<'_>,
        branch: &str,
        name: &str,
        layout: (Option<String>, Option<u32>, Option<Vec<String>>),
        message: &str,
    ) -> PyResult<String> {
        let mut options = ndlake_datafusion::PyramidOptions::default();
        (options.to, options.levels, options.dims) = layout;
        committing_json(py, &self.lake, || {
            ndlake_datafusion::pyramid(self.lake.begin_on(branch)?, name, &options)?.commit(message)
        })
    }

    /// It refreshes the views of `branch`. `grace` is in seconds.
    fn maintain(&self, py: Python<'_>, branch: &str, grace: f64, dry_run: bool) -> PyResult<String> {
        committing_json(py, &self.lake, || {
            let mut options = MaintainOptions::default();
            options.grace = duration(grace)?;
            options.dry_run = dry_run;
            ndlake_datafusion::maintain(&self.lake, branch, &options)
        })
    }

    /// Runs, on a worker, one of the tasks that `compact` hands out.
    fn run_compaction_task(&self, py: Python<'_>, task: &[u8]) -> PyResult<Vec<u8>> {
        released(py, || self.lake.run_compaction_task(task))
    }

    /// `link` lists the versions that get a skip link. `workers` is the number of workers, and a function that runs a
    /// list of tasks on them.
    fn compact(
        &self,
        py: Python<'_>,
        link: Option<Vec<String>>,
        dry_run: bool,
        materialize: bool,
        full: bool,
        workers: Option<(usize, Py<PyAny>)>,
    ) -> PyResult<String> {
        let mut options = CompactOptions::default();
        options.materialize = materialize;
        options.full = full;
        options.link = link.map(|versions| versions.iter().map(|text| At::parse(text)).collect());
        options.dry_run = dry_run;

        let Some((count, run)) = workers else {
            return committing_json(py, &self.lake, || self.lake.compact(&options));
        };
        let cluster = Cluster { count, run, raised: OnceLock::new() };
        committing_json(py, &self.lake, || self.lake.compact_on(&cluster, &options))
            .map_err(|error| cluster.raised.into_inner().unwrap_or(error))
    }

    /// `older_than` is in seconds.
    fn expire(
        &self,
        py: Python<'_>,
        name: Option<String>,
        keep_last: Option<u64>,
        older_than: Option<f64>,
        dry_run: bool,
    ) -> PyResult<String> {
        committing_json(py, &self.lake, || {
            let mut options = ExpireOptions::default();
            options.name = name;
            options.keep_last = keep_last;
            options.older_than = older_than.map(duration).transpose()?;
            options.dry_run = dry_run;
            self.lake.expire(&options)
        })
    }

    /// `grace` is in seconds.
    fn vacuum(&self, py: Python<'_>, grace: f64, dry_run: bool) -> PyResult<String> {
        committing_json(py, &self.lake, || {
            let mut options = VacuumOptions::default();
            options.grace = duration(grace)?;
            options.dry_run = dry_run;
            self.lake.vacuum(&options)
        })
    }

    fn relink(&self, py: Python<'_>, old: &str, new: &str, copied: bool) -> PyResult<u64> {
        committing(py, &self.lake, || self.lake.relink(old, new, copied))
    }

    fn upgrade(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        committing(py, &self.lake, || self.lake.upgrade())
    }

    fn features(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.lake.features())
    }

    fn verify(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.lake.verify())
    }

    fn usage(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.lake.usage())
    }
}
