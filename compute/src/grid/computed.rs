//! An expression over the columns of a dense grid, as a field that operators can read.
//!
//! A dense grid is a table whose rows are exactly the cells of one box. A field is an array that can be read in parts.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_core::{Result, Selection, fail};
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::column::Column;
use super::pipeline::Pipeline;
use super::table::Grid;
use crate::arrays::joined;
use crate::boxes::Ranges;
use crate::context::Context;
use crate::expr::Expr;
use crate::field::{Along, Arranged, Excerpt, Field, Operator, Placed, Reach};
use crate::wire;

/// The value of an expression in each cell of a grid. It may be read only inside the grid's box.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Computed {
    grid: Grid,
    expr: Expr,
    #[serde(with = "wire::data_type")]
    data_type: DataType,
    /// Set once the field is prepared.
    #[serde(skip)]
    pipeline: Option<Arc<Pipeline>>,
}

impl Computed {
    /// The values of `expr` over a dense grid, as a field of shape `shape`. `outer` says how each axis of the grid
    /// follows that shape.
    pub fn field(grid: &Grid, expr: &Expr, outer: Vec<Along>, shape: &[u64]) -> Result<Field> {
        // A bare column that already is a field needs no evaluation.
        if let Some(column @ Column::Cells(_)) = expr.as_column().map(|column| &grid.columns[column])
            && let Some(Column::Cells(placed)) = column.through(&outer, shape)
        {
            return Ok(Arranged::field(placed, shape));
        }
        Ok(Arranged::field(Placed { field: Computed::whole(grid, expr)?, axes: outer }, shape))
    }

    /// The values of `expr` as a field of the grid's own shape.
    pub fn whole(grid: &Grid, expr: &Expr) -> Result<Field> {
        Ok(Field::new(Computed {
            data_type: grid.type_of(expr)?,
            grid: grid.clone(),
            expr: expr.clone(),
            pipeline: None,
        }))
    }

    fn used(&self) -> Vec<usize> {
        Vec::from_iter(self.expr.columns())
    }
}

impl Operator for Computed {
    fn name(&self) -> String {
        format!("an expression of {}", self.grid.description())
    }

    fn shape(&self) -> &[u64] {
        &self.grid.shape
    }

    fn data_type(&self) -> DataType {
        self.data_type.clone()
    }

    fn chunks(&self) -> Vec<u64> {
        self.grid.chunks(&self.used())
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        let pipeline = Pipeline::new(&self.grid, std::slice::from_ref(&self.expr), context)?;
        Ok(Field::new(Computed { pipeline: Some(Arc::new(pipeline)), ..self.clone() }))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        let Some(pipeline) = &self.pipeline else { fail!(Invalid, "an expression is read before it is prepared") };
        let mut parts = Vec::new();
        if selection.volume() > 0 {
            pipeline.each_piece(&Block::of_box(selection.clone(), &[], Vec::new()), |piece| {
                parts.push(piece.evaluate(&pipeline.exprs[0], None)?);
                Ok(())
            })?;
        }
        joined(&parts, &self.data_type)
    }

    fn reach(&self) -> Option<Reach> {
        // The same columns may have other numbers at another version, if the group has gained a variable.
        let used = self.used();
        let formula = self.expr.substituted(&|column| Expr::Column(used.partition_point(|&earlier| earlier < column)));
        let inputs = used.iter().map(|&column| self.grid.inputs_of(column)).collect::<Option<Vec<_>>>()?;
        let mut reach =
            Reach::new(&Vec::from_iter(inputs.iter().map(Vec::len)), inputs.into_iter().flatten().collect());
        reach.formula = Some(formula);
        Some(reach)
    }

    fn inputs(&self) -> Vec<Field> {
        self.grid.fields(&self.used())
    }

    fn narrowed(&self, wanted: &[Ranges]) -> Option<Field> {
        let grid = self.grid.narrowed(wanted, &self.used());
        if grid.boxes.list.is_empty() {
            return Some(Excerpt::blank(self));
        }
        Some(Field::new(Computed { grid, pipeline: None, ..self.clone() }))
    }
}
