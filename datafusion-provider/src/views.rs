//! Temporary views. They are kept as statements and planned again for each query, so that they see its version.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// The temporary views of a connection: the `CREATE VIEW` statement for each name. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct Views(pub(crate) Arc<Mutex<BTreeMap<String, String>>>);
