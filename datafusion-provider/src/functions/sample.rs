//! `sample(group, points, method)`: a group's values at the points of a table, whose columns name the coordinates.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Fields, Int64Type};
use ndlake_compute::{Between, GroupDim, Places, StepMap, Stored, converted, nearest_cells, on_axis};
use ndlake_core::{Snapshot, fail, split_name};
use ndlake_dataset::internal::Direction;

use super::arguments::Arguments;
use super::operand::Caller;
use super::places::{Request, doubles};
use crate::dialect::as_dates;
use crate::error::LakeResult;
use crate::origin::{OfPoints, Origin, Role, direction_on_globe};
use crate::table::LakeTable;

/// Where each point lies along one dimension; `None` for a point outside.
type Steps = Arc<[Option<Between>]>;

fn short_name(stored: &Stored) -> &str {
    split_name(stored.tensor().name()).1
}

/// The column that has the name of a coordinate: exactly, in another letter case, or as "lat" stands for "latitude".
fn column_named(fields: &Fields, name: &str) -> Option<usize> {
    let usual = |name: &str| match &name.to_lowercase()[..] {
        "latitude" => "lat".to_owned(),
        "longitude" | "long" | "lng" => "lon".to_owned(),
        other => other.to_owned(),
    };
    let spellings: [&dyn Fn(&str) -> String; 3] = [&str::to_owned, &str::to_lowercase, &usual];
    spellings.iter().find_map(|spelt| fields.iter().position(|field| spelt(field.name()) == spelt(name)))
}

/// Times as their distances from `origin`, which doubles hold more exactly than the times themselves.
fn since(times: &ArrayRef, origin: i64) -> LakeResult<Vec<f64>> {
    let ticks = converted(times, &DataType::Int64)?;
    let distance = |tick: Option<i64>| tick.map_or(f64::NAN, |tick| (i128::from(tick) - i128::from(origin)) as f64);
    Ok(ticks.as_primitive::<Int64Type>().iter().map(distance).collect())
}

/// Where points lie along a dimension. Text must equal a label.
fn along_dim(dim: &GroupDim, points: &ArrayRef, interpolates: bool) -> LakeResult<Vec<Option<Between>>> {
    let Some(coordinate) = &dim.coordinate else {
        let indices = Vec::from_iter((0..dim.len).map(|index| index as f64));
        return Ok(on_axis(&indices, &doubles(points)?, false, interpolates));
    };

    let labels = coordinate.read_all()?;
    let own = labels.data_type();
    if own.is_numeric() {
        let (labels, mut points) = (doubles(&labels)?, doubles(points)?);
        // 50.1 means the label that is stored as the float32 next to it.
        let singles = labels.iter().filter(|_| *own == DataType::Float32).map(|&label| (label as f32).to_bits());
        let singles = HashSet::<u32>::from_iter(singles);
        for point in points.iter_mut().filter(|point| singles.contains(&(**point as f32).to_bits())) {
            *point = f64::from(*point as f32);
        }
        return Ok(on_axis(&labels, &points, direction_on_globe(coordinate) == Some(Direction::East), interpolates));
    }

    let coding = coordinate.coding();
    if coding.is_date() && points.data_type().is_numeric() {
        fail!(Mismatch, "its labels are dates, and the points have numbers");
    }
    // Times are compared in microseconds, so that a point keeps its time of day beside labels that are whole days.
    let common = match own {
        DataType::Timestamp(unit, zone) => {
            DataType::Timestamp(*unit.max(&arrow::datatypes::TimeUnit::Microsecond), zone.clone())
        }
        DataType::Date32 | DataType::Date64 => DataType::Timestamp(arrow::datatypes::TimeUnit::Microsecond, None),
        other => other.clone(),
    };
    let points = if coding.is_date() {
        as_dates(points, &common, coding.model_calendar())?
    } else {
        converted(points, &common)?
    };
    let labels = converted(&labels, &common)?;
    if !common.is_temporal() {
        let steps = StepMap::by_labels(&points, &labels)?;
        return Ok((0..points.len() as u64).map(|point| steps.at(point).map(Between::at)).collect());
    }

    let origin = since(&labels, 0)?.first().map_or(0, |&first| first as i64);
    Ok(on_axis(&since(&labels, origin)?, &since(&points, origin)?, false, interpolates))
}

/// The variables that label the cells of a curvilinear or unstructured grid, each with its column among the points.
struct Curvilinear {
    coordinates: Vec<(Stored, usize)>,
    dims: Vec<usize>,
}

