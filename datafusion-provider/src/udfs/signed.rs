//! A function that makes an unsigned integer signed, and leaves any other value alone. The parser puts it under minus
//! signs, since DataFusion refuses to negate an unsigned integer.

use arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, cast,
};

pub(crate) const SIGNED: &str = "ndlake_signed";

#[derive(Debug, PartialEq, Eq, Hash)]
struct Signed(Signature);

pub(super) fn signed() -> ScalarUDF {
    Signed(Signature::any(1, Volatility::Immutable)).into()
}

impl ScalarUDFImpl for Signed {
    fn name(&self) -> &str {
        SIGNED
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        Ok(arguments.iter().map(|argument| argument.schema_name().to_string()).collect())
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(if types[0].is_unsigned_integer() { DataType::Int64 } else { types[0].clone() })
    }

    fn simplify(&self, mut arguments: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        let is_unsigned = context.get_data_type(&arguments[0])?.is_unsigned_integer();
        let argument = arguments.remove(0);
        Ok(ExprSimplifyResult::Simplified(if is_unsigned { cast(argument, DataType::Int64) } else { argument }))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        args.args[0].cast_to(args.return_type(), None)
    }
}
