//! What a location's text means.

use std::path::{Component, Path, PathBuf};

use ndlake_array::{Error, Result, fail};

/// The scheme of `scheme:/...` in lower case, and the rest. One letter would be a drive.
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

/// The form in which a link names a place: an absolute path without `..`, or a URL with one spelling of its scheme.
pub(crate) fn link_form(location: &str) -> Result<String> {
    let Some(path) = local_path(location)? else {
        let (scheme, rest) = split_scheme(location).unwrap_or_default();
        return Ok(format!("{}:/{}", if scheme == "s3a" { "s3" } else { &scheme }, rest.trim_end_matches('/')));
    };
    // What `..` means depends on the symbolic links before it.
    let parts = Vec::from_iter(path.components());
    let (before, after) =
        parts.split_at(parts.iter().rposition(|part| *part == Component::ParentDir).map_or(0, |at| at + 1));
    let start = if before.is_empty() { Ok(PathBuf::new()) } else { PathBuf::from_iter(before).canonicalize() };
    let whole = start.and_then(|start| std::path::absolute(start.join(PathBuf::from_iter(after))));
    match PathBuf::from_iter(whole.map_err(|error| Error::io(&path, &error))?.components())
        .into_os_string()
        .into_string()
    {
        Ok(text) => Ok(text),
        Err(path) => fail!(Invalid, "a link cannot name {path:?}, which is not UTF-8"),
    }
}

/// What follows `prefix` in `url`, from the slash on. Both are in the form of links.
pub(crate) fn below<'a>(url: &'a str, prefix: &str) -> Option<&'a str> {
    url.strip_prefix(prefix.trim_end_matches('/')).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// `scheme://bucket` and the key; `None` for a path.
pub(crate) fn split_bucket(url: &str) -> Option<(&str, &str)> {
    let start = split_scheme(url)?.0.len() + "://".len();
    Some(url.get(start..)?.split_once('/').map_or((url, ""), |(bucket, key)| (&url[..start + bucket.len()], key)))
}
