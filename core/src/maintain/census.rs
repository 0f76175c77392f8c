//! Walks versions to find the pages and rows that they use, each page once.

use std::collections::{HashMap, HashSet};

use crate::history::tree::{self, Node};
use crate::history::{ChunkEntry, Commit, MAIN, Name, PageRef, RowId, TensorEntry};
use crate::parallel::check_interrupt;
use crate::storage::table::Table;
use crate::{Result, TensorSpec, Version};

pub(super) type Visit<'a> = &'a mut dyn FnMut(&Version, &TensorEntry, &ChunkEntry) -> Result<()>;

/// Visits the chunk entries of `version` outside the pages in `seen`, and adds its pages to those.
/// After a failure they are not added, so that every version that shares a damaged page fails.
pub(super) fn walk_version(
    table: &Table,
    version: &Version,
    seen: &mut HashSet<PageRef>,
    visit: Visit<'_>,
) -> Result<()> {
    check_interrupt()?;
    let (mut new, mut tensors) = (HashSet::from([version.catalog]), Vec::new());
    let mut is_new = |page: PageRef| !seen.contains(&page) && new.insert(page);
    let root = tree::load_one::<TensorEntry>(table, Some(version.catalog))?;
    Node::walk(
        &[&*root],
        table,
        |child| is_new(child.page),
        |tensor| {
            tensors.push(tensor.clone());
            Ok(())
        },
    )?;
    for tensor in &tensors {
        let walked =
            Node::walk(&[&tensor.map], table, |child| is_new(child.page), |entry| visit(version, tensor, entry));
        walked.map_err(|error| error.about(format_args!("tensor {:?}", tensor.name)))?;
    }
    seen.extend(new);
    Ok(())
}

/// Returns the pages that the versions use.
fn walk(table: &Table, versions: &[&Version], visit: Visit<'_>) -> Result<HashSet<PageRef>> {
    let mut seen = HashSet::new();
    for batch in versions.chunks(256) {
        tree::load::<TensorEntry>(table, &batch.iter().map(|version| version.catalog).collect::<Vec<_>>())?;
        batch.iter().try_for_each(|version| walk_version(table, version, &mut seen, visit))?;
    }
    Ok(seen)
}

/// What a row is kept for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Use {
    pub at_head: bool,
    /// The newest version that has it.
    pub newest: u64,
    /// Whether a version that should have a direct link has it.
    pub linked: bool,
}

/// Everything that the kept versions need.
pub(super) struct Census {
    pub rows: HashMap<RowId, Use>,
    pub specs: HashMap<i64, TensorSpec>,
    pub pages: HashSet<PageRef>,
}

impl Census {
    pub fn take(table: &Table, head: &Commit, linked: &[u64]) -> Result<Census> {
        let all = table.versions(head)?;
        let kept: Vec<&Version> = all.iter().rev().filter(|version| !version.expired).collect();
        let (mut rows, mut specs) = (HashMap::new(), HashMap::new());
        let mut pages = walk(table, &kept, &mut |version, tensor, entry| {
            rows.entry(entry.row).or_insert(Use { at_head: false, newest: version.number, linked: false });
            if let std::collections::hash_map::Entry::Vacant(unknown) = specs.entry(tensor.tensor_id) {
                unknown.insert(tensor.spec()?);
            }
            Ok(())
        })?;
        let mut mark = |numbers: &[u64], set: fn(&mut Use)| {
            let versions: Vec<&Version> =
                kept.iter().copied().filter(|version| numbers.contains(&version.number)).collect();
            walk(table, &versions, &mut |_, _, entry| {
                rows.entry(entry.row).and_modify(set);
                Ok(())
            })
        };
        mark(&[head.tip(MAIN)?], |usage| usage.at_head = true)?;
        mark(linked, |usage| usage.linked = true)?;
        pages.extend(head.names);
        Node::walk(
            &[&*tree::load_one::<Name>(table, head.names)?],
            table,
            |child| pages.insert(child.page),
            |_| Ok(()),
        )?;
        Ok(Census { rows, specs, pages })
    }
}
