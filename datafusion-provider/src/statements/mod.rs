//! The statements that change a lake, and the conversion of a query's result into tensors or an array.

mod array;
mod axes;
mod cells;
mod coordinates;
mod create;
mod definitions;
mod delete;
mod destination;
mod insert;
mod outcome;
mod shape;
mod target;
mod update;
pub(crate) mod view;
mod writer;

pub use array::{ResultArray, to_array};
pub use create::store;
pub(crate) use create::{Create, tensor_names};
pub(crate) use definitions::{DropTable, SetView, ViewHome, is_taken};
pub(crate) use delete::Delete;
pub(crate) use destination::Destination;
pub use destination::SharedTransaction;
pub(crate) use insert::Insert;
pub(crate) use outcome::Outcome;
pub(crate) use shape::ResultShape;
pub(crate) use target::Target;
pub(crate) use update::Update;
