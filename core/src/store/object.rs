//! The types that disks and object stores share: a listed file, and the ways to write one.
//!
//! A file's *stamp* is its size, modification time and ETag, which tell one version of the file from another.

use chrono::{DateTime, Utc};
use ndlake_array::Stamp;
use object_store::ObjectMeta;

/// A file in a listing.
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

/// The ETag loses its quotes, since some stores quote it in a header but not in a listing.
pub(crate) fn stamp_of_object(meta: &ObjectMeta) -> Stamp {
    let etag = meta.e_tag.as_ref().map(|etag| etag.trim_matches('"').to_owned());
    Stamp { size: meta.size, modified: meta.last_modified.timestamp_micros(), etag }
}

/// How a file is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Put {
    /// Atomically, and only if the path is free.
    Create,
    /// Atomically, replacing any file at the path. For files that readers can do without: if the store throttles the
    /// write, it is given up and counts as done. Google allows one write a second to a name, and all writers of a lake
    /// write the same hints.
    Hint,
    /// Under a name that nobody else knows yet, so the write need not be atomic.
    Fresh,
}
