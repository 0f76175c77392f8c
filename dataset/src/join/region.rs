//! Overwriting a box of a dataset. The box is given by labels or by indices, as a [`Window`] on some dimensions.
//!
//! An *arrival* is a new variable on its way into the lake. It is *settled* once the lake is known to hold the same
//! values. A *table*, such as an imported CSV file, keeps its labels in attributes instead of coordinates.

use std::collections::BTreeMap;

use ndlake_core::{Index, Region, Result, Selection, Transaction, fail};

use super::align::Replaced;
use super::arrival::{Arrival, OneStep, arrive};
use super::new_variable::{IfStored, Joined, NewVariable};
use super::pair::Pair;
use super::state::{Join, about_tensor};
use super::{table, whole};
use crate::cf::Value;
use crate::dimension::{Dimension, table_labels};
use crate::labels::{Place, places};
use crate::variable::{Role, Variable};

/// The steps of one dimension that a region covers.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Window {
    /// The steps that have the new labels, or all steps if there are no labels.
    Auto,
    /// The steps from a start to a stop, as in a Python slice.
    Slice(Option<i64>, Option<i64>),
}

impl Window {
    /// Where `count` new steps begin among `len` stored ones, if labels do not say.
    fn start(&self, dim: &str, len: u64, count: u64) -> Result<u64> {
        let (start, stop) = if let Window::Slice(start, stop) = self { (*start, *stop) } else { (None, None) };
        let selection = Selection::new(&[Index::Slice(start, stop, None)], &[len])?;
        if selection.volume() != count {
            fail!(Mismatch, "the region has {} steps of {dim:?}, and the dataset {count}", selection.volume());
        }
        Ok(selection.bounds().origin[0])
    }
}

/// The windows of one overwrite.
struct Windows<'w> {
    /// The windows that the caller gave, by dimension name.
    by_name: &'w [(String, Window)],
    /// Where the labels of the new coordinates begin among the stored ones.
    found: BTreeMap<Dimension, u64>,
}

impl Windows<'_> {
    fn of(&self, dimension: &Dimension) -> Option<&Window> {
        self.by_name.iter().find(|(name, _)| name == dimension.name()).map(|(_, window)| window)
    }

    /// Whether a variable has a dimension with a window. If no windows were given, this holds for every variable.
    fn apply_to(&self, variable: &Variable) -> bool {
        self.by_name.is_empty() || variable.dimensions.iter().any(|dimension| self.of(dimension).is_some())
    }

    /// The stored cells that a new variable overwrites.
    fn box_of(&self, new: &Arrival<'_>, stored: &Variable) -> Result<Region> {
        let shape = &stored.spec.shape;
        let extent = new.cells.stated_shape().unwrap_or_else(|| shape.clone());
        let mut region = Region::whole(shape);
        for (axis, dimension) in new.variable.dimensions.iter().enumerate().take(shape.len()) {
            let Some(window) = self.of(dimension) else { continue };
            // A variable that came without the coordinate goes by that of another group.
            let namesake =
                self.found.iter().find(|(other, _)| other.name() == dimension.name()).map(|(_, start)| start);
            region.extent[axis] = extent[axis];
            region.origin[axis] = match self.found.get(dimension).or(namesake) {
                Some(&start) => start,
                None => window.start(dimension.name(), shape[axis], extent[axis])?,
            };
        }
        if region.extent != extent || (0..shape.len()).any(|axis| region.end(axis) > shape[axis]) {
            fail!(Mismatch, "cells of shape {extent:?} at {:?} do not fit its shape {shape:?}", region.origin);
        }
        Ok(region)
    }
}

