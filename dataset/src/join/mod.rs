//! Joining new variables to a stored dataset, so that every value lands under its label and keeps its meaning.

mod add_steps;
mod align;
mod append;
mod arranged;
mod arrival;
mod categories;
mod combine;
mod growth;
mod lengthen;
mod new_variable;
mod pair;
mod parts;
mod put;
mod ranges;
mod region;
mod state;
mod table;
mod upsert;
mod whole;

pub use add_steps::add_steps;
pub use append::{append, extend, insert, stack};
pub use combine::Combine;
pub use new_variable::{IfStored, Joined, NewVariable, Placement, check_storage, labels_among};
pub use parts::{add, set_cells, write_at};
pub use region::{Window, back_fill, overwrite};
pub use table::MAX_TABLE_LABEL_BYTES;
pub use upsert::upsert;
pub use whole::write;
