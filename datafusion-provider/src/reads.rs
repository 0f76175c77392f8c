//! What a statement depends on besides the cells that its scans read. A materialized view is stale once any of it changes.

use std::collections::{BTreeMap, BTreeSet};

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, Volatility};
use ndlake_compute::GroupTable;

#[derive(Default)]
pub(crate) struct Reads {
    /// Entries of the catalog, whether they exist or not. That of a stored view ends in a slash.
    pub names: BTreeSet<String>,
    /// Patterns whose matches the statement reads.
    pub patterns: BTreeSet<String>,
    /// The variables of each group of which the statement may select all, by the group's path.
    pub wildcards: BTreeMap<String, Vec<String>>,
    /// Whether the result may change although nothing in the catalog does.
    pub is_unsteady: bool,
}

/// The name of a tensor in a group, which may be the root.
pub(crate) fn name_in(group: &str, name: &str) -> String {
    if group.is_empty() { name.to_owned() } else { format!("{group}/{name}") }
}

impl Reads {
    pub fn note_group(&mut self, path: &str, group: &GroupTable, may_select_all: bool) {
        // A dimension may get a coordinate later, and a tensor may hide the group.
        let dims = &group.scan.schema().fields()[..group.coordinates.len()];
        self.names.extend(dims.iter().map(|dim| name_in(path, dim.name())));
        self.names.extend((!path.is_empty()).then(|| path.to_owned()));
        self.names.extend(group.coordinates.iter().flatten().map(|stored| stored.tensor().name().to_owned()));

        let variables = Vec::from_iter(group.variables.iter().map(|(stored, _)| stored.tensor().name().to_owned()));
        let describing = variables.iter().zip(&group.are_describing).filter(|(_, is_describing)| **is_describing);
        self.names.extend(describing.map(|(name, _)| name.clone()));
        if may_select_all {
            self.wildcards.insert(path.to_owned(), variables);
        }
    }

    /// Notes whether a plan calls a function such as `now` or `random`. It must not have been optimised.
    pub fn note_functions(&mut self, plan: &LogicalPlan) {
        let is_unsteady = |expr: &Expr| {
            Ok(matches!(expr, Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable))
        };
        let visited = plan.apply_with_subqueries(|node| {
            self.is_unsteady |= node.expressions().iter().any(|expr| expr.exists(is_unsteady).unwrap_or(true));
            Ok(TreeNodeRecursion::Continue)
        });
        self.is_unsteady |= visited.is_err();
    }
}
