//! The rows that hold the history: finding them, committing them and keeping their files few.

pub(crate) mod ancestry;
pub(crate) mod attempt;
pub(crate) mod contention;
mod given;
mod hints;
pub(crate) mod housekeeping;
pub(crate) mod memo;
pub(crate) mod meta_file;
pub(crate) mod names;
pub(crate) mod page_writer;
pub(crate) mod records;
pub(crate) mod rewrite;
