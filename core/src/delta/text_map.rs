//! The string maps of the Delta log. Most hold one pair, and there are two for every file, so they are plain lists.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, MapArray, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Fields};
use ndlake_array::{Result, damaged, fail};
use serde::{Deserialize, Serialize};

use crate::columnar::column::{Column, by_row, nulls};

type Pair = (String, Option<String>);

#[derive(Debug, Clone, Default)]
pub(crate) struct TextMap(Vec<Pair>);

impl TextMap {
    pub fn of<const N: usize>(pairs: [(&str, String); N]) -> Self {
        pairs.into_iter().map(|(key, value)| (key.to_owned(), Some(value))).collect()
    }

    pub fn set(&mut self, key: &str, value: String) {
        self.0.retain(|(name, _)| name != key);
        self.0.push((key.to_owned(), Some(value)));
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(key, _)| key.as_str())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(name, _)| name == key)?;
        value.as_deref()
    }
}

impl FromIterator<Pair> for TextMap {
    fn from_iter<I: IntoIterator<Item = Pair>>(pairs: I) -> Self {
        TextMap(pairs.into_iter().collect())
    }
}

impl Serialize for TextMap {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de> Deserialize<'de> for TextMap {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(BTreeMap::deserialize(from)?.into_iter().collect())
    }
}

fn map_entries() -> Fields {
    vec![Field::new("key", DataType::Utf8, false), Field::new("value", DataType::Utf8, true)].into()
}

fn map_field() -> Arc<Field> {
    Arc::new(Field::new("key_value", DataType::Struct(map_entries()), false))
}

impl Column for TextMap {
    fn data_type() -> DataType {
        DataType::Map(map_field(), false)
    }
    fn to_array(items: &[Option<&Self>]) -> Result<ArrayRef> {
        let offsets = OffsetBuffer::from_lengths(items.iter().map(|map| map.map_or(0, |map| map.0.len())));
        let (keys, values): (Vec<_>, Vec<_>) =
            items.iter().flatten().flat_map(|map| &map.0).map(|(key, value)| (Some(key), value.as_ref())).unzip();
        let entries =
            StructArray::try_new(map_entries(), vec![String::to_array(&keys)?, String::to_array(&values)?], None)
                .map_err(damaged)?;
        Ok(Arc::new(MapArray::try_new(map_field(), offsets, entries, nulls(items), false).map_err(damaged)?))
    }
    fn from_array(array: &dyn Array) -> Result<Vec<Option<Self>>> {
        let Some(map) = array.as_map_opt() else {
            fail!(Damaged, "a column of type {} should be a map", array.data_type())
        };
        let pairs = String::from_array(map.keys())?.into_iter().zip(String::from_array(map.values())?);
        by_row(array, map.value_offsets(), pairs.map(|(key, value)| Ok((key.unwrap_or_default(), value))))
    }
    fn digest(&self, out: &mut Vec<u8>) {
        for (key, value) in &self.0 {
            key.digest(out);
            value.digest(out);
        }
    }
    fn absent() -> Option<Self> {
        Some(TextMap::default())
    }
}
