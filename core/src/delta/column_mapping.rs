//! Delta's column mapping, which another engine may turn on. Each column then has an id, and a *physical name* that
//! files use for it.
//!
//! Turning it on keeps each column's name as its physical name, and renaming a column does not change that. So ndlake
//! goes on reading by name, and only has to write the ids into its files.

use std::collections::HashMap;
use std::sync::Arc;

use delta_kernel::schema::{ColumnMetadataKey, DataType, MetadataValue, StructType};
use ndlake_array::{Result, damaged, fail};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::state::LogState;

/// The id of each column and struct field, by its path of physical names, such as `.version.number`. Empty without
/// column mapping.
#[derive(Clone, Default)]
pub(crate) struct FieldIds(HashMap<String, Option<i32>>);

impl FieldIds {
    pub fn of(state: &LogState) -> Result<Self> {
        let is_mapped =
            state.setting("delta.columnMapping.mode").is_some_and(|mode| !mode.eq_ignore_ascii_case("none"));
        match &state.metadata {
            Some(metadata) if is_mapped => Self::parse(&metadata.schema_string),
            _ => Ok(Self::default()),
        }
    }

    fn parse(schema: &str) -> Result<Self> {
        let mut ids = FieldIds::default();
        ids.collect("", &serde_json::from_str::<StructType>(schema).map_err(damaged)?.into());
        Ok(ids)
    }

    /// Adds the ids of all struct fields inside `data_type`, which is at `path`.
    fn collect(&mut self, path: &str, data_type: &DataType) {
        match data_type {
            DataType::Array(list) => self.collect(path, list.element_type()),
            DataType::Struct(fields) => {
                for field in fields.fields() {
                    let path = match field.get_config_value(&ColumnMetadataKey::ColumnMappingPhysicalName) {
                        Some(MetadataValue::String(name)) => format!("{path}.{name}"),
                        _ => format!("{path}.{}", field.name()),
                    };
                    self.collect(&path, field.data_type());
                    let id = match field.get_config_value(&ColumnMetadataKey::ColumnMappingId) {
                        Some(&MetadataValue::Number(id)) => i32::try_from(id).ok(),
                        _ => None,
                    };
                    self.0.insert(path, id);
                }
            }
            _ => {}
        }
    }

    /// Refuses a table whose files no longer have the columns of `schema` under their names.
    pub fn check(&self, schema: impl FnOnce() -> Result<String>) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let FieldIds(expected) = Self::parse(&schema()?)?;
        if let Some(path) = expected.into_keys().filter(|path| !self.0.contains_key(path)).min() {
            fail!(
                Unsupported,
                "with the Delta feature \"columnMapping\", the column {:?} was dropped or is stored under another name; undo that with RESTORE",
                &path[1..]
            );
        }
        Ok(())
    }

    /// The same Parquet schema with the ids, as Delta asks of a writer.
    pub fn applied(&self, schema: &SchemaDescriptor) -> Result<SchemaDescriptor> {
        let root = schema.root_schema_ptr();
        Ok(SchemaDescriptor::new(if self.0.is_empty() { root } else { self.with_ids("", None, &root)? }))
    }

    /// A copy of `field`, which is at `path`, with `id` on itself and with the mapped ids on the fields inside it.
    fn with_ids(&self, path: &str, id: Option<i32>, field: &Type) -> Result<TypePtr> {
        let info = field.get_basic_info();
        let name = info.name();
        let logical_type = info.logical_type_ref().cloned();
        let built = if field.is_primitive() {
            Type::primitive_type_builder(name, field.get_physical_type())
                .with_repetition(info.repetition())
                .with_logical_type(logical_type)
                .with_id(id)
                .build()
        } else {
            let child = |child: &TypePtr| match child.name() {
                "list" | "element" => self.with_ids(path, None, child),
                name => {
                    let path = format!("{path}.{name}");
                    self.with_ids(&path, self.0.get(&path).copied().flatten(), child)
                }
            };
            let children = field.get_fields().iter().map(child).collect::<Result<_>>()?;
            let group =
                Type::group_type_builder(name).with_logical_type(logical_type).with_id(id).with_fields(children);
            if info.has_repetition() { group.with_repetition(info.repetition()) } else { group }.build()
        };
        built.map(Arc::new).map_err(damaged)
    }
}
