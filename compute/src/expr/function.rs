//! The functions that an expression can call.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_core::Result;
use serde::{Deserialize, Serialize};

use crate::wire;

/// A comparison. NaN equals NaN and is above every number, and the two zeros are equal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Comparison {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

impl Comparison {
    /// The comparison that means the same once its two sides are swapped.
    pub(crate) fn swapped(self) -> Comparison {
        match self {
            Comparison::Less => Comparison::Greater,
            Comparison::AtMost => Comparison::AtLeast,
            Comparison::Greater => Comparison::Less,
            Comparison::AtLeast => Comparison::AtMost,
            symmetric => symmetric,
        }
    }
}

/// A function from a float to a float of the same type. Outside its domain it gives NaN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Math {
    Abs,
    Floor,
    Ceil,
    /// Halves go away from zero.
    Round,
    Trunc,
    Sqrt,
    Cbrt,
    Exp,
    Ln,
    Log2,
    Log10,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Radians,
    Degrees,
}

/// A function of the values in one row. Its arguments have one type unless it says otherwise, and NULL gives NULL.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Function {
    /// A cast that fails for a value which the type cannot hold.
    Cast(#[serde(with = "wire::data_type")] DataType),
    /// This and the other arithmetic functions fail if an integer overflows or is divided by zero.
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Negate,
    Compare(Comparison),
    /// Whether an Int64 is in this sorted list.
    Among(Vec<i64>),
    /// Whether a value is in this array, which has no NULL. Floats are equal as for a [`Comparison`].
    In(#[serde(with = "wire::array")] ArrayRef),
    /// Whether two values differ in a bit, or in being NULL. It is never NULL.
    Differs,
    And,
    Or,
    Not,
    IsNull,
    IsNan,
    /// A float in the form in which equal ones have equal bits.
    Canonical,
    /// Takes a condition, the value where it is true, and the value elsewhere.
    If,
    Math(Math),
    /// A Float64 raised to the power of another.
    Power,
    /// The angle of the point with these Float64 `y` and `x`.
    Atan2,
    /// The value of this array at the index that an Int64 gives.
    Pick(#[serde(with = "wire::array")] ArrayRef),
    /// A caller's function, which takes arguments of any types and may give a value for NULL. It cannot be sent to another
    /// process.
    #[serde(skip)]
    Custom(Custom),
}

/// A function of the caller's that works on many rows at once. The value of a row must depend on that row alone.
pub trait BlockFunction: Send + Sync {
    /// The type of the result for arguments of these types.
    fn result_type(&self, arguments: &[DataType]) -> Result<DataType>;

    /// A value for each row of `arguments`, which have one length and are not empty.
    fn call(&self, arguments: &[ArrayRef]) -> Result<ArrayRef>;
}

/// A handle on a [`BlockFunction`]. It equals only its own clones.
#[derive(Clone)]
pub struct Custom(pub Arc<dyn BlockFunction>);

impl PartialEq for Custom {
    fn eq(&self, other: &Custom) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl std::fmt::Debug for Custom {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Custom")
    }
}
