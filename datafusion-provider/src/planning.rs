//! What is known while one statement is planned.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::Column;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use ndlake_compute::GroupTable;
use ndlake_core::{Error, Snapshot};
use parking_lot::Mutex;

use crate::error::LakeResult;
use crate::table::LakeTable;
use crate::text::{Tokens, words_of};

/// The tables of the groups that a statement has opened, by version, path and chosen variables.
/// Each try at planning it would read their coordinates again.
pub(crate) type OpenGroups = Arc<Mutex<BTreeMap<(u64, String, Option<Vec<String>>), LakeTable>>>;

pub(crate) struct Planning {
    /// The version that the statement sees.
    pub snapshot: Snapshot,
    /// Whether it is a stored view, which may read nothing but its lake.
    pub is_confined: bool,
    /// The views inside which it stands, the outermost first.
    pub views: Vec<String>,
    /// For columns that its tables spell in different cases and that it joins, the one spelling that all are to have.
    pub unified: Vec<String>,
    pub groups: OpenGroups,
    /// Its words in lower case, each with whether it is always followed by a bracket.
    words: BTreeMap<String, bool>,
    found: Mutex<Found>,
}

#[derive(Default)]
struct Found {
    /// The names of the columns of its tables.
    columns: BTreeSet<String>,
    calls: BTreeMap<String, usize>,
    /// Why a table that it names could not be opened. That matters only if it is read.
    failure: Option<Error>,
}

impl Planning {
    /// Outside any statement that ndlake plans itself.
    pub fn outside(snapshot: Snapshot) -> Planning {
        Planning {
            snapshot,
            is_confined: false,
            views: Vec::new(),
            unified: Vec::new(),
            groups: OpenGroups::default(),
            words: BTreeMap::new(),
            found: Mutex::default(),
        }
    }

    /// For another try at a statement, or for a view inside one.
    pub fn of(&self, tokens: &Tokens) -> Planning {
        let mut words = BTreeMap::new();
        for (word, is_called) in words_of(tokens) {
            *words.entry(word.value.to_lowercase()).or_insert(true) &= is_called;
        }
        Planning { words, unified: Vec::new(), groups: OpenGroups::default(), ..self.again() }
    }

    /// The same, of which nothing has been found yet.
    pub fn again(&self) -> Planning {
        let Planning { snapshot, is_confined, views, words, .. } = self;
        Planning {
            snapshot: snapshot.clone(),
            is_confined: *is_confined,
            views: views.clone(),
            unified: self.unified.clone(),
            groups: self.groups.clone(),
            words: words.clone(),
            found: Mutex::default(),
        }
    }

    pub fn is_outside(&self) -> bool {
        self.words.is_empty()
    }

    pub fn has_word(&self, word: &str) -> bool {
        self.words.contains_key(&word.to_lowercase())
    }

    /// The table of a group, with the bounds that the statement names.
    pub fn group(&self, snapshot: &Snapshot, path: &str, chosen: Option<Vec<String>>) -> LakeResult<LakeTable> {
        let path = path.trim_matches('/');
        match self.groups.lock().entry((snapshot.version().number, path.to_owned(), chosen.clone())) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(unknown) => {
                let group = GroupTable::open(snapshot, path, chosen.as_deref(), |name| self.has_word(name))?;
                Ok(unknown.insert(LakeTable::of_group(path, group)).clone())
            }
        }
    }

    /// Whether it has opened a group of this name in its own version.
    pub fn has_opened(&self, path: &str) -> bool {
        self.groups.lock().contains_key(&(self.snapshot.version().number, path.to_owned(), None))
    }

    /// Whether the statement has this name only as that of a function.
    pub fn only_calls(&self, name: &str) -> bool {
        self.words.get(&name.to_lowercase()) == Some(&true)
    }

    /// The same rows with the [unified](Planning::unified) names; `None` if it has those.
    pub fn respelled(&self, plan: &LogicalPlan) -> Option<LogicalPlan> {
        let other_name = |column: &Column| {
            self.unified.iter().find(|name| **name != column.name && name.to_lowercase() == column.name.to_lowercase())
        };
        let columns = plan.schema().columns();
        columns.iter().find_map(other_name)?;
        let renamed = |column: &Column| match other_name(column) {
            Some(name) => Expr::Column(column.clone()).alias_qualified(column.relation.clone(), name),
            None => Expr::Column(column.clone()),
        };
        LogicalPlanBuilder::from(plan.clone())
            .project(columns.iter().map(renamed))
            .and_then(LogicalPlanBuilder::build)
            .ok()
    }

    pub fn note_columns(&self, schema: &Schema) {
        self.found.lock().columns.extend(schema.fields().iter().map(|field| field.name().clone()));
    }

    pub fn note_failure(&self, error: Error) {
        self.found.lock().failure.get_or_insert(error);
    }

    /// Counts a call of a function, and gives a name for it unless it is the first.
    pub fn repeat_of(&self, function: &str) -> Option<String> {
        let mut found = self.found.lock();
        let count = found.calls.entry(function.to_owned()).or_default();
        *count += 1;
        (*count > 1).then(|| format!("{function}_{count}"))
    }

    /// The names of the columns that were seen, and the first failure.
    pub fn take_found(&self) -> (BTreeSet<String>, Option<Error>) {
        let Found { columns, failure, .. } = std::mem::take(&mut *self.found.lock());
        (columns, failure)
    }
}
