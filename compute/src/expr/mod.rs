//! Expressions over columns, as plain data.

mod evaluate;
mod function;
mod kernels;
mod prune;
mod tree;

pub(crate) use evaluate::Batch;
pub use function::{BlockFunction, Comparison, Custom, Function, Math};
pub use tree::Expr;
