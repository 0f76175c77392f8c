//! The Rust API, end to end. One binary, because linking takes longer than the tests.

mod commits;
mod damage;
mod faults;
mod history;
mod maintenance;
mod merges;
mod mutations;
mod receipts;
mod released;
mod round_trips;
mod sparse;
mod sql;
mod stateful;
mod values;
