//! Read access to files that are not lakes, through the same stores and credentials.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ndlake_array::{Error, LinkedFile, Result, Stamp, fail};

use super::backend::{Backend, Store};
use super::location::link_form;
use super::object::stamp_of_file;
use crate::options::Options;
use crate::parallel::Pending;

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

    /// The path and size of every file in and below `folder`, also behind symbolic links.
    pub fn list(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        Ok(self.list_stamped(folder)?.into_iter().map(|(path, stamp)| (path, stamp.size)).collect())
    }

    /// [`Files::list`] with times and ETags.
    pub fn list_stamped(&self, folder: &str) -> Result<Vec<(String, Stamp)>> {
        const MAX_LINKS: usize = 8;
        let (mut files, mut folders) = (Vec::new(), vec![(folder.to_owned(), 0)]);
        while let Some((folder, links)) = folders.pop() {
            if links > MAX_LINKS {
                fail!(Limit, "{folder:?} is behind more than {MAX_LINKS} symbolic links, which may form a circle");
            }
            for object in self.store.list(&folder, "")? {
                match &self.store.backend {
                    Backend::Local(local) if local.root.join(&object.path).is_dir() => {
                        folders.push((object.path, links + 1))
                    }
                    _ => files.push((object.path, object.stamp)),
                }
            }
        }
        Ok(files)
    }

    /// The same files for a library that takes an `ObjectStore`, and whether its listings are sorted.
    pub fn object_store(&self) -> Result<(Arc<dyn object_store::ObjectStore>, bool)> {
        Ok((self.store.object_store()?, self.store.is_remote()))
    }

    /// The size of a file.
    pub fn size(&self, path: &str) -> Result<u64> {
        Ok(self.stamp(path)?.size)
    }

    /// Its size, time and ETag.
    pub fn stamp(&self, path: &str) -> Result<Stamp> {
        match &self.store.backend {
            Backend::Local(folder) => {
                let path = folder.root.join(path);
                path.metadata().and_then(|metadata| stamp_of_file(&metadata)).map_err(|error| Error::io(&path, &error))
            }
            Backend::Remote(connection) => connection.client()?.stamp(path).wait(),
        }
    }

    /// How a link names a file.
    pub fn linked(&self, path: &str, stamp: Stamp) -> Result<LinkedFile> {
        Ok(LinkedFile { url: link_form(&format!("{}/{path}", self.store.location.trim_end_matches('/')))?, stamp })
    }

    /// A range of each of several files on an object store, fetched at once, with the file's stamp.
    pub fn read_stamped(&self, wanted: &[(&str, Range<u64>)]) -> Vec<Result<(Bytes, Stamp)>> {
        let start = |(path, range): &(&str, Range<u64>)| match &self.store.backend {
            Backend::Remote(connection) => connection.start(|remote| remote.read_stamped(path, range.clone())),
            Backend::Local(_) => Pending::Ready(Err(Error::Invalid(format!("{path:?} is not on an object store")))),
        };
        Vec::from_iter(wanted.iter().map(start)).into_iter().map(Pending::wait).collect()
    }

    /// Some ranges of a file, fetched at once.
    pub fn read(&self, path: &str, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<Vec<Bytes>> {
        let start = |range: Range<u64>| {
            if range.is_empty() { Pending::Ready(Ok(Bytes::new())) } else { self.store.read(path, Some(range)) }
        };
        ranges.into_iter().map(start).collect::<Vec<_>>().into_iter().map(Pending::wait).collect()
    }
}
