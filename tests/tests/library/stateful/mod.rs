//! Overlapping transactions, branches and maintenance on several handles of an unreliable store,
//! against an in-memory model. Each acknowledged version must equal it, and a failure must leave no trace.

mod checks;
mod merges;
mod operations;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use ndlake_core::{Class, Error, Files, Lake, RefKind, Region, Result, Transaction};
use ndlake_tests::changes::{Tensors, change, merged};
use ndlake_tests::model::{Model, ranges};
use ndlake_tests::store::{Record, TestStore, Trouble};
use ndlake_tests::{TestLake, assert_sound, compact, for_all, vacuum};
use proptest::prelude::*;

use operations::{Action, BRANCHES, HANDLES, Operation, operations};

struct Open {
    tx: Transaction,
    branch: &'static str,
    base: Option<u64>,
    before: Tensors,
    after: Tensors,
    lost_branch: bool,
    /// How often maintenance had run when it began.
    clean_ups: usize,
    compactions: usize,
}

/// How often each thing worth testing has happened.
type Tally = BTreeMap<&'static str, u64>;

struct World<'a> {
    place: &'a TestLake,
    store: Option<&'a TestStore>,
    random: Rng,
    trouble: Option<Trouble>,
    handles: Vec<Lake>,
    open: BTreeMap<usize, Open>,
    versions: BTreeMap<u64, Tensors>,
    parents: BTreeMap<u64, Vec<u64>>,
    branches: BTreeMap<String, u64>,
    tags: BTreeSet<u64>,
    expired: Vec<u64>,
    /// The tensors that have expired alone, each with a version.
    thinned: BTreeSet<(u64, String)>,
    old_hints: Vec<(String, Vec<u8>)>,
    clean_ups: usize,
    compactions: usize,
    tally: &'a mut Tally,
}

