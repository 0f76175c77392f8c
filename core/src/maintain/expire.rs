//! Expiry: one small commit turns versions into stubs, and then their rows are got rid of.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use ndlake_array::{Error, Result, fail};

use super::compact::{CompactOptions, CompactReport, rewrite_files};
use super::inventory::check_whole;
use super::links::Links;
use crate::delta::properties::check_may_drop_rows;
use crate::delta::state::LogState;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::head::Commit;
use crate::history::version::all_merge_bases;
use crate::metadata::attempt::Step;
use crate::metadata::{names, records};

/// Which versions to expire. With both rules, a version stays if either keeps it. Tagged versions,
/// the heads of branches and their merge bases always stay.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ExpireOptions {
    /// Keep this many of the newest versions of each branch, following first parents.
    pub keep_last: Option<u64>,
    /// Keep the versions that are younger than this.
    pub older_than: Option<Duration>,
    /// Report what would expire, and change nothing.
    pub dry_run: bool,
}

/// What expiry did, or would do.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct ExpireReport {
    /// The versions that expired now.
    pub expired: Vec<u64>,
    /// The files that held their rows. A vacuum deletes the old ones.
    pub rewritten: CompactReport,
}

fn doomed(table: &DeltaTable, head: &Commit, options: &ExpireOptions) -> Result<Vec<u64>> {
    let all = records::versions(table, head)?;
    let mut kept: HashSet<u64> = names::refs(table, head)?.iter().map(|name| name.version).collect();
    let tips: Vec<u64> = head.branches.iter().map(|branch| branch.version).collect();
    kept.extend(all_merge_bases(&all, &tips));
    // For each version, how many are still to be kept on the lines that pass through it.
    let mut left: HashMap<u64, u64> = tips.iter().map(|&tip| (tip, options.keep_last.unwrap_or(0))).collect();
    for version in all.iter().rev() {
        let Some(count @ 1..) = left.remove(&version.number) else { continue };
        kept.insert(version.number);
        if let Some(parent) = version.parents.first().map(|&parent| left.entry(parent).or_default()) {
            *parent = (count - 1).max(*parent);
        }
    }
    let is_young = |time| {
        options.older_than.is_some_and(|age| TimeDelta::from_std(age).map_or(true, |age| Utc::now() - time < age))
    };
    Ok(all
        .iter()
        .filter(|version| !version.expired && !kept.contains(&version.number) && !is_young(version.time))
        .map(|version| version.number)
        .collect())
}

pub(crate) fn expire(lake: &Lake, options: &ExpireOptions) -> Result<ExpireReport> {
    if options.keep_last == Some(0) || options.keep_last.is_none() && options.older_than.is_none() {
        fail!(Invalid, "say which versions to keep: at least the last one, or those younger than some age");
    }
    check_survivors(lake, options)?;
    let expired = change(lake, "EXPIRE", |attempt| {
        check_may_drop_rows(&attempt.state)?;
        let versions = doomed(&lake.table, &attempt.head, options)?;
        attempt.head.expire(&versions);
        Ok(if options.dry_run || versions.is_empty() { Step::Skip(versions) } else { Step::Commit(versions) })
    })?;
    // Even with nothing new, this finishes what an interrupted run began.
    let mut rewritten = CompactReport::default();
    match if options.dry_run {
        Ok(())
    } else {
        rewrite_files(lake, &CompactOptions::default(), false, Links::Keep, None, &mut rewritten)
    } {
        Err(error) if !expired.is_empty() || rewritten.files_removed > 0 => {
            Err(error
                .after("the expiry is committed, but some expired rows are still stored; run expire again".to_owned()))
        }
        result => result.map(|()| ExpireReport { expired, rewritten }),
    }
}

/// The versions that would go may be the only sound ones.
fn check_survivors(lake: &Lake, options: &ExpireOptions) -> Result<()> {
    let table = &*lake.table;
    let head = records::current_commit(&lake.table)?;
    let mut after = (*head).clone();
    after.expire(&doomed(table, &head, options)?);
    let check = |state: &Arc<LogState>| check_whole(table, state, &after);
    match if after.expired == head.expired { Ok(()) } else { table.retrying(check) } {
        Err(Error::Damaged(_)) if records::current_commit(&lake.table)?.expired != head.expired => {
            check_survivors(lake, options)
        }
        result => result,
    }
}
