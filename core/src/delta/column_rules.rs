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
    let schema = &metadata.schema_string;
    let has_constraint = serde_json::json!(metadata.configuration).to_string().contains("\"delta.constraints.");
    if has_constraint || COLUMN_RULES.iter().any(|key| schema.contains(key)) {
        fail!(
            Unsupported,
            "ndlake cannot write a table with CHECK constraints, invariants, generated or identity columns; drop them"
        );
    }

    // This runs for every commit, so it avoids parsing a schema that cannot have `"nullable": false`, such as our own.
    if !schema.contains("false") {
        return Ok(());
    }
    let schema: Value = serde_json::from_str(schema).map_err(damaged)?;
    for column in schema["fields"].as_array().into_iter().flatten() {
        // With column mapping, a renamed column keeps its name in files.
        let stored = column["metadata"]["delta.columnMapping.physicalName"].as_str().or(column["name"].as_str());
        let is_in_every_row =
            stored.is_some_and(|name| KEY_COLUMNS.contains(&name) || ["checksum", PARTITION_COLUMN].contains(&name));
        if !is_in_every_row && forbids_null(column) {
            fail!(
                Unsupported,
                "ndlake cannot write a table in which the column {} or a field of it is NOT NULL; drop that constraint",
                column["name"]
            );
        }
    }
    Ok(())
}

/// Whether a field, or any field inside it, is NOT NULL.
fn forbids_null(field: &Value) -> bool {
    let mut kind = &field["type"];
    while let Some(element) = kind.get("elementType") {
        kind = element;
    }
    field["nullable"] == false || kind["fields"].as_array().into_iter().flatten().any(forbids_null)
}
