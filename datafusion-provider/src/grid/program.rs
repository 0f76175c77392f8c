//! Filters and expressions over a grid, run on pieces that stay in the cache. Only the columns that they use are made.

use arrow::array::Array;
use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field as ArrowField, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, ident};
use datafusion::physical_expr::PhysicalExpr;
use ndlake_core::{Region, Selection, slabs};
use parking_lot::Mutex;

use super::field::Field;
use super::kernels::quicker;
use super::table::{Column, GridTable, Unit};
use crate::exec::{LakeResult, invalid, lake_error, threads};
use crate::prune::{may_match, physical};

const PIECE_CELLS: u64 = 1 << 14;

/// Some of a unit's cells that follow each other.
pub(crate) struct Piece {
    /// Their positions in the unit.
    pub positions: Region,
    /// Which pass the filters; `None` for all. The values of the others are arbitrary.
    pub mask: Option<BooleanBuffer>,
    pub values: Vec<ArrayRef>,
}

#[derive(Clone)]
pub(crate) struct Program {
    pub table: GridTable,
    pub used: Vec<usize>,
    pub types: Vec<DataType>,
    schema: SchemaRef,
    filters: Vec<Arc<dyn PhysicalExpr>>,
    outputs: Vec<Arc<dyn PhysicalExpr>>,
    /// The filters on one stored column, called `value`, that its statistics can rule out.
    prunable: Vec<(usize, Expr)>,
}

/// Where a condition is true, and so not NULL.
pub(crate) fn holds(condition: &ArrayRef) -> BooleanBuffer {
    match condition.as_boolean_opt() {
        Some(condition) => {
            condition.nulls().map_or_else(|| condition.values().clone(), |known| known.inner() & condition.values())
        }
        None => BooleanBuffer::new_unset(condition.len()),
    }
}

pub(crate) fn both(a: Option<BooleanBuffer>, b: Option<&BooleanBuffer>) -> Option<BooleanBuffer> {
    match (a, b) {
        (Some(a), Some(b)) => Some(&a & b),
        (a, b) => a.or(b.cloned()),
    }
}

/// Makes a column of each largest part of `expr` that depends on one axis.
fn hoisted(expr: &Expr, table: &mut GridTable) -> Option<Expr> {
    let hoist = |expr: Expr| {
        let Some((axis, labels)) = table
            .axis_of(&expr)
            .filter(|_| expr.try_as_col().is_none())
            .and_then(|axis| Some((axis, table.labels_of(&expr)?)))
        else {
            return Ok(Transformed::no(expr));
        };
        let field = ArrowField::new(format!("c{}", table.columns.len()), labels.data_type().clone(), true);
        table.schema = Arc::new(Schema::new([&table.schema.fields()[..], &[field.clone().into()]].concat()));
        table.columns.push(Column::Labels(axis, labels, None));
        Ok(Transformed::new(ident(field.name()), true, TreeNodeRecursion::Jump))
    };
    expr.clone().transform_down(hoist).ok().map(|hoisted| hoisted.data)
}

impl Program {
    /// The table's columns are called `c0`, `c1` and so on.
    pub fn new(mut table: GridTable, filters: &[Expr], outputs: &[Expr]) -> Option<Self> {
        let on_value = |filter: &Expr| {
            let [column] = Vec::from_iter(filter.column_refs())[..] else { return None };
            let renamed = filter.clone().transform(|expr| {
                Ok(if expr.try_as_col().is_some() { Transformed::yes(ident("value")) } else { Transformed::no(expr) })
            });
            Some((table.schema.index_of(&column.name).ok()?, renamed.ok()?.data))
        };
        let prunable =
            filters.iter().flat_map(datafusion::logical_expr::utils::split_conjunction).filter_map(on_value).collect();
        let all = filters.iter().chain(outputs).map(|expr| hoisted(expr, &mut table)).collect::<Option<Vec<_>>>()?;
        let names = all.iter().flat_map(Expr::column_refs);
        let used = Vec::from_iter(
            names.map(|column| table.schema.index_of(&column.name).ok()).collect::<Option<BTreeSet<_>>>()?,
        );
        let nullable = used.iter().map(|&index| table.schema.field(index).clone().with_nullable(true));
        let schema = Arc::new(Schema::new(Vec::from_iter(nullable)));
        let logical = DFSchema::try_from(schema.clone()).ok()?;
        let compile = |expr: Expr| {
            let quick = expr
                .transform_down(|expr| Ok(quicker(&expr, &logical).map_or(Transformed::no(expr), Transformed::yes)));
            physical(&quick.ok()?.data, &schema).ok()
        };
        let mut compiled = all.into_iter().map(compile).collect::<Option<Vec<_>>>()?;
        let outputs = compiled.split_off(filters.len());
        let types = outputs.iter().map(|output| output.data_type(&schema).ok()).collect::<Option<_>>()?;
        Some(Program { table, used, types, schema, filters: compiled, outputs, prunable })
    }

    pub fn prepared(&self) -> LakeResult<Program> {
        let mut program = self.clone();
        program.table.prepare(&self.used).map(|()| program)
    }

