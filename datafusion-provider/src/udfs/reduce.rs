//! The compute engine's aggregates as DataFusion functions, so that an aggregate gives the same result whether or not
//! it was moved into a scan.
//!
//! The *share* of a quantile is its fraction, such as 0.9.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::{ScalarValue, not_impl_err, plan_err};
use datafusion::error::Result;
use datafusion::functions_aggregate::{average::avg_udaf, sum::sum_udaf};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, GroupsAccumulator, ReversedUDAF, Signature, Volatility,
};
use ndlake_compute::{Aggregate, Pair, Reducer};

use super::accumulators::{Grouped, Single, Sliding};
use crate::error::external;

/// The engine's aggregate for a SQL name. A quantile has the share 0.5 until [`Reduce::at_share`] sets another.
pub(crate) fn aggregate_named(name: &str) -> Option<Aggregate> {
    Some(match name {
        "count" | "regr_count" => Aggregate::Count,
        "sum" | "count_if" => Aggregate::Sum,
        "product" => Aggregate::Product,
        "avg" => Aggregate::Mean,
        "min" => Aggregate::Min,
        "max" => Aggregate::Max,
        "var" | "variance" => Aggregate::Variance { is_sample: true },
        "var_pop" => Aggregate::Variance { is_sample: false },
        "stddev" => Aggregate::Deviation { is_sample: true },
        "stddev_pop" => Aggregate::Deviation { is_sample: false },
        "skewness" => Aggregate::Skewness,
        "kurtosis" => Aggregate::Kurtosis,
        "covar_samp" => Aggregate::Pair(Pair::Covariance),
        "covar_pop" => Aggregate::Pair(Pair::PopulationCovariance),
        "corr" => Aggregate::Pair(Pair::Correlation),
        "regr_slope" => Aggregate::Pair(Pair::Slope),
        "regr_intercept" => Aggregate::Pair(Pair::Intercept),
        "regr_r2" => Aggregate::Pair(Pair::RSquared),
        "regr_avgx" => Aggregate::Pair(Pair::MeanX),
        "regr_avgy" => Aggregate::Pair(Pair::MeanY),
        "regr_sxx" => Aggregate::Pair(Pair::SquaresX),
        "regr_syy" => Aggregate::Pair(Pair::SquaresY),
        "regr_sxy" => Aggregate::Pair(Pair::Products),
        "median" | "quantile" | "percentile_cont" => Aggregate::Quantile { share: 0.5, interpolates: true },
        "quantile_disc" => Aggregate::Quantile { share: 0.5, interpolates: false },
        "mode" => Aggregate::Mode,
        _ => return None,
    })
}

/// An aggregate function that the engine's reducer computes.
#[derive(Debug, PartialEq)]
pub(crate) struct Reduce {
    name: String,
    function: Aggregate,
    /// If the arguments are partial aggregates, the types of the values that were aggregated.
    merges: Option<Vec<DataType>>,
    signature: Signature,
}

impl Eq for Reduce {}

impl Hash for Reduce {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state)
    }
}

/// The aggregates to register: those that DataFusion lacks, and `sum` and `avg`, for which it refuses booleans.
pub(super) fn named() -> Vec<AggregateUDF> {
    let names = ["sum", "count_if", "product", "variance", "skewness", "kurtosis", "quantile", "quantile_disc", "mode"];
    let mean = Reduce::named("avg").map(|avg| avg.with_aliases(["mean"]));
    names.into_iter().filter_map(Reduce::named).chain(mean).collect()
}

impl Reduce {
    pub fn named(name: &str) -> Option<AggregateUDF> {
        let signature = Signature::variadic_any(Volatility::Immutable);
        Some(Reduce { name: name.to_owned(), function: aggregate_named(name)?, merges: None, signature }.into())
    }

    /// The aggregate that finishes the partial ones of a scan, which are of values of these types.
    pub fn merging(function: Aggregate, types: Vec<DataType>) -> AggregateUDF {
        let signature = Signature::variadic_any(Volatility::Immutable);
        Reduce { name: "merge".to_owned(), function, merges: Some(types), signature }.into()
    }

