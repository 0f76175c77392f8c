//! `regions(group, table)`: the cells of a group that the polygons of a table cover, with the covered share of each.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Fields};
use ndlake_compute::{Between, Covered, Edges, Places, Shape, Stored, as_written, converted, covered};
use ndlake_core::{Error, Snapshot, fail};
use ndlake_dataset::Role as VariableRole;
use ndlake_dataset::internal::{Direction, direction};

use super::arguments::Arguments;
use super::operand::Caller;
use super::places::{Request, doubles, label_type};
use crate::error::{LakeResult, wrong_query};
use crate::origin::{Origin, Role, direction_on_globe};
use crate::table::LakeTable;

/// The memory that one covered cell takes while the table is made.
const CELL_BYTES: usize = 192;

/// One horizontal dimension of the grid.
struct GridAxis {
    dim: usize,
    name: String,
    coordinate: Stored,
    bounds: Option<Stored>,
}

impl GridAxis {
    /// The dimension that the argument `argument` names, or else the one that points this way.
    fn find(request: &Request, args: &mut Arguments, argument: &str, pointing: Direction) -> LakeResult<GridAxis> {
        let wanted = args.option::<String>(argument)?;
        let is_wanted = |name: &str, coordinate: &Stored| match &wanted {
            Some(wanted) => name == wanted,
            None => direction(name, &coordinate.tensor().spec().attributes) == Some(pointing),
        };
        let labelled = request
            .group
            .dims
            .iter()
            .enumerate()
            .filter_map(|(dim, own)| Some((dim, &own.name, own.coordinate.as_ref()?)));
        let mut numeric = labelled.filter(|(.., coordinate)| coordinate.value_type().is_numeric());
        let Some((dim, name, coordinate)) = numeric.find(|(_, name, coordinate)| is_wanted(name, coordinate)) else {
            fail!(
                Query,
                "{:?} has no dimension whose labels are the polygons' {argument}; name one with {argument} => '...', which a curvilinear grid does not have",
                request.path
            )
        };

        let group = &request.group.group;
        let describing = group.describing(group.get(coordinate.tensor().name()));
        let fits = |shape: &[u64]| shape == [request.group.dims[dim].len, 2];
        let bounds =
            describing.into_iter().find(|other| other.role() == VariableRole::Bounds && fits(&other.spec().shape));
        let bounds = bounds.map(|bounds| request.snapshot.tensor(bounds.name()).map(Stored::values)).transpose()?;
        Ok(GridAxis { dim, name: name.clone(), coordinate: coordinate.clone(), bounds })
    }

    fn edges(&self, are_longitudes: bool) -> LakeResult<Edges> {
        let edges = match &self.bounds {
            Some(bounds) => Edges::of_bounds(&doubles(&as_written(&bounds.read_all()?))?, are_longitudes),
            None => Edges::of_labels(&doubles(&self.coordinate.labels()?)?, are_longitudes),
        };
        edges.map_err(|error| error.about(format_args!("the coordinate {:?}", self.name)))
    }
}

/// The column that has a usual name for polygons, or else the only one of bytes.
fn geometry_column(fields: &Fields) -> LakeResult<usize> {
    let is_named = |name: &str| fields.iter().position(|field| field.name().to_lowercase() == name);
    let binary = Vec::from_iter((0..fields.len()).filter(|&column| fields[column].data_type().is_binary()));
    match (["geometry", "geom", "wkb", "wkb_geometry", "geojson"].into_iter().find_map(is_named), &binary[..]) {
        (Some(column), _) | (None, &[column]) => Ok(column),
        _ => fail!(Query, "the regions need a column called geometry, with GeoJSON or WKB"),
    }
}

/// The region of each row; `None` for NULL.
fn shapes(geometry: &ArrayRef) -> LakeResult<impl Iterator<Item = LakeResult<Option<Shape>>>> {
    let is_text = geometry.data_type().is_string();
    if !is_text && !geometry.data_type().is_binary() && !geometry.data_type().is_null() {
        fail!(Query, "the geometry must be GeoJSON as text or WKB as bytes, and not {}", geometry.data_type());
    }
    let all = converted(geometry, &DataType::LargeBinary)?;
    Ok((0..all.len()).map(move |row| match all.as_binary::<i64>().value(row) {
        [] => Ok(None),
        _ if all.is_null(row) => Ok(None),
        text if is_text => Shape::from_geojson(&String::from_utf8_lossy(text)).map(Some),
        bytes => Shape::from_wkb(bytes).map(Some),
    }))
}

