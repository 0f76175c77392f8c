//! Several tensors over the same axes as the columns of one table: joins and datasets.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::compute::take;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use ndlake_core::{Region, Selection, Tensor};
use ndlake_dataset::Decoding;

use crate::boxes::{Boxes, Condition, ranges_of};
use crate::cells::{depends_only_on, evaluate};
use crate::exec::{LakeResult, Produced, Sink, cells_at_once, invalid};

use crate::gather::{self, CellColumns, each_run};

#[derive(Debug, Clone)]
pub(crate) struct Variable {
    pub tensor: Tensor,
    /// For each of its axes, the table's. It is repeated along the others.
    pub axes: Vec<usize>,
    pub decoding: Decoding,
}

/// The columns are the dimensions, then the variables.
#[derive(Debug, Clone)]
pub(crate) struct ZipTable {
    pub schema: SchemaRef,
    /// For each dimension, the values that stand for its indices.
    pub labels: Vec<Option<ArrayRef>>,
    /// The first has all axes, in order.
    pub variables: Vec<Variable>,
    pub boxes: Boxes,
    /// Whether a cell that a sparse variable does not store has no row, as in a join.
    pub is_join: bool,
}

impl ZipTable {
    fn axis_of(&self, name: &str) -> Option<usize> {
        self.schema.index_of(name).ok().filter(|&column| column < self.labels.len())
    }

    fn on_indices(&self, filter: &Expr) -> Option<Condition> {
        Condition::of(filter, &|name| self.axis_of(name).filter(|&axis| self.labels[axis].is_none()))
    }

    /// The axis on whose labels alone `filter` depends.
    fn labelled_axis(&self, filter: &Expr) -> Option<(usize, &ArrayRef)> {
        let axis = self.axis_of(&filter.column_refs().iter().next()?.name)?;
        Some((axis, self.labels[axis].as_ref()?))
            .filter(|_| depends_only_on(filter, |name| self.axis_of(name) == Some(axis)))
    }

    /// Filters on labels are evaluated on the labels, so their order and type do not matter.
    pub fn narrowed(&self, filters: &[Expr]) -> Result<ZipTable> {
        let mut table = self.clone();
        for filter in filters {
            let condition = match self.labelled_axis(filter) {
                Some((axis, labels)) => {
                    let passes = evaluate(
                        filter,
                        &RecordBatch::try_new(self.schema.project(&[axis])?.into(), vec![labels.clone()])?,
                    )?;
                    Some(Condition::on(axis, ranges_of(passes.values().set_indices().map(|index| index as u64))))
                }
                None => self.on_indices(filter),
            };
            condition.iter().for_each(|condition| table.boxes = table.boxes.restricted(condition));
        }
        Ok(table)
    }

    fn send(
        &self,
        mut rows: CellColumns,
        mut values: impl FnMut(&Variable, usize) -> LakeResult<ArrayRef>,
        sink: &mut Sink,
    ) -> LakeResult<()> {
        let rank = self.labels.len();
        let wanted = sink.columns.iter().filter_map(|column| column.checked_sub(rank));
        let columns: HashMap<usize, ArrayRef> = wanted
            .map(|index| Ok((rank + index, values(&self.variables[index], index)?)))
            .collect::<LakeResult<_>>()?;
        sink.send(rows.len, |column| match self.labels.get(column) {
            Some(Some(labels)) => take(labels, &rows.take_axis(column), None).map_err(invalid),
            Some(None) => Ok(rows.take_axis(column)),
            None => Ok(columns[&column].clone()),
        })
    }

    /// Slab by slab, each variable read for the same selection.
    fn produce_dense(&self, sink: &mut Sink) -> LakeResult<()> {
        let (leader, rank) = (&self.variables[0].tensor, self.labels.len());
        let chunks = leader.spec().layout.chunks().filter(|_| !leader.spec().layout.is_sparse()).map_or_else(
            || {
                ndlake_core::slabs(leader.shape(), cells_at_once(leader))
                    .next()
                    .map_or(vec![1; rank], |slab| slab.extent)
            },
            <[u64]>::to_vec,
        );
        for (index, selection) in self.boxes.0.iter().enumerate() {
            for slab in selection.slabs(&chunks, cells_at_once(leader)) {
                let (part, earlier) = (selection.within(&slab), Boxes(self.boxes.0[..index].to_vec()).within(&slab));
                let mut rows = CellColumns::new((0..rank).map(|axis| sink.wants(axis) || !earlier.0.is_empty()));
                each_run(&part, &Region::of_chunk(&slab.origin, &slab.extent, leader.shape()), &mut |point, _, run| {
                    rows.push_run(point, run)
                });
                let mut kept = None;
                if !earlier.0.is_empty() {
                    let (all, kept) = (
                        std::mem::replace(&mut rows, CellColumns::new((0..rank).map(|_| true))),
                        kept.insert(Vec::new()),
                    );
                    for row in 0..all.len {
                        let point: Vec<u64> = (0..rank).map(|axis| all.coordinates(axis)[row] as u64).collect();
                        if !earlier.0.iter().any(|selection| selection.contains(&point)) {
                            rows.push(&point, &[]);
                            kept.push(row as u64);
                        }
                    }
                }
                let kept = kept.map(UInt64Array::from);
                self.send(
                    rows,
                    |variable, _| {
                        variable.read(&part).and_then(|values| {
                            kept.as_ref().map_or(Ok(values.clone()), |kept| take(&values, kept, None).map_err(invalid))
                        })
                    },
                    sink,
                )?;
            }
        }
        Ok(())
    }

