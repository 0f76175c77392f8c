//! The native `Transaction`: changes to a lake that become one version. `terms` are the items of a NumPy-style index.
//!
//! To *join* is to add variables to a stored group in a `Way`, such as appending along a dimension. A *deferred*
//! variable gives only its dtype and shape, and the caller writes its cells afterwards. A *receipt* describes changes
//! that are not committed, so that another transaction can absorb them.
//!
//! Several Python threads may share a transaction, so it is behind a lock, which is taken with the GIL released.

use std::sync::Mutex;

use ndlake_core::{Error, Receipt, Result, Source, Turn};
use ndlake_datafusion::{SharedTransaction, Views};
use ndlake_dataset::Steps;
use ndlake_formats::ImportOptions;
use pyo3::prelude::*;

use crate::batches::QueryResult;
use crate::buffer::{Data, Memory};
use crate::call::released;
use crate::convert::{Storing, Term, attributes, indices, selection};
use crate::join::{Placed, Variable, Way, with_variables};
use crate::sql::{Query, Request};
use crate::tensor::Tensor;

#[pyclass(frozen)]
pub struct Transaction {
    /// `None` once the transaction has ended.
    open: Mutex<Option<ndlake_core::Transaction>>,
    lake: ndlake_core::Lake,
    /// The temporary SQL views of the lake handle that began the transaction.
    views: Views,
    /// The process that began the transaction. A forked child must not wait for the lock, which a thread of its parent
    /// may have held.
    process: u32,
}

impl Drop for Transaction {
    fn drop(&mut self) {
        match self.take() {
            Ok(tx) => {
                let _ = Python::try_attach(|py| py.detach(|| drop(tx)));
            }
            // The transaction still belongs to the parent process, so a forked child must not clean it up.
            Err(_) if self.is_inherited() => std::mem::forget(std::mem::take(&mut self.open)),
            Err(_) => {}
        }
        crate::call::settle(&self.lake);
    }
}

/// The Python tuple `(dtype, shape, fill, dims, has_own_dims, layout, chunks)`. A tensor without dimension names of its
/// own has `d0`, `d1` and so on.
type Basics = (String, Vec<u64>, Vec<u8>, Vec<String>, bool, &'static str, Option<Vec<u64>>);

/// The steps to drop, as the Python tuple `(indices, mask, labels, before, keep_last)`. Exactly one must be given.
#[derive(FromPyObject)]
struct Dropped(Option<Vec<Term>>, Option<Vec<bool>>, Option<Vec<String>>, Option<String>, Option<u64>);

impl Dropped {
    fn into_steps(self) -> Result<Steps> {
        Ok(match self {
            Dropped(Some(terms), None, None, None, None) => Steps::At(indices(terms)),
            Dropped(None, Some(mask), None, None, None) => Steps::Masked(mask),
            Dropped(None, None, Some(labels), None, None) => Steps::Labelled(labels),
            Dropped(None, None, None, Some(before), None) => Steps::Before(before),
            Dropped(None, None, None, None, Some(keep_last)) => Steps::AllButLast(keep_last),
            _ => ndlake_core::fail!(Invalid, "give one of steps, labels, before and keep_last"),
        })
    }
}

/// The Python tuple `(coordinates, strict, follow_links, link)`, with the arguments of `import_files` of those names.
type ReadingFlags = (Option<bool>, bool, bool, bool);

fn ended() -> Error {
    Error::Invalid("the transaction has ended".into())
}

impl Transaction {
    pub fn new(tx: ndlake_core::Transaction, views: Views) -> Self {
        Transaction { lake: tx.lake().clone(), open: Mutex::new(Some(tx)), views, process: std::process::id() }
    }

    /// Runs `work` on the open transaction, with the GIL released and the lock held.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut ndlake_core::Transaction) -> Result<T> + Send,
    ) -> PyResult<T> {
        released(py, || work(self.lock()?.as_mut().ok_or_else(ended)?))
    }

    fn lock(&self) -> Result<std::sync::MutexGuard<'_, Option<ndlake_core::Transaction>>> {
        if self.is_inherited() {
            ndlake_core::fail!(
                Invalid,
                "the transaction belongs to the process that began it; begin another in this one"
            );
        }
        if crate::functions::is_in_function() {
            ndlake_core::fail!(Invalid, "a function in SQL cannot use a transaction; read what it needs beforehand");
        }
        self.open.lock().map_err(|_| ended())
    }

    /// Takes the transaction out, after which this object has ended.
    fn take(&self) -> Result<ndlake_core::Transaction> {
        self.lock()?.take().ok_or_else(ended)
    }

    /// Like [`Transaction::take`]. If `refreshes`, the stale materialized views are refreshed in it.
    fn take_to_commit(&self, refreshes: bool) -> Result<ndlake_core::Transaction> {
        if refreshes { ndlake_datafusion::refresh_in(self.take()?) } else { self.take() }
    }
}

