//! What every kind of store has: files, and ways to put them.

use chrono::{DateTime, Utc};
use ndlake_array::Stamp;
use object_store::ObjectMeta;

#[derive(Debug, Clone)]
pub(crate) struct Object {
    pub path: String,
    pub stamp: Stamp,
}

pub(crate) fn stamp_of_file(metadata: &std::fs::Metadata) -> std::io::Result<Stamp> {
    Ok(Stamp {
        size: metadata.len(),
        modified: DateTime::<Utc>::from(metadata.modified()?).timestamp_micros(),
        etag: None,
    })
}

/// Some stores quote an ETag in a header, and not in a listing.
pub(crate) fn stamp_of_object(meta: &ObjectMeta) -> Stamp {
    let etag = meta.e_tag.as_ref().map(|etag| etag.trim_matches('"').to_owned());
    Stamp { size: meta.size, modified: meta.last_modified.timestamp_micros(), etag }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Put {
    /// Atomically, and only if the path is free.
    Create,
    /// Atomically, over whatever is there. Readers can do without the file, so if the store throttles the write,
    /// it is given up and counts as done. Google allows one write a second to a name, and all writers share this one.
    Hint,
    /// Under a name that nobody else knows yet.
    Fresh,
}