/// The covered cells of all regions, and the row of the region of each.
fn cover(axes: &[GridAxis; 2], geometry: &ArrayRef, most: usize) -> LakeResult<(Vec<Covered>, UInt64Array)> {
    let on_globe =
        axes.iter().map(|axis| direction_on_globe(&axis.coordinate)).eq([Direction::East, Direction::North].map(Some));
    let rows = axes[1].edges(false)?;
    let edges = [axes[0].edges(on_globe)?, if on_globe { rows.within_poles() } else { rows }];

    let mut cells = Vec::new();
    let mut regions = Vec::new();
    for (row, shape) in (0..).zip(shapes(geometry)?) {
        let about = |error: Error| error.about(format_args!("region {} of the table", row + 1));
        if let Some(shape) = shape.map_err(about)? {
            cells.extend(covered(&shape, &edges, on_globe, most - cells.len()).map_err(about)?);
            regions.resize(cells.len(), row);
        }
    }
    Ok((cells, regions.into()))
}

pub(super) fn regions(snapshot: &Snapshot, args: &mut Arguments, caller: &mut dyn Caller) -> LakeResult<LakeTable> {
    let request = Request::of(snapshot, args, "regions", caller)?;
    let axes =
        [GridAxis::find(&request, args, "x", Direction::East)?, GridAxis::find(&request, args, "y", Direction::North)?];
    let replaced = [axes[0].dim, axes[1].dim];
    if replaced[0] == replaced[1] {
        fail!(Query, "x and y must be two dimensions");
    }

    let fields = request.rows.schema().fields().clone();
    let geometry = geometry_column(&fields)?;
    let others = Vec::from_iter((0..fields.len()).filter(|&column| column != geometry));
    // A region's own latitude, say, must not take the name of the cell's.
    let own_names = [&axes[0].name[..], &axes[1].name, "share", "area"];
    let names = ndlake_compute::distinct_names(others.iter().map(|&column| &fields[column].name()[..]), &own_names);

    let mut columns = Vec::new();
    for (&column, name) in others.iter().zip(names) {
        columns.push((fields[column].as_ref().clone().with_name(name), Origin::of(Role::Label)));
    }
    for GridAxis { name, coordinate, .. } in axes.iter().rev() {
        columns.push((Field::new(name, label_type(coordinate), true), Origin::stored(Role::Label, coordinate)));
    }
    columns.extend(["share", "area"].map(|name| (Field::new(name, DataType::Float64, true), Origin::of(Role::Value))));

    let most = snapshot.lake().options().memory_budget / CELL_BYTES;
    let locate = move |table: &RecordBatch| {
        let (cells, rows) = cover(&axes, table.column(geometry), most)?;
        let take =
            |values: &ArrayRef, picks: &UInt64Array| arrow::compute::take(values, picks, None).map_err(wrong_query);
        let mut columns =
            others.iter().map(|&column| take(table.column(column), &rows)).collect::<LakeResult<Vec<_>>>()?;

        let mut along = Vec::new();
        for (number, axis) in axes.iter().enumerate().rev() {
            let steps = UInt64Array::from_iter_values(cells.iter().map(|cell| cell.steps[number]));
            columns.push(take(&axis.coordinate.labels()?, &steps)?);
            along.push((axis.dim, steps.values().iter().map(|&step| Some(Between::at(step))).collect()));
        }
        columns.push(Arc::new(Float64Array::from_iter_values(cells.iter().map(|cell| cell.share))));
        columns.push(Arc::new(Float64Array::from_iter_values(cells.iter().map(Covered::area))));
        Ok(Places { len: cells.len() as u64, along, columns, interpolates: false })
    };
    Ok(request.table(&replaced, columns, false, Box::new(locate)))
}
