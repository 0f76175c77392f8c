//! What makes an exported part a dataset: the variables that describe it, and the attribute that names its scalars.

use std::collections::HashSet;

use ndlake_core::{Attributes, DenseSource, Result, Slice, split_name};
use ndlake_dataset::{Companion, Part, Role, attributes_of_part};

use crate::source::input::join;

/// The name in the file of a variable that describes the tensor `owner`, which is `exported` there.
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

/// The attributes of one of the slices. The label of a step that it is cut down to is listed among its `coordinates`.
pub(crate) fn attributes_among(slice: &Slice, slices: &[(String, Slice)]) -> Attributes {
    let spec = slice.tensor().spec();
    let mut attributes = attributes_of_part(slice);
    let is_dropped = |axis: &usize| !slice.selection().result_axes().contains(&Some(*axis));
    let is_scalar_label = |dim: &&String| {
        let is_it = |(name, other): &(String, Slice)| split_name(name).1 == *dim && other.shape().is_empty();
        spec.dims != [split_name(slice.tensor().name()).1] && slices.iter().any(is_it)
    };
    let scalars =
        Vec::from_iter((0..spec.dims.len()).filter(is_dropped).map(|axis| &spec.dims[axis]).filter(is_scalar_label));
    if !scalars.is_empty() {
        let listed = attributes.get("coordinates").and_then(|names| names.as_str()).unwrap_or_default();
        let mut names = Vec::from_iter(listed.split_whitespace());
        names.extend(
            scalars.iter().map(|dim| dim.as_str()).filter(|dim| !listed.split_whitespace().any(|own| own == *dim)),
        );
        attributes.insert("coordinates".to_owned(), names.join(" ").into());
    }
    attributes
}
