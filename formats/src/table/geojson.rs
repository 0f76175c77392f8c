//! A GeoJSON file as a table with a row for each feature: its properties, its `id`, and its `geometry` as text.

use std::io::{BufReader, Read};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray};
use ndlake_core::{Error, Options, Result, fail};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use crate::source::blob::{Blob, read_failure};
use crate::text::lines::decoded;

/// A collection of features, a feature or a bare geometry.
#[derive(Deserialize)]
struct Object {
    #[serde(rename = "type")]
    kind: String,
    features: Option<Vec<Object>>,
    id: Option<Value>,
    properties: Option<Map<String, Value>>,
    #[serde(default, deserialize_with = "as_text")]
    geometry: Option<String>,
    coordinates: Option<Value>,
    geometries: Option<Value>,
}

/// A geometry takes a twentieth of the memory as text.
fn as_text<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Option<String>, D::Error> {
    Ok(Option::<Value>::deserialize(deserializer)?.map(|geometry| geometry.to_string()))
}

impl Object {
    fn into_features(mut self) -> Result<Vec<Object>> {
        match (&self.kind[..], self.coordinates.take(), self.geometries.take()) {
            ("FeatureCollection", ..) => return Ok(self.features.unwrap_or_default()),
            ("Feature", ..) => {}
            (kind, Some(points), _) => self.geometry = Some(json!({"type": kind, "coordinates": points}).to_string()),
            (kind, _, Some(parts)) => self.geometry = Some(json!({"type": kind, "geometries": parts}).to_string()),
            (kind, ..) => fail!(BadFile, "it is JSON of the type {kind:?}, and not GeoJSON"),
        }
        Ok(vec![self])
    }

    fn property(&self, name: &str) -> Option<&Value> {
        self.properties.as_ref()?.get(name).filter(|value| !value.is_null())
    }
}

/// Whether the file's text begins with a JSON object.
pub(crate) fn is_json(blob: &Blob) -> Result<bool> {
    let mut start = Vec::new();
    decoded(blob).take(1024).read_to_end(&mut start).map_err(read_failure)?;
    Ok(start.trim_ascii_start().starts_with(b"{"))
}

/// A column of Booleans, whole numbers or floats if all its values are such, and else of text.
fn column(values: &[Option<&Value>]) -> ArrayRef {
    fn all<T>(values: &[Option<&Value>], convert: fn(&Value) -> Option<T>) -> Option<Vec<Option<T>>> {
        values.iter().map(|value| value.map_or(Some(None), |value| convert(value).map(Some))).collect()
    }
    // Floats would lose digits of a long identifier.
    let number = |value: &Value| value.as_f64().filter(|number| value.is_f64() || number.abs() < 2f64.powi(53));

    if let Some(wholes) = all(values, Value::as_i64) {
        Arc::new(Int64Array::from(wholes))
    } else if let Some(numbers) = all(values, number) {
        Arc::new(Float64Array::from(numbers))
    } else if let Some(truths) = all(values, Value::as_bool) {
        Arc::new(BooleanArray::from(truths))
    } else {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        Arc::new(StringArray::from_iter(values.iter().map(|value| value.map(text))))
    }
}

/// Reads the whole file into memory as one batch. It may hold several objects, such as a feature on each line.
pub(crate) fn read(blob: &Blob, options: &Options) -> Result<RecordBatch> {
    if blob.len > options.memory_budget as u64 / 4 {
        fail!(
            Limit,
            "a GeoJSON table is held in memory, and this one exceeds a quarter of the memory budget; give it as GeoParquet"
        );
    }

    let mut features = Vec::new();
    for object in serde_json::Deserializer::from_reader(BufReader::new(decoded(blob))).into_iter::<Object>() {
        let object = object.or_else(|error| fail!(BadFile, "it begins as JSON, but is no GeoJSON: {error}"))?;
        features.extend(object.into_features()?);
    }

    let mut properties = Map::new();
    for name in features.iter().flat_map(|feature| feature.properties.iter().flat_map(Map::keys)) {
        properties.entry(name).or_insert(Value::Null);
    }
    let mut columns = Vec::<(String, ArrayRef)>::new();
    for (index, property) in properties.keys().enumerate() {
        // SQL reads a name without quotes in lower case.
        let mut name = property.to_lowercase();
        while name.is_empty() || name == "geometry" || columns.iter().any(|(taken, _)| *taken == name) {
            name = format!("{name}_{index}");
        }
        columns.push((name, column(&Vec::from_iter(features.iter().map(|feature| feature.property(property))))));
    }

    let ids = Vec::from_iter(features.iter().map(|feature| feature.id.as_ref()));
    if ids.iter().any(Option::is_some) && !columns.iter().any(|(name, _)| name == "id") {
        columns.insert(0, ("id".to_owned(), column(&ids)));
    }
    let geometries = StringArray::from_iter(features.iter().map(|feature| feature.geometry.as_ref()));
    columns.push(("geometry".to_owned(), Arc::new(geometries)));
    RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, values)| (name, values, true)))
        .map_err(Error::bad_file)
}
