//! Reading the members of an `.npz` archive.

use ndlake_core::Result;

use super::scipy;
use crate::npy::read::Header;
use crate::source::blob::Blob;
use crate::source::input::Input;

/// Gives one sparse tensor if SciPy wrote the archive, and else a tensor for each `.npy` member.
pub(crate) fn open(members: &[(String, Blob)]) -> Result<Input> {
    let arrays = Vec::from_iter(members.iter().filter_map(|(name, blob)| Some((name.strip_suffix(".npy")?, blob))));
    if ["format", "shape", "data"].iter().all(|key| arrays.iter().any(|(name, _)| name == key)) {
        return scipy::open(&arrays).map(Input::of);
    }
    let mut input = Input::default();
    for (name, blob) in arrays {
        let tensors = Header::read(blob).and_then(|header| header.tensors(blob, Some(name)));
        input.extend(tensors.map_err(|error| error.about(format_args!("array {name:?}")))?);
    }
    Ok(input)
}
