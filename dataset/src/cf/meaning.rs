//! Whether two sets of attributes give stored cells the same meaning.

use std::fmt;

use ndlake_core::{Attributes, DType, TensorSpec, overlaid};
use serde_json::Value as Json;

use super::coding::{Coding, DEFAULT_FILL_NOTE};
use super::keys::{ENUM, FLAGS, PACKING, UNITS, numbers, text};
use super::time::Time;
use super::value::Value;

/// An attribute that differs between the lake (`old`) and new cells (`new`), so that the same cell may stand for
/// something else.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Change {
    pub key: &'static str,
    old: Option<Json>,
    new: Option<Json>,
}

impl Change {
    /// Whether the attribute says how values are stored, and not what they measure.
    pub fn is_of_packing(&self) -> bool {
        PACKING.contains(&self.key) || self.key == ENUM
    }

    /// Whether only one side has the attribute, and it is not about packing. That side then merely says more.
    pub fn only_describes(&self) -> bool {
        !self.is_of_packing() && (self.old.is_none() || self.new.is_none())
    }

    pub fn is_of_units(&self) -> bool {
        UNITS.contains(&self.key)
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |setting: &Option<Json>| setting.as_ref().map_or("absent".to_owned(), Json::to_string);
        let Change { key, old, new } = self;
        write!(f, "the attribute {key} is {} for the new cells but {} in the lake", show(new), show(old))
    }
}

/// A value in a form in which its different spellings are equal.
fn normalised(value: &Json) -> Option<Json> {
    match value {
        // NaN stands for a missing value whether or not an attribute says so.
        Json::String(text) if text == "NaN" => None,
        Json::Array(items) if items.len() == 1 => normalised(&items[0]),
        Json::Array(items) => Some(items.iter().map(normalised).collect()),
        Json::Number(number) if number.is_f64() => {
            let whole = number.as_f64().filter(|real| real.fract() == 0.0 && real.abs() < 9e18);
            Some(whole.map_or_else(|| value.clone(), |whole| (whole as i64).into()))
        }
        _ => Some(value.clone()),
    }
}

/// Whether the values are longitudes, which repeat every 360 degrees.
pub(crate) fn is_longitude(attributes: &Attributes) -> bool {
    setting(attributes, "units").is_some_and(|units| units == "degrees_east")
}

/// The value of an attribute, normalised for comparison.
fn setting(attributes: &Attributes, key: &str) -> Option<Json> {
    let value = attributes.get(key)?;
    match (key, value.as_str()) {
        ("positive" | "_Unsigned", Some(word)) => Some(word.trim().to_lowercase().into()),
        // CF has six spellings each of `degrees_north` and `degrees_east`.
        ("units", Some(units)) if units.starts_with("degree") => {
            let direction = units.trim_start_matches("degree").trim_start_matches('s').trim_start_matches('_');
            Some(match direction {
                "N" | "north" => "degrees_north".into(),
                "E" | "east" => "degrees_east".into(),
                _ => value.clone(),
            })
        }
        _ => normalised(value),
    }
}

/// Each flag's name with its value and its mask, in an order that does not depend on that of the attributes.
fn flags(attributes: &Attributes) -> Vec<(&str, [Option<Value>; 2])> {
    let lists = [numbers(attributes, "flag_values"), numbers(attributes, "flag_masks")];
    let names = text(attributes, "flag_meanings").unwrap_or_default().split_whitespace();
    let flag = |(index, name)| (name, [&lists[0], &lists[1]].map(|list| list.get(index).copied().map(Value::of)));
    let mut flags = Vec::from_iter(names.enumerate().map(flag));
    flags.sort_by_key(|(name, _)| *name);
    flags
}

/// Every difference in packing, units, direction or flags.
pub(crate) fn changes(old: &Attributes, new: &Attributes) -> Vec<Change> {
    let has_numbers = |attributes| flags(attributes).iter().any(|(_, numbers)| *numbers != [None; 2]);
    let flags_agree = has_numbers(old) && flags(old) == flags(new);
    let keys =
        PACKING.into_iter().chain(UNITS).chain([ENUM, "positive"]).chain(FLAGS.into_iter().filter(|_| !flags_agree));
    let change = |key| Change { key, old: setting(old, key), new: setting(new, key) };
    keys.map(change).filter(|change| change.old != change.new).collect()
}

/// The attributes that decoded values get once they are packed like a stored variable: their `own`, the stored packing,
/// and the stored units where `own` has none. `None` if `own` shows that the values are still packed.
///
/// A valid range is in packed numbers, so it is converted if `earlier` gives the dtype and the packing that the values
/// had before they were decoded.
pub fn as_stored(stored: &TensorSpec, own: &Attributes, earlier: Option<(DType, Attributes)>) -> Option<Attributes> {
    if PACKING.iter().any(|key| own.contains_key(*key)) {
        return None;
    }
    let keys = Vec::from_iter(PACKING.iter().chain(&UNITS).chain(&[ENUM, DEFAULT_FILL_NOTE]).copied());
    let mut inherited = stored.attributes.clone();
    // `_dtype:KEY` holds the dtype of the attribute `KEY`, and goes with it.
    inherited.retain(|key, _| keys.contains(&key.strip_prefix("_dtype:").unwrap_or(key)));
    let mut attributes = overlaid(inherited, own.clone());

    if let Some((dtype, packing)) = earlier {
        let earlier_coding = Coding::new(dtype, &overlaid(own.clone(), packing));
        Coding::of(stored).restate_valid_range(&earlier_coding, &mut attributes);
    }
    if Time::of_attributes(&attributes).is_some_and(|time| time.calendar.is_some()) {
        // Dates stay as they come, and are converted when they are joined.
        attributes.retain(|key, _| own.contains_key(key) || UNITS.contains(&key.as_str()));
    }
    Some(attributes)
}

/// The reason why the decoded values of two variables cannot be compared; `None` if they measure the same thing.
pub(crate) fn labels_differ(old: &TensorSpec, new: &TensorSpec) -> Option<String> {
    let old_coding = Coding::of(old);
    let new_coding = Coding::of(new);
    if old_coding.has_times_like(&new_coding) {
        return None;
    }

    let changes = changes(&old.attributes, &new.attributes);
    let changes_meaning = |change: &&Change| !change.only_describes() && !PACKING.contains(&change.key);
    let has_times = old_coding.is_time() || new_coding.is_time();
    let is_reason = |change: &&Change| changes_meaning(change) || has_times && change.is_of_units();
    let reasons = Vec::from_iter(changes.iter().filter(is_reason).map(Change::to_string));
    if reasons.is_empty() {
        return has_times.then(|| "only one side has times of this kind".to_owned());
    }
    Some(reasons.join(", and "))
}
