//! Expiry: one small commit turns versions into stubs, and then their rows are got rid of.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::{TimeDelta, Utc};

use super::census::Census;
use super::plan::{Plan, Scope};
use super::{CompactOptions, CompactReport};
use crate::history::{Commit, first_parents, merge_bases};
use crate::storage::commit::Step;
use crate::storage::log::LogState;
use crate::storage::table::Table;
use crate::{Error, Lake, Result, fail};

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

fn doomed(table: &Table, head: &Commit, options: &ExpireOptions) -> Result<Vec<u64>> {
    let all = table.versions(head)?;
    let mut kept: HashSet<u64> = table.refs(head)?.iter().map(|name| name.version).collect();
    let ancestries: Vec<HashSet<u64>> =
        head.branches.iter().map(|branch| all[branch.version as usize - 1].ancestry(&all)).collect();
    for (index, ancestry) in ancestries.iter().enumerate() {
        kept.extend(ancestries[..index].iter().flat_map(|other| merge_bases(&all, ancestry, other)));
        let line = first_parents(&all, head.branches[index].version).map(|version| version.number);
        kept.extend(line.take(options.keep_last.unwrap_or(0) as usize));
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

impl Lake {
    /// Drops old versions, and re-bases the rows that depended on theirs. Their cells are
    /// physically gone after the next [`vacuum`](Lake::vacuum).
    pub fn expire(&self, options: &ExpireOptions) -> Result<ExpireReport> {
        if options.keep_last == Some(0) || options.keep_last.is_none() && options.older_than.is_none() {
            fail!(Invalid, "say which versions to keep: at least the last one, or those younger than some age");
        }
        self.check_survivors(options)?;
        let expired = self.change("EXPIRE", |attempt| {
            let versions = doomed(&self.table, &attempt.head, options)?;
            attempt.head.expire(&versions);
            Ok(if options.dry_run || versions.is_empty() { Step::Skip(versions) } else { Step::Commit(versions) })
        })?;
        // Even with nothing new, this finishes what an interrupted run began.
        let rewritten =
            if options.dry_run { CompactReport::default() } else { self.rewrite(&CompactOptions::default(), false)? };
        Ok(ExpireReport { expired, rewritten })
    }

    /// The versions that would go may be the only sound ones.
    fn check_survivors(&self, options: &ExpireOptions) -> Result<()> {
        let (table, head) = (&*self.table, self.current_commit()?);
        let mut after = (*head).clone();
        after.expire(&doomed(table, &head, options)?);
        let scope = Scope { tidy: false, busy: None };
        let check =
            |state: &Arc<LogState>| Plan::all(table, state, &Census::take(table, &after, &[])?, &scope).map(drop);
        match if after.expired == head.expired { Ok(()) } else { table.retrying(check) } {
            Err(Error::Damaged(_)) if self.current_commit()?.expired != head.expired => self.check_survivors(options),
            result => result,
        }
    }
}
