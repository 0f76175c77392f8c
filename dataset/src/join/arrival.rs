//! Arrivals: new variables on their way into a stored dataset.
//!
//! A join reorders an arrival's axes and steps to fit the stored variable. An [`Arrival`] keeps its description and its
//! cells consistent through those changes. The cells of a *deferred* arrival are not at hand: the caller writes them
//! after the join. A *table*, such as an imported CSV file, keeps its labels in attributes instead of coordinates.

use ndlake_core::{Attributes, DenseSource, Region, Result, Source, Transaction, WriteOptions, fail, is_within};

use super::arranged::Arranged;
use super::new_variable::{IfStored, NewVariable, Placement};
use crate::cf::Value;
use crate::dimension::{Dimension, TABLE_LABELS, table_key, table_labels};
use crate::group::Group;
use crate::variable::{Role, Variable};

/// A [`NewVariable`] with its place among the other new ones, and its cells as far as they have been arranged.
#[derive(Clone)]
pub(super) struct Arrival<'a> {
    /// The description of `cells`, as they are arranged by now.
    pub variable: Variable,
    pub cells: Arranged<'a>,
    /// The caller's options. [`Arrival::options`] updates their dimensions and attributes from `variable`.
    options: WriteOptions,
    pub added_attributes: Attributes,
    pub if_stored: IfStored,
    pub is_deferred: bool,
    /// Whether the lake has been found to hold the same values, so that there are no cells to write.
    pub is_settled: bool,
}

