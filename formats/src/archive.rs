//! Zip files: `.npz` archives, and the members of zipped Zarr stores.

use ndlake_core::{Result, fail};
use zip::ZipArchive;

use crate::blob::{Blob, Scratch};
use crate::input::{Input, guarded, invalid};
use crate::{npy, scipy, zarr};

/// The members by name, checked against their CRCs. Compressed ones are unpacked to disk.
fn members(blob: &Blob, wanted: impl Fn(&[String]) -> bool) -> Result<Vec<(String, Blob)>> {
    let mut archive = ZipArchive::new(blob.reader()).map_err(invalid)?;
    if !wanted(&archive.file_names().map(str::to_owned).collect::<Vec<_>>()) {
        fail!(
            Invalid,
            "the zip file holds neither .npy arrays nor a Zarr store; a PyTorch checkpoint is a pickle, which is never loaded, so save it as safetensors"
        );
    }
    let mut members = Vec::new();
    let mut scratch = Scratch::new()?;
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).map_err(invalid)?;
        let name = member.name().to_owned();
        let size = member.size();
        let content = match member.data_start().filter(|_| member.compression() == zip::CompressionMethod::Stored) {
            Some(start) => std::io::copy(&mut member, &mut std::io::sink())
                .map_err(crate::blob::read_failure)
                .and_then(|_| blob.part(start, size)),
            None => scratch.copy(std::io::Read::take(&mut member, size.saturating_add(1))),
        };
        // A member that is longer than it says has not been read up to its CRC.
        let content = content.and_then(|content| match content.len == size {
            true => Ok(content),
            false => fail!(Invalid, "it does not have the {size} bytes that it states"),
        });
        members.push((name.clone(), content.map_err(|error| error.about(format_args!("member {name:?}")))?));
    }
    Ok(members)
}

pub(crate) fn open(blob: &Blob) -> Result<Input> {
    let members = guarded(blob, |blob| {
        members(blob, |names| {
            names.is_empty() || names.iter().any(|name| name.ends_with(".npy") || zarr::is_metadata(name))
        })
    })?;
    if members.iter().any(|(name, _)| zarr::is_metadata(name)) {
        return zarr::open(crate::zarr_keys::Keys::of_members(members));
    }
    let arrays: Vec<(&str, &Blob)> =
        members.iter().filter_map(|(name, blob)| Some((name.strip_suffix(".npy")?, blob))).collect();
    if ["format", "shape", "data"].iter().all(|key| arrays.iter().any(|(name, _)| name == key)) {
        return scipy::open(&arrays).map(Input::of);
    }
    let mut input = Input::default();
    for (name, blob) in arrays {
        let about = |error: ndlake_core::Error| error.about(format_args!("array {name:?}"));
        input.extend(npy::Header::read(blob).and_then(|header| header.tensors(blob, Some(name))).map_err(about)?);
    }
    Ok(input)
}
