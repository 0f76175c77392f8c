//! How writers share the log, whose next entry only one of them can create. Nothing here is needed for correctness.
//!
//! On a disk they take turns. On an object store they race, and one that commits back to back wins every time, since
//! the others must first read what it has written. So the losers wait for a pause in the log, which costs the store
//! far less than more attempts. If none comes they leave a *plea*, on which the winner makes one.

use std::time::{Duration, Instant};

use ndlake_array::{Result, fail};

use crate::delta::append::back_off;
use crate::delta::head_hint::HeadHint;
use crate::delta::live_file::FileKind;
use crate::delta::paths::{FOLDER, entry_path};
use crate::delta::table::DeltaTable;
use crate::random::up_to;
use crate::store::object::Put;
use crate::store::turn::FolderTurn;
use ndlake_runtime::interrupt::{check_interrupt, sleep};

/// A hint with the Delta version at which a writer last lost yet another race, as text.
const PLEA: &str = "_ndlake/plea";
const LOSSES_BEFORE_PLEA: u32 = 3;
const COMMITS_BETWEEN_LOOKS: u64 = 16;
/// A change of writers takes as long as several commits, so a winner may go on for this long.
const SHORTEST_RUN: Duration = Duration::from_secs(2);

/// The longest that a loser waits between two looks at the log, and between two attempts.
const LONGEST_NAP: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// A commit takes about as long as this many small reads, one after another.
const READS_PER_COMMIT: u32 = 10;

const GIVE_UP_AFTER: Duration = Duration::from_secs(600);
const ATTEMPTS_OF_A_CHORE: u32 = 8;

/// How long a writer goes on trying while others commit first.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// For work that somebody has asked for.
    Job,
    /// For work that a later commit will try again. It must not hold up the closing of its handle, or stop other writers.
    Chore,
}

/// Calls `attempt` in this writer's turn, and again on the newer state for as long as it returns `None`, which means that
/// another writer committed first.
pub(super) fn until_won<T>(
    table: &DeltaTable,
    patience: Patience,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    if let Patience::Job = patience {
        heed_plea(table)?;
    }
    let started = Instant::now();
    let mut losses = 0;
    loop {
        check_interrupt()?;
        let turn = take_turn(table)?;
        let began = Instant::now();
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        drop(turn);
        losses += 1;
        tracing::info!("another writer committed first; retrying the commit");

        match patience {
            Patience::Job if started.elapsed() < GIVE_UP_AFTER => wait_after_loss(table, losses, began.elapsed())?,
            Patience::Job => {
                fail!(Stale, "other writers kept committing first for {} minutes", GIVE_UP_AFTER.as_secs() / 60)
            }
            Patience::Chore if losses < ATTEMPTS_OF_A_CHORE => back_off(losses - 1, Duration::from_millis(1)),
            Patience::Chore => fail!(Stale, "other writers kept committing first"),
        }
        table.refresh()?;
    }
}

/// Waits for the other threads of the handle, and on a disk for other writers, whose commits it then reads.
fn take_turn(table: &DeltaTable) -> Result<impl Sized> {
    let store = &table.store;
    let among_threads = table.commit_lock.get().lock();
    let among_writers = match FolderTurn::try_take(store, FOLDER) {
        Some(turn) => turn,
        None => {
            // The writer that is next in line reads what it has missed while the one before it still commits.
            let _next_in_line = FolderTurn::take(store, &FileKind::Meta.folder())?;
            catch_up_on_disk(table)?;
            FolderTurn::take(store, FOLDER)?
        }
    };
    catch_up_on_disk(table)?;
    Ok((among_writers, among_threads))
}

fn catch_up_on_disk(table: &DeltaTable) -> Result<()> {
    if !table.store.is_remote() && has_entry_after(table, table.state().version) {
        table.refresh()?;
    }
    Ok(())
}

fn has_entry_after(table: &DeltaTable, version: i64) -> bool {
    table.store.stamp(&entry_path(version + 1)).wait().is_ok()
}

/// Pauses before a commit if the handle has had its run of commits, and another writer has just left a plea.
fn heed_plea(table: &DeltaTable) -> Result<()> {
    let commits = table.meter().commits.get();
    let run_began = *table.run_began.get().lock().get_or_insert_with(Instant::now);
    if !table.store.is_remote() || commits == 0 || !commits.is_multiple_of(COMMITS_BETWEEN_LOOKS) {
        return Ok(());
    }

    let asked = Instant::now();
    let plea = table.store.read(PLEA, None).wait().ok().and_then(|text| serde_json::from_slice::<i64>(&text).ok());
    // Chores add entries too, and a loser's state is a little behind.
    let version = table.state().version;
    let is_recent = |plea: i64| (version - 3 * COMMITS_BETWEEN_LOOKS as i64..=version).contains(&plea);
    if plea.is_some_and(is_recent) && run_began.elapsed() >= SHORTEST_RUN {
        *table.run_began.get().lock() = None;
        // By then a loser has woken, has seen the pause, and has committed.
        sleep(LONGEST_WAIT.min(LONGEST_NAP + 3 * READS_PER_COMMIT * asked.elapsed()))?;
        table.refresh()?;
    }
    Ok(())
}

/// Waits until another attempt is worth making, after a commit has lost `losses` races. The last one took `attempt`.
fn wait_after_loss(table: &DeltaTable, losses: u32, attempt: Duration) -> Result<()> {
    if losses == 1 {
        return Ok(());
    }
    *table.run_began.get().lock() = None;
    if losses >= LOSSES_BEFORE_PLEA && table.store.is_remote() {
        // Without the plea this writer only waits longer.
        let _ = table.store.put(PLEA, table.state().version.to_string().into(), Put::Hint).wait();
    }

    let deadline = Instant::now() + up_to(LONGEST_WAIT.min(attempt.saturating_mul(8u32.saturating_pow(losses - 1))));
    let mut last_seen = None;
    loop {
        sleep(up_to(LONGEST_NAP).min(deadline.saturating_duration_since(Instant::now())))?;
        let asked = Instant::now();
        if asked >= deadline {
            return Ok(());
        }
        // A hint that stands still may be stale, so the entry after it would say nothing.
        let newest = HeadHint::version_in(&table.store).filter(|&newest| last_seen != Some(newest));
        let Some(newest) = newest else { return Ok(()) };
        sleep(LONGEST_NAP.min(READS_PER_COMMIT * asked.elapsed()))?;
        if !has_entry_after(table, newest) {
            return Ok(());
        }
        last_seen = Some(newest);
    }
}
