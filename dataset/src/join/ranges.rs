//! Updating the `valid_range` and `actual_range` of a stored variable when it gains cells that came with ranges of
//! their own.
//!
//! A *pair* is a new variable together with the stored one that it joins.

use ndlake_core::{Attributes, Region, Result, TypedAttribute, fail, slabs};

use super::pair::Pair;
use super::state::Join;
use crate::cf::{self, Coding, Value};
use crate::labels::SLAB_VALUES;
use crate::variable::Role;

/// The least and the greatest valid number. `None` is no limit.
type ValidRange = [Option<Value>; 2];

/// The smallest range that covers both ranges.
fn widest([own_low, own_high]: ValidRange, [other_low, other_high]: ValidRange) -> ValidRange {
    let low = own_low.zip(other_low).map(|(own, other)| if other.is_below(own) { other } else { own });
    let high = own_high.zip(other_high).map(|(own, other)| if own.is_below(other) { other } else { own });
    [low, high]
}

/// Whether the same cells are missing under the coding's own valid range and under another.
fn is_unaffected(
    coding: &Coding,
    other: ValidRange,
    shape: &[u64],
    mut read: impl FnMut(&Region) -> Result<Vec<u8>>,
) -> Result<bool> {
    if coding.valid_range() == other {
        return Ok(true);
    }
    let changed = coding.clone().with_valid_range(other);
    for slab in slabs(shape, SLAB_VALUES) {
        let cells = read(&slab)?;
        if coding.reals(&cells).iter().zip(changed.reals(&cells)).any(|(own, other)| own.is_nan() != other.is_nan()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Writes `range` into the attributes: as `valid_range` if they had one and both limits exist, and else as `valid_min`
/// and `valid_max`.
fn state_valid_range(attributes: &mut Attributes, coding: &Coding, range: ValidRange) -> Result<()> {
    let had_pair = attributes.contains_key("valid_range");
    attributes.retain(|key, _| !cf::VALIDITY.contains(&key.as_str()));
    if had_pair && let [Some(low), Some(high)] = range {
        coding.attribute_of(&[low, high])?.put(attributes, "valid_range");
        return Ok(());
    }
    for (key, limit) in ["valid_min", "valid_max"].into_iter().zip(range) {
        if let Some(limit) = limit {
            coding.attribute_of(&[limit])?.put(attributes, key);
        }
    }
    Ok(())
}

/// The `actual_range` of stored and appended cells together, if both have one.
fn actual_range(stored: &Attributes, new: &Attributes) -> Option<TypedAttribute> {
    let range = |attributes| match cf::numbers(attributes, "actual_range")[..] {
        [first, second] if first.to_f64() <= second.to_f64() => Some([first, second].map(|end| Some(Value::of(end)))),
        _ => None,
    };
    let ends = Vec::from_iter(widest(range(stored)?, range(new)?).into_iter().flatten());
    Coding::plain(TypedAttribute::of(stored, "actual_range")?.dtype).attribute_of(&ends).ok()
}

impl Join<'_> {
    /// A valid range under which neither the stored nor the new cells change their meaning; `None` if the stored range
    /// will do.
    fn common_valid_range(&mut self, pair: &Pair<'_>) -> Result<Option<ValidRange>> {
        let Pair { new, stored, .. } = pair;
        let stored_coding = Coding::of(&stored.spec);
        let new_coding = Coding::new(stored.spec.dtype, &pair.new_attributes());
        if stored_coding.valid_range() == new_coding.valid_range() {
            return Ok(None);
        }

        let read_new = |slab: &Region| Ok(new.dense()?.read(slab)?.into_bytes()?.into_owned());
        let shape = &new.variable.spec.shape;
        if new.is_dense() && is_unaffected(&new_coding, stored_coding.valid_range(), shape, read_new)? {
            return Ok(None);
        }

        let wide = widest(stored_coding.valid_range(), new_coding.valid_range());
        let is_harmless = stored.role == Role::Coordinate
            || new.is_dense()
                && is_unaffected(&new_coding, wide, shape, read_new)?
                && is_unaffected(&stored_coding, wide, &stored.spec.shape, |slab| self.tx.read(&stored.name, slab))?;
        if !is_harmless {
            fail!(
                Mismatch,
                "its valid_range, valid_min or valid_max differs from the stored one, and no one range marks the same cells as missing in both"
            );
        }
        Ok(Some(wide))
    }

    /// Makes the ranges of a stored variable true of the new cells too. `grows` says that the new cells are appended.
    ///
    /// With `has_other_units` the ranges are dropped, except a valid range that marks stored cells as missing.
    pub fn unite_ranges(&mut self, pair: &Pair<'_>, has_other_units: bool, grows: bool) -> Result<()> {
        let old = self.tx.spec(&pair.stored.name)?.attributes;
        let own = &pair.new.variable.spec.attributes;
        let mut attributes = old.clone();
        if has_other_units {
            let marks_cells = pair.stored.role != Role::Coordinate && pair.stored.coding().valid_range() != [None; 2];
            attributes.retain(|key, _| !cf::RANGES.contains(&key.as_str()) || marks_cells && key != "actual_range");
        } else if let Some(range) = self.common_valid_range(pair)? {
            state_valid_range(&mut attributes, &Coding::of(&pair.stored.spec), range)?;
        }

        if attributes.get("actual_range").is_some_and(|range| Some(range) != own.get("actual_range")) {
            // An overwrite removes the range: writers of different regions would conflict if each set its own.
            match actual_range(&old, own).filter(|_| grows) {
                Some(range) => range.put(&mut attributes, "actual_range"),
                None => {
                    attributes.remove("actual_range");
                }
            }
        }
        if attributes == old { Ok(()) } else { self.tx.set_attributes(&pair.stored.name, attributes) }
    }
}
