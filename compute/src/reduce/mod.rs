//! The one reducer. Every aggregate of every plan keeps its totals here, whether it gets rows, boxes or statistics.

mod aggregate;
mod columns;
mod finish;
mod folds;
mod gathered;
mod groups;
mod reducer;
mod totals;

pub use aggregate::{Aggregate, Pair};
pub use groups::Groups;
pub use reducer::Reducer;
pub(crate) use totals::{Assignment, Sliding};
