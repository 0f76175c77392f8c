//! Maintenance moves, re-encodes and deletes rows. It never changes a kept version, which is one that has not expired.
//!
//! A run costs what has changed since the last one, which has left a `ledger`. Without one it is a full sweep, by the
//! same steps. `census` brings the ledger up to date, and so learns which rows and pages nothing uses any more. `needs`
//! lists the rows that the run must look at, and `inventory` finds those in their files. `plan` chooses the files to
//! rewrite, `fate` what becomes of each row, and `sweep` or `tasks` carries that out.

mod ages;
mod census;
mod chunk_rewrite;
pub(crate) mod compact;
mod counts;
pub(crate) mod expire;
mod fate;
mod inventory;
mod ledger;
mod links;
mod merging;
mod metadata_files;
mod needs;
mod old_log;
mod parts;
mod plan;
mod recode;
pub(crate) mod retention;
pub(crate) mod routine;
mod second_reader;
mod streams;
mod sweep;
pub(crate) mod tasks;
mod unneeded;
pub(crate) mod usage;
mod usage_memo;
pub(crate) mod vacuum;
pub(crate) mod verify;
mod version_tree;
