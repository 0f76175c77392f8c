//! Walks versions to find the pages and rows that they use, each page once.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use ndlake_array::Result;
use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::chunk::spec::TensorSpec;
use crate::delta::table::DeltaTable;
use crate::history::entry::{ChunkEntry, RowId, TensorEntry};
use crate::history::head::{Commit, Name};
use crate::history::scan;
use crate::history::tree::{self, PageRef, Pages};
use crate::history::version::Version;
use crate::interrupt::check_interrupt;
use crate::metadata::records;
use crate::spill::map::SpillMap;

pub(super) type Visit<'a> = &'a mut dyn FnMut(&Version, &TensorEntry, ChunkEntry) -> Result<()>;

/// Tensor id and origin. Keys in this order are in the order of their slots.
pub(super) type ChunkKey = (i64, Vec<u64>);

/// Visits the chunk entries of `version` outside the pages in `seen`, and adds its pages to those.
/// After a failure they are not added, so that every version that shares a damaged page fails.
pub(super) fn walk_version(
    table: &DeltaTable,
    version: &Version,
    seen: &mut HashSet<PageRef>,
    visit: Visit<'_>,
) -> Result<()> {
    check_interrupt()?;
    let new = RefCell::new(HashSet::from([version.catalog]));
    let is_new = |page: PageRef| !seen.contains(&page) && new.borrow_mut().insert(page);
    let root = tree::load_one::<TensorEntry>(table, Some(version.catalog))?;
    for tensor in scan::walk(&root, table, |child, _| is_new(child.page), |_| true) {
        let tensor = tensor?;
        let mut entries = scan::walk(&tensor.map, table, |child, _| is_new(child.page), |_| true);
        entries
            .try_for_each(|entry| visit(version, &tensor, entry?))
            .map_err(|error| error.about(format_args!("tensor {:?}", tensor.name)))?;
    }
    seen.extend(new.into_inner());
    Ok(())
}

/// Returns the pages that the versions use.
fn walk(table: &DeltaTable, versions: &[&Version], visit: Visit<'_>) -> Result<HashSet<PageRef>> {
    let mut seen = HashSet::new();
    for batch in versions.chunks(Pages::<ChunkEntry>::at_once(table)) {
        tree::load::<TensorEntry>(table, &batch.iter().map(|version| version.catalog).collect::<Vec<_>>())?;
        batch.iter().try_for_each(|version| walk_version(table, version, &mut seen, visit))?;
    }
    Ok(seen)
}

/// The description of each tensor id.
#[derive(Default)]
pub(super) struct Specs(pub HashMap<i64, TensorSpec>);

impl Specs {
    pub fn note(&mut self, tensor: &TensorEntry) -> Result<()> {
        if let std::collections::hash_map::Entry::Vacant(unknown) = self.0.entry(tensor.tensor_id) {
            unknown.insert(TensorSpec { attributes: Attributes::new(), ..tensor.spec()? });
        }
        Ok(())
    }
}

/// What a row is kept for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Use {
    pub at_head: bool,
    /// The newest version that has it.
    pub newest: u64,
    /// Whether a version that should have a direct link has it.
    pub linked: bool,
}

/// Everything that the kept versions need.
pub(super) struct Census {
    pub rows: SpillMap<(ChunkKey, RowId), Use>,
    pub specs: Specs,
    pub pages: HashSet<PageRef>,
}

impl Census {
    /// The rows of the version `tip` count as at the head, and those of the versions `linked` as linked.
    pub fn take(table: &DeltaTable, head: &Commit, tip: Option<u64>, linked: &[u64]) -> Result<Census> {
        let all = records::versions(table, head)?;
        let both = |a: Use, b: Use| Use {
            at_head: a.at_head || b.at_head,
            newest: a.newest.max(b.newest),
            linked: a.linked || b.linked,
        };
        let mut rows = SpillMap::merging(&table.spill_space(), both);
        let mut specs = Specs::default();
        let mut count = |wanted: &dyn Fn(u64) -> bool, linked: bool| {
            let versions: Vec<&Version> =
                all.iter().rev().filter(|version| !version.expired && wanted(version.number)).collect();
            walk(table, &versions, &mut |version, tensor, entry| {
                let usage = Use { at_head: tip == Some(version.number), newest: version.number, linked };
                specs
                    .note(tensor)
                    .and_then(|()| rows.insert(((tensor.tensor_id, entry.home().clone()), entry.row), usage))
            })
        };
        let mut pages = count(&|_| true, false)?;
        let linked = HashSet::<&u64>::from_iter(linked);
        // Unless it is the newest, the tip's pages may have been passed with another version.
        if tip.is_some_and(|tip| tip != head.latest) {
            count(&|number| tip == Some(number), false)?;
        }
        count(&|number| linked.contains(&number), true)?;
        pages.extend(head.names);
        scan::walk(&*tree::load_one::<Name>(table, head.names)?, table, |child, _| pages.insert(child.page), |_| false)
            .try_for_each(|name| name.map(drop))?;
        Ok(Census { rows, specs, pages })
    }
}
