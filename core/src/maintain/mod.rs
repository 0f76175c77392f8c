//! Maintenance moves, re-encodes and deletes rows. It never changes a kept version, which is one that has not expired.
//!
//! Compaction runs through these modules in order: `census` finds the rows that the kept versions need, `inventory`
//! finds the rows that the files hold, `plan` chooses what to rewrite, and `sweep` or `tasks` carries that out.

mod census;
mod chunk_rewrite;
pub(crate) mod compact;
pub(crate) mod expire;
mod inventory;
mod links;
mod old_log;
mod plan;
mod recode;
mod second_reader;
mod sweep;
pub(crate) mod tasks;
mod unneeded;
pub(crate) mod usage;
pub(crate) mod vacuum;
pub(crate) mod verify;
