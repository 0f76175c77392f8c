//! Creates, refreshes and drops materialized views inside a transaction.
//!
//! A *pass* refreshes the stale views that read no other stale view. They are all planned on one preview of the
//! transaction, and the next pass gets a new one.

use std::collections::BTreeSet;

use ndlake_core::{ChunkCache, Error, Glob, Snapshot, Transaction, fail};
use ndlake_dataset::internal::{remove_view, view_named};
use ndlake_dataset::{MaterializedView, materialized_views};

use super::plan::Planned;
use crate::error::{LakeResult, lake_error};
use crate::runtime::write_apart;
use crate::statements::view::{self, Earlier, Form, Job, ViewOptions};
use crate::statements::{Outcome, SharedTransaction, tensor_names};
use crate::text::Definition;

/// What the refresh of one view did.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct Refreshed {
    /// The view's name.
    pub name: String,
    /// Whether it built on the stored cells. Otherwise the whole view was computed.
    pub incremental: bool,
    /// How many cells it computed.
    pub cells: u64,
}

/// A view that could not be refreshed.
pub(super) struct Failure {
    /// `None` if the error belongs to no one view.
    pub view: Option<String>,
    pub error: Error,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure { view: None, error }
    }
}

pub(super) fn about(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("materialized view {name:?}"))
}

/// The view of this name, which must exist.
pub(super) fn find<'a>(views: &'a [MaterializedView], name: &str) -> LakeResult<&'a MaterializedView> {
    match views.iter().find(|view| view.name == name) {
        Some(view) => Ok(view),
        None => fail!(Query, "there is no materialized view {name:?}"),
    }
}

/// The names of `first` and of the views that `links` leads to from those, in any number of steps.
fn closure(
    views: &[MaterializedView],
    first: impl Fn(&MaterializedView) -> bool,
    links: impl Fn(&MaterializedView, &MaterializedView) -> bool,
) -> BTreeSet<&str> {
    let mut found = BTreeSet::new();
    let mut waiting = Vec::from_iter(views.iter().filter(|view| first(view)));
    while let Some(view) = waiting.pop() {
        if found.insert(&view.name[..]) {
            waiting.extend(views.iter().filter(|other| links(view, other)));
        }
    }
    found
}

/// The view as its last refresh left it, if that state can still be read and has the same columns.
pub(super) async fn earlier(
    snapshot: &Snapshot,
    view: &MaterializedView,
    definition: &Definition,
    now: &Planned,
) -> LakeResult<Option<Earlier>> {
    if now.obstacle().is_some() || !view.derivation.is_steady {
        return Ok(None);
    }
    let sources = snapshot.find_stamped(&view.derivation.sources)?;
    let Some((sources, stored)) = sources.zip(snapshot.find_stamped(&view.derivation.result)?) else { return Ok(None) };

    let then = Planned::of(&sources, &definition.query).await?;
    // That version may have gained what the last refresh did not see, such as a variable.
    let is_alike = then.sources == view.derivation.sources.names
        && then.patterns == view.derivation.patterns
        && then.result.fields == now.result.fields
        && then.result.labelled == now.result.labelled;
    let stored = Some(stored).filter(|stored| stored.version().number != snapshot.version().number);
    Ok(then.computable.filter(|_| is_alike).map(|computable| Earlier {
        result: then.result,
        cube: computable.cube,
        sources,
        stored,
    }))
}

/// Refuses a view that would read its own tensors, even through other views.
fn check_no_cycle(snapshot: &Snapshot, tensors: &[String], planned: &Planned) -> LakeResult<()> {
    let views = materialized_views(snapshot)?;
    let is_read = |view: &MaterializedView| view.variables.iter().any(|name| planned.sources.contains(name));
    let upstream = closure(&views, is_read, MaterializedView::reads);
    let upstream = views.iter().filter(|view| upstream.contains(&view.name[..]));
    let mut names = upstream.flat_map(|view| &view.derivation.sources.names).chain(&planned.sources);

    let globs = planned.patterns.keys().map(|pattern| Glob::new(pattern)).collect::<LakeResult<Vec<_>>>()?;
    if names.any(|name| tensors.contains(name))
        || tensors.iter().any(|name| globs.iter().any(|glob| glob.matches(name)))
    {
        fail!(Query, "it would read itself; store it under another name, or name the columns that it reads");
    }
    Ok(())
}