impl World<'_> {
    fn count(&mut self, event: &'static str) {
        *self.tally.entry(event).or_default() += 1;
    }

    /// Makes a call under the current operation's trouble.
    fn call<T>(&mut self, handle: usize, work: impl FnOnce(&Lake) -> Result<T>) -> Result<T> {
        let lake = &self.handles[handle];
        let work = || (work(lake), lake.settle()).0;
        let result = match self.store.zip(self.trouble) {
            Some((store, trouble)) => store.observe(Record { trouble, ..Record::default() }, work).0,
            None => work(),
        };
        match (result.as_ref().map_err(Error::class), self.trouble) {
            (Err(Class::Storage), Some(_)) => self.count("storage failures"),
            // The probe for conditional writes runs beside whatever follows the first `begin`.
            (Err(Class::Storage), None) if result.as_ref().is_err_and(|error| error.to_string().contains("probe")) => {}
            (Err(Class::OutcomeUnknown), Some(_)) => self.count("unknown outcomes"),
            (Err(Class::Storage | Class::OutcomeUnknown | Class::Damaged), _) => {
                panic!("{:?}", result.err())
            }
            _ => {}
        }
        result
    }

    /// Whether a call has landed, by its own word or else by what a new handle `shows`.
    fn has_landed<T>(&self, result: &Result<T>, shows: impl FnOnce(&Lake) -> bool) -> bool {
        match result {
            Err(error) if error.class() == Class::OutcomeUnknown => shows(&self.place.open()),
            result => result.is_ok(),
        }
    }

    fn has_new_version(&self, lake: &Lake) -> bool {
        lake.exists() && lake.versions().unwrap().len() > self.parents.len()
    }

    /// Refuses a failure that nothing explains.
    fn excuse<T>(&mut self, result: &Result<T>, is_overtaken: bool, is_cleaned: bool) {
        match result {
            Err(Error::Conflict(_)) if is_overtaken => self.count("conflicts"),
            Err(Error::Stale(_) | Error::Expired(_) | Error::ExpiredTensor { .. }) if is_cleaned => {
                self.count("writes that maintenance undid")
            }
            Err(error) => assert!(matches!(error.class(), Class::Storage | Class::OutcomeUnknown), "{error:?}"),
            Ok(_) => {}
        }
    }

    fn change(&mut self, handle: usize, branch: &'static str) {
        let base = self.branches.get(branch).copied();
        let before = base.map(|tip| self.versions[&tip].clone()).unwrap_or_default();
        let begin = || Open {
            tx: self.handles[handle].begin_on(branch).unwrap(),
            branch,
            base,
            after: before.clone(),
            before,
            lost_branch: false,
            clean_ups: self.clean_ups,
            compactions: self.compactions,
        };
        let mut open = self.open.remove(&handle).unwrap_or_else(begin);
        let mut random = self.random.fork();
        let result = self.call(handle, |_| {
            (0..random.usize(1..3)).try_for_each(|_| change(&mut random, &mut open.tx, &mut open.after))
        });
        let read_back = |(name, model): (&String, &Model)| {
            open.tx
                .read(name, &Region::whole(&model.shape))
                .map(|cells| assert!(cells == model.read(&ranges(&model.shape)), "{name} reads back otherwise"))
        };
        let result = result.and_then(|()| open.after.iter().filter(|_| random.u8(..4) == 0).try_for_each(read_back));
        self.excuse(&result, false, open.clean_ups < self.clean_ups || open.compactions < self.compactions);
        self.open.extend(result.is_ok().then_some((handle, open)));
    }

    fn commit(&mut self, handle: usize) {
        let Some(Open { tx, branch, base, before, after, clean_ups, lost_branch, .. }) = self.open.remove(&handle)
        else {
            return;
        };
        let tip = self.branches.get(branch).copied();
        let result = self.call(handle, |_| tx.commit(""));
        // A handle that has seen its branch deleted need not notice a new one of that name.
        if lost_branch && (tip.is_none() || matches!(result, Err(Error::UnknownVersion(_)))) {
            return assert!(
                !self.has_landed(&result, |lake| self.has_new_version(lake)),
                "a commit on a deleted branch"
            );
        }
        self.excuse(&result, tip != base, clean_ups < self.clean_ups);
        if self.has_landed(&result, |lake| self.has_new_version(lake)) {
            self.count(if tip == base { "commits" } else { "commits over another" });
            let tensors = if tip == base { after } else { merged(&before, &self.versions[&tip.unwrap()], &after) };
            self.add(branch, result.map_or(self.parents.len() as u64 + 1, |version| version.number), None, tensors);
        }
    }

    fn add(&mut self, branch: &str, number: u64, other_parent: Option<u64>, tensors: Tensors) {
        assert_eq!(number, self.parents.len() as u64 + 1);
        self.parents
            .insert(number, self.branches.insert(branch.to_owned(), number).into_iter().chain(other_parent).collect());
        self.versions.insert(number, tensors);
    }

    fn step(&mut self, Operation { action, handle, branch, seed, trouble }: Operation) {
        (self.random, self.trouble) = (Rng::with_seed(seed), trouble.filter(|_| self.store.is_some()));
        self.count("operations");
        let name = BRANCHES[branch];
        let version = self.random.choice(self.versions.keys()).copied().unwrap_or(0);
        let branch = if self.branches.contains_key(name) { name } else { "main" };
        let has_ref = |name: String| move |lake: &Lake| lake.refs().unwrap().iter().any(|found| found.name == name);
        match action {
            Action::Change => return self.change(handle, branch),
            Action::Write => {
                let trouble = self.trouble.take();
                self.change(handle, branch);
                self.trouble = trouble;
                self.commit(handle);
            }
            Action::Commit => self.commit(handle),
            Action::Abandon => drop(self.open.remove(&handle)),
            Action::Reopen => self.handles[handle] = self.place.open(),
            _ if version == 0 => {}
            Action::Branch if branch != name => {
                let from = *self.random.choice(self.branches.values()).unwrap();
                let result = self.call(handle, |lake| lake.create_ref(RefKind::Branch, name, from));
                self.excuse(&result, false, false);
                self.branches
                    .extend(self.has_landed(&result, has_ref(name.to_owned())).then(|| (name.to_owned(), from)));
            }
            Action::DeleteBranch if branch != "main" => {
                let result = self.call(handle, |lake| lake.delete_ref(RefKind::Branch, name));
                self.excuse(&result, false, false);
                if self.has_landed(&result, |lake| !has_ref(name.to_owned())(lake)) {
                    self.branches.remove(name);
                    self.open.values_mut().for_each(|open| open.lost_branch |= open.branch == name);
                }
            }
            Action::Tag if !self.tags.contains(&version) => {
                let result = self.call(handle, |lake| lake.create_ref(RefKind::Tag, &format!("tag{version}"), version));
                self.excuse(&result, false, false);
                self.tags.extend(self.has_landed(&result, has_ref(format!("tag{version}"))).then_some(version));
            }
            Action::Branch | Action::DeleteBranch | Action::Tag => {}
            Action::Merge => {
                let source = *self.random.choice(self.branches.values()).unwrap();
                self.merge(handle, source, branch);
            }
            Action::Restore => self.restore(handle, version, branch),
            Action::Revert => self.replay(handle, version, branch, true),
            Action::CherryPick => self.replay(handle, version, branch, false),
            Action::Compact => self.compact(handle),
            Action::Expire => self.expire(handle),
            Action::Thin => self.thin(handle),
            Action::Vacuum => self.vacuum(handle),
            Action::SetRetention => self.set_retention(handle),
            Action::Maintain => self.maintain(handle),
            Action::SwapHints => self.swap_hints(),
            Action::Optimize => self.optimize(),
        }
        self.check_history();
    }
}

