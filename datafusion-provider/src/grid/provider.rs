//! A grid as a table that DataFusion scans.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;

use super::table::{GridTable, Unit};
use crate::exec::{LakeResult, Produced, Sink, invalid, threads};

impl GridTable {
    /// The rows come in the order of the units, and all cores work on the next few.
    fn produce(mut self, sink: &mut Sink) -> LakeResult<()> {
        let used = sink.columns.to_vec();
        self.prepare(&used)?;
        let mut units = self.units(&used).peekable();
        while units.peek().is_some() {
            let batch: Vec<Unit> = units.by_ref().take(threads()).collect();
            let read = |index: usize| {
                let (cells, fresh) = (&batch[index].cells, batch[index].fresh());
                let column = |&column: &usize| {
                    let values = self.columns[column].read(cells)?;
                    fresh
                        .as_ref()
                        .map_or(Ok(values.clone()), |fresh| arrow::compute::filter(&values, fresh).map_err(invalid))
                };
                let rows = fresh.as_ref().map_or(cells.volume() as usize, |fresh| fresh.true_count());
                Ok((rows, used.iter().map(column).collect::<LakeResult<Vec<ArrayRef>>>()?))
            };
            for (rows, columns) in ndlake_core::on_all_cores(batch.len(), read)? {
                sink.send(rows, |column| Ok(columns[used.iter().position(|&own| own == column).unwrap_or(0)].clone()))?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl TableProvider for GridTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        use TableProviderFilterPushDown::{Exact, Unsupported};
        filters.iter().map(|filter| Ok(if self.condition(filter)?.is_some() { Exact } else { Unsupported })).collect()
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let table = self.narrowed(filters)?;
        let (description, rows) = (format!("{} chunk by chunk", table.description()), table.boxes.volume());
        let produce = move |sink: &mut Sink| sink.counting(&table.lake, |sink| table.clone().produce(sink));
        Produced::new(description, self.schema(), false, produce)
            .with_rows(rows)
            .scan(state, projection, &[], limit)
            .await
    }
}
