//! What a column of a query stands for, as far as the tables that it comes from can tell.
//!
//! An *index* is a position along an axis, a *label* is the value of the axis's coordinate at that position, and a
//! *value* is the content of a cell.

use ndlake_compute::Stored;
use ndlake_core::{Catalog, DType, Tensor};
use ndlake_dataset::internal::{Direction, direction, is_in_degrees};
use ndlake_dataset::{Calendar, Dimension};

use crate::error::LakeResult;

/// The kind of thing that a column holds. A function of several columns has the greatest of their roles.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Constant,
    Index,
    /// Nothing is known, as for a column of a table that the user has added.
    #[default]
    Unknown,
    Label,
    Value,
}

/// Which way a variable points on the globe, if it holds latitudes or longitudes.
pub(crate) fn direction_on_globe(stored: &Stored) -> Option<Direction> {
    let name = ndlake_core::split_name(stored.tensor().name()).1;
    let attributes = &stored.tensor().spec().attributes;
    direction(name, attributes).filter(|_| is_in_degrees(name, attributes))
}

/// What a column of the points of `sample` says of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum OfPoints {
    Position,
    /// Anything else, such as a name.
    Description,
}

/// One axis of a tensor.
#[derive(Debug, Clone)]
pub(crate) struct TensorAxis {
    pub tensor: Tensor,
    pub axis: usize,
    /// Whether the tensor stands for a variable of a file, and so has no group.
    pub is_in_file: bool,
}

impl TensorAxis {
    /// The one-dimensional coordinate that labels the axis, if there is one.
    pub fn coordinate(&self) -> LakeResult<Option<Stored>> {
        let Some(name) = self.tensor.spec().dims.get(self.axis) else { return Ok(None) };
        let snapshot = self.tensor.snapshot()?;
        let (group, _) = ndlake_core::split_name(self.tensor.name());
        let dimension = Dimension::find(&snapshot as &dyn Catalog, group, name)?;
        let coordinate = dimension.coordinate().map(|name| snapshot.tensor(name)).transpose()?;
        Ok(coordinate.filter(|coordinate| coordinate.shape().len() == 1).map(Stored::values))
    }

    /// Whether a number could mean an index or a label: the labels are numbers, and not the indices themselves.
    pub fn is_ambiguous(&self) -> LakeResult<bool> {
        let Some(coordinate) = self.coordinate()?.filter(|coordinate| coordinate.value_type().is_numeric()) else {
            return Ok(false);
        };
        let labels = ndlake_compute::converted(&coordinate.labels()?, &arrow::datatypes::DataType::Float64)?;
        Ok(*labels != arrow::array::Float64Array::from_iter_values((0..labels.len()).map(|index| index as f64)))
    }

    pub fn name(&self) -> String {
        self.tensor.spec().dim_names().swap_remove(self.axis)
    }
}

/// What is known of one column or expression.
#[derive(Debug, Clone, Default)]
pub(crate) struct Origin {
    pub role: Role,
    /// For a table's own column: the table's address in memory, which identifies it, and the column's number.
    pub column: Option<(usize, usize)>,
    /// For a variable of a group, the columns of its dimensions in that table.
    pub dims: Option<Vec<usize>>,
    /// The axis that the column indexes. A function of that index alone keeps the axis, since a reader could take it
    /// for a function of the label.
    pub index_of: Option<TensorAxis>,
    /// For an index of a sparse tensor or of `einsum`, the length of its axis, which the rows may not reach. `None`
    /// once a filter or a limit has narrowed the index.
    pub length: Option<u64>,
    /// The variable or coordinate whose units the column has.
    pub source: Option<Stored>,
    /// Whether the column holds its indices, or the values of `source`, unchanged.
    pub is_bare: bool,
    /// The calendar of the column's dates, unless it is the usual one.
    pub calendar: Option<Calendar>,
    /// Whether the column is a key of `GROUP BY`.
    pub is_key: bool,
    /// Whether the column is the result of an aggregate.
    pub is_total: bool,
    /// Whether a cell that has no row counts as 0, as for sparse tensors and counts.
    pub is_zero_if_absent: bool,
    /// Whether the column may be NULL even for a cell that has a row, as when a variable marks cells as missing.
    pub is_masked: bool,
    pub is_never_nan: bool,
    /// Set for a column that `sample` takes from its table of points.
    pub of_points: Option<OfPoints>,
}

impl Origin {
    pub fn of(role: Role) -> Origin {
        Origin { role, ..Origin::default() }
    }

    pub fn index(tensor: &Tensor, axis: usize) -> Origin {
        let index_of = Some(TensorAxis { tensor: tensor.clone(), axis, is_in_file: false });
        let length = Some(tensor.shape()[axis]).filter(|_| !tensor.spec().is_dense());
        Origin { index_of, length, is_bare: true, ..Origin::of(Role::Index) }
    }

    pub fn indices(tensor: &Tensor) -> Vec<Origin> {
        (0..tensor.shape().len()).map(|axis| Origin::index(tensor, axis)).collect()
    }

    /// The values of a variable, or with [`Role::Label`] of a coordinate.
    pub fn stored(role: Role, stored: &Stored) -> Origin {
        Origin {
            source: Some(stored.clone()),
            is_bare: true,
            calendar: stored.coding().model_calendar(),
            is_zero_if_absent: stored.is_sparse_around_zero(),
            is_masked: stored.may_be_null(),
            is_never_nan: !stored.coding().is_identity(),
            ..Origin::of(role)
        }
    }

    /// The origin of a function of this column that keeps its units.
    pub fn with_same_units(&self) -> Origin {
        Origin {
            source: self.source.clone(),
            calendar: self.calendar,
            is_masked: self.is_masked,
            ..Origin::of(self.role)
        }
    }

    /// Whether the column holds the labels of a Float32 coordinate. SQL sees each as the double of its shortest
    /// decimal.
    pub fn is_single_label(&self) -> bool {
        let is_single = |source: &Stored| *source.value_type() == DType::Float32.arrow_type();
        self.role == Role::Label && self.is_bare && self.source.as_ref().is_some_and(is_single)
    }
}
