//! The Delta table properties that bind maintenance. Times are microseconds.

use ndlake_array::{Result, fail};

use super::state::LogState;

const SECOND: i64 = 1_000_000;
/// Delta's default for how long a checkpoint lists a removed file.
pub(crate) const TOMBSTONE_RETENTION: i64 = 7 * 24 * 3600 * SECOND;

/// Reads text such as `interval 1 week 12 hours`.
fn parse_interval(text: &str) -> Option<i64> {
    const UNITS: [(&str, i64); 7] = [
        ("microsecond", 1),
        ("millisecond", 1000),
        ("second", SECOND),
        ("minute", 60 * SECOND),
        ("hour", 3600 * SECOND),
        ("day", 86_400 * SECOND),
        ("week", 604_800 * SECOND),
    ];
    let text = text.to_lowercase();
    let words: Vec<&str> = text.trim().trim_start_matches("interval").split_whitespace().collect();
    let (pairs, rest) = words.as_chunks::<2>();
    if pairs.is_empty() || !rest.is_empty() {
        return None;
    }

    let mut total: f64 = 0.0;
    for [count, unit] in pairs {
        let &(_, microseconds) = UNITS.iter().find(|(name, _)| *name == unit.trim_end_matches('s'))?;
        let count = count.parse::<f64>().ok().filter(|count| *count >= 0.0)?;
        total += count * microseconds as f64;
    }
    Some((total as i64).min(1 << 62))
}

/// The interval in the table property `key`, if that is set.
fn interval(state: &LogState, key: &str) -> Result<Option<i64>> {
    let Some(text) = state.setting(key) else { return Ok(None) };
    match parse_interval(text) {
        Some(interval) => Ok(Some(interval)),
        None => {
            fail!(Unsupported, "cannot read the table property {key} = {text:?}; write it like \"interval 7 days\"")
        }
    }
}

/// How long a removed file must stay, if the table says.
pub(crate) fn file_retention(state: &LogState) -> Result<Option<i64>> {
    interval(state, "delta.deletedFileRetentionDuration")
}

/// How long a log file must stay: 0 if the table does not say, and `None` for ever.
pub(crate) fn log_retention(state: &LogState) -> Result<Option<i64>> {
    let is_cleaned = !state.is_off("delta.enableExpiredLogCleanup");
    let is_protected = state.has_writer_feature("checkpointProtection");
    let retention = interval(state, "delta.logRetentionDuration")?.unwrap_or(0);
    Ok((is_cleaned && !is_protected).then_some(retention))
}

/// Whether rows may only be added and moved.
pub(crate) fn is_append_only(state: &LogState) -> bool {
    state.is_on("delta.appendOnly")
}

pub(crate) fn check_may_drop_rows(state: &LogState) -> Result<()> {
    if is_append_only(state) {
        fail!(Unsupported, "the table has delta.appendOnly, so no row may be dropped; unset that property first");
    }
    Ok(())
}

#[test]
fn intervals_as_delta_writes_them() {
    let hours = |text| parse_interval(text).map(|micros| micros / 3600 / SECOND);
    assert_eq!(
        ["interval 1 week", " 2 Days", "INTERVAL 1 day 12 hours", "interval 0 seconds"].map(hours),
        [168, 48, 36, 0].map(Some)
    );
    assert_eq!(["", "interval", "7", "1 month", "-1 days", "1 day 2"].map(hours), [None; 6]);
}
