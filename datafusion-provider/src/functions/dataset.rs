//! `dataset(group)`: coordinates as labels and a column per variable, decoded by the CF conventions.

use std::sync::Arc;

use arrow::datatypes::Field;
use ndlake_core::{Selection, Snapshot, fail, split_name};
use ndlake_dataset::{self as dataset, Group, Role};

use super::arguments::Arguments;
use crate::exec::LakeResult;
use crate::exec::Provider;
use crate::gather::dim_fields;
use crate::grid::fetch::Variable;
use crate::grid::field::{Stored, labels_of};
use crate::grid::table::{Column, GridTable};

/// For each axis of a variable, that of the leader which it is; `None` if the leader lacks one.
fn axes_in(leader: &dataset::Variable, variable: &dataset::Variable) -> Option<Vec<usize>> {
    let axes = |variable: &dataset::Variable| {
        Vec::from_iter(variable.spec().dim_names().into_iter().zip(variable.spec().shape.clone()))
    };
    let known = axes(leader);
    let own = axes(variable);
    if own == known {
        return Some((0..own.len()).collect());
    }
    own.iter().map(|axis| known.iter().position(|other| other == axis)).collect()
}

pub(super) fn dataset(snapshot: &Snapshot, args: &mut Arguments) -> LakeResult<Provider> {
    let given = args.next("group").unwrap_or_default();
    let chosen = args.list("variables");
    let path = given.trim_matches('/');
    let tensors = snapshot.tensors_named(|name| split_name(name).0 == path)?;
    let group =
        Group::of(snapshot, tensors.iter().map(|tensor| (tensor.name().to_owned(), tensor.spec().clone())).collect())?;
    let is_column = |variable: &&dataset::Variable| {
        variable.group() == path
            && (variable.role() != Role::Coordinate || variable.spec().dims != [variable.short_name()])
    };
    let mut variables = Vec::from_iter(group.variables().filter(is_column));
    if let Some(name) =
        chosen.iter().flatten().find(|&name| !variables.iter().any(|variable| variable.short_name() == name))
    {
        fail!(Invalid, "the group {given:?} has no variable {name:?}");
    }
    variables.retain(|variable| {
        chosen.as_ref().is_none_or(|chosen| chosen.iter().any(|name| name == variable.short_name()))
    });
    // The first of the largest variables gives the rows, unless it only describes the others.
    variables.sort_by_key(|variable| {
        let spec = variable.spec();
        let is_data = chosen.is_some() || !variable.describes_others();
        std::cmp::Reverse((is_data, spec.shape.len(), Selection::all(&spec.shape).volume(), !spec.dtype.is_text()))
    });
    let Some(&leader) = variables.first() else { fail!(Invalid, "the group {given:?} has no variables") };
    let shape = &leader.spec().shape;
    let names = Vec::from_iter(variables.iter().map(|variable| variable.short_name()));
    let mut fields = dim_fields(&leader.spec().dim_names(), &names);
    let mut columns = Vec::from_iter((0..shape.len()).map(|axis| Column::Index(axis, 0)));
    for (axis, &len) in shape.iter().enumerate() {
        let Some(coordinate) = group.coordinate_of(leader, axis) else { continue };
        let coordinate = snapshot.tensor(coordinate.name())?;
        if coordinate.shape() != [len] {
            fail!(
                Invalid,
                "the coordinate {:?} has shape {:?}, but {:?} has {len} steps along it",
                leader.dimensions()[axis].name(),
                coordinate.shape(),
                leader.name()
            );
        }
        let values = labels_of(&coordinate)?;
        fields[axis] = Field::new(fields[axis].name(), values.data_type().clone(), true);
        columns[axis] = Column::Labels(axis, values, Some(coordinate));
    }

    for variable in variables {
        let name = variable.short_name();
        match axes_in(leader, variable) {
            Some(axes) => {
                let field = Stored::decoded(snapshot.tensor(variable.name())?, variable.coding())?;
                fields.push(Field::new(name, field.data_type(), true));
                columns.push(Column::Cells(Variable::on(field, axes)));
            }
            None if chosen.is_some() => {
                fail!(Invalid, "{name:?} has dimensions that {:?} lacks, so they do not make one table", leader.name())
            }
            None => {}
        }
    }
    Ok(Arc::new(GridTable {
        is_dataset: true,
        ..GridTable::new(snapshot.lake(), shape, fields.into_iter().zip(columns).collect())
    }))
}
