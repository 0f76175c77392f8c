//! The parents of every version, and searches of that ancestry. A *tip* is the newest version of a branch.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::ids::VersionNumber;

/// The parents of the versions from 1 on.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Graph {
    /// For each version, how far before it its first parent is; 0 if it has none. Most are 1, which compresses well.
    distances: Vec<u64>,
    /// The further parents of merges.
    merged: BTreeMap<VersionNumber, Vec<VersionNumber>>,
}

impl Graph {
    pub fn latest(&self) -> VersionNumber {
        VersionNumber(self.distances.len() as u64)
    }

    /// Adds the next version. Its parents must be older than it.
    pub fn push(&mut self, mut parents: impl Iterator<Item = VersionNumber>) {
        let number = self.latest().next();
        self.distances.push(parents.next().map_or(0, |first| number.0 - first.0));
        let others = Vec::from_iter(parents);
        if !others.is_empty() {
            self.merged.insert(number, others);
        }
    }

    pub fn first_parent(&self, version: VersionNumber) -> Option<VersionNumber> {
        let distance = self.distances.get(version.index()).filter(|&&distance| (1..version.0).contains(&distance))?;
        Some(VersionNumber(version.0 - distance))
    }

    pub fn parents(&self, version: VersionNumber) -> impl Iterator<Item = VersionNumber> + '_ {
        self.first_parent(version).into_iter().chain(self.merged.get(&version).into_iter().flatten().copied())
    }

    /// Version `tip`, its first parent, and so on.
    pub fn line(&self, tip: VersionNumber) -> impl Iterator<Item = VersionNumber> + '_ {
        std::iter::successors(Some(tip), |&version| self.first_parent(version))
    }

    /// Version `tip` and all its ancestors, newest first.
    pub fn ancestry(&self, tip: VersionNumber) -> impl Iterator<Item = VersionNumber> + '_ {
        let mut ahead = BTreeSet::from([tip]);
        std::iter::from_fn(move || {
            let version = ahead.pop_last()?;
            ahead.extend(self.parents(version));
            Some(version)
        })
    }

    /// The common ancestors of two versions from which no other common ancestor descends, newest first.
    pub fn merge_bases(&self, a: VersionNumber, b: VersionNumber) -> Vec<VersionNumber> {
        let of_a: HashSet<VersionNumber> = self.ancestry(a).collect();
        let common = Vec::from_iter(self.ancestry(b).filter(|version| of_a.contains(version)));
        let parents: HashSet<VersionNumber> = common.iter().flat_map(|&version| self.parents(version)).collect();
        common.into_iter().filter(|version| !parents.contains(version)).collect()
    }

    /// The versions that are a merge base of some two of `tips`, found in one pass over the history.
    pub fn all_merge_bases(&self, tips: &[VersionNumber]) -> Vec<VersionNumber> {
        // A route to a version is a child of it, or a tip that is the version itself. Each has the tips that arrive by it.
        let mut routes_to: HashMap<VersionNumber, Vec<TipSet>> = HashMap::new();
        for (index, &tip) in tips.iter().enumerate() {
            let mut route = TipSet::empty(tips.len());
            route.insert(index);
            routes_to.entry(tip).or_default().push(route);
        }

        let mut bases = Vec::new();
        for version in (1..=self.latest().0).rev().map(VersionNumber) {
            let Some(routes) = routes_to.remove(&version) else { continue };
            let arrived = TipSet::union(tips.len(), routes.iter());

            // The version is a merge base of two tips that both arrive here but share no route.
            let misses_another_tip = |tip: usize| {
                let own_routes = routes.iter().filter(|route| route.contains(tip));
                arrived.contains(tip) && TipSet::union(tips.len(), own_routes) != arrived
            };
            if !routes.contains(&arrived) && (0..tips.len()).any(misses_another_tip) {
                bases.push(version);
            }

            for parent in self.parents(version) {
                routes_to.entry(parent).or_default().push(arrived.clone());
            }
        }
        bases
    }
}

/// A set of tips, with one bit for each index into the list of tips.
#[derive(Clone, PartialEq)]
struct TipSet(Vec<u64>);

impl TipSet {
    fn empty(tip_count: usize) -> Self {
        TipSet(vec![0; tip_count.div_ceil(64)])
    }

    fn union<'a>(tip_count: usize, sets: impl Iterator<Item = &'a TipSet>) -> Self {
        let mut all = TipSet::empty(tip_count);
        for set in sets {
            for (bits, more) in all.0.iter_mut().zip(&set.0) {
                *bits |= *more;
            }
        }
        all
    }

    fn insert(&mut self, tip: usize) {
        self.0[tip / 64] |= 1 << (tip % 64);
    }

    fn contains(&self, tip: usize) -> bool {
        self.0[tip / 64] >> (tip % 64) & 1 == 1
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::mutation::seeded(200))]
    #[test]
    fn the_bases_of_all_tips_are_those_of_each_pair(parents in proptest::collection::vec(proptest::collection::vec(0..99u64, 1..3), 1..25), tips in proptest::collection::vec(0..99u64, 0..7)) {
        let mut graph = Graph::default();
        for (older, drawn) in (0..).zip(parents) {
            graph.push(drawn.iter().filter(|_| older > 0).map(|parent| VersionNumber(1 + parent % older)));
        }
        let tips: Vec<VersionNumber> = tips.iter().map(|tip| VersionNumber(1 + tip % graph.latest().0)).collect();
        let pairs = (0..tips.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        let expected: HashSet<VersionNumber> = pairs.flat_map(|(a, b)| graph.merge_bases(tips[a], tips[b])).collect();
        assert_eq!(HashSet::from_iter(graph.all_merge_bases(&tips)), expected);
    }
}
