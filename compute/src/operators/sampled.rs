//! The values of a field at a list of places, which lie on its steps (indices) or between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array};
use arrow::datatypes::{DataType, Float64Type};
use ndlake_array::{c_strides, volume};
use ndlake_core::{Axis, Region, Result, Selection};
use ndlake_runtime::parallel;
use serde::{Deserialize, Serialize};

use crate::arrays::{joined, numbers, taken};
use crate::boxes::{Ranges, steps_of};
use crate::context::{Context, UNIT_CELLS};
use crate::field::{Field, Held, Input, Operator, Reach, Uses};

/// Where a place lies along one axis.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Between {
    /// The two steps around the place.
    pub steps: [u64; 2],
    /// The weight of the second step. It is 0 if the place is on the first.
    pub weight: f64,
}

impl Between {
    /// The place of one step.
    pub fn at(step: u64) -> Between {
        Between { steps: [step; 2], weight: 0.0 }
    }

    fn nearest(self) -> u64 {
        self.steps[usize::from(self.weight >= 0.5)]
    }
}

/// An axis of the input, with where each place lies along it; `None` for a place outside.
pub(crate) type PlacesAlong = (usize, Arc<[Option<Between>]>);

/// The input with some axes replaced by one, which comes last and runs over the places.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sampled {
    input: Field,
    places: Vec<PlacesAlong>,
    /// Whether a value is the weighted sum of the cells around a place. Otherwise it is the nearest cell.
    interpolates: bool,
    /// The axes of the input that stay.
    kept: Vec<usize>,
    shape: Vec<u64>,
}

/// One cell around a place, in the replaced axes.
struct Corner {
    steps: Vec<u64>,
    weight: f64,
}

/// The corners that lie in one chunk of the input.
struct Neighbourhood {
    corners: Vec<usize>,
    bounds: Region,
}

impl Sampled {
    /// `places` has at least one axis, and the same number of places on each.
    pub fn field(input: Field, places: Vec<PlacesAlong>, interpolates: bool) -> Field {
        let kept = Vec::from_iter((0..input.shape().len()).filter(|axis| places.iter().all(|(own, _)| own != axis)));
        let shape = kept.iter().map(|&axis| input.shape()[axis]).chain([places[0].1.len() as u64]).collect();
        let interpolates = interpolates && input.data_type().is_numeric();
        Field::new(Sampled { input, places, interpolates, kept, shape })
    }

    /// The cells from which a place gets its value. There are none if it lies outside.
    fn corners(&self, place: u64) -> Vec<Corner> {
        let mut corners = vec![Corner { steps: Vec::new(), weight: 1.0 }];
        for (_, places) in &self.places {
            let sides = match places[place as usize] {
                None => Vec::new(),
                Some(between) if self.interpolates && between.weight > 0.0 => {
                    vec![(between.steps[0], 1.0 - between.weight), (between.steps[1], between.weight)]
                }
                Some(between) => vec![(between.nearest(), 1.0)],
            };
            let longer = |corner: &Corner, &(step, weight): &(u64, f64)| Corner {
                steps: [&corner.steps[..], &[step]].concat(),
                weight: corner.weight * weight,
            };
            corners = corners.iter().flat_map(|corner| sides.iter().map(move |side| longer(corner, side))).collect();
        }
        corners
    }

    fn neighbourhoods(&self, corners: &[Corner]) -> Vec<Neighbourhood> {
        let chunks = self.input.chunks();
        let mut by_chunk = BTreeMap::<Vec<u64>, Neighbourhood>::new();
        for (number, corner) in corners.iter().enumerate() {
            let chunk = self.places.iter().zip(&corner.steps).map(|((axis, _), step)| step / chunks[*axis]).collect();
            let cell = Region { origin: corner.steps.clone(), extent: vec![1; corner.steps.len()] };
            let own =
                by_chunk.entry(chunk).or_insert_with(|| Neighbourhood { corners: Vec::new(), bounds: cell.clone() });
            own.corners.push(number);
            own.bounds = own.bounds.hull(&cell);
        }
        by_chunk.into_values().collect()
    }

    /// The cells at the corners of one neighbourhood, for each combination of the steps `others` of the axes that stay.
    fn gather(&self, others: &Selection, near: &Neighbourhood, corners: &[Corner]) -> Result<ArrayRef> {
        let mut axes = vec![Axis::range(0..0); self.input.shape().len()];
        for (&axis, steps) in self.kept.iter().zip(others.axes()) {
            axes[axis] = steps.clone();
        }
        for (number, (axis, _)) in self.places.iter().enumerate() {
            axes[*axis] = Axis::range(near.bounds.origin[number]..near.bounds.end(number));
        }
        let selection = Selection::from_axes(axes);
        let strides = c_strides(&selection.counts(), 1);

        let offset = |&corner: &usize| -> u64 {
            let along = self.places.iter().zip(&corners[corner].steps).zip(&near.bounds.origin);
            along.map(|(((axis, _), step), first)| (step - first) * strides[*axis] as u64).sum()
        };
        let offsets = Vec::from_iter(near.corners.iter().map(offset));
        let steps = self
            .kept
            .iter()
            .zip(others.counts())
            .map(|(&axis, count)| Vec::from_iter((0..count).map(|at| at * strides[axis] as u64)));
        let starts = sums_of(steps);
        taken(
            &self.input.read(&selection)?,
            starts.iter().flat_map(|start| offsets.iter().map(move |offset| Some(start + offset))),
        )
    }

