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
    SquaresX,
    SquaresY,
    Products,
}

/// An aggregate function. It leaves out the rows in which an argument is NULL, and is NULL if too few are left.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Aggregate {
    /// Of any number of arguments. It is never NULL.
    Count,
    /// This and the next fail if an integer result overflows.
    Sum,
    Product,
    Mean,
    /// NaN is above every number.
    Min,
    Max,
    Variance {
        is_sample: bool,
    },
    Deviation {
        is_sample: bool,
    },
    /// Of a sample, as pandas and DuckDB have it.
    Skewness,
    /// The excess kurtosis of a sample.
    Kurtosis,
    Pair(Pair),
    /// Linear between the two nearest values, or else the lower bound of the share.
    Quantile {
        share: f64,
        interpolates: bool,
    },
    /// The most frequent value, and the least of those.
    Mode,
    /// The second argument, an Int64, where the first is greatest or least. Of equals the least wins.
    Position {
        is_least: bool,
        /// Whether NULL beats every value, or none.
        does_null_win: bool,
    },
}

pub(super) fn is_whole(data_type: &DataType) -> bool {
    data_type.is_integer() || *data_type == DataType::Boolean
}

impl Aggregate {
    /// Whether it keeps all values, and not a few totals.
    pub fn is_holistic(self) -> bool {
        matches!(self, Aggregate::Quantile { .. } | Aggregate::Mode)
    }

    /// Whether it gives the same if each row comes several times.
    pub(crate) fn ignores_repeats(self) -> bool {
        matches!(self, Aggregate::Min | Aggregate::Max | Aggregate::Mean | Aggregate::Position { .. })
    }

    /// The type of its result; `None` if it does not take such arguments.
    pub fn result_type(self, arguments: &[DataType]) -> Option<DataType> {
        let is_number = |own: &DataType| is_whole(own) || own.is_floating();
        let has_order =
            |own: &DataType| is_number(own) || matches!(own, DataType::Timestamp(..) | DataType::Duration(_));
        Some(match (self, arguments) {
            (Aggregate::Count, _) => DataType::Int64,
            (Aggregate::Position { .. }, [by, DataType::Int64]) if has_order(by) => DataType::Int64,
            (Aggregate::Pair(_), [y, x]) if is_number(y) && is_number(x) => DataType::Float64,
            (Aggregate::Pair(_) | Aggregate::Position { .. }, _) => return None,
            (
                Aggregate::Min | Aggregate::Max | Aggregate::Mode | Aggregate::Quantile { interpolates: false, .. },
                [own],
            ) => {
                return has_order(own).then(|| own.clone());
            }
            (Aggregate::Sum | Aggregate::Product, [own]) if own.is_unsigned_integer() => DataType::UInt64,
            (Aggregate::Sum | Aggregate::Product, [own]) if is_whole(own) => DataType::Int64,
            (Aggregate::Quantile { .. }, [DataType::Float32]) => DataType::Float32,
            (_, [own]) if is_number(own) => DataType::Float64,
            _ => return None,
        })
    }
}
