//! The files that a pattern names.

use std::collections::BTreeSet;
use std::path::Path;

use glob::{MatchOptions, Pattern};
use ndlake_core::{Error, Files, Options, Result, fail, local_path};

const AS_A_SHELL: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

pub(crate) fn is_pattern(location: &str) -> bool {
    location.contains(['*', '?', '['])
}

fn on_disk(path: &Path) -> Result<BTreeSet<String>> {
    if path.exists() {
        return Ok([path.to_string_lossy().into_owned()].into());
    }
    // By itself, a last `**` matches only folders.
    let is_all = path.ends_with("**");
    let below = path.join("*");
    let found =
        glob::glob_with(&if is_all { &below } else { path }.to_string_lossy(), AS_A_SHELL).map_err(Error::invalid)?;
    found
        .filter(|path| !(is_all && path.as_ref().is_ok_and(|path| path.is_dir())))
        .map(|path| Ok(path.map_err(|error| Error::io(error.path(), error.error()))?.to_string_lossy().into_owned()))
        .collect()
}

/// What a pattern names.
#[derive(Default)]
pub(crate) struct Matches {
    pub found: BTreeSet<String>,
    /// Objects that cannot be read, because of their keys.
    pub unreachable: Vec<String>,
}

/// Why an object is left out.
pub(crate) fn about_unreachable(key: &str) -> String {
    format!("{key:?} cannot be read, since its key has //, a part . or .., or a control character; rename it")
}

/// For callers that have no way to warn.
pub(crate) fn refuse_unreachable<'a>(mut keys: impl Iterator<Item = &'a String>) -> Result<()> {
    keys.next().map_or(Ok(()), |key| Err(Error::Invalid(about_unreachable(key))))
}

/// A prefix of keys counts as a folder, as that of a Zarr store does.
fn in_bucket(url: &str, options: &Options) -> Result<Matches> {
    let plain = &url[..url.find(['*', '?', '[']).unwrap_or(url.len())];
    let (folder, rest) = url.split_at(plain.rfind('/').map_or(0, |end| end + 1));
    let pattern = Pattern::new(rest.trim_end_matches('/')).map_err(Error::invalid)?;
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

/// [`expand`] that leaves unreachable objects to its caller, unless nothing else matches.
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

/// The sorted files and folders that match a path or URL with `*`, `**`, `?` or `[a-z]`. None is an error, and so
/// is one that cannot be reached.
pub fn expand(pattern: &str, options: &Options) -> Result<Vec<String>> {
    let matches = matches(pattern, options)?;
    refuse_unreachable(matches.unreachable.iter())?;
    Ok(Vec::from_iter(matches.found))
}
