//! Refreshes that make a version of their own, and the blocking calls for the command and for Python.

use std::collections::BTreeSet;

use ndlake_core::{Class, Error, Lake, MaintainOptions, MaintainReport, Transaction, Turn, Version};
use ndlake_dataset::materialized_views;

use super::refresh::{Failure, Refreshed, Refresher};
use crate::error::LakeResult;
use crate::runtime::{run, write_apart};
use crate::statements::SharedTransaction;

/// What a refresh did.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct RefreshReport {
    /// The new version; `None` if no view was stale.
    pub version: Option<Version>,
    /// The views that were refreshed, in the order in which they were.
    pub views: Vec<Refreshed>,
}

/// What [`maintain`] did, or would do.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct Maintained {
    /// The names of the views that were stale, and are refreshed.
    pub refreshed: Vec<String>,
    /// The work on the lake's files.
    #[serde(flatten)]
    pub files: MaintainReport,
}

pub(super) fn take_back(shared: &SharedTransaction) -> LakeResult<Transaction> {
    shared.take().ok_or(Error::Interrupted)
}

/// Whether an error is one view's own, so that the others can still be refreshed.
fn concerns_one_view(error: &Error) -> bool {
    !matches!(error.class(), Class::Interrupted | Class::Storage | Class::OutcomeUnknown | Class::Conflict)
}

/// Refreshes the views of a branch in one version, and takes turns with other writers. A view that fails is left stale,
/// and the first such error is returned beside the report.
pub(super) async fn refresh_branch(
    lake: &Lake,
    branch: &str,
    only: Option<&str>,
) -> LakeResult<(RefreshReport, Option<Error>)> {
    let mut skipped = BTreeSet::new();
    let mut first_error = None;
    let mut tx = lake.begin_on(branch)?;
    loop {
        let shared = SharedTransaction::new(tx);
        let mut refresher = Refresher::new(&shared)?;
        match refresher.refresh(only, &skipped).await {
            Ok(()) => {}
            Err(Failure { view: Some(view), error }) if concerns_one_view(&error) => {
                skipped.insert(view);
                first_error.get_or_insert(error);
                tx = lake.begin_on(branch)?;
                continue;
            }
            Err(failure) => return Err(failure.error),
        }

        let views = refresher.done;
        let message = match &views[..] {
            [] => return Ok((RefreshReport::default(), first_error)),
            [view] => format!("REFRESH MATERIALIZED VIEW {}", view.name),
            views => format!("refresh {} materialized views", views.len()),
        };
        let done = take_back(&shared)?;
        match write_apart(true, move || done.commit_or_begin_again(&message)).await? {
            Turn::Committed(version) => return Ok((RefreshReport { version: Some(version), views }, first_error)),
            Turn::Lost(next) => tx = *next,
        }
    }
}

/// The report, or else the error with a note on what has been committed all the same.
pub(super) fn unless_failed((report, error): (RefreshReport, Option<Error>)) -> LakeResult<RefreshReport> {
    match (error, &report.version) {
        (None, _) => Ok(report),
        (Some(error), None) => Err(error),
        (Some(error), Some(version)) => {
            Err(error.after(format!("the other views are refreshed, in version {}", version.number)))
        }
    }
}

fn refresh_blocking(lake: &Lake, branch: &str, name: Option<&str>) -> LakeResult<(RefreshReport, Option<Error>)> {
    let (lake, branch, name) = (lake.clone(), branch.to_owned(), name.map(|name| name.trim_matches('/').to_owned()));
    run(async move { refresh_branch(&lake, &branch, name.as_deref()).await })
}

/// Refreshes the stale materialized views of a branch, as one version. It blocks.
///
/// With a `name`, only that view or those in that group are refreshed, with the views that they read. If one view fails, the
/// others are still refreshed, and its error is returned.
pub fn refresh(lake: &Lake, branch: &str, name: Option<&str>) -> LakeResult<RefreshReport> {
    unless_failed(refresh_blocking(lake, branch, name)?)
}

/// Refreshes all stale materialized views inside a transaction, so that its commit has data and products together. It blocks.
pub fn refresh_in(tx: Transaction) -> LakeResult<Transaction> {
    if !tx.may_have_views() {
        return Ok(tx);
    }
    run(async move {
        let shared = SharedTransaction::new(tx);
        Refresher::new(&shared)?.refresh(None, &BTreeSet::new()).await.map_err(|failure| failure.error)?;
        take_back(&shared)
    })
}

/// Refreshes the materialized views of a branch, and then does what [`Lake::maintain`] does. It blocks.
///
/// If a view cannot be refreshed, the rest is still done, and its error is returned.
pub fn maintain(lake: &Lake, branch: &str, options: &MaintainOptions) -> LakeResult<Maintained> {
    lake.refresh()?;
    let has_views = lake.exists() && lake.features()?.has_views();
    let (refreshed, error) = if !has_views {
        (Vec::new(), None)
    } else if options.dry_run {
        let views = materialized_views(&lake.at(branch)?)?.into_iter();
        (views.filter(|view| view.is_stale).map(|view| view.name).collect(), None)
    } else {
        let (report, error) = refresh_blocking(lake, branch, None)?;
        (report.views.into_iter().map(|view| view.name).collect(), error)
    };

    let has_committed = !refreshed.is_empty() && !options.dry_run;
    let note = |error: Error| if has_committed { error.after("the views are refreshed".to_owned()) } else { error };
    let files = lake.maintain(options).map_err(note)?;
    match error {
        Some(error) => Err(error.after("all other maintenance is done".to_owned())),
        None => Ok(Maintained { refreshed, files }),
    }
}
