//! Translates DataFusion's expressions into those of a scan, the compute engine's description of some rows.
//!
//! An expression that the engine has no function for is evaluated here if it depends on only one axis, or only on which
//! tensor a row is from. Its results become a column of *labels* in the scan. That is how a scan groups by the month
//! without knowing of dates.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::{Case, InList, ScalarFunction};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use datafusion::physical_expr::create_physical_expr;
use ndlake_compute::{self as compute, Comparison, Dependence, Function, Math, Scan};

use crate::error::LakeResult;
use crate::udfs::{Computed, UserFunction, math_named};

/// Limits on a translated expression, since the engine recurses over one on threads with small stacks.
const MAX_DEPTH: usize = 64;
const MAX_SIZE: usize = 512;

/// Whether an expression gives the same value whenever its columns are the same.
pub(crate) fn is_pure(expr: &Expr) -> bool {
    let needs_more = expr.exists(|expr| {
        use Expr::{
            Exists, InSubquery, OuterReferenceColumn, Placeholder, ScalarSubquery, ScalarVariable, SetComparison,
        };
        Ok(matches!(
            expr,
            ScalarSubquery(_)
                | InSubquery(_)
                | SetComparison(_)
                | Exists(_)
                | OuterReferenceColumn(..)
                | Placeholder(_)
                | ScalarVariable(..)
        ))
    });
    !expr.is_volatile() && needs_more.is_ok_and(|found| !found)
}

/// The values of a pure expression in `len` rows. `column` returns the values of a column of `schema`, by its number.
pub(crate) fn evaluate(
    expr: &Expr,
    schema: &DFSchema,
    len: usize,
    mut column: impl FnMut(usize) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let mut fields = Vec::new();
    let mut columns = Vec::new();
    for used in expr.column_refs() {
        let number = schema.index_of_column(used)?;
        let (table, field) = schema.qualified_field(number);
        fields.push((table.cloned(), Arc::new(field.as_ref().clone().with_nullable(true))));
        columns.push(column(number)?);
    }
    let schema = DFSchema::new_with_metadata(fields, Default::default())?;
    let options = RecordBatchOptions::new().with_row_count(Some(len));
    let batch = RecordBatch::try_new_with_options(Arc::new(Schema::new(schema.fields().clone())), columns, &options)?;
    create_physical_expr(expr, &schema, &ExecutionProps::new(), &Default::default())?.evaluate(&batch)?.into_array(len)
}

fn is_plain_number(data_type: &DataType) -> bool {
    data_type.is_integer() || matches!(data_type, DataType::Float32 | DataType::Float64)
}

fn comparison(operator: Operator) -> Option<Comparison> {
    Some(match operator {
        Operator::Eq => Comparison::Equal,
        Operator::NotEq => Comparison::Unequal,
        Operator::Lt => Comparison::Less,
        Operator::LtEq => Comparison::AtMost,
        Operator::Gt => Comparison::Greater,
        Operator::GtEq => Comparison::AtLeast,
        _ => return None,
    })
}

fn negated_if(is_negated: bool, condition: compute::Expr) -> compute::Expr {
    if is_negated { Function::Not.of([condition]) } else { condition }
}

/// Translates expressions over `schema` for a scan whose first columns are those of `schema`.
pub(crate) struct Translator<'a> {
    pub scan: Scan,
    pub schema: &'a DFSchema,
    depth: usize,
}

impl<'a> Translator<'a> {
    pub fn new(scan: Scan, schema: &'a DFSchema) -> Self {
        Translator { scan, schema, depth: 0 }
    }

    /// The same expression over the scan, which may gain columns for it; `None` if the scan cannot compute it.
    pub fn expr(&mut self, expr: &Expr) -> Option<compute::Expr> {
        self.depth += 1;
        let own = if self.depth <= MAX_DEPTH { self.structurally(expr) } else { None };
        self.depth -= 1;
        own.filter(|own| self.scan.size_of(own) <= MAX_SIZE).or_else(|| self.as_labels(expr))
    }

    pub fn all<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Option<Vec<compute::Expr>> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    /// Applies the filters that can be translated. Returns the filtered scan, and the filters that remain.
    pub fn filtered(mut self, filters: &[Expr]) -> LakeResult<(Scan, Vec<Expr>)> {
        let mut rest = Vec::new();
        for filter in filters.iter().flat_map(split_conjunction) {
            // A filter that can fail on some cells must not run before an earlier one that has stayed behind, since
            // that one may be there to exclude those cells.
            let own = self
                .expr(filter)
                .filter(|own| rest.is_empty() || self.scan.dependence(own) != Dependence::Cells || !own.can_fail());
            match own {
                Some(own) => self.scan = self.scan.filter(&own)?,
                None => rest.push(filter.clone()),
            }
        }
        Ok((self.scan, rest))
    }

