//! A query's result as a new tensor.

use arrow::array::{Array as _, ArrayRef};
use arrow::datatypes::{DataType, Fields};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::dataframe::DataFrame;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::LogicalPlan;
use ndlake_core::{DType, Kind, LayoutChoice, Source, Tensor, Transaction, WriteOptions, fail};
use ndlake_dataset::{Dimension, Group, Role, Variable};

use super::coordinates::{self, Seen, Steps, placed};
use super::source::{Batches, Computing, Rows, dtype_of};
use crate::exec::{LakeResult, lake_error};
use crate::grid::table::{Column, GridTable};
use crate::rules::dense::Dense;
use crate::runtime::write_apart;

/// The datasets that a plan reads.
pub(super) fn datasets(plan: &LogicalPlan) -> Vec<GridTable> {
    let mut found = Vec::new();
    let note = |plan: &LogicalPlan| {
        if let LogicalPlan::TableScan(scan) = plan
            && let Ok(table) = source_as_provider(&scan.source)
        {
            found.extend(table.downcast_ref::<GridTable>().filter(|table| table.is_dataset).cloned());
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(note).map_or(Vec::new(), |_| found)
}

/// For each leading column whether it has labels, which it does if a dataset is read and it is no bare index of that.
pub(super) fn labelled(datasets: &[GridTable], fields: &Fields) -> Vec<bool> {
    let is_index = |table: &GridTable, name: &str| {
        table.schema.index_of(name).is_ok_and(|index| matches!(table.columns[index], Column::Index(..)))
    };
    let has_labels = |field: &arrow::datatypes::FieldRef| {
        let is_bare = field.data_type().is_integer() && datasets.iter().any(|table| is_index(table, field.name()));
        !datasets.is_empty() && !is_bare
    };
    fields[..fields.len().saturating_sub(1)].iter().map(has_labels).collect()
}

/// Creates or replaces a tensor with a query's result: integer columns for the coordinates, then
/// one for the value. A replacement of the same rank keeps the shape and fill value, and stays
/// dense or sparse, unless `options` says otherwise. The attributes of `options` are added to those
/// that it has. It gives the transaction back, for the caller to commit.
///
/// If the query reads a `dataset()` and some coordinate is no integer, its labels are stored beside the tensor.
pub async fn store(query: DataFrame, tx: Transaction, name: &str, options: &WriteOptions) -> LakeResult<Transaction> {
    let (fields, mut options) = (query.schema().fields(), options.clone());
    let has_labels = fields.iter().rev().skip(1).any(|dim| !dim.data_type().is_integer());
    let (old, dtype) = (tx.find(name)?, fields.last().and_then(|value| DType::from_arrow(value.data_type())));
    if let (Some(old), Some(given), Some(dtype)) = (&old, &mut options.attributes, dtype) {
        *given = ndlake_core::overlaid(
            tx.lake().options().conventions.inherited(old, dtype, &old.shape),
            std::mem::take(given),
        );
    }
    if let Some(old) = old.filter(|old| old.shape.len() + 1 == fields.len() && !has_labels) {
        if options.layout == LayoutChoice::Auto && options.axis_order.is_none() && !old.layout.is_sparse() {
            options.layout = LayoutChoice::Ftsf;
        }
        options.fill = options.fill.or((Some(old.dtype) == dtype).then_some(old.fill));
        options.shape.get_or_insert(old.shape);
    }
    write(query, tx, name.to_owned(), options, has_labels).await
}

/// Where a result goes.
struct Target {
    tx: Transaction,
    name: String,
    dims: Vec<String>,
    options: WriteOptions,
}

impl Target {
    fn beside(&self, name: &str) -> String {
        format!("{}{name}", &self.name[..self.name.rfind('/').map_or(0, |slash| slash + 1)])
    }

    /// The name of an axis's coordinate: the one that the group's other variables have, or else one beside the tensor.
    fn coordinate(&self, axis: usize) -> LakeResult<String> {
        let group = self.beside("");
        let group = group.trim_end_matches('/');
        let dimension = Dimension::find(&self.tx, group, &self.dims[axis])?;
        let is_other =
            |variable: &Variable| variable.name() != self.name && ndlake_core::is_within(variable.group(), group);
        match dimension.coordinate() {
            Some(name) if Group::open(&self.tx, group)?.members(&dimension).any(is_other) => Ok(name.to_owned()),
            _ => Ok(self.beside(&self.dims[axis])),
        }
    }

    fn stored(&self, axis: usize, data_type: &DataType) -> LakeResult<Option<ArrayRef>> {
        coordinates::stored(&self.tx, &self.coordinate(axis)?, data_type)
    }

    /// Whether the result's box is the whole tensor.
    fn takes(&self, dense: &Dense, labelled: &[bool]) -> LakeResult<bool> {
        for (axis, dim) in dense.dims.iter().enumerate() {
            let fits = match &dim.labels {
                Some(labels) => {
                    labelled[axis] && self.stored(axis, labels.data_type())?.is_none_or(|stored| *stored == **labels)
                }
                None => dim.first == 0 && !labelled[axis],
            };
            if !fits {
                return Ok(false);
            }
        }
        Ok(self.options.shape.as_deref().is_none_or(|shape| shape == dense.field.shape()))
    }

    fn add_coordinate(&mut self, axis: usize, labels: &ArrayRef, source: Option<&Tensor>) -> LakeResult<()> {
        let path = self.coordinate(axis)?;
        if path == self.name {
            fail!(Invalid, "the tensor {path:?} cannot have the name of its own coordinate");
        }
        if self.tx.find(&path)?.is_some() {
            Ok(())
        } else {
            coordinates::write(&mut self.tx, &path, &self.dims[axis], labels, source)
        }
    }

    /// Copies the coordinates with several axes, such as a curvilinear grid's, that fit the new tensor.
    fn add_auxiliary(&mut self, datasets: &[GridTable]) -> LakeResult<()> {
        let (mut spec, mut names) = (self.tx.spec(&self.name)?, Vec::new());
        for table in datasets {
            let tensors = Vec::from_iter(table.variables().filter_map(|variable| variable.field.source()));
            let Some(snapshot) = tensors.first().map(|tensor| tensor.snapshot()).transpose()? else { continue };
            let read = tensors.iter().map(|tensor| (tensor.name().to_owned(), tensor.spec().clone()));
            let group = Group::of(&snapshot, read.collect())?;
            let fits = |variable: &&Variable| {
                let mut own = variable.spec().dims.iter().zip(&variable.spec().shape);
                variable.role() == Role::Auxiliary
                    && own.all(|axis| spec.dims.iter().zip(&spec.shape).any(|other| other == axis))
            };
            for variable in group.variables().filter(fits) {
                let Some(tensor) = tensors.iter().find(|tensor| tensor.name() == variable.name()) else { continue };
                let path = self.beside(variable.short_name());
                if self.tx.find(&path)?.is_none() {
                    self.tx.copy_from(tensor, &path)?;
                }
                names.push(variable.short_name().to_owned());
            }
        }
        spec.attributes.extend((!names.is_empty()).then(|| ("coordinates".to_owned(), names.join(" ").into())));
        self.tx.set_attributes(&self.name, spec.attributes)
    }
}

/// With `keeps_labels`, those of a dataset become coordinates, and are not taken for indices.
pub(crate) async fn write(
    query: DataFrame,
    tx: Transaction,
    name: String,
    mut options: WriteOptions,
    keeps_labels: bool,
) -> LakeResult<Transaction> {
    let (fields, datasets) =
        (query.schema().fields().clone(), if keeps_labels { datasets(query.logical_plan()) } else { Vec::new() });
    let (labelled, dtype) =
        (labelled(&datasets, &fields), dtype_of(fields.last().map_or(&DataType::Null, |value| value.data_type()))?);
    if let Some((dim, _)) =
        fields.iter().zip(&labelled).find(|(dim, has_labels)| !**has_labels && !dim.data_type().is_integer())
    {
        fail!(
            Invalid,
            "the query must give integer coordinates and then one column of values, and {:?} is {}; only dataset() gives labels",
            dim.name(),
            dim.data_type()
        );
    }
    let is_name = |name: &String| name.chars().all(|c| c.is_alphanumeric() || c == '_');
    let dim = |axis: usize| Some(fields[axis].name().clone()).filter(is_name).unwrap_or_else(|| format!("d{axis}"));
    let dims = options.dims.get_or_insert_with(|| (0..labelled.len()).map(dim).collect()).clone();
    if dims.len() != labelled.len() {
        fail!(Invalid, "{} dimension names for a result of rank {}", dims.len(), labelled.len());
    }
    if !datasets.is_empty() {
        options.layout = if options.layout == LayoutChoice::Auto { LayoutChoice::Ftsf } else { options.layout };
        if dtype.kind() == Kind::Float {
            // So that what was NULL is NULL again.
            options.attributes.get_or_insert_default().entry("_FillValue").or_insert("NaN".into());
            options.fill.get_or_insert(dtype.narrow_f64s(&[f64::NAN]));
        }
    }
    let mut target = Target { tx, name, dims, options };
    let dense = Dense::of(&query.clone().into_optimized_plan().map_err(lake_error)?).filter(|_| !dtype.is_text());
    if let Some(dense) =
        dense.map(|dense| target.takes(&dense, &labelled).map(|fits| fits.then_some(dense))).transpose()?.flatten()
    {
        return write_apart(move || {
            dense.field.prepare()?;
            target.options.keep_kind = true;
            target.tx.write(
                &target.name,
                Source::Dense(&Computing { field: dense.field, dtype, takes_nulls: true }),
                &target.options,
            )?;
            for (axis, dim) in dense.dims.iter().enumerate() {
                dim.labels.iter().try_for_each(|labels| target.add_coordinate(axis, labels, dim.source.as_ref()))?;
            }
            target.add_auxiliary(&datasets).map(|()| target.tx)
        })
        .await;
    }
    // A first run finds the labels, so that no row has to be held.
    let survey = if labelled.contains(&true) {
        Some(Batches::new(query.clone().execute_stream().await.map_err(lake_error)?))
    } else {
        None
    };
    let batches = Batches::new(query.execute_stream().await.map_err(lake_error)?);
    write_apart(move || {
        let (mut seen, mut shape) = (Vec::from_iter(labelled.iter().map(|_| Seen::default())), vec![0; labelled.len()]);
        for batch in survey.into_iter().flatten() {
            seen.iter_mut().zip(batch?.columns()).try_for_each(|(seen, labels)| seen.add(labels))?;
        }
        let mut axes = Vec::new();
        for axis in 0..labelled.len() {
            let (found, data_type) = (seen[axis].labels(fields[axis].data_type())?, fields[axis].data_type());
            if !labelled[axis] {
                shape[axis] = coordinates::span(&found)?.end.max(0) as u64;
                axes.push(None);
                continue;
            }
            let labels = target.stored(axis, data_type)?.unwrap_or(found.clone());
            let steps = Steps::of(&labels)?;
            if steps.find(&found)?.null_count() > 0 {
                fail!(
                    Invalid,
                    "the result has labels that the coordinate {:?} lacks; store it in another group",
                    target.beside(&target.dims[axis])
                );
            }
            target.add_coordinate(axis, &labels, None)?;
            shape[axis] = labels.len() as u64;
            axes.push(Some(steps));
        }
        if labelled.contains(&true) {
            target.options.shape = Some(shape);
            target.tx.on_duplicates(ndlake_core::Duplicates::Error);
        }
        let rows = Rows::new(batches.map(|batch| placed(batch?, &axes)), dtype, axes.len());
        target.tx.write(&target.name, Source::Sparse(&rows), &target.options)?;
        target.add_auxiliary(&datasets).map(|()| target.tx)
    })
    .await
}
