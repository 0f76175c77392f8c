//! Converts errors between the lake's type and DataFusion's.

use datafusion::error::DataFusionError;
use ndlake_core::Error;

pub(crate) type LakeResult<T> = ndlake_core::Result<T>;

/// Wraps a lake's error so that [`lake_error`] can find it again.
pub(crate) fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

pub(crate) fn wrong_query(cause: impl std::fmt::Display) -> Error {
    Error::Query(cause.to_string())
}

/// The lake's own error if that is why a query failed; otherwise DataFusion's, in the nearest class.
pub fn lake_error(error: DataFusionError) -> Error {
    Error::within(&error).unwrap_or_else(|| match error.find_root() {
        DataFusionError::SQL(cause, _) => wrong_query(cause),
        DataFusionError::ResourcesExhausted(cause) => {
            let step = cause.lines().next().unwrap_or_default();
            Error::Limit(format!(
                "the query needs more than the memory budget, in a step that cannot spill to disk; raise the budget or select less ({step})"
            ))
        }
        DataFusionError::IoError(cause) => Error::io(std::env::temp_dir(), cause),
        DataFusionError::ArrowError(cause, _) if let arrow::error::ArrowError::IoError(_, cause) = &**cause => {
            Error::io(std::env::temp_dir(), cause)
        }
        root => wrong_query(root.strip_backtrace()),
    })
}
