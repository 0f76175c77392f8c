//! Evaluating an expression on some rows.

use arrow::array::{ArrayRef, BooleanArray};
use arrow::buffer::BooleanBuffer;
use ndlake_core::{Error, Result, fail};

use super::function::Function;
use super::kernels::Operand;
use super::tree::Expr;
use crate::arrays::{both, holds};

/// Some rows. A column that no expression reads is `None`.
pub(crate) struct Batch {
    pub columns: Vec<Option<ArrayRef>>,
    pub len: usize,
}

impl Expr {
    /// The expression's values in `len` rows that have these columns.
    pub fn evaluate(&self, columns: Vec<ArrayRef>, len: usize) -> Result<ArrayRef> {
        Batch { columns: columns.into_iter().map(Some).collect(), len }.evaluate(self, None)
    }
}

impl Batch {
    /// The values of `expr`. Rows that `mask` leaves out cannot make it fail, and their values are arbitrary.
    pub fn evaluate(&self, expr: &Expr, mask: Option<&BooleanBuffer>) -> Result<ArrayRef> {
        self.operand(expr, mask)?.expanded(self.len)
    }

    /// The rows of `mask` for which `condition` is true.
    pub fn passing(&self, condition: &Expr, mask: Option<&BooleanBuffer>) -> Result<BooleanBuffer> {
        let passes = holds(&self.evaluate(condition, mask)?);
        Ok(mask.map_or(passes.clone(), |mask| mask & &passes))
    }

    /// Evaluates `expr`, and keeps a constant as a scalar. A function is first tried on all rows. If that fails, it is
    /// tried again with NULL in the rows outside `mask`.
    fn operand(&self, expr: &Expr, mask: Option<&BooleanBuffer>) -> Result<Operand> {
        let (function, arguments) = match expr {
            Expr::Literal(value) => return Ok(Operand { values: value.clone(), is_scalar: true }),
            Expr::Column(column) => match self.columns.get(*column) {
                Some(Some(values)) => return Ok(Operand { values: values.clone(), is_scalar: false }),
                _ => fail!(Invalid, "an expression reads the column {column}, which its rows lack"),
            },
            Expr::Call(function, arguments) => (function, arguments),
        };

        let mut operands: Vec<Operand> = Vec::with_capacity(arguments.len());
        for (index, argument) in arguments.iter().enumerate() {
            let needed = self.rows_needed(function, index, operands.first())?;
            let narrowed = needed.and_then(|needed| both(Some(needed), mask));
            operands.push(self.operand(argument, narrowed.as_ref().or(mask))?);
        }

        function.operand_of(&operands, self.len).or_else(|error| match mask {
            Some(mask) => function.operand_of(&self.masked(&operands, mask)?, self.len),
            None => Err(error),
        })
    }

    /// The rows in which the argument at `index` of `If`, `And` or `Or` matters, given the first argument. It is `None`
    /// if all rows matter.
    fn rows_needed(&self, function: &Function, index: usize, first: Option<&Operand>) -> Result<Option<BooleanBuffer>> {
        let (Function::If | Function::And | Function::Or, Some(first)) = (function, first) else { return Ok(None) };
        let first = first.expanded(self.len)?;
        let is_true = holds(&first);
        Ok(Some(match (function, index) {
            (Function::If, 1) => is_true,
            (Function::And, _) => first.logical_nulls().map_or(is_true.clone(), |known| &is_true | &!known.inner()),
            _ => !&is_true,
        }))
    }

    /// The operands with NULL outside `mask`. No function fails on NULL.
    fn masked(&self, operands: &[Operand], mask: &BooleanBuffer) -> Result<Vec<Operand>> {
        let is_out = BooleanArray::from(!mask);
        let masked = |operand: &Operand| {
            let values = arrow::compute::nullif(&operand.expanded(self.len)?, &is_out).map_err(Error::invalid)?;
            Ok(Operand { values, is_scalar: false })
        };
        operands.iter().map(masked).collect()
    }
}