    /// Evaluates an expression that does not depend on cells, and adds its results to the scan as a column.
    fn as_labels(&mut self, expr: &Expr) -> Option<compute::Expr> {
        let used = expr
            .column_refs()
            .into_iter()
            .map(|column| self.schema.maybe_index_of_column(column))
            .collect::<Option<Vec<_>>>()?;
        let over =
            used.iter().map(|&column| self.scan.dependence(&compute::Expr::Column(column))).reduce(Dependence::and)?;
        if over == Dependence::Cells || !is_pure(expr) {
            return None;
        }

        let values = used
            .iter()
            .map(|&column| self.scan.values_over(&compute::Expr::Column(column), over))
            .collect::<Option<Vec<_>>>()?;
        let column = |number| Ok(values[used.iter().position(|&own| own == number).unwrap_or(0)].clone());
        let labels = evaluate(expr, self.schema, values[0].len(), column).ok()?;
        self.scan.add_values(&labels, over).ok()
    }

    /// A function of some operands, if they have one type that `takes` accepts.
    fn call<'e>(
        &mut self,
        function: Function,
        operands: impl IntoIterator<Item = &'e Expr>,
        takes: fn(&DataType) -> bool,
    ) -> Option<compute::Expr> {
        let operands = self.all(operands)?;
        let types = operands.iter().map(|operand| self.scan.type_of(operand).ok()).collect::<Option<Vec<_>>>()?;
        types.iter().all(|own| takes(own) && *own == types[0]).then(|| function.of(operands))
    }

    fn compare(&mut self, comparison: Comparison, sides: [&Expr; 2]) -> Option<compute::Expr> {
        let has_order =
            |own: &DataType| is_plain_number(own) || own.is_temporal() || own.is_string() || *own == DataType::Boolean;
        self.call(Function::Compare(comparison), sides, has_order)
    }

    fn binary(&mut self, BinaryExpr { left, op, right }: &BinaryExpr) -> Option<compute::Expr> {
        let sides = [&**left, &**right];
        let function = match op {
            _ if let Some(comparison) = comparison(*op) => return self.compare(comparison, sides),
            Operator::And => return Some(Function::And.of(self.all(sides)?)),
            Operator::Or => return Some(Function::Or.of(self.all(sides)?)),
            Operator::Plus => Function::Add,
            Operator::Minus => Function::Subtract,
            Operator::Multiply => Function::Multiply,
            Operator::Divide => Function::Divide,
            Operator::Modulo => Function::Remainder,
            _ => return None,
        };
        self.call(function, sides, is_plain_number)
    }

    fn in_list(&mut self, InList { expr, list, .. }: &InList) -> Option<compute::Expr> {
        const MOST_COMPARISONS: usize = 16;
        let integer = |item: &Expr| if let ScalarValue::Int64(number) = item.as_literal()? { *number } else { None };
        if let Some(mut numbers) = list.iter().map(integer).collect::<Option<Vec<_>>>() {
            numbers.sort_unstable();
            return self.call(Function::Among(numbers), [&**expr], DataType::is_integer);
        }
        if list.len() > MOST_COMPARISONS {
            return None;
        }
        let each = list.iter().map(|item| self.compare(Comparison::Equal, [expr, item])).collect::<Option<Vec<_>>>()?;
        each.into_iter().reduce(|any, next| Function::Or.of([any, next]))
    }

    fn case(&mut self, case: &Case) -> Option<compute::Expr> {
        let mut branches = Vec::new();
        for (when, then) in case.when_then_expr.iter().take(MAX_DEPTH) {
            let condition = match &case.expr {
                Some(subject) => self.compare(Comparison::Equal, [subject, when])?,
                None => self.expr(when)?,
            };
            branches.push((condition, self.expr(then)?));
        }
        if branches.len() != case.when_then_expr.len() {
            return None;
        }

        let data_type = self.scan.type_of(&branches.first()?.1).ok()?;
        let mut whole = match &case.else_expr {
            Some(otherwise) => self.expr(otherwise)?,
            None => compute::Expr::null(&data_type),
        };
        for (condition, then) in branches.into_iter().rev() {
            whole = Function::If.of([condition, then, whole]);
        }
        self.scan.type_of(&whole).is_ok().then_some(whole)
    }

    fn function(&mut self, ScalarFunction { func, args }: &ScalarFunction) -> Option<compute::Expr> {
        if let Some(computed) = func.inner().downcast_ref::<Computed>() {
            let arguments = self.all(args)?;
            return (computed.expr.size() <= MAX_DEPTH)
                .then(|| computed.expr.substituted(&|column| arguments[column].clone()));
        }
        if let Some(own) = func.inner().downcast_ref::<UserFunction>() {
            return Some(own.function().of(self.all(args)?));
        }

        let is_float = |own: &DataType| matches!(own, DataType::Float32 | DataType::Float64);
        match (func.name(), &args[..]) {
            ("abs", [x]) if let Some(negated) = self.call(Function::Negate, [x], DataType::is_signed_integer) => {
                let compute::Expr::Call(_, operands) = &negated else { return None };
                let x = operands[0].clone();
                let zero = Function::Cast(self.scan.type_of(&negated).ok()?).of([compute::Expr::integer(0)]);
                let is_negative = Function::Compare(Comparison::Less).of([x.clone(), zero]);
                Some(Function::If.of([is_negative, negated, x]))
            }
            (name, [x]) if let Some(function) = math_named(name) => self.call(Function::Math(function), [x], is_float),
            ("round", [x, Expr::Literal(ScalarValue::Int32(Some(0)) | ScalarValue::Int64(Some(0)), _)]) => {
                self.call(Function::Math(Math::Round), [x], is_float)
            }
            ("isnan", [x]) => self.call(Function::IsNan, [x], is_float),
            ("atan2", sides @ [_, _]) => self.call(Function::Atan2, sides, |own| *own == DataType::Float64),
            ("nullif", [x, y]) => {
                let own = self.expr(x)?;
                let null = compute::Expr::null(&self.scan.type_of(&own).ok()?);
                Some(Function::If.of([self.compare(Comparison::Equal, [x, y])?, null, own]))
            }
            (name @ ("greatest" | "least"), [x, y]) => {
                let is_better =
                    self.compare(if name == "least" { Comparison::Less } else { Comparison::Greater }, [x, y])?;
                let x = self.expr(x)?;
                let y = self.expr(y)?;
                Some(Function::If.of([Function::Or.of([is_better, Function::IsNull.of([y.clone()])]), x, y]))
            }
            _ => None,
        }
    }

    /// Translates an expression node by node, into the engine's own functions.
    fn structurally(&mut self, expr: &Expr) -> Option<compute::Expr> {
        let truth = |value: bool| compute::Expr::Literal(Arc::new(arrow::array::BooleanArray::from(vec![value])));
        Some(match expr {
            Expr::Alias(alias) => self.expr(&alias.expr)?,
            Expr::Column(column) => compute::Expr::Column(self.schema.maybe_index_of_column(column)?),
            Expr::Literal(value, _) => compute::Expr::Literal(value.to_array().ok()?),
            Expr::BinaryExpr(binary) => self.binary(binary)?,
            Expr::Not(inner) => Function::Not.of([self.expr(inner)?]),
            Expr::IsNull(inner) => Function::IsNull.of([self.expr(inner)?]),
            Expr::IsNotNull(inner) => self.expr(inner)?.is_known(),
            Expr::IsTrue(inner) => Function::If.of([self.expr(inner)?, truth(true), truth(false)]),
            Expr::Negative(inner) => self.call(Function::Negate, [&**inner], is_plain_number)?,
            Expr::Between(between) => {
                let low = self.compare(Comparison::AtLeast, [&between.expr, &between.low])?;
                let high = self.compare(Comparison::AtMost, [&between.expr, &between.high])?;
                negated_if(between.negated, Function::And.of([low, high]))
            }
            Expr::InList(list) => negated_if(list.negated, self.in_list(list)?),
            Expr::Case(case) => self.case(case)?,
            Expr::Cast(cast) if is_plain_number(cast.field.data_type()) => {
                let takes = |own: &DataType| is_plain_number(own) || *own == DataType::Boolean;
                self.call(Function::Cast(cast.field.data_type().clone()), [&*cast.expr], takes)?
            }
            Expr::ScalarFunction(call) => self.function(call)?,
            _ => return None,
        })
    }
}
