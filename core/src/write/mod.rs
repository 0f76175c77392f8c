//! Writing: cut -> encode -> pack -> commit.

mod commit;
mod crop;
mod cut_cells;
mod cut_dense;
mod encode;
mod like;
mod link;
pub(crate) mod merge;
pub(crate) mod options;
mod pick_layout;
mod preview;
mod put;
mod races;
mod read_back;
pub(crate) mod receipt;
pub(crate) mod refs;
mod regroup;
mod sort;
mod sorted_list;
pub(crate) mod source;
mod spool;
mod steps;
mod text_room;
pub(crate) mod transaction;
pub(crate) mod turns;
