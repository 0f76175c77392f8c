//! The labels of one axis, and finding steps by them.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use ndlake_core::{Catalog, DType, Lake, Region, Result, Scalar, fail};

use crate::cf::{Coding, DAY, Value};
use crate::dimension::table_labels;
use crate::group::Group;
use crate::variable::Variable;

/// The memory that one value takes while it is compared or converted.
const VALUE_BYTES: u64 = 128;

/// How many values may be held at once.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Room(u64);

impl Room {
    pub fn of(lake: &Lake) -> Room {
        Room((lake.options().memory_budget as u64 / VALUE_BYTES).max(1 << 20))
    }

    pub fn check(self, count: u64) -> Result<()> {
        if count > self.0 {
            fail!(Limit, "its {count} labels or times must be held at once, which exceeds the memory budget");
        }
        Ok(())
    }

    /// All of a variable that must be held whole, such as a coordinate.
    pub fn whole(self, shape: &[u64]) -> Result<Region> {
        let whole = Region::whole(shape);
        self.check(whole.volume()).map(|()| whole)
    }
}

/// How many values are compared at once where not all must be held.
pub(crate) const SLAB_VALUES: u64 = 1 << 18;

/// Ascending or not, the runs that some steps form.
pub(crate) fn runs(steps: impl IntoIterator<Item = u64>) -> Vec<Range<u64>> {
    let mut runs = Vec::<Range<u64>>::new();
    for step in steps {
        match runs.last_mut().filter(|run| run.end == step) {
            Some(run) => run.end += 1,
            None => runs.push(step..step + 1),
        }
    }
    runs
}

/// Where a label stands among others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Absent,
    At(u64),
    /// It stands there more than once, or is missing, and so names no step.
    Ambiguous,
}

impl Place {
    pub fn step(self) -> Option<u64> {
        if let Place::At(step) = self { Some(step) } else { None }
    }
}

/// The place of each of `wanted` among `known`.
pub(crate) fn places(known: &[Value], wanted: &[Value]) -> Vec<Place> {
    let mut places: HashMap<Value, Place> = wanted.iter().map(|&label| (label, Place::Absent)).collect();
    for (step, label) in (0..).zip(known) {
        if let Some(place) = places.get_mut(label) {
            *place = if *place == Place::Absent { Place::At(step) } else { Place::Ambiguous };
        }
    }
    wanted.iter().map(|label| if *label == Value::Missing { Place::Ambiguous } else { places[label] }).collect()
}

/// For each of the `stored` labels its step among the `new` ones, if those are the same in some order.
pub(crate) fn order_like(stored: &[Value], new: &[Value]) -> Option<Vec<u64>> {
    if stored == new {
        return Some((0..stored.len() as u64).collect());
    }
    let is_each_once = stored.len() == new.len() && places(stored, new).into_iter().all(|place| place.step().is_some());
    places(new, stored).into_iter().map(Place::step).collect::<Option<_>>().filter(|_| is_each_once)
}

/// The decoded labels of an axis.
pub(crate) struct Labels {
    coding: Coding,
    pub values: Vec<Value>,
}

impl Labels {
    /// Those that a variable of one axis holds.
    pub fn held_by(catalog: &mut dyn Catalog, coordinate: &Variable, room: Room) -> Result<Labels> {
        let coding = coordinate.coding();
        let values = coding.values(&catalog.cells(coordinate.name(), &room.whole(&coordinate.spec.shape)?)?)?;
        Ok(Labels { coding, values })
    }

    fn of_texts(texts: &[String]) -> Labels {
        Labels { coding: Coding::plain(DType::String), values: Value::texts(texts) }
    }

    /// Those of the axis's coordinate, or else those that a table has for it.
    pub fn of_axis(
        catalog: &mut dyn Catalog,
        group: &Group,
        (variable, axis): (&Variable, usize),
        room: Room,
    ) -> Result<Option<Labels>> {
        match group.coordinate_of(variable, axis) {
            Some(coordinate) => Labels::held_by(catalog, coordinate, room).map(Some),
            None => Ok(table_labels(&variable.spec, axis).map(|texts| Labels::of_texts(&texts))),
        }
    }

    pub fn are_text(&self) -> bool {
        self.coding.dtype().is_text()
    }

    pub fn can_read(&self, text: &str) -> bool {
        self.coding.parse(text).is_some()
    }

    /// The value that a text names. A number means the label that differs from it only by the way it is stored:
    /// the label 0.1 of a float32 coordinate is the float32 next to it.
    pub fn parse(&self, text: &str) -> Result<Value> {
        let Some(value) = self.coding.parse(text) else { fail!(Invalid, "cannot read {text:?} as one of its labels") };
        let Some(real) = value.number().map(Scalar::to_f64).filter(|_| !self.coding.is_time()) else {
            return Ok(value);
        };
        if self.coding.precision() == 0.0 || !real.is_finite() {
            return Ok(value);
        }
        let distance = |label: &Value| label.number().map_or(f64::INFINITY, |number| (number.to_f64() - real).abs());
        let nearest = self.values.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)));
        // The error of unpacking goes with the offset, and not with the label.
        let magnitudes = self.values.iter().filter(|_| self.coding.is_scaled()).filter_map(|label| label.number());
        let magnitude = magnitudes.fold(real.abs(), |most, number| most.max(number.to_f64().abs()));
        Ok(nearest.filter(|label| distance(label) <= magnitude * self.coding.precision()).copied().unwrap_or(value))
    }

    /// The one label that a text names. A day or a month must have just one, and a time of day means the very instant.
    pub fn find(&self, text: &str) -> Result<Value> {
        let inside: HashSet<&Value> =
            match self.coding.parse_period(text).filter(|period| period.end - period.start >= DAY) {
                Some(period) => HashSet::from_iter(
                    self.values.iter().filter(|label| matches!(label, Value::Whole(nanos) if period.contains(nanos))),
                ),
                None => return self.parse(text),
            };
        if inside.len() > 1 {
            fail!(
                Invalid,
                "{text:?} covers {} of its labels; give each one in full, as in 2025-01-02T00:00",
                inside.len()
            );
        }
        inside.into_iter().next().map_or_else(|| self.parse(text), |label| Ok(*label))
    }

    /// The least and the greatest value that a text covers. They differ for a date, which covers its day or month.
    pub fn parse_span(&self, text: &str) -> Result<(Value, Value)> {
        match self.coding.parse_period(text) {
            Some(period) => Ok((Value::Whole(period.start), Value::Whole(period.end - 1))),
            None => self.parse(text).map(|value| (value, value)),
        }
    }
}
