//! `INSERT`, `UPDATE` and `DELETE`: each is one version, and writes only the chunks that it changes.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::dataframe::DataFrame;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, ident};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};
use ndlake_core::{Duplicates, Region, Selection, Source, Tensor, Transaction, fail};

use super::source::{Batches, Computing, Rows};
use crate::exec::{LakeResult, external, lake_error};
use crate::rules::dense::{Dense, boxes_of};
use crate::runtime::{note_commit, write_apart};

/// A tensor at the head of a branch.
#[derive(Debug, Clone)]
pub(crate) struct Changed {
    pub tensor: Tensor,
    pub branch: String,
}

impl Changed {
    /// `work` gives the number of cells.
    async fn commit(
        self,
        verb: &'static str,
        work: impl FnOnce(&mut Transaction, &Tensor) -> LakeResult<u64> + Send + 'static,
    ) -> LakeResult<u64> {
        write_apart(move || {
            // From the version that the query reads, so that a change since then is a conflict.
            let mut tx = self.tensor.lake().begin_from(&self.branch, self.tensor.version())?;
            // Rows come in no order, so there is no last one to prefer.
            tx.on_duplicates(Duplicates::Error);
            let count = work(&mut tx, &self.tensor)?;
            tx.commit(&format!("{verb} {}", self.tensor.name()))?;
            note_commit();
            Ok(count)
        })
        .await
    }

    async fn set_rows(self, verb: &'static str, batches: SendableRecordBatchStream) -> LakeResult<u64> {
        let rows = Rows::new(Batches::new(batches), self.tensor.dtype(), self.tensor.shape().len());
        self.commit(verb, move |tx, tensor| tx.set_cells(tensor.name(), &rows).map(|()| rows.count.into_inner())).await
    }

    /// `rows` has each cell concerned with its new value.
    pub async fn update(self, rows: DataFrame) -> LakeResult<u64> {
        let rank = self.tensor.shape().len();
        if let LogicalPlan::Projection(new) = rows.logical_plan() {
            let is_kept = |(expr, field): (&Expr, &arrow::datatypes::FieldRef)| {
                expr.clone().unalias().try_as_col().is_some_and(|column| column.name == *field.name())
            };
            if !new.expr.iter().zip(new.schema.fields()).take(rank).all(is_kept) {
                fail!(Invalid, "UPDATE can set only value; to move cells, INSERT them at their new place");
            }
        }
        let dense = Dense::of(&rows.clone().into_optimized_plan().map_err(lake_error)?);
        let Some(Dense { dims, field, .. }) =
            dense.filter(|dense| !self.tensor.dtype().is_text() && dense.dims.iter().all(|dim| dim.labels.is_none()))
        else {
            return self.set_rows("UPDATE", rows.execute_stream().await.map_err(lake_error)?).await;
        };
        let region = Region { origin: dims.iter().map(|dim| dim.first).collect(), extent: field.shape().to_vec() };
        self.commit("UPDATE", move |tx, tensor| {
            field.prepare()?;
            let cells = Computing { field, dtype: tensor.dtype(), takes_nulls: false };
            tx.assign(tensor.name(), &Selection::of_region(&region), Source::Dense(&cells)).map(|()| region.volume())
        })
        .await
    }

    /// Gives the cells of `rows` the fill value.
    pub async fn delete(self, rows: DataFrame) -> LakeResult<u64> {
        let boxes = boxes_of(&rows.clone().into_optimized_plan().map_err(lake_error)?).map(|boxes| boxes.0);
        if let Some([selection]) =
            boxes.as_deref().filter(|boxes| boxes.iter().flat_map(Selection::axes).all(|axis| axis.as_run().is_some()))
        {
            let (selection, count) = (selection.clone(), rows.count().await.map_err(lake_error)? as u64);
            return self
                .commit("DELETE FROM", move |tx, tensor| tx.clear(tensor.name(), &selection).map(|()| count))
                .await;
        }
        let dims =
            Vec::from_iter(rows.schema().fields()[..self.tensor.shape().len()].iter().map(|dim| ident(dim.name())));
        let batches = Batches::new(rows.select(dims).map_err(lake_error)?.execute_stream().await.map_err(lake_error)?);
        self.commit("DELETE FROM", move |tx, tensor| {
            let fills = Fills { rows: parking_lot::Mutex::new(batches), tensor, count: 0.into() };
            tx.set_cells(tensor.name(), &fills).map(|()| fills.count.into_inner())
        })
        .await
    }
}

/// Rows of coordinates, each with the very bits of the fill value.
struct Fills<'a> {
    rows: parking_lot::Mutex<Batches>,
    tensor: &'a Tensor,
    count: std::sync::atomic::AtomicU64,
}

impl ndlake_core::SparseSource for Fills<'_> {
    fn dtype(&self) -> ndlake_core::DType {
        self.tensor.dtype()
    }

    fn rank(&self) -> usize {
        self.tensor.shape().len()
    }

    fn shape(&self) -> Option<Vec<u64>> {
        None
    }

    fn stream(&self, sink: &mut dyn FnMut(&ndlake_core::Cells) -> LakeResult<()>) -> LakeResult<()> {
        self.rows.lock().try_for_each(|batch| {
            let batch = batch?;
            let axes = batch
                .columns()
                .iter()
                .map(|axis| ndlake_core::DType::Int64.cells_from_arrow(axis).map(Into::into))
                .collect::<LakeResult<Vec<_>>>()?;
            self.count.fetch_add(batch.num_rows() as u64, std::sync::atomic::Ordering::Relaxed);
            sink(&ndlake_core::Cells::from_axes(self.dtype(), &axes, self.tensor.spec().fill.repeat(batch.num_rows()))?)
        })
    }
}

#[derive(Debug)]
struct Insert {
    target: Changed,
    schema: SchemaRef,
}

pub(crate) fn insert(tensor: &Tensor, branch: &str, input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
    let sink = Insert { target: Changed { tensor: tensor.clone(), branch: branch.to_owned() }, schema: input.schema() };
    Arc::new(DataSinkExec::new(input, Arc::new(sink), None))
}

impl DisplayAs for Insert {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tensor {:?}", self.target.tensor.name())
    }
}

#[async_trait]
impl DataSink for Insert {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    async fn write_all(&self, batches: SendableRecordBatchStream, _: &Arc<TaskContext>) -> Result<u64> {
        self.target.clone().set_rows("INSERT INTO", batches).await.map_err(external)
    }
}
