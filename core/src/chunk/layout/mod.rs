//! The coordinates and values of sparse rows as lists. FTSF needs none: its cells are in C order.

pub(super) mod bsgs;
pub(super) mod csf;
pub(super) mod values;
