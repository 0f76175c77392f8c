//! Text files, read as people save them.

mod fields;
mod lines;
mod mtx;
mod table;
mod tns;

pub(crate) use fields::is_missing;

use ndlake_core::{DType, Result, Source, fail};

use crate::blob::Blob;
use crate::input::{Input, ReadOptions};

pub(crate) fn open(blob: &Blob, name: &str, options: &ReadOptions) -> Result<Input> {
    let options = &ReadOptions { dtype: options.dtype.or(options.default_dtype), ..options.clone() };
    if let Some(dtype) = options.dtype.filter(|dtype| dtype.is_text()) {
        fail!(Invalid, "a text file is read as numbers, not as {dtype}; bring text in Parquet, Zarr, HDF5 or .npy");
    }
    let start = lines::first(blob, 64)?;
    if start.iter().any(|line| line.contains('\0')) {
        fail!(
            Invalid,
            "the format is not recognised; ndlake reads .npy, .npz, safetensors, Zarr, NetCDF, HDF5, Parquet, Arrow, and as UTF-8 or UTF-16 with a byte-order mark, .tns, .mtx and CSV"
        );
    }
    let begins =
        |word: &str| start.iter().any(|line| line.trim_start_matches(['%', '"', ' ']).to_lowercase().starts_with(word));
    let name = name.to_lowercase();
    let extension = name.trim_end_matches(".gz").rsplit('.').next().unwrap_or_default();
    // Without its header, a .tns file looks like any table of numbers.
    let mut input = match extension {
        _ if begins("matrixmarket") => mtx::open(blob, &start, options).map(Input::of),
        "mtx" => fail!(Invalid, "the %%MatrixMarket line is missing"),
        _ if extension == "tns" || begins("sptensor") => tns::open(blob, &start, options),
        _ => {
            let mut input = table::open(blob, &start, options)?;
            let tensor = &input.tensors[0];
            let is_unclear = options.coordinates.is_none()
                && tensor.options.attributes.is_some()
                && tensor.source().dtype() == DType::Int64;
            let hint = is_unclear
                .then(|| "it was read as a matrix; if it lists coordinates and a value, pass --coordinates".to_owned());
            input.warnings.extend(hint);
            input.syntax.is_csv = true;
            Ok(input)
        }
    }?;
    input.syntax.is_text = true;
    input.syntax.lists_cells = input.tensors.iter().any(|tensor| matches!(tensor.source(), Source::Sparse(_)));
    Ok(input)
}
