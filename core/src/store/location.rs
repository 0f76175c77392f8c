//! Parsing locations: paths on disk and URLs of object stores.
//!
//! A *link* is a reference from a lake to cells in an outside file. It names that file in a normal form, the *link
//! form*.

use std::path::{Component, Path, PathBuf};

use ndlake_array::{Error, Result, fail};

/// Splits `scheme:/rest` into the scheme in lower case, and the rest. A single letter is a Windows drive, not a scheme.
pub(super) fn split_scheme(location: &str) -> Option<(String, &str)> {
    let (scheme, rest) = location.split_once(":/")?;
    let is_scheme = scheme.len() > 1
        && scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    is_scheme.then(|| (scheme.to_ascii_lowercase(), rest))
}

/// The place on disk that a path, `~/path` or `file:` URL names; `None` for another URL.
///
/// Text such as `dbfs:/Volumes/a` is refused, since as a path it would name a folder called `dbfs:`.
pub fn local_path(location: &str) -> Result<Option<PathBuf>> {
    match split_scheme(location) {
        Some((scheme, _)) if scheme == "file" => {
            let url = url::Url::parse(location).ok().filter(|url| url.query().or(url.fragment()).is_none());
            match url.and_then(|url| url.to_file_path().ok()) {
                Some(path) => Ok(Some(path)),
                None => fail!(Invalid, "{location:?} is not a valid file URL; give the plain path"),
            }
        }
        Some((_, rest)) if rest.starts_with('/') => Ok(None),
        Some((scheme, rest)) if scheme == "dbfs" => fail!(
            Invalid,
            "a dbfs: location can be reached only through its mount; give {:?} or the cloud URL",
            format!("{}/{rest}", if rest.starts_with("Volumes/") { "" } else { "/dbfs" })
        ),
        Some((scheme, _)) => fail!(
            Invalid,
            "{location:?} begins with {scheme}:/ but is no URL; write s3://, gs:// or az://, or ./ before a folder of that name"
        ),
        None if location.contains("://") => fail!(Invalid, "{location:?} is neither a path nor a URL"),
        None if location.is_empty() => fail!(Invalid, "the location is empty; give a folder or a URL"),
        None => match (Path::new(location).strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => Ok(Some(home.join(rest))),
            (Ok(_), None) => fail!(Invalid, "{location:?} begins with ~, but HOME is not set"),
            _ => Ok(Some(location.into())),
        },
    }
}

/// The link form of a location: an absolute path without `..`, or a URL with one spelling of its scheme.
pub(crate) fn link_form(location: &str) -> Result<String> {
    let Some(path) = local_path(location)? else {
        let (scheme, rest) = split_scheme(location).unwrap_or_default();
        return Ok(format!("{}:/{}", if scheme == "s3a" { "s3" } else { &scheme }, rest.trim_end_matches('/')));
    };

    // What `..` means depends on the symbolic links before it, so the disk resolves the path up to the last one.
    let parts = Vec::from_iter(path.components());
    let after_last_parent = parts.iter().rposition(|part| *part == Component::ParentDir).map_or(0, |at| at + 1);
    let (before, after) = parts.split_at(after_last_parent);
    let failed = |error: std::io::Error| Error::io(&path, &error);
    let start =
        if before.is_empty() { PathBuf::new() } else { PathBuf::from_iter(before).canonicalize().map_err(failed)? };
    let absolute = std::path::absolute(start.join(PathBuf::from_iter(after))).map_err(failed)?;

    let normal = PathBuf::from_iter(absolute.components());
    match normal.into_os_string().into_string() {
        Ok(text) => Ok(text),
        Err(path) => fail!(Invalid, "a link cannot name {path:?}, which is not UTF-8"),
    }
}

/// What follows `prefix` in `url`, from the slash on; `None` if `url` is not under `prefix`. Both are in link form.
pub(crate) fn below<'a>(url: &'a str, prefix: &str) -> Option<&'a str> {
    url.strip_prefix(prefix.trim_end_matches('/')).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Splits a URL into `scheme://bucket` and the key; `None` for a path.
pub(crate) fn split_bucket(url: &str) -> Option<(&str, &str)> {
    let (scheme, _) = split_scheme(url)?;
    let start = scheme.len() + "://".len();
    match url.get(start..)?.split_once('/') {
        Some((bucket, key)) => Some((&url[..start + bucket.len()], key)),
        None => Some((url, "")),
    }
}
