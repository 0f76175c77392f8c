//! Overlapping transactions, branches and maintenance on several handles of an unreliable store,
//! against an in-memory model. Each acknowledged version must equal it, and a failure must leave no trace.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use ndlake_core::{Class, Error, Files, Lake, Merged, RefKind, Region, Result, Selection, Tensor, Transaction};
use ndlake_tests::changes::{Tensors, change, merged};
use ndlake_tests::model::{Model, ranges};
use ndlake_tests::sql::{Sql, sorted};
use ndlake_tests::store::{Record, TestStore, Trouble};
use ndlake_tests::{TestLake, assert_sound, compact, expire, for_all, vacuum};
use proptest::prelude::*;

const HANDLES: usize = 3;
const BRANCHES: [&str; 3] = ["main", "left", "right"];

#[derive(Debug, Clone, Copy)]
enum Action {
    Write,
    Change,
    Commit,
    Abandon,
    Branch,
    DeleteBranch,
    Tag,
    Merge,
    Restore,
    Compact,
    Expire,
    Vacuum,
    Reopen,
}

#[derive(Debug, Clone, Copy)]
struct Operation {
    action: Action,
    handle: usize,
    branch: usize,
    /// Chooses cells, versions and amounts.
    seed: u64,
    trouble: Option<Trouble>,
}