#[pymethods]
impl Transaction {
    /// Whether this process is a forked child of the one that began the transaction.
    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    fn sql(&self, py: Python<'_>, request: Request) -> PyResult<QueryResult> {
        released(py, || {
            // The lock is held meanwhile, so no other thread finds the transaction gone.
            let mut open = self.lock()?;
            let lent = SharedTransaction::new(open.take().ok_or_else(ended)?);
            let rows = Query::in_transaction(&lent, self.views.clone(), request).and_then(|query| query.rows());
            *open = lent.take();
            rows
        })
    }

    /// The number of the version that the transaction began from; `None` in an empty lake.
    fn base(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.with(py, |tx| Ok(tx.base().map(|base| base.version().number)))
    }

    /// Whether anything in a group differs between a version and the base.
    fn has_changed(&self, py: Python<'_>, group: &str, version: u64) -> PyResult<bool> {
        self.with(py, |tx| tx.base().map_or(Ok(false), |base| base.differs_in(&tx.lake().at(version)?, group)))
    }

    /// A receipt with a tensor's description, from which a worker can write its chunks. Returns `None` if the tensor
    /// cannot be shared that way.
    fn share(&self, py: Python<'_>, name: &str) -> PyResult<Option<Vec<u8>>> {
        self.with(py, |tx| Ok(tx.share(name)?.map(|receipt| receipt.to_bytes())))
    }

    /// The origin and the extent of each stored chunk.
    fn stored_regions(&self, py: Python<'_>, name: &str) -> PyResult<Vec<(Vec<u64>, Vec<u64>)>> {
        self.with(py, |tx| {
            Ok(tx.stored_regions(name)?.into_iter().map(|region| (region.origin, region.extent)).collect())
        })
    }

    fn drop_steps(&self, py: Python<'_>, group: &str, dim: &str, which: Dropped) -> PyResult<()> {
        self.with(py, |tx| ndlake_dataset::drop_steps(tx, group, dim, &which.into_steps()?))
    }

    /// Drops all but the last `count` steps of `dim`, in the named tensors and in all that share their coordinate.
    fn keep_last(&self, py: Python<'_>, names: Vec<String>, dim: &str, count: u64) -> PyResult<()> {
        self.with(py, |tx| ndlake_dataset::keep_last(tx, &names, dim, count))
    }

    fn add(&self, py: Python<'_>, name: &str, data: Data) -> PyResult<()> {
        self.with(py, |tx| data.with_source(|source| tx.add_cells(name, source)))
    }

    fn set_dims(&self, py: Python<'_>, name: &str, dims: Vec<String>) -> PyResult<()> {
        self.with(py, |tx| tx.set_dims(name, dims))
    }

    /// The names of the deferred variables whose cells [`Transaction::join`] needs after all.
    fn cells_needed(&self, py: Python<'_>, variables: Vec<Variable>, way: Way) -> PyResult<Vec<String>> {
        self.with(py, |tx| with_variables(&variables, |variables| way.combine()?.cells_needed(tx, variables)))
    }

    /// Joins variables to a dataset. Returns the warnings, and where the deferred cells go.
    fn join(&self, py: Python<'_>, variables: Vec<Variable>, way: Way) -> PyResult<(Vec<String>, Vec<Placed>)> {
        self.with(py, |tx| {
            let joined = with_variables(&variables, |variables| way.combine()?.apply(tx, variables, true))?;
            Ok((joined.warnings, joined.placements.into_iter().map(Placed::from).collect()))
        })
    }

    /// Sets the idempotency key. Returns the number of the version that was already committed with it, if any.
    fn set_key(&self, py: Python<'_>, key: &str) -> PyResult<Option<u64>> {
        self.with(py, |tx| tx.set_idempotency_key(key))
    }

    /// The names of the tensors within a group, or only the first `count` of them.
    #[pyo3(signature = (group = "", count = None))]
    fn names(&self, py: Python<'_>, group: &str, count: Option<usize>) -> PyResult<Vec<String>> {
        self.with(py, |tx| count.map_or_else(|| tx.names_within(group), |count| tx.first_names(group, count)))
    }

    /// The names of a group and of those within it that have attributes, without those that hold SQL views.
    #[pyo3(signature = (group = ""))]
    fn groups(&self, py: Python<'_>, group: &str) -> PyResult<Vec<String>> {
        self.with(py, |tx| {
            let mut names = Vec::new();
            for name in tx.group_names_within(group)? {
                if ndlake_dataset::internal::view_in(&tx.group_attributes(&name)?).is_none() {
                    names.push(name);
                }
            }
            Ok(names)
        })
    }

