//! Sparse tensors large enough to be sorted on disk and split into many rows.

use std::collections::BTreeMap;

use ndlake_core::{Cells, DType, Duplicates, Error, Lake, Layout, LayoutChoice, Selection, Source, WriteOptions};
use ndlake_tests::*;

type Counts = BTreeMap<Vec<u64>, i32>;

fn options(layout: LayoutChoice, shape: &[u64]) -> WriteOptions {
    let mut options = WriteOptions::default();
    (options.layout, options.shape) = (layout, Some(shape.to_vec()));
    options
}

fn cells<'a>(rank: usize, list: impl IntoIterator<Item = (&'a Vec<u64>, &'a i32)>) -> Cells {
    let mut cells = Cells::new(DType::Int32, rank);
    list.into_iter().for_each(|(point, value)| cells.push(point, &value.to_le_bytes()));
    cells
}

fn read(lake: &Lake, version: u64, selection: &str) -> Counts {
    let tensor = lake.at(version).unwrap().tensor("x").unwrap();
    let cells = tensor.read_cells(&Selection::parse(selection, tensor.shape()).unwrap()).unwrap();
    let counts: Counts =
        cells.iter().map(|(point, value)| (point.to_vec(), i32::from_le_bytes(value.try_into().unwrap()))).collect();
    assert_eq!(counts.len(), cells.len(), "a cell is listed twice");
    counts
}

#[test]
fn unsorted_cells_beyond_the_budget_are_sorted_summed_and_versioned() {
    // The three shapes need sort keys of up to 64, up to 128 and more bits.
    for (layout, shape) in [
        (LayoutChoice::Bsgs, [50, 90, 70]),
        (LayoutChoice::Csf, [50, 1 << 40, 70]),
        (LayoutChoice::Csf, [50, 1 << 62, 1 << 62]),
    ] {
        let mut place = TestLake::disk();
        let mut random = fastrand::Rng::with_seed(3);
        place.options.memory_budget = 4 << 20;
        let mut draw = |count| {
            (0..count).map(|_| (shape.map(|len| random.u64(..len)).to_vec(), random.i32(1..9))).collect::<Vec<_>>()
        };
        let lake = place.open();
        let given = draw(120_000);
        let mut model = Counts::new();
        given.iter().for_each(|(point, value)| *model.entry(point.clone()).or_default() += value);
        let mut tx = lake.begin().unwrap();
        tx.write("x", &cells(3, given.iter().map(|cell| (&cell.0, &cell.1))), &options(layout, &shape)).unwrap();
        assert_eq!(tx.duplicates_found() as usize, given.len() - model.len());
        tx.commit("").unwrap();
        let mut versions = vec![model.clone()];

        let mut changes: Counts = draw(100).into_iter().collect();
        changes.extend(model.keys().step_by(1000).map(|point| (point.clone(), 0)));
        commit(&lake, |tx| tx.set_cells("x", &cells(3, &changes)));
        model.extend(changes);
        model.retain(|_, value| *value != 0);
        versions.push(model.clone());

        model.retain(|point, _| !(5..30).contains(&point[0]));
        model.extend(draw(90_000).into_iter().filter(|cell| cell.0[0] > 35));
        commit(&lake, |tx| tx.write("x", &cells(3, &model), &options(LayoutChoice::Auto, &shape)));
        versions.push(model);

        for _ in 0..2 {
            let lake = place.open();
            for (version, model) in (1..).zip(&versions) {
                assert!(read(&lake, version, "") == *model, "{layout:?} at version {version}");
                let row: Counts = model
                    .iter()
                    .filter(|cell| cell.0[0] == 40)
                    .map(|(point, &value)| (point[1..].to_vec(), value))
                    .collect();
                let before = lake.stats().chunks_read;
                assert!(read(&lake, version, "40") == row && lake.stats().chunks_read - before <= 2);
            }
            let changed = versions[1]
                .iter()
                .chain(&versions[2])
                .filter(|(point, _)| versions[1].get(*point) != versions[2].get(*point));
            let diff = lake.at(2).unwrap().diff(&lake.at(3).unwrap(), None).unwrap();
            assert_eq!(diff[0].cells_changed, Some(changed.collect::<BTreeMap<_, _>>().len() as u64));
            assert!(lake.stats().max_chain > 0 && lake.at(1).unwrap().tensor("x").unwrap().chunk_count() > 4);
            compact(&lake).unwrap();
        }
        assert_sound(&lake);
    }
}

#[test]
fn nothing_multiplies_the_extents() {
    let shape = [1 << 35, 1 << 36];
    let two = Counts::from([(vec![3, 4], 1), (vec![(1 << 35) - 1, (1 << 36) - 1], 2)]);
    for layout in [LayoutChoice::Auto, LayoutChoice::Bsgs, LayoutChoice::Csf] {
        let place = TestLake::disk();
        let lake = place.open();
        commit(&lake, |tx| tx.write("x", &cells(2, &two), &options(layout, &shape)));
        commit(&lake, |tx| tx.resize("x", &[1 << 34, 1 << 62]));
        compact(&lake).unwrap();
        assert_eq!(read(&lake, 1, ""), two);
        assert_eq!(read(&lake, 1, "::-1, -1"), Counts::from([(vec![0], 2)]));
        assert_eq!(read(&lake, 2, "").len(), 1);
        let tensor = lake.at(1).unwrap().tensor("x").unwrap();
        for selection in ["", "0"] {
            assert!(
                matches!(tensor.read(&Selection::parse(selection, &shape).unwrap()), Err(Error::Limit(hint)) if hint.contains("sparse"))
            );
        }
    }
}

