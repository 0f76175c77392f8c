//! Shared parts of `cells`, `files` and `diff`, which put several tensors in one table.
//!
//! Each tensor is a *member* of the table. A member's *labels* are texts that are the same in all its rows, such as its
//! name.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray};
use arrow::datatypes::{DataType, Field};
use ndlake_compute::{Member, Scan, Stored, distinct_names};
use ndlake_core::{DType, Lake, Tensor};

use crate::error::LakeResult;
use crate::origin::{Origin, Role};
use crate::table::LakeTable;

pub(super) fn label(text: &str) -> ArrayRef {
    Arc::new(StringViewArray::from_iter_values([text]))
}

/// The type that holds the values of all tensors: the one that they share, or Float64 if all are numbers and some are
/// packed. The error has two tensors whose types differ.
pub(super) fn common_type<'a>(mut all: impl Iterator<Item = &'a Stored> + Clone) -> Result<DataType, [&'a Stored; 2]> {
    let Some(first) = all.clone().next() else { return Ok(DataType::Float64) };
    let Some(other) = all.clone().find(|other| other.value_type() != first.value_type()) else {
        return Ok(first.value_type().clone());
    };
    let are_numbers = all.clone().all(|own| own.value_type().is_numeric());
    if are_numbers && all.any(|own| own.coding().is_scaled()) { Ok(DataType::Float64) } else { Err([first, other]) }
}

/// What a tensor holds, for messages.
pub(super) fn type_name(stored: &Stored) -> String {
    let decoded = DType::from_arrow(stored.value_type()).filter(|_| !stored.coding().is_identity());
    decoded.unwrap_or(stored.tensor().dtype()).to_string()
}

/// The columns of a table of several tensors: a label, the indices, the values, and further labels.
pub(super) struct MemberColumns {
    pub dims: Vec<String>,
    pub values: Vec<Field>,
    pub labels: &'static [&'static str],
    /// The first tensor, if all have the same dimension names.
    model: Option<Tensor>,
}

impl MemberColumns {
    pub fn of<'a>(
        tensors: impl Iterator<Item = &'a Tensor> + Clone,
        values: &[&str],
        data_type: &DataType,
        labels: &'static [&'static str],
    ) -> MemberColumns {
        let rank = tensors.clone().map(|tensor| tensor.shape().len()).max().unwrap_or(0);
        let model = tensors
            .clone()
            .next()
            .filter(|first| tensors.clone().all(|other| other.spec().dim_names() == first.spec().dim_names()));
        let names =
            model.map_or_else(|| (0..rank).map(|axis| format!("d{axis}")).collect(), |model| model.spec().dim_names());
        let dims = distinct_names(names.iter().map(String::as_str), &[labels, values].concat());
        MemberColumns {
            dims,
            values: values.iter().map(|name| Field::new(*name, data_type.clone(), true)).collect(),
            labels,
            model: model.cloned(),
        }
    }

    /// The rows of all members, one member after another.
    pub fn scan(&self, lake: &Lake, members: Vec<Member>) -> LakeResult<Scan> {
        let dims = self.dims.iter().map(|name| Field::new(name, DataType::Int64, true));
        let labels = self.labels.iter().map(|name| Field::new(*name, DataType::Utf8View, false));
        let fields = Vec::from_iter(dims.chain(self.values.iter().cloned()).chain(labels));
        let mut order = Vec::from_iter(0..fields.len());
        // The scan has the labels last, and the table shows the first of them first.
        order[..=self.dims.len() + self.values.len()].rotate_right(1);
        Scan::union(lake, members, self.dims.len(), fields).project(&order)
    }

    /// What the columns stand for, up to the last column of values. Nothing is known of the labels.
    pub fn origins(&self) -> Vec<Origin> {
        let index = |axis| {
            self.model
                .as_ref()
                .map_or(Origin::of(Role::Index), |model| Origin { length: None, ..Origin::index(model, axis) })
        };
        let values = self.values.iter().map(|_| Origin { is_masked: true, ..Origin::of(Role::Value) });
        [Origin::default()].into_iter().chain((0..self.dims.len()).map(index)).chain(values).collect()
    }

    pub fn table(&self, lake: &Lake, members: Vec<Member>) -> LakeResult<LakeTable> {
        Ok(LakeTable::of_scan(self.scan(lake, members)?, self.origins()))
    }
}
