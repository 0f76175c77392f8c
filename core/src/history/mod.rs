//! The logical layer of a lake: versions, branches and tags, catalogs and chunk maps. It never touches the store.
//!
//! A version has a *catalog*, which lists its tensors. Each tensor has a *chunk map*, which names the data row of each
//! stored chunk. Both are copy-on-write trees, so versions share the pages that did not change.

pub(crate) mod chunk_map;
pub(crate) mod conflicts;
pub(crate) mod draft;
pub(crate) mod entry;
pub(crate) mod expiries;
pub(crate) mod graph;
pub(crate) mod head;
pub(crate) mod hint;
pub(crate) mod ids;
pub(crate) mod name;
pub(crate) mod record;
pub(crate) mod scan;
#[cfg(test)]
mod tests;
pub(crate) mod tree;
pub(crate) mod unshared;
pub(crate) mod update;
pub(crate) mod version;
