//! The dimensions of an AnnData file, which names none.

use ndlake_dataset::{FRAMES, INDEX_NOTE, paired_dimension};

use crate::source::input::{Input, join};

/// Names the first axes of the tensors at or below `place`, unless the file does. Each further axis is the tensor's own.
pub(crate) fn name_axes(input: &mut Input, place: &str, names: &[&str], lengths: &[u64]) {
    for tensor in &mut input.tensors {
        let Some(name) = &tensor.name else { continue };
        let is_inside = ndlake_core::is_within(name, place) && !name.ends_with("/categories");
        if let Some(shape) = tensor.source().shape().filter(|shape| is_inside && shape.starts_with(lengths)) {
            let short = name.rsplit('/').next().unwrap_or_default();
            let dim =
                |axis: usize| names.get(axis).map_or_else(|| format!("{short}_d{axis}"), |name| (*name).to_owned());
            tensor.options.dims.get_or_insert_with(|| (0..shape.len()).map(dim).collect());
        }
    }
}

/// Notes which tensor labels the rows of a data frame, and returns their number.
fn note_index(input: &mut Input, frame: &str) -> Option<u64> {
    let (_, attributes) = input.groups.iter().find(|(group, _)| group == frame)?;
    let column = join(frame, attributes.get("_index")?.as_str()?);
    // A column that may have gaps is a group of values and their mask.
    let names = [join(&column, "values"), column];
    let index =
        input.tensors.iter_mut().find(|tensor| tensor.name.as_ref().is_some_and(|name| names.contains(name)))?;
    let len = *index.source().shape()?.first()?;
    index.options.attributes.get_or_insert_default().insert(INDEX_NOTE.to_owned(), true.into());
    Some(len)
}

/// Gives each matrix and column the dimensions that it shares with the observations and the genes.
pub(crate) fn name_dimensions(input: &mut Input) {
    let root = input.groups.iter().find(|(group, _)| group.is_empty());
    if !root.is_some_and(|(_, own)| own.get("encoding-type").is_some_and(|kind| kind == "anndata")) {
        return;
    }
    for tensor in &mut input.tensors {
        tensor.is_incidental = tensor.name.as_ref().is_some_and(|name| name.starts_with("uns/"));
    }
    let mut length = |number: usize, matrix: &str, axis: usize| {
        let of_matrix = input.tensors.iter().find(|tensor| tensor.name.as_deref() == Some(matrix));
        let of_matrix = of_matrix.and_then(|tensor| tensor.source().shape()?.get(axis).copied());
        note_index(input, FRAMES[number].1).or(of_matrix).map(|len| (FRAMES[number].0, len))
    };
    let obs = length(0, "X", 0);
    let var = length(1, "X", 1);
    let raw_var = length(2, "raw/X", 1);
    let places = [
        ("X", vec![obs, var]),
        ("layers", vec![obs, var]),
        ("raw/X", vec![obs, raw_var]),
        ("obsp", vec![obs, obs]),
        ("varp", vec![var, var]),
        ("obs", vec![obs]),
        ("obsm", vec![obs]),
        ("var", vec![var]),
        ("varm", vec![var]),
        ("raw/var", vec![raw_var]),
        ("raw/varm", vec![raw_var]),
    ];
    for (place, axes) in places {
        let Some(axes) = axes.into_iter().collect::<Option<Vec<_>>>() else { continue };
        let (mut names, lengths): (Vec<&str>, Vec<u64>) = axes.into_iter().unzip();
        let paired = paired_dimension(names[0]);
        if names.get(1) == Some(&names[0]) {
            names[1] = &paired;
        }
        name_axes(input, place, &names, &lengths);
    }
}
