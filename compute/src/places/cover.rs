//! The share of each cell of a rectilinear grid that a region covers.
//!
//! The grid is halved again and again, and the polygons are cut along with it. Cutting at a line is done here, since a
//! general overlay rounds the coordinates and would leave slivers in cells that a polygon only touches.

use std::collections::BTreeMap;

use geo::{Area, BoundingRect, Coord, LineString, Polygon, Translate};
use ndlake_core::{Result, check_interrupt, fail};

use super::polygons::Shape;

/// A share that is closer than this to 0 or 1 is taken for that.
const ROUNDING: f64 = 1e-11;
const EARTH_RADIUS_KM: f64 = 6371.0088;

/// One cell along one axis.
#[derive(Clone, Copy)]
struct Span {
    low: f64,
    high: f64,
    step: u64,
}

/// The cells along one axis, from the lowest on.
pub struct Edges(Vec<Span>);

impl Edges {
    /// Cells that have these pairs of bounds. `are_longitudes` allows a cell to lie across the end of the circle.
    pub fn of_bounds(bounds: &[f64], are_longitudes: bool) -> Result<Edges> {
        let span = |(pair, step): (&[f64], u64)| {
            let (low, high) = (pair[0].min(pair[1]), pair[0].max(pair[1]));
            let wraps = are_longitudes && high - low > 180.0 && high - low < 360.0 && bounds.len() > 4;
            if wraps { Span { low: high, high: low + 360.0, step } } else { Span { low, high, step } }
        };
        if bounds.iter().any(|edge| !edge.is_finite()) {
            fail!(Invalid, "a label or a bound is missing, so its cell has no edges");
        }
        let mut spans = Vec::from_iter(bounds.chunks_exact(2).zip(0..).map(span));
        spans.sort_by(|a, b| a.low.total_cmp(&b.low));
        Ok(Edges(spans))
    }

    /// Cells whose edges lie half-way between these labels.
    pub fn of_labels(labels: &[f64], are_longitudes: bool) -> Result<Edges> {
        let mut labels = labels.to_vec();
        for index in (1..labels.len()).filter(|_| are_longitudes) {
            let jump = labels[index] - labels[index - 1];
            if jump.abs() > 180.0 {
                labels[index] -= 360.0 * (jump / 360.0).round();
            }
        }
        let (&[first, second, ..], &[.., before_last, last]) = (&labels[..], &labels[..]) else {
            fail!(Invalid, "it has a single step and no bounds, so its cell has no edges")
        };
        if !labels.is_sorted_by(|a, b| a < b) && !labels.is_sorted_by(|a, b| a > b) {
            fail!(Invalid, "its labels are not in order, so its cells have no edges");
        }

        let inner = labels.windows(2).map(|pair| pair[0].midpoint(pair[1]));
        let ends = [first - (second - first) / 2.0, last + (last - before_last) / 2.0];
        let edges = Vec::from_iter([ends[0]].into_iter().chain(inner).chain([ends[1]]));
        Edges::of_bounds(&edges.windows(2).flatten().copied().collect::<Vec<_>>(), false)
    }

    /// Ends the cells of latitudes at the poles.
    pub fn within_poles(mut self) -> Edges {
        for span in &mut self.0 {
            [span.low, span.high] = [span.low, span.high].map(|edge| edge.clamp(-90.0, 90.0));
        }
        self
    }
}

/// A cell that a region covers, in whole or in part.
#[derive(Debug, Clone, Copy)]
pub struct Covered {
    /// The cell's steps along `x` and `y`.
    pub steps: [u64; 2],
    /// The covered share of the cell, measured in the plane of the coordinates.
    pub share: f64,
    /// The area of the whole cell: in square kilometres on the globe, and otherwise in the coordinates' units.
    whole_area: f64,
}

impl Covered {
    /// The covered share of the cell's area.
    pub fn area(&self) -> f64 {
        self.share * self.whole_area
    }
}

