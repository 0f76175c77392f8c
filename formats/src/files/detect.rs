//! Telling the format of a file or a folder by its content, and handing it to that format's reader.

use ndlake_core::{DType, Files, Result, Setting, Source, fail};

use super::pattern::{about_unreachable, refuse_unreachable};
use crate::columnar::read::{self as columnar, Columnar};
use crate::common::feature::with_feature;
use crate::common::magic;
use crate::source::blob::{Blob, Scratch};
use crate::source::input::{Input, ReadOptions, guarded};
use crate::text::lines;

/// Opens a Zarr store or a model's folder.
pub(super) fn open_folder(location: &str, options: &ReadOptions) -> Result<Input> {
    let files = Files::open(location, &options.store)?;
    let listing = files.list("")?;
    if listing.files.is_empty() {
        refuse_unreachable(listing.unreachable.iter())?;
        fail!(Invalid, "there is no such file, and nothing below it");
    }
    let mut input: Input = if listing.files.iter().any(|(key, _)| magic::is_zarr_metadata(key)) {
        with_feature!("zarr", {
            let keys = crate::zarr::keys::Keys::of_folder(files, listing.files, options.link);
            crate::zarr::read::open(keys)
        })?
    } else {
        let mut blobs = std::collections::BTreeMap::new();
        for (path, stamp) in listing.files {
            let blob = Blob::stamped(&files, &path, stamp, options.link, Vec::new())?;
            blobs.insert(path, blob);
        }
        with_feature!("safetensors", crate::safetensors::read_folder::open(&blobs))?
    };
    input.warnings.extend(listing.unreachable.iter().map(|key| about_unreachable(key)));
    Ok(input)
}

/// Opens the file `name` of `folder`, which is a path or a URL. `blob` is the file's content.
pub(super) fn open_blob(blob: &Blob, folder: &str, name: &str, options: &ReadOptions) -> Result<Input> {
    let blob = &without_gzip(blob)?;
    let head = blob.head(4096)?;
    let begins_with_one_of = |magics: &[&[u8]]| magics.iter().any(|magic| head.starts_with(magic));
    if head.is_empty() {
        fail!(BadFile, "the file is empty")
    } else if head.starts_with(magic::NPY) {
        with_feature!("npy", crate::npy::read::Header::read(blob)?.tensors(blob, None))
    } else if begins_with_one_of(&magic::ZIP) {
        open_zip(blob)
    } else if begins_with_one_of(&magic::CLASSIC_NETCDF) {
        with_feature!("netcdf", guarded(blob, crate::netcdf::read::open_classic))
    } else if head.starts_with(magic::HDF4) {
        fail!(BadFile, "it is HDF4, which ndlake does not read; convert it with h4toh5 or h4tonccf")
    } else if let Some(format) = columnar_format(&head)? {
        guarded(blob, |blob| columnar::open(format, blob, options))
    } else if magic::is_safetensors(&head) {
        with_feature!("safetensors", crate::safetensors::read::open(blob))
    } else if is_hdf5(blob)? {
        let neighbours = options.follow_links.then(|| Files::open(folder, &options.store)).transpose()?;
        let local_folder = Some(folder).filter(|folder| !folder.contains("://"));
        with_feature!("hdf5", crate::hdf5::read::open(blob, neighbours, local_folder, options))
    } else if magic::is_pickle(&head) {
        fail!(BadFile, "it is a Python pickle, which is never loaded; save it as .npy or safetensors")
    } else if head.trim_ascii_start().starts_with(b"{") {
        let files = Files::open(folder, &options.store)?;
        let is_linked = blob.link().is_some();
        let open_shard = |shard: &str| Blob::stamped(&files, shard, files.stamp(shard)?, is_linked, Vec::new());
        with_feature!("safetensors", crate::safetensors::read::open_index(blob, open_shard))
    } else {
        open_text(blob, name, options)
    }
}

/// The file unpacked to a temporary one if gzip has compressed it, and else the file itself.
pub(crate) fn without_gzip(blob: &Blob) -> Result<Blob> {
    if blob.head(2)? == magic::GZIP {
        return Scratch::new()?.copy(flate2::read::MultiGzDecoder::new(blob.reader()));
    }
    Ok(blob.clone())
}

