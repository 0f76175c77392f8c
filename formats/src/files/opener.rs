//! Opening the files of an import: on a disk, through a pipe, or on an object store.

use std::collections::HashMap;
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
    buckets: HashMap<(&'a str, Settings), Files>,
    /// Files whose two ends have been fetched, since that is where their descriptions mostly are.
    ahead: HashMap<usize, Option<Blob>>,
}

type Settings = std::collections::BTreeMap<String, String>;

impl<'a> Opener<'a> {
    pub fn new(options: &'a ReadOptions, locations: &'a [&'a str], lake: Option<String>) -> Self {
        Opener { options, locations, lake, buckets: HashMap::new(), ahead: HashMap::new() }
    }

    fn store_for(&self, location: &str) -> Result<Options> {
        let given = &self.options.store;
        self.lake.as_ref().map_or_else(|| Ok(given.clone()), |lake| given.for_links(lake, location))
    }

    /// The bucket and the key of a URL; `None` for a file on disk, or in a store of the caller's.
    fn in_bucket(&mut self, location: &'a str) -> Result<Option<(Files, &'a str)>> {
        let (store, start) = (self.store_for(location)?, location.find("://").unwrap_or(0) + "://".len());
        let is_url = ndlake_core::local_path(location)?.is_none() && store.object_store.is_none();
        let Some((bucket, key)) = is_url.then(|| location[start..].trim_end_matches('/').split_once('/')).flatten()
        else {
            return Ok(None);
        };
        let bucket = (&location[..start + bucket.len()], store.storage.clone());
        let files = self.buckets.get(&bucket).cloned().map_or_else(|| Files::open(bucket.0, &store), Ok)?;
        Ok(Some((self.buckets.entry(bucket).or_insert(files).clone(), key)))
    }

    /// Fetches the ends of the next files of a bucket in two round trips. A failure is met again when the file is opened.
    fn fetch_ahead(&mut self, first: usize, files: &Files, key: &str) -> Result<()> {
        let location = self.locations[first];
        let store = self.store_for(self.locations[first])?;
        let bucket = location.trim_end_matches('/').strip_suffix(key).unwrap_or(location);
        let is_beside = |other: &str| self.store_for(other).is_ok_and(|own| own.storage == store.storage);
        let next = self.locations[first..]
            .iter()
            .take(64)
            .map_while(|other| other.strip_prefix(bucket).filter(|_| is_beside(other)));
        let keys = Vec::from_iter(next.map(|key| (key, 0..2 * LINK_BLOCK)));
        let heads = files.read_stamped(&keys);
        let tail = |size: u64| (size.saturating_sub(LINK_BLOCK / 2) / LINK_BLOCK * LINK_BLOCK)..size;
        let has_tail = |head: &bytes::Bytes, size| head.starts_with(b"\x89HDF") && size > head.len() as u64;
        let ends = keys.iter().zip(&heads).filter_map(|((key, _), head)| {
            head.as_ref()
                .ok()
                .filter(|(head, stamp)| has_tail(head, stamp.size))
                .map(|(_, stamp)| (*key, tail(stamp.size)))
        });
        let mut tails = files.read_stamped(&Vec::from_iter(ends)).into_iter();
        for (index, ((key, _), head)) in (first..).zip(keys.iter().zip(heads)) {
            let blob = head.ok().map(|(head, stamp)| {
                let end = has_tail(&head, stamp.size).then(|| tails.next()?.ok()).flatten();
                let end = end.filter(|(_, now)| files.is_same_version(&stamp, now));
                let known = [(0, head)].into_iter().chain(end.map(|(end, _)| (tail(stamp.size).start, end))).collect();
                Blob::stamped(files, key, stamp, true, known)
            });
            self.ahead.insert(index, blob.transpose()?);
        }
        Ok(())
    }

    pub fn open(&mut self, index: usize) -> Result<Input> {
        let found = self.find(index);
        checked(found, self.locations[index], self.options)
    }

    fn find(&mut self, index: usize) -> Result<Input> {
        let location = self.locations[index];
        let options =
            &ReadOptions { store: self.store_for(location)?, link: self.lake.is_some(), ..self.options.clone() };
        let Some((files, key)) = self.in_bucket(location)? else { return find(location, options) };
        if options.link && !self.ahead.contains_key(&index) {
            self.fetch_ahead(index, &files, key)?;
        }
        match self.ahead.remove(&index).flatten() {
            Some(blob) => open_blob(&blob, location, options),
            None => open_file(&files, key, location, options),
        }
    }
}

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

fn find(location: &str, options: &ReadOptions) -> Result<Input> {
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

/// All that comes through a pipe.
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
