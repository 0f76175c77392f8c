//! The files that a pattern names, on a disk or in a bucket.
//!
//! An object in a bucket is *unreachable* if it is listed but cannot be read, because its key is no valid path.

use std::collections::BTreeSet;
use std::path::Path;

use glob::{MatchOptions, Pattern};
use ndlake_core::{Error, Files, Options, Result, fail, local_path};

const AS_A_SHELL: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

pub(crate) fn is_pattern(location: &str) -> bool {
    location.contains(['*', '?', '['])
}

/// The paths that match. A path that exists is taken literally, even if it looks like a pattern.
fn on_disk(path: &Path) -> Result<BTreeSet<String>> {
    if path.exists() {
        return Ok([path.to_string_lossy().into_owned()].into());
    }
    // By itself, a last `**` matches only folders.
    let is_all = path.ends_with("**");
    let pattern = if is_all { path.join("*") } else { path.to_owned() };
    let mut found = BTreeSet::new();
    for entry in glob::glob_with(&pattern.to_string_lossy(), AS_A_SHELL).map_err(Error::invalid)? {
        let entry = entry.map_err(|error| Error::io(error.path(), error.error()))?;
        if !(is_all && entry.is_dir()) {
            found.insert(entry.to_string_lossy().into_owned());
        }
    }
    Ok(found)
}

/// What a pattern names.
#[derive(Default)]
pub(crate) struct Matches {
    pub found: BTreeSet<String>,
    /// Objects that cannot be read, because of their keys.
    pub unreachable: Vec<String>,
}

/// The message that says why the object `key` is left out.
pub(crate) fn about_unreachable(key: &str) -> String {
    format!("{key:?} cannot be read, since its key has //, a part . or .., or a control character; rename it")
}

/// Fails if there is any unreachable key, for callers that must not go on with a warning.
pub(crate) fn refuse_unreachable<'a>(mut keys: impl Iterator<Item = &'a String>) -> Result<()> {
    keys.next().map_or(Ok(()), |key| Err(Error::Invalid(about_unreachable(key))))
}

/// The objects that match `url`. A prefix of keys counts as a folder, so that a Zarr store can match.
fn in_bucket(url: &str, options: &Options) -> Result<Matches> {
    let plain = &url[..url.find(['*', '?', '[']).unwrap_or(url.len())];
    let (folder, rest) = url.split_at(plain.rfind('/').map_or(0, |end| end + 1));
    let pattern = Pattern::new(rest.trim_end_matches('/')).map_err(Error::invalid)?;
    // The URL of the object `key` if it matches, or of the first folder around it that does.
    let matching = |key: &str| {
        let mut paths = key.match_indices('/').map(|(end, _)| &key[..end]).chain([key]);
        let is_match = |path: &&str| {
            *path == rest || pattern.matches_with(path, AS_A_SHELL) && (!rest.ends_with("**") || *path == key)
        };
        paths.find(is_match).map(|path| format!("{folder}{path}"))
    };

    let listing = Files::open(folder, options)?.list("")?;
    let found = BTreeSet::from_iter(listing.files.iter().filter_map(|(key, _)| matching(key)));
    if found.contains(url) {
        return Ok(Matches { found: [url.to_owned()].into(), unreachable: Vec::new() });
    }

    // Whoever wrote such a key meant the path without its empty parts.
    let as_meant = |key: &str| Vec::from_iter(key.split('/').filter(|part| !["", "."].contains(part))).join("/");
    let unreachable = listing.unreachable.iter().filter(|key| matching(&as_meant(key)).is_some());
    Ok(Matches { found, unreachable: unreachable.map(|key| format!("{folder}{key}")).collect() })
}

/// Like [`expand`], but leaves unreachable objects to the caller unless nothing else matches.
pub(crate) fn matches(pattern: &str, options: &Options) -> Result<Matches> {
    let matches = match local_path(pattern)? {
        _ if !is_pattern(pattern) => Ok(Matches { found: [pattern.to_owned()].into(), ..Matches::default() }),
        Some(path) => on_disk(&path).map(|found| Matches { found, ..Matches::default() }),
        None => in_bucket(pattern, options),
    };
    let matches = matches.map_err(|error| error.about(pattern.escape_debug()))?;
    if matches.found.is_empty() {
        refuse_unreachable(matches.unreachable.iter())?;
        fail!(Invalid, "no file matches {pattern:?}");
    }
    Ok(matches)
}

/// The sorted files and folders that match a path or URL with `*`, `**`, `?` or `[a-z]`. It is an error if nothing
/// matches, or if a matching object cannot be read because of its key.
pub fn expand(pattern: &str, options: &Options) -> Result<Vec<String>> {
    let matches = matches(pattern, options)?;
    refuse_unreachable(matches.unreachable.iter())?;
    Ok(Vec::from_iter(matches.found))
}
