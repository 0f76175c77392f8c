//! Turns one part of a read into rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, new_null_array};
use arrow::datatypes::DataType;
use ndlake_array::{c_strides, nested, volume};
use ndlake_compute::{Boxes, Context, Dependence, Expr, Scan, Stored, as_written, steps_of};
use ndlake_core::internal::Listed;
use ndlake_core::{Error, Region, Result, Selection, Snapshot, Tensor};

use super::parts::Part;
use super::plan::{Form, Reading};
use crate::types::for_spark;

/// About the decoded bytes in a batch of vectors.
const BATCH_BYTES: u64 = 4 << 20;
/// The most bytes of vectors that are read at once, even if that cuts through chunks.
const MAX_READ_BYTES: u64 = 64 << 20;

/// Takes the columns of one batch, in ndlake's own types.
type Columns<'a> = &'a mut dyn FnMut(Vec<ArrayRef>) -> Result<()>;

fn run(scan: &Scan, sink: Columns<'_>) -> Result<()> {
    scan.run(&Context::default(), &mut |batch| sink(batch.columns().to_vec()))
}

fn indices(steps: impl IntoIterator<Item = u64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(steps.into_iter().map(|step| step as i64)))
}

impl Reading {
    /// Gives `sink` the rows of a part, which it reads from the snapshot for which the read was planned.
    pub fn run(&self, snapshot: &Snapshot, part: &Part, sink: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let of_table = self.selection_of(part);
        let mut tensors = Vec::new();
        for (source, whole) in self.sources.iter().zip(self.tensors(snapshot)?) {
            let stored = whole.stored_chunks(&source.selection(&of_table))?;
            let own = stored.iter().filter_map(Listed::of).filter(|chunk| part.has(chunk));
            tensors.push(source.outline.with_chunks(snapshot.lake(), own.collect())?);
        }
        self.rows(&tensors, part, sink)
    }

    /// `tensors` are those of the sources, with only the chunks of the part.
    pub(super) fn rows(
        &self,
        tensors: &[Tensor],
        part: &Part,
        sink: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let schema = self.schema();
        let mut send = |columns: Vec<ArrayRef>| {
            let columns = columns.iter().map(for_spark).collect::<Result<_>>()?;
            sink(RecordBatch::try_new(schema.clone(), columns).map_err(Error::invalid)?)
        };
        let selection = self.selection_of(part);
        let boxes = Boxes::of_selection(&selection);
        match (self.form, self.is_sparse) {
            (Form::Cells, true) => run(&Scan::of_tensor(Stored::raw(tensors[0].clone()), boxes), &mut send),
            (Form::Cells, false) => run(&self.all_cells(tensors, boxes)?, &mut send),
            (Form::Chunks, is_sparse) => {
                // The scan's column 2 is the number of cells.
                let columns: &[usize] = if is_sparse { &[0, 1, 3, 4] } else { &[0, 1, 3] };
                run(&Scan::of_chunks(tensors[0].clone(), boxes).project(columns)?, &mut send)
            }
            (Form::Vectors, true) => self.sparse_vectors(&tensors[0], &selection, &mut send),
            (Form::Vectors, false) => {
                let mut ranges = self.ranges_of_vectors(tensors, &selection.axes()[0], BATCH_BYTES);
                ranges.try_for_each(|range| self.dense_vectors(tensors, &selection.within(&range), &mut send))
            }
        }
    }

    /// A row for every selected cell, with the index or the label of each dimension and the value of each variable.
    fn all_cells(&self, tensors: &[Tensor], boxes: Boxes) -> Result<Scan> {
        let stored = |number: usize| Stored::new(tensors[number].clone(), self.sources[number].coding.clone());
        let all = Vec::from_iter((0..tensors.len()).map(|number| (stored(number), self.sources[number].axes.clone())));
        let mut scan = Scan::of_variables(tensors[0].lake(), &self.shape, boxes, &all)?;

        let rank = self.shape.len();
        let mut columns = Vec::new();
        for dim in 0..rank {
            columns.push(match self.coordinate_of(dim) {
                None => Expr::Column(dim),
                // Such a label becomes the double that it was written as, which is too slow to do for each cell.
                Some(number) if self.sources[number].coding.arrow_type() == DataType::Float32 => {
                    scan.add_values(&stored(number).labels()?, Dependence::Axis(dim))?
                }
                Some(number) => Expr::Column(rank + number),
            });
        }
        columns.extend((rank..rank + self.variables).map(Expr::Column));

        let mut fields = Vec::new();
        for column in columns {
            fields.push((arrow::datatypes::Field::new("", scan.type_of(&column)?, true), column));
        }
        scan.select(fields)
    }

    /// The vectors of the steps that `range` has on its first axis.
    fn dense_vectors(&self, tensors: &[Tensor], range: &Selection, sink: Columns<'_>) -> Result<()> {
        let all_steps = Selection::from_axes(vec![range.axes()[0].clone()]);
        let at_once = (MAX_READ_BYTES / self.vector_bytes(tensors)).max(1);
        for positions in ndlake_array::slabs(&all_steps.shape(), at_once) {
            let steps = all_steps.cut(&positions).axes()[0].clone();
            let rows = steps.len() as usize;
            let selection = self.with_first_axis(steps);
            let values = |number: usize| {
                let source = &self.sources[number];
                source.coding.to_arrow(tensors[number].read(&source.selection(&selection))?)
            };

            let mut columns = vec![match self.coordinate_of(0) {
                Some(number) => as_written(&values(number)?),
                None => indices(steps_of(&selection.axes()[0])),
            }];
            for (number, source) in self.sources[..self.variables].iter().enumerate() {
                if self.unwanted.contains(&number) {
                    columns.push(new_null_array(self.schema().field(number + 1).data_type(), rows));
                } else {
                    columns.push(nested(values(number)?, rows, &self.inner_shape(source))?);
                }
            }
            sink(columns)?;
        }
        Ok(())
    }

    /// The vectors of a sparse tensor that have a cell which is set.
    fn sparse_vectors(&self, tensor: &Tensor, selection: &Selection, sink: Columns<'_>) -> Result<()> {
        let cells = tensor.read_cells(selection)?;
        let mut set = Vec::from_iter(cells.iter());
        set.sort_by_key(|(position, _)| position[0]);
        let vectors = Vec::from_iter(set.chunk_by(|(a, _), (b, _)| a[0] == b[0]));

        let counts = selection.counts();
        let strides = c_strides(&counts[1..], 1);
        let width = volume(&counts[1..]) as usize;
        let all_steps = Selection::from_axes(vec![selection.axes()[0].clone()]);
        let step_at =
            |position: u64| all_steps.cut(&Region { origin: vec![position], extent: vec![1] }).bounds().origin[0];
        for batch in vectors.chunks((BATCH_BYTES as usize / 16 / width.max(1)).max(1)) {
            let mut dense = vec![&tensor.spec().fill[..]; batch.len() * width];
            for (row, vector) in batch.iter().enumerate() {
                for (position, value) in *vector {
                    let offset: i64 = position[1..].iter().zip(&strides).map(|(&at, stride)| at as i64 * stride).sum();
                    dense[row * width + offset as usize] = value;
                }
            }
            let values =
                nested(tensor.dtype().to_arrow(dense.concat())?, batch.len(), &self.inner_shape(&self.sources[0]))?;
            sink(vec![indices(batch.iter().map(|vector| step_at(vector[0].0[0]))), values])?;
        }
        Ok(())
    }
}
