//! Opens live files, which are those that the Delta log lists in the table, through the cache.
//!
//! A file's tail is the range of bytes that it takes to open it: the index that the log points to if we wrote the file,
//! or else the end of the file, which probably holds the Parquet footer.

use std::any::Any;
use std::sync::Arc;

use bytes::Bytes;
use ndlake_array::Result;
use parking_lot::Mutex;

use crate::columnar::parquet_file::ParquetFile;
use crate::delta::cache::Key;
use crate::delta::live_file::LiveFile;
use crate::delta::table::DeltaTable;
use ndlake_runtime::parallel::{self, Pending};

/// Opens each of `files`. The tails of those that are not cached are fetched all at once and given to `open`, which
/// returns the size in memory and the opened file. One file's failure leaves the others' results intact.
pub(crate) fn open_files<T: Any + Send + Sync>(
    table: &DeltaTable,
    files: &[&Arc<LiveFile>],
    open: impl Fn(&Arc<LiveFile>, Bytes) -> Result<(usize, T)> + Sync,
) -> Result<Vec<Result<Arc<T>>>> {
    let cached: Vec<Option<Arc<T>>> =
        files.iter().map(|file| table.cache.get::<T>(&Key::File(file.identity()))).collect();

    // Reads from an object store all start now. A local file is read by the thread that opens it.
    let mut missing = Vec::new();
    for (&file, cached) in files.iter().zip(&cached) {
        if cached.is_none() {
            let read = if table.store.is_remote() { Some(read_tail(table, file)) } else { None };
            missing.push((file, Mutex::new(read)));
        }
    }

    let open_and_cache = |file: &Arc<LiveFile>, read: Option<Pending<Bytes>>| -> Result<Arc<T>> {
        let mut bytes = read.unwrap_or_else(|| read_tail(table, file)).wait()?;
        if let Some(tail) = file.tail() {
            bytes = tail.verify(bytes)?;
        }
        let (size, opened) = open(file, bytes)?;
        let opened = Arc::new(opened);
        table.cache.put(Key::File(file.identity()), opened.clone(), size);
        Ok(opened)
    };
    let fresh = parallel::map(missing.len(), |index| {
        let (file, read) = &missing[index];
        let read = read.lock().take();
        Ok(open_and_cache(file, read).map_err(|error| error.about(&file.path)))
    })?;

    let mut fresh = fresh.into_iter();
    Ok(cached.into_iter().filter_map(|cached| cached.map(Ok).or_else(|| fresh.next())).collect())
}

fn read_tail(table: &DeltaTable, file: &LiveFile) -> Pending<Bytes> {
    let range = file.tail().map_or_else(|| ParquetFile::likely_footer(file.size()), |tail| tail.range);
    table.store.read(&file.path, Some(range))
}
