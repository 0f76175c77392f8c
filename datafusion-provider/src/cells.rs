//! The table of the cells of one tensor, or of several with labels.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use ndlake_core::{ChunkInfo, Tensor};

use crate::boxes::{Boxes, Condition};
use crate::exec::{LakeResult, Produced, Sink, cells_at_once, invalid};
use crate::gather::{self, CellColumns, dim_fields, value_field};
use crate::prune::may_match;

/// A read-only table of one tensor: a `BIGINT` column for each dimension, and `value`.
pub fn table(tensor: Tensor) -> Arc<dyn TableProvider> {
    Arc::new(CellTable::of(Boxes::all(tensor.shape()), tensor))
}

#[derive(Debug, Clone)]
pub(crate) struct Member {
    pub tensor: Tensor,
    pub boxes: Boxes,
    /// By column; what it holds for dimensions and the value does not matter.
    pub labels: Vec<ScalarValue>,
}

use crate::prune::{depends_only_on, evaluate};

/// The columns are `first_dim` labels, `rank` dimensions, `value`, and further labels.
#[derive(Debug, Clone)]
pub(crate) struct CellTable {
    pub members: Vec<Member>,
    pub schema: SchemaRef,
    pub first_dim: usize,
    pub rank: usize,
    pub branch: Option<Writable>,
}

type Plan = Arc<dyn ExecutionPlan>;

/// Where `INSERT` commits, and how.
#[derive(Debug, Clone)]
pub(crate) struct Writable {
    pub branch: String,
    pub plan: fn(&Tensor, &str, Plan) -> Plan,
}

impl CellTable {
    pub fn of(boxes: Boxes, tensor: Tensor) -> Self {
        let mut fields: Vec<Field> = dim_fields(&tensor.spec().dim_names(), &["value"]);
        fields.push(value_field("value", tensor.dtype()));
        CellTable {
            rank: fields.len() - 1,
            schema: Arc::new(Schema::new(fields)),
            members: vec![Member { tensor, boxes, labels: Vec::new() }],
            first_dim: 0,
            branch: None,
        }
    }

    pub fn value_column(&self) -> usize {
        self.first_dim + self.rank
    }

    pub fn axis_at(&self, column: usize) -> Option<usize> {
        column.checked_sub(self.first_dim).filter(|&axis| axis < self.rank)
    }

    pub fn is_label(&self, column: usize) -> bool {
        !(self.first_dim..=self.value_column()).contains(&column)
    }

    /// Whether every member's cells are listed as they are stored.
    pub fn is_uncast(&self) -> bool {
        self.members
            .iter()
            .all(|member| member.tensor.dtype().arrow_type() == *self.schema.field(self.value_column()).data_type())
    }

    fn condition(&self, filter: &Expr) -> Option<Condition> {
        Condition::of(filter, &|name| self.axis_at(self.schema.index_of(name).ok()?))
    }

    fn is_on_labels(&self, filter: &Expr) -> bool {
        depends_only_on(filter, |name| self.schema.index_of(name).is_ok_and(|column| self.is_label(column)))
    }

    /// The numbers of the lists of labels that pass the filters on labels.
    pub fn passing(&self, filters: &[Expr], labels: &[&[ScalarValue]]) -> Result<Vec<usize>> {
        let columns = Vec::from_iter((0..self.schema.fields().len()).filter(|&column| self.is_label(column)));
        let mut numbers = Vec::from_iter(0..labels.len());
        for filter in filters.iter().filter(|filter| self.condition(filter).is_none() && self.is_on_labels(filter)) {
            if numbers.is_empty() {
                break;
            }
            let column = |&column: &usize| {
                ScalarValue::iter_to_array(numbers.iter().map(|&number| labels[number][column].clone()))
            };
            let batch = RecordBatch::try_new(
                self.schema.project(&columns)?.into(),
                columns.iter().map(column).collect::<Result<_>>()?,
            )?;
            let passes = evaluate(filter, &batch)?;
            numbers = numbers
                .into_iter()
                .zip(passes.values())
                .filter_map(|(number, passes)| passes.then_some(number))
                .collect();
        }
        Ok(numbers)
    }

    /// The table with the filters on dimensions and labels applied, and the other filters.
    pub fn narrowed(&self, filters: &[Expr]) -> Result<(CellTable, Vec<Expr>)> {
        let passing = self.passing(filters, &Vec::from_iter(self.members.iter().map(|member| &member.labels[..])))?;
        let members = passing.into_iter().map(|number| self.members[number].clone()).collect();
        let (mut table, mut rest) = (CellTable { members, ..self.clone() }, Vec::new());
        for filter in filters {
            if let Some(condition) = self.condition(filter) {
                table.members.iter_mut().for_each(|member| member.boxes = member.boxes.restricted(&condition));
            } else if !self.is_on_labels(filter) {
                rest.push(filter.clone());
            }
        }
        Ok((table, rest))
    }

