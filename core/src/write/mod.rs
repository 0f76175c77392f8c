//! Writing: cut -> encode -> pack -> commit.

mod commit;
mod cut_cells;
mod cut_dense;
mod encode;
mod lent;
mod merge;
mod options;
mod pick_layout;
mod put;
mod receipt;
mod refs;
mod sort;
mod source;
mod spool;
mod transaction;

pub use merge::Merged;
pub use options::{Duplicates, LayoutChoice, WriteOptions};
pub use receipt::Receipt;
pub use refs::{Ref, RefKind};
pub use source::Source;
pub use transaction::Transaction;
