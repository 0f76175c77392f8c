//! Rules about rows that other engines can put on the table: CHECK constraints, invariants, generated and identity
//! columns, and NOT NULL. ndlake evaluates none of them, so it refuses to write such a table.

use ndlake_array::{Result, damaged, fail};
use serde_json::Value;

use super::actions::Metadata;
use super::live_file::{KEY_COLUMNS, PARTITION_COLUMN};

/// The keys, or their beginnings, that state a rule in the metadata of a column.
const COLUMN_RULES: [&str; 3] = ["delta.invariants", "delta.generationExpression", "delta.identity."];

/// Refuses a table with a rule that our rows could break. Writer versions 2 to 6 allow such rules, used or not.
pub(super) fn check(metadata: &Metadata) -> Result<()> {
    // This runs for every commit, so it avoids parsing a schema that can state no rule, such as our own.
    // A NOT NULL column shows in the text as `"nullable":false`.
    let text = &metadata.schema_string;
    let may_have_rule = text.contains("false") || COLUMN_RULES.iter().any(|key| text.contains(key));
    let schema: Value = if may_have_rule { serde_json::from_str(text).map_err(damaged)? } else { Value::Null };

    let has_constraint = metadata.configuration.keys().any(|key| key.starts_with("delta.constraints."));
    if has_constraint || fields_in(&schema).any(|column| has_any_field(column, &states_rule)) {
        fail!(
            Unsupported,
            "ndlake cannot write a table with CHECK constraints, invariants, generated or identity columns; drop them"
        );
    }
    for column in fields_in(&schema) {
        // With column mapping, a renamed column keeps its name in files.
        let stored = column["metadata"]["delta.columnMapping.physicalName"].as_str().or(column["name"].as_str());
        let is_in_every_row =
            stored.is_some_and(|name| KEY_COLUMNS.contains(&name) || ["checksum", PARTITION_COLUMN].contains(&name));
        if !is_in_every_row && has_any_field(column, &|field| field["nullable"] == false) {
            fail!(
                Unsupported,
                "ndlake cannot write a table in which the column {} or a field of it is NOT NULL; drop that constraint",
                column["name"]
            );
        }
    }
    Ok(())
}

/// The fields of a struct. Any other type has none.
fn fields_in(data_type: &Value) -> impl Iterator<Item = &Value> {
    data_type["fields"].as_array().into_iter().flatten()
}

fn states_rule(field: &Value) -> bool {
    let mut keys = field["metadata"].as_object().into_iter().flat_map(|metadata| metadata.keys());
    keys.any(|key| COLUMN_RULES.iter().any(|rule| key.starts_with(rule)))
}

/// Whether a field, or any field inside it, passes `test`.
fn has_any_field(field: &Value, test: &dyn Fn(&Value) -> bool) -> bool {
    let mut data_type = &field["type"];
    while let Some(element) = data_type.get("elementType") {
        data_type = element;
    }
    test(field) || fields_in(data_type).any(|inner| has_any_field(inner, test))
}
