//! Writing.

use std::sync::Mutex;

use ndlake_core::{Error, Receipt, Result, Source};
use ndlake_formats::{Combine, ImportOptions};
use pyo3::prelude::*;

use crate::call::released;
use crate::convert::{Data, Storing, Term, attributes, selection};
use crate::tensor::Tensor;

/// `None` once it has ended.
#[pyclass(frozen)]
pub struct Transaction(Mutex<Option<ndlake_core::Transaction>>);

impl From<ndlake_core::Transaction> for Transaction {
    fn from(tx: ndlake_core::Transaction) -> Self {
        Transaction(Mutex::new(Some(tx)))
    }
}

/// The dtype, shape, fill value and dimension names.
type Basics = (String, Vec<u64>, Vec<u8>, Vec<String>);

fn ended() -> Error {
    Error::Invalid("the transaction has ended".into())
}

impl Transaction {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut ndlake_core::Transaction) -> Result<T> + Send,
    ) -> PyResult<T> {
        released(py, || work(self.0.lock().map_err(|_| ended())?.as_mut().ok_or_else(ended)?))
    }

    fn take(&self) -> Result<ndlake_core::Transaction> {
        self.0.lock().ok().and_then(|mut tx| tx.take()).ok_or_else(ended)
    }
}

#[pymethods]
impl Transaction {
    fn set_key(&self, py: Python<'_>, key: &str) -> PyResult<Option<u64>> {
        self.with(py, |tx| tx.set_idempotency_key(key))
    }

    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |tx| tx.names())
    }

    fn groups(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |tx| tx.group_names())
    }

    fn attributes(&self, py: Python<'_>, name: &str) -> PyResult<String> {
        self.with(py, |tx| tx.spec(name).map(|spec| serde_json::json!(spec.attributes).to_string()))
    }

    fn basics(&self, py: Python<'_>, name: &str) -> PyResult<Basics> {
        self.with(py, |tx| {
            tx.spec(name).map(|spec| (spec.dtype.to_string(), spec.shape.clone(), spec.fill.clone(), spec.dim_names()))
        })
    }

    fn selected_shape(&self, py: Python<'_>, name: &str, terms: Vec<Term>) -> PyResult<Vec<u64>> {
        self.with(py, |tx| Ok(selection(terms, &tx.spec(name)?.shape)?.shape()))
    }

    fn write(&self, py: Python<'_>, name: &str, data: Data, storing: Storing) -> PyResult<()> {
        self.with(py, |tx| data.with_source(|source| tx.write(name, source, &storing.options()?)))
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

    fn copy(&self, py: Python<'_>, from: &str, to: &str, removes: bool) -> PyResult<()> {
        self.with(py, |tx| if removes { tx.rename(from, to) } else { tx.copy(from, to) })
    }

    fn copy_from(&self, py: Python<'_>, from: &Tensor, to: &str) -> PyResult<()> {
        self.with(py, |tx| tx.copy_from(&from.0, to))
    }

    fn set_attributes(&self, py: Python<'_>, name: &str, json: &str, is_group: bool) -> PyResult<()> {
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
    /// `dims` are those to append along, to stack along and to find a region on.
    fn import_files(
        &self,
        py: Python<'_>,
        files: Vec<String>,
        group: (String, bool),
        dims: [Option<String>; 3],
        coordinates: Option<bool>,
        storing: Storing,
    ) -> PyResult<Vec<String>> {
        let (mut options, [append, stack, region]) = (ImportOptions::default(), dims);
        (options.prefix, options.replace, options.read.coordinates) = (group.0, group.1, coordinates);
        self.with(py, |tx| {
            options.combine = Combine::of(append, stack, region)?;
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
        crate::call::json(py, || self.take()?.commit(message))
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| drop(self.take()));
    }
}
