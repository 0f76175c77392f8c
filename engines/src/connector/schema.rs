//! Types as the JSON that Spark's `DataType.json` writes and `DataType.fromJson` reads.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, Fields, Schema, TimeUnit};
use ndlake_core::{Error, Result, fail};
use serde_json::{Value, json};

/// The types that have a fixed name.
fn named_types() -> [(&'static str, DataType); 14] {
    [
        ("void", DataType::Null),
        ("boolean", DataType::Boolean),
        ("byte", DataType::Int8),
        ("short", DataType::Int16),
        ("integer", DataType::Int32),
        ("long", DataType::Int64),
        ("float", DataType::Float32),
        ("double", DataType::Float64),
        ("string", DataType::Utf8),
        ("binary", DataType::Binary),
        ("date", DataType::Date32),
        ("timestamp_ntz", DataType::Timestamp(TimeUnit::Microsecond, None)),
        ("timestamp", DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))),
        ("interval day to second", DataType::Duration(TimeUnit::Microsecond)),
    ]
}

/// The JSON of a type that Spark has.
fn type_to_json(data_type: &DataType) -> Result<Value> {
    Ok(match data_type {
        DataType::Decimal128(precision, scale) => json!(format!("decimal({precision},{scale})")),
        DataType::List(item) => {
            json!({"type": "array", "elementType": type_to_json(item.data_type())?, "containsNull": true})
        }
        DataType::Struct(fields) => fields_to_json(fields)?,
        _ => match named_types().into_iter().find(|(_, named)| named == data_type) {
            Some((name, _)) => json!(name),
            None => fail!(Unsupported, "Spark has no type for {data_type}"),
        },
    })
}

/// The JSON of a struct.
pub(super) fn fields_to_json(fields: &Fields) -> Result<Value> {
    let mut all = Vec::new();
    for field in fields {
        let notes = std::collections::BTreeMap::from_iter(field.metadata());
        all.push(json!({"name": field.name(), "type": type_to_json(field.data_type())?, "nullable": field.is_nullable(), "metadata": notes}));
    }
    Ok(json!({"type": "struct", "fields": all}))
}

fn type_named(name: &str) -> Option<DataType> {
    if let Some((precision, scale)) =
        name.strip_prefix("decimal(").and_then(|rest| rest.strip_suffix(')')?.split_once(','))
    {
        return Some(DataType::Decimal128(precision.parse().ok()?, scale.parse().ok()?));
    }
    if ["day", "hour", "minute", "second"].iter().any(|unit| name.starts_with(&format!("interval {unit}"))) {
        return Some(DataType::Duration(TimeUnit::Microsecond));
    }
    named_types().into_iter().find(|(own, _)| *own == name).map(|(_, data_type)| data_type)
}

/// The type for some JSON; `None` for one that no tensor can hold.
pub(super) fn type_of_json(json: &Value) -> Option<DataType> {
    match json["type"].as_str() {
        None => type_named(json.as_str()?),
        Some("array") => Some(DataType::new_list(type_of_json(&json["elementType"])?, true)),
        Some("struct") => Some(DataType::Struct(schema_of_json(json).ok()?.fields)),
        Some(_) => None,
    }
}

/// The columns for the JSON of a struct. They keep ndlake's own notes in their metadata.
pub(super) fn schema_of_json(json: &Value) -> Result<Schema> {
    let field = |field: &Value| {
        let name = field["name"].as_str().unwrap_or_default();
        let data_type = type_of_json(&field["type"]).ok_or_else(|| match field["type"]["type"].as_str() {
            Some("udt") => Error::Invalid(format!(
                "the column {name:?} has a user-defined type; turn it into an array, as vector_to_array does"
            )),
            kind => Error::Invalid(format!(
                "a tensor cannot hold the column {name:?} of the type {}",
                kind.or(field["type"].as_str()).unwrap_or_default()
            )),
        })?;
        let notes = field["metadata"].as_object().into_iter().flatten().filter(|(key, _)| key.starts_with("ndlake."));
        let notes = HashMap::from_iter(notes.filter_map(|(key, note)| Some((key.clone(), note.as_str()?.to_owned()))));
        Ok(Field::new(name, data_type, true).with_metadata(notes))
    };
    Ok(Schema::new(json["fields"].as_array().into_iter().flatten().map(field).collect::<Result<Vec<_>>>()?))
}
