//! What makes an exported slice a dataset: its *companions*, which are the variables that describe it, such as
//! coordinates and bounds, and the attribute `coordinates`, which names the scalar ones.

use std::collections::HashSet;

use ndlake_core::{Attributes, DenseSource, Result, Slice, split_name};
use ndlake_dataset::Role;
use ndlake_dataset::internal::{Companion, Part, attributes_of_part};

use crate::source::input::join;

/// The name in the file for a companion of the tensor `owner`, whose own name in the file is `exported`.
fn name_in_file(companion: &Companion, owner: &str, exported: &str) -> String {
    let (group, own) = split_name(companion.slice.tensor().name());
    let dims = &companion.slice.tensor().spec().dims;
    match companion.role {
        Role::Coordinate if own != dims[0] => join(split_name(exported).0, &dims[0]),
        _ if owner == exported => join(group, own),
        _ if group == split_name(owner).0 => join(split_name(exported).0, own),
        _ => own.to_owned(),
    }
}

/// The slices, and the coordinates, bounds and so on that they need.
pub(crate) fn with_companions(slices: &[(String, Slice)]) -> Result<Vec<(String, Slice)>> {
    let mut tensors = HashSet::<String>::from_iter(slices.iter().map(|(_, slice)| slice.tensor().name().to_owned()));
    let mut names = HashSet::<String>::from_iter(slices.iter().map(|(name, _)| name.clone()));
    let mut all = slices.to_vec();
    for (exported, slice) in slices {
        let tensor = slice.tensor();
        if tensor.spec().dims.is_empty() && !tensor.shape().is_empty() {
            continue;
        }
        for companion in Part::of(slice)?.companions {
            let name = name_in_file(&companion, tensor.name(), exported);
            if tensors.insert(companion.slice.tensor().name().to_owned()) && names.insert(name.clone()) {
                all.push((name, companion.slice));
            }
        }
    }
    Ok(all)
}

/// The group around a slice that is exported alone. Its attributes say where the data is from, and which dimension grows.
pub(crate) fn group_of(exported: &str, slice: &Slice) -> Result<(String, Attributes)> {
    let attributes = slice.tensor().snapshot()?.group_attributes(split_name(slice.tensor().name()).0)?;
    Ok((split_name(exported).0.to_owned(), attributes))
}

/// The attributes to write for `slice`, which is one of `slices`. If the selection has dropped a dimension, and that
/// dimension's label is among `slices` as a scalar, the label is added to the attribute `coordinates`.
pub(crate) fn attributes_among(slice: &Slice, slices: &[(String, Slice)]) -> Attributes {
    let spec = slice.tensor().spec();
    let mut attributes = attributes_of_part(slice);
    let own_name = split_name(slice.tensor().name()).1;
    if spec.dims == [own_name] {
        // The slice is itself the coordinate.
        return attributes;
    }

    let result_axes = slice.selection().result_axes();
    let mut scalars = Vec::new();
    for (axis, dim) in spec.dims.iter().enumerate() {
        let is_dropped = !result_axes.contains(&Some(axis));
        let is_scalar_label =
            |(name, other): &(String, Slice)| split_name(name).1 == dim.as_str() && other.shape().is_empty();
        if is_dropped && slices.iter().any(is_scalar_label) {
            scalars.push(dim.as_str());
        }
    }

    if !scalars.is_empty() {
        let listed = attributes.get("coordinates").and_then(|names| names.as_str()).unwrap_or_default();
        let mut names = Vec::from_iter(listed.split_whitespace());
        names.extend(scalars.into_iter().filter(|&dim| !listed.split_whitespace().any(|own| own == dim)));
        attributes.insert("coordinates".to_owned(), names.join(" ").into());
    }
    attributes
}
