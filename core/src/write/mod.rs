//! Writing. Cells pass through four stages:
//!
//! *Cut* divides a source among the chunks of a tensor (`cut_dense`, `cut_cells`). *Encode* turns each changed chunk
//! into a row, whole or as a delta (`encode`), or into a link to an outside file (`link`). *Pack* gathers the rows in
//! data files (`rows::packer`). *Commit* makes a version of them (`commit`).
//!
//! A `Transaction` holds the state between the stages. Its calls that write cells are in `replace`, `put` and `steps`.

mod commit;
mod crop;
mod cut_cells;
mod cut_dense;
mod derived;
mod encode;
mod join_cells;
mod like;
mod link;
pub(crate) mod merge;
mod merge_views;
pub(crate) mod options;
mod pick_layout;
mod preview;
mod put;
mod races;
mod read_back;
pub(crate) mod receipt;
pub(crate) mod refs;
mod replace;
pub(crate) mod scratch;
mod sort;
mod sorted_list;
pub(crate) mod source;
mod spool;
mod stale_deltas;
mod steps;
mod text_room;
pub(crate) mod transaction;
pub(crate) mod turns;
