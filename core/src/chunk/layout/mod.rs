//! The coordinates and values of sparse rows as lists of numbers. The dense layout, FTSF, stores no coordinates, since
//! its cells are in C order.

pub(super) mod bsgs;
pub(super) mod csf;
pub(super) mod values;
