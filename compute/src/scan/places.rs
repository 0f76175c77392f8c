//! A group's table at a list of places, such as stations or the cells that some regions cover.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::Field as ArrowField;
use ndlake_core::{Lake, Result};

use super::group_table::GroupDim;
use super::plan::Scan;
use crate::field::{Field, Placed, Stored};
use crate::grid::{Column, Grid};
use crate::operators::{Between, Sampled};

/// Places along some dimensions of a group.
pub struct Places {
    /// How many places there are.
    pub len: u64,
    /// The number of each of those dimensions, with where each place lies along it; `None` for a place outside.
    pub along: Vec<(usize, Arc<[Option<Between>]>)>,
    /// Columns with a value for each place.
    pub columns: Vec<ArrayRef>,
    /// Whether numbers are interpolated between steps. Otherwise the nearest step counts.
    pub interpolates: bool,
}

impl Scan {
    /// A row for each place and each step of the other dimensions. The columns are `fields`: the labels of those dimensions,
    /// the places' own columns, and the `variables`, each of which comes with the dimension of each of its axes.
    pub fn at_places_of(
        lake: &Lake,
        dims: &[GroupDim],
        variables: &[(Stored, Vec<usize>)],
        places: Places,
        fields: Vec<ArrowField>,
    ) -> Result<Scan> {
        let along = |dim: usize| places.along.iter().find(|(own, _)| *own == dim).map(|(_, places)| places);
        let kept = Vec::from_iter((0..dims.len()).filter(|&dim| along(dim).is_none()));

        let mut columns = Vec::new();
        for (axis, &dim) in kept.iter().enumerate() {
            let labels = dims[dim].coordinate.as_ref().map(Stored::labels).transpose()?;
            columns.push(labels.map_or(Column::index(axis), |values| Column::Labels { axis, values }));
        }
        columns.extend(places.columns.iter().map(|values| Column::Labels { axis: kept.len(), values: values.clone() }));

        for (stored, own_dims) in variables {
            let replaced = own_dims.iter().enumerate().filter_map(|(axis, &dim)| Some((axis, along(dim)?.clone())));
            let replaced = Vec::from_iter(replaced);
            let axes = own_dims.iter().filter_map(|dim| kept.iter().position(|own| own == dim));
            let field = Field::new(stored.clone());
            columns.push(Column::Cells(if replaced.is_empty() {
                Placed::on(field, axes)
            } else {
                Placed::on(Sampled::field(field, replaced, places.interpolates), axes.chain([kept.len()]))
            }));
        }

        let shape = Vec::from_iter(kept.iter().map(|&dim| dims[dim].len).chain([places.len]));
        Ok(Scan::new(vec![Grid::new(lake, &shape, columns)], fields))
    }
}
