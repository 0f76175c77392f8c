//! Reading SciPy's sparse `.npz`: COO, CSR, CSC, BSR and DIA.

use ndlake_core::{DenseSource, Kind, Result, fail};

use crate::npy::read as npy;
use crate::source::blob::Blob;
use crate::source::compressed::{Items, compressed};
use crate::source::input::{Batcher, InputTensor};
use crate::source::raw::RawArray;

/// The `.npy` members of an archive, each by its name without that ending.
type Members<'a> = [(&'a str, &'a Blob)];

/// Sends every stored cell of a sparse array to a batcher.
type Stream = Box<dyn Fn(&mut Batcher<'_>) -> Result<()> + Sync>;

fn find_member<'a>(members: &Members<'a>, key: &str) -> Option<&'a Blob> {
    members.iter().find(|(name, _)| *name == key).map(|&(_, blob)| blob)
}

/// Opens the member `key`, which must have this rank. Every member but `data` must hold integers.
fn open_array(members: &Members<'_>, key: &str, rank: usize) -> Result<RawArray> {
    match find_member(members, key).map(npy::open).transpose()? {
        Some(array) if array.shape().len() != rank => {
            fail!(BadFile, "the sparse matrix's {key:?} must be {rank}-dimensional, but has shape {:?}", array.shape())
        }
        Some(array) if key == "data" || matches!(array.dtype().kind(), Kind::Signed | Kind::Unsigned) => Ok(array),
        _ => fail!(BadFile, "the sparse matrix has no integer array {key:?}"),
    }
}

/// The name of the sparse format, such as `csr`. Zero bytes are dropped, so it may be stored as bytes or as UTF-32.
fn read_format(members: &Members<'_>) -> Result<String> {
    let Some(blob) = find_member(members, "format") else { return Ok(String::new()) };
    let header = npy::Header::read(blob)?;
    let text = blob.part(header.end, blob.len - header.end)?.head(16)?;
    Ok(text.iter().filter(|&&byte| byte != 0).map(|&byte| char::from(byte)).collect())
}

pub(crate) fn open(members: &Members<'_>) -> Result<InputTensor> {
    let array = |key: &str, rank: usize| open_array(members, key, rank);
    let format = read_format(members)?;
    let lengths = array("shape", 1)?;
    let mut items = Items::new(&lengths);
    let shape: Vec<u64> = (0..lengths.shape()[0].min(64)).map(|_| items.index()).collect::<Result<_>>()?;
    let data_rank = match format.as_str() {
        "bsr" => 3,
        "dia" => 2,
        _ => 1,
    };
    let data = array("data", data_rank)?;

    let dtype = data.dtype();
    let rank = shape.len();
    let bounds = shape.clone();
    let stream: Stream = match (format.as_str(), rank) {
        ("coo", 2) if find_member(members, "row").is_some() => {
            let rows = array("row", 1)?;
            let columns = array("col", 1)?;
            Box::new(move |out| coordinates(vec![Items::new(&rows), Items::new(&columns)], &data, out))
        }
        ("coo", 1..) => match array("coords", 2)? {
            coords if coords.shape()[0] == rank as u64 => Box::new(move |out| {
                coordinates((0..rank as u64).map(|axis| Items::row(&coords, axis)).collect(), &data, out)
            }),
            _ => fail!(BadFile, "the sparse array's coordinates do not match its rank"),
        },
        ("csr", 1) | ("csr" | "csc" | "bsr", 2) => {
            let pointers = array("indptr", 1)?;
            let indices = array("indices", 1)?;
            let by_column = format == "csc";
            Box::new(move |out| {
                compressed(&pointers, &indices, &data, &mut |[row, column], value| {
                    let point = if by_column { [column, row] } else { [row, column] };
                    out.push(&point[2 - rank..], value)
                })
            })
        }
        ("dia", 2) => {
            let offsets = array("offsets", 1)?;
            Box::new(move |out| diagonals(&offsets, &data, &bounds, out))
        }
        _ => fail!(BadFile, "unknown SciPy sparse format {format:?} of rank {rank}"),
    };
    InputTensor::sparse(dtype, rank, Some(shape), stream)
}

/// Streams the cells of the COO format. `axes` has the indices along each axis, in step with the values in `data`.
fn coordinates(mut axes: Vec<Items<'_>>, data: &dyn DenseSource, out: &mut Batcher<'_>) -> Result<()> {
    let mut values = Items::new(data);
    let mut point = vec![0; axes.len()];
    if axes.iter().any(|axis| axis.array.shape().last() != data.shape().last()) {
        fail!(BadFile, "the arrays of the sparse matrix differ in length");
    }
    for _ in 0..data.shape()[0] {
        for (index, axis) in point.iter_mut().zip(&mut axes) {
            *index = axis.index()?;
        }
        out.push(&point, values.cell()?)?;
    }
    Ok(())
}

/// Streams the cells of the DIA format. Each row of `data` is one diagonal, indexed by column, and `offsets` says how
/// far above the main diagonal it lies. Values that fall outside the matrix are padding.
fn diagonals(offsets: &dyn DenseSource, data: &dyn DenseSource, shape: &[u64], out: &mut Batcher<'_>) -> Result<()> {
    let mut items = Items::new(offsets);
    let mut values = Items::new(data);
    for _ in 0..offsets.shape()[0] {
        let offset = items.integer()?;
        for column in 0..data.shape()[1] {
            let row = column.checked_add_signed(offset.saturating_neg());
            let value = values.cell()?;
            if let Some(row) = row
                && row < shape[0]
                && column < shape[1]
            {
                out.push(&[row, column], value)?;
            }
        }
    }
    Ok(())
}
