//! A write as plain data, which the driver sends to each task.

use ndlake_core::{Lake, Receipt, Result, Transaction};
use serde::{Deserialize, Serialize};

use super::cells::Packing;

/// A column that says where each row goes along one axis. Tasks get it as indices.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Key {
    /// Its position in the frame.
    pub column: usize,
    pub name: String,
    /// If the axis cannot grow with the rows, its length and the reason.
    pub limit: Option<(u64, String)>,
    /// The steps that the write has added for new labels, ascending.
    pub new_steps: Vec<u64>,
}

/// A column that goes to one tensor.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Value {
    /// Its position in the frame.
    pub column: usize,
    pub name: String,
    pub tensor: String,
    pub packing: Packing,
}

/// A write whose tensors exist in a receipt, on which the tasks and the commit build.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Writing {
    pub(super) branch: String,
    /// The version from which all begin; `None` in a lake without versions.
    pub(super) base: Option<u64>,
    pub(super) message: String,
    pub(super) idempotency_key: Option<String>,
    pub(super) prepared: Vec<u8>,
    pub(super) keys: Vec<Key>,
    pub(super) values: Vec<Value>,
    /// For each key, the steps that one task must have together; `None` if one task must have all rows.
    pub(super) units: Option<Vec<u64>>,
    /// For each key, the length of the smallest chunks.
    pub(super) chunks: Vec<u64>,
    /// The bytes of one row's values.
    pub(super) row_bytes: u64,
    /// A tensor in which nothing marks a missing cell, and the number of rows that its new steps therefore need.
    pub(super) unmarked: Option<(String, u64)>,
    /// Whether the layout is chosen only once the rows have been written, since nobody could survey them.
    pub(super) is_undecided: bool,
    pub(super) has_given_chunks: bool,
}

/// Begins a transaction from the version `base`, or else from the newest.
pub(crate) fn begin_at(lake: &Lake, branch: &str, base: Option<u64>) -> Result<Transaction> {
    base.map_or_else(|| lake.begin_on(branch), |version| lake.begin_from(branch, version))
}

impl Writing {
    pub(super) fn begin(&self, lake: &Lake) -> Result<Transaction> {
        let mut tx = begin_at(lake, &self.branch, self.base)?;
        tx.build_on(Receipt::from_bytes(&self.prepared)?)?;
        Ok(tx)
    }

    /// The positions in the frame of the keys, and of the values. A task takes its columns in this order.
    pub fn columns(&self) -> (Vec<usize>, Vec<usize>) {
        (self.keys.iter().map(|key| key.column).collect(), self.values.iter().map(|value| value.column).collect())
    }

    /// For each key, a number of steps: rows whose indices have the same quotients by these must go to the same task.
    /// `None` if all rows must.
    pub fn units(&self) -> Option<&[u64]> {
        self.units.as_deref()
    }

    /// For each key, a number of steps: a task should get its rows sorted by the quotients of their indices by these.
    pub fn sorting(&self) -> Vec<u64> {
        if self.keys.len() == 1 { vec![1] } else { self.chunks.clone() }
    }

    /// About the bytes of one row's values.
    pub fn row_bytes(&self) -> u64 {
        self.row_bytes
    }
}
