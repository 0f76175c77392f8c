//! Tensors with one block shape, some of them sparse, joined on all their dimensions.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use ndlake_core::{Region, Selection, Tensor};

use crate::boxes::{Boxes, Condition};
use crate::exec::{LakeResult, Produced, Sink};
use crate::gather::{self, CellColumns};

/// The columns are the dimensions, then the tensors. A cell that a sparse one does not store has no row.
#[derive(Debug, Clone)]
pub(crate) struct ZipTable {
    pub schema: SchemaRef,
    pub tensors: Vec<Tensor>,
    pub boxes: Boxes,
}

impl ZipTable {
    fn rank(&self) -> usize {
        self.tensors[0].shape().len()
    }

    fn condition(&self, filter: &Expr) -> Option<Condition> {
        Condition::of(filter, &|name| self.schema.index_of(name).ok().filter(|&column| column < self.rank()))
    }

    pub fn narrowed(&self, filters: &[Expr]) -> ZipTable {
        let conditions = filters.iter().filter_map(|filter| self.condition(filter));
        ZipTable {
            boxes: conditions.fold(self.boxes.clone(), |boxes, condition| boxes.restricted(&condition)),
            ..self.clone()
        }
    }

    /// Block by block of a sparse tensor, each of whose cells is looked up in the others' same block.
    fn produce(&self, sink: &mut Sink) -> LakeResult<()> {
        let sparse =
            Vec::from_iter((0..self.tensors.len()).filter(|&index| self.tensors[index].spec().layout.is_sparse()));
        gather::plan(&self.tensors[sparse[0]], &self.boxes, |chunks| {
            for region in chunks.iter().map(|chunk| chunk.region()) {
                let read = |tensor: &Tensor| {
                    tensor.read_cells(&Selection::of_region(&Region::of_chunk(
                        &region.origin,
                        &region.extent,
                        tensor.shape(),
                    )))
                };
                let cells = self.tensors.iter().map(read).collect::<LakeResult<Vec<_>>>()?;
                let maps: Vec<HashMap<&[u64], &[u8]>> = cells.iter().map(|cells| cells.iter().collect()).collect();
                let (mut rows, mut values) =
                    (CellColumns::new((0..self.rank()).map(|_| true)), vec![Vec::new(); maps.len()]);
                for (position, _) in cells[sparse[0]]
                    .iter()
                    .filter(|(position, _)| sparse.iter().all(|&index| maps[index].contains_key(position)))
                {
                    let point: Vec<u64> = position.iter().zip(&region.origin).map(|(at, low)| at + low).collect();
                    if self.boxes.0.iter().any(|selection| selection.contains(&point)) {
                        rows.push(&point, &[]);
                        for ((values, map), tensor) in values.iter_mut().zip(&maps).zip(&self.tensors) {
                            values.extend_from_slice(map.get(position).copied().unwrap_or(&tensor.spec().fill));
                        }
                    }
                }
                sink.send(rows.len, |column| match column.checked_sub(self.rank()) {
                    Some(index) => self.tensors[index].dtype().to_arrow(std::mem::take(&mut values[index])),
                    None => Ok(rows.take_axis(column)),
                })?;
            }
            Ok(())
        })
    }
}

#[async_trait]
impl TableProvider for ZipTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        use TableProviderFilterPushDown::{Exact, Unsupported};
        Ok(filters.iter().map(|filter| if self.condition(filter).is_some() { Exact } else { Unsupported }).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let table = self.narrowed(filters);
        let rows = table.tensors.iter().map(|tensor| table.boxes.rows_of(tensor)).max().unwrap_or(0);
        let description = format!("{:?} chunk by chunk", Vec::from_iter(table.tensors.iter().map(Tensor::name)));
        let produce = move |sink: &mut Sink| sink.counting(table.tensors[0].lake(), |sink| table.produce(sink));
        Produced::new(description, self.schema(), false, produce)
            .with_rows(rows)
            .scan(state, projection, &[], limit)
            .await
    }
}
