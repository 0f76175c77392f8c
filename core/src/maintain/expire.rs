//! Expiry. One small commit marks versions as expired, wholly or for some tensors. Then the files that hold their rows
//! are rewritten without them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use ndlake_array::{Error, Result};

use super::census::Census;
use super::compact::{CompactOptions, CompactReport, Job, rewrite_files};
use super::ledger::{self, Kept};
use super::links::LinkAction;
use super::needs::check_complete;
use super::retention::{Retention, Rules, rule_name};
use crate::delta::features::EXPIRED_TENSORS;
use crate::delta::properties::check_may_drop_rows;
use crate::handle::{Lake, change};
use crate::history::graph::Graph;
use crate::history::head::{Commit, Span};
use crate::history::ids::VersionNumber;
use crate::metadata::attempt::Step;
use crate::metadata::{ancestry, names, records};
use crate::read::history::walk_changes;
use crate::read::snapshot::Snapshot;

/// Which versions to expire. With both rules, a version stays if either keeps it. Tagged versions,
/// the heads of branches and their merge bases always stay.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ExpireOptions {
    /// Keep this many of the newest versions of each branch, following first parents. With a `name`, only the versions
    /// that changed it count.
    pub keep_last: Option<u64>,
    /// Keep the versions that are younger than this, and those that they followed. So a read by time can go back this far.
    pub older_than: Option<Duration>,
    /// Expire only this tensor or group in those versions, and keep the rest of them.
    pub name: Option<String>,
    /// Report what would expire, and change nothing.
    pub dry_run: bool,
}

/// What expiry did, or would do.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct ExpireReport {
    /// The versions that expired now, or in which the named tensor or group did.
    pub expired: Vec<u64>,
    /// The rewrite of the files that held the expired rows. A vacuum deletes the old files.
    pub rewritten: CompactReport,
}

/// By the name of each rule that expires anything, the versions that it does, oldest first.
pub(super) type Expired = BTreeMap<String, Vec<VersionNumber>>;

/// Applies rules to the history.
struct Judge<'a> {
    lake: &'a Lake,
    /// What is kept before the next rule.
    kept: Kept,
    graph: Arc<Graph>,
    /// The versions that no rule expires.
    protected: HashSet<VersionNumber>,
}

impl Judge<'_> {
    fn tips(&self) -> impl Iterator<Item = VersionNumber> + '_ {
        self.kept.head.branches.iter().map(|branch| branch.version)
    }

    /// The versions on the line to `tip` that have one of the last `count` states of `name`.
    fn last_versions(&self, name: &str, tip: VersionNumber, count: u64) -> Result<Vec<VersionNumber>> {
        let line = self.graph.line(tip);
        if name.is_empty() {
            return Ok(line.take(count.try_into().unwrap_or(usize::MAX)).collect());
        }
        let mut found = Vec::new();
        let mut states = 0;
        walk_changes(
            self.lake,
            &self.kept.head,
            line.filter(|&version| self.kept.has(name, version)),
            name,
            |snapshot, has_changed| {
                found.push(snapshot.version().id());
                states += u64::from(has_changed);
                Ok(states < count)
            },
        )?;
        Ok(found)
    }

    /// Those of the sorted `versions` that are at least `age` old. Few of the younger ones are read.
    fn older_than(&self, age: Duration, versions: Vec<VersionNumber>) -> Result<Vec<VersionNumber>> {
        let Some(limit) = TimeDelta::from_std(age).ok().and_then(|age| Utc::now().checked_sub_signed(age)) else {
            return Ok(Vec::new());
        };
        let table = &*self.lake.table;
        let mut young = HashSet::new();
        let mut old = Vec::new();
        // A version is younger than its parents.
        let mut unread = versions.into_iter();
        for batch_size in std::iter::successors(Some(2), |size| Some(size * 2)) {
            let mut batch = Vec::new();
            while batch.len() < batch_size
                && let Some(version) = unread.next()
            {
                if self.graph.parents(version).any(|parent| young.contains(&parent)) {
                    young.insert(version);
                } else {
                    batch.push(version);
                }
            }
            if batch.is_empty() {
                break;
            }
            for version in records::some_versions(table, &self.kept.head, &batch)? {
                if version.time > limit { young.extend([version.id()]) } else { old.push(version.id()) }
            }
        }
        Ok(old)
    }

    /// Those of the sorted `versions` that had been followed by others at least `age` ago, or never were.
    fn replaced_before(&self, age: Duration, versions: Vec<VersionNumber>) -> Result<Vec<VersionNumber>> {
        let mut old = BTreeSet::from_iter(self.older_than(age, versions)?);
        let Some(oldest) = old.first() else { return Ok(Vec::new()) };
        let later = (oldest.0..=self.graph.latest().0).map(VersionNumber).filter(|version| !old.contains(version));
        let children =
            Vec::from_iter(later.filter(|&child| self.graph.parents(child).any(|parent| old.contains(&parent))));

        let old_children = HashSet::<_>::from_iter(self.older_than(age, children.clone())?);
        for child in children.into_iter().filter(|child| !old_children.contains(child)) {
            self.graph.parents(child).for_each(|parent| _ = old.remove(&parent));
        }
        Ok(Vec::from_iter(old))
    }

    /// Expires `name`, or whole versions if it is empty, wherever the rule does not keep it. Returns those versions.
    fn apply(&mut self, name: &str, rule: Retention) -> Result<Vec<VersionNumber>> {
        let mut recent = HashSet::new();
        for (tip, count) in self.tips().filter_map(|tip| Some((tip, rule.keep_last?))) {
            recent.extend(self.last_versions(name, tip, count)?);
        }
        let stays = |version: &VersionNumber| self.protected.contains(version) || recent.contains(version);
        let mut expiring =
            Vec::from_iter(self.kept.head.kept().filter(|version| self.kept.has(name, *version) && !stays(version)));
        if let Some(age) = rule.older_than {
            expiring = self.replaced_before(age, expiring)?;
        }

        let Kept { head, expiries } = &mut self.kept;
        if name.is_empty() {
            Span::add_to(&mut Arc::make_mut(head).expired, &expiring);
        } else if !expiring.is_empty() {
            Span::add_to(Arc::make_mut(expiries).0.entry(name.to_owned()).or_default(), &expiring);
        }
        Ok(expiring)
    }
}

