//! Facts about formats that both their readers and their writers need.

pub(crate) mod feature;
pub(crate) mod magic;
pub(crate) mod model;
pub(crate) mod null_masks;
pub(crate) mod spreadsheet;
pub(crate) mod type_code;
