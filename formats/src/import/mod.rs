//! Writing the tensors of files to a transaction, as copies or as links.

mod combine;
mod importer;
pub(crate) mod link;
mod null_masks;
pub(crate) mod options;
pub(crate) mod place;
pub(crate) mod run;