/// Refreshes in one transaction.
pub(super) struct Refresher {
    tx: SharedTransaction,
    /// The views mostly read the same few chunks.
    cache: ChunkCache,
    pub done: Vec<Refreshed>,
}

impl Refresher {
    pub fn new(tx: &SharedTransaction) -> LakeResult<Refresher> {
        let budget = tx.with(|tx| Ok(tx.lake().options().memory_budget))?;
        Ok(Refresher { tx: tx.clone(), cache: ChunkCache::new(budget as u64 / 4), done: Vec::new() })
    }

    pub async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Transaction) -> LakeResult<T> + Send + 'static,
    ) -> LakeResult<T> {
        let tx = self.tx.clone();
        write_apart(false, move || tx.with(work)).await
    }

    pub async fn preview(&self) -> LakeResult<Snapshot> {
        Ok(self.change(Transaction::preview).await?.caching(&self.cache))
    }

    /// Writes a view, which is new if there is no `old`. Returns the other tensors that this has changed.
    async fn write(
        &mut self,
        snapshot: &Snapshot,
        name: &str,
        definition: &Definition,
        planned: Planned,
        old: Option<&MaterializedView>,
    ) -> LakeResult<BTreeSet<String>> {
        let options = ViewOptions::of(&definition.options)?;
        let tensors = tensor_names(&planned.result, name, old.is_some_and(|old| old.derivation.is_group))?;
        if old.is_none_or(|old| old.derivation.sources.names != planned.sources) {
            check_no_cycle(snapshot, &tensors, &planned)?;
        }
        let earlier = match old {
            Some(old) => earlier(snapshot, old, definition, &planned).await?,
            None => None,
        };

        let Planned { state, plan, result, computable, sources, patterns, is_steady } = planned;
        let form = match computable {
            Some(computable) => Form::Cube(computable),
            None => Form::Rows(Outcome::of_prepared(&plan, &state, result.rank()).await?),
        };
        let job = Job {
            snapshot: snapshot.clone(),
            definition: definition.text(),
            options,
            is_group: tensors[0] != name,
            tensors,
            old_tensors: old.map(|old| old.variables.clone()).unwrap_or_default(),
            result,
            form,
            sources,
            patterns,
            is_steady,
            earlier,
            pool: state.runtime_env().memory_pool.clone(),
        };
        let written = self.change(move |tx| view::write(tx, &job)).await?;
        self.done.push(Refreshed { name: name.to_owned(), incremental: written.is_incremental, cells: written.cells });
        Ok(written.moved)
    }

    /// Creates a view, in place of one of that name.
    pub async fn create(&mut self, name: &str, definition: &Definition) -> LakeResult<()> {
        let snapshot = self.preview().await?;
        let planned = Planned::of(&snapshot, &definition.query).await.map_err(with_limits)?;
        if let Some(old) = view_named(&snapshot, name)? {
            check_no_cycle(&snapshot, &old.variables, &planned).map_err(about(name))?;
            self.change(move |tx| tx.as_one(|tx| tx.deriving(|tx| remove_view(tx, &old.variables)))).await?;
        }
        self.write(&snapshot, name, definition, planned, None).await.map(drop).map_err(about(name))
    }

    /// Drops a view. The views that read it are dropped too if `cascades`, and are otherwise a reason to refuse.
    pub async fn drop_view(&self, name: &str, cascades: bool) -> LakeResult<()> {
        let views = materialized_views(&self.preview().await?)?;
        find(&views, name)?;
        let dropped = closure(&views, |view| view.name == name, |view, other| other.reads(view));
        if let Some(reader) = dropped.iter().find(|other| **other != name).filter(|_| !cascades) {
            fail!(
                Query,
                "the materialized view {reader:?} reads {name:?}; DROP MATERIALIZED VIEW ... CASCADE drops both"
            );
        }
        let tensors = Vec::from_iter(
            views.iter().filter(|view| dropped.contains(&view.name[..])).flat_map(|view| view.variables.clone()),
        );
        self.change(move |tx| tx.as_one(|tx| tx.deriving(|tx| remove_view(tx, &tensors)))).await
    }

    /// Refreshes one view, unless something that it reads is among `moved`, and so is newer than `snapshot`.
    async fn refresh_one(
        &mut self,
        snapshot: &Snapshot,
        view: &MaterializedView,
        moved: &mut BTreeSet<String>,
    ) -> LakeResult<()> {
        let definition = Definition::parse(&view.derivation.definition).map_err(lake_error)?;
        let planned = Planned::of(snapshot, &definition.query).await?;
        if planned.sources.iter().all(|name| !moved.contains(name)) {
            moved.extend(self.write(snapshot, &view.name, &definition, planned, Some(view)).await?);
            moved.extend(view.variables.iter().cloned());
        }
        Ok(())
    }

    /// Refreshes the stale views. With `only`, those are the view or the views in the group of that name, and those that they
    /// read. The views `skipped` stay as they are, and so do those that read them.
    pub async fn refresh(&mut self, only: Option<&str>, skipped: &BTreeSet<String>) -> Result<(), Failure> {
        if only.is_none() && !self.tx.with(|tx| Ok(tx.may_have_views()))? {
            return Ok(());
        }

        for pass in 0.. {
            let snapshot = self.preview().await?;
            let views = materialized_views(&snapshot)?;
            let is_named = |view: &MaterializedView| only.is_none_or(|name| ndlake_core::is_within(&view.name, name));
            if let Some(name) = only.filter(|_| !views.iter().any(is_named)) {
                find(&views, name)?;
            }
            let wanted = closure(&views, is_named, MaterializedView::reads);
            let blocked = closure(&views, |view| skipped.contains(&view.name), |view, other| other.reads(view));

            // Nothing tells whether a view that depends on the time is stale, so one that is asked for by name is refreshed.
            let is_due = |view: &&MaterializedView| {
                let is_forced = pass == 0 && only == Some(&view.name) && !view.derivation.is_steady;
                (view.is_stale || is_forced) && wanted.contains(&view.name[..]) && !blocked.contains(&view.name[..])
            };
            let due = Vec::from_iter(views.iter().filter(is_due));
            let Some(first) = due.first() else { break };
            let ready = Vec::from_iter(due.iter().filter(|view| !due.iter().any(|other| view.reads(other))));
            if ready.is_empty() || pass > 2 * views.len() {
                let error = about(&first.name)(Error::Query("it reads views that in turn read it".to_owned()));
                return Err(Failure { view: Some(first.name.clone()), error });
            }

            let mut moved = BTreeSet::new();
            for view in &ready {
                let refreshed = self.refresh_one(&snapshot, view, &mut moved).await;
                refreshed
                    .map_err(|error| Failure { view: Some(view.name.clone()), error: about(&view.name)(error) })?;
            }
        }
        Ok(())
    }
}

/// Adds to the error for a table or a function that is not found why the caller's own do not count.
fn with_limits(error: Error) -> Error {
    match error {
        Error::Query(cause)
            if ["not found", "no table", "Invalid function"].iter().any(|words| cause.contains(words)) =>
        {
            Error::Query(format!(
                "{cause} (any process may refresh a materialized view, so it cannot use your tables, temporary views or functions)"
            ))
        }
        other => other,
    }
}
