//! Writing: cut -> encode -> pack -> commit.

mod branches;
mod commit;
mod cut_cells;
mod cut_dense;
mod encode;
mod options;
mod pick_layout;
mod put;
mod receipt;
mod sort;
mod source;
mod spool;
mod transaction;

pub use branches::{Merged, Ref, RefKind};
pub use options::{Duplicates, LayoutChoice, WriteOptions};
pub use receipt::Receipt;
pub use source::Source;
pub use transaction::Transaction;