/// Whether the new variables lack the dimension along which they are joined, and are one step of it.
#[derive(Clone, Copy)]
pub(super) enum OneStep<'a> {
    /// The variables are taken as they are.
    No,
    /// All variables but coordinates are one step of the named dimension.
    Stacked(&'a str),
    /// The variables are one step only if they come with a scalar of this name, which is the step's label.
    IfScalar(&'a str),
}

impl<'a> Arrival<'a> {
    pub fn name(&self) -> &str {
        &self.variable.name
    }

    /// False if the arrival only says which labels the other arrivals have.
    pub fn is_written(&self) -> bool {
        self.if_stored != IfStored::Refer
    }

    pub fn is_dense(&self) -> bool {
        matches!(self.cells.source(), Source::Dense(_))
    }

    /// Whether the arrival came with names for its axes, and has not merely taken those of the stored variable.
    pub fn names_its_axes(&self) -> bool {
        self.options.dims.is_some()
    }

    /// Whether the arrival came with attributes that say what its cells mean. The labels of a table do not count.
    pub fn states_its_meaning(&self) -> bool {
        self.options.attributes.is_some() && !self.has_only_labels()
    }

    /// Whether the arrival's only attributes are the labels of a table.
    pub fn has_only_labels(&self) -> bool {
        let attributes = &self.variable.spec.attributes;
        !attributes.is_empty() && attributes.keys().all(|key| TABLE_LABELS.contains(&key.as_str()))
    }

    /// The options for storing the arrival whole.
    pub fn options(&self) -> WriteOptions {
        let mut options = self.options.clone();
        if !self.variable.spec.dims.is_empty() && self.names_its_axes() {
            options.dims = Some(self.variable.spec.dims.clone());
        }
        options.attributes = options.attributes.map(|_| self.variable.spec.attributes.clone());
        options
    }

    /// The cells as a dense source. Fails if they are sparse or deferred.
    pub fn dense(&self) -> Result<&dyn DenseSource> {
        match self.cells.source() {
            Source::Dense(_) if self.is_deferred => {
                fail!(Invalid, "its cells must be compared or converted; load them first")
            }
            Source::Dense(source) => Ok(source),
            Source::Sparse(_) => fail!(Invalid, "a sparse tensor must have the dimension along which it is joined"),
        }
    }

    /// The decoded values of a box.
    pub fn values(&self, region: &Region) -> Result<Vec<Value>> {
        self.variable.coding().values(&self.dense()?.read(region)?.into_bytes()?)
    }

    /// Where the caller must write the deferred cells, if they begin at `origin`.
    pub fn placement(&self, origin: Vec<u64>) -> Placement {
        Placement {
            name: self.name().to_owned(),
            order: self.cells.order.clone(),
            steps: self.cells.steps.iter().map(|steps| steps.as_deref().map(<[u64]>::to_vec)).collect(),
            origin,
            has_old_cells: false,
        }
    }

    /// Makes the arrival one step of a new first axis. `rest` names the other axes if they have no names yet.
    pub fn add_axis(&mut self, dimension: Dimension, rest: Option<&[String]>) {
        let spec = &mut self.variable.spec;
        let rank = spec.shape.len();
        // The user may have named all axes, or given chunks for all.
        let named_in_full = self.options.dims.take().filter(|dims| dims.len() > rank);
        if spec.dims.len() != rank {
            spec.dims = rest.map_or_else(|| (1..=rank).map(|axis| format!("d{axis}")).collect(), <[String]>::to_vec);
        }
        spec.dims.insert(0, dimension.name().to_owned());
        if let Some(dims) = named_in_full {
            spec.dims = dims;
        }
        spec.shape.insert(0, 1);
        self.options.dims = Some(spec.dims.clone());
        if let Some(chunks) = self.options.chunks.as_mut().filter(|chunks| chunks.len() <= rank) {
            chunks.insert(0, 1);
        }
        self.variable.dimensions.insert(0, dimension);
        self.cells.add_axis();
    }

    /// Puts the axes in the order of the dimension names `stored`.
    pub fn order_axes_like(&mut self, stored: &[String]) -> Result<()> {
        let own = match &self.options.dims {
            Some(own) if !stored.is_empty() && self.variable.spec.dims != stored => own,
            _ => return Ok(()),
        };
        let order = Vec::from_iter(stored.iter().filter_map(|dim| own.iter().position(|own| own == dim)));
        let rank = self.variable.dimensions.len();
        if stored.len() != rank || own.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
            fail!(
                Mismatch,
                "it already exists with different dimension names: the new cells have the dimensions {own:?}, and the stored ones {stored:?}"
            );
        }

        self.cells.permute(&order);
        let variable = &mut self.variable;
        variable.dimensions = order.iter().map(|&axis| variable.dimensions[axis].clone()).collect();
        variable.spec.shape = order.iter().map(|&axis| variable.spec.shape[axis]).collect();
        variable.spec.dims = stored.to_vec();
        if let Some(chunks) = self.options.chunks.as_mut().filter(|chunks| chunks.len() == rank) {
            *chunks = order.iter().map(|&axis| chunks[axis]).collect();
        }
        Ok(())
    }

    /// Keeps these steps, in this order, of an axis that must have the length `len`.
    pub fn take(&mut self, axis: usize, len: u64, steps: &[u64]) -> Result<()> {
        if steps.iter().copied().eq(0..len) {
            return Ok(());
        }
        let spec = &mut self.variable.spec;
        if self.cells.stated_shape().is_none_or(|shape| shape[axis] != len) {
            fail!(Mismatch, "it has {} steps along axis {axis}, and {len} labels for them", spec.shape[axis]);
        }
        if let (Some(labels), Some(key)) = (table_labels(spec, axis), table_key(spec.shape.len(), axis)) {
            let label = |step: &u64| labels.get(*step as usize).cloned().unwrap_or_default();
            spec.attributes.insert(key.to_owned(), steps.iter().map(label).collect());
        }
        spec.shape[axis] = steps.len() as u64;
        self.cells.take(axis, steps);
        Ok(())
    }

    /// [`Arrival::take`] for each axis that is `dimension`.
    pub fn take_along(&mut self, dimension: &Dimension, len: u64, steps: &[u64]) -> Result<()> {
        if self.variable.is_ragged_along(dimension.name()) && !steps.iter().copied().eq(0..len) {
            fail!(Invalid, "ragged rows cannot be reordered or overwritten; drop their steps, and insert them");
        }
        for axis in 0..self.variable.dimensions.len() {
            if self.variable.dimensions[axis] == *dimension {
                self.take(axis, len, steps)?;
            }
        }
        Ok(())
    }
}

