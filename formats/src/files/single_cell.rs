//! The sparse matrices of AnnData and 10x files, which are groups of three vectors there.

use ndlake_core::{DenseSource, Kind, Region, Result, Source, TypedAttribute};

use super::anndata::{name_axes, name_dimensions};
use crate::source::compressed::compressed;
use crate::source::input::{Input, InputTensor, join};

fn position(input: &Input, group: &str, name: &str) -> Option<usize> {
    let name = join(group, name);
    input.tensors.iter().position(|tensor| tensor.name.as_ref() == Some(&name))
}

/// A vector of the group; one of integers unless it is the `data`.
fn vector<'a>(input: &'a Input, group: &str, name: &str) -> Option<&'a dyn DenseSource> {
    let Source::Dense(source) = input.tensors[position(input, group, name)?].source() else { return None };
    let kind = source.dtype().kind();
    (source.shape().len() == 1
        && (matches!(kind, Kind::Signed | Kind::Unsigned) || name == "data" && kind != Kind::Text))
        .then_some(source)
}

/// The shape of the matrix that the group numbered `index` is, and whether it goes column by column.
fn matrix(input: &Input, index: usize) -> Result<Option<([u64; 2], bool)>> {
    let (group, attributes) = &input.groups[index];
    let format =
        attributes.get("encoding-type").or(attributes.get("h5sparse_format")).and_then(|format| format.as_str());
    let (shape, by_column) = match (format, vector(input, group, "shape").filter(|shape| shape.shape() == [2])) {
        (Some(format @ ("csr_matrix" | "csc_matrix" | "csr" | "csc")), _) => (
            ["shape", "h5sparse_shape"].iter().find_map(|key| TypedAttribute::of(attributes, key)),
            format.starts_with("csc"),
        ),
        (None, Some(shape)) if position(input, group, "barcodes").is_some() => (
            Some(TypedAttribute::flat(shape.dtype(), shape.read(&Region::whole(&[2]))?.into_bytes()?.into_owned())),
            true,
        ),
        _ => return Ok(None),
    };
    let is_whole =
        !group.is_empty() && ["data", "indices", "indptr"].iter().all(|name| vector(input, group, name).is_some());
    Ok(shape
        .filter(|_| is_whole)
        .and_then(|shape| serde_json::from_value(shape.to_json()).ok())
        .map(|shape| (shape, by_column)))
}

/// Makes each such group one sparse tensor, whose dimensions it shares with its labels.
pub(crate) fn join_matrices(mut input: Input) -> Result<Input> {
    for index in (0..input.groups.len()).rev() {
        let Some((shape, by_column)) = matrix(&input, index)? else { continue };
        let (group, mut attributes) = input.groups.remove(index);
        let mut take = |name| input.tensors.remove(position(&input, &group, name)?).into_dense();
        let ([Some(data), Some(indices), Some(pointers)], stated) =
            (["data", "indices", "indptr"].map(&mut take), take("shape"))
        else {
            continue;
        };
        let mut tensor = InputTensor::sparse(data.dtype(), 2, Some(shape.to_vec()), move |out| {
            compressed(&*pointers, &*indices, &*data, &mut |[row, column], value| {
                out.push(&if by_column { [column, row] } else { [row, column] }, value)
            })
        })?;
        attributes.retain(|key, _| {
            !["encoding-type", "encoding-version", "shape", "h5sparse_format", "h5sparse_shape"].contains(&key.as_str())
        });
        (tensor.name, tensor.options.attributes) = (Some(group.clone()), Some(attributes));
        if stated.is_some() {
            tensor.options.dims = Some(vec!["features".to_owned(), "barcodes".to_owned()]);
            name_axes(&mut input, &join(&group, "barcodes"), &["barcodes"], &shape[1..]);
            ["features", "genes", "gene_names"]
                .iter()
                .for_each(|name| name_axes(&mut input, &join(&group, name), &["features"], &shape[..1]));
        }
        input.tensors.push(tensor);
    }
    name_dimensions(&mut input);
    Ok(input)
}
