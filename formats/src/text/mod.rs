//! What the text formats share: reading a file as people save it, line by line and field by field.

pub(crate) mod dialect;
pub(crate) mod fields;
pub(crate) mod lines;
