//! Handing a file's tensors to `ndlake-dataset`, which has the rules for writing them whole or joining them to stored
//! ones.
//!
//! A *namesake* is a stored tensor against which the lake would store a new dense tensor as deltas.

use std::collections::BTreeSet;

use ndlake_core::{Cells, DType, Result, Source, SparseSource, Transaction, WriteOptions};
use ndlake_dataset::internal::check_storage;
use ndlake_dataset::{Combine, IfStored, NewVariable};

use crate::source::input::InputTensor;

/// A list of cells with the shape that the caller gives it.
pub(crate) struct Shaped<'a> {
    cells: &'a dyn SparseSource,
    shape: &'a [u64],
}

impl SparseSource for Shaped<'_> {
    fn dtype(&self) -> DType {
        self.cells.dtype()
    }

    fn rank(&self) -> usize {
        self.cells.rank()
    }

    fn shape(&self) -> Option<Vec<u64>> {
        Some(self.shape.to_vec())
    }

    fn stream(&self, sink: &mut dyn FnMut(&Cells) -> Result<()>) -> Result<()> {
        self.cells.stream(sink)
    }
}

impl InputTensor {
    /// The tensor's cells in the user's `shape`, if the tensor is sparse and the shape has its rank.
    pub(crate) fn shaped<'a>(&'a self, shape: Option<&'a [u64]>) -> Option<Shaped<'a>> {
        match (self.source(), shape) {
            (Source::Sparse(cells), Some(shape)) if shape.len() == cells.rank() => Some(Shaped { cells, shape }),
            _ => None,
        }
    }

    /// The tensor as a variable called `name`, with only the options that its file gives.
    pub(crate) fn as_described(&self, name: String) -> NewVariable<'_> {
        NewVariable::new(name, self.source(), self.options.clone())
    }

    /// The tensor as a variable called `name`, with the user's options on top of the file's. The file's layout applies
    /// only if the lake has neither this tensor nor a namesake of it.
    pub(crate) fn as_asked(&self, tx: &Transaction, name: &str, user: &WriteOptions) -> Result<NewVariable<'_>> {
        // The file's chunks would keep the tensor from being stored as deltas against a stored namesake.
        let has_namesake = match self.source() {
            Source::Dense(cells) => tx.namesake(name, cells.dtype(), cells.shape())?.is_some(),
            Source::Sparse(_) => false,
        };
        let options = self.options_with(user, tx.find(name)?.is_none() && !has_namesake);
        let mut variable = NewVariable::new(name.to_owned(), self.source(), options);
        variable.added_attributes = user.attributes.clone().unwrap_or_default();
        Ok(variable)
    }
}

/// Whether a chunk shape can be meant for a file's tensor of this rank. Stacking gives the tensor one more axis.
pub(super) fn fits_chunks(rank: usize, chunks: &[u64], how: &Combine) -> bool {
    rank == chunks.len() || matches!(how, Combine::Stack(_)) && rank + 1 == chunks.len()
}

/// The user's options as they apply to `tensor`, which is one of a file's `tensors`. A chunk shape is meant for the
/// tensors of its own rank, and so not for their coordinates. If it fits none, it stays, so that the write refuses it.
fn meant_for(
    tensor: &InputTensor,
    tensors: &[(String, &InputTensor)],
    user: &WriteOptions,
    how: &Combine,
) -> WriteOptions {
    let mut options = user.clone();
    if let Some(chunks) = &user.chunks {
        let fits = |tensor: &InputTensor| fits_chunks(tensor.source().rank(), chunks, how);
        if !fits(tensor) && tensors.iter().any(|(_, other)| fits(other)) {
            options.chunks = None;
        }
    }
    options
}

/// Writes the tensors of one file whole, and returns the warnings. `leaving` names stored tensors that the import is
/// about to remove.
pub(crate) fn write_file(
    tx: &mut Transaction,
    tensors: &[(String, &InputTensor)],
    user: &WriteOptions,
    leaving: &BTreeSet<String>,
) -> Result<Vec<String>> {
    let mut variables = Vec::new();
    for (name, tensor) in tensors {
        let mut variable = tensor.as_asked(tx, name, &meant_for(tensor, tensors, user, &Combine::Separate))?;
        variable.if_stored = IfStored::Replace;
        variables.push(variable);
    }
    Ok(ndlake_dataset::write(tx, &variables, leaving)?.warnings)
}

/// Joins the tensors of one file to the stored ones, and returns the warnings.
pub(crate) fn join_file(
    tx: &mut Transaction,
    tensors: &[(String, &InputTensor)],
    how: &Combine,
    user: &WriteOptions,
) -> Result<Vec<String>> {
    let shaped = Vec::from_iter(tensors.iter().map(|(_, tensor)| tensor.shaped(user.shape.as_deref())));
    let mut variables = Vec::new();
    let mut kept = Vec::new();
    for ((name, tensor), shaped) in tensors.iter().zip(&shaped) {
        let user = &meant_for(tensor, tensors, user, how);
        // An incidental tensor describes only its own file, as AnnData's `uns` does, so the stored one stays.
        if tensor.is_incidental && !matches!(how, Combine::Stack(_)) && tx.find(name)?.is_some() {
            kept.push(name);
            continue;
        }
        let mut variable = tensor.as_asked(tx, name, user)?;
        if let Some(cells) = shaped {
            variable.source = Source::Sparse(cells);
            variable.options.shape = None;
        }
        if let Some(old) = tx.find(name)? {
            let mut asked = user.clone();
            // A tensor with a tolerance of its own, such as a coordinate that must stay exact, is not checked against
            // the user's tolerance.
            asked.tolerance = user.tolerance.filter(|_| variable.options.tolerance == user.tolerance);
            if let Some(chunks) = asked.chunks.as_mut().filter(|chunks| chunks.len() + 1 == old.shape.len()) {
                chunks.insert(0, 1);
            }
            check_storage(name, &old, &asked)?;
            if let Some(dims) = user.dims.clone().filter(|dims| old.dims.is_empty() && dims.len() == old.shape.len()) {
                tx.set_dims(name, dims)?;
            }
        }
        variables.push(variable);
    }

    let is_dataset = tensors.iter().all(|(_, tensor)| tensor.name.is_some());
    let mut warnings = how.apply(tx, &variables, is_dataset)?.warnings;
    if let Some(first) = kept.first() {
        warnings.push(format!("kept the stored {first:?} and {} more like it, and not this file's", kept.len() - 1));
    }
    Ok(warnings)
}