    fn attributes(&self, py: Python<'_>, name: &str) -> PyResult<String> {
        self.with(py, |tx| tx.spec(name).map(|spec| serde_json::json!(spec.attributes).to_string()))
    }

    fn basics(&self, py: Python<'_>, name: &str) -> PyResult<Basics> {
        self.with(py, |tx| {
            let spec = tx.spec(name)?;
            let dims = spec.dim_names();
            let chunks = spec.layout.chunks().map(<[u64]>::to_vec);
            let has_own_dims = !spec.dims.is_empty();
            Ok((spec.dtype.to_string(), spec.shape, spec.fill, dims, has_own_dims, spec.layout.name(), chunks))
        })
    }

    fn selected_shape(&self, py: Python<'_>, name: &str, terms: Vec<Term>) -> PyResult<Vec<u64>> {
        self.with(py, |tx| Ok(selection(terms, &tx.spec(name)?.shape)?.shape()))
    }

    /// Reads a selection, with this transaction's changes so far. Returns the result's shape and its cells.
    fn read(&self, py: Python<'_>, name: &str, terms: Vec<Term>) -> PyResult<(Vec<u64>, Memory)> {
        self.with(py, |tx| {
            let selection = selection(terms, &tx.spec(name)?.shape)?;
            Ok((selection.shape(), tx.read_selection(name, &selection)?.into()))
        })
    }

    fn write(&self, py: Python<'_>, name: &str, data: Data, storing: Storing) -> PyResult<()> {
        self.with(py, |tx| data.with_source(|source| tx.write(name, source, &storing.options()?)))
    }

    /// Writes several dense tensors, each given as `(name, data, storing)`.
    fn write_dense(&self, py: Python<'_>, tensors: Vec<(String, Data, Storing)>) -> PyResult<()> {
        self.with(py, |tx| {
            let mut held = Vec::new();
            let mut options = Vec::new();
            for (name, data, storing) in tensors {
                held.push((name, data));
                options.push(storing.options()?);
            }
            let arrays = held.iter().map(|(_, data)| data.array()).collect::<Result<Vec<_>>>()?;

            let mut writes = Vec::new();
            for (index, (name, _)) in held.iter().enumerate() {
                writes.push((name.as_str(), Source::Dense(&arrays[index]), &options[index]));
            }
            tx.write_all(&writes)
        })
    }

    fn create(&self, py: Python<'_>, name: &str, dtype: &str, shape: Vec<u64>, storing: Storing) -> PyResult<()> {
        self.with(py, |tx| tx.create(name, dtype.parse()?, &shape, &storing.options()?))
    }

    /// Sets the selected cells to `data`, or to the fill value if there is no `data`.
    fn assign(&self, py: Python<'_>, name: &str, terms: Vec<Term>, data: Option<Data>) -> PyResult<()> {
        self.with(py, |tx| {
            let selection = selection(terms, &tx.spec(name)?.shape)?;
            match &data {
                Some(data) => data.with_source(|source| tx.assign(name, &selection, source)),
                None => tx.clear(name, &selection),
            }
        })
    }

    fn append(&self, py: Python<'_>, name: &str, axis: usize, data: Data) -> PyResult<()> {
        self.with(py, |tx| data.with_source(|source| tx.append(name, axis, source)))
    }

    fn set_cells(&self, py: Python<'_>, name: &str, data: Data, duplicates: &str) -> PyResult<()> {
        self.with(py, |tx| {
            tx.on_duplicates(duplicates.parse()?);
            let result = data.with_source(|source| {
                if let Source::Sparse(cells) = source {
                    tx.set_cells(name, cells)
                } else {
                    Err(Error::Invalid("coordinates are missing".into()))
                }
            });
            tx.on_duplicates(Default::default());
            result
        })
    }

    fn resize(&self, py: Python<'_>, name: &str, shape: Vec<u64>) -> PyResult<()> {
        self.with(py, |tx| tx.resize(name, &shape))
    }

    fn rechunk(&self, py: Python<'_>, name: &str, storing: Storing) -> PyResult<()> {
        self.with(py, |tx| tx.rechunk(name, &storing.options()?))
    }

    fn remove(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.with(py, |tx| tx.remove(name))
    }

    /// Copies a tensor, or renames it if `removes` is true.
    fn copy(&self, py: Python<'_>, source: &str, to: &str, removes: bool) -> PyResult<()> {
        self.with(py, |tx| if removes { tx.rename(source, to) } else { tx.copy(source, to) })
    }