fn operations(most: usize) -> impl Strategy<Value = Vec<Operation>> {
    use Action::*;
    let weights = [
        (Write, 9),
        (Change, 9),
        (Commit, 6),
        (Abandon, 1),
        (Branch, 3),
        (DeleteBranch, 1),
        (Tag, 1),
        (Merge, 4),
        (Restore, 1),
        (Compact, 2),
        (Expire, 2),
        (Vacuum, 1),
        (Reopen, 1),
    ];
    let actions =
        prop::sample::select(Vec::from_iter(weights.into_iter().flat_map(|(action, weight)| vec![action; weight])));
    let trouble = (1..12u64, any::<bool>(), any::<bool>()).prop_map(|(call, after_effect, for_good)| Trouble {
        call,
        after_effect,
        for_good,
    });
    let operation =
        (actions, 0..HANDLES, 0..BRANCHES.len(), any::<u64>().no_shrink(), prop::option::weighted(0.2, trouble));
    prop::collection::vec(
        operation.prop_map(|(action, handle, branch, seed, trouble)| Operation {
            action,
            handle,
            branch,
            seed,
            trouble,
        }),
        1..most,
    )
}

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
            Err(Error::Stale(_) | Error::Expired(_)) if is_cleaned => self.count("writes that maintenance undid"),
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

    fn ancestors(&self, version: u64) -> BTreeSet<u64> {
        (1..=version).rev().fold(BTreeSet::from([version]), |all, number| {
            if all.contains(&number) { &all | &self.parents[&number].iter().copied().collect() } else { all }
        })
    }

    fn merge(&mut self, handle: usize, source: u64, branch: &str) {
        let tip = self.branches[branch];
        let base = *self.ancestors(tip).intersection(&self.ancestors(source)).max().unwrap();
        let moves = std::iter::successors(Some(source), |version| self.parents[version].first().copied())
            .any(|version| version == tip);
        let result = self.call(handle, |lake| lake.merge(source, branch, ""));
        match &result {
            Ok(Merged::UpToDate(_)) => assert_eq!(base, source),
            Ok(merged) => assert_eq!(matches!(merged, Merged::FastForward(_)), moves),
            Err(_) if self.expired.contains(&base) => {}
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
            Action::Restore => {
                let result = self.call(handle, |lake| lake.restore(version, branch, ""));
                self.excuse(&result, false, false);
                if self.has_landed(&result, |lake| self.has_new_version(lake)) {
                    self.add(branch, self.parents.len() as u64 + 1, None, self.versions[&version].clone());
                }
            }
            Action::Compact => {
                let result = self.call(handle, compact).map(|report| assert!(!report.incomplete));
                self.compactions += 1;
                self.excuse(&result, false, false);
            }
            Action::Expire => self.expire(handle),
            Action::Vacuum => {
                let result = self.call(handle, vacuum);
                self.excuse(&result, false, false);
                self.clean_ups += 1;
            }
        }
        self.check_history();
    }

    /// A new handle sees exactly the versions and refs that were acknowledged.
    fn check_history(&self) {
        let lake = self.place.open();
        if !lake.exists() {
            return assert!(self.parents.is_empty());
        }
        let found =
            lake.versions().unwrap().into_iter().map(|version| (version.number, version.parents, version.expired));
        let expected =
            self.parents.iter().map(|(number, parents)| (*number, parents.clone(), self.expired.contains(number)));
        assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
        let tags = self.tags.iter().map(|&version| (format!("tag{version}"), version));
        let refs = lake.refs().unwrap().into_iter().map(|found| (found.name, found.version));
        assert_eq!(BTreeMap::from_iter(refs), self.branches.clone().into_iter().chain(tags).collect());
    }

    fn expire(&mut self, handle: usize) {
        let keep = self.random.u64(1..8);
        let result = self.call(handle, |lake| expire(lake, keep));
        self.excuse(&result, false, false);
        self.clean_ups += 1;
        let expired = match result {
            Err(Error::Unfinished { .. } | Error::OutcomeUnknown(_)) => self
                .place
                .open()
                .versions()
                .unwrap()
                .iter()
                .filter(|version| version.expired)
                .map(|version| version.number)
                .collect(),
            result => result.unwrap_or_default(),
        };
        for version in expired {
            assert!(!self.tags.contains(&version) && !self.branches.values().any(|&tip| tip == version));
            self.expired.extend(self.versions.remove(&version).map(|_| version));
        }
    }

    /// Returns the longest chain that it met.
    fn check(&mut self, lake: &Lake, with_sql: bool) -> u64 {
        let sql = with_sql.then(|| Sql::new(lake));
        for (&number, tensors) in &self.versions {
            let found = lake.at(number).unwrap().tensors().unwrap();
            assert!(found.iter().map(Tensor::name).eq(tensors.keys()), "version {number}");
            for (tensor, model) in found.iter().zip(tensors.values()) {
                let context = format!("{} at version {number}, {:?}", tensor.name(), tensor.spec());
                assert_eq!((tensor.shape(), tensor.dtype()), (&model.shape[..], model.dtype), "{context}");
                let cells = tensor.read_cells(&Selection::all(&model.shape)).unwrap();
                assert!(
                    cells.len() == model.cells.len() && cells.iter().all(|(point, value)| model.get(point) == value),
                    "{context}"
                );
                for _ in 0..3 {
                    let (index, axes) = model.random_index(&mut self.random, true);
                    assert!(
                        tensor.read(&Selection::new(&index, &model.shape).unwrap()).unwrap() == model.read(&axes),
                        "{index:?} of {context}"
                    );
                }
                if let Some(sql) = &sql {
                    let (_, axes) = model.random_index(&mut self.random, true);
                    let filter = |(axis, list): (usize, &Vec<u64>)| {
                        format!(" AND d{axis} IN (-1{})", list.iter().map(|at| format!(", {at}")).collect::<String>())
                    };
                    let query = format!(
                        "SELECT * FROM \"{}\" VERSION AS OF {number} WHERE true{}",
                        tensor.name(),
                        axes.iter().enumerate().map(filter).collect::<String>()
                    );
                    let expected = model.batch(tensor.spec().layout.is_sparse(), |point| {
                        point.iter().zip(&axes).all(|(at, list)| list.contains(at))
                    });
                    assert!(sorted(&sql.batches(&query).unwrap()) == sorted(&[expected]), "{query} on {context}");
                }
            }
        }
        for (old, new) in self.versions.iter().zip(self.versions.iter().skip(1)) {
            for diff in lake.at(*old.0).unwrap().diff(&lake.at(*new.0).unwrap(), None).unwrap() {
                if let (Some(count), Some(old), Some(new)) =
                    (diff.cells_changed, old.1.get(&diff.name), new.1.get(&diff.name))
                    && old.fill == new.fill
                {
                    let changed: BTreeSet<_> = old
                        .cells
                        .keys()
                        .chain(new.cells.keys())
                        .filter(|point| old.get(point) != new.get(point))
                        .collect();
                    assert_eq!(count, changed.len() as u64, "{diff:?}");
                }
            }
        }
        self.expired.iter().for_each(|&version| assert!(matches!(lake.at(version), Err(Error::Expired(_)))));
        lake.stats().max_chain
    }
}

fn run(mut place: TestLake, store: Option<&TestStore>, is_tight: bool, operations: &[Operation], tally: &mut Tally) {
    place.options.memory_budget = if is_tight { 1 << 20 } else { 512 << 20 };
    let (open, versions, parents, branches, tags, expired) = Default::default();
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
    assert_eq!(tally.len(), 9, "not everything was exercised: {tally:?}");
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
