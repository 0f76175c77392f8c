//! Opening the files of an import: on a disk, through a pipe, or on an object store.
//!
//! A *stamp* identifies one version of a file, and has its size. A *blob* gives random access to the bytes of that
//! version.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use ndlake_core::{Error, Fault, Files, Options, Result, fail};

use super::detect::{self, open_folder};
use crate::source::blob::{Blob, LINK_BLOCK, Scratch};
use crate::source::input::{Input, ReadOptions};

/// The folder and the name of a path or URL.
pub(crate) fn split(location: &str) -> (&str, &str) {
    match location.trim_end_matches('/').rsplit_once(std::path::is_separator) {
        Some((folder, name)) => (if folder.is_empty() { "/" } else { folder }, name),
        None => (".", location.trim_end_matches('/')),
    }
}

/// Reads the description of the tensors in a file, a Zarr store or a model folder, on disk or on
/// an object store.
pub fn open(location: &str, options: &ReadOptions) -> Result<Input> {
    let input = Opener::new(options, &[location], None).open(0)?;
    options.check_heeded(input.syntax).map_err(|error| error.about(location.escape_debug()))?;
    Ok(input)
}

/// Opens the files of one import in turn, with one client for each bucket.
pub(crate) struct Opener<'a> {
    options: &'a ReadOptions,
    locations: &'a [&'a str],
    /// If the files are to be linked, the location of the lake.
    lake: Option<String>,
    /// The client for each bucket's URL and the settings that it is reached with.
    buckets: HashMap<(&'a str, StorageSettings), Files>,
    /// The files that have been fetched ahead, by their index in `locations`; `None` where that failed.
    ahead: HashMap<usize, Option<Blob>>,
}

type StorageSettings = BTreeMap<String, String>;

/// How many files of a bucket are fetched ahead at once.
const FILES_AHEAD: usize = 64;

/// The range at the end of a file that is fetched ahead, if the file is HDF5 and longer than its `head`.
fn tail_range(head: &[u8], size: u64) -> Option<Range<u64>> {
    let has_tail = head.starts_with(b"\x89HDF") && size > head.len() as u64;
    let start = size.saturating_sub(LINK_BLOCK / 2) / LINK_BLOCK * LINK_BLOCK;
    has_tail.then_some(start..size)
}

impl<'a> Opener<'a> {
    pub fn new(options: &'a ReadOptions, locations: &'a [&'a str], lake: Option<String>) -> Self {
        Opener { options, locations, lake, buckets: HashMap::new(), ahead: HashMap::new() }
    }

    /// The options with which the file at `location` is reached. A file that is to be linked is reached as the lake's
    /// readers will reach it.
    fn store_for(&self, location: &str) -> Result<Options> {
        let given = &self.options.store;
        self.lake.as_ref().map_or_else(|| Ok(given.clone()), |lake| given.for_links(lake, location))
    }

    /// The client for the bucket of a URL, and the file's key there; `None` for a file on disk, or in a store of the
    /// caller's.
    fn in_bucket(&mut self, location: &'a str) -> Result<Option<(Files, &'a str)>> {
        let store = self.store_for(location)?;
        let is_url = ndlake_core::local_path(location)?.is_none() && store.object_store.is_none();
        if !is_url {
            return Ok(None);
        }
        let start = location.find("://").unwrap_or(0) + "://".len();
        let Some((bucket, key)) = location[start..].trim_end_matches('/').split_once('/') else { return Ok(None) };

        let bucket_url = &location[..start + bucket.len()];
        let files = match self.buckets.entry((bucket_url, store.storage.clone())) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(Files::open(bucket_url, &store)?).clone(),
        };
        Ok(Some((files, key)))
    }

    /// The keys of the file `first`, which is `key`, and of the files right after it that the same client reads.
    fn keys_ahead(&self, first: usize, key: &str) -> Result<Vec<&'a str>> {
        let locations = self.locations;
        let location = locations[first];
        let store = self.store_for(location)?;
        let bucket = location.trim_end_matches('/').strip_suffix(key).unwrap_or(location);

