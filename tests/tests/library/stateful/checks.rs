//! Compares the lake with the model.

use std::collections::{BTreeMap, BTreeSet};

use ndlake_core::{Error, Lake, Selection, Tensor};
use ndlake_tests::sql::{Sql, sorted};

use super::World;

impl World<'_> {
    /// A new handle sees exactly the versions and refs that were acknowledged.
    pub(super) fn check_history(&self) {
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

    /// Returns the longest chain that it met.
    pub(super) fn check(&mut self, lake: &Lake, with_sql: bool) -> u64 {
        let sql = with_sql.then(|| Sql::new(lake));
        for (&number, tensors) in &self.versions {
            let found = lake.at(number).unwrap().tensors().unwrap();
            assert!(found.iter().map(Tensor::name).eq(tensors.keys()), "version {number}");
            for (tensor, model) in found.iter().zip(tensors.values()) {
                if self.thinned.contains(&(number, tensor.name().to_owned())) {
                    let read = tensor.read_cells(&Selection::all(&model.shape));
                    assert!(matches!(read, Err(Error::ExpiredTensor { .. })));
                    continue;
                }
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
        let whole = self.versions.iter().filter(|(version, _)| !self.is_thinned(**version));
        for (old, new) in whole.clone().zip(whole.skip(1)) {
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
