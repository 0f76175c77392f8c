//! The row codecs: one module each, behind the trait in `contract`, listed in `table`.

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
