//! The threads that ndlake's crates share, and what goes with them: interrupts, forks and the log.
//!
//! This crate is internal, and changes freely. Programs depend on `ndlake-core`.

#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod ahead;
pub mod interrupt;
pub mod log;
pub mod parallel;
pub mod process;
