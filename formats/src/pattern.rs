//! The files that a pattern names.

use std::collections::BTreeSet;
use std::path::Path;

use glob::{MatchOptions, Pattern};
use ndlake_core::{Error, Files, Options, Result, fail, local_path};

use crate::input::invalid;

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
    let (is_all, below) = (path.ends_with("**"), path.join("*"));
    let found = glob::glob_with(&if is_all { &below } else { path }.to_string_lossy(), AS_A_SHELL).map_err(invalid)?;
    found
        .filter(|path| !(is_all && path.as_ref().is_ok_and(|path| path.is_dir())))
        .map(|path| Ok(path.map_err(|error| Error::io(error.path(), error.error()))?.to_string_lossy().into_owned()))
        .collect()
}

/// A prefix of keys counts as a folder, as that of a Zarr store does.
fn in_bucket(url: &str, options: &Options) -> Result<BTreeSet<String>> {
    let plain = &url[..url.find(['*', '?', '[']).unwrap_or(url.len())];
    let (folder, rest) = url.split_at(plain.rfind('/').map_or(0, |end| end + 1));
    let (pattern, mut found) = (Pattern::new(rest.trim_end_matches('/')).map_err(invalid)?, BTreeSet::new());
    for (key, _) in Files::open(folder, options)?.list("")? {
        let mut paths = key.match_indices('/').map(|(end, _)| &key[..end]).chain([&key[..]]);
        let is_match = |path: &&str| {
            *path == rest || pattern.matches_with(path, AS_A_SHELL) && (!rest.ends_with("**") || *path == key)
        };
        found.extend(paths.find(is_match).map(|path| format!("{folder}{path}")));
    }
    Ok(if found.contains(url) { [url.to_owned()].into() } else { found })
}

/// The sorted files and folders that match a path or URL with `*`, `**`, `?` or `[a-z]`. None is an error.
pub fn expand(pattern: &str, options: &Options) -> Result<Vec<String>> {
    let found = match local_path(pattern)? {
        _ if !is_pattern(pattern) => Ok([pattern.to_owned()].into()),
        Some(path) => on_disk(&path),
        None => in_bucket(pattern, options),
    };
    match found.map_err(|error| error.about(pattern.escape_debug()))? {
        found if found.is_empty() => fail!(Invalid, "no file matches {pattern:?}"),
        found => Ok(Vec::from_iter(found)),
    }
}
