//! Read access to files that are not lakes, through the same stores and credentials.
//!
//! A file's *stamp* is its size, modification time and ETag, which tell one version of the file from another.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ndlake_array::{Error, Fault, LinkedFile, Result, Stamp, fail};

use super::backend::{Backend, Store};
use super::location::link_form;
use crate::options::Options;
use ndlake_runtime::parallel::Pending;

/// What [`Files::list`] finds.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct FileListing {
    /// The path of each file, with its size, time and ETag.
    pub files: Vec<(String, Stamp)>,
    /// The paths of objects that cannot be read, since they have `//`, a part `.` or `..`, or a control character.
    pub unreachable: Vec<String>,
}

/// The files in and below a folder or URL prefix, for importers.
#[derive(Clone)]
pub struct Files {
    store: Arc<Store>,
}

impl Files {
    /// Connects as [`Lake::open_with`](crate::Lake::open_with) does.
    pub fn open(location: &str, options: &Options) -> Result<Self> {
        Ok(Files { store: Arc::new(Store::connect(location, options)?) })
    }

    /// Every file in and below `folder`, also behind symbolic links.
    pub fn list(&self, folder: &str) -> Result<FileListing> {
        const MAX_SYMLINKS: usize = 8;
        let mut listing = FileListing::default();
        let local = match &self.store.backend {
            Backend::Local(local) => local,
            Backend::Remote(connection) => {
                let listed = connection.client()?.list(folder, "").wait()?;
                listing.files.extend(listed.objects.into_iter().map(|object| (object.path, object.stamp)));
                listing.unreachable = listed.unreachable;
                return Ok(listing);
            }
        };

        // `Folder::list` does not follow a symbolic link to a folder, but lists it like a file.
        let mut folders = vec![(folder.to_owned(), 0)];
        while let Some((folder, symlinks)) = folders.pop() {
            if symlinks > MAX_SYMLINKS {
                fail!(Limit, "{folder:?} is behind more than {MAX_SYMLINKS} symbolic links, which may form a circle");
            }
            for object in local.list(&folder, "")? {
                if local.root.join(&object.path).is_dir() {
                    folders.push((object.path, symlinks + 1));
                } else {
                    listing.files.push((object.path, object.stamp));
                }
            }
        }
        Ok(listing)
    }

    /// The same files for a library that takes an `ObjectStore`, and whether its listings are sorted.
    pub fn object_store(&self) -> Result<(Arc<dyn object_store::ObjectStore>, bool)> {
        Ok((self.store.object_store()?, self.store.is_remote()))
    }

    /// A file's size, time and ETag.
    pub fn stamp(&self, path: &str) -> Result<Stamp> {
        self.store.stamp(path).wait()
    }

    /// Describes a file as a link to its cells does: by its absolute path or URL, and its stamp.
    pub fn linked(&self, path: &str, stamp: Stamp) -> Result<LinkedFile> {
        Ok(LinkedFile { url: link_form(&self.location_of(path))?, stamp })
    }

    /// The full path or URL of a file.
    fn location_of(&self, path: &str) -> String {
        format!("{}/{path}", self.store.location.trim_end_matches('/'))
    }

    /// Fetches one range from each of several files on an object store, all at once. Each result has the file's stamp.
    pub fn read_stamped(&self, wanted: &[(&str, Range<u64>)]) -> Vec<Result<(Bytes, Stamp)>> {
        let start = |(path, range): &(&str, Range<u64>)| match &self.store.backend {
            Backend::Remote(connection) => connection.start(|remote| remote.read_stamped(path, range.clone())),
            Backend::Local(_) => Pending::Ready(Err(Error::Invalid(format!("{path:?} is not on an object store")))),
        };
        let reads = Vec::from_iter(wanted.iter().map(start));
        reads.into_iter().map(Pending::wait).collect()
    }

    /// Fetches several ranges of a file at once. It is an error if the file is no longer the version that had `stamp`.
    pub fn read(&self, path: &str, stamp: &Stamp, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let changed = || {
            let location = self.location_of(path);
            Error::Stale(format!("the file {location:?} changed while it was read"))
        };
        let start = |range: &Range<u64>| match &self.store.backend {
            _ if range.is_empty() => Pending::Ready(Ok((Bytes::new(), stamp.clone()))),
            Backend::Remote(connection) => connection.start(|remote| remote.read_stamped(path, range.clone())),
            // The stamp is taken afterwards, so that it shows a write during the read.
            Backend::Local(folder) => Pending::Ready(
                folder.read(path, Some(range.clone())).and_then(|bytes| Ok((bytes, folder.stamp(path)?))),
            ),
        };
        let finish = |(read, range): (Pending<(Bytes, Stamp)>, &Range<u64>)| match read.wait() {
            Ok((_, now)) if !self.is_same_version(stamp, &now) => Err(changed()),
            Ok((bytes, _)) if bytes.len() as u64 == range.end - range.start => Ok(bytes),
            Ok(_) => Err(Error::storage(Fault::Other, path, "the file is truncated")),
            Err(Error::Interrupted) => Err(Error::Interrupted),
            // If a shorter file has replaced this one, the store refuses the range and does not say why.
            Err(_) if self.stamp(path).is_ok_and(|now| !self.is_same_version(stamp, &now)) => Err(changed()),
            Err(error) => Err(error),
        };
        let reads = Vec::from_iter(ranges.iter().map(start));
        reads.into_iter().zip(ranges).map(finish).collect()
    }

    /// Whether two stamps of one path are of one version of the file.
    pub fn is_same_version(&self, then: &Stamp, now: &Stamp) -> bool {
        // A listing gives finer times than the headers of a read.
        let precision = if self.store.is_remote() { 1_000_000 } else { 1 };
        then.size == now.size
            && match (&then.etag, &now.etag) {
                (Some(old), Some(new)) => old == new,
                _ => then.modified.abs_diff(now.modified) < precision,
            }
    }
}
