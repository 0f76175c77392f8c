//! Expiry. One small commit marks versions as expired, and then the files that hold their rows are rewritten without
//! them.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use ndlake_array::{Error, Result, fail};

use super::compact::{CompactOptions, CompactReport, rewrite_files};
use super::inventory::check_complete;
use super::links::LinkAction;
use crate::delta::properties::check_may_drop_rows;
use crate::delta::table::DeltaTable;
use crate::handle::{Lake, change};
use crate::history::head::Commit;
use crate::history::ids::VersionNumber;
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
    /// The rewrite of the files that held the expired rows. A vacuum deletes the old files.
    pub rewritten: CompactReport,
}

/// The versions that no rule keeps, and that have not expired yet.
fn versions_to_expire(table: &DeltaTable, head: &Commit, options: &ExpireOptions) -> Result<Vec<VersionNumber>> {
    let all = records::versions(table, head)?;
    let mut kept: HashSet<VersionNumber> =
        names::refs(table, head)?.iter().map(|name| VersionNumber(name.version)).collect();
    let tips: Vec<VersionNumber> = head.branches.iter().map(|branch| branch.version).collect();
    kept.extend(all_merge_bases(&all, &tips));

    // For a version, how many versions are still to be kept from it back along its first parents.
    let mut to_keep: HashMap<VersionNumber, u64> =
        tips.iter().map(|&tip| (tip, options.keep_last.unwrap_or(0))).collect();
    for version in all.iter().rev() {
        let Some(count @ 1..) = to_keep.remove(&version.id()) else { continue };
        kept.insert(version.id());
        if let Some(parent) = version.first_parent() {
            let from_parent = to_keep.entry(parent).or_default();
            *from_parent = (count - 1).max(*from_parent);
        }
    }

    let is_young = |time| {
        options.older_than.is_some_and(|age| TimeDelta::from_std(age).map_or(true, |age| Utc::now() - time < age))
    };
    let expiring =
        all.iter().filter(|version| !version.expired && !kept.contains(&version.id()) && !is_young(version.time));
    Ok(expiring.map(|version| version.id()).collect())
}

pub(crate) fn expire(lake: &Lake, options: &ExpireOptions) -> Result<ExpireReport> {
    if options.keep_last == Some(0) || (options.keep_last.is_none() && options.older_than.is_none()) {
        fail!(Invalid, "say which versions to keep: at least the last one, or those younger than some age");
    }
    check_survivors(lake, options)?;

    let expired = change(lake, "EXPIRE", |attempt| {
        check_may_drop_rows(&attempt.state)?;
        let versions = versions_to_expire(&lake.table, &attempt.head, options)?;
        attempt.head.expire(&versions);
        Ok(if options.dry_run || versions.is_empty() { Step::Skip(versions) } else { Step::Commit(versions) })
    })?;
    let expired: Vec<u64> = expired.into_iter().map(u64::from).collect();

    let mut rewritten = CompactReport::default();
    if options.dry_run {
        return Ok(ExpireReport { expired, rewritten });
    }
    // Even if no version expired now, this finishes what an interrupted run began.
    let tidy = false;
    match rewrite_files(lake, &CompactOptions::default(), tidy, LinkAction::Keep, None, &mut rewritten) {
        Ok(()) => Ok(ExpireReport { expired, rewritten }),
        Err(error) if !expired.is_empty() || rewritten.files_removed > 0 => {
            let advice = "the expiry is committed, but some expired rows are still stored; run expire again";
            Err(error.after(advice.to_owned()))
        }
        Err(error) => Err(error),
    }
}

/// Fails if a version that would stay is damaged, because the versions that would go may be the only sound ones.
fn check_survivors(lake: &Lake, options: &ExpireOptions) -> Result<()> {
    let table = &*lake.table;
    let head = records::current_commit(table)?;
    let mut after = (*head).clone();
    after.expire(&versions_to_expire(table, &head, options)?);
    if after.expired == head.expired {
        return Ok(());
    }
    match table.retrying(|state| check_complete(table, state, &after)) {
        // Another expiry has dropped rows meanwhile, so this may be no damage.
        Err(Error::Damaged(_)) if records::current_commit(table)?.expired != head.expired => {
            check_survivors(lake, options)
        }
        result => result,
    }
}
