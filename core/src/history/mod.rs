//! The logical layer: versions, refs, catalogs and chunk maps. It never touches the store.

pub(crate) mod conflicts;
pub(crate) mod draft;
pub(crate) mod entry;
pub(crate) mod head;
pub(crate) mod name;
pub(crate) mod record;
pub(crate) mod scan;
#[cfg(test)]
mod tests;
pub(crate) mod tree;
pub(crate) mod update;
pub(crate) mod version;
