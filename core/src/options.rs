//! How to open a lake.

use std::collections::BTreeMap;
use std::sync::Arc;

use ndlake_array::{Result, fail};
use object_store::ObjectStore;

use crate::conventions::{Cautious, Conventions};

/// How to open a lake.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Settings for the object store by their object_store names, such as `endpoint`, `region`,
    /// `access_key_id` and `secret_access_key`, and for S3 `profile`. They override the environment.
    pub storage: BTreeMap<String, String>,
    /// A store rooted at the lake, to use whatever the location says.
    pub object_store: Option<Arc<dyn ObjectStore>>,
    /// The bytes that buffers and caches aim to stay within. At least 1 MiB; by default 512 MiB.
    pub memory_budget: usize,
    /// For a new lake: how many times the bytes of a whole chunk a read may fetch. By default 2.
    /// A lake that has another factor refuses to open.
    pub chain_factor: Option<f64>,
    /// The author of new versions. By default `NDLAKE_AUTHOR`, else `USER` or `USERNAME`.
    pub author: String,
    /// The folders and URL prefixes under which links are followed. By default none.
    pub allow_links: Vec<String>,
    /// Settings for the stores of some of those prefixes. The others get `storage` if the lake is on disk or
    /// in the same service, and else only the environment.
    pub link_storage: BTreeMap<String, BTreeMap<String, String>>,
    /// What attributes and dimension names mean. `ndlake_dataset::CF` has the rules that the command and Python follow.
    /// By default any of them may matter, so that more concurrent changes conflict than need to.
    pub conventions: &'static dyn Conventions,
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        if self.memory_budget < 1 << 20 {
            fail!(Invalid, "the memory budget must be at least 1 MiB");
        }
        if self.chain_factor.is_some_and(|factor| !(1.0..=17.0).contains(&factor)) {
            fail!(Invalid, "the chain factor must be between 1 and 17");
        }
        Ok(())
    }
}

impl Default for Options {
    fn default() -> Self {
        let author = ["NDLAKE_AUTHOR", "USER", "USERNAME"]
            .into_iter()
            .find_map(|name| std::env::var(name).ok())
            .unwrap_or_default();
        Options {
            storage: BTreeMap::new(),
            object_store: None,
            memory_budget: 512 << 20,
            chain_factor: None,
            author,
            allow_links: Vec::new(),
            link_storage: BTreeMap::new(),
            conventions: &Cautious,
        }
    }
}
