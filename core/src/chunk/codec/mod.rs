//! The codecs that turn a row's cells into its stored payload. Each implements the trait in `contract`, and is listed
//! in `table`.

mod cells;
pub(crate) mod contract;
#[cfg(test)]
mod counting;
pub(crate) mod link;
mod open;
mod patch;
mod predict;
mod raw;
mod shuffle;
mod subtract;
pub(crate) mod table;
mod text;
pub(crate) mod tiles;
