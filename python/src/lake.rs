//! The lake and its snapshots.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use ndlake_core::{At, CompactOptions, Error, ExpireOptions, Options, RefKind, Result, VacuumOptions};
use pyo3::prelude::*;

use crate::call::{committing, committing_json, json, released, settle};
use crate::convert::When;
use crate::tensor::Tensor;
use crate::transaction::Transaction;

#[pyclass(frozen)]
pub struct Lake(ndlake_core::Lake, ndlake_datafusion::Views);

impl Drop for Lake {
    fn drop(&mut self) {
        settle(&self.0)
    }
}

/// A Python function from tasks to results.
struct Cluster {
    count: usize,
    run: Py<PyAny>,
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

fn kind(is_tag: bool) -> RefKind {
    if is_tag { RefKind::Tag } else { RefKind::Branch }
}

fn duration(seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| Error::Invalid(format!("{seconds} seconds is not a length of time")))
}

#[pymethods]
impl Lake {
    #[new]
    fn new(
        py: Python<'_>,
        location: Option<&str>,
        storage: BTreeMap<String, String>,
        memory_budget: Option<usize>,
        chain_factor: Option<f64>,
        author: Option<String>,
        allow_links: Vec<(String, Option<BTreeMap<String, String>>)>,
    ) -> PyResult<Self> {
        let mut options = Options::default();
        options.conventions = ndlake_dataset::CF;
        for (prefix, storage) in allow_links {
            options.link_storage.extend(storage.map(|storage| (prefix.clone(), storage)));
            options.allow_links.push(prefix);
        }
        (options.storage, options.chain_factor) = (storage, chain_factor);
        (options.memory_budget, options.author) =
            (memory_budget.unwrap_or(options.memory_budget), author.unwrap_or(options.author));
        let open = || match location {
            Some(location) => ndlake_core::Lake::open_with(location, options),
            None => ndlake_core::Lake::temporary(options),
        };
        released(py, || open().map(|lake| Lake(lake, Default::default())))
    }

    fn exists(&self) -> bool {
        self.0.exists()
    }

