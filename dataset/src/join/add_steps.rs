//! Giving a dimension new steps, in which the cells of all its variables are missing at first.

use arrow::array::ArrayRef;
use ndlake_core::{Array, DType, DenseSource, Result, Source, Transaction, WriteOptions, fail};

use super::append::append;
use super::new_variable::NewVariable;
use super::upsert::upsert;
use crate::cf;
use crate::group::Group;
use crate::labels::{Labels, Place, ValueBudget, places};
use crate::variable::{Role, Variable};

/// New labels as cells, with the attributes that decode them. They have the coordinate's own dtype and units if those
/// hold them. Dates otherwise get a finer unit, to which the join then converts the coordinate.
fn labels_for(coordinate: &Variable, labels: &ArrayRef) -> Result<(Array<'static>, WriteOptions)> {
    let own_dtype = coordinate.spec.dtype;
    let own_attributes = &coordinate.spec.attributes;
    let mut forms = vec![(own_dtype, own_attributes.clone())];
    if coordinate.coding().is_date() {
        forms.extend(cf::finer_forms(own_dtype, own_attributes));
    }

    let mut refusal = None;
    for (dtype, attributes) in forms {
        let cells = cf::Coding::new(dtype, &attributes).cells_from_arrow(labels);
        // A cast to a coarser time rounds, so the cells must also convert back to the same labels.
        let is_exact = |cells: &Vec<u8>| {
            let back = dtype
                .to_arrow(cells.clone())
                .ok()
                .and_then(|back| arrow::compute::cast(&back, labels.data_type()).ok());
            !matches!(dtype, DType::DateTime64(_)) || back.is_some_and(|back| *back == **labels)
        };
        match cells {
            Ok(cells) if is_exact(&cells) => {
                let mut options = WriteOptions::default();
                options.attributes = Some(attributes);
                return Ok((Array::new(dtype, &[labels.len() as u64], cells)?, options));
            }
            Ok(_) => {}
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    match refusal {
        Some(error) => Err(error.about(format_args!("the coordinate {:?}", coordinate.name))),
        None => fail!(Mismatch, "the coordinate {:?} cannot hold the new labels", coordinate.name),
    }
}

/// The step that each of `labels` has in the coordinate `name`; `None` for a label that it lacks.
pub fn find_steps(tx: &mut Transaction, name: &str, labels: &ArrayRef) -> Result<Vec<Option<u64>>> {
    let group = Group::named(tx, [name])?;
    let Some(coordinate) = group.get(name) else { fail!(Invalid, "there is no coordinate {name:?}") };
    let budget = ValueBudget::of(tx.lake());
    let stored = Labels::held_by(tx, coordinate, budget)?;

    let (cells, options) = labels_for(coordinate, labels)?;
    let coding = cf::Coding::new(cells.dtype(), &options.attributes.unwrap_or_default());
    let wanted = coding.values(&cells.into_bytes()?)?;
    let step = |place| match place {
        Place::Ambiguous => fail!(Mismatch, "a label is NaN, or stands more than once in the coordinate {name:?}"),
        place => Ok(place.step()),
    };
    places(&stored.values, &wanted).into_iter().map(step).collect()
}

/// Adds steps to the dimension that is the axis `axis` of the tensor `name`, in all variables that have it.
///
/// If the dimension has a coordinate, each of `labels` gets a step in its place among the others. Otherwise that many
/// steps go to the end. Returns the variables whose new cells the caller must set: bounds, and those in which nothing
/// marks a cell as missing.
pub fn add_steps(tx: &mut Transaction, name: &str, axis: usize, labels: &ArrayRef) -> Result<Vec<String>> {
    let spec = tx.spec(name)?;
    if spec.dims.is_empty() {
        fail!(OutOfRange, "an index is out of range for {name:?}, whose axes have no names; resize it first");
    }
    if axis >= spec.dims.len() {
        fail!(OutOfRange, "{name:?} has no axis {axis}");
    }
    let group = Group::around(tx, [(name, &spec.dims[axis..=axis])])?;
    let Some(own) = group.get(name) else { fail!(Invalid, "{name:?} is in no group") };
    let dimension = &own.dimensions[axis];
    // A materialized view follows the others, unless the steps are meant for it, which is refused.
    let is_member = |variable: &&Variable| {
        (dimension.coordinate().is_some() || variable.group() == own.group())
            && (variable.spec.derived.is_none() || variable.name == name || variable.role == Role::Coordinate)
    };

    let mut unmarked = Vec::new();
    let mut parts = Vec::new();
    for variable in group.members(dimension).filter(is_member) {
        let (cells, mut options) = if variable.role == Role::Coordinate {
            labels_for(variable, labels)?
        } else {
            let missing = variable.coding().with_nan_missing().missing_cell().filter(|_| variable.spec.is_dense());
            let lacks_mark = missing.is_none() && variable.spec.is_dense() && !variable.spec.dtype.is_text();
            if lacks_mark || variable.role == Role::Bounds {
                unmarked.push(variable.name.clone());
            }
            let mut shape = variable.spec.shape.clone();
            for axis in variable.axes_named(dimension.name()) {
                shape[axis] = labels.len() as u64;
            }
            let cell = Array::new(variable.spec.dtype, &[], missing.unwrap_or_else(|| variable.spec.fill.clone()))?;
            (cell.broadcast(&shape)?, WriteOptions::default())
        };
        options.dims = Some(variable.spec.dims.clone());
        parts.push((variable.name.clone(), cells, options));
    }

    let mut new = Vec::new();
    for (name, cells, options) in &parts {
        new.push(NewVariable::new(name.clone(), Source::Dense(cells), options.clone()));
    }
    match dimension.coordinate() {
        Some(_) => upsert(tx, &new, dimension.name())?,
        None => append(tx, &new, dimension.name(), false)?,
    };
    Ok(unmarked)
}
