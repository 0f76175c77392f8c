//! A write as Spark asks for it.

use arrow::datatypes::{DataType, Schema};
use ndlake_array::chunking::default_chunks;
use ndlake_core::{Catalog, Lake, Result, Snapshot, TensorSpec, Transaction, fail, split_name};
use serde::Deserialize;

use crate::connector::access::{Access, Given, OF_WRITES};
use crate::connector::names::resolve;
use crate::connector::schema::schema_of_json;
use crate::options::Settings;
use crate::write::{AS_TABLE, NOTES_ORDER, Writing, is_blank};

/// What becomes of the rows that a table has.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Append,
    Overwrite,
    /// The table must not exist yet.
    Create,
}

/// How Spark has named what is written.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Target {
    /// By a location and the option `tensor`.
    Path,
    /// As a table that the catalog has.
    Table,
    /// As a table that the catalog creates or replaces.
    NewTable,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::connector) struct Write {
    given: Given,
    pub(super) name: String,
    /// The frame's columns, as Spark's JSON.
    schema: serde_json::Value,
    mode: Mode,
    target: Target,
    /// The version at which the statement has found the table, and whether it also reads that table.
    found: Option<u64>,
    is_read: bool,
    /// For a batch of a stream, a name that stays the same if the batch is run again.
    pub(super) batch: Option<String>,
}

/// The chunks of a blank tensor, unless they were chosen without knowing its shape.
fn given_chunks(spec: &TensorSpec) -> Option<&[u64]> {
    let is_blind = |chunks: &[u64]| {
        chunks.len() > 1 && chunks[1..].iter().all(|&len| len == 1) || chunks == default_chunks(&spec.shape, spec.dtype)
    };
    spec.layout.chunks().filter(|chunks| !is_blind(chunks))
}

impl Write {
    pub(super) fn access(&self) -> Result<Access> {
        Ok(self.given.sorted_out(OF_WRITES)?.0)
    }

    pub(super) fn schema(&self) -> Result<Schema> {
        schema_of_json(&self.schema)
    }

    pub(super) fn appends(&self) -> bool {
        self.mode == Mode::Append
    }

    /// The table's tensor, or the tensors directly in its group apart from the coordinates of its dimensions.
    fn variables(&self, base: &Snapshot) -> Result<Vec<(String, TensorSpec)>> {
        if let Some(spec) = base.find(&self.name)? {
            return Ok(vec![("value".to_owned(), spec)]);
        }
        let members = base.tensors_within(&self.name)?.into_iter().filter(|(name, _)| split_name(name).0 == self.name);
        let members = members.map(|(name, spec)| (split_name(&name).1.to_owned(), spec));
        Ok(members.filter(|(name, spec)| spec.dims != [&name[..]]).collect())
    }

    /// Adapts the settings to a table of the catalog. Returns whether its variables are made anew.
    fn adapt(&self, base: &Snapshot, settings: &mut Settings) -> Result<bool> {
        let schema = self.schema()?;
        let names = Vec::from_iter(schema.fields().iter().map(|field| field.name().clone()));
        let is_given = |name: &str| names.iter().any(|given| given.to_lowercase() == name.to_lowercase());
        let variables = self.variables(base)?;
        let written = variables.iter().filter(|(name, _)| variables.len() == 1 || is_given(name));
        settings.0.insert(AS_TABLE.to_owned(), String::new());
        if let Some(dims) = written.map(|(_, spec)| spec.dim_names()).max_by_key(Vec::len) {
            // A table renames a dimension whose name is taken, and a stream of arrays has columns for only some.
            let is_named = dims
                .iter()
                .enumerate()
                .all(|(axis, dim)| is_given(dim) && dim != "value" && !dims[..axis].contains(dim));
            let has_arrays = schema.fields().iter().any(|field| matches!(field.data_type(), DataType::List(_)));
            let keys = if is_named { Some(&dims[..]) } else { names.get(..dims.len()).filter(|_| !has_arrays) };
            if let Some(keys) = keys {
                settings.0.entry("index".to_owned()).or_insert(serde_json::json!(keys).to_string());
            }
        }

        let left_out = variables.iter().find(|(name, _)| variables.len() > 1 && !is_given(name));
        if let Some((name, _)) = left_out.filter(|_| self.mode == Mode::Overwrite) {
            fail!(
                Mismatch,
                "overwriting {:?} would remove {name:?}, for which the rows have no column; if that is meant, use CREATE OR REPLACE TABLE",
                self.name
            );
        }
        // The first rows of a blank table decide its layout and chunks, as they do for a new one.
        let is_first = !variables.is_empty() && left_out.is_none() && variables.iter().all(|(_, spec)| is_blank(spec));
        if let Some(chunks) = variables.first().and_then(|(_, spec)| given_chunks(spec)).filter(|_| is_first) {
            settings.0.entry("chunks".to_owned()).or_insert(serde_json::json!(chunks).to_string());
        }
        Ok(is_first || self.mode == Mode::Overwrite)
    }

    /// Begins the write's transaction. Also returns the settings for [`Writing::plan`], and whether it overwrites.
    pub(super) fn begin(&self, lake: &Lake) -> Result<(Transaction, Settings, bool)> {
        let (_, mut settings) = self.given.sorted_out(OF_WRITES)?;
        if self.target == Target::NewTable {
            settings.0.insert(NOTES_ORDER.to_owned(), String::new());
        }
        if let Some(batch) = &self.batch
            && settings.0.insert("idempotencykey".to_owned(), batch.clone()).is_some()
        {
            fail!(
                Invalid,
                "a stream takes no option idempotencyKey, since its checkpoint already makes each batch land once"
            );
        }
        // A statement that replaces the table or builds on its rows must conflict with what it has not seen. Any other
        // begins as late as it can, so that writers take turns.
        let tx = match self.found.filter(|_| self.batch.is_none() && (self.is_read || self.mode == Mode::Overwrite)) {
            Some(version) => lake.begin_from(settings.branch(), version)?,
            None => lake.begin_on(settings.branch())?,
        };
        let overwrites = match tx.base() {
            Some(base) if self.mode == Mode::Create && resolve(base, &self.name)?.is_some() => {
                fail!(Exists, "the table {:?} has been created meanwhile", self.name)
            }
            Some(base) if self.target == Target::Table => self.adapt(base, &mut settings)?,
            _ => self.mode == Mode::Overwrite,
        };
        Ok((tx, settings, overwrites))
    }

    /// Finds the faults of the options and the columns before Spark runs the query.
    pub fn check(&self) -> Result<()> {
        let lake = self.access()?.newest()?;
        let (tx, settings, overwrites) = self.begin(&lake)?;
        Writing::check(&tx, &self.name, &self.schema()?, &settings, overwrites)
    }
}