fn run(mut place: TestLake, store: Option<&TestStore>, is_tight: bool, operations: &[Operation], tally: &mut Tally) {
    place.options.memory_budget = if is_tight { 1 << 20 } else { 512 << 20 };
    let (open, versions, parents, branches, tags, expired, thinned, old_hints) = Default::default();
    let handles = (0..HANDLES).map(|_| place.open()).collect();
    let mut world = World {
        place: &place,
        store,
        random: Rng::with_seed(0),
        trouble: None,
        handles,
        open,
        versions,
        parents,
        branches,
        tags,
        expired,
        thinned,
        old_hints,
        clean_ups: 0,
        compactions: 0,
        tally,
    };
    operations.iter().for_each(|operation| world.step(*operation));
    world.open.clear();
    if world.parents.is_empty() {
        return;
    }
    let lake = place.open();
    if world.check(&lake, store.is_none()) >= 2 {
        world.count("histories with chains of deltas");
    }
    assert_sound(&lake);
    compact(&lake)
        .and_then(|_| {
            lake.settle();
            vacuum(&lake)
        })
        .unwrap();
    world.check(&place.open(), false);
    assert_sound(&lake);
    lake.settle();
    let usage = lake.usage().unwrap();
    let files = Files::open(&place.location, &place.options).unwrap().list("").unwrap().files;
    let stored = files.iter().filter(|(path, _)| path.starts_with("kind=") && !path.starts_with("kind=meta")).count();
    assert_eq!(stored as u64, usage.data_files, "failed writes have left files that vacuum keeps");
}

fn check_all(cases: u32, make: impl Fn() -> (TestLake, Option<TestStore>)) -> Tally {
    let mut tally = Tally::new();
    for_all(cases, (any::<bool>(), operations(160)), |(is_tight, operations)| {
        let (place, store) = make();
        run(place, store.as_ref(), is_tight, &operations, &mut tally);
    });
    tally
}

#[test]
fn on_an_unreliable_store() {
    let tally = check_all(24, || {
        let store = TestStore::default();
        (store.place(), Some(store))
    });
    eprintln!("{tally:?}");
    assert_eq!(tally.len(), 14, "not everything was exercised: {tally:?}");
}

#[test]
fn on_disk() {
    check_all(4, || (TestLake::disk(), None));
}

#[test]
fn on_s3() {
    if TestLake::s3().is_some() {
        check_all(2, || (TestLake::s3().unwrap(), None));
    }
}
