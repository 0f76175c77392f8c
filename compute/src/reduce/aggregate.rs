//! The aggregate functions.

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

/// A statistic of two variables, `y` and then `x`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Pair {
    Covariance,
    PopulationCovariance,
    Correlation,
    Slope,
    Intercept,
    RSquared,
    MeanX,
    MeanY,
    /// The sum of the squared distances of `x` from its mean.
    SquaresX,
    /// The sum of the squared distances of `y` from its mean.
    SquaresY,
    /// The sum of the products of the distances of `x` and `y` from their means.
    Products,
}

/// An aggregate function. It leaves out the rows in which an argument is NULL, and is NULL if too few are left.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Aggregate {
    /// Takes any number of arguments, and is never NULL.
    Count,
    /// Fails if an integer result overflows.
    Sum,
    /// Fails if an integer result overflows.
    Product,
    Mean,
    /// For this and for `Max`, NaN is above every number.
    Min,
    Max,
    Variance {
        is_sample: bool,
    },
    Deviation {
        is_sample: bool,
    },
    /// The skewness of a sample, as pandas and DuckDB define it.
    Skewness,
    /// The excess kurtosis of a sample.
    Kurtosis,
    Pair(Pair),
    /// The value at `share` of the way through the sorted values. With `interpolates` it lies between the two nearest
    /// values. Otherwise it is the least value that at least this share of the values do not exceed.
    Quantile {
        share: f64,
        interpolates: bool,
    },
    /// The most frequent value. The least one wins a tie.
    Mode,
    /// The second argument, an Int64, in the row where the first is greatest or least. The least second argument wins a
    /// tie.
    Position {
        is_least: bool,
        /// Whether NULL in the first argument beats every value. Otherwise it loses to every value.
        does_null_win: bool,
    },
}

/// Whether a type is an integer or Boolean, whose sums and products are exact.
pub(super) fn is_integral(data_type: &DataType) -> bool {
    data_type.is_integer() || *data_type == DataType::Boolean
}

impl Aggregate {
    /// Whether the aggregate must keep all values, and not just a few totals.
    pub fn is_holistic(self) -> bool {
        matches!(self, Aggregate::Quantile { .. } | Aggregate::Mode)
    }

    /// Whether the result stays the same if all rows are repeated equally often.
    pub(crate) fn ignores_repeats(self) -> bool {
        matches!(self, Aggregate::Min | Aggregate::Max | Aggregate::Mean | Aggregate::Position { .. })
    }

    /// The type of the result; `None` if the aggregate does not take such arguments.
    pub fn result_type(self, arguments: &[DataType]) -> Option<DataType> {
        let is_number = |input: &DataType| is_integral(input) || input.is_floating();
        let has_order =
            |input: &DataType| is_number(input) || matches!(input, DataType::Timestamp(..) | DataType::Duration(_));
        Some(match (self, arguments) {
            (Aggregate::Count, _) => DataType::Int64,
            (Aggregate::Position { .. }, [by, DataType::Int64]) if has_order(by) => DataType::Int64,
            (Aggregate::Pair(_), [y, x]) if is_number(y) && is_number(x) => DataType::Float64,
            (Aggregate::Pair(_) | Aggregate::Position { .. }, _) => return None,
            (
                Aggregate::Min | Aggregate::Max | Aggregate::Mode | Aggregate::Quantile { interpolates: false, .. },
                [input],
            ) => {
                return has_order(input).then(|| input.clone());
            }
            (Aggregate::Sum | Aggregate::Product, [input]) if input.is_unsigned_integer() => DataType::UInt64,
            (Aggregate::Sum | Aggregate::Product, [input]) if is_integral(input) => DataType::Int64,
            (Aggregate::Quantile { .. }, [DataType::Float32]) => DataType::Float32,
            (_, [input]) if is_number(input) => DataType::Float64,
            _ => return None,
        })
    }
}
