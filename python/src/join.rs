//! New variables and the ways to join them, between Python's tuples and the types of `ndlake-dataset`.

use ndlake_core::{Result, fail};
use ndlake_dataset::{Combine, IfStored, NewVariable, Placement, Window};
use pyo3::prelude::*;

use crate::convert::{Data, Storing};

/// A variable to join. `if_stored` is "agree", "keep", "update" or "replace".
#[derive(FromPyObject)]
pub struct Variable {
    name: String,
    cells: Data,
    storing: Storing,
    if_stored: String,
    is_deferred: bool,
}

/// The start and the stop of a slice, or `None` for the steps that have the new labels.
type Steps = Option<(Option<i64>, Option<i64>)>;

/// Each way to join with its dimension if it is asked for, or else the windows of a region.
#[derive(FromPyObject)]
pub struct Way {
    named: Vec<(String, Option<String>)>,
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

/// Lends `work` the variables, whose cells stay in Python's memory.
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

/// A [`Placement`], as a dict.
#[derive(IntoPyObject)]
pub struct Placed {
    name: String,
    order: Vec<usize>,
    steps: Vec<Option<Vec<u64>>>,
    origin: Vec<u64>,
    has_old_cells: bool,
}

impl From<Placement> for Placed {
    fn from(Placement { name, order, steps, origin, has_old_cells, .. }: Placement) -> Self {
        Placed { name, order, steps, origin, has_old_cells }
    }
}
