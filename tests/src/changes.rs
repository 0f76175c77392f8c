//! Random changes to a transaction and to its model, and what two sets of them must add up to.

use std::collections::BTreeMap;

use fastrand::Rng;
use ndlake_core::{Array, Cells, Error, Selection, Transaction, WriteOptions};

use crate::model::{Model, dtypes, points, random_shape, ranges};

pub type Tensors = BTreeMap<String, Model>;

/// Makes one random change to both the transaction and the model.
pub fn change(random: &mut Rng, tx: &mut Transaction, tensors: &mut Tensors) -> ndlake_core::Result<()> {
    let name = ["a", "g/b", "g/c"][random.usize(..3)];
    let choice = random.u8(..27);
    let Some(model) = tensors.get_mut(name).filter(|_| choice > 0) else {
        let dtype = random.choice(dtypes()).unwrap();
        let shape = random_shape(random);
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
    let rank = model.shape.len();
    let all = points(&ranges(&model.shape));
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
            let axis = random.usize(..rank);
            let mut shape = model.shape.clone();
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
            let copy = model.clone();
            let to = ["a", "g/c"][random.usize(..2)];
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
        24..=26 if rank > 0 && !all.is_empty() => {
            let axis = random.usize(..rank);
            let len = model.shape[axis];
            // Whole chunks at the start are dropped in a way of their own.
            let unit = tx.spec(name)?.layout.chunks().filter(|_| choice > 24).map_or(1, |chunks| chunks[axis]);
            let first = unit * random.u64(..=(len - 1) / unit).min(2);
            let end = if random.bool() { len } else { random.u64(first + 1..=len) };
            model.keep(axis, first..end);
            tx.keep_steps(name, axis, std::slice::from_ref(&(first..end)))
        }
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
pub fn merged(base: &Tensors, ours: &Tensors, theirs: &Tensors) -> Tensors {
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
