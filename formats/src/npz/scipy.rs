//! SciPy's sparse `.npz`: COO, CSR, CSC, BSR and DIA.

use ndlake_core::{DenseSource, Kind, Result, fail};

use crate::npy::read as npy;
use crate::source::blob::Blob;
use crate::source::compressed::{Items, compressed};
use crate::source::input::{Batcher, InputTensor};

pub(crate) fn open(members: &[(&str, &Blob)]) -> Result<InputTensor> {
    let member = |key: &str| members.iter().find(|(name, _)| *name == key).map(|member| member.1);
    let array = |key: &str, rank: usize| match member(key).map(npy::open).transpose()? {
        Some(array) if array.shape().len() != rank => {
            fail!(BadFile, "the sparse matrix's {key:?} must be {rank}-dimensional, but has shape {:?}", array.shape())
        }
        Some(array) if key == "data" || matches!(array.dtype().kind(), Kind::Signed | Kind::Unsigned) => Ok(array),
        _ => fail!(BadFile, "the sparse matrix has no integer array {key:?}"),
    };
    let text = member("format")
        .map(|blob| npy::Header::read(blob).and_then(|header| blob.part(header.end, blob.len - header.end)?.head(16)))
        .transpose()?;
    let format: String = text.iter().flatten().filter(|&&byte| byte != 0).map(|&byte| char::from(byte)).collect();
    let lengths = array("shape", 1)?;
    let mut items = Items::new(&lengths);
    let shape: Vec<u64> = (0..lengths.shape()[0].min(64)).map(|_| items.index()).collect::<Result<_>>()?;
    let data =
        array("data", [("bsr", 3), ("dia", 2)].iter().find(|known| known.0 == format).map_or(1, |known| known.1))?;
    let dtype = data.dtype();
    let rank = shape.len();
    let bounds = shape.clone();
    type Stream = Box<dyn Fn(&mut Batcher<'_>) -> Result<()> + Sync>;
    let stream: Stream = match (format.as_str(), rank) {
        ("coo", 2) if member("row").is_some() => {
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
                    out.push(&if by_column { [column, row] } else { [row, column] }[2 - rank..], value)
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

fn coordinates(mut axes: Vec<Items<'_>>, data: &dyn DenseSource, out: &mut Batcher<'_>) -> Result<()> {
    let mut values = Items::new(data);
    let mut point = vec![0; axes.len()];
    if axes.iter().any(|axis| axis.array.shape().last() != data.shape().last()) {
        fail!(BadFile, "the arrays of the sparse matrix differ in length");
    }
    for _ in 0..data.shape()[0] {
        point.iter_mut().zip(&mut axes).try_for_each(|(at, axis)| axis.index().map(|index| *at = index))?;
        out.push(&point, values.cell()?)?;
    }
    Ok(())
}

fn diagonals(offsets: &dyn DenseSource, data: &dyn DenseSource, shape: &[u64], out: &mut Batcher<'_>) -> Result<()> {
    let mut items = Items::new(offsets);
    let mut values = Items::new(data);
    for _ in 0..offsets.shape()[0] {
        let offset = items.integer()?;
        for column in 0..data.shape()[1] {
            let row = column.checked_add_signed(offset.saturating_neg());
            let value = values.cell()?;
            row.filter(|&row| row < shape[0] && column < shape[1])
                .map_or(Ok(()), |row| out.push(&[row, column], value))?;
        }
    }
    Ok(())
}
