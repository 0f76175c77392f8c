//! Maintenance. It moves, re-encodes and deletes rows, and never changes a kept version.

mod census;
pub(crate) mod compact;
pub(crate) mod expire;
mod inventory;
mod links;
mod old_log;
mod plan;
mod recode;
mod sweep;
pub(crate) mod tasks;
mod unneeded;
pub(crate) mod usage;
pub(crate) mod vacuum;
pub(crate) mod verify;
mod work;
