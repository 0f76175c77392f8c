//! Attributes, and the one rule for when two sets of them give stored values the same meaning.

use std::fmt;

use serde_json::Value;

/// JSON attributes of a tensor or group.
pub type Attributes = serde_json::Map<String, Value>;

/// An attribute by which the same stored value stands for something else.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct MeaningChange {
    /// One of [`CF_PACKING`] or [`CF_UNITS`], or `_enum`, which has an enum's labels.
    pub key: &'static str,
    /// Its value on the first side.
    pub old: Setting,
    /// Its value on the second.
    pub new: Setting,
}

/// An attribute's value, in a form in which different spellings of it are equal.
#[derive(Debug, Clone, PartialEq)]
pub struct Setting(Option<Value>);

impl Setting {
    fn of(value: &Value) -> Option<Value> {
        match value {
            // NaN stands for a missing value whether or not an attribute says so.
            Value::String(text) if text == "NaN" => None,
            Value::Array(items) if items.len() == 1 => Setting::of(&items[0]),
            Value::Array(items) => Some(items.iter().map(Setting::of).collect()),
            Value::Number(number) if number.is_f64() => {
                let whole = number.as_f64().filter(|real| real.fract() == 0.0 && real.abs() < 9e18);
                Some(whole.map_or_else(|| value.clone(), |whole| (whole as i64).into()))
            }
            _ => Some(value.clone()),
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(value) => value.fmt(f),
            None => f.write_str("absent"),
        }
    }
}

impl MeaningChange {
    /// Every difference in packing or units.
    pub fn between<'a>(old: &'a Attributes, new: &'a Attributes) -> impl Iterator<Item = MeaningChange> + 'a {
        let change = |key| {
            let [old, new] = [&*old, &*new].map(|side| Setting(side.get(key).and_then(Setting::of)));
            (old != new).then_some(MeaningChange { key, old, new })
        };
        CF_PACKING.into_iter().chain(CF_UNITS).chain(["_enum"]).filter_map(change)
    }

    /// Whether one side merely names units that the other leaves unsaid.
    pub fn only_describes(&self) -> bool {
        CF_UNITS.contains(&self.key) && (self.old.0.is_none() || self.new.0.is_none())
    }
}

/// The attributes that say how numbers are packed into a dtype.
pub const CF_PACKING: [&str; 5] = ["scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"];

/// Changes whenever steps of a tensor move, after which the same coordinates are those of other cells.
pub(crate) const STEPS_MOVED: &str = "_ndlake:moved";

/// The kind of sparse array that Python wrote a tensor from. It does not hold for dense cells that replace those.
pub(crate) const SPARSE_KIND: &str = "_ndlake:sparse";

/// Those that say what the unpacked numbers measure.
pub const CF_UNITS: [&str; 2] = ["units", "calendar"];
