//! Deletion vectors, which the Delta kernel decodes.

use std::sync::Arc;

use bytes::Bytes;
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use delta_kernel::{DeltaResult, FileMeta, FileSlice, StorageHandler};
use ndlake_array::{Result, damaged, fail};
use url::Url;

use crate::delta::live_file::{LiveFile, decode_path};
use crate::store::backend::Store;

/// The one file that the kernel will ask for.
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

/// The numbers of a file's rows that another engine has deleted, ascending.
pub(crate) fn deleted_rows(store: &Store, file: &LiveFile) -> Result<Vec<u64>> {
    let Some(vector) = &file.add.deletion_vector else { return Ok(Vec::new()) };
    if vector.storage_type == "p" {
        fail!(Unsupported, "its deletion vector lies outside the table; shallow clones cannot be opened");
    }
    let (kind, root) = (vector.storage_type.parse().map_err(damaged)?, Url::parse("lake:///").map_err(damaged)?);
    let descriptor = DeletionVectorDescriptor::try_new(
        kind,
        &vector.path_or_inline_dv,
        vector.offset,
        vector.size_in_bytes,
        vector.cardinality,
    )
    .map_err(damaged)?;
    let bytes = match descriptor.absolute_path(&root).map_err(damaged)? {
        Some(url) => store.read(&decode_path(url.path().trim_start_matches('/'))?, None).wait()?,
        None => Bytes::new(),
    };
    let rows = descriptor.read(Arc::new(Fetched(bytes)), &root).map_err(damaged)?;
    if rows.len() != vector.cardinality as u64 || rows.len() > file.size().saturating_mul(8) {
        fail!(Damaged, "its deletion vector has another number of rows than the log says");
    }
    Ok(rows.into_iter().collect())
}
