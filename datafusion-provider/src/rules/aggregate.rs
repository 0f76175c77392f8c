//! `count`, `min`, `max`, `sum` and `avg` of `value`, grouped by dimensions, by their quotients
//! or by tensor. A chunk that lies in one group is answered from its statistics.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Aggregate, BinaryExpr, Expr, LogicalPlan, Operator};
use ndlake_core::{Chunk, ChunkInfo, Kind, Region, Selection};
use parking_lot::Mutex;

use super::accumulate::{Grouping, Needs, Totals};
use super::flat::{Leaf, flatten, leaf_column, leaf_index, replacement, resolve};
use crate::cells::CellTable;
use crate::exec::{LakeResult, Produced, Sink, invalid};

#[derive(Clone, Copy, PartialEq)]
enum Output {
    /// The group's quotient along an axis.
    Quotient(usize),
    Label(usize),
    Count,
    Min,
    Max,
    Sum,
    Mean,
}

/// The axis and the divisor of `d` or `d / k`.
fn quotient(expr: &Expr, table: &CellTable) -> Option<(usize, u64)> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right }) => match right.as_literal()? {
            ScalarValue::Int64(Some(divisor @ 1..)) => Some((table.axis_at(leaf_index(left)?)?, *divisor as u64)),
            _ => None,
        },
        _ => Some((table.axis_at(leaf_index(expr)?)?, 1)),
    }
}

fn function(expr: &Expr, table: &CellTable, kind: Kind) -> Option<Output> {
    let Expr::AggregateFunction(call) = expr else { return None };
    let ([argument], false, None, []) =
        (&call.params.args[..], call.params.distinct, &call.params.filter, &call.params.order_by[..])
    else {
        return None;
    };
    let (inner, cast) =
        if let Expr::Cast(cast) = argument { (&*cast.expr, Some(cast.field.data_type())) } else { (argument, None) };
    let is_widened = cast.is_none_or(|to| {
        matches!(
            (to, kind),
            (DataType::Float64, _) | (DataType::Int64, Kind::Signed) | (DataType::UInt64, Kind::Unsigned)
        )
    });
    match call.func.name() {
        "count" if argument.as_literal().is_some_and(|literal| !literal.is_null()) => Some(Output::Count),
        _ if !is_widened || leaf_index(inner)? != table.value_column() => None,
        "count" => Some(Output::Count),
        "min" => Some(Output::Min),
        "max" => Some(Output::Max),
        "sum" => Some(Output::Sum),
        "avg" => Some(Output::Mean),
        _ => None,
    }
}

pub(super) fn fuse(node: &Aggregate) -> Option<LogicalPlan> {
    let flat = flatten(&node.input).filter(|flat| flat.predicates.is_empty())?;
    let Leaf::Cells(table) = flat.leaf else { return None };
    let first = &table.members.first()?.tensor;
    let (kind, is_plain) = (
        first.dtype().kind(),
        table.is_uncast()
            && table
                .members
                .iter()
                .all(|member| member.boxes.0.len() <= 1 && member.tensor.dtype().kind() == first.dtype().kind()),
    );
    let (mut outputs, mut divisors) = (Vec::new(), vec![None; table.rank]);
    for expr in &node.group_expr {
        let expr = resolve(expr, node.input.schema(), &flat.columns)?;
        outputs.push(match quotient(&expr, &table) {
            Some((axis, divisor))
                if table.members.len() == 1
                    && axis < first.shape().len()
                    && divisors[axis].replace(divisor).is_none() =>
            {
                Output::Quotient(axis)
            }
            _ => Output::Label(leaf_index(&expr).filter(|&column| table.is_label(column))?),
        });
    }
    for expr in &node.aggr_expr {
        outputs.push(function(&resolve(expr, node.input.schema(), &flat.columns)?, &table, kind)?);
    }
    // Members with the same labels share a group.
    let labels = |member: usize| {
        outputs
            .iter()
            .filter_map(|output| {
                if let Output::Label(column) = output { Some(&table.members[member].labels[*column]) } else { None }
            })
            .collect::<Vec<_>>()
    };
    let mut firsts = std::collections::HashMap::new();
    let groups: Vec<usize> =
        (0..table.members.len()).map(|member| *firsts.entry(labels(member)).or_insert(member)).collect();
    let needs = Needs {
        sum: outputs.iter().any(|output| matches!(output, Output::Sum | Output::Mean)),
        range: outputs.iter().any(|output| matches!(output, Output::Min | Output::Max)),
    };
    // Statistics cannot help where each step of a chunk's rows is a group.
    let is_fine = divisors.last() == Some(&Some(1)) && !first.spec().layout.is_sparse();
    if is_fine && let Some(plan) = super::reduce::fuse(node) {
        return Some(plan);
    }
    let size = table.members[0].boxes.0.first().map_or(1, |selection| Grouping::new(selection, &divisors).size());
    let threads = crate::exec::threads() as u64;
    if !is_plain
        || !matches!(kind, Kind::Float | Kind::Signed | Kind::Unsigned)
        || size.saturating_mul(needs.bytes_per_group(kind) * threads) > first.lake().options().memory_budget as u64 / 2
    {
        return None;
    }
    let fields: Vec<Field> = node
        .schema
        .fields()
        .iter()
        .enumerate()
        .map(|(index, field)| (**field).clone().with_name(format!("c{index}")))
        .collect();
    let (description, schema) = (format!("aggregate of {}", table.description()), Arc::new(Schema::new(fields)));
    let columns = (0..outputs.len()).map(leaf_column).collect();
    let reduction = Reduction {
        types: schema.fields().iter().map(|field| field.data_type().clone()).collect(),
        has_keys: !node.group_expr.is_empty(),
        table,
        outputs,
        divisors,
        groups,
        needs,
        kind,
    };
    replacement(
        Arc::new(Produced::new(description, schema, false, move |sink| reduction.run(sink))),
        Vec::new(),
        columns,
        &node.schema,
    )
}

