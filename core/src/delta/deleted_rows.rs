//! Reading deletion vectors, by which another engine marks rows of a file as deleted. The Delta kernel decodes them.

use std::sync::Arc;

use bytes::Bytes;
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use delta_kernel::{DeltaResult, FileMeta, FileSlice, StorageHandler};
use ndlake_array::{Result, damaged, fail};
use url::Url;

use super::actions::DeletionVector;
use super::live_file::{LiveFile, decode_path};
use crate::store::backend::Store;

/// The `storageType` of a vector that is named by an absolute path.
const ABSOLUTE_PATH: &str = "p";

/// A store for the kernel that holds only the one file that the kernel will ask for.
struct Fetched(Bytes);

fn unneeded<T>() -> DeltaResult<T> {
    Err(delta_kernel::Error::unsupported("a deletion vector is only read"))
}

impl StorageHandler for Fetched {
    fn read_files(&self, _: Vec<FileSlice>) -> DeltaResult<Box<dyn Iterator<Item = DeltaResult<Bytes>>>> {
        Ok(Box::new([Ok(self.0.clone())].into_iter()))
    }
    fn list_from(&self, _: &Url) -> DeltaResult<Box<dyn Iterator<Item = DeltaResult<FileMeta>>>> {
        unneeded()
    }
    fn copy_atomic(&self, _: &Url, _: &Url) -> DeltaResult<()> {
        unneeded()
    }
    fn put(&self, _: &Url, _: Bytes, _: bool) -> DeltaResult<()> {
        unneeded()
    }
    fn head(&self, _: &Url) -> DeltaResult<FileMeta> {
        unneeded()
    }
    fn delete(&self, _: &Url) -> DeltaResult<()> {
        unneeded()
    }
}

/// A made-up URL for the table, against which the kernel resolves the path of a vector's file.
fn root() -> Result<Url> {
    Url::parse("lake:///").map_err(damaged)
}

fn descriptor(vector: &DeletionVector) -> Result<DeletionVectorDescriptor> {
    let kind = vector.storage_type.parse().map_err(damaged)?;
    let DeletionVector { path_or_inline_dv, offset, size_in_bytes, cardinality, .. } = vector;
    DeletionVectorDescriptor::try_new(kind, path_or_inline_dv, *offset, *size_in_bytes, *cardinality).map_err(damaged)
}

/// The path of the file that holds a vector; `None` if it is inline, or outside the table.
pub(crate) fn vector_path(vector: &DeletionVector) -> Result<Option<String>> {
    if vector.storage_type == ABSOLUTE_PATH {
        return Ok(None);
    }
    let url = descriptor(vector)?.absolute_path(&root()?).map_err(damaged)?;
    url.map(|url| decode_path(url.path().trim_start_matches('/'))).transpose()
}

/// The numbers of a file's rows that another engine has deleted, ascending.
pub(crate) fn deleted_rows(store: &Store, file: &LiveFile) -> Result<Vec<u64>> {
    let Some(vector) = &file.add.deletion_vector else { return Ok(Vec::new()) };
    if vector.storage_type == ABSOLUTE_PATH {
        fail!(Unsupported, "its deletion vector lies outside the table; shallow clones cannot be opened");
    }
    let bytes = match vector_path(vector)? {
        Some(path) => store.read(&path, None).wait()?,
        None => Bytes::new(),
    };
    let rows = descriptor(vector)?.read(Arc::new(Fetched(bytes)), &root()?).map_err(damaged)?;
    if rows.len() != vector.cardinality as u64 || rows.len() > file.size().saturating_mul(8) {
        fail!(Damaged, "its deletion vector has another number of rows than the log says");
    }
    Ok(rows.into_iter().collect())
}
