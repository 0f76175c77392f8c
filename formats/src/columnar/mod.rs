//! Tensors from Arrow's batches, which is what the readers of Parquet and Arrow files give.

mod columns;
pub(crate) mod read;