#[test]
fn duplicates_follow_the_rule() {
    let place = TestLake::disk();
    let point = vec![1];
    let lake = place.open();
    let write = |rule, values: &[i32]| {
        let mut tx = lake.begin()?;
        tx.on_duplicates(rule);
        tx.write("x", &cells(1, values.iter().map(|value| (&point, value))), &WriteOptions::default())?;
        Ok::<_, Error>(read(&lake, tx.commit("")?.number, "").into_values().collect::<Vec<_>>())
    };
    assert_eq!(write(Duplicates::Sum, &[1, 2, 4]).unwrap(), [7]);
    assert_eq!(write(Duplicates::Sum, &[2, -2]).unwrap(), [0; 0]);
    assert_eq!(write(Duplicates::Last, &[1, 4, 2]).unwrap(), [2]);
    assert!(write(Duplicates::Error, &[1, 1]).unwrap_err().to_string().contains("[1]"));
    assert!(write(Duplicates::Sum, &[i32::MAX, 1]).unwrap_err().to_string().contains("does not fit int32"));
}

#[test]
fn auto_goes_by_the_cells_and_says_why() {
    let place = TestLake::disk();
    let lake = place.open();
    let layout_of = |name: &str, value: &dyn Fn(usize) -> f32| {
        commit(&lake, |tx| tx.write(name, &floats(&[1000, 1000], (0..1_000_000).map(value)), &WriteOptions::default()));
        let spec = lake.head().unwrap().tensor(name).unwrap().spec().clone();
        assert!(spec.layout_reason.is_some());
        spec.layout
    };
    assert!(layout_of("scattered", &|at| f32::from(at % 397 == 0)).is_sparse());
    assert!(matches!(layout_of("scattered", &|at| at as f32), Layout::Ftsf(_)));
    assert!(matches!(layout_of("zeros", &|_| 0.0), Layout::Ftsf(_)));
    assert!(matches!(layout_of("begun", &|at| f32::from(at < 5000)), Layout::Ftsf(_)));
}

#[test]
fn writers_that_split_a_range_differently_conflict() {
    let place = TestLake::disk();
    let lake = place.open();
    let run = |range: std::ops::Range<u64>| range.map(|at| (vec![at], 1)).collect::<Counts>();
    commit(&lake, |tx| tx.write("x", &cells(1, &run(0..16_384)), &options(LayoutChoice::Csf, &[1 << 20])));
    let mut splitter = lake.begin().unwrap();
    let mut other = lake.begin().unwrap();
    // The first piece is as before, so only the ranges' bounds show the clash.
    splitter.set_cells("x", &cells(1, &run(16_384..60_000))).unwrap();
    other.set_cells("x", &cells(1, &run(70_000..70_001))).unwrap();
    splitter.commit("").unwrap();
    assert!(matches!(other.commit(""), Err(Error::Conflict(_))));
}

#[test]
fn the_cells_of_a_slice_keep_their_fill_value() {
    let place = TestLake::disk();
    let mut gaps = WriteOptions::default();
    gaps.fill = Some(9f32.to_le_bytes().to_vec());
    let lake = place.open();
    commit(&lake, |tx| tx.write("x", &floats(&[2], [9.0, 0.0]), &gaps));
    let slice = lake.head().unwrap().tensor("x").unwrap().slice(Selection::all(&[2])).unwrap();
    commit(&lake, |tx| {
        tx.create("zeros", DType::Float32, &[2], &WriteOptions::default())?;
        assert!(matches!(tx.append("zeros", 0, Source::Sparse(&slice)), Err(Error::Mismatch(_))));
        tx.write("y", Source::Sparse(&slice), &WriteOptions::default())
    });
    assert_eq!(read_floats(&lake, "main", "y", ""), [9.0, 0.0]);
}

#[test]
fn sorted_cells_reach_any_layout_and_one_out_of_order_is_noticed() {
    let shape = [40, 90, 70];
    let mut random = fastrand::Rng::with_seed(5);
    let model: Counts = (0..100_000).map(|_| (shape.map(|len| random.u64(..len)).to_vec(), random.i32(1..9))).collect();
    for (layout, chunks, axis_order) in [
        (LayoutChoice::Bsgs, None, None),
        (LayoutChoice::Bsgs, Some(vec![8, 30, 70]), None),
        (LayoutChoice::Ftsf, Some(vec![1, 32, 70]), None),
        (LayoutChoice::Csf, None, None),
        (LayoutChoice::Csf, None, Some(vec![2, 0, 1])),
    ] {
        let mut place = TestLake::disk();
        let mut options = options(layout, &shape);
        (place.options.memory_budget, options.chunks, options.axis_order) = (16 << 20, chunks, axis_order);
        let lake = place.open();
        let mut list = model.iter().collect::<Vec<_>>();
        assert!(read(&lake, commit(&lake, |tx| tx.write("x", &cells(3, list.clone()), &options)), "") == model);
        // Across the boundary of two parts that are checked apart.
        list.swap(8191, 8192);
        assert!(read(&lake, commit(&lake, |tx| tx.write("x", &cells(3, list), &options)), "") == model);
        assert_sound(&lake);
    }
}
