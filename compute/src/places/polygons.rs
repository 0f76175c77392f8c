//! Reads the polygons of a region, and undoes their jumps at the date line.

use geo::{Area, Coord, Geometry, Line, LineString, MultiPolygon, Polygon, Translate};
use geo_traits::to_geo::ToGeoGeometry;
use ndlake_core::{Result, fail};

/// The polygons of one region.
pub struct Shape(pub(super) Vec<Polygon>);

fn polygons_of(geometry: Geometry) -> Result<Vec<Polygon>> {
    Ok(match geometry {
        Geometry::Polygon(polygon) => vec![polygon],
        Geometry::MultiPolygon(MultiPolygon(polygons)) => polygons,
        Geometry::GeometryCollection(collection) => {
            // A collection may also have lines and points, which cover nothing, and its polygons may overlap.
            let polygons = collection.into_iter().flat_map(|part| polygons_of(part).unwrap_or_default());
            let oriented =
                Vec::from_iter(polygons.map(|polygon| geo::Orient::orient(&polygon, geo::orient::Direction::Default)));
            if oriented.len() > 1 { geo::unary_union(&oriented).0 } else { oriented }
        }
        _ => fail!(Invalid, "its geometry is a point or a line, and a region needs polygons"),
    })
}

/// An edge of more degrees than this is taken for a jump across the date line, unless it is the side of a box.
const JUMP: f64 = 270.0;

fn long_edges(ring: &LineString) -> Vec<Line> {
    ring.lines().filter(|edge| edge.dx().abs() > 180.0).collect()
}

fn area(ring: &LineString) -> f64 {
    Polygon::new(ring.clone(), Vec::new()).signed_area()
}

/// Whether the long edges of an outer ring jump across the date line, and do not run the long way, as those of a wide box do.
fn jumps(ring: &LineString) -> Result<bool> {
    let edges = long_edges(ring);
    let Some(first) = edges.first() else { return Ok(false) };
    let is_counterclockwise = area(ring) > 0.0;
    if edges.iter().any(|edge| edge.dx().abs() > JUMP) {
        return Ok(!is_counterclockwise || edges.iter().any(|edge| edge.dy() != 0.0));
    }
    if !is_counterclockwise {
        fail!(
            Invalid,
            "its edge from longitude {} to {} could run either way round the globe; add a point between those",
            first.start.x,
            first.end.x
        );
    }
    Ok(false)
}

/// The ring with its long edges taken the short way. A ring that then goes round a pole is closed through that pole.
fn unwrapped(ring: &LineString) -> LineString {
    let jumps = long_edges(ring);
    if jumps.is_empty() {
        return ring.clone();
    }

    let mut turns = 0.0;
    let mut points = ring.0[..1].to_vec();
    for edge in ring.lines() {
        if edge.dx().abs() > 180.0 {
            turns -= 360.0 * edge.dx().signum();
        }
        points.push(Coord { x: edge.end.x + turns, y: edge.end.y });
    }

    let spans_globe = jumps.iter().all(|edge| edge.dy() == 0.0) && jumps.iter().any(|edge| edge.dx().abs() == 360.0);
    if turns != 0.0 {
        let pole = 90f64.copysign(points.iter().map(|point| point.y).sum());
        points.extend([Coord { x: points[0].x + turns, y: pole }, Coord { x: points[0].x, y: pole }, points[0]]);
    }
    let whole = LineString(points);
    if spans_globe && (turns != 0.0 || area(&whole) == 0.0) { ring.clone() } else { whole }
}

impl Shape {
    fn of(geometry: Geometry) -> Result<Shape> {
        let polygons = polygons_of(geometry)?;
        let mut points = polygons.iter().flat_map(geo::CoordsIter::coords_iter);
        if points.any(|point| !point.x.is_finite() || !point.y.is_finite()) {
            fail!(Invalid, "its geometry has a coordinate that is no finite number");
        }
        Ok(Shape(polygons))
    }

    /// Reads a GeoJSON geometry, feature or collection of features.
    pub fn from_geojson(text: &str) -> Result<Shape> {
        match text.parse::<geojson::GeoJson>().and_then(Geometry::try_from) {
            Ok(geometry) => Shape::of(geometry),
            Err(error) => fail!(Invalid, "its geometry is text, but no GeoJSON: {error}"),
        }
    }

    /// Reads well-known binary (WKB).
    pub fn from_wkb(bytes: &[u8]) -> Result<Shape> {
        match wkb::reader::read_wkb(bytes) {
            Ok(geometry) => geometry.try_to_geometry().map_or(Ok(Shape(Vec::new())), Shape::of),
            Err(error) => fail!(Invalid, "its geometry is bytes, but no WKB: {error}"),
        }
    }

    /// The same region without jumps at the date line, if its coordinates are longitudes and latitudes.
    pub(super) fn on_globe(&self) -> Result<Shape> {
        let mut points = self.0.iter().flat_map(geo::CoordsIter::coords_iter);
        if let Some(Coord { x, y }) = points.find(|point| point.x.abs() > 720.0 || point.y.abs() > 91.0) {
            fail!(Invalid, "its point ({x}, {y}) is no longitude and latitude in degrees, which the grid has");
        }

        let polygon = |polygon: &Polygon| {
            if !jumps(polygon.exterior())? {
                return Ok(polygon.clone());
            }
            let exterior = unwrapped(polygon.exterior());
            let west = exterior.coords().map(|point| point.x).fold(f64::INFINITY, f64::min);
            let hole = |ring: &LineString| {
                let ring = unwrapped(ring);
                let turns = ring.0.first().map_or(0.0, |first| ((first.x - west) / 360.0).floor());
                ring.translate(-360.0 * turns, 0.0)
            };
            Ok(Polygon::new(exterior.clone(), polygon.interiors().iter().map(hole).collect()))
        };
        Ok(Shape(self.0.iter().map(polygon).collect::<Result<_>>()?))
    }
}