/// Where the one run of adjacent `known` labels begins that has exactly `labels`. Their order may differ, unless labels
/// repeat or are missing.
fn start_of_run(known: &[Value], labels: &[Value]) -> Result<u64> {
    let starts = match places(known, labels).into_iter().map(Place::step).collect::<Option<Vec<_>>>() {
        Some(mut steps) => {
            steps.sort_unstable();
            let is_run = steps.windows(2).all(|pair| pair[0] + 1 == pair[1]);
            Vec::from_iter(is_run.then(|| steps.first().copied().unwrap_or(0)))
        }
        None => (0..known.len() as u64).filter(|&start| known[start as usize..].starts_with(labels)).collect(),
    };
    match starts[..] {
        [start] => Ok(start),
        _ => fail!(
            Mismatch,
            "the new labels must be one run of the stored ones, and occur {} times; an upsert takes any labels",
            starts.len()
        ),
    }
}

/// The stored steps of `dim` that have the labels of a new table; `None` unless both tables have labels there.
fn window_of_table(tx: &Transaction, table: &Variable, dim: &str) -> Result<Option<Window>> {
    let (&[axis], Some(stored)) = (&table.axes_named(dim)[..], tx.find(&table.name)?) else { return Ok(None) };
    let (Some(known), Some(labels)) = (table_labels(&stored, axis), table_labels(&table.spec, axis)) else {
        return Ok(None);
    };
    let start = start_of_run(&Value::texts(&known), &Value::texts(&labels))? as i64;
    Ok(Some(Window::Slice(Some(start), Some(start + labels.len() as i64))))
}

