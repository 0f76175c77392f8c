//! Random operations against an in-memory model, which every kept version must equal.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use ndlake_core::{Array, Cells, Error, Lake, Merged, RefKind, Selection, Tensor, Transaction, WriteOptions};
use ndlake_tests::model::{Model, dtypes, points, random_shape, ranges};
use ndlake_tests::sql::{Sql, sorted};
use ndlake_tests::{Place, assert_sound, compact, expire, vacuum};

type Tensors = BTreeMap<String, Model>;

struct World {
    random: Rng,
    lake: Lake,
    versions: BTreeMap<u64, Tensors>,
    parents: BTreeMap<u64, Vec<u64>>,
    branches: BTreeMap<String, u64>,
    tags: BTreeSet<u64>,
    expired: Vec<u64>,
    joins: usize,
}

/// Makes one random change to both the transaction and the model.
fn change(random: &mut Rng, tx: &mut Transaction, tensors: &mut Tensors) -> ndlake_core::Result<()> {
    let name = ["a", "g/b", "g/c"][random.usize(..3)];
    let choice = random.u8(..24);
    let Some(model) = tensors.get_mut(name).filter(|_| choice > 0) else {
        let (dtype, shape) = (random.choice(dtypes()).unwrap(), random_shape(random));
        let model = Model::random(random, dtype, shape);
        let mut options = model.random_options(random);
        if random.bool() {
            options.shape = Some(model.shape.clone());
            tx.write(name, &model.shuffled_cells(random), &options)?;
        } else {
            tx.write(name, &model.array(), &options)?;
        }
        tensors.insert(name.to_owned(), model);
        return Ok(());
    };
    let (rank, all) = (model.shape.len(), points(&ranges(&model.shape)));
    match choice {
        1..=4 => {
            let (index, axes) = model.random_index(random, false);
            let selection = Selection::new(&index, &model.shape)?;
            points(&axes).into_iter().for_each(|point| model.set(point, model.random_cell(random)));
            tx.assign(name, &selection, &Array::new(model.dtype, &selection.shape(), model.read(&axes))?)
        }
        5 => {
            let (index, axes) = model.random_index(random, true);
            points(&axes).into_iter().for_each(|point| model.set(point, model.fill.clone()));
            tx.clear(name, &Selection::new(&index, &model.shape)?)
        }
        6 | 7 if rank > 0 && all.len() < 3000 => {
            let (axis, mut shape) = (random.usize(..rank), model.shape.clone());
            shape[axis] = random.u64(..3);
            let mut added = Model { shape, cells: BTreeMap::new(), ..model.clone() };
            for mut point in points(&ranges(&added.shape)) {
                let value = model.random_cell(random);
                added.set(point.clone(), value.clone());
                point[axis] += model.shape[axis];
                model.set(point, value);
            }
            model.shape[axis] += added.shape[axis];
            tx.append(name, axis, &added.array())
        }
        8 | 9 => {
            model
                .resize(&model.shape.iter().map(|&len| random.u64(len.saturating_sub(3)..len + 3)).collect::<Vec<_>>());
            if choice == 8 {
                tx.resize(name, &model.shape)
            } else {
                tx.write(name, &model.array(), &WriteOptions::default())
            }
        }
        10 => {
            let (copy, to) = (model.clone(), ["a", "g/c"][random.usize(..2)]);
            if random.bool() {
                tensors.remove(name);
                tx.rename(name, to)?;
            } else {
                tx.copy(name, to)?;
            }
            tensors.insert(to.to_owned(), copy);
            Ok(())
        }
        11 if random.bool() => tx.remove(name).map(|()| drop(tensors.remove(name))),
        12 => match tx.rechunk(name, &model.random_options(random)) {
            Err(Error::Invalid(text)) if text.contains("uncommitted") => Ok(()),
            result => result,
        },
        _ => {
            let mut cells = Cells::new(model.dtype, rank);
            for point in random.choose_multiple(all, 3) {
                let value = model.random_cell(random);
                cells.push(&point, &value);
                model.set(point, value);
            }
            if choice < 17 {
                tx.write(name, &model.array(), &WriteOptions::default())
            } else {
                tx.set_cells(name, &cells)
            }
        }
    }
}

/// What a merge that succeeds must give: each side's changes, cell by cell.
fn merged(base: &Tensors, ours: &Tensors, theirs: &Tensors) -> Tensors {
    let mut result = ours.clone();
    for name in base.keys().chain(theirs.keys()) {
        match (base.get(name), ours.get(name), theirs.get(name)) {
            (base, ours, theirs) if base == theirs || ours == theirs => {}
            (base, ours, Some(theirs)) if base == ours => drop(result.insert(name.clone(), theirs.clone())),
            (base, ours, None) if base == ours => drop(result.remove(name)),
            (Some(base), Some(ours), Some(theirs)) => {
                let mut both = Model {
                    shape: if ours.shape == base.shape { &theirs.shape } else { &ours.shape }.clone(),
                    ..ours.clone()
                };
                for point in
                    base.cells.keys().chain(theirs.cells.keys()).filter(|point| base.get(point) != theirs.get(point))
                {
                    assert!(
                        [base.get(point), theirs.get(point)].contains(&ours.get(point)),
                        "a conflict went unnoticed"
                    );
                    both.set(point.clone(), theirs.get(point).to_vec());
                }
                result.insert(name.clone(), both);
            }
            _ => panic!("a conflict on {name} went unnoticed"),
        }
    }
    result
}

