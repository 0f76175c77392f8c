//! `arg_min(x, by)` and `arg_max(x, by)`: other spellings of `first_value(x ORDER BY by)` that skip NULLs.

use arrow::datatypes::DataType;
use datafusion::common::not_impl_err;
use datafusion::error::Result;
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::function::{AccumulatorArgs, AggregateFunctionSimplification};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Expr, Signature, Volatility};

#[derive(Debug, PartialEq, Eq, Hash)]
struct ArgExtreme {
    is_least: bool,
    signature: Signature,
}

pub(crate) fn arg_extremes() -> [AggregateUDF; 2] {
    [(true, ["min_by", "argmin"]), (false, ["max_by", "argmax"])].map(|(is_least, aliases)| {
        AggregateUDF::from(ArgExtreme { is_least, signature: Signature::any(2, Volatility::Immutable) })
            .with_aliases(aliases)
    })
}

impl AggregateUDFImpl for ArgExtreme {
    fn name(&self) -> &str {
        if self.is_least { "arg_min" } else { "arg_max" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        not_impl_err!("{} works only with the optimizer, and not over a window", self.name())
    }

    fn simplify(&self) -> Option<AggregateFunctionSimplification> {
        let is_least = self.is_least;
        Some(Box::new(move |AggregateFunction { params, .. }, _| {
            let value = params.args[0].clone();
            let by = params.args[1].clone();
            let mut filter = by.clone().is_not_null();
            if let Some(given) = params.filter {
                filter = filter.and(*given);
            }
            let order = vec![by.sort(is_least, false)];
            Ok(Expr::AggregateFunction(AggregateFunction::new_udf(
                first_value_udaf(),
                vec![value],
                false,
                Some(filter.into()),
                order,
                None,
            )))
        }))
    }
}