/// What `head` would keep after the rules, and what they would expire.
fn judge(lake: &Lake, head: &Commit, rules: &Rules) -> Result<(Kept, Expired)> {
    let table = &*lake.table;
    let graph = ancestry::graph(table, head)?;
    let mut protected: HashSet<_> = names::refs(table, head)?.iter().map(|name| VersionNumber(name.version)).collect();
    protected.extend(graph.all_merge_bases(&Vec::from_iter(head.branches.iter().map(|branch| branch.version))));

    let mut judge = Judge { lake, kept: Kept::at(table, Arc::new(head.clone()))?, graph, protected };
    let mut expired = Expired::new();
    for (name, &rule) in rules {
        expired.insert(name.clone(), judge.apply(name, rule)?);
    }
    expired.retain(|_, versions| !versions.is_empty());
    Ok((judge.kept, expired))
}

/// Fails if a version that would stay is damaged, because the versions that would go may be the only sound ones.
/// Returns the census for what would stay, unless the rules expire nothing.
fn check_survivors(lake: &Lake, rules: &Rules) -> Result<Option<Census>> {
    let table = &*lake.table;
    let before = Kept::at(table, records::current_commit(table)?)?;
    let checked = table.retrying(|_| {
        let (state, head) = records::head(table)?;
        let (kept, expired) = judge(lake, &head, rules)?;
        if expired.is_empty() {
            return Ok(None);
        }
        let mut census = Census::resume(table, ledger::PATH)?;
        let known = census.ledger.data.keys().copied().collect();
        census.update(table, &state, &kept, |census| check_complete(table, &state, census, &known))?;
        Ok(Some(census))
    });
    match checked {
        // Another expiry has dropped rows meanwhile, so this may be no damage.
        Err(Error::Damaged(_) | Error::Expired(_)) if !before.is_current(table)? => check_survivors(lake, rules),
        result => result,
    }
}

/// Commits what the rules expire, unless it is a dry run. Returns that, and a census from which to drop the rows.
pub(super) fn mark(lake: &Lake, rules: &Rules, dry_run: bool) -> Result<(Expired, Option<Census>)> {
    let table = &*lake.table;
    let census = check_survivors(lake, rules)?;
    let expired = change(lake, "EXPIRE", |attempt| {
        check_may_drop_rows(&attempt.state)?;
        let (kept, expired) = judge(lake, &attempt.head, rules)?;
        if dry_run || expired.is_empty() {
            return Ok(Step::Skip(expired));
        }

        let old = names::expiries(table, &attempt.head)?.entries();
        let new = kept.expiries.entries();
        let keys =
            BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter().filter(|&key| old.get(key) != new.get(key));
        let updates = BTreeMap::from_iter(keys.map(|key| (key.clone(), new.get(key).copied())));
        if !updates.is_empty() {
            attempt.set_names(table, updates)?;
            attempt.files.features.insert(EXPIRED_TENSORS.to_owned());
        }
        attempt.head.expired = kept.head.expired.clone();
        Ok(Step::Commit(expired))
    })?;
    Ok((expired, census.filter(|_| !dry_run)))
}

/// Rewrites the files after [`mark`], with an error that says what has been committed.
pub(super) fn drop_rows(lake: &Lake, job: Job<'_>, expired: &Expired, census: Option<Census>) -> Result<CompactReport> {
    let mut report = CompactReport::default();
    match rewrite_files(lake, job, census, &mut report) {
        Ok(()) => Ok(report),
        Err(error) if !job.options.dry_run && (!expired.is_empty() || report.files_removed > 0) => {
            Err(error.after("the expiry is committed, but some expired rows are still stored; run it again".to_owned()))
        }
        Err(error) => Err(error),
    }
}

/// Fails unless some kept version has a tensor or a group of this name, which may have been removed since.
fn check_known(lake: &Lake, name: &str) -> Result<()> {
    let table = &*lake.table;
    let head = records::current_commit(table)?;
    if name.is_empty() || names::expiries(table, &head)?.0.contains_key(name) {
        return Ok(());
    }
    let newest_first = Vec::from_iter(head.kept()).into_iter().rev();
    for version in ancestry::in_turn(table, &head, newest_first) {
        if Snapshot::of(lake, version?)?.has(name)? {
            return Ok(());
        }
    }
    Err(Snapshot::at(lake, &Default::default())?.unknown_tensor(name))
}

pub(crate) fn expire(lake: &Lake, options: &ExpireOptions) -> Result<ExpireReport> {
    let rule = Retention { keep_last: options.keep_last, older_than: options.older_than };
    rule.check()?;
    let name = rule_name(options.name.as_deref().unwrap_or_default())?;
    check_known(lake, name)?;
    let (expired, census) = mark(lake, &Rules::from([(name.to_owned(), rule)]), options.dry_run)?;

    // Even if no version expired now, this finishes what an interrupted run began.
    let job = Job { options: &CompactOptions::default(), tidy: false, links: LinkAction::Keep, workers: None };
    let rewritten = if options.dry_run { CompactReport::default() } else { drop_rows(lake, job, &expired, census)? };
    Ok(ExpireReport { expired: expired.into_values().flatten().map(u64::from).collect(), rewritten })
}
