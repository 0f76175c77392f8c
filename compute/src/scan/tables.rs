//! The tables that scans begin with.

use std::collections::HashSet;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field as ArrowField};
use ndlake_array::volume;
use ndlake_core::{Catalog, Lake, Result, Selection, Snapshot, Tensor, fail, split_name};
use ndlake_dataset::{Group, Role, Variable};

use super::plan::Scan;
use crate::arrays::as_written;
use crate::boxes::Boxes;
use crate::expr::{Expr, Function};
use crate::field::{Field, Operator, Placed, Stored};
use crate::grid::{ChunkRows, Column, Diff, Grid, History, Listing};

/// Names for columns. One that clashes with an earlier one or with `taken` gets its number as a suffix.
pub fn distinct_names<'a>(names: impl IntoIterator<Item = &'a str>, taken: &[&str]) -> Vec<String> {
    let mut used: HashSet<String> = taken.iter().map(|&name| name.to_owned()).collect();
    let distinct = |(number, name): (usize, &str)| {
        let mut candidates = std::iter::successors(Some(name.to_owned()), |name| Some(format!("{name}_{number}")));
        candidates.find(|name| used.insert(name.clone())).unwrap_or_default()
    };
    names.into_iter().enumerate().map(distinct).collect()
}

fn index_fields(tensor: &Tensor, taken: &[&str]) -> Vec<ArrowField> {
    let names = distinct_names(tensor.spec().dim_names().iter().map(String::as_str), taken);
    names.into_iter().map(|name| ArrowField::new(name, DataType::Int64, false)).collect()
}

fn value_field(name: &str, stored: &Stored) -> ArrowField {
    ArrowField::new(name, stored.value_type().clone(), stored.may_be_null())
}

fn indexed(tensor: &Tensor, shape: &[u64]) -> Grid {
    Grid::new(tensor.lake(), shape, (0..shape.len()).map(Column::index).collect())
}

fn cells_of(stored: &Stored) -> Column {
    Column::Cells(Placed::on(Field::new(stored.clone()), 0..stored.shape().len()))
}

/// One of the tables that [`Scan::union`] puts together.
pub struct Member {
    /// A table that begins with its indices, as that of a tensor does.
    pub scan: Scan,
    /// For each further column of the union, its one value in these rows.
    pub labels: Vec<ArrayRef>,
}

impl Scan {
    /// The cells of a tensor in some boxes: an index for each dimension, and `value`.
    /// A dense tensor has a row for each, and a sparse one for those that are set.
    pub fn of_tensor(stored: Stored, boxes: Boxes) -> Scan {
        let tensor = stored.tensor();
        let mut fields = index_fields(tensor, &["value"]);
        fields.push(value_field("value", &stored));
        let mut grid = Grid { boxes, ..indexed(tensor, tensor.shape()) };
        if tensor.spec().is_dense() {
            grid.push(cells_of(&stored));
        } else {
            grid.push(Column::Listed(0, stored.data_type()));
            grid.listing = Listing::Set(stored);
        }
        Scan::new(vec![grid], fields)
    }

    /// The cells of some states of a tensor: `version`, an index for each dimension, and `value`.
    /// The states have one rank and one type of values. `shape` holds them all.
    pub fn of_history(states: &[Stored], shape: &[u64], boxes: &Boxes) -> Result<Scan> {
        let Some(newest) = states.last() else { fail!(Invalid, "a history needs a state") };
        let mut fields = vec![ArrowField::new("version", DataType::Int64, false)];
        fields.extend(index_fields(newest.tensor(), &["version", "value"]));
        fields.push(value_field("value", newest).with_nullable(states.iter().any(Stored::may_be_null)));
        let are_alike = |a: &Stored, b: &Stored| {
            a.tensor().shares_rows_with(b.tensor())
                && a.coding().reads_like(b.coding())
                && a.tensor().spec().is_dense() == b.tensor().spec().is_dense()
        };
        let grid = |states: &[Stored]| {
            let mut grid = Grid {
                boxes: boxes.clone(),
                listing: Listing::History(History(states.to_vec())),
                ..indexed(newest.tensor(), shape)
            };
            grid.columns.insert(0, Column::Listed(1, DataType::Int64));
            grid.push(Column::Listed(0, newest.data_type()));
            grid
        };
        Ok(Scan::new(states.chunk_by(are_alike).map(grid).collect(), fields))
    }

