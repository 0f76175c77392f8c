//! A slice of a variable as a small dataset: with its labels, and as a map.

use ndlake_core::{Attributes, Axis, DenseSource, Region, Result, Selection, Slice, split_name};

use crate::cf::{self, Coding};
use crate::group::Group;
use crate::select::described;
use crate::variable::{Role, Variable};

/// The part of `other` that goes with a selection of `variable`.
fn selection_in(other: &Variable, variable: &Variable, selection: &Selection) -> Selection {
    let mut axes = Vec::new();
    let mut kept = Vec::new();
    for (axis, dimension) in other.dimensions.iter().enumerate() {
        let len = other.spec.shape[axis];
        let is_same = |own: &usize| variable.dimensions[*own] == *dimension && variable.spec.shape[*own] == len;
        let own = (0..variable.dimensions.len()).find(is_same).filter(|_| !other.spec.dims.is_empty());
        axes.push(own.map_or_else(|| Axis::range(0..len), |own| selection.axes()[own].clone()));
        kept.push(own.is_none_or(|own| selection.result_axes().contains(&Some(own))));
    }
    Selection::from_axes(axes).keeping(&kept)
}

/// A slice of a variable that describes another one.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Companion {
    /// The part that goes with the other one's.
    pub slice: Slice,
    /// What it is for.
    pub role: Role,
}

/// A slice with all that describes it.
pub struct Part {
    slice: Slice,
    group: Group,
    /// The coordinates, bounds, grid mapping and so on, each cut like the slice.
    pub companions: Vec<Companion>,
}

/// How to turn a slice of two axes, so that north or up is at the top, and east on the right.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Orientation {
    /// Whether the first axis goes across.
    pub is_transposed: bool,
    /// Whether the last step is the top row.
    pub flips_rows: bool,
    /// Whether the last step is the left column.
    pub flips_columns: bool,
}

/// The direction in which the values of a coordinate grow.
#[derive(Clone, Copy, PartialEq)]
enum Direction {
    North,
    East,
    Up,
    Down,
}

fn direction(name: &str, attributes: &Attributes) -> Option<Direction> {
    let said = |key| cf::text(attributes, key).unwrap_or_default().trim().to_lowercase();
    let units = said("units");
    let standard_name = said("standard_name");
    let axis = said("axis");
    let name = name.to_lowercase();
    let is = |letter: &str, cardinal: &str, word: &str, short: &str| {
        axis == letter
            || units.starts_with("degree") && (units.ends_with(cardinal) || units.ends_with(&cardinal[..1]))
            || standard_name.ends_with(word)
            || standard_name == format!("projection_{letter}_coordinate")
            || [letter, word, short, &format!("r{short}")].contains(&&*name)
    };
    match &*said("positive") {
        "up" => Some(Direction::Up),
        "down" => Some(Direction::Down),
        _ if is("y", "north", "latitude", "lat") => Some(Direction::North),
        _ if is("x", "east", "longitude", "lon") => Some(Direction::East),
        _ => ["pa", "hpa", "mbar", "millibar", "millibars"].contains(&&*units).then_some(Direction::Down),
    }
}

impl Part {
    /// Finds the variables that describe a slice, at the version of its tensor.
    pub fn of(slice: &Slice) -> Result<Part> {
        let (snapshot, group) = described(slice.tensor())?;
        let mut companions = Vec::new();
        if let Some(variable) = group.get(slice.tensor().name()) {
            for other in group.describing([variable]).into_iter().filter(|other| other.name != variable.name) {
                let selection = selection_in(other, variable, slice.selection());
                companions.push(Companion { slice: snapshot.tensor(&other.name)?.slice(selection)?, role: other.role });
            }
        }
        Ok(Part { slice: slice.clone(), group, companions })
    }

    fn coding_of(&self, slice: &Slice) -> Coding {
        self.group.get(slice.tensor().name()).map_or_else(|| Coding::of(slice.tensor().spec()), Variable::coding)
    }

    /// How the cells of the slice stand for values.
    pub fn coding(&self) -> Coding {
        self.coding_of(&self.slice)
    }

    /// By how much a companion's labels grow along each axis of the slice, from the middle of one edge to the other's.
    fn growth(&self, companion: &Slice) -> Result<[f64; 2]> {
        let name_of = |slice: &Slice, axis: usize| {
            slice.selection().result_axes()[axis].map(|own| slice.tensor().spec().dim_names()[own].clone())
        };
        let mut growth = [0.0; 2];
        for own in 0..companion.shape().len() {
            let Some(axis) = (0..2).find(|&axis| name_of(&self.slice, axis) == name_of(companion, own)) else {
                continue;
            };
            let shape = companion.shape();
            let mut line = Region { origin: shape.iter().map(|len| len / 2).collect(), extent: vec![1; shape.len()] };
            line.origin[own] = 0;
            line.extent[own] = shape[own];
            let labels = self.coding_of(companion).reals(&companion.read(&line)?.into_bytes()?);
            // Single steps, so that longitudes may wrap around.
            let steps = labels.windows(2).map(|pair| pair[1] - pair[0]).filter(|step| step.is_finite());
            let (rising, falling): (Vec<f64>, Vec<f64>) = steps.partition(|step| *step > 0.0);
            growth[axis] = if rising.len() >= falling.len() { rising } else { falling }.iter().sum();
        }
        Ok(growth)
    }

    /// For a slice of two axes. Without coordinates that say more, the first axis goes down and the second across.
    pub fn orientation(&self) -> Result<Orientation> {
        let mut found = Vec::new();
        for role in [Role::Coordinate, Role::Auxiliary] {
            for Companion { slice, .. } in self.companions.iter().filter(|companion| companion.role == role) {
                let name = split_name(slice.tensor().name()).1;
                let spec = slice.tensor().spec();
                let Some(direction) = direction(name, &spec.attributes).filter(|_| !spec.dtype.is_text()) else {
                    continue;
                };
                let growth = if self.slice.shape().len() == 2 && !slice.shape().contains(&0) {
                    self.growth(slice)?
                } else {
                    [0.0; 2]
                };
                let axis = usize::from(growth[1].abs() > growth[0].abs());
                found.extend((growth[axis] != 0.0).then_some((direction, axis, growth[axis] > 0.0)));
            }
        }
        let vertical = found.iter().find(|(direction, ..)| matches!(direction, Direction::Up | Direction::Down));
        let upwards = vertical.or(found.iter().find(|(direction, ..)| *direction == Direction::North));
        let rows = upwards.map_or(0, |(_, axis, _)| *axis);
        let eastwards = found.iter().find(|(direction, axis, _)| *direction == Direction::East && *axis != rows);
        Ok(Orientation {
            is_transposed: rows == 1,
            flips_rows: upwards.is_some_and(|(direction, _, rises)| *rises != (*direction == Direction::Down)),
            flips_columns: eastwards.is_some_and(|(.., rises)| !rises),
        })
    }
}
