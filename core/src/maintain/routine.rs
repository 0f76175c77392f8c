//! All maintenance in one call: expiry by the lake's own rules, compaction, and vacuum.

use std::collections::BTreeMap;
use std::time::Duration;

use ndlake_array::Result;

use super::compact::{self, CompactOptions, CompactReport, Job};
use super::expire::{drop_rows, mark};
use super::links::LinkAction;
use super::retention::stored_rules;
use super::vacuum::{VacuumOptions, VacuumReport, vacuum};
use crate::handle::Lake;
use crate::metadata::records;

/// How to maintain a lake.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MaintainOptions {
    /// The [grace period](VacuumOptions::grace) of the vacuum.
    pub grace: Duration,
    /// Report what each job would do to the lake as it is now, and change nothing.
    pub dry_run: bool,
}

impl Default for MaintainOptions {
    fn default() -> Self {
        MaintainOptions { grace: VacuumOptions::default().grace, dry_run: false }
    }
}

/// What maintenance did, or would do.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct MaintainReport {
    /// The versions that expired now.
    pub expired: Vec<u64>,
    /// By the name of a tensor or a group, the versions in which only that expired now.
    pub expired_in: BTreeMap<String, Vec<u64>>,
    /// The rewrite of files, which dropped the expired rows and compacted the others.
    pub compacted: CompactReport,
    /// The deletion of files that earlier runs replaced.
    pub vacuumed: VacuumReport,
}

pub(crate) fn maintain(lake: &Lake, options: &MaintainOptions) -> Result<MaintainReport> {
    let MaintainOptions { grace, dry_run } = *options;
    records::current_commit(&lake.table)?;
    let rules = stored_rules(&lake.table.state())?;
    let (expired, census) = if rules.is_empty() { Default::default() } else { mark(lake, &rules, dry_run)? };

    let compaction = &CompactOptions { dry_run, ..CompactOptions::default() };
    let compacted = if expired.is_empty() {
        compact::compact(lake, compaction, None)?
    } else {
        drop_rows(
            lake,
            Job { options: compaction, tidy: true, links: LinkAction::Keep, workers: None },
            &expired,
            census,
        )?
    };

    let has_committed = !dry_run && (!expired.is_empty() || compacted.files_removed > 0);
    let vacuumed = vacuum(lake, &VacuumOptions { grace, dry_run }).map_err(|error| {
        if has_committed { error.after("all but the vacuum is committed; run it again".to_owned()) } else { error }
    })?;

    let numbers = |(name, versions): (String, Vec<_>)| (name, versions.into_iter().map(u64::from).collect());
    let mut expired_in = BTreeMap::from_iter(expired.into_iter().map(numbers));
    Ok(MaintainReport { expired: expired_in.remove("").unwrap_or_default(), expired_in, compacted, vacuumed })
}
