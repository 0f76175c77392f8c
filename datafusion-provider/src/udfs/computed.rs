//! Scalar functions that the compute engine evaluates, so that they give the same result inside a scan and above one.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, new_empty_array};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use ndlake_compute::{self as compute, Comparison, Function, Math};

use crate::error::external;

/// The function of floats that DataFusion has under this name.
pub(crate) fn math_named(name: &str) -> Option<Math> {
    Some(match name {
        "abs" => Math::Abs,
        "floor" => Math::Floor,
        "ceil" => Math::Ceil,
        "round" => Math::Round,
        "trunc" => Math::Trunc,
        "sqrt" => Math::Sqrt,
        "cbrt" => Math::Cbrt,
        "exp" => Math::Exp,
        "ln" => Math::Ln,
        "log2" => Math::Log2,
        "log10" => Math::Log10,
        "sin" => Math::Sin,
        "cos" => Math::Cos,
        "tan" => Math::Tan,
        "asin" => Math::Asin,
        "acos" => Math::Acos,
        "atan" => Math::Atan,
        "sinh" => Math::Sinh,
        "cosh" => Math::Cosh,
        "tanh" => Math::Tanh,
        "radians" => Math::Radians,
        "degrees" => Math::Degrees,
        _ => return None,
    })
}

/// A function that is defined by an expression of the engine.
#[derive(Debug, PartialEq)]
pub(crate) struct Computed {
    name: &'static str,
    /// The function's body, in which column `n` is argument `n`.
    pub expr: compute::Expr,
    /// Whether the arguments are cast to Float64. A Float32 that is the only argument stays as it is.
    takes_floats: bool,
    signature: Signature,
}

impl Eq for Computed {}

impl Hash for Computed {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state)
    }
}

impl Computed {
    const ARITHMETIC: &str = "checked";
    const ORDERED: &str = "ordered";

    fn udf(name: &'static str, expr: compute::Expr, takes_floats: bool) -> ScalarUDF {
        Computed { name, expr, takes_floats, signature: Signature::user_defined(Volatility::Immutable) }.into()
    }

    /// The function and the arguments of an expression, if it calls the `Computed` that has this name.
    fn called<'a>(expr: &'a Expr, name: &str) -> Option<(&'a Computed, &'a [Expr])> {
        let Expr::ScalarFunction(call) = expr else { return None };
        Some((call.func.inner().downcast_ref::<Computed>().filter(|own| own.name == name)?, &call.args))
    }

    /// An operation on integers of one type that fails if it overflows.
    ///
    /// A chain of them is one call, since DataFusion takes cubic time to plan nested calls.
    pub fn arithmetic(function: Function, operands: Vec<Expr>) -> Expr {
        let mut arguments = Vec::new();
        let mut own = Vec::new();
        for operand in operands {
            match Computed::called(&operand, Computed::ARITHMETIC) {
                Some((inner, inner_arguments)) => {
                    own.push(inner.expr.moved(arguments.len()));
                    arguments.extend_from_slice(inner_arguments);
                }
                None => {
                    own.push(compute::Expr::Column(arguments.len()));
                    arguments.push(operand);
                }
            }
        }
        Computed::udf(Computed::ARITHMETIC, function.of(own), false).call(arguments)
    }

    /// Wraps a float so that DataFusion, which orders floats by their bits, puts every NaN last.
    pub fn ordered(float: Expr) -> Expr {
        match Computed::called(&float, Computed::ORDERED) {
            Some(_) => float,
            None => Computed::udf(Computed::ORDERED, Function::Canonical.of([compute::Expr::Column(0)]), false)
                .call(vec![float]),
        }
    }

    /// The inverse of [`Computed::ordered`].
    pub fn unordered(expr: &Expr) -> &Expr {
        Computed::called(expr, Computed::ORDERED).map_or(expr, |(_, arguments)| &arguments[0])
    }
}

/// The math functions to register. Outside their domain they give NaN or infinity, as in NumPy, where DataFusion's
/// would fail.
pub(super) fn named() -> Vec<ScalarUDF> {
    let [x, y] = [0, 1].map(compute::Expr::Column);
    let double = |value: &compute::Expr| Function::Cast(DataType::Float64).of([value.clone()]);
    let number = |value: f64| compute::Expr::Literal(Arc::new(Float64Array::from(vec![value])));
    let size = Function::Math(Math::Abs).of([double(&x)]);
    let squares = Function::Add.of([&x, &y].map(|side| Function::Power.of([side.clone(), number(2.0)])));
    vec![
        Computed::udf("sqrt", Function::Math(Math::Sqrt).of([x.clone()]), true),
        Computed::udf("power", Function::Power.of([x.clone(), y.clone()]), true),
        Computed::udf("pow", Function::Power.of([x.clone(), y.clone()]), true),
        Computed::udf("hypot", Function::Math(Math::Sqrt).of([squares]), true),
        Computed::udf("isinf", Function::Compare(Comparison::Equal).of([size.clone(), number(f64::INFINITY)]), true),
        Computed::udf("isfinite", Function::Compare(Comparison::Less).of([size, number(f64::INFINITY)]), true),
        datafusion::functions::math::signum().as_ref().clone().with_aliases(["sign"]),
    ]
}

impl ScalarUDFImpl for Computed {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let count = self.expr.columns().len();
        match types {
            _ if !self.takes_floats => Ok(types.to_vec()),
            _ if types.len() != count || types.iter().any(|own| !own.is_numeric() && !own.is_null()) => {
                plan_err!("{} takes {count} number{}", self.name, if count == 1 { "" } else { "s" })
            }
            [DataType::Float32] => Ok(types.to_vec()),
            _ => Ok(vec![DataType::Float64; count]),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(self.expr.evaluate(types.iter().map(new_empty_array).collect(), 0).map_err(external)?.data_type().clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        let types = Vec::from_iter(args.arg_fields.iter().map(|field| field.data_type().clone()));
        let is_nullable = args.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Field::new(self.name, self.return_type(&types)?, is_nullable).into())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let is_scalar = |argument: &ColumnarValue| matches!(argument, ColumnarValue::Scalar(_));
        let columns =
            args.args.iter().map(|argument| argument.to_array(if is_scalar(argument) { 1 } else { args.number_rows }));
        let columns: Vec<ArrayRef> = columns.collect::<Result<_>>()?;
        let with_scalars = self.expr.substituted(&|column| {
            if is_scalar(&args.args[column]) {
                compute::Expr::Literal(columns[column].clone())
            } else {
                compute::Expr::Column(column)
            }
        });
        if args.args.iter().all(is_scalar) {
            return Ok(ScalarValue::try_from_array(&with_scalars.evaluate(columns, 1).map_err(external)?, 0)?.into());
        }
        Ok(with_scalars.evaluate(columns, args.number_rows).map_err(external)?.into())
    }
}
