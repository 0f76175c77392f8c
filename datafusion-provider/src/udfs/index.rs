//! `index(dimension)`: a row's *step*, or position, along a dimension. It marks an integer as an index, and looks a
//! label up in its coordinate.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, cast,
};
use ndlake_compute::{KeyTable, Stored, converted};
use ndlake_core::fail;

use crate::error::{LakeResult, external};

pub(crate) const INDEX: &str = "index";

/// `index` of an integer, which is that integer. The call stays in a plan only until the analysis has seen it.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Index(Signature);

pub(crate) fn index() -> ScalarUDF {
    Index(Signature::any(1, Volatility::Immutable)).into()
}

impl ScalarUDFImpl for Index {
    fn name(&self) -> &str {
        INDEX
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn simplify(&self, mut arguments: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        match context.get_data_type(&arguments[0])? {
            DataType::Int64 => Ok(ExprSimplifyResult::Simplified(arguments.remove(0))),
            own if own.is_integer() => Ok(ExprSimplifyResult::Simplified(cast(arguments.remove(0), DataType::Int64))),
            own => plan_err!("index takes a dimension or an integer, and not {own}"),
        }
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        match args.args[0].data_type() {
            own if own.is_integer() => args.args[0].cast_to(&DataType::Int64, None),
            own => plan_err!("index takes a dimension or an integer, and not {own}"),
        }
    }
}

/// `index` of a label: finds the step that each label has in a coordinate.
#[derive(Debug)]
pub(crate) struct StepOf {
    labels: ArrayRef,
    table: parking_lot::Mutex<Numbered>,
    signature: Signature,
}

/// Beyond this many labels that were not found, [`StepOf`] forgets them, so that its memory does not grow with a query.
const MAX_UNKNOWN_LABELS: usize = 1 << 20;

/// A coordinate's labels, numbered by their steps. Labels that are looked up and not found get higher numbers.
struct Numbered(KeyTable);

impl std::fmt::Debug for Numbered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} labels", self.0.len())
    }
}

impl StepOf {
    /// Fails if a label is repeated. `coordinate` is the name for that error.
    pub fn new(labels: ArrayRef, coordinate: &str) -> LakeResult<StepOf> {
        let mut table = KeyTable::default();
        table.number(std::slice::from_ref(&labels), labels.len(), None)?;
        if table.len() < labels.len() {
            fail!(
                Query,
                "the coordinate {coordinate:?} repeats a label, so its labels do not name its steps; use a tensor's own table"
            );
        }
        Ok(StepOf { labels, table: Numbered(table).into(), signature: Signature::any(1, Volatility::Immutable) })
    }

    pub fn of(coordinate: &Stored) -> LakeResult<StepOf> {
        StepOf::new(coordinate.labels()?, coordinate.tensor().name())
    }

    /// The step of each label, or NULL for a label that the coordinate lacks.
    pub fn find(&self, labels: &ArrayRef) -> LakeResult<Int64Array> {
        let labels = converted(labels, self.labels.data_type())?;
        let table = &mut self.table.lock().0;
        if table.len() > self.labels.len() + MAX_UNKNOWN_LABELS {
            *table = KeyTable::default();
            table.number(std::slice::from_ref(&self.labels), self.labels.len(), None)?;
        }
        let numbers = table.number(std::slice::from_ref(&labels), labels.len(), None)?;
        Ok(numbers.into_iter().map(|number| (number < self.labels.len()).then_some(number as i64)).collect())
    }
}

impl PartialEq for StepOf {
    fn eq(&self, other: &Self) -> bool {
        *self.labels == *other.labels
    }
}

impl Eq for StepOf {}

impl Hash for StepOf {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.labels.len().hash(state)
    }
}

impl ScalarUDFImpl for StepOf {
    fn name(&self) -> &str {
        INDEX
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(ColumnarValue::Array(Arc::new(self.find(&args.args[0].to_array(args.number_rows)?).map_err(external)?)))
    }
}