    /// Block by block of a sparse variable, each of whose cells is looked up in the others' same block.
    fn produce_sparse(&self, leader: &Tensor, sink: &mut Sink) -> LakeResult<()> {
        gather::plan(leader, &self.boxes, |chunks| {
            for chunk in &chunks {
                let (region, mut cells) = (chunk.region(), Vec::new());
                for variable in &self.variables {
                    let inside = Region::of_chunk(&region.origin, &region.extent, variable.tensor.shape());
                    cells.push(variable.tensor.read_cells(&Selection::of_region(&inside))?);
                }
                let maps: Vec<HashMap<&[u64], &[u8]>> = cells.iter().map(|cells| cells.iter().collect()).collect();
                let sparse: Vec<usize> =
                    (0..maps.len()).filter(|&index| self.variables[index].tensor.spec().layout.is_sparse()).collect();
                let (mut rows, mut values) =
                    (CellColumns::new(self.labels.iter().map(|_| true)), vec![Vec::new(); maps.len()]);
                for (position, _) in cells[sparse[0]]
                    .iter()
                    .filter(|(position, _)| sparse.iter().all(|&index| maps[index].contains_key(position)))
                {
                    let point: Vec<u64> = position.iter().zip(&region.origin).map(|(at, low)| at + low).collect();
                    if self.boxes.0.iter().any(|selection| selection.contains(&point)) {
                        rows.push(&point, &[]);
                        for ((values, map), variable) in values.iter_mut().zip(&maps).zip(&self.variables) {
                            values
                                .extend_from_slice(map.get(position).copied().unwrap_or(&variable.tensor.spec().fill));
                        }
                    }
                }
                self.send(
                    rows,
                    |variable, index| variable.tensor.dtype().to_arrow(std::mem::take(&mut values[index])),
                    sink,
                )?;
            }
            Ok(())
        })
    }
}

impl Variable {
    /// A value for each cell of the table's `selection`, in C order.
    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        let own = Selection::from_axes(
            self.axes.iter().map(|&axis| ndlake_core::Axis::new(selection.axes()[axis].runs())).collect(),
        );
        let values = self.decoding.apply(self.tensor.dtype(), self.tensor.read(&own)?)?;
        if self.axes.iter().copied().eq(0..selection.axes().len()) {
            return Ok(values);
        }
        let (counts, mut strides, mut stride) = (selection.shape(), vec![0; selection.axes().len()], 1);
        for &axis in self.axes.iter().rev() {
            strides[axis] += stride;
            stride *= counts[axis];
        }
        let indices = counts.iter().zip(strides).fold(vec![0], |indices: Vec<u64>, (&count, stride)| {
            indices.iter().flat_map(|first| (0..count).map(move |at| first + at * stride)).collect()
        });
        take(&values, &UInt64Array::from(indices), None).map_err(invalid)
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
        let is_exact = |filter: &Expr| self.labelled_axis(filter).is_some() || self.on_indices(filter).is_some();
        Ok(filters
            .iter()
            .map(|filter| {
                if is_exact(filter) {
                    TableProviderFilterPushDown::Exact
                } else {
                    TableProviderFilterPushDown::Unsupported
                }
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
        let table = self.narrowed(filters)?;
        let rows = table.variables.iter().map(|variable| table.boxes.rows_of(&variable.tensor)).max().unwrap_or(0);
        let description = format!(
            "{:?} chunk by chunk",
            table.variables.iter().map(|variable| variable.tensor.name()).collect::<Vec<_>>()
        );
        let produce = move |sink: &mut Sink| {
            let sparse = table
                .variables
                .iter()
                .map(|variable| &variable.tensor)
                .find(|tensor| table.is_join && tensor.spec().layout.is_sparse());
            sink.counting(table.variables[0].tensor.lake(), |sink| match sparse {
                Some(leader) => table.produce_sparse(leader, sink),
                None => table.produce_dense(sink),
            })
        };
        Produced::new(description, self.schema(), false, produce)
            .with_rows(rows)
            .scan(state, projection, &[], limit)
            .await
    }
}