    /// DataFusion's own function, if ndlake's has taken its name. It handles decimals, intervals and `DISTINCT`.
    pub fn replaced(name: &str) -> Option<Arc<AggregateUDF>> {
        match name {
            "sum" => Some(sum_udaf()),
            "avg" => Some(avg_udaf()),
            _ => None,
        }
    }

    /// Whether the last argument of the aggregate of this name is the share of a quantile.
    pub fn takes_share(name: &str) -> bool {
        name != "median" && matches!(aggregate_named(name), Some(Aggregate::Quantile { .. }))
    }

    /// The same quantile at the share that a constant gives.
    pub fn at_share(quantile: Aggregate, share: &ScalarValue) -> Option<Aggregate> {
        let (Aggregate::Quantile { interpolates, .. }, Ok(ScalarValue::Float64(Some(share)))) =
            (quantile, share.cast_to(&DataType::Float64))
        else {
            return None;
        };
        Some(Aggregate::Quantile { share, interpolates })
    }

    /// The types of the values, given those of all arguments.
    fn value_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        match (&self.merges, arguments) {
            (Some(types), _) => Ok(types.clone()),
            (None, [value, _]) if Reduce::takes_share(&self.name) => Ok(vec![value.clone()]),
            _ if Reduce::takes_share(&self.name) => plan_err!("{} takes a value and a share, such as 0.9", self.name),
            _ => Ok(arguments.to_vec()),
        }
    }

    fn reducer(&self, function: Aggregate, arguments: &[FieldRef]) -> Result<Reducer> {
        let types = self.value_types(&Vec::from_iter(arguments.iter().map(|field| field.data_type().clone())))?;
        Reducer::new(function, &types).map_err(external)
    }

    fn grouped(&self, args: &AccumulatorArgs<'_>) -> Result<Grouped> {
        if args.is_distinct {
            return not_impl_err!(
                "{}(DISTINCT ...) beside other aggregates; select the distinct values first",
                self.name
            );
        }

        let mut function = self.function;
        let mut arguments = args.exprs.len();
        if Reduce::takes_share(&self.name)
            && let [_, share] = args.exprs
        {
            let quantile = match share.evaluate(&RecordBatch::new_empty(Arc::new(Schema::empty()))) {
                Ok(ColumnarValue::Scalar(share)) => Reduce::at_share(function, &share),
                _ => None,
            };
            let Some(quantile) = quantile else {
                return plan_err!("the share of {} must be one constant number", self.name);
            };
            function = quantile;
            arguments = 1;
        }
        Ok(Grouped { reducer: self.reducer(function, args.expr_fields)?, arguments, merges: self.merges.is_some() })
    }
}

impl AggregateUDFImpl for Reduce {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        if let Some(own) = self.function.result_type(&self.value_types(arguments)?) {
            return Ok(own);
        }
        let Some(replaced) = Reduce::replaced(&self.name) else {
            return plan_err!(
                "{} takes numbers, and not {}",
                self.name,
                Vec::from_iter(arguments.iter().map(DataType::to_string)).join(" and ")
            );
        };
        let fields = Vec::from_iter(arguments.iter().map(|own| Arc::new(Field::new("", own.clone(), true))));
        Ok(replaced.return_field(&fields_with_udf(&fields, &*replaced)?)?.data_type().clone())
    }

    fn is_nullable(&self) -> bool {
        self.function != Aggregate::Count
    }

    fn default_value(&self, data_type: &DataType) -> Result<ScalarValue> {
        if self.is_nullable() { ScalarValue::try_from(data_type) } else { ScalarValue::new_zero(data_type) }
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        let types = self.reducer(self.function, args.input_fields)?.state_types().into_iter();
        Ok(types
            .enumerate()
            .map(|(word, own)| Field::new(format_state_name(args.name, &word.to_string()), own, true).into())
            .collect())
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Single::new(self.grouped(&args)?)))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.grouped(&args)?))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Sliding::new(self.grouped(&args)?, self.function.is_holistic())))
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }
}
