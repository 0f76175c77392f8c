//! Writing. Spark runs the query once, and its tasks `spool` their rows. The driver can then `survey` them, plan the
//! write, and have Spark run the `job`s that shuffle the rows by chunk and store them, before it can `commit`.

mod commit;
mod job;
mod request;
mod spool;
mod survey;
mod table;
mod tally;

pub use commit::{commit, discard};
pub use job::{Cluster, Storer, run_job};
pub(super) use request::Write;
pub use spool::Spool;
