//! CSV and TSV files: as a tensor of numbers, or as a table of named columns of any type.

pub(crate) mod read_table;
pub(crate) mod read_tensor;
pub(crate) mod write;
