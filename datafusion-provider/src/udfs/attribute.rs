//! `attribute(attributes, key)`: one attribute as text, or NULL.

use std::sync::Arc;

use arrow::array::{AsArray, StringArray};
use arrow::datatypes::DataType;
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};

pub(super) fn attribute() -> ScalarUDF {
    let find = |arguments: &[ColumnarValue]| {
        let arrays = ColumnarValue::values_to_arrays(arguments)?;
        let value = |(json, key): (Option<&str>, Option<&str>)| {
            let value = serde_json::from_str::<serde_json::Value>(json?).ok()?.get(key?)?.clone();
            Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        };
        let values: StringArray =
            arrays[0].as_string_view().iter().zip(arrays[1].as_string_view()).map(value).collect();
        Ok(ColumnarValue::Array(Arc::new(values)))
    };
    create_udf("attribute", vec![DataType::Utf8View; 2], DataType::Utf8, Volatility::Immutable, Arc::new(find))
}
