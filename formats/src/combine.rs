//! Joining a file's tensors to the stored ones, by the rules of `ndlake-dataset`.

use ndlake_core::{Result, Transaction, WriteOptions, fail};
use ndlake_dataset::Variable;

use crate::input::InputTensor;
use crate::stacked::Stacked;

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
    /// Tensors' steps go among those of the dimension with this name, in the order of their labels.
    Insert(String),
    /// Sparse tensors are added to the stored ones.
    Add,
}

impl Combine {
    /// This way, unless a user gave a dimension to insert along or asked to add. There may be one of the three.
    pub fn or(self, insert: Option<String>, add: bool) -> Result<Self> {
        Ok(match (self, insert, add) {
            (how, None, false) => how,
            (Combine::Separate, Some(dim), false) => Combine::Insert(dim),
            (Combine::Separate, None, true) => Combine::Add,
            _ => fail!(Invalid, "give at most one of append, stack, region, insert and add"),
        })
    }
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

/// Appends, stacks or back-fills the tensors of one file, and returns the warnings.
pub(crate) fn join_file(
    tx: &mut Transaction,
    tensors: &[(String, &InputTensor)],
    how: &Combine,
    user: &WriteOptions,
) -> Result<Vec<String>> {
    let stacked: Vec<Stacked<'_>> = tensors.iter().map(|(_, tensor)| Stacked::new(tensor.source())).collect();
    let mut variables = Vec::new();
    for ((name, tensor), stacked) in tensors.iter().zip(&stacked) {
        let mut variable =
            Variable::new(name.clone(), tensor.source(), tensor.options_with(user, tx.find(name)?.is_none()));
        let is_coordinate = variable
            .options
            .dims
            .as_ref()
            .is_some_and(|dims| dims.len() == 1 && name.rsplit('/').next() == Some(&dims[0]));
        if let (Combine::Stack(dim), false) = (how, is_coordinate) {
            stacked.extend_options(&mut variable.options, dim);
            variable.source = stacked.source();
        }
        variables.push(variable);
    }
    let is_dataset = tensors.iter().all(|(_, tensor)| tensor.name.is_some());
    Ok(match how {
        Combine::Append(dim) | Combine::Stack(dim) => ndlake_dataset::append(tx, &variables, dim, is_dataset)?.warnings,
        Combine::Region(dim) => ndlake_dataset::back_fill(tx, &variables, dim)?.warnings,
        Combine::Insert(dim) => ndlake_dataset::insert(tx, &variables, dim)?.warnings,
        Combine::Add => ndlake_dataset::add(tx, &variables).map(|()| Vec::new())?,
        Combine::Separate => fail!(Invalid, "separate files are not joined"),
    })
}
