//! Writing.

use std::sync::Mutex;

use ndlake_core::{Error, Receipt, Result, Source, Turn};
use ndlake_datafusion::{SharedTransaction, Views};
use ndlake_dataset::Steps;
use ndlake_formats::ImportOptions;
use pyo3::prelude::*;

use crate::call::released;
use crate::convert::{Data, Memory, Storing, Term, attributes, indices, selection};
use crate::join::{Placed, Variable, Way, with_variables};
use crate::sql::{Query, QueryResult, Request};
use crate::tensor::Tensor;

#[pyclass(frozen)]
pub struct Transaction {
    /// `None` once it has ended.
    open: Mutex<Option<ndlake_core::Transaction>>,
    lake: ndlake_core::Lake,
    /// The temporary views of the handle.
    views: Views,
    /// A forked child must not wait for the lock, which a thread of its parent may have held.
    process: u32,
}

impl Drop for Transaction {
    fn drop(&mut self) {
        match self.take() {
            Ok(tx) => drop(Python::try_attach(|py| py.detach(|| drop(tx)))),
            Err(_) if self.is_inherited() => std::mem::forget(std::mem::take(&mut self.open)),
            Err(_) => {}
        }
        crate::call::settle(&self.lake);
    }
}

/// The dtype, shape, fill value, dimension names, whether those are its own, the layout and its chunks.
type Basics = (String, Vec<u64>, Vec<u8>, Vec<String>, bool, &'static str, Option<Vec<u64>>);

/// Indices, a mask, labels, a label that the others are below, or how many to keep.
#[derive(FromPyObject)]
struct Dropped(Option<Vec<Term>>, Option<Vec<bool>>, Option<Vec<String>>, Option<String>, Option<u64>);

fn ended() -> Error {
    Error::Invalid("the transaction has ended".into())
}

impl Transaction {
    pub fn new(tx: ndlake_core::Transaction, views: Views) -> Self {
        Transaction { lake: tx.lake().clone(), open: Mutex::new(Some(tx)), views, process: std::process::id() }
    }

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
        self.open.lock().map_err(|_| ended())
    }

    fn take(&self) -> Result<ndlake_core::Transaction> {
        self.lock()?.take().ok_or_else(ended)
    }
}

#[pymethods]
impl Transaction {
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

    fn base(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.with(py, |tx| Ok(tx.base().map(|base| base.version().number)))
    }

    /// Whether anything in a group differs between a version and the base.
    fn has_changed(&self, py: Python<'_>, group: &str, version: u64) -> PyResult<bool> {
        self.with(py, |tx| tx.base().map_or(Ok(false), |base| base.differs_in(&tx.lake().at(version)?, group)))
    }

    fn share(&self, py: Python<'_>, name: &str) -> PyResult<Option<Vec<u8>>> {
        self.with(py, |tx| Ok(tx.share(name)?.map(|receipt| receipt.to_bytes())))
    }

    fn stored_regions(&self, py: Python<'_>, name: &str) -> PyResult<Vec<(Vec<u64>, Vec<u64>)>> {
        self.with(py, |tx| {
            Ok(tx.stored_regions(name)?.into_iter().map(|region| (region.origin, region.extent)).collect())
        })
    }

    fn drop_steps(&self, py: Python<'_>, group: &str, dim: &str, which: Dropped) -> PyResult<()> {
        self.with(py, |tx| {
            let steps = match which {
                Dropped(Some(terms), None, None, None, None) => Steps::At(indices(terms)),
                Dropped(None, Some(mask), None, None, None) => Steps::Masked(mask),
                Dropped(None, None, Some(labels), None, None) => Steps::Labelled(labels),
                Dropped(None, None, None, Some(label), None) => Steps::Before(label),
                Dropped(None, None, None, None, Some(count)) => Steps::AllButLast(count),
                _ => ndlake_core::fail!(Invalid, "give one of steps, labels, before and keep_last"),
            };
            ndlake_dataset::drop_steps(tx, group, dim, &steps)
        })
    }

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

