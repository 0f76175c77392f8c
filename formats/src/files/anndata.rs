//! The dimensions of an AnnData file, which names none itself.
//!
//! The rows of the matrix `X` are the observations, which the data frame `obs` describes. Its columns are the genes,
//! which `var` describes. `raw` holds a second matrix with genes of its own.

use ndlake_dataset::internal::{FRAMES, INDEX_NOTE, paired_dimension};

use crate::source::input::{Input, join};

/// Gives the `names` to the first axes of the tensors at or below `place` whose shapes begin with `lengths`, unless the
/// file has named them. Each further axis gets a name of the tensor's own.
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

/// Marks the tensor that labels the rows of the data frame `frame`, and returns the number of rows.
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

/// The name and the length of the dimension of the data frame `FRAMES[frame]`, whose index is marked on the way.
/// Without an index, the length is that of `axis` of the tensor `matrix`.
fn frame_dimension(input: &mut Input, frame: usize, matrix: &str, axis: usize) -> Option<(&'static str, u64)> {
    let (dimension, group) = FRAMES[frame];
    let matrix = input.tensors.iter().find(|tensor| tensor.name.as_deref() == Some(matrix));
    let matrix_len = matrix.and_then(|tensor| tensor.source().shape()?.get(axis).copied());
    let len = note_index(input, group).or(matrix_len)?;
    Some((dimension, len))
}

/// Gives each matrix and column the dimensions that it shares with the observations and the genes.
pub(crate) fn name_dimensions(input: &mut Input) {
    let root = input.groups.iter().find(|(group, _)| group.is_empty());
    if !root.is_some_and(|(_, own)| own.get("encoding-type").is_some_and(|kind| kind == "anndata")) {
        return;
    }
    for tensor in &mut input.tensors {
        // `uns` holds notes about this one file, so a join keeps the stored tensors of those names.
        tensor.is_incidental = tensor.name.as_ref().is_some_and(|name| name.starts_with("uns/"));
    }

    let obs = frame_dimension(input, 0, "X", 0);
    let var = frame_dimension(input, 1, "X", 1);
    let raw_var = frame_dimension(input, 2, "raw/X", 1);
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
        // A square matrix needs another name for its second axis.
        let paired = paired_dimension(names[0]);
        if names.get(1) == Some(&names[0]) {
            names[1] = &paired;
        }
        name_axes(input, place, &names, &lengths);
    }
}
