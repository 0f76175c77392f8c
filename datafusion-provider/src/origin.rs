//! What a column of a query stands for, as far as the tables that it comes from can tell.

use ndlake_compute::Stored;
use ndlake_core::{Catalog, DType, Tensor};
use ndlake_dataset::{Calendar, Dimension};

use crate::error::LakeResult;

/// A function of several columns has the greatest of their roles.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Constant,
    Index,
    /// From a table of the user's.
    #[default]
    Unknown,
    Label,
    Value,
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
    /// The coordinate that labels it.
    pub fn coordinate(&self) -> LakeResult<Option<Stored>> {
        let Some(name) = self.tensor.spec().dims.get(self.axis) else { return Ok(None) };
        let snapshot = self.tensor.snapshot()?;
        let dimension =
            Dimension::find(&snapshot as &dyn Catalog, ndlake_core::split_name(self.tensor.name()).0, name)?;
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

#[derive(Debug, Clone, Default)]
pub(crate) struct Origin {
    pub role: Role,
    /// The address of the table, and the number of its column, if it is just that column.
    pub column: Option<(usize, usize)>,
    /// For a variable of a group, the columns of its dimensions in that table.
    pub dims: Option<Vec<usize>>,
    /// The axis of which it is the index, or a function of that which a reader would take for one of the label.
    pub index_of: Option<TensorAxis>,
    /// For an index that no filter has narrowed, the length of its axis.
    pub length: Option<u64>,
    /// The variable or coordinate whose units it has.
    pub source: Option<Stored>,
    /// Whether its values are those of `source`.
    pub is_bare: bool,
    /// That of its dates, unless it is the usual one.
    pub calendar: Option<Calendar>,
    /// Whether it is a key of `GROUP BY`.
    pub is_key: bool,
    /// Whether it is the result of an aggregate.
    pub is_total: bool,
    /// Whether a cell that has no row counts as 0, as for sparse tensors and counts.
    pub is_zero_if_absent: bool,
    /// Whether it may be NULL in a row that a tensor lists.
    pub is_masked: bool,
    pub is_never_nan: bool,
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

    /// That of a function of it which has the same units.
    pub fn with_same_units(&self) -> Origin {
        Origin {
            source: self.source.clone(),
            calendar: self.calendar,
            is_masked: self.is_masked,
            ..Origin::of(self.role)
        }
    }

    /// Whether it is a coordinate of Float32, which SQL sees as the doubles of its shortest decimals.
    pub fn is_single_label(&self) -> bool {
        let is_single = |source: &Stored| *source.value_type() == DType::Float32.arrow_type();
        self.role == Role::Label && self.is_bare && self.source.as_ref().is_some_and(is_single)
    }
}
