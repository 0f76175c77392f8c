//! Converts the arguments and results of a join between Python's objects and the types of `ndlake-dataset`. To *join*
//! is to add new variables to a stored dataset along a dimension, as appending, inserting or overwriting steps does.

use ndlake_core::{Result, fail};
use ndlake_dataset::{Combine, IfStored, NewVariable, Placement, Window};
use pyo3::prelude::*;

use crate::buffer::Data;
use crate::convert::Storing;

/// A variable to join.
#[derive(FromPyObject)]
pub struct Variable {
    name: String,
    cells: Data,
    storing: Storing,
    /// What to do if the lake has the variable: "agree", "keep", "update" or "replace". See [`IfStored`].
    if_stored: String,
    /// Whether `cells` gives only the dtype and shape, and the caller writes the cells after the join.
    is_deferred: bool,
}

/// The start and the stop of a slice, or `None` for the steps that have the new labels.
type Steps = Option<(Option<i64>, Option<i64>)>;

/// How the variables are joined to the stored ones.
#[derive(FromPyObject)]
pub struct Way {
    /// The name of each way, such as "append", with its dimension if the user chose that way.
    named: Vec<(String, Option<String>)>,
    /// The steps to overwrite along each dimension. If they are given, `named` is ignored.
    windows: Option<Vec<(String, Steps)>>,
}

impl Way {
    pub fn combine(&self) -> Result<Combine> {
        let window = |(dim, steps): &(String, Steps)| {
            (dim.clone(), steps.map_or(Window::Auto, |(start, stop)| Window::Slice(start, stop)))
        };
        match &self.windows {
            Some(windows) => Ok(Combine::Windows(windows.iter().map(window).collect())),
            None => Combine::chosen(self.named.iter().map(|(way, dim)| (&way[..], dim.clone()))),
        }
    }
}

fn if_stored(name: &str) -> Result<IfStored> {
    Ok(match name {
        "agree" => IfStored::Agree,
        "keep" => IfStored::Keep,
        "update" => IfStored::Update,
        "replace" => IfStored::Replace,
        _ => fail!(Invalid, "a stored variable cannot be made to {name:?}"),
    })
}

/// Calls `work` with the variables, whose cells stay in Python's memory.
pub fn with_variables<T>(variables: &[Variable], work: impl FnOnce(&[NewVariable<'_>]) -> Result<T>) -> Result<T> {
    let cells = variables.iter().map(|variable| variable.cells.lend()).collect::<Result<Vec<_>>>()?;
    let mut lent = Vec::new();
    for (variable, cells) in variables.iter().zip(&cells) {
        let mut new = NewVariable::new(variable.name.clone(), cells.source(), variable.storing.clone().options()?);
        new.if_stored = if_stored(&variable.if_stored)?;
        new.is_deferred = variable.is_deferred;
        lent.push(new);
    }
    work(&lent)
}

/// Where the caller must write a deferred variable's cells: a [`Placement`], which Python gets as a dict.
#[derive(IntoPyObject)]
pub struct Placed {
    name: String,
    /// For each axis of the tensor, the variable's axis.
    order: Vec<usize>,
    /// For each axis of the tensor, the variable's steps in the order of writing; `None` for all steps as they are.
    steps: Vec<Option<Vec<u64>>>,
    origin: Vec<u64>,
    /// Whether the tensor is being replaced, but keeps its old cells until the caller writes.
    has_old_cells: bool,
}

impl From<Placement> for Placed {
    fn from(Placement { name, order, steps, origin, has_old_cells, .. }: Placement) -> Self {
        Placed { name, order, steps, origin, has_old_cells }
    }
}