struct Reduction {
    table: CellTable,
    outputs: Vec<Output>,
    types: Vec<DataType>,
    has_keys: bool,
    divisors: Vec<Option<u64>>,
    /// For each member, the first with the same labels.
    groups: Vec<usize>,
    needs: Needs,
    kind: Kind,
}

impl Reduction {
    fn run(&self, sink: &mut Sink) -> LakeResult<()> {
        let mut results: std::collections::BTreeMap<usize, (Grouping, Totals)> = Default::default();
        for (index, member) in self.table.members.iter().enumerate() {
            let nothing = Selection::of_region(&Region::whole(&vec![0; member.tensor.shape().len()]));
            let grouping = Grouping::new(member.boxes.0.first().unwrap_or(&nothing), &self.divisors);
            let totals = member.boxes.0.first().map_or_else(
                || Ok(Totals::new(grouping.size() as usize, self.kind, self.needs)),
                |selection| self.reduce(&member.tensor, selection, &grouping, sink),
            )?;
            match results.get_mut(&self.groups[index]) {
                Some((_, sum)) => sum.merge(&totals),
                None => drop(results.insert(self.groups[index], (grouping, totals))),
            }
        }
        for (member, (grouping, totals)) in results {
            let rows: Vec<usize> =
                (0..totals.counts.len()).filter(|&group| totals.counts[group] > 0 || !self.has_keys).collect();
            for rows in rows.chunks(1 << 16) {
                sink.send(rows.len(), |column| {
                    let values =
                        self.column(self.outputs[column], &self.types[column], member, (&grouping, &totals), rows)?;
                    arrow::compute::cast(&values, &self.types[column]).map_err(invalid)
                })?;
            }
        }
        Ok(())
    }

    fn column(
        &self,
        output: Output,
        to: &DataType,
        member: usize,
        (grouping, totals): (&Grouping, &Totals),
        rows: &[usize],
    ) -> LakeResult<ArrayRef> {
        let groups = || rows.iter().map(|&group| Some(group).filter(|&group| totals.counts[group] > 0));
        let value = |group| match output {
            Output::Min => totals.bound(group, 0),
            Output::Max => totals.bound(group, 1),
            _ => totals.sum(group),
        };
        let whole = |group| if let ndlake_core::Scalar::Int(whole) = value(group) { whole } else { 0 };
        Ok(match output {
            Output::Label(column) => {
                self.table.members[member].labels[column].to_array_of_size(rows.len()).map_err(invalid)?
            }
            Output::Quotient(axis) => {
                Arc::new(Int64Array::from_iter_values(rows.iter().map(|&group| grouping.quotient(group, axis) as i64)))
            }
            Output::Count => {
                Arc::new(Int64Array::from_iter_values(rows.iter().map(|&group| totals.counts[group] as i64)))
            }
            Output::Mean => Arc::new(
                groups()
                    .map(|group| group.map(|group| value(group).to_f64() / totals.counts[group] as f64))
                    .collect::<Float64Array>(),
            ),
            _ if to.is_floating() => {
                Arc::new(groups().map(|group| group.map(|group| value(group).to_f64())).collect::<Float64Array>())
            }
            // Sums of integers wrap, as DataFusion's do.
            _ if self.kind == Kind::Unsigned => {
                Arc::new(groups().map(|group| group.map(|group| whole(group) as u64)).collect::<UInt64Array>())
            }
            _ => Arc::new(groups().map(|group| group.map(|group| whole(group) as i64)).collect::<Int64Array>()),
        })
    }

    fn reduce(
        &self,
        tensor: &ndlake_core::Tensor,
        selection: &Selection,
        grouping: &Grouping,
        sink: &Sink,
    ) -> LakeResult<Totals> {
        let (fresh, is_sparse) =
            (|| Totals::new(grouping.size() as usize, self.kind, self.needs), tensor.spec().layout.is_sparse());
        // Each thread borrows one, and they are merged at the end.
        let (pool, mut touched) = (Mutex::new(vec![fresh()]), 0);
        for chunks in (is_sparse || self.needs.sum || self.needs.range)
            .then(|| tensor.plan(selection))
            .transpose()?
            .into_iter()
            .flatten()
        {
            let mut edges: Vec<ChunkInfo> = Vec::new();
            for chunk in chunks? {
                touched += 1;
                match (grouping.only_group(chunk.region()).filter(|_| selection.covers(chunk.region())), chunk.stats())
                {
                    (Some(group), Some(stats)) => (pool.lock()[0].add_stats(group, &stats), sink.count_summarised(1)).1,
                    _ => edges.push(chunk),
                }
            }
            sink.count_read(tensor.read_chunks_for(Some(selection), &edges, |index, chunk| {
                let mut totals = pool.lock().pop().unwrap_or_else(fresh);
                match chunk {
                    Chunk::Dense(cells) => {
                        totals.add_dense(tensor.dtype(), &cells, edges[index].region(), selection, grouping)
                    }
                    Chunk::Sparse(cells) => totals.add_sparse(tensor.dtype(), &cells, selection, grouping),
                }
                pool.lock().push(totals);
                Ok(())
            })?);
        }
        sink.count_skipped(tensor.grid_size().saturating_sub(touched));
        let mut totals =
            pool.into_inner().into_iter().reduce(|mut sum, other| (sum.merge(&other), sum).1).unwrap_or_else(fresh);
        if !is_sparse {
            totals.counts = grouping.dense_counts(selection);
        }
        Ok(totals)
    }
}
