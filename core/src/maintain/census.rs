//! Takes a census: walks the kept (unexpired) versions to find the metadata pages and data rows that they use. Versions
//! share pages, and a walk visits each page once.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use ndlake_array::Result;
use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::chunk::spec::TensorSpec;
use crate::delta::table::DeltaTable;
use crate::history::entry::{ChunkEntry, RowId, TensorEntry};
use crate::history::head::{Commit, Name};
use crate::history::ids::{TensorId, VersionNumber};
use crate::history::scan;
use crate::history::tree::{self, PageRef, Pages};
use crate::history::version::Version;
use crate::metadata::records;
use crate::spill::map::SpillMap;
use ndlake_runtime::interrupt::check_interrupt;

/// A callback for each chunk entry, with the version and the tensor in which it was found.
pub(super) type Visit<'a> = &'a mut dyn FnMut(&Version, &TensorEntry, ChunkEntry) -> Result<()>;

/// Names a chunk across versions: its tensor id, and the origin under which its rows are stored. That origin stays
/// the same if the chunk moves.
pub(super) type ChunkKey = (TensorId, Vec<u64>);

/// Visits the chunk entries of `version` that lie outside the pages in `seen`, then adds the pages of `version` to
/// `seen`. After a failure it adds none, so that every version that shares a damaged page fails.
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

/// Visits the chunk entries of `versions`, and returns the pages that they use.
fn walk(table: &DeltaTable, versions: &[&Version], visit: Visit<'_>) -> Result<HashSet<PageRef>> {
    let mut seen = HashSet::new();
    for batch in versions.chunks(Pages::<ChunkEntry>::at_once(table)) {
        // Loading the catalogs together takes one round trip. Each then comes from the cache.
        let catalogs: Vec<PageRef> = batch.iter().map(|version| version.catalog).collect();
        tree::load::<TensorEntry>(table, &catalogs)?;
        for version in batch {
            walk_version(table, version, &mut seen, visit)?;
        }
    }
    Ok(seen)
}

/// The spec of each tensor, without its attributes.
#[derive(Default)]
pub(super) struct Specs {
    pub by_id: HashMap<TensorId, TensorSpec>,
}

impl Specs {
    /// Adds the tensor's spec, unless there is one for its id already.
    pub fn add(&mut self, tensor: &TensorEntry) -> Result<()> {
        if let Entry::Vacant(unknown) = self.by_id.entry(tensor.tensor_id) {
            unknown.insert(TensorSpec { attributes: Attributes::new(), ..tensor.spec()? });
        }
        Ok(())
    }
}

/// How the kept versions use a row. Compaction sorts rows by this, so the order of the fields matters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct RowUse {
    /// Whether the head of `main` uses the row.
    pub at_head: bool,
    /// The newest version that uses the row.
    pub newest: VersionNumber,
    /// Whether the row should have a skip link to the head: be stored as one delta on the newest state of its chunk.
    #[serde(rename = "linked")]
    pub wants_skip_link: bool,
}

impl RowUse {
    fn merged(self, other: RowUse) -> RowUse {
        RowUse {
            at_head: self.at_head || other.at_head,
            newest: self.newest.max(other.newest),
            wants_skip_link: self.wants_skip_link || other.wants_skip_link,
        }
    }
}

/// Everything that the kept versions need.
pub(super) struct Census {
    pub rows: SpillMap<(ChunkKey, RowId), RowUse>,
    pub specs: Specs,
    /// The pages of catalogs, chunk maps and names.
    pub pages: HashSet<PageRef>,
}

impl Census {
    /// Walks the versions that `head` keeps. The rows of the version `tip` are marked `at_head`, and those of
    /// `skip_link_versions` are marked `wants_skip_link`.
    pub fn take(
        table: &DeltaTable,
        head: &Commit,
        tip: Option<VersionNumber>,
        skip_link_versions: &[VersionNumber],
    ) -> Result<Census> {
        let all = records::versions(table, head)?;
        let mut rows = SpillMap::merging(&table.spill_space(), RowUse::merged);
        let mut specs = Specs::default();
        let mut add_rows_of = |is_wanted: &dyn Fn(VersionNumber) -> bool, wants_skip_link: bool| {
            let newest_first: Vec<&Version> =
                all.iter().rev().filter(|version| !version.expired && is_wanted(version.id())).collect();
            walk(table, &newest_first, &mut |version, tensor, entry| {
                specs.add(tensor)?;
                let chunk = (tensor.tensor_id, entry.row_origin().clone());
                let row_use = RowUse { at_head: tip == Some(version.id()), newest: version.id(), wants_skip_link };
                rows.insert((chunk, entry.row), row_use)
            })
        };

        let mut pages = add_rows_of(&|_| true, false)?;
        // A shared page was visited only for the newest version that has it, so the marked versions need walks of
        // their own.
        if tip.is_some_and(|tip| tip != head.latest) {
            add_rows_of(&|number| tip == Some(number), false)?;
        }
        let skip_link_versions = HashSet::<&VersionNumber>::from_iter(skip_link_versions);
        add_rows_of(&|number| skip_link_versions.contains(&number), true)?;

        pages.extend(head.names);
        let names = tree::load_one::<Name>(table, head.names)?;
        for name in scan::walk(&names, table, |child, _| pages.insert(child.page), |_| false) {
            name?;
        }
        Ok(Census { rows, specs, pages })
    }
}
