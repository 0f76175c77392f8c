//! Counts and sums grouped by one expression of the cells. They are combined as the cells go by, in a small
//! table that sheds a row when two keys meet in it, and DataFusion adds up those rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, Float64Array, Int64Array, make_array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{DataType, Field, Float64Type, Schema};
use datafusion::functions_aggregate::sum::sum;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, cast, ident};

use super::flat::{for_aggregates, leaf_column, named, resolve};
use crate::exec::{LakeResult, Produced, Sink, invalid, threads};
use crate::grid::program::{Piece, Program};

const SLOTS: usize = 1 << 12;

/// The cells of one key, and the number and the sum of their weights that are not NULL.
#[derive(Clone, Copy, Default)]
struct Bin {
    key: u64,
    cells: i64,
    weights: i64,
    sum: f64,
}

struct Bins {
    /// The last is for the key NULL.
    slots: Vec<Bin>,
    shed: Vec<Bin>,
}

impl Bins {
    #[inline(always)]
    fn of(&mut self, key: u64) -> &mut Bin {
        let bin = &mut self.slots[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOTS.ilog2())) as usize];
        if bin.key != key {
            let old = std::mem::replace(bin, Bin { key, ..Bin::default() });
            self.shed.extend((old.cells > 0).then_some(old));
        }
        bin
    }

    fn add<K: Copy + Into<u64>>(&mut self, keys: &[K], Piece { mask, values, .. }: &Piece) {
        let weights = values.get(1).map(|weights| weights.as_primitive::<Float64Type>());
        if mask.is_none() && weights.is_none() && values[0].null_count() == 0 {
            return keys[..values[0].len()].iter().for_each(|&key| self.of(key.into()).cells += 1);
        }
        for cell in (0..values[0].len()).filter(|&cell| mask.as_ref().is_none_or(|mask| mask.value(cell))) {
            let bin = if values[0].is_null(cell) { &mut self.slots[SLOTS] } else { self.of(keys[cell].into()) };
            bin.cells += 1;
            if let Some(weights) = weights.filter(|weights| weights.is_valid(cell)) {
                (bin.weights, bin.sum) = (bin.weights + 1, bin.sum + weights.value(cell));
            }
        }
    }
}

fn send(bins: &[Bin], is_null: bool, key_type: &DataType, sink: &mut Sink) -> LakeResult<()> {
    let (bins, width) =
        (Vec::from_iter(bins.iter().filter(|bin| bin.cells > 0)), key_type.primitive_width().unwrap_or(8));
    sink.send(bins.len(), |column| -> LakeResult<ArrayRef> {
        Ok(match column {
            0 => {
                let keys = Buffer::from_iter(bins.iter().flat_map(|bin| bin.key.to_le_bytes().into_iter().take(width)));
                let data = ArrayData::builder(key_type.clone()).len(bins.len()).add_buffer(keys).align_buffers(true);
                make_array(data.nulls(is_null.then(|| NullBuffer::new_null(bins.len()))).build().map_err(invalid)?)
            }
            1 => Arc::new(Int64Array::from_iter_values(bins.iter().map(|bin| bin.cells))),
            2 => Arc::new(Int64Array::from_iter_values(bins.iter().map(|bin| bin.weights))),
            _ => Arc::new(Float64Array::from_iter(bins.iter().map(|bin| Some(bin.sum).filter(|_| bin.weights > 0)))),
        })
    })
}

fn produce(program: &Program, sink: &mut Sink) -> LakeResult<()> {
    let (program, key_type) = (program.prepared()?, &program.types[0]);
    let mut units = program.table.units(&program.used).peekable();
    while units.peek().is_some() {
        let fresh = || Bins { slots: vec![Bin::default(); SLOTS + 1], shed: Vec::new() };
        let all = program.fold(units.by_ref().take(4 * threads()), fresh, |bins, unit| {
            program.run(unit, |piece| {
                let data = piece.values[0].to_data();
                match key_type.primitive_width() {
                    Some(1) => bins.add(data.buffer::<u8>(0), &piece),
                    Some(2) => bins.add(data.buffer::<u16>(0), &piece),
                    Some(4) => bins.add(data.buffer::<u32>(0), &piece),
                    _ => bins.add(data.buffer::<u64>(0), &piece),
                }
                Ok(())
            })
        })?;
        for Bins { slots, shed } in all {
            [(&slots[..SLOTS], false), (&slots[SLOTS..], true), (&shed, false)]
                .into_iter()
                .try_for_each(|(bins, is_null)| send(bins, is_null, key_type, sink))?;
        }
    }
    Ok(())
}

pub(super) fn fuse(node: &Aggregate) -> Option<LogicalPlan> {
    let ((table, flat), [key]) = (for_aggregates(&node.input)?, &node.group_expr[..]) else { return None };
    let resolved = |expr: &Expr| resolve(expr, node.input.schema(), &flat.columns);
    let (mut exprs, mut columns) = (vec![resolved(key)?], vec![leaf_column(0)]);
    let [cells, weights, total] = ["cells", "weights", "total"].map(ident);
    for call in &node.aggr_expr {
        let Expr::AggregateFunction(call) = resolved(call)? else { return None };
        let ([argument], false, None) = (&call.params.args[..], call.params.distinct, &call.params.filter) else {
            return None;
        };
        if call.func.name() == "count" && argument.as_literal().is_some_and(|value| !value.is_null()) {
            columns.push(cells.clone());
            continue;
        }
        exprs.extend((exprs.len() == 1).then(|| argument.clone()));
        columns.push(match Some(call.func.name()).filter(|_| exprs[1] == *argument)? {
            "count" => weights.clone(),
            "sum" => total.clone(),
            "avg" => total.clone() / cast(weights.clone(), DataType::Float64),
            _ => return None,
        });
    }
    let program = Program::new(table, &flat.predicates, &exprs)?;
    if program.types[0].primitive_width()? > 8
        || program.types.get(1).is_some_and(|weight| *weight != DataType::Float64)
    {
        return None;
    }
    let types = [program.types[0].clone(), DataType::Int64, DataType::Int64, DataType::Float64];
    let schema =
        Schema::new(Vec::from_iter((0..).zip(types).map(|(index, own)| Field::new(format!("c{index}"), own, true))));
    let description = format!("partial aggregate of {}", program.table.description());
    let rows = Produced::new(description, schema.into(), false, move |sink| {
        sink.counting(&program.table.lake, |sink| produce(&program, sink))
    });
    let sums = (1..).zip(["cells", "weights", "total"]).map(|(column, name)| sum(leaf_column(column)).alias(name));
    let scan =
        LogicalPlanBuilder::scan("ndlake_fused", datafusion::datasource::provider_as_source(Arc::new(rows)), None);
    named(scan.ok()?.aggregate([leaf_column(0)], sums).ok()?, columns, &node.schema)
}
