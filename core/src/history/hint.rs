//! Guesses what was meant by a name that no tensor has.

use super::entry::TensorEntry;
use super::name::{group_key, split_name};
use super::scan;
use super::tree::{Node, Pages, Singly};

/// Only this many entries of a catalog are compared with the name, so that a miss stays cheap in a large lake.
const SEARCHED: usize = 2000;
/// How many names a hint lists.
const SHOWN: usize = 5;

/// Advice for a user who has asked `catalog` for the tensor `name`. A page that cannot be read gives no advice.
pub(crate) fn for_unknown_tensor(
    catalog: &Node<TensorEntry>,
    pages: &dyn Pages<TensorEntry>,
    name: &str,
) -> Option<String> {
    let pages = &Singly(pages);
    let prefix = group_key(name);
    let members = scan::with_prefix(catalog, pages, &prefix).map_while(Result::ok).filter(|entry| !entry.is_group());
    if let Some(members) = listed(members.map(|entry| entry.name)) {
        return Some(format!("it is a group, so name one of its tensors: {members}"));
    }

    let tensors = scan::walk(catalog, pages, |_, _| true, |entry| !entry.is_group()).map_while(Result::ok);
    let wanted = name.trim_matches('/').to_lowercase();
    let mut alike: Vec<String> = tensors.take(SEARCHED).filter_map(|entry| meant(&entry.name, &wanted)).collect();
    alike.dedup();
    listed(alike.into_iter()).map(|names| format!("did you mean {names}?"))
}

/// The tensor's name if `wanted` is that name or its last part, or the tensor's group if `wanted` is that. The letter
/// case does not count, and `wanted` is in lower case.
fn meant(tensor: &str, wanted: &str) -> Option<String> {
    let (group, last_part) = split_name(tensor);
    let is_wanted = |name: &str| !wanted.is_empty() && name.to_lowercase() == wanted;
    if is_wanted(tensor) || is_wanted(last_part) {
        return Some(tensor.to_owned());
    }
    is_wanted(group).then(|| group.to_owned())
}

/// The first few names in quotes, or `None` if there are none.
fn listed(names: impl Iterator<Item = String>) -> Option<String> {
    let mut quoted = Vec::from_iter(names.take(SHOWN + 1).map(|name| format!("{name:?}")));
    if let Some(excess) = quoted.get_mut(SHOWN) {
        *excess = "...".to_owned();
    }
    (!quoted.is_empty()).then(|| quoted.join(", "))
}