/// Gives each arrival the dimensions, role and references that it has among the other arrivals.
fn relate(arrivals: &mut [Arrival<'_>]) -> Result<()> {
    let specs = arrivals.iter().map(|new| (new.name().to_owned(), new.variable.spec.clone()));
    let group = Group::described(specs)?;
    for new in arrivals {
        if let Some(variable) = group.get(new.name()) {
            new.variable = variable.clone();
        }
    }
    Ok(())
}

/// Whether a variable that comes with the scalar `label` belongs to that step. Other labels hold for all steps.
fn is_of_step(variable: &Variable, label: &Variable) -> bool {
    variable.name == label.name
        || variable.role == Role::Data
        || label.references.contains(&variable.name) && variable.role == Role::Bounds
}

/// Gives a leading axis of length 1 to the arrivals that are one step of the joined dimension.
fn add_step_axes(tx: &Transaction, arrivals: &mut [Arrival<'_>], step: OneStep<'_>) -> Result<()> {
    let (OneStep::Stacked(dim) | OneStep::IfScalar(dim)) = step else { return Ok(()) };
    let is_label = |variable: &&Variable| variable.spec.shape.is_empty() && variable.short_name() == dim;
    let labels = Vec::from_iter(arrivals.iter().map(|new| &new.variable).filter(is_label).cloned());
    for new in arrivals.iter_mut() {
        let around = labels.iter().filter(|label| is_within(new.variable.group(), label.group()));
        let label = around.max_by_key(|label| label.group().len());
        let stored = tx.find(new.name())?.map(|stored| stored.dims);
        let gains_axis = match (step, label, &stored) {
            (OneStep::Stacked(_), ..) => new.variable.role != Role::Coordinate,
            (_, None, _) => false,
            _ if !new.variable.axes_named(dim).is_empty() => false,
            (.., Some(stored)) => stored.iter().any(|own| own == dim),
            (_, Some(label), None) => is_of_step(&new.variable, label),
        };

        let rank = new.variable.dimensions.len();
        if gains_axis {
            let stored = stored.filter(|dims| dims.len() == rank + 1 && dims[0] == dim);
            new.add_axis(Dimension::unlabelled(dim), stored.as_ref().map(|dims| &dims[1..]));
        } else if let Some(chunks) = new.options.chunks.as_mut().filter(|chunks| chunks.len() == rank + 1) {
            chunks.remove(0);
        }
    }
    relate(arrivals)
}

/// Renames a new coordinate to the stored one in a group further up, if the stored variables of its group use that one.
fn adopt_inherited_names(tx: &Transaction, arrivals: &mut [Arrival<'_>]) -> Result<()> {
    let mut has_changed = false;
    for index in 0..arrivals.len() {
        let Arrival { variable, if_stored, .. } = &arrivals[index];
        if variable.role != Role::Coordinate || if_stored.starts_afresh() {
            continue;
        }
        let dimension = Dimension::find(tx, variable.group(), variable.dimensions[0].name())?;
        let Some(name) = dimension.coordinate().filter(|name| arrivals.iter().all(|new| new.name() != *name)) else {
            continue;
        };
        let group = Group::open(tx, variable.group())?;
        let is_inside = |member: &Variable| is_within(&member.name, variable.group());
        if dimension.home() != variable.dimensions[0].home() && group.members(&dimension).any(is_inside) {
            arrivals[index].variable.name = name.to_owned();
            has_changed = true;
        }
    }
    if has_changed { relate(arrivals) } else { Ok(()) }
}

/// Makes arrivals of the new variables. One that joins a stored variable, and does not name its axes, takes the stored
/// names.
pub(super) fn arrive<'a>(
    tx: &Transaction,
    variables: &[NewVariable<'a>],
    step: OneStep<'_>,
) -> Result<Vec<Arrival<'a>>> {
    let mut arrivals = Vec::new();
    for new in variables {
        let mut spec = new.spec();
        let joins = !new.if_stored.starts_afresh() && !matches!(step, OneStep::Stacked(_));
        if new.options.dims.is_none() && joins {
            let stored = tx.find(&new.name)?.filter(|stored| stored.shape.len() == spec.shape.len());
            spec.dims = stored.map(|stored| stored.dims).unwrap_or_default();
        }
        arrivals.push(Arrival {
            variable: Variable::new(new.name.clone(), spec, Vec::new()),
            cells: Arranged::new(new.source),
            options: new.options.clone(),
            added_attributes: new.added_attributes.clone(),
            if_stored: new.if_stored,
            is_deferred: new.is_deferred,
            is_settled: false,
        });
    }
    relate(&mut arrivals)?;
    add_step_axes(tx, &mut arrivals, step)?;
    adopt_inherited_names(tx, &mut arrivals)?;
    Ok(arrivals)
}
