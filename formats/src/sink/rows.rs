//! What the writers of tables share.

use arrow::array::RecordBatch;
use ndlake_core::{Error, Result};

/// A file or folder that takes the rows of a table, batch by batch.
pub(crate) trait RowSink: Send {
    fn write(&mut self, batch: &RecordBatch) -> Result<()>;

    /// Makes the output complete. No batch may follow.
    fn finish(&mut self) -> Result<()>;
}

/// Reports a writer's error as a failure of the disk if that caused it, and else as rows that the format cannot hold.
pub fn write_failure(error: impl std::error::Error + 'static) -> Error {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    match causes.find_map(|cause| cause.downcast_ref::<std::io::Error>()) {
        Some(cause) => Error::io("the output", cause),
        None => Error::Invalid(format!("cannot write the result: {error}")),
    }
}
