//! A slice of a variable together with the matching slices of the variables that describe it, and how to turn such a
//! slice to draw it as a map.

use ndlake_core::{Axis, DenseSource, Region, Result, Selection, Slice, split_name};

use crate::cf::Coding;
use crate::direction::{Direction, direction};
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

/// A slice of a variable that describes the variable of a [`Part`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Companion {
    /// The cells that go with the part's slice.
    pub slice: Slice,
    /// What the describing variable is for.
    pub role: Role,
}

/// A slice, with the variables that describe it.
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

/// How the labels of a companion run across a slice of two axes.
struct Trend {
    direction: Direction,
    /// The axis of the slice along which the labels change most.
    axis: usize,
    /// Whether the labels grow along that axis.
    rises: bool,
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

    /// By how much a companion's labels grow along each of the slice's two axes, measured on a line through the middle.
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

            // Only the steps in the prevailing direction are summed, so that longitudes may wrap around.
            let steps = labels.windows(2).map(|pair| pair[1] - pair[0]).filter(|step| step.is_finite());
            let (rising, falling): (Vec<f64>, Vec<f64>) = steps.partition(|step| *step > 0.0);
            let prevailing = if rising.len() >= falling.len() { rising } else { falling };
            growth[axis] = prevailing.iter().sum();
        }
        Ok(growth)
    }

    /// The trend of a companion; `None` if its direction is unknown, or its labels do not change across the slice.
    fn trend(&self, companion: &Slice) -> Result<Option<Trend>> {
        let name = split_name(companion.tensor().name()).1;
        let spec = companion.tensor().spec();
        let Some(direction) = direction(name, &spec.attributes) else { return Ok(None) };
        if spec.dtype.is_text() || self.slice.shape().len() != 2 || companion.shape().contains(&0) {
            return Ok(None);
        }

        let growth = self.growth(companion)?;
        let axis = usize::from(growth[1].abs() > growth[0].abs());
        Ok((growth[axis] != 0.0).then_some(Trend { direction, axis, rises: growth[axis] > 0.0 }))
    }

    /// How to turn a slice of two axes. Unless coordinates say more, the first axis goes down and the second across.
    pub fn orientation(&self) -> Result<Orientation> {
        let mut trends = Vec::new();
        for role in [Role::Coordinate, Role::Auxiliary] {
            for companion in self.companions.iter().filter(|companion| companion.role == role) {
                if let Some(trend) = self.trend(&companion.slice)? {
                    trends.push(trend);
                }
            }
        }

        let vertical = trends.iter().find(|trend| matches!(trend.direction, Direction::Up | Direction::Down));
        let upwards = vertical.or(trends.iter().find(|trend| trend.direction == Direction::North));
        let rows = upwards.map_or(0, |trend| trend.axis);
        let eastwards = trends.iter().find(|trend| trend.direction == Direction::East && trend.axis != rows);
        Ok(Orientation {
            is_transposed: rows == 1,
            flips_rows: upwards.is_some_and(|trend| trend.rises != (trend.direction == Direction::Down)),
            flips_columns: eastwards.is_some_and(|trend| !trend.rises),
        })
    }
}
