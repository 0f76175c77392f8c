//! A tree that joins the kept versions, so that each is a neighbour of one from which it differs little.
//!
//! Every version but the root has an *anchor*, an older version: at first its parent, and once that has expired, another
//! neighbour of its parent.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::history::ids::VersionNumber;

/// The neighbours that a version had when it left the tree.
pub(super) struct Neighbours {
    /// The one that has taken its place, and that likely differs least from it. `None` if the tree is now empty.
    pub near: Option<VersionNumber>,
    /// The others, which are now neighbours of `near`.
    pub far: Vec<VersionNumber>,
}

/// For each version, how far it is from the version before it and from its anchor. Most are 1, which compresses well.
type Distances = Vec<(u64, u64)>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(from = "Distances", into = "Distances")]
pub(super) struct VersionTree {
    /// The root has the anchor [`VersionNumber::NONE`].
    anchors: BTreeMap<VersionNumber, VersionNumber>,
    /// The same pairs, with the anchor first.
    edges: BTreeSet<(VersionNumber, VersionNumber)>,
}

impl From<Distances> for VersionTree {
    fn from(distances: Distances) -> Self {
        let mut tree = VersionTree::default();
        let mut number = 0;
        for (step, back) in distances {
            number += step;
            tree.attach(VersionNumber(number), VersionNumber(number - back));
        }
        tree
    }
}

impl From<VersionTree> for Distances {
    fn from(tree: VersionTree) -> Self {
        let previous = std::iter::once(VersionNumber::NONE).chain(tree.versions());
        tree.anchors
            .iter()
            .zip(previous)
            .map(|((version, anchor), previous)| (version.0 - previous.0, version.0 - anchor.0))
            .collect()
    }
}

impl VersionTree {
    pub fn has(&self, version: VersionNumber) -> bool {
        self.anchors.contains_key(&version)
    }

    /// The versions, oldest first.
    pub fn versions(&self) -> impl DoubleEndedIterator<Item = VersionNumber> + '_ {
        self.anchors.keys().copied()
    }

    /// Adds a version, or gives it another anchor.
    pub fn attach(&mut self, version: VersionNumber, anchor: VersionNumber) {
        if let Some(old) = self.anchors.insert(version, anchor) {
            self.edges.remove(&(old, version));
        }
        self.edges.insert((anchor, version));
    }

    pub fn remove(&mut self, version: VersionNumber) -> Neighbours {
        let anchor = self.anchors.remove(&version).unwrap_or_default();
        self.edges.remove(&(anchor, version));
        let edges = self.edges.range((version, VersionNumber::NONE)..(version.next(), VersionNumber::NONE));
        let mut neighbours = Vec::from_iter(edges.map(|&(_, newer)| newer));
        for (index, &newer) in neighbours.iter().enumerate() {
            self.attach(newer, if index == 0 { anchor } else { neighbours[0] });
        }

        neighbours.extend(Some(anchor).filter(|&anchor| anchor != VersionNumber::NONE));
        let mut neighbours = neighbours.into_iter();
        Neighbours { near: neighbours.next(), far: neighbours.collect() }
    }
}
