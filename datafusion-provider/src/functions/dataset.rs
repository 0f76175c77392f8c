//! `dataset(group)`: coordinates as labels and a column per variable, decoded by the CF conventions.

use std::sync::Arc;

use arrow::datatypes::Field;
use ndlake_core::{Selection, Snapshot, fail};

use super::arguments::Arguments;
use crate::exec::LakeResult;
use crate::exec::Provider;
use crate::gather::dim_fields;
use crate::grid::fetch::Variable;
use crate::grid::field::{Stored, labels_of};
use crate::grid::table::{Column, GridTable};

pub(super) fn dataset(snapshot: &Snapshot, args: &mut Arguments) -> LakeResult<Provider> {
    let (group, chosen) = (args.next("group").unwrap_or_default(), args.list("variables"));
    let prefix =
        if group.trim_matches('/').is_empty() { String::new() } else { format!("{}/", group.trim_matches('/')) };
    let short = |name: &str| name.strip_prefix(&prefix).filter(|name| !name.contains('/')).map(str::to_owned);
    let members = snapshot
        .tensors_named(|name| short(name).is_some())?
        .into_iter()
        .filter_map(|tensor| Some((short(tensor.name())?, tensor)));
    let (coordinates, mut variables): (Vec<_>, Vec<_>) =
        members.partition(|(name, tensor)| tensor.spec().dims == [name.as_str()]);
    if let Some(name) = chosen.iter().flatten().find(|&name| !variables.iter().any(|variable| variable.0 == *name)) {
        fail!(Invalid, "the group {group:?} has no variable {name:?}");
    }
    variables.retain(|(name, _)| chosen.as_ref().is_none_or(|chosen| chosen.contains(name)));
    let mentioned = |key: &str, name: &str| {
        let lists =
            coordinates.iter().chain(&variables).filter_map(|(_, tensor)| tensor.spec().attributes.get(key)?.as_str());
        lists.flat_map(str::split_whitespace).any(|word| word == name)
    };
    let describes = |name: &str| {
        ["bounds", "climatology", "coordinates"].iter().any(|key| mentioned(key, name))
            || ["_bnds", "_bounds", "_vertices"].iter().any(|end| name.ends_with(end))
    };
    let auxiliary = Vec::from_iter(
        variables.iter().map(|variable| variable.0.clone()).filter(|name| chosen.is_none() && describes(name)),
    );
    // The first of the largest variables gives the rows, unless it only describes the others.
    variables.sort_by_key(|(name, tensor)| {
        std::cmp::Reverse((
            !auxiliary.contains(name),
            tensor.shape().len(),
            Selection::all(tensor.shape()).volume(),
            !tensor.dtype().is_text(),
        ))
    });
    let Some((_, leader)) = variables.first().cloned() else { fail!(Invalid, "the group {group:?} has no variables") };
    let (dims, shape) = (leader.spec().dim_names(), leader.shape());
    let mut fields = dim_fields(&dims, &variables.iter().map(|variable| variable.0.as_str()).collect::<Vec<_>>());
    let mut columns = Vec::from_iter((0..dims.len()).map(|axis| Column::Index(axis, 0)));
    for (axis, dim) in dims.iter().enumerate() {
        let Some((_, coordinate)) = coordinates.iter().find(|(name, _)| name == dim) else { continue };
        if coordinate.shape() != [shape[axis]] {
            fail!(
                Invalid,
                "the coordinate {dim:?} has shape {:?}, but {:?} has {} steps along it",
                coordinate.shape(),
                leader.name(),
                shape[axis]
            );
        }
        let values = labels_of(coordinate)?;
        fields[axis] = Field::new(fields[axis].name(), values.data_type().clone(), true);
        columns[axis] = Column::Labels(axis, values, Some(coordinate.clone()));
    }

    for (name, tensor) in variables {
        let own = tensor.spec().dim_names();
        let axis =
            |(dim, len): (&String, &u64)| (0..dims.len()).find(|&axis| dims[axis] == *dim && shape[axis] == *len);
        let axes: Option<Vec<usize>> = if own == dims && tensor.shape() == shape {
            Some((0..dims.len()).collect())
        } else {
            own.iter().zip(tensor.shape()).map(axis).collect()
        };
        match axes {
            Some(axes) => {
                let field = Stored::decoded(tensor)?;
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
