//! One interface over a local folder and an object store. Paths are relative to the lake.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::local::{Folder, FolderUpload};
use super::remote::{Remote, RemoteUpload};
use crate::meter::Meter;
use crate::parallel::Pending;
use crate::{Error, Fault, Options, Result, fail};

#[derive(Debug, Clone)]
pub(crate) struct Object {
    pub path: String,
    pub size: u64,
    /// Microseconds since 1970.
    pub modified: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Put {
    /// Atomically, and only if the path is free.
    Create,
    /// Atomically, over whatever is there.
    Replace,
    /// Under a name that nobody else knows yet.
    Fresh,
}

pub(crate) enum Backend {
    Local(Folder),
    Remote(Remote),
}

/// Every write is durable once it has returned.
pub(crate) struct Store {
    pub backend: Backend,
    /// For messages; never holds a secret.
    pub location: String,
    pub meter: Arc<Meter>,
}

impl Store {
    pub fn connect(location: &str, options: &Options) -> Result<Self> {
        let backend = match (&options.object_store, location.split_once("://")) {
            (Some(store), _) => Backend::Remote(Remote::over(store.clone())),
            (None, None) if location.is_empty() => fail!(Invalid, "the location is empty; give a folder or a URL"),
            (None, None) => Backend::Local(Folder::new(location.as_ref())?),
            (None, Some(("file", _))) => match url::Url::parse(location).ok().and_then(|url| url.to_file_path().ok()) {
                Some(path) => Backend::Local(Folder::new(&path)?),
                None => fail!(Invalid, "{location:?} is not a valid file URL"),
            },
            (None, Some((scheme, rest))) => Backend::Remote(Remote::connect(scheme, rest, &options.storage)?),
        };
        Ok(Store { backend, location: location.to_owned(), meter: Arc::default() })
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.backend, Backend::Remote(_))
    }

    /// Reads a range, or the whole file. A local read is done before this returns.
    pub fn read(&self, path: &str, range: Option<Range<u64>>) -> Pending<Bytes> {
        self.meter.requests.add(1);
        match &self.backend {
            Backend::Local(folder) => Pending::Ready(
                folder.read(path, range).inspect(|bytes| self.meter.bytes_fetched.add(bytes.len() as u64)),
            ),
            Backend::Remote(remote) => remote.read(path, range, self.meter.clone()),
        }
    }

    pub fn read_if_present(&self, path: &str) -> Result<Option<Bytes>> {
        match self.read(path, None).wait() {
            Err(error) if error.is(Fault::NotFound) => Ok(None),
            result => result.map(Some),
        }
    }

    /// The files in and below `folder` whose paths sort after `after`.
    pub fn list(&self, folder: &str, after: &str) -> Result<Vec<Object>> {
        self.meter.requests.add(1);
        match &self.backend {
            Backend::Local(local) => local.list(folder, after),
            Backend::Remote(remote) => remote.list(folder, after).wait(),
        }
    }

    pub fn put(&self, path: &str, bytes: Bytes, mode: Put) -> Pending<()> {
        self.meter.requests.add(1);
        self.meter.bytes_written.add(bytes.len() as u64);
        match &self.backend {
            Backend::Local(folder) => Pending::Ready(folder.put(path, &bytes, mode)),
            Backend::Remote(remote) => remote.put(path, bytes, mode),
        }
    }

    /// Begins a large file under a fresh name.
    pub fn upload(&self, path: &str) -> Result<Upload> {
        self.meter.requests.add(1);
        let target = match &self.backend {
            Backend::Local(folder) => Target::Local(folder.upload(path)?),
            Backend::Remote(remote) => Target::Remote(remote.upload(path, self.meter.clone())),
        };
        Ok(Upload { target, written: 0, meter: self.meter.clone() })
    }

    /// Deletes files, whether or not they exist.
    pub fn delete(&self, paths: Vec<String>) -> Pending<()> {
        self.meter.requests.add(u64::from(!paths.is_empty()));
        match &self.backend {
            _ if paths.is_empty() => Pending::Ready(Ok(())),
            Backend::Local(folder) => Pending::Ready(paths.iter().try_for_each(|path| folder.delete(path))),
            Backend::Remote(remote) => remote.delete(paths),
        }
    }

    /// Deletes files that no commit refers to. If that fails, vacuum gets them later.
    pub fn discard(&self, paths: Vec<String>) {
        if let Err(error) = self.delete(paths).wait() {
            tracing::debug!(%error, "could not delete uncommitted files");
        }
    }

    pub fn not_a_lake(&self, reason: &str) -> Error {
        Error::NotALake { location: self.location.clone(), reason: reason.to_owned() }
    }
}

enum Target {
    Local(FolderUpload),
    Remote(RemoteUpload),
}

/// A file being written front to back.
pub(crate) struct Upload {
    target: Target,
    pub written: u64,
    meter: Arc<Meter>,
}

impl Upload {
    pub fn write(&mut self, pieces: Vec<Bytes>) -> Result<()> {
        let len: u64 = pieces.iter().map(|piece| piece.len() as u64).sum();
        self.written += len;
        self.meter.bytes_written.add(len);
        match &mut self.target {
            Target::Local(upload) => upload.write(&pieces),
            Target::Remote(upload) => upload.write(pieces),
        }
    }

    /// Makes the file durable, in the background.
    pub fn finish(self) -> Pending<()> {
        match self.target {
            Target::Local(upload) => Pending::blocking(move || upload.finish()),
            Target::Remote(upload) => upload.finish(),
        }
    }
}
