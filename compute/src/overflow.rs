//! The error for integer arithmetic whose result does not fit.

use ndlake_core::{Result, fail};

/// Fails because `what`, such as "sum", is too large for 64 bits.
pub(crate) fn overflow<T>(what: &str) -> Result<T> {
    fail!(Invalid, "a {what} of integers overflows 64 bits; cast them to DOUBLE")
}
