//! The names of variables and groups. The root group's name is empty.

/// The group of a variable, and its name in there.
pub(crate) fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

pub(crate) fn join(group: &str, name: &str) -> String {
    if group.is_empty() { name.to_owned() } else { format!("{group}/{name}") }
}

/// A group, and then each group around it up to the root.
pub(crate) fn outwards(group: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(group), |group| (!group.is_empty()).then(|| split(group).0))
}

/// Whether `name` is the group `group`, or lies in it.
pub(crate) fn is_in(name: &str, group: &str) -> bool {
    ndlake_core::is_within(name, group)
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
        ".." => split(&path).0.to_owned(),
        _ => join(&path, part),
    };
    vec![reference.split('/').fold(group.to_owned(), step)]
}
