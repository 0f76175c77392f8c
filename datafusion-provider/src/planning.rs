//! What is known while one statement is planned.
//!
//! A statement may take several attempts, because the letter case of its names is learnt from the tables that it opens.
//! Each attempt has its own [`Planning`], and so has each view that the statement reads.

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
use crate::reads::Reads;
use crate::table::LakeTable;
use crate::text::{Tokens, words_of};

/// The tables of the groups that a statement has opened. Its attempts share them, to read the coordinates only once.
pub(crate) type OpenGroups = Arc<Mutex<BTreeMap<GroupKey, LakeTable>>>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GroupKey {
    version: u64,
    path: String,
    /// The chosen variables; `None` for all.
    variables: Option<Vec<String>>,
}

pub(crate) struct Planning {
    /// The version that the statement sees.
    pub snapshot: Snapshot,
    /// Whether the statement is a stored view, or is read by one. It may then read nothing but its own lake.
    pub is_confined: bool,
    /// The names of the views that are being expanded, the outermost first.
    pub views: Vec<String>,
    /// The spellings that the columns of `USING` are renamed to, where the joined tables differ in letter case.
    pub unified: Vec<String>,
    pub groups: OpenGroups,
    /// What the statement, and the views inside it, have opened.
    pub reads: Arc<Mutex<Reads>>,
    /// The statement's words in lower case, each with whether an opening bracket always follows it.
    words: BTreeMap<String, bool>,
    /// Whether the statement may select columns without naming them.
    has_wildcard: bool,
    found: Mutex<Found>,
}

/// What one attempt has found out.
#[derive(Default)]
struct Found {
    /// The column names of the tables that were opened.
    columns: BTreeSet<String>,
    /// How often each table function has been called without an alias.
    calls: BTreeMap<String, usize>,
    /// Why a named table could not be opened. It is reported only if planning fails.
    failure: Option<Error>,
    /// The names that were looked up, and that no table has.
    missing: BTreeSet<String>,
}

impl Planning {
    /// The state for a look-up that belongs to no statement that ndlake plans, as in a context of the user's.
    pub fn outside(snapshot: Snapshot) -> Planning {
        Planning {
            snapshot,
            is_confined: false,
            views: Vec::new(),
            unified: Vec::new(),
            groups: OpenGroups::default(),
            reads: Arc::default(),
            words: BTreeMap::new(),
            has_wildcard: false,
            found: Mutex::default(),
        }
    }

    /// The state for a new attempt at a statement, or for a view inside this statement.
    pub fn for_statement(&self, tokens: &Tokens) -> Planning {
        let mut words = BTreeMap::new();
        for (word, is_called) in words_of(tokens) {
            *words.entry(word.value.to_lowercase()).or_insert(true) &= is_called;
        }
        Planning {
            words,
            has_wildcard: tokens.has_wildcard(),
            unified: Vec::new(),
            groups: OpenGroups::default(),
            ..self.without_findings()
        }
    }

    /// A copy that has seen no columns, calls or failures yet.
    pub fn without_findings(&self) -> Planning {
        Planning {
            snapshot: self.snapshot.clone(),
            is_confined: self.is_confined,
            views: self.views.clone(),
            unified: self.unified.clone(),
            groups: self.groups.clone(),
            reads: self.reads.clone(),
            words: self.words.clone(),
            has_wildcard: self.has_wildcard,
            found: Mutex::default(),
        }
    }

    /// Whether the state was made by [`Planning::outside`], and so has no statement.
    pub fn is_outside(&self) -> bool {
        self.words.is_empty()
    }

    pub fn has_word(&self, word: &str) -> bool {
        self.words.contains_key(&word.to_lowercase())
    }

    /// The table of a group. A variable that holds the bounds of a coordinate gets a column only if the statement names
    /// it.
    pub fn group(&self, snapshot: &Snapshot, path: &str, chosen: Option<Vec<String>>) -> LakeResult<LakeTable> {
        let path = path.trim_matches('/');
        let key = GroupKey { version: snapshot.version().number, path: path.to_owned(), variables: chosen.clone() };
        match self.groups.lock().entry(key) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(unknown) => {
                let group = GroupTable::open(snapshot, path, chosen.as_deref(), |name| self.has_word(name))?;
                if snapshot.version().number == self.snapshot.version().number {
                    self.reads.lock().note_group(path, &group, chosen.is_none() && self.has_wildcard);
                }
                Ok(unknown.insert(LakeTable::of_group(path, group)).clone())
            }
        }
    }

    /// Whether the statement has opened this group, with all its variables and at the statement's own version.
    pub fn has_opened(&self, path: &str) -> bool {
        let key = GroupKey { version: self.snapshot.version().number, path: path.to_owned(), variables: None };
        self.groups.lock().contains_key(&key)
    }

    /// Whether the statement uses this name only as that of a function.
    pub fn only_calls(&self, name: &str) -> bool {
        self.words.get(&name.to_lowercase()) == Some(&true)
    }

    /// The plan with its columns renamed to the [unified](Planning::unified) spellings; `None` if no name changes.
    pub fn respelled(&self, plan: &LogicalPlan) -> Option<LogicalPlan> {
        let other_name = |column: &Column| {
            self.unified.iter().find(|name| **name != column.name && name.to_lowercase() == column.name.to_lowercase())
        };
        let columns = plan.schema().columns();
        if columns.iter().all(|column| other_name(column).is_none()) {
            return None;
        }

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

    pub fn note_missing(&self, name: &str) {
        self.found.lock().missing.insert(name.to_owned());
    }

    /// Called for a name that the statement reads from. If no table has that name, this notes a failure with a hint.
    pub fn note_read(&self, name: &str) {
        if !self.found.lock().missing.contains(name) {
            return;
        }
        let advice = self.snapshot.hint_for(name).map(|hint| format!("; {hint}")).unwrap_or_default();
        self.note_failure(Error::Query(format!("table {name:?} not found{advice}")));
    }

    pub fn note_failure(&self, error: Error) {
        self.found.lock().failure.get_or_insert(error);
    }

    /// Counts a call of a function, and returns a numbered alias for every call but the first.
    pub fn alias_for_repeat(&self, function: &str) -> Option<String> {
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
