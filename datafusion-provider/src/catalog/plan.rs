//! Plans one statement with DataFusion, with its names in the letter case that the lake's tables have.
//!
//! The names of a table's columns are known only once planning has opened the table. So a statement is planned again
//! for as long as an attempt leads to a better spelling.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::Statement;

use super::LakeCatalog;
use crate::error::external;
use crate::planning::{OpenGroups, Planning};
use crate::text::{Spellings, Tokens, words_of};

tokio::task_local! {
    /// The address of a catalog, and the statement that this catalog is planning.
    /// DataFusion's calls back into a catalog have no argument that could carry the statement.
    static PLANNING: (usize, Arc<Planning>);
}

impl LakeCatalog {
    /// Returns the parsed statement, and the plan of the part that `part_to_plan` copies out of it.
    pub(crate) async fn plan(
        &self,
        state: &SessionState,
        outer: &Planning,
        tokens: &Tokens,
        part_to_plan: fn(&Statement) -> Statement,
    ) -> Result<(Statement, LogicalPlan)> {
        let mut state = state.clone();
        state.config_mut().options_mut().sql_parser.enable_ident_normalization = false;
        if outer.is_confined {
            crate::udfs::UserFunction::remove_all(&mut state)?;
        }

        let mut spellings = self.table_spellings(&state, outer, tokens)?;
        let mut spelled = spellings.apply(tokens);
        // The one spelling that is kept for each column of `USING` that the joined tables spell differently.
        let mut unified = Vec::new();
        let groups = OpenGroups::default();
        loop {
            let statement = spelled.parse()?;
            let mut planning = outer.for_statement(tokens);
            planning.unified = unified.clone();
            planning.groups = groups.clone();
            let planning = Arc::new(planning);
            let part = part_to_plan(&statement);
            let plan = PLANNING.scope((self.address(), planning.clone()), state.statement_to_plan(part)).await;

            let (columns, failure) = planning.take_found();
            spellings.known.extend(columns);
            let unified_before = unified.len();
            if plan.is_err() {
                spellings.be_lenient(tokens);
                let more = Vec::from_iter(spellings.unify(tokens).into_iter().filter(|name| !unified.contains(name)));
                unified.extend(more);
            }

            let better = spellings.apply(tokens);
            if better == spelled && unified.len() == unified_before {
                return plan.map(|plan| (statement, plan)).map_err(|error| failure.map_or(error, external));
            }
            spelled = better;
        }
    }

    /// The spellings to start from: the statement's table names that have capitals, and that exist exactly as typed.
    fn table_spellings(&self, state: &SessionState, outer: &Planning, tokens: &Tokens) -> Result<Spellings> {
        let mut spellings = Spellings::default();
        let has_unquoted_capitals =
            words_of(tokens).any(|(word, _)| word.quote_style.is_none() && word.value != word.value.to_lowercase());
        if !has_unquoted_capitals {
            return Ok(spellings);
        }

        for table in state.resolve_table_references(&tokens.parse()?)? {
            let name = table.table();
            let has_capitals = name != name.to_lowercase();
            if has_capitals && self.resolve_name(outer, name).is_ok_and(|found| found.as_deref() == Some(name)) {
                spellings.known.insert(name.to_owned());
            }
        }
        Ok(spellings)
    }

    /// The statement that this catalog is planning on the current task, if there is one.
    pub(super) fn current_planning(&self) -> Option<Arc<Planning>> {
        let planning = PLANNING.try_with(|(address, planning)| (*address == self.address()).then(|| planning.clone()));
        planning.ok().flatten()
    }

    /// A number that a catalog shares with its clones, and with no other catalog.
    fn address(&self) -> usize {
        Arc::as_ptr(&self.snapshot) as usize
    }
}