    pub fn description(&self) -> String {
        match &self.members[..] {
            [only] => format!("{:?} at version {}", only.tensor.name(), only.tensor.version()),
            members => format!("{} tensors", members.len()),
        }
    }

    fn produce(&self, filters: &[Expr], sink: &mut Sink) -> LakeResult<()> {
        let (mut number, mut at_once) = (0, 1);
        let filters = if self.is_uncast() { filters } else { &[] };
        for member in &self.members {
            let (tensor, mut kept) = (&member.tensor, 0);
            let is_wanted = |chunk: &ChunkInfo| {
                filters.is_empty()
                    || chunk
                        .stats()
                        .is_none_or(|stats| filters.iter().all(|filter| may_match(filter, tensor.dtype(), &stats)))
            };
            gather::plan(tensor, &member.boxes, |chunks| {
                let wanted = chunks.into_iter().filter(is_wanted).inspect(|_| kept += 1);
                let mine: Vec<ChunkInfo> = wanted.filter(|_| sink.owns((number, number += 1).0)).collect();
                let mut rest = &mine[..];
                while !rest.is_empty() {
                    // Batches start small, since a LIMIT may need no more than the first.
                    let mut cells = 0;
                    let fits = |chunk: &&ChunkInfo| (cells < cells_at_once(tensor), cells += chunk.cell_count()).0;
                    let batch;
                    (batch, rest) = rest.split_at(rest.iter().take(at_once).take_while(fits).count());
                    at_once = (2 * at_once).min(1024);
                    self.send(member, batch, sink)?;
                }
                Ok(())
            })?;
            if sink.owns(0) {
                sink.count_skipped(tensor.grid_size().saturating_sub(kept));
            }
        }
        Ok(())
    }

    fn send(&self, member: &Member, chunks: &[ChunkInfo], sink: &mut Sink) -> LakeResult<()> {
        let (tensor, value_type): (_, &DataType) = (&member.tensor, self.schema.field(self.value_column()).data_type());
        let empty = CellColumns::new((0..tensor.shape().len()).map(|axis| sink.wants(self.first_dim + axis)));
        let only = if let [selection] = &member.boxes.0[..] { Some(selection) } else { None };
        let all = Vec::from_iter(chunks.iter().map(|_| parking_lot::Mutex::new(empty.clone())));
        let stats = tensor.read_chunks_for(only, chunks, |index, chunk| {
            *all[index].lock() = empty.clone().gather(&chunk, chunks[index].region(), tensor.dtype(), &member.boxes);
            Ok(())
        })?;
        sink.count_read(stats);
        for mut rows in all.into_iter().map(parking_lot::Mutex::into_inner) {
            sink.send(rows.len, |column| match self.axis_at(column) {
                Some(axis) => Ok(rows.take_axis(axis)),
                None if self.is_label(column) => member.labels[column].to_array_of_size(rows.len).map_err(invalid),
                None => rows
                    .take_values(tensor.dtype(), value_type)
                    .map_err(|error| error.about(format_args!("tensor {:?}", tensor.name()))),
            })?;
        }
        Ok(())
    }
}

#[async_trait]
impl TableProvider for CellTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let is_exact = |filter: &Expr| self.condition(filter).is_some() || self.is_on_labels(filter);
        Ok(filters
            .iter()
            .map(|filter| {
                if is_exact(filter) { TableProviderFilterPushDown::Exact } else { TableProviderFilterPushDown::Inexact }
            })
            .collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (table, rest) = self.narrowed(filters)?;
        let limit = limit.filter(|_| rest.is_empty());
        let rows = table.members.iter().map(|member| member.boxes.rows_of(&member.tensor)).fold(0, u64::saturating_add);
        Produced::new(table.description(), self.schema(), true, move |sink| table.produce(&rest, sink))
            .with_rows(rows)
            .scan(state, projection, &[], limit)
            .await
    }

    async fn insert_into(
        &self,
        _: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match (&self.branch, &self.members[..], operation) {
            (Some(sink), [only], InsertOp::Append) => Ok((sink.plan)(&only.tensor, &sink.branch, input)),
            (.., InsertOp::Append) => plan_err!("this table is read-only; INSERT needs the head of a branch"),
            _ => plan_err!("only INSERT INTO is supported; it sets the listed cells"),
        }
    }
}
