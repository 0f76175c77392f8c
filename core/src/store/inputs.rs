//! Read access to files that are not lakes, through the same stores and credentials.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ndlake_array::{Error, Result, fail};

use super::backend::{Backend, Store};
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
                    _ => files.push((object.path, object.size)),
                }
            }
        }
        Ok(files)
    }

    /// The size of a file.
    pub fn size(&self, path: &str) -> Result<u64> {
        match &self.store.backend {
            Backend::Local(folder) => folder
                .root
                .join(path)
                .metadata()
                .map(|metadata| metadata.len())
                .map_err(|error| Error::io(folder.root.join(path), &error)),
            Backend::Remote(connection) => connection.client()?.size(path).wait(),
        }
    }

    /// Some ranges of a file, fetched at once.
    pub fn read(&self, path: &str, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<Vec<Bytes>> {
        let start = |range: Range<u64>| {
            if range.is_empty() { Pending::Ready(Ok(Bytes::new())) } else { self.store.read(path, Some(range)) }
        };
        ranges.into_iter().map(start).collect::<Vec<_>>().into_iter().map(Pending::wait).collect()
    }
}