    /// The cells whose values differ between two states of a tensor: an index for each dimension, `old` and `new`.
    /// The states have one type of values.
    pub fn of_diff(old: Stored, new: Stored) -> Result<Scan> {
        let [before, after] = [old.tensor(), new.tensor()];
        let mut fields = index_fields(after, &["old", "new"]);
        let rank = fields.len();
        fields.extend([value_field("old", &old), value_field("new", &new)]);
        let is_recoded = !old.coding().reads_like(new.coding());
        let has_one_shape = before.shape() == after.shape();
        if is_recoded && !has_one_shape {
            fail!(
                Invalid,
                "{:?} has another shape and another dtype or packing in these versions, so its cells cannot be compared",
                after.name()
            );
        }
        // If most chunks have changed, comparing whole arrays is quicker than listing the cells that differ.
        let are_dense = has_one_shape && !before.spec().layout.is_sparse() && !after.spec().layout.is_sparse();
        let compares_all =
            is_recoded || are_dense && before.changed_chunks(after)?.is_none_or(|count| 2 * count > after.grid_size());
        let hull = Vec::from_iter(
            (0..rank).map(|axis| after.shape()[axis].max(before.shape().get(axis).copied().unwrap_or(0))),
        );
        let mut grid = indexed(after, &hull);
        if compares_all {
            grid.columns.extend([cells_of(&old), cells_of(&new)]);
        } else {
            grid.columns.extend([Column::Listed(0, old.data_type()), Column::Listed(1, new.data_type())]);
            grid.listing = Listing::Diff(Box::new(Diff { old, new }));
        }
        grid.filter(&Function::Differs.of([Expr::Column(rank), Expr::Column(rank + 1)]));
        Ok(Scan::new(vec![grid], fields))
    }

    /// A row for each chunk that some boxes touch: `origin`, `extent`, `count`, its stored `cells`, and their
    /// `coordinates` if it is sparse.
    pub fn of_chunks(tensor: Tensor, boxes: Boxes) -> Scan {
        let rows = ChunkRows { tensor, boxes };
        let fields = rows.fields();
        let columns = fields
            .iter()
            .enumerate()
            .map(|(number, field)| Column::Listed(number, field.data_type().clone()))
            .collect();
        let grid = Grid::new(rows.tensor.lake(), &[], columns);
        Scan::new(vec![Grid { listing: Listing::Chunks(rows), ..grid }], fields)
    }

    /// The rows of several tables. Its columns are `fields`: `rank` indices, the members' other columns, and their labels.
    /// An index that a member lacks is NULL.
    pub fn union(lake: &Lake, members: Vec<Member>, rank: usize, fields: Vec<ArrowField>) -> Scan {
        let mut grids = Vec::new();
        for Member { scan, labels } in members {
            for mut grid in scan.grids {
                let own_rank = grid.shape.len();
                let padding = rank.saturating_sub(own_rank);
                grid.columns.splice(own_rank..own_rank, vec![Column::null(&DataType::Int64); padding]);
                grid.columns.extend(labels.iter().cloned().map(Column::Constant));
                let moved = |column| Expr::Column(if column < own_rank { column } else { column + padding });
                grid.filters = grid.filters.iter().map(|filter| filter.substituted(&moved)).collect();
                grids.push(grid);
            }
        }
        if grids.is_empty() {
            grids.push(Grid::new(lake, &[0], fields.iter().map(|field| Column::null(field.data_type())).collect()));
        }
        Scan::new(grids, fields)
    }
}

/// A group as one table: a column for each dimension, with its labels if it has any, and one for each variable.
#[derive(Clone)]
#[non_exhaustive]
pub struct GroupTable {
    /// Its rows are all combinations of the dimensions. [`Scan::without_axes`] drops those that a query does not need.
    pub scan: Scan,
    /// For each dimension, its coordinate.
    pub coordinates: Vec<Option<Stored>>,
    /// Each variable, with the dimension of each of its axes. The first is the largest.
    pub variables: Vec<(Stored, Vec<usize>)>,
    /// For each variable, whether it only describes the others.
    pub are_describing: Vec<bool>,
}

impl Stored {
    /// The labels of a coordinate, [as they were written](as_written).
    pub fn labels(&self) -> Result<ArrayRef> {
        self.read(&Selection::all(self.shape())).map(|values| as_written(&values))
    }
}

/// A dimension of a group's table. A name can stand for several lengths, and a variable can have it several times.
struct GroupDim {
    name: String,
    len: u64,
    coordinate: Option<Stored>,
}