    fn set_key(&self, py: Python<'_>, key: &str) -> PyResult<Option<u64>> {
        self.with(py, |tx| tx.set_idempotency_key(key))
    }

    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |tx| tx.names())
    }

    fn groups(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |tx| {
            let mut names = Vec::new();
            for name in tx.group_names()? {
                if ndlake_dataset::view_in(&tx.group_attributes(&name)?).is_none() {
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
            Ok((spec.dtype.to_string(), spec.shape, spec.fill, dims, !spec.dims.is_empty(), spec.layout.name(), chunks))
        })
    }

    fn selected_shape(&self, py: Python<'_>, name: &str, terms: Vec<Term>) -> PyResult<Vec<u64>> {
        self.with(py, |tx| Ok(selection(terms, &tx.spec(name)?.shape)?.shape()))
    }

    /// The result's shape and its cells, with the changes so far.
    fn read(&self, py: Python<'_>, name: &str, terms: Vec<Term>) -> PyResult<(Vec<u64>, Memory)> {
        self.with(py, |tx| {
            let selection = selection(terms, &tx.spec(name)?.shape)?;
            Ok((selection.shape(), tx.read_selection(name, &selection)?.into()))
        })
    }

    fn write(&self, py: Python<'_>, name: &str, data: Data, storing: Storing) -> PyResult<()> {
        self.with(py, |tx| data.with_source(|source| tx.write(name, source, &storing.options()?)))
    }

    fn write_dense(&self, py: Python<'_>, tensors: Vec<(String, Data, Storing)>) -> PyResult<()> {
        self.with(py, |tx| {
            let mut held = Vec::new();
            let mut options = Vec::new();
            for (name, data, storing) in tensors {
                held.push((name, data));
                options.push(storing.options()?);
            }
            let arrays = held.iter().map(|(_, data)| data.array()).collect::<Result<Vec<_>>>()?;
            let all = held.iter().zip(&arrays).zip(&options);
            tx.write_all(&Vec::from_iter(all.map(|(((name, _), array), options)| (&name[..], array.into(), options))))
        })
    }

    fn create(&self, py: Python<'_>, name: &str, dtype: &str, shape: Vec<u64>, storing: Storing) -> PyResult<()> {
        self.with(py, |tx| tx.create(name, dtype.parse()?, &shape, &storing.options()?))
    }

    /// Without `data`, it resets the cells to the fill value.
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

    fn copy(&self, py: Python<'_>, source: &str, to: &str, removes: bool) -> PyResult<()> {
        self.with(py, |tx| if removes { tx.rename(source, to) } else { tx.copy(source, to) })
    }

    fn codec(&self, py: Python<'_>, name: &str) -> PyResult<&'static str> {
        self.with(py, |tx| tx.spec(name).map(|spec| spec.codec.name()))
    }

    fn has_tolerance(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.with(py, |tx| tx.spec(name).map(|spec| spec.tolerance.is_some()))
    }

    fn keep_bases(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |tx| {
            tx.keep_bases();
            Ok(())
        })
    }

    fn write_like(&self, py: Python<'_>, group: &str, like: Option<&str>) -> PyResult<()> {
        self.with(py, |tx| tx.write_like(group, like))
    }

    fn copy_from(&self, py: Python<'_>, source: &Tensor, to: &str) -> PyResult<()> {
        self.with(py, |tx| tx.copy_from(&source.0, to))
    }

    /// For adapters: it replaces the notes too.
    fn set_attributes(&self, py: Python<'_>, name: &str, json: &str, is_group: bool) -> PyResult<()> {
        self.with(py, |tx| {
            if is_group {
                tx.set_group_attributes_and_notes(name, &attributes(json)?)
            } else {
                tx.set_attributes_and_notes(name, attributes(json)?)
            }
        })
    }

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

    /// Returns the warnings. `group` is the prefix and whether to replace it, and
    /// `joining` is how the files go together, and how many steps to keep. `reading` is whether a
    /// table lists coordinates, whether to be strict, whether to follow HDF5's links, and whether to link.
    fn import_files(
        &self,
        py: Python<'_>,
        files: Vec<String>,
        group: (String, bool),
        joining: (Way, Option<u64>),
        reading: (Option<bool>, bool, bool, bool),
        storing: Storing,
    ) -> PyResult<Vec<String>> {
        let mut options = ImportOptions::default();
        let (way, keep_last) = joining;
        (
            (options.prefix, options.replace),
            (options.read.coordinates, options.read.strict, options.read.follow_links, options.link),
        ) = (group, reading);
        self.with(py, |tx| {
            options.combine = way.combine()?;
            options.keep_last = keep_last;
            (options.read.store, options.write) = (tx.lake().options().clone(), storing.options()?);
            ndlake_formats::import(tx, &files, &options).map(|report| report.warnings)
        })
    }

    fn absorb(&self, py: Python<'_>, receipt: &[u8]) -> PyResult<()> {
        self.with(py, |tx| tx.absorb(Receipt::from_bytes(receipt)?))
    }

    fn stage(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        released(py, || Ok(self.take()?.stage()?.to_bytes()))
    }

    fn commit(&self, py: Python<'_>, message: &str) -> PyResult<String> {
        crate::call::committing_json(py, &self.lake, || self.take()?.commit(message))
    }

    /// `None` if it has lost a race. It is then empty, and begins from the new head.
    fn commit_or_begin_again(&self, py: Python<'_>, message: &str) -> PyResult<Option<String>> {
        crate::call::committing(py, &self.lake, || match self.take()?.commit_or_begin_again(message)? {
            Turn::Committed(version) => Ok(Some(serde_json::json!(version).to_string())),
            Turn::Lost(next) => self.lock().map(|mut open| *open = Some(*next)).map(|()| None),
        })
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| drop(self.take()));
    }
}
