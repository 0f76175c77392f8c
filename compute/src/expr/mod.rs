//! Expressions over columns, as plain data.

mod evaluate;
mod function;
mod kernels;
mod prune;
mod tree;

pub(crate) use evaluate::Batch;
pub use function::{Comparison, Function, Math};
pub use tree::Expr;
