//! Guesses what was meant by a name that no tensor has.

use super::entry::TensorEntry;
use super::name::{group_key, split_name};
use super::scan;
use super::tree::{Child, Node, Pages};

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
    let prefix = group_key(name);
    let may_have_members = |child: &Child<String>, next: Option<&String>| {
        (child.first < prefix || child.first.starts_with(&prefix)) && next.is_none_or(|next| *next > prefix)
    };
    let is_member = |entry: &TensorEntry| entry.name.starts_with(&prefix) && !entry.is_group();
    let members = scan::walk(catalog, pages, may_have_members, is_member).map_while(Result::ok);
    if let Some(members) = listed(members.map(|entry| entry.name)) {
        return Some(format!("it is a group, so name one of its tensors: {members}"));
    }

    let tensors = scan::walk(catalog, pages, |_, _| true, |entry| !entry.is_group()).map_while(Result::ok);
    let wanted = name.trim_matches('/').to_lowercase();
    let alike = tensors.take(SEARCHED).map(|entry| entry.name).filter(|known| is_alike(&known.to_lowercase(), &wanted));
    listed(alike).map(|names| format!("did you mean {names}?"))
}

/// Whether `wanted` is the tensor's name, the last part of that, or its group. Both are in lower case.
fn is_alike(tensor: &str, wanted: &str) -> bool {
    let (group, last_part) = split_name(tensor);
    !wanted.is_empty() && [tensor, last_part, group].contains(&wanted)
}

/// The first few names in quotes, or `None` if there are none.
fn listed(names: impl Iterator<Item = String>) -> Option<String> {
    let mut quoted = Vec::from_iter(names.take(SHOWN + 1).map(|name| format!("{name:?}")));
    if let Some(excess) = quoted.get_mut(SHOWN) {
        *excess = "...".to_owned();
    }
    (!quoted.is_empty()).then(|| quoted.join(", "))
}