    /// The cell of each corner, for each combination of the steps `others`.
    fn cells(&self, others: &Selection, corners: &[Corner]) -> Result<ArrayRef> {
        let chunks = self.input.chunks();
        let chunks = Vec::from_iter(self.kept.iter().map(|&axis| chunks[axis]));
        let neighbourhoods = self.neighbourhoods(corners);
        let slabs = |near: &Neighbourhood| others.slabs(&chunks, 4 * UNIT_CELLS / near.bounds.volume());
        let jobs = Vec::from_iter(neighbourhoods.iter().flat_map(|near| slabs(near).map(move |slab| (near, slab))));
        let parts = parallel::map(jobs.len(), |job| self.gather(&others.within(&jobs[job].1), jobs[job].0, corners))?;

        let strides = c_strides(&others.counts(), corners.len());
        let mut sources = vec![None; others.volume() as usize * corners.len()];
        let mut source = 0..;
        for (near, slab) in &jobs {
            let positions = |(axis, steps): (usize, &Axis)| {
                let inside = steps.within(slab.origin[axis]..slab.end(axis));
                Vec::from_iter(
                    inside.flat_map(|(first, run)| first..first + run.count).map(|at| at * strides[axis] as u64),
                )
            };
            for start in sums_of(others.axes().iter().enumerate().map(positions)) {
                for &corner in &near.corners {
                    sources[start as usize + corner] = source.next();
                }
            }
        }
        taken(&joined(&parts, &self.input.data_type())?, sources)
    }

    fn input(&self) -> Input {
        let mut axes = vec![Uses::Fixed(Vec::new()); self.input.shape().len()];
        for (outer, &axis) in self.kept.iter().enumerate() {
            axes[axis] = Uses::same(outer);
        }
        for (axis, places) in &self.places {
            let used = |place: &Option<Between>| {
                place.iter().flat_map(|between| between.steps).map(|step| step..step + 1).collect()
            };
            axes[*axis] = Uses::Listed { axis: self.kept.len(), steps: places.iter().map(used).collect() };
        }
        Input { field: self.input.clone(), axes }
    }
}

/// Each sum of one number from each list, in C order.
fn sums_of(lists: impl Iterator<Item = Vec<u64>>) -> Vec<u64> {
    lists.fold(vec![0], |sums, list| sums.iter().flat_map(|sum| list.iter().map(move |number| sum + number)).collect())
}

impl Operator for Sampled {
    fn name(&self) -> String {
        format!("places in {}", self.input.name())
    }

    fn shape(&self) -> &[u64] {
        &self.shape
    }

    fn data_type(&self) -> DataType {
        if self.interpolates { DataType::Float64 } else { self.input.data_type() }
    }

    /// All places are read together, so that no chunk is decoded twice. The input's chunks are shortened to keep that small.
    fn chunks(&self) -> Vec<u64> {
        let places = self.shape[self.kept.len()].clamp(1, 4 * UNIT_CELLS);
        let own = self.input.chunks();
        let mut chunks = Vec::from_iter(self.kept.iter().map(|&axis| own[axis].min(self.input.shape()[axis].max(1))));
        while volume(&chunks).saturating_mul(places) > 8 * UNIT_CELLS
            && let Some(longest) = chunks.iter_mut().max()
        {
            *longest = longest.div_ceil(2);
        }
        [chunks, vec![places]].concat()
    }

    fn cell_bytes(&self) -> u64 {
        self.input.cell_bytes()
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        Ok(Field::new(Sampled { input: self.input.prepared(context)?, ..self.clone() }))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        if selection.volume() == 0 {
            return Ok(arrow::array::new_empty_array(&self.data_type()));
        }
        let (others, places) = selection.axes().split_at(self.kept.len());
        let mut corners = Vec::new();
        let mut of_places = Vec::new();
        for place in steps_of(&places[0]) {
            let first = corners.len();
            corners.extend(self.corners(place));
            of_places.push(first..corners.len());
        }

        let others = Selection::from_axes(others.to_vec());
        let cells = self.cells(&others, &corners)?;
        let starts = (0..others.volume() as usize).map(|row| row * corners.len());
        let each = starts.flat_map(|start| of_places.iter().map(move |own| (start, own)));
        if !self.interpolates {
            return taken(&cells, each.map(|(start, own)| (!own.is_empty()).then_some((start + own.start) as u64)));
        }

        let cells = numbers::<Float64Type>(&cells)?;
        let term = |start: usize, corner: usize| {
            cells.is_valid(start + corner).then(|| cells.value(start + corner) * corners[corner].weight)
        };
        let sums =
            each.map(|(start, own)| own.clone().map(|corner| term(start, corner)).reduce(|a, b| Some(a? + b?))?);
        Ok(Arc::new(Float64Array::from_iter(sums)))
    }

    fn reach(&self) -> Option<Reach> {
        let weights = |(_, places): &PlacesAlong| {
            let weights = Float64Array::from_iter(places.iter().map(|place| place.map(|between| between.weight)));
            let field = Held::whole("weights", &[places.len() as u64], Arc::new(weights));
            Input { field, axes: vec![Uses::same(self.kept.len())] }
        };
        Some(Reach::new(&self.interpolates, self.places.iter().map(weights).chain([self.input()]).collect()))
    }

    fn narrowed(&self, wanted: &[Ranges]) -> Option<Field> {
        Some(Field::new(Sampled { input: self.input().narrowed(wanted), ..self.clone() }))
    }
}
