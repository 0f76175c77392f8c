//! Which tensors of a version an export takes, and under which names.

use ndlake_core::{Attributes, Glob, Result, Selection, Slice, Snapshot, fail};

/// The arguments of [`export`](super::export).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Selected {
    /// The slices, each with its name in the file.
    pub slices: Vec<(String, Slice)>,
    /// The attributes of groups, each with the group's name in the file.
    pub groups: Vec<(String, Attributes)>,
}

impl Selected {
    /// Selects a tensor, the tensors that match a pattern, or a group. A group's name is left out of the names in the
    /// file.
    pub fn matching(snapshot: &Snapshot, pattern: &str) -> Result<Self> {
        let glob = Glob::new(pattern)?;
        let tensors = snapshot.tensors_matching(&glob)?;
        if tensors.is_empty() {
            fail!(Invalid, "no tensor matches {pattern:?} at version {}", snapshot.version().number);
        }
        // Exporting a group undoes `import --prefix`.
        let group = format!("{}/", pattern.trim_end_matches('/'));
        let prefix = if tensors.iter().all(|tensor| tensor.name().starts_with(&group)) { &group[..] } else { "" };

        let is_wanted = |name: &str| {
            name.is_empty()
                || glob.matches(name)
                || tensors
                    .iter()
                    .any(|tensor| tensor.name().strip_prefix(name).is_some_and(|rest| rest.starts_with('/')))
        };
        let without_prefix = |(name, attributes): (String, Attributes)| {
            Some((format!("{name}/").strip_prefix(prefix)?.trim_end_matches('/').to_owned(), attributes))
        };
        let slices = tensors.iter().map(|tensor| {
            Ok((tensor.name()[prefix.len()..].to_owned(), tensor.slice(Selection::all(tensor.shape()))?))
        });
        let groups = ndlake_dataset::internal::plain_groups(snapshot, prefix)?
            .into_iter()
            .filter(|(name, _)| is_wanted(name))
            .filter_map(without_prefix)
            .collect();
        Ok(Selected { slices: slices.collect::<Result<_>>()?, groups })
    }

    /// One slice, under the last part of its tensor's name.
    pub fn slice(slice: Slice) -> Self {
        let name = slice.tensor().name().rsplit('/').next().unwrap_or_default().to_owned();
        Selected { slices: vec![(name, slice)], groups: Vec::new() }
    }
}
