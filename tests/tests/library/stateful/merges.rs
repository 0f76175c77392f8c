//! The operations that make a version out of others.

use std::collections::BTreeSet;

use ndlake_core::{Error, Lake, Merged};
use ndlake_tests::changes::merged;

use super::World;

impl World<'_> {
    fn ancestors(&self, version: u64) -> BTreeSet<u64> {
        (1..=version).rev().fold(BTreeSet::from([version]), |all, number| {
            if all.contains(&number) { &all | &self.parents[&number].iter().copied().collect() } else { all }
        })
    }

    pub(super) fn merge(&mut self, handle: usize, source: u64, branch: &str) {
        let tip = self.branches[branch];
        let base = *self.ancestors(tip).intersection(&self.ancestors(source)).max().unwrap();
        let moves = std::iter::successors(Some(source), |version| self.parents[version].first().copied())
            .any(|version| version == tip);
        let result = self.call(handle, |lake| lake.merge(source, branch, ""));
        match &result {
            Ok(Merged::UpToDate(_)) => assert_eq!(base, source),
            Ok(merged) => assert_eq!(matches!(merged, Merged::FastForward(_)), moves),
            Err(_) if self.expired.contains(&base) => {}
            Err(Error::ExpiredTensor { .. }) if self.is_thinned(base) => {}
            Err(_) => self.excuse(&result, base != source && base != tip, false),
        }
        if base == source || !self.has_landed(&result, |lake| lake.at(branch).unwrap().version().number != tip) {
            return;
        }
        if moves {
            self.branches.insert(branch.to_owned(), source);
        } else {
            self.count("merges");
            let tensors = merged(&self.versions[&base], &self.versions[&tip], &self.versions[&source]);
            self.add(branch, self.parents.len() as u64 + 1, Some(source), tensors);
        }
    }

    pub(super) fn restore(&mut self, handle: usize, version: u64, branch: &str) {
        let result = self.call(handle, |lake| lake.restore(version, branch, ""));
        if !(matches!(result, Err(Error::ExpiredTensor { .. })) && self.is_thinned(version)) {
            self.excuse(&result, false, false);
        }
        if self.has_landed(&result, |lake| self.has_new_version(lake)) {
            self.add(branch, self.parents.len() as u64 + 1, None, self.versions[&version].clone());
        }
    }

    /// Reverts a version or cherry-picks it.
    pub(super) fn replay(&mut self, handle: usize, version: u64, branch: &str, is_revert: bool) {
        let parent = self.parents[&version].first().copied();
        let (from, to) = if is_revert { (Some(version), parent) } else { (parent, Some(version)) };
        let tip = self.branches[branch];
        let replay = if is_revert { Lake::revert } else { Lake::cherry_pick };
        let result = self.call(handle, |lake| replay(lake, version, branch, ""));
        match &result {
            Err(Error::Invalid(_)) if parent.is_some_and(|parent| self.expired.contains(&parent)) => {}
            Err(Error::ExpiredTensor { .. }) if from.into_iter().chain(to).any(|side| self.is_thinned(side)) => {}
            result => self.excuse(result, from != Some(tip), false),
        }
        if self.has_landed(&result, |lake| self.has_new_version(lake)) {
            self.count("reverts and cherry-picks");
            let [from, to] = [from, to].map(|side| side.map(|side| self.versions[&side].clone()).unwrap_or_default());
            self.add(branch, self.parents.len() as u64 + 1, None, merged(&from, &self.versions[&tip], &to));
        }
    }
}