    fn refresh(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.0.refresh())
    }

    fn mark(&self) -> String {
        self.0.mark()
    }

    fn continues(&self, py: Python<'_>, mark: &str) -> PyResult<bool> {
        released(py, || self.0.continues(mark))
    }

    fn stats(&self) -> String {
        serde_json::json!(self.0.stats()).to_string()
    }

    fn at(&self, py: Python<'_>, when: When) -> PyResult<Snapshot> {
        released(py, || self.0.at(when.at()?).map(Snapshot))
    }

    fn begin(&self, py: Python<'_>, branch: &str, version: Option<u64>) -> PyResult<Transaction> {
        released(py, || {
            version
                .map_or_else(|| self.0.begin_on(branch), |version| self.0.begin_from(branch, version))
                .map(|tx| Transaction::new(tx, self.1.clone()))
        })
    }

    fn sql(&self, py: Python<'_>, request: crate::sql::Request, when: Option<When>) -> PyResult<crate::sql::Query> {
        released(py, || {
            crate::sql::Query::new(&self.0, self.1.clone(), when.map(|when| when.at()).transpose()?, request)
        })
    }

    fn log(&self, py: Python<'_>, when: When, name: Option<&str>) -> PyResult<String> {
        json(py, || match name {
            Some(name) => self.0.log_of(name, when.at()?),
            None => self.0.log(when.at()?),
        })
    }

    fn refs(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.0.refs())
    }

    fn create_ref(&self, py: Python<'_>, is_tag: bool, name: &str, when: When) -> PyResult<u64> {
        committing(py, &self.0, || self.0.create_ref(kind(is_tag), name, when.at()?))
    }

    fn move_tag(&self, py: Python<'_>, name: &str, when: When) -> PyResult<u64> {
        committing(py, &self.0, || self.0.move_tag(name, when.at()?))
    }

    fn delete_ref(&self, py: Python<'_>, is_tag: bool, name: &str) -> PyResult<()> {
        committing(py, &self.0, || self.0.delete_ref(kind(is_tag), name))
    }

    fn merge(&self, py: Python<'_>, when: When, branch: &str, message: &str) -> PyResult<String> {
        committing_json(py, &self.0, || {
            self.0.merge(when.at()?, branch, message).map(|merged| merged.version().clone())
        })
    }

    fn restore(&self, py: Python<'_>, name: &str, when: When, branch: &str, message: &str) -> PyResult<String> {
        committing_json(py, &self.0, || self.0.restore_only(name, when.at()?, branch, message))
    }

    fn run_compaction_task(&self, py: Python<'_>, task: &[u8]) -> PyResult<Vec<u8>> {
        released(py, || self.0.run_compaction_task(task))
    }

    fn compact(
        &self,
        py: Python<'_>,
        link: Option<Vec<String>>,
        dry_run: bool,
        materialize: bool,
        workers: Option<(usize, Py<PyAny>)>,
    ) -> PyResult<String> {
        let mut options = CompactOptions::default();
        options.materialize = materialize;
        (options.link, options.dry_run) =
            (link.map(|versions| versions.iter().map(|text| At::parse(text)).collect()), dry_run);
        let Some((count, run)) = workers else { return committing_json(py, &self.0, || self.0.compact(&options)) };
        let cluster = Cluster { count, run, raised: OnceLock::new() };
        committing_json(py, &self.0, || self.0.compact_on(&cluster, &options))
            .map_err(|error| cluster.raised.into_inner().unwrap_or(error))
    }

    fn expire(
        &self,
        py: Python<'_>,
        keep_last: Option<u64>,
        older_than: Option<f64>,
        dry_run: bool,
    ) -> PyResult<String> {
        committing_json(py, &self.0, || {
            let mut options = ExpireOptions::default();
            (options.keep_last, options.older_than, options.dry_run) =
                (keep_last, older_than.map(duration).transpose()?, dry_run);
            self.0.expire(&options)
        })
    }

    fn vacuum(&self, py: Python<'_>, grace: f64, dry_run: bool) -> PyResult<String> {
        committing_json(py, &self.0, || {
            let mut options = VacuumOptions::default();
            (options.grace, options.dry_run) = (duration(grace)?, dry_run);
            self.0.vacuum(&options)
        })
    }

    fn relink(&self, py: Python<'_>, old: &str, new: &str, copied: bool) -> PyResult<u64> {
        committing(py, &self.0, || self.0.relink(old, new, copied))
    }

    fn upgrade(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        committing(py, &self.0, || self.0.upgrade())
    }

    fn features(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.0.features())
    }

    fn verify(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.0.verify())
    }

    fn usage(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || self.0.usage())
    }
}

#[pyclass(frozen)]
pub struct Snapshot(ndlake_core::Snapshot);

impl Drop for Snapshot {
    fn drop(&mut self) {
        settle(self.0.lake())
    }
}

#[pymethods]
impl Snapshot {
    fn number(&self) -> u64 {
        self.0.version().number
    }

    /// In microseconds. With the number, it tells the version from those of any other lake.
    fn time(&self) -> i64 {
        self.0.version().time.timestamp_micros()
    }

    fn version(&self) -> String {
        serde_json::json!(self.0.version()).to_string()
    }

    fn tensor(&self, py: Python<'_>, name: &str) -> PyResult<Tensor> {
        released(py, || self.0.tensor(name).map(Tensor))
    }

    fn has(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        released(py, || Ok(self.0.find_tensor(name)?.is_some()))
    }

    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        released(py, || self.0.names())
    }

    fn group_attributes(&self, py: Python<'_>, group: &str) -> PyResult<String> {
        json(py, || self.0.group_attributes(group))
    }

    fn export(&self, py: Python<'_>, pattern: &str, path: std::path::PathBuf) -> PyResult<()> {
        released(py, || {
            let selected = ndlake_formats::Selected::matching(&self.0, pattern)?;
            ndlake_formats::export(&selected.slices, &selected.groups, &path)
        })
    }

    fn groups(&self, py: Python<'_>) -> PyResult<String> {
        json(py, || ndlake_dataset::plain_groups(&self.0))
    }

    fn diff_groups(&self, py: Python<'_>, old: &str, new: &str) -> PyResult<String> {
        json(py, || self.0.diff_groups(old, new))
    }

    fn diff(&self, py: Python<'_>, new: &Snapshot, name: Option<&str>) -> PyResult<String> {
        json(py, || self.0.diff(&new.0, name))
    }
}
