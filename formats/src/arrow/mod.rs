//! Arrow's IPC files and streams.

mod lengths;
pub(crate) mod read;
