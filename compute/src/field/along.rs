//! How the steps (indices) of one axis follow from those of another grid.
//!
//! The inner axis is the one that is read, such as an axis of a field. The outer grid is the one whose cells ask for
//! it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The step of an inner axis for each cell of an outer grid.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Along {
    /// The inner step is the step of an outer axis, plus `by`.
    Shift { axis: usize, by: i64 },
    /// The inner step is listed for each step of an outer axis; `None` where there is no inner cell.
    Lookup { axis: usize, steps: Arc<[Option<u64>]> },
    /// The inner step is the same in every outer cell.
    Fixed(u64),
}

impl Along {
    /// Follows an outer axis step for step.
    pub fn same(axis: usize) -> Along {
        Along::Shift { axis, by: 0 }
    }

    /// A lookup in `steps`, or the equivalent shift if the steps are consecutive.
    pub fn listed(axis: usize, steps: Vec<Option<u64>>) -> Along {
        match steps.first() {
            Some(&Some(first)) if steps.iter().zip(first..).all(|(&step, next)| step == Some(next)) => {
                Along::Shift { axis, by: first as i64 }
            }
            _ => Along::Lookup { axis, steps: steps.into() },
        }
    }

    /// The outer axis that is followed, if any.
    pub fn axis(&self) -> Option<usize> {
        match self {
            Along::Shift { axis, .. } | Along::Lookup { axis, .. } => Some(*axis),
            Along::Fixed(_) => None,
        }
    }

    /// The inner step for a step of the outer axis, if there is one.
    #[inline]
    pub fn at(&self, step: u64) -> Option<u64> {
        match self {
            Along::Shift { by, .. } => step.checked_add_signed(*by),
            Along::Lookup { steps, .. } => steps.get(step as usize).copied().flatten(),
            Along::Fixed(step) => Some(*step),
        }
    }

    /// Composes two mappings: gives the inner step from a third grid of shape `shape`. `outer` says how each of the
    /// present outer axes follows that grid.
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
