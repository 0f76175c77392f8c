//! What the clients of all clouds are given.

use std::time::Duration;

use ndlake_array::Error;
use object_store::RetryConfig;

/// 5xx and broken connections are retried this much, and then reported.
pub(crate) fn retries() -> RetryConfig {
    RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(120), ..RetryConfig::default() }
}

pub(crate) fn bad_option(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("cannot set up the object store: {cause}"))
}
