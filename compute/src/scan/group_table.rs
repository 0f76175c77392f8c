//! A group of variables as one table, with a row for each combination of the steps of its dimensions.

use arrow::array::ArrayRef;
use arrow::datatypes::Field as ArrowField;
use ndlake_array::volume;
use ndlake_core::{Catalog, Error, Lake, Result, Selection, Snapshot, fail, split_name};
use ndlake_dataset::{Group, Role, Variable};

use super::plan::Scan;
use super::tables::distinct_names;
use crate::arrays::as_written;
use crate::field::{Field, Operator, Placed, Stored};
use crate::grid::{Column, Grid};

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
    /// For each variable, whether it only describes the others, as bounds do.
    pub are_describing: Vec<bool>,
}

impl Stored {
    /// All values, in C order.
    pub fn read_all(&self) -> Result<ArrayRef> {
        self.read(&Selection::all(self.shape()))
    }

    /// The labels of a coordinate, [as they were written](as_written).
    pub fn labels(&self) -> Result<ArrayRef> {
        self.read_all().map(|values| as_written(&values))
    }
}

/// A dimension of a group's table. Several can have one name: if the name is used with different lengths, or for
/// several axes of one variable.
#[derive(Clone)]
#[non_exhaustive]
pub struct GroupDim {
    /// The name of the axes that are this dimension.
    pub name: String,
    /// The number of its steps.
    pub len: u64,
    /// The variable that has its labels.
    pub coordinate: Option<Stored>,
}

/// The columns of a group's table. Finding them reads no cells.
#[derive(Clone)]
#[non_exhaustive]
pub struct GroupColumns {
    /// The dimensions, beginning with those of the first variable.
    pub dims: Vec<GroupDim>,
    /// Each variable, with the dimension of each of its axes. The first is the largest.
    pub variables: Vec<(Stored, Vec<usize>)>,
    /// These variables, and all that describe them.
    pub group: Group,
    are_describing: Vec<bool>,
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

/// The variables of the group at `path` that are `chosen`, or else all, without the coordinates of its dimensions.
fn chosen_variables<'a>(group: &'a Group, path: &str, chosen: Option<&[String]>) -> Result<Vec<&'a Variable>> {
    let is_dimension =
        |variable: &Variable| variable.role() == Role::Coordinate && variable.spec().dims == [variable.short_name()];
    let mut variables =
        Vec::from_iter(group.variables().filter(|variable| variable.group() == path && !is_dimension(variable)));

    if let Some(chosen) = chosen {
        for name in chosen {
            if variables.iter().all(|variable| variable.short_name() != name) {
                fail!(Invalid, "the group {path:?} has no variable {name:?}");
            }
        }
        variables.retain(|variable| chosen.iter().any(|name| name == variable.short_name()));
    }
    if variables.is_empty() {
        fail!(Invalid, "the group {path:?} has no variables");
    }
    Ok(variables)
}

/// The error for a `path` that has no tensor directly in it, with a hint at what may have been meant.
fn no_variables(snapshot: &Snapshot, path: &str) -> Result<Error> {
    let advice = match snapshot.find(path)? {
        Some(_) => format!("; it is a tensor, whose table is {path:?}"),
        None => snapshot.hint_for(path).map(|hint| format!("; {hint}")).unwrap_or_default(),
    };
    Ok(Error::Query(format!("the group {path:?} has no variables{advice}")))
}

impl GroupColumns {
    /// The columns of one tensor with the labels of its dimensions.
    pub fn of_tensor(snapshot: &Snapshot, name: &str) -> Result<GroupColumns> {
        let tensor = snapshot.tensor(name)?;
        let group = Group::of(snapshot, vec![(name.to_owned(), tensor.spec().clone())])?;
        let Some(variable) = group.get(name) else { return Err(snapshot.unknown_tensor(name)) };
        let axes = Vec::from_iter(0..tensor.shape().len());
        let dims = axes.iter().map(|&axis| GroupDim::of(snapshot, &group, variable, axis)).collect::<Result<_>>()?;
        Ok(GroupColumns { dims, variables: vec![(Stored::values(tensor), axes)], group, are_describing: vec![false] })
    }

    /// The columns of the group at `path`, with the variables that are `chosen`, or else all.
    ///
    /// A describing variable, such as bounds, may have a dimension that no data has. That dimension would multiply
    /// the rows, so the variable is a column only if it is chosen or `is_wanted` accepts its name.
    pub fn of_group(
        snapshot: &Snapshot,
        path: &str,
        chosen: Option<&[String]>,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<GroupColumns> {
        let mut tensors = snapshot.tensors_within(path)?;
        tensors.retain(|(name, _)| split_name(name).0 == path);
        if tensors.is_empty() {
            return Err(no_variables(snapshot, path)?);
        }
        let group = Group::of(snapshot, tensors)?;
        let describes = |variable: &Variable| chosen.is_none() && variable.describes_others();
        let mut variables = chosen_variables(&group, path, chosen)?;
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
                let is_same_dim =
                    |number: &usize| dims[*number].name == *name && dims[*number].len == len && !axes.contains(number);
                let number = (0..dims.len()).find(is_same_dim).unwrap_or(dims.len());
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
        Ok(GroupColumns { dims, variables: table, group, are_describing })
    }
}

impl GroupTable {
    /// The table of the group at `path`, with the columns that [`GroupColumns::of_group`] finds.
    pub fn open(
        snapshot: &Snapshot,
        path: &str,
        chosen: Option<&[String]>,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<GroupTable> {
        let GroupColumns { dims, variables, are_describing, .. } =
            GroupColumns::of_group(snapshot, path, chosen, is_wanted)?;
        let scan = GroupTable::scan_of(snapshot.lake(), &dims, &variables)?;
        let coordinates = dims.into_iter().map(|dim| dim.coordinate).collect();
        Ok(GroupTable { scan, coordinates, variables, are_describing })
    }

    fn scan_of(lake: &Lake, dims: &[GroupDim], variables: &[(Stored, Vec<usize>)]) -> Result<Scan> {
        let variable_names = Vec::from_iter(variables.iter().map(|(stored, _)| split_name(stored.tensor().name()).1));
        let names = distinct_names(dims.iter().map(|dim| &dim.name[..]), &variable_names)
            .into_iter()
            .chain(variable_names.iter().map(|&name| name.to_owned()));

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
