//! Names of tensors, groups, tags and branches.

use ndlake_array::{Result, fail};

pub(crate) const MAX_NAME_BYTES: usize = 1024;

/// Checks that a tensor's name is a path of non-empty parts. It is never a file's path, so `..` is an ordinary part.
pub(crate) fn check_tensor(name: &str) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        fail!(Limit, "a name has {} bytes; the limit is {MAX_NAME_BYTES}", name.len());
    }
    if name.split('/').any(str::is_empty) || name.chars().any(char::is_control) {
        fail!(
            Invalid,
            "{name:?} is not a valid name: use non-empty parts separated by '/', without control characters"
        );
    }
    Ok(())
}

/// Checks the name of a tag or branch. The rules are those for a tensor, and the name must not read as a version
/// number.
pub(crate) fn check_ref(name: &str) -> Result<()> {
    check_tensor(name)?;
    if name.parse::<i128>().is_ok() {
        fail!(Invalid, "{name:?} cannot name a tag or branch, since it reads as a version number");
    }
    Ok(())
}

/// The catalog key of a group's attributes. The root group's name is empty.
pub(crate) fn group_key(group: &str) -> String {
    format!("{}/", group.trim_matches('/'))
}

/// What the names within a group begin with. The root group's name is empty, and so is its prefix.
pub(crate) fn group_prefix(group: &str) -> String {
    if group.trim_matches('/').is_empty() { String::new() } else { group_key(group) }
}

/// A pattern over tensor names. `*`, `?`, `[a-z]` and `{a,b}` stay inside one part of the path;
/// `**` crosses parts. A tensor's own name, or that of a group around it, matches too.
#[derive(Debug, Clone)]
pub struct Glob {
    text: String,
    matcher: globset::GlobMatcher,
}

impl Glob {
    /// Compiles a pattern.
    pub fn new(pattern: &str) -> Result<Self> {
        match globset::GlobBuilder::new(pattern).literal_separator(true).backslash_escape(true).build() {
            Ok(glob) => Ok(Glob { text: pattern.trim_end_matches('/').to_owned(), matcher: glob.compile_matcher() }),
            Err(error) => fail!(Invalid, "cannot read the pattern {pattern:?}: {}", error.kind()),
        }
    }

    /// A pattern that matches just this name, and what is in a group of this name.
    pub fn escape(name: &str) -> String {
        name.chars()
            .flat_map(|letter| "*?[]{}\\".contains(letter).then_some('\\').into_iter().chain([letter]))
            .collect()
    }

    /// The text with which every matching name begins.
    pub(crate) fn prefix(&self) -> &str {
        self.text.split(['*', '?', '[', '{', '\\']).next().unwrap_or_default()
    }

    /// The innermost group that has all matching names.
    pub fn group(&self) -> &str {
        split_name(self.prefix()).0
    }

    /// Whether `name` matches.
    pub fn matches(&self, name: &str) -> bool {
        name.strip_prefix(&self.text).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
            || self.matcher.is_match(name)
    }
}

/// Splits the name of a tensor or group into its parent group and its last part. The root group's name is empty.
pub fn split_name(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

/// Whether `key` is the tensor or group `name`, or lies in that group at any depth. The root group's name is empty.
pub fn is_within(key: &str, name: &str) -> bool {
    let name = name.trim_matches('/');
    name.is_empty() || key.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
