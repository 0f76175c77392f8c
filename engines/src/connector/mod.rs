//! All that the Spark connector in `spark/` does with a lake. Its Java code only translates Spark's calls.
//!
//! The driver's requests are JSON, and are answered by [`ask`] and [`plan_read`]. Rows cross as bytes, in the form that
//! `exchange` describes. Plans and the parts of tasks are bytes that Java passes on unread.

mod access;
mod exchange;
mod names;
mod read;
mod requests;
mod schema;
mod write;

pub use ndlake_compute::Counts;
pub use read::{Reader, plan_read};
pub use requests::ask;
pub use write::{Cluster, Spool, Storer, commit, discard, run_job};
