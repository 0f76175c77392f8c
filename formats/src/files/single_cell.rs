//! The sparse matrices of AnnData and 10x files.
//!
//! Such a file stores a matrix in CSR or CSC form, as a group of the three vectors `data`, `indices` and `indptr`.
//! AnnData gives the form and the shape as attributes of the group. A 10x matrix is always CSC, and has a vector
//! `shape` and a tensor `barcodes` in its group.

use ndlake_core::{DenseSource, Kind, Region, Result, Source, TypedAttribute};

use super::anndata::{name_axes, name_dimensions};
use crate::source::compressed::compressed;
use crate::source::input::{Input, InputTensor, join};

const VECTORS: [&str; 3] = ["data", "indices", "indptr"];
/// The attributes that only say how a matrix is stored.
const FORM_ATTRIBUTES: [&str; 5] = ["encoding-type", "encoding-version", "shape", "h5sparse_format", "h5sparse_shape"];

/// The index in `input.tensors` of the group's tensor `name`.
fn position(input: &Input, group: &str, name: &str) -> Option<usize> {
    let name = join(group, name);
    input.tensors.iter().position(|tensor| tensor.name.as_ref() == Some(&name))
}

/// The group's tensor `name`, if it is a dense vector of integers. `data` may hold anything but text.
fn vector<'a>(input: &'a Input, group: &str, name: &str) -> Option<&'a dyn DenseSource> {
    let Source::Dense(source) = input.tensors[position(input, group, name)?].source() else { return None };
    let kind = source.dtype().kind();
    let has_right_kind = matches!(kind, Kind::Signed | Kind::Unsigned) || name == "data" && kind != Kind::Text;
    (source.shape().len() == 1 && has_right_kind).then_some(source)
}

/// Removes the group's tensor `name` from `input`, and returns its cells if it is dense.
fn take(input: &mut Input, group: &str, name: &str) -> Option<Box<dyn DenseSource>> {
    let index = position(input, group, name)?;
    input.tensors.remove(index).into_dense()
}

struct Matrix {
    shape: [u64; 2],
    /// Whether it is CSC, and not CSR.
    by_column: bool,
}

/// The matrix that `input.groups[index]` stores; `None` if it is an ordinary group.
fn matrix(input: &Input, index: usize) -> Result<Option<Matrix>> {
    let (group, attributes) = &input.groups[index];
    let format =
        attributes.get("encoding-type").or(attributes.get("h5sparse_format")).and_then(|format| format.as_str());
    let shape_vector = vector(input, group, "shape").filter(|shape| shape.shape() == [2]);
    let shape = match (format, shape_vector) {
        (Some("csr_matrix" | "csc_matrix" | "csr" | "csc"), _) => {
            ["shape", "h5sparse_shape"].iter().find_map(|key| TypedAttribute::of(attributes, key))
        }
        (None, Some(shape)) if position(input, group, "barcodes").is_some() => {
            let cells = shape.read(&Region::whole(&[2]))?.into_bytes()?.into_owned();
            Some(TypedAttribute::flat(shape.dtype(), cells))
        }
        _ => return Ok(None),
    };
    if group.is_empty() || VECTORS.iter().any(|name| vector(input, group, name).is_none()) {
        return Ok(None);
    }

    let shape = shape.and_then(|shape| serde_json::from_value::<[u64; 2]>(shape.to_json()).ok());
    let by_column = format.is_none_or(|format| format.starts_with("csc"));
    Ok(shape.map(|shape| Matrix { shape, by_column }))
}

/// Replaces each group that stores a matrix by one sparse tensor, which shares its dimensions with its labels.
pub(crate) fn join_matrices(mut input: Input) -> Result<Input> {
    for index in (0..input.groups.len()).rev() {
        let Some(Matrix { shape, by_column }) = matrix(&input, index)? else { continue };
        let (group, mut attributes) = input.groups.remove(index);
        let vectors = VECTORS.map(|name| take(&mut input, &group, name));
        let is_10x = take(&mut input, &group, "shape").is_some();
        let [Some(data), Some(indices), Some(pointers)] = vectors else { continue };

        let mut tensor = InputTensor::sparse(data.dtype(), 2, Some(shape.to_vec()), move |out| {
            compressed(&*pointers, &*indices, &*data, &mut |[row, column], value| {
                out.push(&if by_column { [column, row] } else { [row, column] }, value)
            })
        })?;
        attributes.retain(|key, _| !FORM_ATTRIBUTES.contains(&key.as_str()));
        tensor.name = Some(group.clone());
        tensor.options.attributes = Some(attributes);

        if is_10x {
            tensor.options.dims = Some(vec!["features".to_owned(), "barcodes".to_owned()]);
            name_axes(&mut input, &join(&group, "barcodes"), &["barcodes"], &shape[1..]);
            for name in ["features", "genes", "gene_names"] {
                name_axes(&mut input, &join(&group, name), &["features"], &shape[..1]);
            }
        }
        input.tensors.push(tensor);
    }
    name_dimensions(&mut input);
    Ok(input)
}
