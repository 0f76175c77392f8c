//! [`Combine`]: the ways to join new variables to the stored ones, as a value that a front end can choose by name.
//!
//! An *arrival* is a new variable on its way into the lake. The cells of a *deferred* arrival are not at hand: the
//! caller writes them after the join.

use std::collections::BTreeSet;

use ndlake_core::{Result, Transaction, fail};

use super::append::{append, extend, insert, stack};
use super::arrival::{Arrival, OneStep, arrive};
use super::new_variable::{IfStored, Joined, NewVariable};
use super::parts::add;
use super::region::{Window, back_fill, overwrite};
use super::upsert::upsert;
use super::whole::write;
use crate::cf::Coding;
use crate::group::Group;
use crate::variable::{Role, Variable, categories_of};

/// How new variables, and those already in the lake, go together.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// Writes each variable whole: [`write`].
    #[default]
    Separate,
    /// Appends along the dimension with this name or number: [`append`].
    Append(String),
    /// Appends tensors that need not be a dataset: [`extend`].
    Extend(String),
    /// Appends the variables as one step of a new first dimension with this name: [`stack`].
    Stack(String),
    /// Overwrites the steps of this dimension that have the new labels: [`back_fill`].
    Region(String),
    /// Overwrites these windows of some dimensions: [`overwrite`].
    Windows(Vec<(String, Window)>),
    /// Inserts the new steps into this dimension, in the order of their labels: [`insert`].
    Insert(String),
    /// Overwrites the steps of this dimension that exist, and inserts the others: [`upsert`].
    Upsert(String),
    /// Adds the cells of sparse variables to the stored ones: [`add`].
    Add,
}

impl Combine {
    /// The way that a user has chosen. `ways` has each way's name, with a dimension if the user asked for that way.
    pub fn chosen<'a>(ways: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Result<Combine> {
        let mut given = ways.into_iter().filter_map(|(way, dim)| Some((way, dim?)));
        let Some((way, dim)) = given.next() else { return Ok(Combine::Separate) };
        if let Some((other, _)) = given.next() {
            fail!(Invalid, "give at most one way to join, not {way} and {other}");
        }
        Ok(match way {
            "append" => Combine::Append(dim),
            "extend" => Combine::Extend(dim),
            "stack" => Combine::Stack(dim),
            "region" => Combine::Region(dim),
            "insert" => Combine::Insert(dim),
            "upsert" => Combine::Upsert(dim),
            "add" => Combine::Add,
            _ => fail!(Invalid, "there is no way to join that is called {way:?}"),
        })
    }

    /// The dimension that gains steps. Work that only adds steps can be done again on a newer version.
    pub fn growing(&self) -> Option<&str> {
        match self {
            Combine::Append(dim)
            | Combine::Extend(dim)
            | Combine::Stack(dim)
            | Combine::Insert(dim)
            | Combine::Upsert(dim) => Some(dim),
            _ => None,
        }
    }

    /// Joins the variables to the stored ones. With `is_dataset`, all variables of a group must grow alike.
    pub fn apply(&self, tx: &mut Transaction, variables: &[NewVariable<'_>], is_dataset: bool) -> Result<Joined> {
        match self {
            Combine::Separate => write(tx, variables, &BTreeSet::new()),
            Combine::Append(dim) => append(tx, variables, dim, is_dataset),
            Combine::Extend(dim) => extend(tx, variables, dim),
            Combine::Stack(dim) => stack(tx, variables, dim, is_dataset),
            Combine::Region(dim) => back_fill(tx, variables, dim),
            Combine::Windows(windows) => overwrite(tx, variables, windows),
            Combine::Insert(dim) => insert(tx, variables, dim),
            Combine::Upsert(dim) => upsert(tx, variables, dim),
            Combine::Add => add(tx, variables, false),
        }
    }

    /// The dimensions along which cells are placed; `None` if all of them are.
    fn dimensions(&self) -> Option<Vec<&str>> {
        match self {
            Combine::Separate => Some(Vec::new()),
            Combine::Windows(windows) if windows.is_empty() => None,
            Combine::Windows(windows) => Some(windows.iter().map(|(dim, _)| &dim[..]).collect()),
            Combine::Region(dim) => Some(vec![dim]),
            _ => self.growing().map(|dim| vec![dim]),
        }
    }

    /// The names of those variables that cannot be deferred, since their cells are compared, converted or moved.
    pub fn cells_needed(&self, tx: &Transaction, variables: &[NewVariable<'_>]) -> Result<Vec<String>> {
        let dimensions = self.dimensions();
        let step = match self {
            Combine::Region(dim) => OneStep::IfScalar(dim),
            _ => self.growing().map_or(OneStep::No, OneStep::IfScalar),
        };
        let arrivals = arrive(tx, variables, step)?;
        let stored = Group::around(tx, arrivals.iter().map(|new| (new.name(), &new.variable.spec.dims[..])))?;

        let written = arrivals.iter().filter(|new| new.if_stored != IfStored::Keep);
        let written = BTreeSet::from_iter(written.map(|new| new.name()));
        let stays = |name: &str| !written.contains(name);
        let staying =
            stored.variables().filter(|old| old.role == Role::Data && (self.growing().is_some() || stays(&old.name)));
        let relied_on = BTreeSet::from_iter(stored.describing(staying).into_iter().map(|old| old.name()));

        let is_needed = |new: &&Arrival<'_>| {
            let variable = &new.variable;
            let has_dimension = |dims: &Vec<&str>| dims.iter().any(|dim| !variable.axes_named(dim).is_empty());
            let is_placed = dimensions.as_ref().is_none_or(has_dimension);
            let is_moved = is_placed && matches!(self, Combine::Insert(_) | Combine::Upsert(_));
            let is_appended = is_placed && self.growing().is_some();
            let must_agree = relied_on.contains(new.name()) && !is_appended;
            variable.role == Role::Coordinate
                || is_moved
                || stored.get(new.name()).is_some_and(|old| must_agree || is_converted_or_compared(new, old, is_placed))
        };
        let needed = arrivals.iter().filter(|new| new.is_deferred).filter(is_needed);
        Ok(needed.map(|new| new.name().to_owned()).collect())
    }
}

/// Whether the cells of a new variable are converted for the stored one, or compared with it. `is_placed` says that
/// they go into a part of the stored variable, along a joined dimension.
fn is_converted_or_compared(new: &Arrival<'_>, old: &Variable, is_placed: bool) -> bool {
    let variable = &new.variable;
    let coding = variable.coding();
    let is_converted = coding.is_date() || coding.is_time() && !coding.counts_like(&old.coding());
    let is_categorical = variable.role == Role::Categories || categories_of(&variable.name, &variable.spec).is_some();
    match new.if_stored {
        IfStored::Replace | IfStored::Force => false,
        _ if is_converted || is_categorical => true,
        _ if is_placed => Coding::of(&variable.spec).valid_range() != Coding::of(&old.spec).valid_range(),
        if_stored => if_stored == IfStored::Agree,
    }
}
