//! [`LakeTable`], the table provider for tensors, groups, table functions, files and statements.
//!
//! A *scan* is the compute engine's description of a table's rows. An *origin* says what a column stands for, such as
//! an index, a label or a value.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, TableReference, plan_err};
use datafusion::datasource::{DefaultTableSource, provider_as_source};
use datafusion::error::Result;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan, TableType,
};
use datafusion::physical_plan::ExecutionPlan;
use ndlake_compute::{Boxes, GroupTable, Scan, Stored};
use ndlake_core::Tensor;

use crate::error::{LakeResult, external, lake_error};
use crate::exec::{RowSource, TensorExec};
use crate::origin::{Origin, Role};
use crate::translate::Translator;

/// A table whose scan depends on the query's filters, or on the result of another query.
#[async_trait]
pub(crate) trait Deferred: Send + Sync {
    /// The scan for a query that has these filters, if that can be told without running anything.
    fn scan_for(&self, filters: &[Expr]) -> Result<Option<Scan>>;

    /// The scan, once the query is executed.
    async fn scan(&self, session: &dyn Session, filters: &[Expr]) -> Result<Scan>;

    /// The query whose rows decide the scan, if the table is a group at the places of those rows.
    fn rows_read(&self) -> Option<&LogicalPlan> {
        None
    }
}

struct WithoutAxes {
    whole: Arc<dyn Deferred>,
    axes: Vec<usize>,
}

#[async_trait]
impl Deferred for WithoutAxes {
    fn scan_for(&self, _: &[Expr]) -> Result<Option<Scan>> {
        Ok(None)
    }

    async fn scan(&self, session: &dyn Session, filters: &[Expr]) -> Result<Scan> {
        self.whole.scan(session, filters).await?.without_axes(&self.axes).map_err(external)
    }

    fn rows_read(&self) -> Option<&LogicalPlan> {
        self.whole.rows_read()
    }
}

/// Plans an `INSERT` from a plan whose rows have exactly the table's columns.
pub(crate) trait Inserter: Send + Sync {
    fn plan(&self, table: &LakeTable, rows: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>>;
}

/// How a table gets its rows.
#[derive(Clone)]
pub(crate) enum Content {
    Ready(RowSource),
    Deferred(Arc<dyn Deferred>),
}

/// Along which dimensions the columns of a group's table change. The table has the dimensions first.
pub(crate) struct Dimensions {
    pub path: String,
    /// For each dimension, its coordinate.
    pub coordinates: Vec<Option<Stored>>,
    /// The dimensions of each further column.
    pub variables: Vec<Vec<usize>>,
}

/// What a table shows, for statements that write to it and for the rules about groups.
#[derive(Clone)]
pub(crate) enum Subject {
    Tensor(Stored),
    /// A group's path and its table.
    Group(String, Arc<GroupTable>),
    /// A group at a list of places. The table's scan has an axis for each of these dimensions, and then one for the places.
    AtPlaces(Arc<Dimensions>),
    Other,
}

#[derive(Clone)]
pub(crate) struct LakeTable {
    pub content: Content,
    schema: SchemaRef,
    /// One for each column, or empty if nothing is known.
    pub origins: Vec<Origin>,
    pub subject: Subject,
    /// `None` if the table is read-only.
    pub inserter: Option<Arc<dyn Inserter>>,
}

/// A read-only table of one tensor: a `BIGINT` column for each dimension, and `value`.
pub fn table(tensor: Tensor) -> Arc<dyn TableProvider> {
    let boxes = Boxes::all(tensor.shape());
    Arc::new(LakeTable::of_tensor(Stored::values(tensor), boxes))
}

impl LakeTable {
    pub fn new(content: Content, schema: SchemaRef, origins: Vec<Origin>) -> Self {
        LakeTable { content, schema, origins, subject: Subject::Other, inserter: None }
    }

    pub fn of_scan(scan: Scan, origins: Vec<Origin>) -> Self {
        let schema = scan.schema().clone();
        LakeTable::new(Content::Ready(RowSource::Scan(scan.into())), schema, origins)
    }

    pub fn of_tensor(stored: Stored, boxes: Boxes) -> Self {
        let mut origins = Origin::indices(stored.tensor());
        for (axis, origin) in origins.iter_mut().enumerate() {
            let is_whole_axis = |&len: &u64| boxes.only().is_some_and(|only| only.axes()[axis].len() == len);
            origin.length = origin.length.filter(is_whole_axis);
        }
        origins.push(Origin::stored(Role::Value, &stored));
        LakeTable {
            subject: Subject::Tensor(stored.clone()),
            ..LakeTable::of_scan(Scan::of_tensor(stored, boxes), origins)
        }
    }

