//! Opening live files through the cache.

use std::any::Any;
use std::sync::Arc;

use bytes::Bytes;
use ndlake_array::{Error, Result};
use parking_lot::Mutex;

use crate::columnar::parquet_file::ParquetFile;
use crate::delta::cache::Key;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use crate::parallel::{self, Pending};

/// Fetches the tails of the files that are not cached, all at once, and gives each to `open`,
/// which returns its size in memory and the opened file.
pub(crate) fn open_files<T: Any + Send + Sync>(
    table: &DeltaTable,
    files: &[&Arc<LiveFile>],
    open: impl Fn(&Arc<LiveFile>, Bytes) -> Result<(usize, T)> + Sync,
) -> Result<Vec<Result<Arc<T>>>> {
    let cached = |file: &LiveFile| table.cache.get::<T>(&Key::File(file.identity()));
    let start = |file: &LiveFile| {
        table.store.read(
            &file.path,
            Some(file.tail().map_or_else(|| ParquetFile::likely_footer(file.size()), |tail| tail.range)),
        )
    };
    let known: Vec<Option<Arc<T>>> = files.iter().map(|file| cached(file)).collect();
    let missing = files.iter().zip(&known).filter(|(_, known)| known.is_none());
    let reads: Vec<_> =
        missing.map(|(file, _)| (*file, Mutex::new(table.store.is_remote().then(|| start(file))))).collect();
    let finish = |file: &Arc<LiveFile>, read: Option<Pending<Bytes>>| {
        let bytes = read.unwrap_or_else(|| start(file)).wait()?;
        let (size, opened) = open(file, file.tail().map_or(Ok(bytes.clone()), |tail| tail.verify(bytes))?)?;
        let opened = Arc::new(opened);
        table.cache.put(Key::File(file.identity()), opened.clone(), size);
        Ok(opened)
    };
    let fresh = parallel::map(reads.len(), |index| {
        let (file, read) = &reads[index];
        Ok(finish(file, read.lock().take()).map_err(|error: Error| error.about(&file.path)))
    })?;
    let mut fresh = fresh.into_iter();
    Ok(known.into_iter().filter_map(|known| known.map(Ok).or_else(|| fresh.next())).collect())
}