    /// Whether the statistics of the stored chunks show that no cell passes.
    fn is_ruled_out(&self, cells: &Selection) -> LakeResult<bool> {
        for (column, filter) in &self.prunable {
            let Column::Cells(variable) = &self.table.columns[*column] else { continue };
            let Some((tensor, own)) =
                variable.field.tensor().filter(|tensor| !tensor.spec().layout.is_sparse()).zip(variable.own(cells))
            else {
                continue;
            };
            let may_pass = |chunk: &ndlake_core::ChunkInfo| {
                chunk.stats().is_none_or(|stats| may_match(filter, tensor.dtype(), &stats))
            };
            if !tensor.plan(&own)?.collect::<LakeResult<Vec<_>>>()?.iter().flatten().any(may_pass) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Gives `visit` the pieces of a unit in order, except perhaps those in which no cell passes.
    pub fn run(&self, unit: &Unit, mut visit: impl FnMut(Piece) -> LakeResult<()>) -> LakeResult<()> {
        if self.is_ruled_out(&unit.cells)? {
            return Ok(());
        }
        let columns =
            self.used.iter().map(|&index| self.table.columns[index].read(&unit.cells)).collect::<LakeResult<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(unit.cells.volume() as usize));
        let all = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options).map_err(invalid)?;
        let (fresh, mut first) = (unit.fresh(), 0);
        for positions in slabs(&unit.cells.counts(), PIECE_CELLS) {
            let batch = all.slice(first, positions.volume() as usize);
            let mut mask = fresh.as_ref().map(|fresh| fresh.values().slice(first, batch.num_rows()));
            first += batch.num_rows();
            // A filter may be there to keep an expression from failing.
            let evaluate = |expr: &Arc<dyn PhysicalExpr>, mask: &Option<BooleanBuffer>| {
                let values = expr.evaluate(&batch).or_else(|error| match mask {
                    Some(mask) => expr.evaluate_selection(&batch, &BooleanArray::from(mask.clone())),
                    None => Err(error),
                });
                values.and_then(|values| values.into_array(batch.num_rows())).map_err(lake_error)
            };
            for filter in &self.filters {
                mask = both(Some(holds(&evaluate(filter, &mask)?)), mask.as_ref());
            }
            if mask.as_ref().is_none_or(|mask| mask.count_set_bits() > 0) {
                let values = self.outputs.iter().map(|output| evaluate(output, &mask)).collect::<LakeResult<_>>()?;
                visit(Piece { positions, mask, values })?;
            }
        }
        Ok(())
    }

    /// Shares the units out among the cores, each of which has a state of its own.
    pub fn fold<S: Send>(
        &self,
        units: impl Iterator<Item = Unit> + Send,
        fresh: impl Fn() -> S + Sync,
        add: impl Fn(&mut S, &Unit) -> LakeResult<()> + Sync,
    ) -> LakeResult<Vec<S>> {
        let units = Mutex::new(Some(units));
        let work = |_| {
            let mut state = None;
            while let Some(unit) = { units.lock().as_mut().and_then(Iterator::next) } {
                ndlake_core::check_interrupt()
                    .and_then(|()| add(state.get_or_insert_with(&fresh), &unit))
                    .inspect_err(|_| *units.lock() = None)?;
            }
            Ok(state)
        };
        Ok(ndlake_core::on_all_cores(threads(), work)?.into_iter().flatten().collect())
    }
}

/// The one output of a program without filters. It may be read only inside the program's boxes.
pub(crate) struct Computed {
    program: Program,
    prepared: Mutex<Option<Arc<Program>>>,
}

impl Computed {
    pub fn of(program: Program) -> Arc<dyn Field> {
        Arc::new(Computed { program, prepared: Mutex::default() })
    }

    fn program(&self) -> LakeResult<Arc<Program>> {
        let mut prepared = self.prepared.lock();
        let program = prepared.take().map_or_else(|| self.program.prepared().map(Arc::new), Ok)?;
        Ok(prepared.insert(program).clone())
    }
}

impl Field for Computed {
    fn name(&self) -> String {
        format!("an expression of {}", self.program.table.description())
    }

    fn shape(&self) -> &[u64] {
        &self.program.table.shape
    }

    fn data_type(&self) -> DataType {
        self.program.types[0].clone()
    }

    fn chunks(&self) -> Vec<u64> {
        self.program.table.chunks(&self.program.used)
    }

    fn prepare(&self) -> LakeResult<()> {
        self.program().map(drop)
    }

    fn read(&self, selection: &Selection) -> LakeResult<ArrayRef> {
        let mut parts = Vec::new();
        self.program()?.run(&Unit { cells: selection.clone(), earlier: Vec::new() }, |piece| {
            parts.extend(piece.values);
            Ok(())
        })?;
        match &parts[..] {
            [] => Ok(arrow::array::new_empty_array(&self.data_type())),
            parts => arrow::compute::concat(&Vec::from_iter(parts.iter().map(AsRef::as_ref))).map_err(invalid),
        }
    }
}