/// The part of a ring on one side of the line at which the coordinate `axis` is `limit`.
fn cut(ring: &LineString, axis: usize, limit: f64, keeps_above: bool) -> LineString {
    let along = |point: Coord| [point.x, point.y][axis];
    let is_kept = |point: Coord| if keeps_above { along(point) >= limit } else { along(point) <= limit };
    let mut points = Vec::new();
    for edge in ring.lines() {
        if is_kept(edge.start) {
            points.push(edge.start);
        }
        if is_kept(edge.start) != is_kept(edge.end) {
            let crossing = edge.start + edge.delta() * ((limit - along(edge.start)) / along(edge.delta()));
            points.push(if axis == 0 { Coord { x: limit, ..crossing } } else { Coord { y: limit, ..crossing } });
        }
    }
    points.extend(points.first().copied());
    LineString(points)
}

/// The lowest and the highest edge of some cells.
fn extent(spans: &[Span]) -> [f64; 2] {
    [spans.first().map_or(0.0, |span| span.low), spans.iter().map(|span| span.high).fold(f64::NEG_INFINITY, f64::max)]
}

fn clipped(polygon: &Polygon, axis: usize, spans: &[Span]) -> Polygon {
    let [low, high] = extent(spans);
    let ring = |ring: &LineString| cut(&cut(ring, axis, low, true), axis, high, false);
    Polygon::new(
        ring(polygon.exterior()),
        polygon.interiors().iter().map(ring).filter(|hole| !hole.0.is_empty()).collect(),
    )
}

/// Calls `found` with each of `cells` that `polygon` may cover, and the covered area. The polygon lies within those cells.
fn descend(polygon: &Polygon, cells: [&[Span]; 2], found: &mut impl FnMut([Span; 2], f64) -> Result<()>) -> Result<()> {
    if polygon.exterior().0.len() < 4 {
        return Ok(());
    }
    if let [&[x], &[y]] = cells {
        return found([x, y], polygon.unsigned_area());
    }

    let axis = usize::from(cells[1].len() > cells[0].len());
    let halves = cells[axis].split_at(cells[axis].len() / 2);
    for half in [halves.0, halves.1] {
        let mut part = cells;
        part[axis] = half;
        descend(&clipped(polygon, axis, half), part, found)?;
    }
    Ok(())
}

/// The cells between the edges along `x` and `y` that a region covers, sorted by `y` and then `x`. With `on_globe`, those
/// are longitudes and latitudes. It fails beyond `most` cells.
pub fn covered(region: &Shape, edges: &[Edges; 2], on_globe: bool, most: usize) -> Result<Vec<Covered>> {
    let cells = edges.each_ref().map(|edges| &edges.0[..]);
    if cells.iter().any(|spans| spans.is_empty()) {
        return Ok(Vec::new());
    }

    let mut found = BTreeMap::<[u64; 2], Covered>::new();
    let mut add = |[x, y]: [Span; 2], area: f64| {
        let plain = (x.high - x.low) * (y.high - y.low);
        if plain == 0.0 || area / plain <= ROUNDING {
            return Ok(());
        }
        let band = y.high.to_radians().sin() - y.low.to_radians().sin();
        let whole = if on_globe { EARTH_RADIUS_KM.powi(2) * (x.high - x.low).to_radians() * band } else { plain };
        let cell =
            found.entry([y.step, x.step]).or_insert(Covered { steps: [x.step, y.step], share: 0.0, whole_area: whole });
        cell.share += area / plain;
        if cell.share > 1.0 - ROUNDING {
            cell.share = 1.0;
        }
        if found.len() > most {
            fail!(
                Limit,
                "the regions cover more cells than the memory budget holds; raise it, or take fewer at a time"
            );
        }
        Ok(())
    };

    let unwrapped = on_globe.then(|| region.on_globe()).transpose()?;
    let [west, east] = extent(cells[0]);
    for polygon in &unwrapped.as_ref().unwrap_or(region).0 {
        check_interrupt()?;
        let Some(bounds) = polygon.bounding_rect() else { continue };
        let turns = |distance: f64| if on_globe { (distance / 360.0).clamp(-8.0, 8.0) } else { 0.0 };
        for turn in turns(west - bounds.max().x).ceil() as i64..=turns(east - bounds.min().x).floor() as i64 {
            let moved = polygon.translate(360.0 * turn as f64, 0.0);
            descend(&clipped(&clipped(&moved, 0, cells[0]), 1, cells[1]), cells, &mut add)?;
        }
    }
    Ok(found.into_values().collect())
}
