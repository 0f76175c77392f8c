//! Joining a file's tensors to the stored ones, by the rules of `ndlake-dataset`.

use ndlake_core::{Result, Source, Transaction, WriteOptions, fail, overlaid};
use ndlake_dataset::Variable;

use crate::input::InputTensor;
use crate::place::check_storage;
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

/// Gives a tensor that was there before the attributes and the dimension names that the user has asked for.
fn describe_stored(tx: &mut Transaction, name: &str, user: &WriteOptions, dims: Option<&Vec<String>>) -> Result<()> {
    let spec = tx.spec(name)?;
    if let Some(dims) = dims.filter(|_| user.dims.is_some() && spec.dims.is_empty()) {
        tx.set_dims(name, dims.clone())?;
    }
    match &user.attributes {
        Some(attributes) => tx.set_attributes(name, overlaid(spec.attributes, attributes.clone())),
        None => Ok(()),
    }
}

/// Appends, stacks or back-fills the tensors of one file, and returns the warnings.
pub(crate) fn join_file(
    tx: &mut Transaction,
    tensors: &[(String, &InputTensor)],
    how: &Combine,
    user: &WriteOptions,
) -> Result<Vec<String>> {
    let shaped = Vec::from_iter(tensors.iter().map(|(_, tensor)| tensor.shaped(user.shape.as_deref())));
    let sources = Vec::from_iter(
        tensors
            .iter()
            .zip(&shaped)
            .map(|((_, tensor), shaped)| shaped.as_ref().map_or(tensor.source(), |cells| Source::Sparse(cells))),
    );
    let stacked = Vec::from_iter(sources.iter().map(|&source| Stacked::new(source)));
    let mut variables = Vec::new();
    let mut stored = Vec::new();
    for (index, (name, tensor)) in tensors.iter().enumerate() {
        let old = tx.find(name)?;
        let mut variable = Variable::new(name.clone(), sources[index], tensor.options_with(user, old.is_none()));
        if shaped[index].is_some() {
            variable.options.shape = None;
        }
        let is_coordinate = variable
            .options
            .dims
            .as_ref()
            .is_some_and(|dims| dims.len() == 1 && name.rsplit('/').next() == Some(&dims[0]));
        if let (Combine::Stack(dim), false) = (how, is_coordinate) {
            stacked[index].extend_options(&mut variable.options, dim);
            variable.source = stacked[index].source();
        }
        if let Some(old) = old {
            // A file's own fill value is for the join to judge.
            let mut asked = variable.options.clone();
            asked.fill = user.fill.clone();
            // Labels stay exact, whatever is asked for the data.
            let is_label = variable.options.tolerance == Some(0.0);
            asked.tolerance = user.tolerance.filter(|&tolerance| tolerance == 0.0 || !is_label);
            check_storage(name, &old, &asked)?;
            stored.push(index);
        }
        variables.push(variable);
    }
    let is_dataset = tensors.iter().all(|(_, tensor)| tensor.name.is_some());
    let warnings = match how {
        Combine::Append(dim) | Combine::Stack(dim) => ndlake_dataset::append(tx, &variables, dim, is_dataset)?.warnings,
        Combine::Region(dim) => ndlake_dataset::back_fill(tx, &variables, dim)?.warnings,
        Combine::Insert(dim) => ndlake_dataset::insert(tx, &variables, dim)?.warnings,
        Combine::Add => ndlake_dataset::add(tx, &variables).map(|()| Vec::new())?,
        Combine::Separate => fail!(Invalid, "separate files are not joined"),
    };
    for variable in stored.into_iter().map(|index| &variables[index]) {
        describe_stored(tx, &variable.name, user, variable.options.dims.as_ref())?;
    }
    Ok(warnings)
}
