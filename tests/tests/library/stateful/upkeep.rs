//! The operations of maintenance, ours and another engine's.

use ndlake_core::{CompactOptions, Error, Result, Retention, Selection, is_within};
use ndlake_tests::foreign::{optimize, stored_parts};
use ndlake_tests::{compact, expire, maintain, thin, vacuum};

use super::World;

/// The tensors and groups that may expire alone.
const SCOPES: [&str; 3] = ["a", "g", "g/b"];

impl World<'_> {
    /// Whether some tensor has expired in a version.
    pub(super) fn is_thinned(&self, version: u64) -> bool {
        self.thinned.iter().any(|(thinned, _)| *thinned == version)
    }

    pub(super) fn compact(&mut self, handle: usize) {
        let result = self.call(handle, compact).map(|report| assert!(!report.incomplete));
        self.compactions += 1;
        self.after_rewrite(&result, &[]);
    }

    pub(super) fn expire(&mut self, handle: usize) {
        let keep = self.random.u64(1..8);
        let result = self.call(handle, |lake| expire(lake, keep));
        self.after_rewrite(&result, &[""]);
        assert!(result.iter().flatten().all(|version| self.expired.contains(version)));
    }

    pub(super) fn thin(&mut self, handle: usize) {
        let name = self.random.choice(SCOPES).unwrap();
        let keep = self.random.u64(1..4);
        let result = self.call(handle, |lake| thin(lake, name, keep));
        if matches!(result, Err(Error::UnknownTensor { .. })) {
            return assert!(!self.versions.values().flat_map(|tensors| tensors.keys()).any(|key| is_within(key, name)));
        }
        self.after_rewrite(&result, &[name]);
    }

    pub(super) fn vacuum(&mut self, handle: usize) {
        let result = self.call(handle, vacuum);
        self.excuse(&result, false, false);
        self.clean_ups += 1;
    }

    pub(super) fn set_retention(&mut self, handle: usize) {
        let name = self.random.choice([&SCOPES[..], &[""]].concat()).unwrap();
        let mut rule = Retention::default();
        rule.keep_last = Some(self.random.u64(1..8));
        let rule = Some(rule).filter(|_| self.random.u8(..4) > 0);
        let result = self.call(handle, |lake| lake.set_retention(name, rule));
        self.excuse(&result, false, false);
        assert!(result.is_err() || self.place.open().retention().unwrap().get(name) == rule.as_ref());
    }

    pub(super) fn maintain(&mut self, handle: usize) {
        let rules = self.place.open().retention().unwrap();
        let result = self.call(handle, maintain);
        self.clean_ups += 1;
        self.compactions += 1;
        self.after_rewrite(&result, &Vec::from_iter(rules.keys().map(String::as_str)));
    }

    pub(super) fn swap_hints(&mut self) {
        let Some(store) = self.store else { return };
        for (path, hint) in std::mem::replace(&mut self.old_hints, store.take_all("_ndlake")) {
            if self.random.u8(..4) > 0 {
                store.put(&path, &hint);
            }
        }
        self.count("lost hints");
    }

    pub(super) fn optimize(&mut self) {
        let Some(store) = self.store else { return };
        optimize(store, || self.random.bool());
        self.count("foreign rewrites");
    }

    /// Follows up a job that rewrites files, and that was to expire nothing but these names. The empty one is for versions.
    fn after_rewrite<T>(&mut self, result: &Result<T>, may_expire: &[&str]) {
        self.excuse(result, false, false);
        if !may_expire.is_empty() {
            self.clean_ups += 1;
            self.note_expiries(may_expire);
        }
        if result.is_ok() {
            self.compare_with_full_sweep();
        }
    }

    fn note_expiries(&mut self, may_expire: &[&str]) {
        let lake = self.place.open();
        let is_protected =
            |version: u64| self.tags.contains(&version) || self.branches.values().any(|&tip| tip == version);
        let mut thinned = Vec::new();
        for version in Vec::from_iter(self.versions.keys().copied()) {
            let snapshot = match lake.at(version) {
                Err(Error::Expired(_)) => {
                    assert!(may_expire.contains(&"") && !is_protected(version));
                    self.versions.remove(&version);
                    self.expired.push(version);
                    continue;
                }
                snapshot => snapshot.unwrap(),
            };
            for tensor in snapshot.tensors().unwrap() {
                let nothing = Selection::parse(&vec!["0:0"; tensor.shape().len()].join(","), tensor.shape()).unwrap();
                let key = (version, tensor.name().to_owned());
                if matches!(tensor.read(&nothing), Err(Error::ExpiredTensor { .. })) && !self.thinned.contains(&key) {
                    let is_named = may_expire.iter().any(|name| !name.is_empty() && is_within(tensor.name(), name));
                    assert!(is_named && !is_protected(version), "{key:?}");
                    thinned.push(key);
                }
            }
        }
        if !thinned.is_empty() {
            self.count("tensors that expired alone");
        }
        self.thinned.extend(thinned);
    }

    /// A sweep of a copy that has no hints must keep the very rows and pages that the lake has.
    fn compare_with_full_sweep(&mut self) {
        let Some(store) = self.store else { return };
        let copy = store.fork();
        copy.take_all("_ndlake");
        let mut options = CompactOptions::default();
        options.full = true;
        let lake = copy.place().open();
        lake.compact(&options).unwrap();
        lake.settle();
        assert_eq!(stored_parts(store), stored_parts(&copy));
        self.count("comparisons with a full sweep");
    }
}
