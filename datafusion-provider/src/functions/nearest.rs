//! `nearest(tensor, vector, k)`: the vectors along the last axis that are most like the given one. It looks at them all.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, UInt64Array};
use arrow::datatypes::{DataType, Field, Float32Type, Schema};
use ndlake_array::kernels::vectorised;
use ndlake_core::{Region, Selection, Snapshot, fail};

use super::arguments::Arguments;
use super::operand::{Operand, doubles, room};
use crate::exec::{LakeResult, Produced, Provider, Sink, invalid, threads};
use crate::gather::dim_fields;
use crate::grid::accumulators::sum;
use crate::grid::table::Column;

const MAX_RESULTS: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Metric {
    Dot,
    Cosine,
    L2,
}

struct Search {
    operand: Operand,
    vector: Vec<f64>,
    metric: Metric,
    count: usize,
    room: u64,
}

impl Search {
    fn scores<T: Copy + Into<f64>>(&self, cells: &[T]) -> Vec<f64> {
        let (vector, mut scores) = (&self.vector[..], vec![0.0; cells.len() / self.vector.len()]);
        let length = sum(vector, vector, |a, b| a * b).sqrt();
        vectorised(
            #[inline(always)]
            || {
                for (score, row) in scores.iter_mut().zip(cells.chunks_exact(vector.len())) {
                    *score = match self.metric {
                        Metric::Dot => sum(row, vector, |&a, b| a.into() * b),
                        Metric::Cosine => {
                            sum(row, vector, |&a, b| a.into() * b)
                                / (length * sum(row, row, |&a, _| a.into() * a.into()).sqrt())
                        }
                        Metric::L2 => sum(row, vector, |&a, b| (a.into() - b) * (a.into() - b)).sqrt(),
                    };
                }
            },
        );
        scores
    }

    /// Keeps the best, in order. Of equals the first wins.
    fn trim(&self, found: &mut Vec<(f64, Vec<u64>)>) {
        let sign = if self.metric == Metric::L2 { 1.0 } else { -1.0 };
        found.sort_unstable_by(|a, b| (sign * a.0 + 0.0).total_cmp(&(sign * b.0 + 0.0)).then_with(|| a.1.cmp(&b.1)));
        found.truncate(self.count);
    }

    /// The vectors in a box that are no worse than `bar`.
    fn search(&self, region: &Region, bar: Option<f64>) -> LakeResult<Vec<(f64, Vec<u64>)>> {
        let cells = self.operand.field.read(&Selection::of_region(region))?;
        let scores = match cells.as_primitive_opt::<Float32Type>().filter(|_| cells.null_count() == 0) {
            Some(singles) => self.scores(singles.values()),
            None => self.scores(&Vec::from_iter(doubles(&cells, false)?.iter().map(|cell| cell.unwrap_or(f64::NAN)))),
        };
        let passes = |score: f64| {
            bar.map_or(!score.is_nan(), |bar| if self.metric == Metric::L2 { score <= bar } else { score >= bar })
        };
        let place = |(row, score): (u64, f64)| {
            let mut point = region.origin.clone();
            region.point_at(row * self.vector.len() as u64, &mut point);
            (score, point)
        };
        let mut found = Vec::from_iter((0..).zip(scores).filter(|pair| passes(pair.1)).map(place));
        self.trim(&mut found);
        Ok(found)
    }

    fn run(&self, is_near: bool, sink: &mut Sink) -> LakeResult<()> {
        let (field, mut best) = (&self.operand.field, Vec::<(f64, Vec<u64>)>::new());
        let (shape, mut chunks) = (field.shape(), field.chunks());
        field.prepare()?;
        chunks[shape.len() - 1] = shape[shape.len() - 1];
        while ndlake_array::volume(&chunks) > self.room
            && let Some(len) = chunks[..shape.len() - 1].iter_mut().max().filter(|len| **len > 1)
        {
            *len = len.div_ceil(2);
        }
        let mut slabs = Selection::all(shape)
            .slabs(&chunks, if is_near { crate::grid::field::UNIT_CELLS } else { self.room })
            .peekable();
        while slabs.peek().is_some() {
            let batch = Vec::from_iter(
                slabs
                    .by_ref()
                    .take(if best.is_empty() { 1 } else { 16 } * threads())
                    .map(|slab| Region::of_chunk(&slab.origin, &slab.extent, shape)),
            );
            let bar = best.get(self.count.wrapping_sub(1)).map(|worst| worst.0);
            best.extend(
                ndlake_core::on_all_cores(batch.len(), |index| self.search(&batch[index], bar))?.into_iter().flatten(),
            );
            self.trim(&mut best);
        }
        sink.send(best.len(), |axis| -> LakeResult<ArrayRef> {
            let steps = best.iter().map(|found| found.1[axis]);
            Ok(match &self.operand.dims[axis].1 {
                _ if axis + 1 == shape.len() => {
                    Arc::new(Float64Array::from_iter_values(best.iter().map(|found| found.0)))
                }
                Column::Labels(_, labels, _) => {
                    arrow::compute::take(labels, &UInt64Array::from_iter_values(steps), None).map_err(invalid)?
                }
                Column::Index(_, first) => {
                    Arc::new(Int64Array::from_iter_values(steps.map(|step| step as i64 + first)))
                }
                Column::Cells(_) => fail!(Invalid, "a dimension has no steps"),
            })
        })
    }
}

pub(super) fn nearest(snapshot: &Snapshot, args: &mut Arguments) -> LakeResult<Provider> {
    let (operand, vector) = (Operand::next(snapshot, args, false)?, args.numbers::<f64>("vector")?.1);
    let Some(count) = args.next("k").map_or(Some(10), |text| text.parse().ok()).filter(|&count| count <= MAX_RESULTS)
    else {
        fail!(Invalid, "k must be a whole number up to {MAX_RESULTS}")
    };
    let metric = match args.next("metric").map(|name| name.to_lowercase()).as_deref() {
        None | Some("dot") => Metric::Dot,
        Some("cosine") => Metric::Cosine,
        Some("l2" | "euclidean") => Metric::L2,
        Some(other) => fail!(Invalid, "unknown metric {other:?}; use dot, cosine or l2"),
    };
    if operand.field.shape().last() != Some(&(vector.len() as u64)) {
        fail!(
            Invalid,
            "the vector has {} numbers, which is not the last length of the shape {:?}",
            vector.len(),
            operand.field.shape()
        );
    }
    let leading = &operand.dims[..operand.dims.len() - 1];
    let typed = |(field, dim): (Field, &(String, Column))| match &dim.1 {
        Column::Labels(_, labels, _) => field.with_data_type(labels.data_type().clone()).with_nullable(true),
        _ => field,
    };
    let dims = dim_fields(&Vec::from_iter(leading.iter().map(|dim| dim.0.clone())), &["score"])
        .into_iter()
        .zip(leading)
        .map(typed);
    let (schema, lake) = (
        Schema::new(Vec::from_iter(dims.chain([Field::new("score", DataType::Float64, false)]))),
        snapshot.lake().clone(),
    );
    let (description, search) = (
        format!("nearest in {}", operand.field.name()),
        Search { operand, vector, metric, count, room: room(snapshot) },
    );
    let produce = move |sink: &mut Sink| sink.counting(&lake, |sink| search.run(crate::exec::is_near(&lake), sink));
    Ok(Arc::new(Produced::new(description, schema.into(), false, produce).with_rows(count as u64)))
}