/// The reader of a file that begins with `head`, if it is Parquet or Arrow.
pub(crate) fn columnar_format(head: &[u8]) -> Result<Option<&'static dyn Columnar>> {
    if head.starts_with(magic::PARQUET) {
        with_feature!("parquet", Ok(Some(&crate::parquet::read::Parquet as &dyn Columnar)))
    } else if head.starts_with(magic::ARROW_FILE) || head.starts_with(magic::ARROW_STREAM) {
        with_feature!("arrow", Ok(Some(&crate::arrow::read::Ipc as &dyn Columnar)))
    } else {
        Ok(None)
    }
}

/// Whether the file has HDF5's signature, at its start or after a user block, whose size is a power of two from 512 on.
fn is_hdf5(blob: &Blob) -> Result<bool> {
    if blob.head(8)? == magic::HDF5 {
        return Ok(true);
    }
    let starts = (9..63).map(|power| 1 << power).take_while(|start| start + 8 <= blob.len);
    let candidates = blob.read_many(&Vec::from_iter(starts.map(|start| start..start + 8)))?;
    Ok(candidates.iter().any(|bytes| bytes == magic::HDF5))
}

/// Opens an `.npz` archive or a zipped Zarr store.
#[cfg(any(feature = "npz", feature = "zarr"))]
fn open_zip(blob: &Blob) -> Result<Input> {
    let is_known = |names: &[String]| {
        names.is_empty() || names.iter().any(|name| name.ends_with(".npy") || magic::is_zarr_metadata(name))
    };
    let members = guarded(blob, |blob| crate::source::archive::members(blob, is_known))?;
    if members.iter().any(|(name, _)| magic::is_zarr_metadata(name)) {
        with_feature!("zarr", crate::zarr::read::open(crate::zarr::keys::Keys::of_members(members)))
    } else {
        with_feature!("npz", crate::npz::read::open(&members))
    }
}

#[cfg(not(any(feature = "npz", feature = "zarr")))]
fn open_zip(_: &Blob) -> Result<Input> {
    with_feature!("npz", ())
}

/// Opens a Matrix Market, `.tns` or CSV file.
fn open_text(blob: &Blob, name: &str, options: &ReadOptions) -> Result<Input> {
    let options = &ReadOptions { dtype: options.dtype.or(options.default_dtype), ..options.clone() };
    if let Some(dtype) = options.dtype.filter(|dtype| dtype.is_text()) {
        fail!(Invalid, "a text file is read as numbers, not as {dtype}; bring text in Parquet, Zarr, HDF5 or .npy");
    }
    let start = lines::first(blob, 64)?;
    if start.iter().any(|line| line.contains('\0')) {
        fail!(
            BadFile,
            "the format is not recognised; ndlake reads .npy, .npz, safetensors, Zarr, NetCDF, HDF5, Parquet, Arrow, and as UTF-8 or UTF-16 with a byte-order mark, .tns, .mtx and CSV"
        );
    }

    let has_line_that_begins =
        |word: &str| start.iter().any(|line| line.trim_start_matches(['%', '"', ' ']).to_lowercase().starts_with(word));
    let name = name.to_lowercase();
    let extension = name.trim_end_matches(".gz").rsplit('.').next().unwrap_or_default();
    let mut input: Input = if has_line_that_begins("matrixmarket") {
        with_feature!("mtx", crate::mtx::read::open(blob, &start, options).map(Input::of))?
    } else if extension == "mtx" {
        fail!(BadFile, "the %%MatrixMarket line is missing")
    } else if extension == "tns" || has_line_that_begins("sptensor") {
        // Without its header, only its name tells a .tns file from a table of numbers.
        with_feature!("tns", crate::tns::read::open(blob, &start, options))?
    } else {
        open_csv(blob, &start, options)?
    };
    input.syntax.is_text = true;
    input.syntax.lists_cells = input.tensors.iter().any(|tensor| matches!(tensor.source(), Source::Sparse(_)));
    Ok(input)
}

/// Opens a CSV file, and warns if a matrix of integers with names for its rows or columns might be a list of cells.
fn open_csv(blob: &Blob, start: &[String], options: &ReadOptions) -> Result<Input> {
    let mut input: Input = with_feature!("csv", crate::csv::read_tensor::open(blob, start, options))?;
    let tensor = &input.tensors[0];
    let has_labels = tensor.options.attributes.is_some();
    if options.coordinates.is_none() && has_labels && tensor.source().dtype() == DType::Int64 {
        input.warnings.push("it was read as a matrix; if it lists coordinates and a value, say so".to_owned());
        input.settings.insert(Setting::Coordinates);
    }
    input.syntax.is_csv = true;
    Ok(input)
}
