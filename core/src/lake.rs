//! The handle on a lake. Its reading, writing and maintenance calls live with their pipelines.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use object_store::ObjectStore;

use crate::history::Commit;
use crate::maintain::Housekeeper;
use crate::storage::table::Table;
use crate::{IoStats, Result, fail};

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
    pub chain_factor: Option<f64>,
    /// The author of new versions. By default `NDLAKE_AUTHOR`, else `USER` or `USERNAME`.
    pub author: String,
}

impl Default for Options {
    fn default() -> Self {
        let author = ["NDLAKE_AUTHOR", "USER", "USERNAME"]
            .into_iter()
            .find_map(|name| std::env::var(name).ok())
            .unwrap_or_default();
        Options { storage: BTreeMap::new(), object_store: None, memory_budget: 512 << 20, chain_factor: None, author }
    }
}

/// An open lake. Clones share one cache and one view of the history.
///
/// A handle sees the commits made before it was opened, its own, and whatever it found on its last
/// [`refresh`](Lake::refresh). Every write refreshes it.
#[derive(Clone)]
pub struct Lake {
    pub(crate) table: Arc<Table>,
    pub(crate) housekeeper: Arc<Housekeeper>,
}

impl Lake {
    /// Opens a folder or an `s3://`, `gs://` or `az://` URL. The first commit creates the lake.
    pub fn open(location: &str) -> Result<Lake> {
        Lake::open_with(location, Options::default())
    }

    /// [`Lake::open`] with options.
    pub fn open_with(location: &str, options: Options) -> Result<Lake> {
        if options.memory_budget < 1 << 20 {
            fail!(Invalid, "the memory budget must be at least 1 MiB");
        }
        if options.chain_factor.is_some_and(|factor| !(1.0..=17.0).contains(&factor)) {
            fail!(Invalid, "the chain factor must be between 1 and 17");
        }
        Ok(Lake { table: Arc::new(Table::open(location, options)?), housekeeper: Arc::default() })
    }

    /// The path or URL that was opened.
    pub fn location(&self) -> &str {
        &self.table.store.location
    }

    /// The options that it was opened with.
    pub fn options(&self) -> &Options {
        &self.table.options
    }

    /// Whether a first commit has created the lake.
    pub fn exists(&self) -> bool {
        self.table.state().version >= 0
    }

    /// Catches up with other writers.
    pub fn refresh(&self) -> Result<()> {
        self.table.refresh().map(drop)
    }

    /// The work done through this handle so far.
    pub fn stats(&self) -> IoStats {
        self.table.meter().read()
    }

    /// Waits for the checkpoint that a commit may have started in the background. Dropping the
    /// last clone does too. No commit's durability depends on it.
    pub fn settle(&self) {
        self.housekeeper.wait();
    }

    /// The newest known commit of a lake that must exist.
    pub(crate) fn last_commit(&self) -> Result<Arc<Commit>> {
        if !self.exists() && self.table.refresh()?.version < 0 {
            return Err(self.table.store.not_a_lake("there is no Delta log; the first write creates one"));
        }
        Ok(self.table.head()?.1)
    }

    /// [`Lake::last_commit`] after a refresh.
    pub(crate) fn current_commit(&self) -> Result<Arc<Commit>> {
        self.refresh().and_then(|()| self.last_commit())
    }
}

impl fmt::Debug for Lake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lake").field(&self.location()).finish()
    }
}
