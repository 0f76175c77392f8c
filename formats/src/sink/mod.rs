//! What the writers of all formats are made of.

pub(crate) mod cells;
pub(crate) mod labelled;
pub(crate) mod output;
pub(crate) mod padding;
pub(crate) mod rows;
