//! The names of variables and groups. The root group's name is empty.

use ndlake_core::split_name;

/// The full name of `name` inside `group`.
pub(crate) fn join(group: &str, name: &str) -> String {
    if group.is_empty() { name.to_owned() } else { format!("{group}/{name}") }
}

/// A group, and then each group around it up to the root.
pub(crate) fn outwards(group: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(group), |group| (!group.is_empty()).then(|| split_name(group).0))
}

/// The names that a variable of `group` may mean by `reference`, the likeliest first (CF 2.7).
pub(crate) fn candidates(group: &str, reference: &str) -> Vec<String> {
    if let Some(absolute) = reference.strip_prefix('/') {
        return vec![absolute.to_owned()];
    }
    if !reference.contains('/') {
        return outwards(group).map(|around| join(around, reference)).collect();
    }
    let step = |path: String, part: &str| match part {
        "." => path,
        ".." => split_name(&path).0.to_owned(),
        _ => join(&path, part),
    };
    vec![reference.split('/').fold(group.to_owned(), step)]
}
