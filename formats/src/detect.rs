//! Telling a file's format by its content.

use std::path::Path;

use ndlake_core::{Error, Fault, Files, Result, fail};

use crate::blob::{Blob, Scratch};
use crate::input::{Input, ReadOptions, guarded};
use crate::{archive, columnar, hdf5, netcdf, npy, safetensors, text, zarr};

/// The folder and the name of a path or URL.
pub(crate) fn split(location: &str) -> (&str, &str) {
    match location.trim_end_matches('/').rsplit_once(std::path::is_separator) {
        Some((folder, name)) => (if folder.is_empty() { "/" } else { folder }, name),
        None => (".", location.trim_end_matches('/')),
    }
}

/// Reads the description of the tensors in a file, a Zarr store or a model folder, on disk or on
/// an object store.
pub fn open(location: &str, options: &ReadOptions) -> Result<Input> {
    let input = find(location, options)
        .and_then(crate::single_cell::join_matrices)
        .map_err(|error| error.about(location.escape_debug()))?;
    if input.tensors.is_empty() {
        fail!(
            Invalid,
            "{}: there is no tensor in it{}",
            location.escape_debug(),
            input.warnings.iter().map(|warning| format!("; {warning}")).collect::<String>()
        );
    }
    if options.strict && !input.warnings.is_empty() {
        fail!(Invalid, "{}: {}; a strict import allows no warning", location.escape_debug(), input.warnings.join("; "));
    }
    Ok(input)
}

fn find(location: &str, options: &ReadOptions) -> Result<Input> {
    let path = ndlake_core::local_path(location)?.map(|path| Path::new(".").join(path));
    let location = path.as_deref().and_then(Path::to_str).unwrap_or(location);
    let (folder, name) = split(location);
    if Path::new(location).is_dir() {
        return open_folder(location, options);
    }
    let files = Files::open(folder, &options.store)?;
    // A pipe can be read only once, front to back.
    if Path::new(location).metadata().is_ok_and(|metadata| !metadata.is_file()) {
        let pipe = std::fs::File::open(location).map_err(|error| Error::io(location, &error))?;
        return open_blob(&Scratch::new()?.copy(pipe)?, location, &files, options);
    }
    match files.size(name) {
        Err(Error::Storage { fault: Fault::NotFound, .. }) if location.contains("://") => {
            open_folder(location, options)
        }
        size => open_blob(&Blob::stored(&files, name, size?), location, &files, options),
    }
}

fn open_folder(location: &str, options: &ReadOptions) -> Result<Input> {
    let files = Files::open(location, &options.store)?;
    let keys: Vec<(String, Blob)> =
        files.list("")?.into_iter().map(|(path, size)| (path.clone(), Blob::stored(&files, &path, size))).collect();
    let named = |name: &str| keys.iter().find(|(key, _)| key == name).map(|(_, blob)| blob.clone());
    match (named("model.safetensors.index.json"), named("model.safetensors")) {
        _ if keys.iter().any(|(key, _)| zarr::is_metadata(key)) => zarr::open(keys),
        (Some(index), _) => safetensors::open_index(&index, &files),
        (_, Some(model)) => safetensors::open(&model),
        _ if keys.is_empty() => fail!(Invalid, "there is no such file, and nothing below it"),
        _ => fail!(Invalid, "the folder is neither a Zarr store nor a safetensors model; name the files in it"),
    }
}

fn open_blob(blob: &Blob, location: &str, folder: &Files, options: &ReadOptions) -> Result<Input> {
    let (parent, name) = split(location);
    let unpacked = blob
        .head(2)?
        .starts_with(b"\x1f\x8b")
        .then(|| Scratch::new()?.copy(flate2::read::MultiGzDecoder::new(blob.reader())))
        .transpose()?;
    let blob = unpacked.as_ref().unwrap_or(blob);
    let head = blob.head(4096)?;
    let has = |offset: usize, magic: &[u8]| head.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    match () {
        _ if head.is_empty() => fail!(Invalid, "the file is empty"),
        _ if has(0, npy::MAGIC) => npy::Header::read(blob)?.tensors(blob, None),
        _ if has(0, b"PK\x03\x04") || has(0, b"PK\x05\x06") => archive::open(blob),
        _ if has(0, b"CDF\x01") || has(0, b"CDF\x02") || has(0, b"CDF\x05") => guarded(blob, netcdf::open_classic),
        _ if has(0, b"\x0e\x03\x13\x01") => {
            fail!(Invalid, "it is HDF4, which ndlake does not read; convert it with h4toh5 or h4tonccf")
        }
        _ if has(0, b"PAR1") || has(0, b"ARROW1") || has(0, b"\xff\xff\xff\xff") => {
            guarded(blob, |blob| columnar::open(blob, options))
        }
        _ if has(5, b"\0\0\0{") => safetensors::open(blob),
        _ if hdf5::is_hdf5(blob)? => {
            hdf5::open(blob, folder, Some(parent).filter(|_| !location.contains("://")), options)
        }
        _ if head[0] == 0x80 && (2..=5).contains(head.get(1).unwrap_or(&0)) => {
            fail!(Invalid, "it is a Python pickle, which is never loaded; save it as .npy or safetensors")
        }
        _ if head.trim_ascii_start().starts_with(b"{") => safetensors::open_index(blob, folder),
        _ => text::open(blob, name, options),
    }
}