        let mut keys = Vec::new();
        for &other in locations[first..].iter().take(FILES_AHEAD) {
            let Some(other_key) = other.strip_prefix(bucket) else { break };
            if !self.store_for(other).is_ok_and(|own| own.storage == store.storage) {
                break;
            }
            keys.push(other_key);
        }
        Ok(keys)
    }

    /// Fetches the parts of the next files of a bucket in which their descriptions mostly are: all heads in one round
    /// trip, and the tails of HDF5 files in a second. A failed read is ignored, and met again when its file is opened.
    fn fetch_ahead(&mut self, first: usize, files: &Files, key: &str) -> Result<()> {
        let keys = self.keys_ahead(first, key)?;
        let head_requests = Vec::from_iter(keys.iter().map(|&key| (key, 0..2 * LINK_BLOCK)));
        let heads = files.read_stamped(&head_requests);

        let mut tail_requests = Vec::new();
        for (&key, head) in keys.iter().zip(&heads) {
            if let Ok((head, stamp)) = head
                && let Some(range) = tail_range(head, stamp.size)
            {
                tail_requests.push((key, range));
            }
        }
        let mut tails = files.read_stamped(&tail_requests).into_iter();

        for (index, (&key, head)) in (first..).zip(keys.iter().zip(heads)) {
            let Ok((head, stamp)) = head else {
                self.ahead.insert(index, None);
                continue;
            };
            let range = tail_range(&head, stamp.size);
            let mut fetched = vec![(0, head)];
            // The file may have been replaced between the two round trips.
            if let Some(range) = range
                && let Some(Ok((tail, tail_stamp))) = tails.next()
                && files.is_same_version(&stamp, &tail_stamp)
            {
                fetched.push((range.start, tail));
            }
            self.ahead.insert(index, Some(Blob::stamped(files, key, stamp, true, fetched)?));
        }
        Ok(())
    }

    /// Reads the description of the file `locations[index]`.
    pub fn open(&mut self, index: usize) -> Result<Input> {
        let found = self.open_unchecked(index);
        checked(found, self.locations[index], self.options)
    }

    fn open_unchecked(&mut self, index: usize) -> Result<Input> {
        let location = self.locations[index];
        let options =
            &ReadOptions { store: self.store_for(location)?, link: self.lake.is_some(), ..self.options.clone() };
        let Some((files, key)) = self.in_bucket(location)? else { return open_location(location, options) };
        if options.link && !self.ahead.contains_key(&index) {
            self.fetch_ahead(index, &files, key)?;
        }
        match self.ahead.remove(&index).flatten() {
            Some(blob) => open_blob(&blob, location, options),
            None => open_file(&files, key, location, options),
        }
    }
}

/// Assembles the sparse matrices of an opened file, and refuses a file without tensors or at odds with `options`.
/// Errors name the file.
fn checked(found: Result<Input>, location: &str, options: &ReadOptions) -> Result<Input> {
    let input =
        found.and_then(super::single_cell::join_matrices).map_err(|error| error.about(location.escape_debug()))?;
    if input.tensors.is_empty() {
        fail!(
            BadFile,
            "{}: there is no tensor in it{}",
            location.escape_debug(),
            input.warnings.iter().map(|warning| format!("; {warning}")).collect::<String>()
        );
    }

    let mut dtypes = input.tensors.iter().map(|tensor| tensor.source().dtype());
    if let Some(asked) = options.dtype
        && let Some(own) = dtypes.find(|&own| own != asked)
    {
        fail!(
            Invalid,
            "{}: it holds {own}, not {asked}; a dtype can be chosen only for a text file",
            location.escape_debug()
        );
    }
    options.check_strict(location, &input.warnings)?;
    Ok(input)
}

/// Opens a file, a folder or a pipe without the shared client of a bucket.
fn open_location(location: &str, options: &ReadOptions) -> Result<Input> {
    let path = ndlake_core::local_path(location)?.map(|path| Path::new(".").join(path));
    let location = path.as_deref().and_then(Path::to_str).unwrap_or(location);
    let (folder, name) = split(location);
    if Path::new(location).is_dir() {
        return open_folder(location, options);
    }
    let files = Files::open(folder, &options.store)?;
    // A pipe can be read only once, front to back.
    if Path::new(location).metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return open_blob(&drain(location, options)?, location, options);
    }
    open_file(&files, name, location, options)
}

/// Copies all that comes through a pipe to a temporary file, unless `options` remember it from before.
fn drain(location: &str, options: &ReadOptions) -> Result<Blob> {
    if let Some(blob) = options.pipes.as_ref().and_then(|pipes| pipes.lock().get(location).cloned()) {
        return Ok(blob);
    }
    let pipe = std::fs::File::open(location).map_err(|error| Error::io(location, &error))?;
    let blob = Scratch::new()?.copy(pipe)?;
    if let Some(pipes) = &options.pipes {
        pipes.lock().insert(location.to_owned(), blob.clone());
    }
    Ok(blob)
}

/// Opens the file `path` of `files`. A URL that names no object is taken for a folder.
fn open_file(files: &Files, path: &str, location: &str, options: &ReadOptions) -> Result<Input> {
    match files.stamp(path) {
        Err(Error::Storage { fault: Fault::NotFound, .. }) if location.contains("://") => {
            open_folder(location, options)
        }
        stamp => open_blob(&Blob::stamped(files, path, stamp?, options.link, Vec::new())?, location, options),
    }
}

fn open_blob(blob: &Blob, location: &str, options: &ReadOptions) -> Result<Input> {
    let (folder, name) = split(location);
    detect::open_blob(blob, folder, name, options)
}
