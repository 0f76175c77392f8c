//! Groups of tensors as datasets: coordinates, CF meaning, appends and back-fills.
//!
//! Each rule about what may be joined to a stored dataset stands here once. Imports, the command
//! line, SQL and Python all call it.
#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod append;
mod back_fill;
mod calendar;
mod characters;
mod decoding;
mod groups;
mod joining;
mod meaning;
mod steps;
mod times;
mod values;
mod variable;

pub use append::{append, append_cells, ragged_dimension};
pub use back_fill::{add, back_fill, overwrite};
pub use characters::Characters;
pub use decoding::Decoding;
pub use groups::{Transfer, remove_matching, transfer};
pub use joining::{Joined, Placement};
pub use meaning::check_meaning;
pub use steps::{Steps, drop_steps, insert, keep_last};
pub use variable::Variable;
