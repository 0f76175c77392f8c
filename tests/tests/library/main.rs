//! The Rust API, end to end. One binary, because linking takes longer than the tests.

mod commits;
mod damage;
mod faults;
mod history;
mod lineage;
mod maintenance;
mod merges;
mod mutations;
mod panics;
mod parts;
mod receipts;
mod round_trips;
mod sparse;
mod sql;
mod stateful;
mod values;