impl GroupDim {
    fn of(snapshot: &Snapshot, group: &Group, variable: &Variable, axis: usize) -> Result<GroupDim> {
        let name = variable.spec().dim_names().swap_remove(axis);
        let len = variable.spec().shape[axis];
        let Some(coordinate) = group.coordinate_of(variable, axis) else {
            return Ok(GroupDim { name, len, coordinate: None });
        };
        if coordinate.spec().shape != [len] {
            let shape = &coordinate.spec().shape;
            fail!(
                Invalid,
                "the coordinate {name:?} has shape {shape:?}, but {:?} has {len} steps along it",
                variable.name()
            );
        }
        Ok(GroupDim { name, len, coordinate: Some(Stored::variable(snapshot.tensor(coordinate.name())?, coordinate)) })
    }
}

impl GroupTable {
    /// The table of the group at `path`, with the variables that are `chosen`, or else all.
    ///
    /// Bounds and their like have a dimension that no data has. One is a column only if it is chosen or `is_wanted`.
    pub fn open(
        snapshot: &Snapshot,
        path: &str,
        chosen: Option<&[String]>,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<GroupTable> {
        let mut tensors = snapshot.tensors_within(path)?;
        tensors.retain(|(name, _)| split_name(name).0 == path);
        let group = Group::of(snapshot, tensors)?;
        let is_dimension = |variable: &Variable| {
            variable.role() == Role::Coordinate && variable.spec().dims == [variable.short_name()]
        };
        let mut variables =
            Vec::from_iter(group.variables().filter(|variable| variable.group() == path && !is_dimension(variable)));
        if let Some(name) =
            chosen.into_iter().flatten().find(|&name| variables.iter().all(|variable| variable.short_name() != name))
        {
            fail!(Invalid, "the group {path:?} has no variable {name:?}");
        }
        variables
            .retain(|variable| chosen.is_none_or(|chosen| chosen.iter().any(|name| name == variable.short_name())));
        if variables.is_empty() {
            fail!(Invalid, "the group {path:?} has no variables");
        }
        let describes = |variable: &Variable| chosen.is_none() && variable.describes_others();
        variables.sort_by_key(|variable| {
            let spec = variable.spec();
            std::cmp::Reverse((!describes(variable), spec.shape.len(), volume(&spec.shape), !spec.dtype.is_text()))
        });

        let mut dims: Vec<GroupDim> = Vec::new();
        let mut table = Vec::new();
        let mut are_describing = Vec::new();
        for variable in variables {
            let known = dims.len();
            let mut axes = Vec::new();
            for (axis, (name, &len)) in variable.spec().dim_names().iter().zip(&variable.spec().shape).enumerate() {
                let is_it =
                    |number: &usize| dims[*number].name == *name && dims[*number].len == len && !axes.contains(number);
                let number = (0..dims.len()).find(is_it).unwrap_or(dims.len());
                if number == dims.len() {
                    dims.push(GroupDim::of(snapshot, &group, variable, axis)?);
                }
                axes.push(number);
            }
            if dims.len() > known && !table.is_empty() && describes(variable) && !is_wanted(variable.short_name()) {
                dims.truncate(known);
                continue;
            }
            table.push((Stored::variable(snapshot.tensor(variable.name())?, variable), axes));
            are_describing.push(variable.describes_others());
        }
        let scan = GroupTable::scan_of(snapshot.lake(), &dims, &table)?;
        Ok(GroupTable {
            scan,
            coordinates: dims.into_iter().map(|dim| dim.coordinate).collect(),
            variables: table,
            are_describing,
        })
    }

    fn scan_of(lake: &Lake, dims: &[GroupDim], variables: &[(Stored, Vec<usize>)]) -> Result<Scan> {
        let own_names = Vec::from_iter(variables.iter().map(|(stored, _)| split_name(stored.tensor().name()).1));
        let names = distinct_names(dims.iter().map(|dim| &dim.name[..]), &own_names)
            .into_iter()
            .chain(own_names.iter().map(|&name| name.to_owned()));
        let mut columns = Vec::new();
        for (axis, dim) in dims.iter().enumerate() {
            let labels = dim.coordinate.as_ref().map(Stored::labels).transpose()?;
            columns.push(labels.map_or(Column::index(axis), |values| Column::Labels { axis, values }));
        }
        columns.extend(
            variables
                .iter()
                .map(|(stored, axes)| Column::Cells(Placed::on(Field::new(stored.clone()), axes.iter().copied()))),
        );
        let fields =
            names.zip(&columns).map(|(name, column)| ArrowField::new(name, column.data_type(), true)).collect();
        Ok(Scan::new(vec![Grid::new(lake, &Vec::from_iter(dims.iter().map(|dim| dim.len)), columns)], fields))
    }
}
