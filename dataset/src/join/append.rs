//! Appending, stacking and inserting steps along one dimension.

use ndlake_core::{Result, Transaction};

use super::arrival::OneStep;
use super::growth::{Growth, Together};
use super::new_variable::{Joined, NewVariable};

/// Appends along `dim`. `step` says whether the variables lack that dimension and are one step of it, and `together`
/// says which stored variables must get the new steps too.
fn append_with(
    tx: &mut Transaction,
    variables: &[NewVariable<'_>],
    step: OneStep<'_>,
    dim: &str,
    together: Together,
) -> Result<Joined> {
    tx.as_one(|tx| {
        let mut growth = Growth::prepare(tx, variables, step, dim, together)?;
        growth.append_all(true)?;
        growth.finish()
    })
}

/// Appends the variables that have the dimension `dim`, given by name or number, and creates the new ones.
/// If `dim` is a scalar among them, they are one step.
///
/// Axes and the labels of the other dimensions are put in the stored order, times in the stored units, and categories
/// are united. With `is_dataset`, all variables of a group must end up equally long.
pub fn append(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str, is_dataset: bool) -> Result<Joined> {
    append_with(tx, variables, OneStep::IfScalar(dim), dim, if is_dataset { Together::All } else { Together::None })
}

/// [`append`] for tensors that need not be a dataset. Only those that share a coordinate must grow together.
pub fn extend(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str) -> Result<Joined> {
    append_with(tx, variables, OneStep::No, dim, Together::Labelled)
}

/// [`append`] in which each variable, apart from the coordinates of its dimensions, is one step of `dim`.
pub fn stack(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str, is_dataset: bool) -> Result<Joined> {
    append_with(tx, variables, OneStep::Stacked(dim), dim, if is_dataset { Together::All } else { Together::None })
}

/// Like [`append`], but each new step goes to the place that its label has among the stored labels.
pub fn insert(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str) -> Result<Joined> {
    tx.as_one(|tx| {
        let mut growth = Growth::prepare(tx, variables, OneStep::IfScalar(dim), dim, Together::All)?;
        let coordinates = growth.coordinates(dim)?;
        growth.append_all(false)?;
        for index in coordinates {
            let coordinate = growth.growing[index].variable.name.clone();
            growth.sort_in(&coordinate)?;
        }
        growth.finish()
    })
}
