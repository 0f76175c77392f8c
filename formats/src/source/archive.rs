//! The members of a zip file, which may be an `.npz` archive or a Zarr store.

use ndlake_core::{Error, Result, fail};
use zip::ZipArchive;

use super::blob::{Blob, Scratch};

/// The members by name, checked against their CRCs. Compressed ones are unpacked to a temporary file. The archive is
/// refused first unless `wanted` accepts the names of its members.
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
            // The member is used in place, and is read through once only to check its CRC.
            Some(start) => std::io::copy(&mut member, &mut std::io::sink())
                .map_err(super::blob::read_failure)
                .and_then(|_| blob.part(start, size)),
            None => scratch.copy(std::io::Read::take(&mut member, size.saturating_add(1))),
        };
        let content = content
            .and_then(|content| with_size(content, size))
            .map_err(|error| error.about(format_args!("member {name:?}")))?;
        members.push((name, content));
    }
    Ok(members)
}

/// Refuses a member that does not have its stated size. A longer one has not been read up to its CRC.
fn with_size(content: Blob, size: u64) -> Result<Blob> {
    if content.len != size {
        fail!(BadFile, "it does not have the {size} bytes that it states");
    }
    Ok(content)
}
