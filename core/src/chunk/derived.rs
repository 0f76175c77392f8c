//! The record that marks a tensor as part of a materialized view, and says what it was computed from.

use serde::{Deserialize, Serialize};

/// The part that a tensor has in a materialized view. Only a refresh writes such a tensor.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Derived {
    /// It labels or describes the cells of the views in its group.
    Coordinate,
    /// It holds one column of values.
    Variable(Box<Derivation>),
}

/// How a variable of a materialized view is computed, and what it reflects.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Derivation {
    /// What follows the view's name in its `CREATE MATERIALIZED VIEW` statement.
    pub definition: String,
    /// Whether the view is the group around the tensor, and not just the tensor.
    pub is_group: bool,
    /// Whether the result follows from `sources` alone, and not also from the time or from other versions.
    pub is_steady: bool,
    /// What the query read at the last refresh.
    pub sources: CatalogStamp,
    /// For each pattern whose matches the query reads, a hash of the names that matched at the last refresh.
    pub patterns: std::collections::BTreeMap<String, String>,
    /// The tensor and its coordinates, as the last refresh left them.
    pub result: CatalogStamp,
}

/// Identifies one state of some entries of the catalog. It can be recognised in any version that has that state, even
/// after the version in which it was taken has expired.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CatalogStamp {
    /// The names of tensors, and of groups with a final `/`.
    pub names: Vec<String>,
    /// The version in which the stamp was taken; 0 until the commit that takes it.
    pub version: u64,
    /// A hash of the entries. It is empty if the state was never committed.
    pub(crate) digest: String,
}

impl CatalogStamp {
    /// A stamp that the commit takes, of the state in which it leaves `names`.
    pub fn at_commit(names: Vec<String>) -> CatalogStamp {
        CatalogStamp { names, version: 0, digest: "pending".to_owned() }
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.version == 0
    }
}

impl Derived {
    /// The record of a variable; `None` for a coordinate.
    pub fn derivation(&self) -> Option<&Derivation> {
        match self {
            Derived::Variable(derivation) => Some(derivation),
            Derived::Coordinate => None,
        }
    }
}