impl Join<'_> {
    /// Refuses a window on a dimension that either side lacks, or along which ragged rows lie.
    fn check_window_dimension(&self, arrivals: &[Arrival<'_>], dim: &str) -> Result<()> {
        let has_dim = |variable: &Variable| !variable.axes_named(dim).is_empty();
        if !arrivals.iter().any(|new| has_dim(&new.variable)) || !self.before.variables().any(has_dim) {
            fail!(Invalid, "the region's {dim:?} must be a dimension of both the dataset and the stored group");
        }
        if let Some(new) = arrivals.iter().find(|new| new.variable.is_ragged_along(dim)) {
            fail!(
                Invalid,
                "tensor {:?}: ragged rows cannot be overwritten; drop their steps, and insert them",
                new.name()
            );
        }
        Ok(())
    }

    /// The first of the stored steps that have the labels of a new coordinate.
    fn find_run(&mut self, new: &Arrival<'_>, stored: &Variable) -> Result<u64> {
        let known = self.stored_labels(stored, 0..stored.spec.shape[0])?;
        let labels = self.new_labels(new, stored)?;
        start_of_run(&known, &labels)
    }

    /// Finds the stored steps of each new coordinate that has a window, and puts the arrivals in the order of those
    /// steps.
    fn find_windows(&mut self, arrivals: &mut [Arrival<'_>], windows: &mut Windows<'_>) -> Result<()> {
        for index in 0..arrivals.len() {
            let new = &arrivals[index];
            if new.variable.role != Role::Coordinate {
                continue;
            }
            let Some(dimension) = new.variable.dimensions.first().cloned() else { continue };
            let Some(window) = windows.of(&dimension) else { continue };
            if let Some(stored) = self.stored_coordinate(&new.variable)? {
                let count = new.variable.spec.shape[0];
                let start = match window {
                    Window::Auto => self.find_run(new, &stored).map_err(about_tensor(&stored.name))?,
                    _ => window.start(dimension.name(), stored.spec.shape[0], count)?,
                };
                self.order_like_stored(arrivals, index, &stored, start..start + count)?;
                windows.found.insert(dimension, start);
            }
            // The new labels only locate the box, and are not written.
            arrivals[index].if_stored = IfStored::Refer;
        }
        Ok(())
    }

    fn overwrite_one(&mut self, new: &mut Arrival<'_>, windows: &Windows<'_>) -> Result<()> {
        let Some(stored) = self.stored(new.name())? else { return Ok(()) };
        let region = windows.box_of(new, &stored)?;
        table::align(new, &stored.spec, |axis| Some(region.origin[axis]..region.end(axis)))?;
        self.put_box(&Pair::new(new, stored)?, &region, false)
    }
}

fn overwrite_arrivals(
    tx: &mut Transaction,
    mut arrivals: Vec<Arrival<'_>>,
    by_name: &[(String, Window)],
) -> Result<Joined> {
    let mut join = Join::new(tx, &arrivals, false)?;
    let mut windows = Windows { by_name, found: BTreeMap::new() };
    for (dim, _) in by_name {
        join.check_window_dimension(&arrivals, dim)?;
    }

    join.order_axes(&mut arrivals)?;
    join.unite_categories(&mut arrivals)?;
    join.find_windows(&mut arrivals, &mut windows)?;

    let is_overwritten = |new: &Arrival<'_>| windows.apply_to(&new.variable) && new.if_stored == IfStored::Agree;
    if let Some(new) =
        arrivals.iter().find(|new| new.if_stored == IfStored::Agree && join.before.get(new.name()).is_none())
    {
        fail!(Invalid, "the lake has no variable {:?} to overwrite", new.name());
    }

    // `replaced` has the stored variables that keep none of their cells, and `touched` also those of which a box is
    // overwritten.
    let mut touched = whole::replacing(&arrivals);
    let replaced: Replaced =
        if by_name.is_empty() { arrivals.iter().map(|new| new.name().to_owned()).collect() } else { touched.clone() };
    touched.extend(arrivals.iter().filter(|new| is_overwritten(new)).map(|new| new.name().to_owned()));
    join.align_coordinates(&mut arrivals, &replaced, |new| windows.of(&new.variable.dimensions[0]).is_some())?;
    join.check_descriptions(&mut arrivals, &touched, |new, stored| windows.box_of(new, stored).ok())?;

    let (mut overwriting, others): (Vec<_>, Vec<_>) = arrivals.iter().cloned().partition(is_overwritten);
    join.put_whole(&others)?;
    for new in overwriting.iter_mut().filter(|new| !new.is_settled) {
        join.overwrite_one(new, &windows).map_err(about_tensor(new.name()))?;
    }
    join.finish(&arrivals)
}

/// Overwrites the box that has these windows of some dimensions, and is whole in all others.
///
/// The rules of [`append`](crate::append()) apply, but no variable is created, and any may be left out.
pub fn overwrite(tx: &mut Transaction, variables: &[NewVariable<'_>], windows: &[(String, Window)]) -> Result<Joined> {
    tx.as_one(|tx| overwrite_arrivals(tx, arrive(tx, variables, OneStep::No)?, windows))
}

/// [`overwrite`] for the steps of `dim` that have the labels of the coordinate among `variables`, which may be a scalar.
pub fn back_fill(tx: &mut Transaction, variables: &[NewVariable<'_>], dim: &str) -> Result<Joined> {
    let arrivals = arrive(tx, variables, OneStep::IfScalar(dim))?;
    if let [table] = &arrivals[..]
        && let Some(window) = window_of_table(tx, &table.variable, dim).map_err(about_tensor(table.name()))?
    {
        return tx.as_one(|tx| overwrite_arrivals(tx, arrivals, &[(dim.to_owned(), window)]));
    }

    let is_coordinate =
        |new: &&Arrival<'_>| new.variable.role == Role::Coordinate && new.variable.dimensions[0].name() == dim;
    let Some(coordinate) = arrivals.iter().find(is_coordinate) else {
        fail!(Invalid, "the new data has no coordinate {dim:?}, to say where it belongs");
    };
    if Dimension::find(tx, coordinate.variable.group(), dim)?.coordinate().is_none() {
        fail!(Invalid, "the lake has no variable {:?} to overwrite", coordinate.name());
    }
    tx.as_one(|tx| overwrite_arrivals(tx, arrivals, &[(dim.to_owned(), Window::Auto)]))
}
