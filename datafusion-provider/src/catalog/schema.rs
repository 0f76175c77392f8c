//! The catalog's two schemas as DataFusion sees them: `public` for tensors, groups and views, and `ndlake` for the
//! system tables.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, SchemaProvider};
use datafusion::error::Result;
use datafusion::logical_expr::TableType;
use ndlake_core::Error;
use ndlake_dataset::internal::view_in;
use parking_lot::Mutex;

use super::{LakeCatalog, Provider};
use crate::error::external;
use crate::planner::{SYSTEM_SCHEMA, TENSOR_SCHEMA, TableLookup};
use crate::{functions, system};

impl CatalogProvider for LakeCatalog {
    fn schema_names(&self) -> Vec<String> {
        vec![TENSOR_SCHEMA.to_owned(), SYSTEM_SCHEMA.to_owned()]
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        if ![TENSOR_SCHEMA, SYSTEM_SCHEMA].contains(&name) {
            return None;
        }
        Some(Arc::new(LakeSchema {
            catalog: self.clone(),
            is_system: name == SYSTEM_SCHEMA,
            failure: Mutex::default(),
        }))
    }
}

/// The only name in a listing that has failed. No tensor can have this name.
///
/// DataFusion's `table_names` cannot return an error, so the error is returned when this name is looked up.
const UNLISTED: &str = "\0";

#[derive(Debug)]
struct LakeSchema {
    catalog: LakeCatalog,
    is_system: bool,
    /// Why the names could not be listed.
    failure: Mutex<Option<Error>>,
}

impl LakeSchema {
    /// Returns the listing's error if `name` is [`UNLISTED`].
    fn check_listed(&self, name: &str) -> Result<()> {
        let failure = self.failure.lock().clone();
        match failure {
            Some(error) if name == UNLISTED => Err(external(error)),
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl SchemaProvider for LakeSchema {
    fn table_names(&self) -> Vec<String> {
        if self.is_system {
            return system::NAMES.map(str::to_owned).to_vec();
        }
        match self.catalog.names(&self.catalog.planning()) {
            Ok(names) => Vec::from_iter(names),
            Err(error) => {
                *self.failure.lock() = Some(error);
                vec![UNLISTED.to_owned()]
            }
        }
    }

    async fn table(&self, name: &str) -> Result<Option<Provider>> {
        self.check_listed(name)?;
        let planning = self.catalog.planning();
        if self.is_system {
            return system::table(&planning.snapshot, name).map_err(external);
        }
        // DataFusion asks for every name after FROM, also for those of functions and of tables that are being made.
        if planning.only_calls(name) && functions::NAMES.contains(&&*name.to_lowercase()) {
            return Ok(None);
        }
        match self.catalog.find(&planning, name) {
            // While ndlake plans a statement, the error is put aside, and reported only if the planning fails.
            Err(error) if !planning.is_outside() => {
                planning.note_failure(error);
                Ok(None)
            }
            // In other look-ups, such as a listing, a group or a view that cannot be a table counts as absent.
            Err(Error::Invalid(_) | Error::Query(_) | Error::UnknownTensor { .. }) => Ok(None),
            Ok(None) => {
                planning.note_missing(name);
                Ok(None)
            }
            found => found.map_err(external),
        }
    }

    async fn table_type(&self, name: &str) -> Result<Option<TableType>> {
        self.check_listed(name)?;
        let is_stored_view =
            || self.catalog.snapshot().group_attributes(name).is_ok_and(|attributes| view_in(&attributes).is_some());
        let is_view = !self.is_system && (self.catalog.temporary_view(name).is_some() || is_stored_view());
        Ok(Some(if is_view { TableType::View } else { TableType::Base }))
    }

    fn table_exist(&self, name: &str) -> bool {
        if self.is_system {
            return system::NAMES.contains(&name);
        }
        // Any failure is reported when the table is used.
        !matches!(self.catalog.resolve_name(&self.catalog.planning(), name), Ok(None))
    }
}
