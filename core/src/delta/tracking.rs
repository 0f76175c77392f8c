//! What a commit must add to its log entry if another engine has turned on Delta's row tracking or in-commit
//! timestamps.

use std::sync::Arc;

use ndlake_array::{Result, damaged};
use serde::{Deserialize, Serialize};

use super::actions::{Action, Domain};
use super::live_file::LiveFile;
use super::state::LogState;

const DOMAIN: &str = "delta.rowTracking";

/// The configuration of the row tracking domain: the highest row id that has been given out.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RowIdsGiven {
    row_id_high_water_mark: i64,
}

/// Gives the rows of each added file fresh ids. Rows that we move do not keep their old ones.
pub(super) fn number_rows(state: &LogState, actions: &mut Vec<Action>) -> Result<()> {
    if !state.has_writer_feature("rowTracking") || state.is_on("delta.rowTrackingSuspended") {
        return Ok(());
    }
    let mut given = match state.domains.get(DOMAIN) {
        Some(domain) => serde_json::from_str(&domain.configuration).map_err(damaged)?,
        None => RowIdsGiven { row_id_high_water_mark: -1 },
    };
    for add in actions.iter_mut().filter_map(|action| action.add.as_mut()) {
        let first = given.row_id_high_water_mark.saturating_add(1);
        let rows = LiveFile::from_add(add.clone())?.rows;
        let add = Arc::make_mut(add);
        add.base_row_id = Some(first);
        add.default_row_commit_version = Some(state.version + 1);
        given.row_id_high_water_mark = given.row_id_high_water_mark.saturating_add_unsigned(rows);
    }

    let configuration = serde_json::to_string(&given).map_err(damaged)?;
    let domain = Domain { domain: DOMAIN.to_owned(), configuration, removed: false };
    // This goes first, since readers may take an entry's last action as the sign that the entry is whole.
    actions.insert(0, Action { domain_metadata: Some(domain), ..Action::default() });
    Ok(())
}

/// With row tracking, whether every row keeps its id. A commit that removes no file moves no row.
pub(super) fn keeps_row_ids(state: &LogState, actions: &[Action]) -> Option<bool> {
    state.has_writer_feature("rowTracking").then(|| actions.iter().all(|action| action.remove.is_none()))
}

/// The in-commit timestamp for the next entry, if the table has them. It is in milliseconds, and later than that of the
/// entry before, whatever the clocks say.
pub(super) fn next_commit_time(state: &LogState) -> Option<i64> {
    let earliest = state.commit_time.map_or(0, |time| time.saturating_add(1));
    state.is_on("delta.enableInCommitTimestamps").then(|| chrono::Utc::now().timestamp_millis().max(earliest))
}
