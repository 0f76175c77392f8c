//! Views, which are kept as statements and planned again for each query, so that they see its version.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::datasource::ViewTable;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::sql::parser::Statement;
use ndlake_core::Error;
use parking_lot::Mutex;

use crate::catalog::LakeCatalog;
use crate::exec::lake_error;

/// The views of a connection. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct Views(pub(crate) Arc<Mutex<BTreeMap<String, Statement>>>);

impl Views {
    /// Gives `catalog` each view, once those that it reads have been given. One that cannot be planned fails when it is used.
    pub(crate) async fn plan(&self, state: &SessionState, catalog: &LakeCatalog) {
        let mut waiting = self.0.lock().clone();
        let circular = |name: &String| (name.clone(), Err(Error::Invalid(format!("the view {name:?} reads itself"))));
        catalog.extras.lock().extend(waiting.keys().map(circular));
        let mut before = usize::MAX;
        while waiting.len() < std::mem::replace(&mut before, waiting.len()) {
            for (name, statement) in waiting.clone() {
                let view = match state.statement_to_plan(statement).await {
                    Ok(LogicalPlan::Ddl(DdlStatement::CreateView(view))) => {
                        Ok(Arc::new(ViewTable::new(Arc::unwrap_or_clone(view.input), view.definition)) as _)
                    }
                    Ok(_) => continue,
                    Err(error) => Err(lake_error(error)),
                };
                if view.is_ok() {
                    waiting.remove(&name);
                }
                catalog.extras.lock().insert(name, view);
            }
        }
    }
}