    fn codec(&self, py: Python<'_>, name: &str) -> PyResult<&'static str> {
        self.with(py, |tx| tx.spec(name).map(|spec| spec.codec.name()))
    }

    fn has(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.with(py, |tx| Ok(tx.find(name)?.is_some()))
    }

    fn has_tolerance(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.with(py, |tx| tx.spec(name).map(|spec| spec.tolerance.is_some()))
    }

    /// On an object store, keeps local copies of the rows that are written, as bases for the next save's deltas.
    fn keep_bases(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |tx| {
            tx.keep_bases();
            Ok(())
        })
    }

    /// From now on, stores each dense tensor that is written whole in `group` as a delta against the tensor of the same
    /// name in `like`: a group, a version, a tag, a branch or `VERSION:GROUP`. `None` ends this.
    fn write_like(&self, py: Python<'_>, group: &str, like: Option<&str>) -> PyResult<()> {
        self.with(py, |tx| tx.write_like(group, like))
    }

    fn copy_from(&self, py: Python<'_>, source: &Tensor, to: &str) -> PyResult<()> {
        self.with(py, |tx| tx.copy_from(&source.0, to))
    }

    /// For adapters: replaces the attributes, including the hidden keys in which ndlake and its adapters keep notes.
    fn set_attributes(&self, py: Python<'_>, name: &str, json: &str, is_group: bool) -> PyResult<()> {
        self.with(py, |tx| {
            if is_group {
                tx.set_group_attributes_and_notes(name, &attributes(json)?)
            } else {
                tx.set_attributes_and_notes(name, attributes(json)?)
            }
        })
    }

    /// Replaces the attributes that users see.
    fn set_users_attributes(&self, py: Python<'_>, name: &str, json: &str, is_group: bool) -> PyResult<()> {
        self.with(py, |tx| {
            if is_group {
                tx.set_group_attributes(name, &attributes(json)?)
            } else {
                tx.set_attributes(name, attributes(json)?)
            }
        })
    }

    fn group_attributes(&self, py: Python<'_>, group: &str) -> PyResult<String> {
        self.with(py, |tx| tx.group_attributes(group).map(|attributes| serde_json::json!(attributes).to_string()))
    }

    /// Imports files, and returns the warnings. `group` is `(prefix, replace)`, and `joining` is `(way, keep_last)`.
    fn import_files(
        &self,
        py: Python<'_>,
        files: Vec<String>,
        group: (String, bool),
        joining: (Way, Option<u64>),
        reading: ReadingFlags,
        storing: Storing,
    ) -> PyResult<Vec<String>> {
        let (prefix, replace) = group;
        let (way, keep_last) = joining;
        let (coordinates, strict, follow_links, link) = reading;

        let mut options = ImportOptions::default();
        options.prefix = prefix;
        options.replace = replace;
        options.keep_last = keep_last;
        options.link = link;
        options.read.coordinates = coordinates;
        options.read.strict = strict;
        options.read.follow_links = follow_links;
        self.with(py, |tx| {
            options.combine = way.combine()?;
            options.read.store = tx.lake().options().clone();
            options.write = storing.options()?;
            ndlake_formats::import(tx, &files, &options).map(|report| report.warnings)
        })
    }

    /// Adds the changes in a worker's receipt, which `stage` or `share` made, to this transaction.
    fn absorb(&self, py: Python<'_>, receipt: &[u8]) -> PyResult<()> {
        self.with(py, |tx| tx.absorb(Receipt::from_bytes(receipt)?))
    }

    /// Ends the transaction by uploading its cells without committing them. Returns a receipt for `absorb`.
    fn stage(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        released(py, || Ok(self.take()?.stage()?.to_bytes()))
    }

    fn commit(&self, py: Python<'_>, message: &str, refreshes: bool) -> PyResult<String> {
        crate::call::committing_json(py, &self.lake, || self.take_to_commit(refreshes)?.commit(message))
    }

    /// Commits, and returns the version as JSON. After a conflict with another writer it returns `None`, and the
    /// transaction is empty again and begins from the new head.
    fn commit_or_begin_again(&self, py: Python<'_>, message: &str, refreshes: bool) -> PyResult<Option<String>> {
        crate::call::committing(py, &self.lake, || {
            match self.take_to_commit(refreshes)?.commit_or_begin_again(message)? {
                Turn::Committed(version) => Ok(Some(serde_json::json!(version).to_string())),
                Turn::Lost(next) => {
                    *self.lock()? = Some(*next);
                    Ok(None)
                }
            }
        })
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| {
            // Dropping the transaction aborts it. One that has ended already needs nothing.
            let _ = self.take();
        });
    }
}