impl Curvilinear {
    /// Takes the variables that the points name out of the group. They must have none of the dimensions `named`.
    fn take(
        request: &mut Request,
        column_of: impl Fn(&str) -> Option<usize>,
        named: &[usize],
    ) -> LakeResult<Option<Self>> {
        let group = &mut request.group;
        let is_coordinate = |(stored, dims): &(Stored, Vec<usize>)| {
            let describes = group.group.get(stored.tensor().name()).is_some_and(|variable| variable.describes_others());
            let is_free = !dims.is_empty() && dims.iter().all(|dim| !named.contains(dim));
            is_free && stored.value_type().is_numeric() && (describes || direction_on_globe(stored).is_some())
        };

        let mut found = Vec::new();
        for variable in group.variables.iter().filter(|variable| is_coordinate(variable)) {
            found.extend(column_of(short_name(&variable.0)).map(|column| (variable.clone(), column)));
        }
        // Beside latitudes and longitudes, a column such as the height is just a column.
        if found.iter().any(|((stored, _), _)| direction_on_globe(stored).is_some()) {
            found.retain(|((stored, _), _)| direction_on_globe(stored).is_some());
        }
        let Some(dims) = found.first().map(|((_, dims), _)| dims.clone()) else { return Ok(None) };
        if found.len() > 3 || found.len() < dims.len() || found.iter().any(|((_, own), _)| *own != dims) {
            let names = Vec::from_iter(found.iter().map(|((stored, _), _)| short_name(stored)));
            fail!(
                Query,
                "{names:?} do not say where a cell is; the points need a column for each coordinate of one grid"
            );
        }

        let mut coordinates = Vec::from_iter(found.into_iter().map(|((stored, _), column)| (stored, column)));
        coordinates.sort_by_key(|(stored, _)| direction_on_globe(stored) != Some(Direction::North));
        let is_taken =
            |stored: &Stored| coordinates.iter().any(|(own, _)| own.tensor().name() == stored.tensor().name());
        group.variables.retain(|(stored, _)| !is_taken(stored));
        Ok(Some(Curvilinear { coordinates, dims }))
    }

    /// The step of each point's nearest cell, on each of the grid's dimensions.
    fn locate(&self, points: &RecordBatch) -> LakeResult<Vec<(usize, Steps)>> {
        let cells =
            self.coordinates.iter().map(|(stored, _)| doubles(&stored.read_all()?)).collect::<LakeResult<Vec<_>>>()?;
        let given = self
            .coordinates
            .iter()
            .map(|(_, column)| doubles(points.column(*column)))
            .collect::<LakeResult<Vec<_>>>()?;
        let directions = self.coordinates.iter().map(|(stored, _)| direction_on_globe(stored));
        let found = nearest_cells(&cells, &given, directions.eq([Some(Direction::North), Some(Direction::East)]));

        let shape = self.coordinates[0].0.tensor().shape();
        let along = |(axis, &dim): (usize, &usize)| {
            let stride = ndlake_array::volume(&shape[axis + 1..]);
            (dim, found.iter().map(|cell| cell.map(|cell| Between::at(cell / stride % shape[axis]))).collect())
        };
        Ok(self.dims.iter().enumerate().map(along).collect())
    }
}

pub(super) fn sample(snapshot: &Snapshot, args: &mut Arguments, caller: &mut dyn Caller) -> LakeResult<LakeTable> {
    let mut request = Request::of(snapshot, args, "points", caller)?;
    let interpolates = match args.next("method").map(|name| name.to_lowercase()).as_deref() {
        None | Some("nearest") => false,
        Some("linear") => true,
        Some(other) => fail!(Query, "unknown method {other:?}; use nearest or linear"),
    };

    let fields = request.rows.schema().fields().clone();
    let column_of = |name: &str| column_named(&fields, name);
    let dims = request.group.dims.clone();
    let named = Vec::from_iter(dims.iter().enumerate().filter_map(|(dim, own)| Some((dim, column_of(&own.name)?))));
    let mut replaced = Vec::from_iter(named.iter().map(|(dim, _)| *dim));
    let curvilinear = Curvilinear::take(&mut request, column_of, &replaced)?;
    if curvilinear.is_some() && interpolates {
        fail!(Query, "the grid of {:?} is curvilinear, and takes only the method nearest", request.path);
    }
    replaced.extend(curvilinear.iter().flat_map(|grid| &grid.dims));
    if replaced.is_empty() {
        let [dims, columns] =
            [Vec::from_iter(dims.iter().map(|dim| &dim.name)), fields.iter().map(|field| field.name()).collect()];
        fail!(Query, "none of the columns {columns:?} names a coordinate of {:?}, which has {dims:?}", request.path);
    }

    let on_grid = curvilinear.iter().flat_map(|grid| &grid.coordinates).map(|(_, column)| *column);
    let positions = Vec::from_iter(named.iter().map(|(_, column)| *column).chain(on_grid));
    let mut columns = Vec::new();
    for (column, field) in fields.iter().enumerate() {
        let of_points = if positions.contains(&column) { OfPoints::Position } else { OfPoints::Description };
        columns.push((field.as_ref().clone(), Origin { of_points: Some(of_points), ..Origin::of(Role::Label) }));
    }

    let locate = move |points: &RecordBatch| {
        let mut along = curvilinear.as_ref().map_or(Ok(Vec::new()), |grid| grid.locate(points))?;
        for &(dim, column) in &named {
            let about = |error: ndlake_core::Error| error.about(format_args!("the coordinate {:?}", dims[dim].name));
            along.push((dim, along_dim(&dims[dim], points.column(column), interpolates).map_err(about)?.into()));
        }
        Ok(Places { len: points.num_rows() as u64, along, columns: points.columns().to_vec(), interpolates })
    };
    Ok(request.table(&replaced, columns, interpolates, Box::new(locate)))
}
