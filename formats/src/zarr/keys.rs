//! The keys of a Zarr store: the files of a folder or a bucket prefix, or the members of a zip file.

use ndlake_core::{Files, Result, Stamp};

use crate::source::blob::Blob;

/// Where the value of each key is, in the order of the sorted paths.
enum Places {
    /// A store may have millions of files, so their blobs are made as they are needed.
    Folder {
        files: Files,
        stamps: Vec<Stamp>,
        /// Whether the files are to be linked instead of copied.
        links: bool,
    },
    /// The members of a zip file.
    Members(Vec<Blob>),
}

/// A listing of a store, in which a key is looked up without any request.
pub(crate) struct Keys {
    /// Sorted.
    paths: Vec<String>,
    places: Places,
    /// The length of the prefix that every path has, and that is no part of its key. See [`Keys::enter`].
    top: usize,
    /// An empty blob that shares its record of failed reads with every blob of the store. zarrs turns errors into text,
    /// and the typed cause is recovered from here.
    pub witness: Blob,
}

fn sorted<T>(mut pairs: Vec<(String, T)>) -> (Vec<String>, Vec<T>) {
    pairs.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    pairs.into_iter().unzip()
}

impl Keys {
    pub fn of_folder(files: Files, listed: Vec<(String, Stamp)>, links: bool) -> Self {
        let (paths, stamps) = sorted(listed);
        Keys { paths, places: Places::Folder { files, stamps, links }, top: 0, witness: Blob::joined(Vec::new()) }
    }

    pub fn of_members(members: Vec<(String, Blob)>) -> Self {
        let (paths, blobs) = sorted(members);
        Keys { paths, places: Places::Members(blobs), top: 0, witness: Blob::joined(Vec::new()) }
    }

    /// Leaves only the keys that begin with `top`, and takes it off them.
    pub fn enter(&mut self, top: &str) {
        let first = self.paths.partition_point(|path| **path < *top);
        let inside = first..first + self.paths[first..].partition_point(|path| path.starts_with(top));
        match &mut self.places {
            Places::Folder { stamps, .. } => *stamps = stamps.drain(inside.clone()).collect(),
            Places::Members(blobs) => *blobs = blobs.drain(inside.clone()).collect(),
        }
        self.paths = self.paths.drain(inside).collect();
        self.top = top.len();
    }

    fn position(&self, key: &str) -> std::result::Result<usize, usize> {
        self.paths.binary_search_by(|path| path[self.top..].cmp(key))
    }

    pub fn has(&self, key: &str) -> bool {
        self.position(key).is_ok()
    }

    pub fn get(&self, key: &str) -> Result<Option<Blob>> {
        let Ok(at) = self.position(key) else { return Ok(None) };
        let blob = match &self.places {
            Places::Folder { files, stamps, links } => {
                Blob::stamped(files, &self.paths[at], stamps[at].clone(), *links, Vec::new())?
            }
            Places::Members(blobs) => blobs[at].clone(),
        };
        Ok(Some(blob.sharing_failures_with(&self.witness)))
    }

    /// The keys below the group or array `node`, each as a pair: the whole key, and the key relative to `node`.
    pub fn below(&self, node: &str) -> impl Iterator<Item = (&str, &str)> + Clone {
        let prefix = if node.is_empty() { String::new() } else { format!("{node}/") };
        let (Ok(first) | Err(first)) = self.position(&prefix);
        self.paths[first..]
            .iter()
            .map(|path| &path[self.top..])
            .map_while(move |key| Some((key, key.strip_prefix(&prefix)?)))
    }
}
