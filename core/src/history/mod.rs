//! The logical layer: versions, refs, catalogs and chunk maps. Immutable, and without I/O.

pub(crate) mod conflicts;
pub(crate) mod draft;
mod entry;
mod record;
pub(crate) mod tree;
mod version;

pub(crate) use entry::{ChunkEntry, RowId, TensorEntry};
pub(crate) use record::{Commit, Name, PageRef, PageWriter, Record, Span};
pub use version::{At, Version};
pub(crate) use version::{MAIN, first_parents, merge_bases};
