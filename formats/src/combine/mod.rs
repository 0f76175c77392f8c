//! Joining files to stored tensors, without ever changing what a value means.

mod append;
mod meaning;
mod region;
mod repeated;
mod stacked;
mod times;

use ndlake_core::{Result, Selection, Slice, Transaction, fail};

pub(crate) use append::{Appender, append};
pub(crate) use meaning::check_meaning;
pub(crate) use region::overwrite;

/// How the tensors of several files, and those already in the lake, go together.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// Each tensor is created or replaced; the files must not share a name.
    #[default]
    Separate,
    /// Tensors are appended along the dimension with this name or number.
    Append(String),
    /// Each file is one step along a new first dimension with this name.
    Stack(String),
    /// Tensors overwrite the steps of the dimension with this name whose labels their file has.
    Region(String),
}

impl Combine {
    /// From the dimensions that a user gave, of which there may be one.
    pub fn of(append: Option<String>, stack: Option<String>, region: Option<String>) -> Result<Self> {
        Ok(match (append, stack, region) {
            (None, None, None) => Combine::Separate,
            (Some(dim), None, None) => Combine::Append(dim),
            (None, Some(dim), None) => Combine::Stack(dim),
            (None, None, Some(dim)) => Combine::Region(dim),
            _ => fail!(Invalid, "give at most one of append, stack and region"),
        })
    }
}

/// A tensor as it was when the transaction began.
fn committed(tx: &Transaction, name: &str) -> Result<Slice> {
    let Some(tensor) = tx.base().map(|base| base.tensor(name)).transpose()? else {
        fail!(Invalid, "it has uncommitted changes")
    };
    tensor.slice(Selection::all(tensor.shape()))
}