impl World {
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

    fn merge(&mut self, source: u64, branch: &str) {
        let tip = self.branches[branch];
        let base = *self.ancestors(tip).intersection(&self.ancestors(source)).max().unwrap();
        match self.lake.merge(source, branch, "") {
            Ok(Merged::UpToDate(_)) => assert_eq!(base, source),
            Ok(Merged::FastForward(_)) => assert_eq!(self.branches.insert(branch.to_owned(), source), Some(base)),
            Ok(joined) => {
                self.joins += 1;
                self.add(
                    branch,
                    joined.version().number,
                    Some(source),
                    merged(&self.versions[&base], &self.versions[&tip], &self.versions[&source]),
                );
            }
            Err(Error::Conflict(conflicts)) => assert!(!conflicts.is_empty() && base != source && base != tip),
            Err(error) => assert!(self.expired.contains(&base), "{error}"),
        }
    }

    fn step(&mut self, place: &Place) {
        let branch = self.random.choice(self.branches.keys()).cloned().unwrap_or("main".into());
        let some_version = self.random.choice(self.versions.keys()).copied().unwrap_or(0);
        match if some_version == 0 { 99 } else { self.random.u8(..40) } {
            0 | 1 if self.branches.len() < 3 => {
                let name = format!("branch{}", self.branches.len());
                self.branches.insert(name.clone(), self.lake.create_ref(RefKind::Branch, &name, &*branch).unwrap());
            }
            2 if self.tags.insert(some_version) => assert_eq!(
                self.lake.create_ref(RefKind::Tag, &format!("tag{some_version}"), some_version).unwrap(),
                some_version
            ),
            3..=7 => {
                let source = *self.random.choice(self.branches.values()).unwrap();
                self.merge(source, &branch);
            }
            8 => self.add(
                &branch,
                self.lake.restore(some_version, &branch, "").unwrap().number,
                None,
                self.versions[&some_version].clone(),
            ),
            9 | 10 => assert!(!compact(&self.lake).unwrap().incomplete),
            11 => self.expire(),
            12 => drop(vacuum(&self.lake).unwrap()),
            13 => self.lake = place.open(),
            _ => {
                let mut tensors = self.branches.get(&branch).map(|tip| self.versions[tip].clone()).unwrap_or_default();
                let mut tx = self.lake.begin_on(&branch).unwrap();
                (0..self.random.usize(1..4)).for_each(|_| change(&mut self.random, &mut tx, &mut tensors).unwrap());
                // Maintenance between a write and its commit.
                if some_version > 0 && self.random.u8(..10) == 0 {
                    self.expire();
                    compact(&self.lake).unwrap();
                }
                self.add(&branch, tx.commit("").unwrap().number, None, tensors);
            }
        }
    }

    fn expire(&mut self) {
        for version in expire(&self.lake, self.random.u64(1..12)).unwrap() {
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

/// Returns the longest chain and the number of true merges.
fn run(mut place: Place, seed: u64, steps: usize) -> (u64, usize) {
    eprintln!("seed {seed}");
    place.options.memory_budget = if seed.is_multiple_of(2) { 1 << 20 } else { 512 << 20 };
    let (versions, parents, branches, tags, expired) = Default::default();
    let mut world = World {
        random: Rng::with_seed(seed),
        lake: place.open(),
        versions,
        parents,
        branches,
        tags,
        expired,
        joins: 0,
    };
    (0..steps).for_each(|_| world.step(&place));
    let chain = world.check(&place.open(), true);
    assert_sound(&world.lake);
    compact(&world.lake).and_then(|_| vacuum(&world.lake)).unwrap();
    world.check(&place.open(), false);
    assert_sound(&world.lake);
    (chain, world.joins)
}

#[test]
fn every_kept_version_equals_the_model() {
    let seeds = std::env::var("NDLAKE_TEST_SEEDS").map_or(8, |count| count.parse().unwrap());
    let outcomes: Vec<(u64, usize)> = (0..seeds).map(|seed| run(Place::disk(), seed, 70)).collect();
    assert!(
        outcomes.iter().any(|outcome| outcome.0 >= 3) && outcomes.iter().any(|outcome| outcome.1 > 0),
        "deltas and merges were not exercised: {outcomes:?}"
    );
}

#[test]
fn every_kept_version_equals_the_model_on_s3() {
    for seed in 100..102 {
        Place::s3().map(|place| run(place, seed, 50));
    }
}
