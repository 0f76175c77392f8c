//! Finds points on a labelled axis, or among the cells of a curvilinear grid. A *step* is an index along an axis.

use rstar::RTree;
use rstar::primitives::GeomWithData;

use crate::operators::Between;

/// The labels of an axis in ascending order, each with its step.
struct Sorted {
    labels: Vec<(f64, u64)>,
    /// For longitudes, whether they go round the globe. The first label then comes again at the end.
    is_global: Option<bool>,
}

impl Sorted {
    fn of(labels: &[f64], is_longitude: bool) -> Sorted {
        let mut labels = Vec::from_iter(labels.iter().copied().zip(0..).filter(|(label, _)| label.is_finite()));
        let sort = |labels: &mut Vec<(f64, u64)>| {
            labels.sort_by(|a, b| a.0.total_cmp(&b.0));
            labels.dedup_by_key(|(label, _)| *label);
        };
        sort(&mut labels);
        let Some(&(first, _)) = labels.first().filter(|_| is_longitude) else {
            return Sorted { labels, is_global: None };
        };

        for (label, _) in &mut labels {
            *label = turned(*label, first);
        }
        sort(&mut labels);
        // The widest gap on the circle is outside the grid, unless it is no more than a step.
        let next = |index: usize| labels.get(index + 1).map_or(first + 360.0, |(label, _)| *label);
        let mut gaps = Vec::from_iter((0..labels.len()).map(|index| (next(index) - labels[index].0, index)));
        gaps.sort_by(|a, b| b.0.total_cmp(&a.0));
        let is_global = gaps.get(1).is_some_and(|second| gaps[0].0 < 1.5 * second.0);

        let moved = if is_global { 1 } else { (gaps[0].1 + 1) % labels.len() };
        let again = Vec::from_iter(labels[..moved].iter().map(|&(label, step)| (label + 360.0, step)));
        labels.extend(again);
        labels.drain(..if is_global { 0 } else { moved });
        Sorted { labels, is_global: Some(is_global) }
    }

    fn find(&self, point: f64, interpolates: bool) -> Option<Between> {
        let (&(first, first_step), &(last, last_step)) = self.labels.first().zip(self.labels.last())?;
        let point = if self.is_global.is_some() { turned(point, first) } else { point };
        let above = self.labels.partition_point(|&(label, _)| label <= point);
        match (above.checked_sub(1).map(|below| self.labels[below]), self.labels.get(above)) {
            _ if !point.is_finite() => None,
            (Some((label, step)), _) if label == point => Some(Between::at(step)),
            (Some((low, low_step)), Some(&(high, high_step))) if interpolates => {
                Some(Between { steps: [low_step, high_step], weight: (point - low) / (high - low) })
            }
            // A tie goes to the greater label, as in pandas.
            (Some((low, low_step)), Some(&(high, high_step))) => {
                Some(Between::at(if point - low < high - point { low_step } else { high_step }))
            }
            _ if interpolates => None,
            (None, _) => Some(Between::at(first_step)),
            _ if self.is_global.is_some() && first + 360.0 - point <= point - last => Some(Between::at(first_step)),
            _ => Some(Between::at(last_step)),
        }
    }
}

/// The same longitude in the 360 degrees from `first` on.
fn turned(longitude: f64, first: f64) -> f64 {
    longitude - 360.0 * ((longitude - first) / 360.0).floor()
}

/// Where each point lies among the labels of an axis, which may be in any order.
///
/// With `interpolates`, a point lies between two steps, and nowhere if it is outside. Otherwise it is on the nearest step.
/// NaN lies nowhere.
pub fn on_axis(labels: &[f64], points: &[f64], is_longitude: bool, interpolates: bool) -> Vec<Option<Between>> {
    let sorted = Sorted::of(labels, is_longitude);
    points.iter().map(|&point| sorted.find(point, interpolates)).collect()
}

/// The number of the nearest cell for each point. Both have up to three coordinates. With `on_sphere` those are a latitude
/// and a longitude in degrees, and distances are along great circles.
pub fn nearest_cells(cells: &[Vec<f64>], points: &[Vec<f64>], on_sphere: bool) -> Vec<Option<u64>> {
    let position = |coordinates: &[Vec<f64>], index: usize| {
        let mut own: [f64; 3] = std::array::from_fn(|axis| coordinates.get(axis).map_or(0.0, |values| values[index]));
        if on_sphere {
            let [latitude, longitude, _] = own.map(f64::to_radians);
            own = [latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()];
        }
        own.iter().all(|value| value.is_finite()).then_some(own)
    };

    let known = (0..cells[0].len()).filter_map(|cell| Some(GeomWithData::new(position(cells, cell)?, cell as u64)));
    let tree = RTree::bulk_load(known.collect());
    (0..points[0].len()).map(|point| Some(tree.nearest_neighbor(position(points, point)?)?.data)).collect()
}
