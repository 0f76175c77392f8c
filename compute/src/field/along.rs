//! How the steps of one axis follow those of another grid.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The step of an inner axis for each cell of an outer grid.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Along {
    /// The step of an outer axis, plus a number.
    Shift { axis: usize, by: i64 },
    /// One for each step of an outer axis; `None` where there is no inner cell.
    Lookup { axis: usize, steps: Arc<[Option<u64>]> },
    /// The same everywhere.
    Fixed(u64),
}

impl Along {
    pub fn same(axis: usize) -> Along {
        Along::Shift { axis, by: 0 }
    }

    /// A lookup, or the shift that does the same.
    pub fn listed(axis: usize, steps: Vec<Option<u64>>) -> Along {
        match steps.first() {
            Some(&Some(first)) if steps.iter().zip(first..).all(|(&step, next)| step == Some(next)) => {
                Along::Shift { axis, by: first as i64 }
            }
            _ => Along::Lookup { axis, steps: steps.into() },
        }
    }

    /// The outer axis that it follows.
    pub fn axis(&self) -> Option<usize> {
        match self {
            Along::Shift { axis, .. } | Along::Lookup { axis, .. } => Some(*axis),
            Along::Fixed(_) => None,
        }
    }

    /// The inner step for a step of that axis.
    #[inline]
    pub fn at(&self, step: u64) -> Option<u64> {
        match self {
            Along::Shift { by, .. } => step.checked_add_signed(*by),
            Along::Lookup { steps, .. } => steps.get(step as usize).copied().flatten(),
            Along::Fixed(step) => Some(*step),
        }
    }

    /// The same from a grid further out, which has the shape `shape` and gives the present outer axes by `outer`.
    pub fn through(&self, outer: &[Along], shape: &[u64]) -> Option<Along> {
        let Some(middle) = self.axis() else { return Some(self.clone()) };
        Some(match (&outer[middle], self) {
            (Along::Fixed(step), _) => Along::Fixed(self.at(*step)?),
            (&Along::Shift { axis, by: first }, Along::Shift { by, .. }) => {
                Along::Shift { axis, by: first.checked_add(*by)? }
            }
            (first @ (Along::Shift { axis, .. } | Along::Lookup { axis, .. }), _) => {
                Along::listed(*axis, (0..shape[*axis]).map(|step| self.at(first.at(step)?)).collect())
            }
        })
    }
}
