//! Decides which chunks compaction re-encodes, and which files it rewrites in each step.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::census::Census;
use crate::history::RowId;
use crate::storage::data_file::DataFile;
use crate::storage::file::{FileKind, LiveFile};
use crate::storage::locate::Place;
use crate::storage::log::LogState;
use crate::storage::packer::FileLimits;
use crate::storage::table::Table;
use crate::{Codec, Error, Fault, Result, fail};

pub(super) const SMALL_FILE_BYTES: u64 = 32 << 20;
/// A step commits after about this many bytes, unless its chunks tie more files together.
const STEP_BYTES: u64 = 1 << 30;

/// Tensor id, slot and origin.
pub(super) type FamilyKey = (i64, i64, Vec<u64>);

/// All rows of one chunk, across versions, branches and copies.
#[derive(Default)]
pub(super) struct Family {
    pub rows: Vec<(usize, Place)>,
    pub recode: bool,
}

/// How much to do.
pub(super) struct Scope<'a> {
    /// False to do no more than get rid of expired rows.
    pub tidy: bool,
    /// Chunks to leave as they are, because writers keep building on them. `None` for all.
    pub busy: Option<&'a HashSet<FamilyKey>>,
}

/// The data files of one kind, and what to do with them.
pub(super) struct Plan {
    pub kind: FileKind,
    pub files: Vec<Arc<DataFile>>,
    /// Files that are missing or unreadable.
    pub lost: Vec<Arc<LiveFile>>,
    pub places: HashMap<RowId, Place>,
    pub families: BTreeMap<FamilyKey, Family>,
    /// Indices of `files`. All rows of a re-encoded chunk are in one step.
    pub steps: Vec<BTreeSet<usize>>,
}

impl Plan {
    /// One plan for each kind of data file.
    pub fn all(table: &Table, state: &LogState, census: &Census, scope: &Scope<'_>) -> Result<Vec<Plan>> {
        let plans: Vec<Plan> = [FileKind::Ftsf, FileKind::Bsgs, FileKind::Csf]
            .into_iter()
            .map(|kind| Plan::new(table, state, census, scope, kind))
            .collect::<Result<_>>()?;
        // What looks like garbage beside a missing row may be what it takes to repair the lake.
        let is_whole = |plan: &Plan, id| {
            plan.places
                .get(id)
                .is_some_and(|place| place.header().chain.iter().all(|base| plan.places.contains_key(base)))
        };
        if census.rows.keys().any(|id| !plans.iter().any(|plan| is_whole(plan, id))) {
            fail!(Damaged, "rows of kept versions are missing, so nothing was changed; run verify");
        }
        Ok(plans)
    }

    fn new(table: &Table, state: &LogState, census: &Census, scope: &Scope<'_>, kind: FileKind) -> Result<Plan> {
        let (live, mut files, mut lost) = (state.files_of(kind).collect::<Vec<_>>(), Vec::new(), Vec::new());
        for (&live, opened) in live.iter().zip(DataFile::open_all(table, &live)?) {
            live.check_intact().map_err(|error| error.about(&live.path))?;
            let is_still_live = || table.refresh().map(|now| !now.live_among(std::slice::from_ref(live)).is_empty());
            match opened {
                Err(Error::Damaged(_)) => lost.push(live.clone()),
                Err(error) if error.is(Fault::NotFound) && is_still_live()? => lost.push(live.clone()),
                opened => files.push(opened?),
            }
        }
        let (mut places, mut families) = (HashMap::new(), BTreeMap::<FamilyKey, Family>::new());
        for (index, file) in files.iter().enumerate() {
            for (row, header) in file.rows.iter().map(|row| &row.header).enumerate() {
                places.insert(header.id(), Place::File(file.clone(), row));
                families
                    .entry((header.tensor_id, header.slot, header.origin.clone()))
                    .or_default()
                    .rows
                    .push((index, Place::File(file.clone(), row)));
            }
        }
        for (key, family) in &mut families {
            let is_raw = census.specs.get(&key.0).is_some_and(|spec| spec.codec == Codec::Raw);
            let is_degraded = |(_, place): &(usize, Place)| {
                let (header, Some(usage)) = (place.header(), census.rows.get(&place.header().id())) else {
                    return true;
                };
                let is_far = usage.at_head && !header.chain.is_empty() || usage.linked && header.chain.len() > 1;
                scope.tidy && !is_raw && (is_far || !header.settled && family.rows.len() > 1)
            };
            family.recode = scope.busy.is_some_and(|busy| !busy.contains(key)) && family.rows.iter().any(is_degraded);
        }
        let mut plan = Plan { kind, files, lost, places, families, steps: Vec::new() };
        plan.steps = plan.cut_steps(scope.tidy);
        Ok(plan)
    }

    fn cut_steps(&self, tidy: bool) -> Vec<BTreeSet<usize>> {
        // Union-find over the files; `None` for one that is left alone.
        let mut parents: Vec<Option<usize>> = vec![None; self.files.len()];
        fn root(parents: &mut [Option<usize>], file: usize) -> usize {
            let mut top = file;
            while let Some(parent) = parents[top].filter(|&parent| parent != top) {
                top = parent;
            }
            (parents[file], parents[top]) = (Some(top), Some(top));
            top
        }
        for family in self.families.values().filter(|family| family.recode) {
            let first = root(&mut parents, family.rows[0].0);
            for (file, _) in &family.rows {
                let top = root(&mut parents, *file);
                parents[top] = Some(first);
            }
        }
        let is_small =
            |file: &DataFile| file.live.size() < SMALL_FILE_BYTES && file.rows.len() < FileLimits::COMPACT.rows / 2;
        let is_worth_merging = self.files.iter().filter(|file| is_small(file)).count() > 1;
        let mut groups: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (index, file) in self.files.iter().enumerate() {
            if parents[index].is_some() || tidy && (file.foreign.is_some() || is_worth_merging && is_small(file)) {
                groups.entry(root(&mut parents, index)).or_default().push(index);
            }
        }
        let mut groups: Vec<Vec<usize>> = groups.into_values().collect();
        groups.sort_by_key(|group| self.files[group[0]].live.bounds.0);
        let steps = crate::parallel::batches(&groups, STEP_BYTES, |group| {
            group.iter().map(|&file| self.files[file].live.size()).sum()
        });
        steps.into_iter().map(|groups| groups.iter().flatten().copied().collect()).collect()
    }
}
