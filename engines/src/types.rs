//! The types and the names that columns have in Spark.

use std::collections::HashSet;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, TimeUnit};
use ndlake_core::{Error, Result};

/// The key in a column's metadata that names the dtype for which its values stand.
pub(crate) const DTYPE_NOTE: &str = "ndlake.dtype";
/// The key in a column's metadata which says that it comes from a read of a packed tensor's stored values.
pub(crate) const PACKED_NOTE: &str = "ndlake.packed";
/// The key in a column's metadata which says that it comes from a dimension of a catalog's table.
pub(crate) const DIM_NOTE: &str = "ndlake.dimension";
/// The note of a group that Spark's `CREATE TABLE` has made, with the names of its columns in their order. An `INSERT`
/// goes by that order.
pub(crate) const ORDER_NOTE: &str = "_ndlake:columns";
/// The note of a group that was made without rows, and whose dimensions were only guessed.
pub(crate) const GUESS_NOTE: &str = "_ndlake:guessed";

/// The type in which Spark gets values. It has no unsigned types, and counts time in microseconds.
pub(crate) fn spark_type(own: &DataType) -> DataType {
    match own {
        DataType::UInt8 => DataType::Int16,
        DataType::UInt16 => DataType::Int32,
        DataType::UInt32 => DataType::Int64,
        DataType::UInt64 => DataType::Decimal128(20, 0),
        DataType::Timestamp(..) => DataType::Timestamp(TimeUnit::Microsecond, None),
        DataType::Duration(_) => DataType::Duration(TimeUnit::Microsecond),
        DataType::List(item) => DataType::new_list(spark_type(item.data_type()), true),
        _ => own.clone(),
    }
}

/// Converts values to their [`spark_type`].
pub(crate) fn for_spark(values: &ArrayRef) -> Result<ArrayRef> {
    arrow::compute::cast(values, &spark_type(values.data_type())).map_err(Error::invalid)
}

/// Names for the columns of some dimensions and then some variables. Spark ignores letter case, so a name that differs
/// from another only so gets its position as a suffix. Variables keep their names sooner than dimensions.
pub(crate) fn column_names(dims: &[&str], variables: &[&str]) -> Vec<String> {
    let mut names = Vec::from_iter(dims.iter().chain(variables).map(|&name| name.to_owned()));
    let mut taken = HashSet::new();
    for position in (dims.len()..names.len()).chain(0..dims.len()) {
        while !taken.insert(names[position].to_lowercase()) {
            names[position] += &format!("_{position}");
        }
    }
    names
}
