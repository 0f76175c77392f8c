//! Searching the history without reading all of it.
//!
//! A memo has the parents of all but the latest versions. With those, a search reads only the versions that it wants,
//! or a logarithmic number of them. The *line* to a version is that version and its ancestors by first parents.

use std::collections::BTreeSet;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use ndlake_array::{Result, fail};
use serde::{Deserialize, Serialize};

use super::memo::{self, Memo};
use super::records;
use crate::delta::cache::Key;
use crate::delta::table::DeltaTable;
use crate::history::graph::Graph;
use crate::history::head::Commit;
use crate::history::ids::VersionNumber;
use crate::history::tree::PageRef;
use crate::history::version::Version;

const PATH: &str = "_ndlake/graph";
/// The memo is written anew after this many commits. A shorter history has none.
pub(super) const INTERVAL: u64 = 256;
/// Up to this many steps back in history are taken one by one, which is cheaper than loading the graph.
const SINGLE_STEPS: usize = 8;

#[derive(Serialize, Deserialize)]
struct Remembered {
    graph: Graph,
    /// The catalog of the graph's latest version, which no other history has.
    landmark: PageRef,
}

impl Memo for Remembered {
    const LAYOUT: u64 = 1;
}

/// The graph in the memo, if that is of this history.
fn remembered(table: &DeltaTable, head: &Commit) -> Result<Option<Graph>> {
    if head.latest.0 < INTERVAL || table.through.is_some() {
        return Ok(None);
    }
    let Some(Remembered { graph, landmark }) = memo::read(table, PATH)? else { return Ok(None) };
    let is_ours = landmark.slot == graph.latest() && records::is_landmark(table, head, landmark)?;
    Ok(is_ours.then_some(graph))
}

/// The parents of at least the versions up to `head.latest`.
pub(crate) fn graph(table: &DeltaTable, head: &Commit) -> Result<Arc<Graph>> {
    let mut graph = match table.cache.get::<Graph>(&Key::Graph) {
        Some(graph) if graph.latest() >= head.latest => return Ok(graph),
        Some(graph) => Arc::unwrap_or_clone(graph),
        None => remembered(table, head)?.unwrap_or_default(),
    };
    for version in records::versions_after(table, head, graph.latest())? {
        graph.push(version.parent_ids());
    }
    let graph = Arc::new(graph);
    table.cache.put(Key::Graph, graph.clone(), 8 * graph.latest().0 as usize);
    Ok(graph)
}

/// Writes the memo, if the history is long enough to need one.
pub(crate) fn remember(table: &DeltaTable) -> Result<()> {
    let (_, head) = records::head(table)?;
    if head.latest.0 < INTERVAL {
        return Ok(());
    }
    let graph = Arc::unwrap_or_clone(graph(table, &head)?);
    let landmark = records::version(table, &head, graph.latest())?.catalog;
    memo::write(table, PATH, &Remembered { graph, landmark })
}

/// The version that lies `steps` first parents before `start`, if the history is that long.
pub(crate) fn ancestor(
    table: &DeltaTable,
    head: &Commit,
    start: VersionNumber,
    steps: usize,
) -> Result<Option<VersionNumber>> {
    if steps > SINGLE_STEPS {
        return Ok(graph(table, head)?.line(start).nth(steps));
    }
    let mut number = start;
    for _ in 0..steps {
        let Some(parent) = records::version(table, head, number)?.first_parent() else { return Ok(None) };
        number = parent;
    }
    Ok(Some(number))
}

/// The newest `count` of the version `tip` and its ancestors, newest first.
pub(crate) fn newest(table: &DeltaTable, head: &Commit, tip: VersionNumber, count: usize) -> Result<Vec<Version>> {
    if count > SINGLE_STEPS {
        return records::some_versions(table, head, &Vec::from_iter(graph(table, head)?.ancestry(tip).take(count)));
    }
    let mut ahead = BTreeSet::from([tip]);
    let mut found = Vec::new();
    while let Some(number) = ahead.pop_last().filter(|_| found.len() < count) {
        let version = records::version(table, head, number)?;
        ahead.extend(version.parent_ids());
        found.push(version);
    }
    Ok(found)
}

/// The newest version on the line to `tip` that was made at or before `time`.
pub(crate) fn at_time(
    table: &DeltaTable,
    head: &Commit,
    tip: VersionNumber,
    time: DateTime<Utc>,
) -> Result<VersionNumber> {
    /// The versions that one round of the search reads together.
    const PROBES: usize = 3;

    let mut too_new = records::version(table, head, tip)?;
    for _ in 0..PROBES {
        match too_new.first_parent() {
            Some(parent) if too_new.time > time => too_new = records::version(table, head, parent)?,
            _ => break,
        }
    }
    if too_new.time <= time {
        return Ok(too_new.id());
    }

    // Times fall along the line. Those before `low` are too late, and the one at `high` is not.
    let line = Vec::from_iter(graph(table, head)?.line(too_new.id()));
    let mut low = 1;
    let mut high = line.len();
    while low < high {
        let mut positions = Vec::from_iter((1..=PROBES).map(|probe| low + (high - low) * probe / (PROBES + 1)));
        positions.dedup();
        let numbers = Vec::from_iter(positions.iter().map(|&position| line[position]));
        for (position, version) in positions.into_iter().zip(records::some_versions(table, head, &numbers)?) {
            if version.time <= time {
                high = position;
                break;
            }
            low = position + 1;
            too_new = version;
        }
    }
    match line.get(high) {
        Some(&found) => Ok(found),
        None => fail!(UnknownVersion, "{time} is before the first version, made at {}", too_new.time),
    }
}

/// The versions with these `numbers`, read a few at a time as they are needed. The row groups of their rows stay in the
/// cache for a while, and with them the pages that were written with each version.
pub(crate) fn in_turn<'a>(
    table: &'a DeltaTable,
    head: &'a Commit,
    mut numbers: impl Iterator<Item = VersionNumber> + 'a,
) -> impl Iterator<Item = Result<Version>> + 'a {
    let most = records::groups_at_once(table);
    let mut count = 1;
    let batches = std::iter::from_fn(move || {
        // A caller that stops early has then read little in vain.
        count = most.min(2 * count);
        Some(Vec::from_iter(numbers.by_ref().take(count))).filter(|batch| !batch.is_empty())
    });
    batches.flat_map(move |batch| match records::some_versions(table, head, &batch) {
        Ok(versions) => versions.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    })
}
