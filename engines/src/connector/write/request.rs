//! A write as Spark asks for it.

use arrow::datatypes::Schema;
use ndlake_core::{Lake, Result, Transaction, fail};
use serde::Deserialize;

use super::table::WrittenTable;
use crate::connector::access::{Access, Given, OF_WRITES};
use crate::connector::names::resolve;
use crate::connector::schema::schema_of_json;
use crate::options::Settings;
use crate::write::{Intent, Writing, begin_at};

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

    /// Begins the write's transaction. Also returns its options, and how its frame is meant.
    pub(super) fn begin(&self, lake: &Lake) -> Result<(Transaction, Settings, Intent)> {
        let (_, mut settings) = self.given.sorted_out(OF_WRITES)?;
        // Spark finds and creates a catalog's tables without knowing the options of the write.
        if self.target != Target::Path && self.given.has_option("branch") {
            fail!(
                Invalid,
                "a table is written on the branch of its catalog; set up another catalog with the setting branch"
            );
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
        let base = self.found.filter(|_| self.batch.is_none() && (self.is_read || self.mode == Mode::Overwrite));
        let tx = begin_at(lake, settings.branch(), base)?;
        let overwrites = self.mode == Mode::Overwrite;
        let intent = match tx.base() {
            Some(base) if self.mode == Mode::Create && resolve(base, &self.name)?.is_some() => {
                fail!(Exists, "the table {:?} has been created meanwhile", self.name)
            }
            Some(base) if self.target == Target::Table => {
                WrittenTable::new(base, &self.name, &self.schema()?)?.intent(overwrites, &mut settings)?
            }
            _ => Intent { overwrites, shapes_table: self.target == Target::NewTable, ..Intent::default() },
        };
        Ok((tx, settings, intent))
    }

    /// Finds the faults of the options and the columns before Spark runs the query.
    pub fn check(&self) -> Result<()> {
        let lake = self.access()?.newest()?;
        let (tx, settings, intent) = self.begin(&lake)?;
        Writing::check(&tx, &self.name, &self.schema()?, &settings, &intent)
    }
}
