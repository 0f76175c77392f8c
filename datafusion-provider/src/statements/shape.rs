//! Decides which columns of a query's result are its dimensions, which of those hold labels, and which columns are its
//! variables.
//!
//! The dimensions come first, and are also called *key* columns. A *step* is a position along a dimension. A column's
//! *origin* says what it stands for in the tables that it comes from.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Fields, Float64Type};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use ndlake_compute::{GroupTable, Stored, converted, sorted_rows};
use ndlake_core::{DType, Kind, fail};
use ndlake_dataset::internal::Direction;

use super::axes::Key;
use super::outcome::Outcome;
use crate::error::{LakeResult, lake_error};
use crate::lineage::origins;
use crate::origin::{OfPoints, Origin, Role, direction_on_globe};
use crate::table::{LakeTable, Subject};
use crate::udfs::StepOf;

/// The tables of groups that a plan reads.
pub(super) fn groups_read(plan: &LogicalPlan) -> LakeResult<Vec<Arc<GroupTable>>> {
    let mut found = Vec::new();
    let note = |node: &LogicalPlan| {
        if let LogicalPlan::TableScan(scan) = node
            && let Some(LakeTable { subject: Subject::Group(_, group), .. }) = LakeTable::read_by(scan)
        {
            found.push(group.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(note).map_err(lake_error)?;
    Ok(found)
}

/// Whether a key column has labels, and not indices. Integers of unknown meaning are labels only in a query of a group.
pub(super) fn has_labels(origin: &Origin, data_type: &DataType, reads_group: bool) -> bool {
    match origin.role {
        _ if !data_type.is_integer() => true,
        Role::Index | Role::Constant => false,
        Role::Label => true,
        Role::Value | Role::Unknown => reads_group,
    }
}

/// Whether a coordinate of numbers ends lower than it begins.
fn descends(coordinate: &Stored) -> LakeResult<bool> {
    let labels = coordinate.labels()?;
    if !labels.data_type().is_numeric() || labels.is_empty() {
        return Ok(false);
    }
    let (_, rows) = sorted_rows(&[(labels.clone(), SortOptions::default())])?;
    Ok(rows.row(labels.len() - 1) < rows.row(0))
}

/// If a coordinate has longitudes that jump, as from 355 to 0: how far each of `labels` lies from its first, in its direction.
fn round_the_globe(coordinate: &Stored, labels: &ArrayRef) -> LakeResult<Option<ArrayRef>> {
    if direction_on_globe(coordinate) != Some(Direction::East) || !coordinate.value_type().is_numeric() {
        return Ok(None);
    }
    let own = converted(&coordinate.labels()?, &DataType::Float64)?;
    let own = own.as_primitive::<Float64Type>().values();
    if own.windows(2).all(|pair| (pair[1] - pair[0]).abs() <= 180.0) {
        return Ok(None);
    }
    let sign = if (own[1] - own[0]).rem_euclid(360.0) < 180.0 { 1.0 } else { -1.0 };
    let labels = converted(labels, &DataType::Float64)?;
    let distance = |label: f64| (sign * (label - own[0])).rem_euclid(360.0);
    Ok(Some(Arc::new(labels.as_primitive::<Float64Type>().unary::<_, Float64Type>(distance))))
}

/// Lets the first description of the points of `sample`, such as their name, be their one dimension. Their columns after it
/// become variables along it. Returns whether there is such a column.
fn name_points(origins: &mut [Origin]) -> bool {
    let describes = |origin: &Origin| origin.of_points == Some(OfPoints::Description) && !origin.is_key;
    let Some(first) = origins.iter().position(describes) else { return false };
    let Some((table, naming)) = origins[first].column else { return false };
    let is_of_points =
        |origin: &Origin| origin.of_points.is_some() && origin.column.is_some_and(|(own, _)| own == table);

    // The dimensions come first, so a column before another dimension stays one.
    let is_dimension = |origin: &Origin| origin.is_key || origin.role != Role::Value && !is_of_points(origin);
    let later = origins[first + 1..].iter_mut().rev().take_while(|origin| !is_dimension(origin));
    for origin in later.filter(|origin| is_of_points(origin)) {
        origin.role = Role::Value;
        origin.dims = Some(vec![naming]);
    }
    true
}

/// The distinct labels of a column in the order of their axis.
pub(crate) struct Ordered {
    pub labels: ArrayRef,
    /// The labels' steps in the stored coordinate that they come from, if there is one.
    pub source_steps: Option<Vec<i64>>,
}

/// The columns of a result: `rank` dimensions, and then the variables.
pub(crate) struct ResultShape {
    pub fields: Fields,
    pub origins: Vec<Origin>,
    /// For each dimension, whether it has labels.
    pub labelled: Vec<bool>,
    /// The groups that the query reads.
    pub groups: Vec<Arc<GroupTable>>,
}

impl ResultShape {
    /// Splits a plan's columns. The last is a variable, and so is each one directly before it that holds an aggregate
    /// or the values of cells. A key of `GROUP BY` ends that run, and so do integer cells unless a group is read.
    pub fn of(plan: &LogicalPlan) -> LakeResult<ResultShape> {
        let fields = plan.schema().fields().clone();
        let mut origins = origins(plan);
        let groups = groups_read(plan)?;
        let has_variables = name_points(&mut origins) || !groups.is_empty();

        let is_integer = |column: usize| fields[column].data_type().is_integer();
        let is_variable = |&column: &usize| {
            let Origin { role, is_key, is_total, .. } = origins[column];
            !is_key && (is_total || role == Role::Value && (has_variables || !is_integer(column)))
        };
        let Some(last) = fields.len().checked_sub(1) else {
            fail!(Query, "the statement gives no columns, so it is no query")
        };
        let rank = last - (0..last).rev().take_while(is_variable).count();
        if rank < last && (origins[last].is_key || origins[last].role == Role::Label && rank == 0) {
            fail!(Query, "the dimensions must come first, and {:?} comes last", fields[last].name());
        }

        // A dimension of floats is refused if it could as well be meant as a variable.
        let is_measurement = |&column: &usize| {
            let Origin { role, is_key, is_total, .. } = origins[column];
            let is_doubtful = role == Role::Value && !is_total || role == Role::Unknown && groups.is_empty();
            is_doubtful && !is_key && fields[column].data_type().is_floating()
        };
        if let Some(column) = (0..rank).find(is_measurement) {
            let name = fields[column].name();
            fail!(
                Query,
                "the query must give integer coordinates or labels and then values, and {name:?} could be either; GROUP BY the dimensions"
            );
        }

        let labelled = (0..rank)
            .map(|column| has_labels(&origins[column], fields[column].data_type(), !groups.is_empty()))
            .collect();
        Ok(ResultShape { fields, origins, labelled, groups })
    }

    pub fn rank(&self) -> usize {
        self.labelled.len()
    }

    pub fn variables(&self) -> usize {
        self.fields.len() - self.rank()
    }

    pub fn check_one_variable(&self) -> LakeResult<()> {
        if self.variables() > 1 {
            let names = Vec::from_iter(self.fields[self.rank()..].iter().map(|field| field.name()));
            fail!(
                Query,
                "an array has one column of values, and the query gives {names:?}; select one, or mark a dimension with index()"
            );
        }
        Ok(())
    }

    /// A key for each dimension, which has surveyed the values of its column.
    pub fn keys(&self, outcome: &Outcome) -> LakeResult<Vec<Key>> {
        let mut keys = Vec::from_iter(
            self.labelled.iter().map(|&has_labels| if has_labels { Key::labels() } else { Key::indices() }),
        );
        Key::survey(&mut keys, outcome, &Vec::from_iter(self.fields.iter().map(|field| field.name().clone())))?;
        Ok(keys)
    }

    /// Gives the labels of a key their steps: in the order of the coordinate that they come from if that has them all,
    /// and else sorted in its direction. `None` for a key of indices.
    pub fn order(&self, column: usize, key: &mut Key) -> LakeResult<Option<Ordered>> {
        let Some(found) = key.distinct_labels(self.fields[column].data_type())? else { return Ok(None) };
        let origin = &self.origins[column];
        let coordinate = origin.source.as_ref().filter(|_| origin.role == Role::Label && origin.is_bare);
        let steps = coordinate.and_then(|coordinate| StepOf::of(coordinate).and_then(|steps| steps.find(&found)).ok());
        let steps = steps.filter(|steps| steps.null_count() == 0);
        let (sorted_by, descending) = match (&steps, coordinate) {
            (Some(steps), _) => (Arc::new(steps.clone()) as ArrayRef, false),
            (None, Some(coordinate)) if let Some(distances) = round_the_globe(coordinate, &found)? => {
                (distances, false)
            }
            (None, _) => (found.clone(), coordinate.map_or(Ok(false), descends)?),
        };
        let (order, _) = sorted_rows(&[(sorted_by, SortOptions { descending, ..SortOptions::default() })])?;

        let mut places = vec![0; order.len()];
        for (&label, place) in order.iter().zip(0..) {
            places[label] = place;
        }
        key.set_steps(places);

        let picks = arrow::array::UInt64Array::from_iter_values(order.iter().map(|&label| label as u64));
        let labels = arrow::compute::take(&found, &picks, None).map_err(crate::error::wrong_query)?;
        let source_steps = steps.map(|steps| order.iter().map(|&label| steps.value(label)).collect());
        Ok(Some(Ordered { labels, source_steps }))
    }

    /// The dtype of a variable, and what its cells hold where there is no row.
    ///
    /// Such a cell is 0 for counts and for what comes from sparse tensors. Otherwise it is NaN, for which integers
    /// become floats, unless they come from no tensor and no dimension has labels. `has_gaps` says whether there is
    /// such a cell.
    pub fn dtype_and_fill(&self, variable: usize, outcome: &Outcome, has_gaps: bool) -> LakeResult<(DType, Vec<u8>)> {
        let origin = &self.origins[self.rank() + variable];
        let own = dtype_of(self.fields[self.rank() + variable].data_type())?;
        let sparse_source = origin
            .source
            .as_ref()
            .map(|source| source.tensor().spec())
            .filter(|spec| !spec.is_dense() && spec.dtype == own);
        if let Some(spec) = sparse_source.filter(|_| origin.is_bare && !origin.is_masked) {
            return Ok((own, spec.fill.clone()));
        }

        let lacks_values = has_gaps && !origin.is_zero_if_absent;
        let is_measured = origin.role == Role::Value || self.labelled.contains(&true);
        let needs_nan =
            outcome.has_null(variable) || origin.is_masked && !origin.is_zero_if_absent || lacks_values && is_measured;
        let dtype =
            if needs_nan && own.arrow_type().is_integer() && own.kind() != Kind::Time { DType::Float64 } else { own };

        let fill = match dtype.kind() {
            Kind::Float if !origin.is_zero_if_absent && (has_gaps || !self.groups.is_empty()) => {
                dtype.narrow_f64s(&[f64::NAN])
            }
            Kind::Time => dtype.narrow_i64s(&[i64::MIN]),
            _ => vec![0; dtype.size()],
        };
        Ok((dtype, fill))
    }
}

pub(super) fn dtype_of(data_type: &DataType) -> LakeResult<DType> {
    match DType::from_arrow(data_type) {
        Some(dtype) => Ok(dtype),
        None => fail!(
            Query,
            "the query must give coordinates and then one column of numbers, booleans, times or text, and not {data_type}"
        ),
    }
}
