//! `dataset(group)`: coordinates as labels and a column per variable, decoded by the CF conventions.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{Field, Float32Type, Float64Type, Schema};
use ndlake_core::{Selection, Snapshot, fail};
use ndlake_dataset::Decoding;

use super::arguments::Arguments;
use crate::boxes::Boxes;
use crate::exec::LakeResult;
use crate::exec::Provider;
use crate::gather::dim_fields;
use crate::zip::{Variable, ZipTable};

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
    // The first of the largest variables gives the rows.
    variables.sort_by_key(|(_, tensor)| {
        std::cmp::Reverse((tensor.shape().len(), Selection::all(tensor.shape()).volume(), !tensor.dtype().is_text()))
    });
    let Some((_, leader)) = variables.first().cloned() else { fail!(Invalid, "the group {group:?} has no variables") };
    let (dims, shape) = (leader.spec().dim_names(), leader.shape());
    let mut fields = dim_fields(&dims, &variables.iter().map(|variable| variable.0.as_str()).collect::<Vec<_>>());
    let mut labels = vec![None; dims.len()];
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
        let values = Decoding::of(coordinate)
            .apply(coordinate.dtype(), coordinate.read(&Selection::all(coordinate.shape()))?)?;
        // As the decimals that they were written as, so that a label of 50.1 equals the literal 50.1.
        let values = values.as_primitive_opt::<Float32Type>().map_or(values.clone(), |labels| {
            Arc::new(labels.unary::<_, Float64Type>(|label| label.to_string().parse().unwrap_or(f64::NAN)))
        });
        fields[axis] = Field::new(fields[axis].name(), values.data_type().clone(), true);
        labels[axis] = Some(values);
    }
    let mut columns = Vec::new();
    for (name, tensor) in variables {
        let own = tensor.spec().dim_names();
        let axis =
            |(dim, len): (&String, &u64)| (0..dims.len()).find(|&axis| dims[axis] == *dim && shape[axis] == *len);
        let axes = if own == dims && tensor.shape() == shape {
            Some((0..dims.len()).collect())
        } else {
            own.iter().zip(tensor.shape()).map(axis).collect()
        };
        match axes {
            Some(axes) => {
                let decoding = Decoding::of(&tensor);
                fields.push(Field::new(name, decoding.apply(tensor.dtype(), Vec::new())?.data_type().clone(), true));
                columns.push(Variable { tensor, axes, decoding });
            }
            None if chosen.is_some() => {
                fail!(Invalid, "{name:?} has dimensions that {:?} lacks, so they do not make one table", leader.name())
            }
            None => {}
        }
    }
    Ok(Arc::new(ZipTable {
        schema: Arc::new(Schema::new(fields)),
        labels,
        variables: columns,
        boxes: Boxes::all(shape),
        is_join: false,
    }))
}
