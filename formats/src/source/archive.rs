//! The members of a zip file, which may be an `.npz` archive or a Zarr store.

use ndlake_core::{Error, Result, fail};
use zip::ZipArchive;

use super::blob::{Blob, Scratch};

/// The members by name, checked against their CRCs. Compressed ones are unpacked to disk.
pub(crate) fn members(blob: &Blob, wanted: impl Fn(&[String]) -> bool) -> Result<Vec<(String, Blob)>> {
    let mut archive = ZipArchive::new(blob.reader()).map_err(Error::bad_file)?;
    if !wanted(&archive.file_names().map(str::to_owned).collect::<Vec<_>>()) {
        fail!(
            BadFile,
            "the zip file holds neither .npy arrays nor a Zarr store; a PyTorch checkpoint is a pickle, which is never loaded, so save it as safetensors"
        );
    }
    let mut members = Vec::new();
    let mut scratch = Scratch::new()?;
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).map_err(Error::bad_file)?;
        let name = member.name().to_owned();
        let size = member.size();
        let content = match member.data_start().filter(|_| member.compression() == zip::CompressionMethod::Stored) {
            Some(start) => std::io::copy(&mut member, &mut std::io::sink())
                .map_err(super::blob::read_failure)
                .and_then(|_| blob.part(start, size)),
            None => scratch.copy(std::io::Read::take(&mut member, size.saturating_add(1))),
        };
        // A member that is longer than it says has not been read up to its CRC.
        let content = content.and_then(|content| match content.len == size {
            true => Ok(content),
            false => fail!(BadFile, "it does not have the {size} bytes that it states"),
        });
        members.push((name.clone(), content.map_err(|error| error.about(format_args!("member {name:?}")))?));
    }
    Ok(members)
}