    pub fn of_group(path: &str, group: GroupTable) -> Self {
        let dimension = |coordinate: &Option<Stored>| match coordinate {
            Some(coordinate) => Origin::stored(Role::Label, coordinate),
            None => Origin { is_bare: true, ..Origin::of(Role::Index) },
        };
        let variable = |(stored, dims): &(Stored, Vec<usize>)| Origin {
            dims: Some(dims.clone()),
            is_zero_if_absent: false,
            ..Origin::stored(Role::Value, stored)
        };
        let origins = group.coordinates.iter().map(dimension).chain(group.variables.iter().map(variable)).collect();
        let scan = group.scan.clone();
        LakeTable { subject: Subject::Group(path.to_owned(), Arc::new(group)), ..LakeTable::of_scan(scan, origins) }
    }

    /// How the columns of a group's table lie along its dimensions.
    pub fn dimensions(&self) -> Option<Arc<Dimensions>> {
        match &self.subject {
            Subject::Group(path, group) => Some(Arc::new(Dimensions {
                path: path.clone(),
                coordinates: group.coordinates.clone(),
                variables: group.variables.iter().map(|(_, dims)| dims.clone()).collect(),
            })),
            Subject::AtPlaces(dimensions) => Some(dimensions.clone()),
            Subject::Tensor(_) | Subject::Other => None,
        }
    }

    /// The table without rows along some axes of its scan. See [`Scan::without_axes`].
    pub fn without_axes(&self, axes: Vec<usize>) -> LakeResult<LakeTable> {
        let content = match self.content.clone() {
            Content::Ready(RowSource::Scan(scan)) => Content::Ready(RowSource::Scan(scan.without_axes(&axes)?.into())),
            Content::Deferred(whole) => Content::Deferred(Arc::new(WithoutAxes { whole, axes })),
            other => other,
        };
        Ok(LakeTable { content, subject: Subject::Other, ..self.clone() })
    }

    /// The table that a plan's node reads, if it is a `LakeTable`.
    pub fn read_by(node: &TableScan) -> Option<&LakeTable> {
        node.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
    }

    /// A number that tells this table from the other tables of a plan.
    pub fn address(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    pub fn into_plan(self, name: &str) -> LakeResult<LogicalPlan> {
        let scan = LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(Arc::new(self)), None);
        scan.and_then(LogicalPlanBuilder::build).map_err(lake_error)
    }

    /// The table's scan, if it has one that is known without running anything. The filters are not applied, but may
    /// decide which files the scan reads.
    pub fn scan_for(&self, filters: &[Expr]) -> Result<Option<Scan>> {
        match &self.content {
            Content::Ready(RowSource::Scan(scan)) => Ok(Some(Scan::clone(scan))),
            Content::Ready(_) => Ok(None),
            Content::Deferred(deferred) => deferred.scan_for(&unnormalize_cols(filters.to_vec())),
        }
    }
}

impl fmt::Debug for LakeTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.content {
            Content::Ready(source) => source.fmt(f),
            Content::Deferred(_) => f.write_str("a scan that is made when it is executed"),
        }
    }
}

#[async_trait]
impl TableProvider for LakeTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// A filter stays in the plan until a rule has moved it into the scan, so none can get lost on the way.
    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let filters = unnormalize_cols(filters.to_vec());
        let scan = match &self.content {
            // A scan is open to more operations unless it has a limit or partial aggregates.
            Content::Ready(RowSource::Scan(scan)) if scan.is_open() => Scan::clone(scan),
            Content::Ready(source) => return Ok(Arc::new(TensorExec::new(source.clone(), &self.schema, &columns)?)),
            Content::Deferred(deferred) => deferred.scan(session, &filters).await?,
        };

        let schema = DFSchema::try_from(self.schema.clone())?;
        let (scan, _) = Translator::new(scan, &schema).filtered(&filters).map_err(external)?;
        let scan = scan.project(&columns).map_err(external)?;
        let scan = match limit.filter(|_| filters.is_empty()) {
            Some(rows) => scan.limit(rows),
            None => scan,
        };
        let schema = scan.schema().clone();
        Ok(Arc::new(TensorExec::new(RowSource::Scan(scan.into()), &schema, &Vec::from_iter(0..columns.len()))?))
    }

    async fn insert_into(
        &self,
        _: &dyn Session,
        rows: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match (&self.inserter, operation) {
            (Some(inserter), InsertOp::Append) => inserter.plan(self, rows),
            (None, InsertOp::Append) => plan_err!("this table is read-only; INSERT needs the head of a branch"),
            _ => plan_err!("only INSERT INTO is supported; it sets the listed cells"),
        }
    }
}
