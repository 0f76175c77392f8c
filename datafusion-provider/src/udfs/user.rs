//! A user's function on whole blocks of rows, as a function of SQL.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility};
use datafusion::prelude::SessionContext;
use ndlake_compute::{BlockFunction, Custom, Expr, Function};
use ndlake_core::fail;

use crate::error::{LakeResult, external};

#[derive(Debug, PartialEq)]
pub(crate) struct UserFunction {
    name: String,
    body: Custom,
    signature: Signature,
}

impl Eq for UserFunction {}

impl Hash for UserFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state)
    }
}

impl UserFunction {
    /// Adds the function to `context`, in place of an earlier one of the user's. Its name matches in any letter case.
    pub fn register(context: &SessionContext, name: &str, body: Arc<dyn BlockFunction>) -> LakeResult<()> {
        let name = name.to_lowercase();
        if !name.starts_with(char::is_alphabetic)
            || !name.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
        {
            fail!(Invalid, "{name:?} cannot name a function: use a letter, and then letters, digits and underscores");
        }
        let is_built_in = context.udf(&name).is_ok_and(|known| !known.inner().is::<UserFunction>());
        if is_built_in || context.udaf(&name).is_ok() || context.udwf(&name).is_ok() {
            fail!(Exists, "SQL has a function {name:?} of its own; choose another name");
        }

        let signature = Signature::variadic_any(Volatility::Immutable);
        context.register_udf(UserFunction { name, body: Custom(body), signature }.into());
        Ok(())
    }

    /// Takes all of the user's functions out of a state.
    pub fn remove_all(state: &mut SessionState) -> Result<()> {
        let own = state.scalar_functions().iter().filter(|(_, function)| function.inner().is::<UserFunction>());
        for name in Vec::from_iter(own.map(|(name, _)| name.clone())) {
            state.deregister_udf(&name)?;
        }
        Ok(())
    }

    /// The function as the compute engine calls it.
    pub fn function(&self) -> Function {
        Function::Custom(self.body.clone())
    }
}

impl ScalarUDFImpl for UserFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.body.0.result_type(types).map_err(external)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let is_scalar = args.args.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_)));
        let len = if is_scalar { 1 } else { args.number_rows };
        let columns = args.args.iter().map(|argument| argument.to_array(len)).collect::<Result<Vec<_>>>()?;
        let call = self.function().of(Vec::from_iter((0..columns.len()).map(Expr::Column)));
        let values = call.evaluate(columns, len).map_err(external)?;
        Ok(if is_scalar { ScalarValue::try_from_array(&values, 0)?.into() } else { values.into() })
    }
}
