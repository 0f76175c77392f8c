//! Chains, time travel, refs and merges.

use ndlake_core::{At, CompactOptions, Error, Lake, RefKind, WriteOptions};
use ndlake_tests::*;

/// A one-chunk tensor with versions that each change 1% of it.
pub fn evolving(lake: &Lake, count: usize, versions: usize) -> Vec<Vec<f32>> {
    let mut cells = noise(0, count);
    let mut random = fastrand::Rng::with_seed(5);
    let next = |version| {
        (0..if version == 0 { 0 } else { count / 100 }).for_each(|_| cells[random.usize(..count)] = random.f32());
        commit(lake, |tx| tx.write("x", &floats(&[count as u64], cells.clone()), &WriteOptions::default()));
        cells.clone()
    };
    (0..versions).map(next).collect()
}

/// Checks one version, and returns its deltas and payload bytes.
fn cost(place: &TestLake, version: usize, states: &[Vec<f32>]) -> (u64, u64) {
    let lake = place.open();
    assert!(read_floats(&lake, version as u64, "x", "") == states[version - 1], "version {version}");
    (lake.stats().max_chain, lake.stats().payload_bytes)
}

#[test]
fn chains_stay_bounded_over_200_versions() {
    let place = TestLake::disk();
    let apart = TestLake::disk();
    let lake = place.open();
    let other = apart.open();
    let states = evolving(&lake, 20_000, 201);
    let whole = |state: &Vec<f32>| {
        let name = other.versions().map_or(0, |all| all.len()).to_string();
        commit(&other, |tx| tx.write(&name, &floats(&[20_000], state.clone()), &WriteOptions::default()));
        other.head().unwrap().tensor(&name).unwrap().usage().unwrap().stored_bytes
    };
    let wholes: Vec<u64> = states.iter().map(whole).collect();
    let check = |most| {
        let costs: Vec<(u64, u64)> = (1..=201).map(|version| cost(&place, version, &states)).collect();
        assert!(costs.iter().zip(&wholes).all(|(cost, whole)| cost.0 <= most && cost.1 <= 2 * whole), "{costs:?}");
        costs
    };
    assert!(
        check(16).iter().any(|cost| cost.0 >= 5) && lake.usage().unwrap().data_bytes < wholes.iter().sum::<u64>() / 5
    );
    lake.create_ref(RefKind::Tag, "early", 180).unwrap();
    compact(&lake).unwrap();
    let costs = check(16);
    assert_eq!((costs[200].0, costs[179].0), (0, 1), "the head is whole, and a tag links to it");
    let mut options = CompactOptions::default();
    options.link = Some(vec![At::Version(190)]);
    lake.compact(&options).unwrap();
    assert!(costs[189].0 > 1 && cost(&place, 190, &states).0 == 1);
}

#[test]
fn time_travel_follows_the_branch() {
    let place = TestLake::disk();
    let lake = place.open();
    evolving(&lake, 100, 2);
    lake.create_ref(RefKind::Branch, "side", 1).unwrap();
    lake.begin_on("side").unwrap().commit("three").unwrap();
    let versions = lake.versions().unwrap();
    let at = |line: &str, version: usize, micros| {
        lake.at(At::Time(versions[version - 1].time + chrono::TimeDelta::microseconds(micros), Box::new(line.into())))
            .map(|found| found.version().number)
    };
    assert_eq!(
        [at("main", 2, 0), at("main", 2, -1), at("main", 3, 9), at("side", 2, 0), at("side", 3, 0)].map(Result::unwrap),
        [2, 1, 2, 1, 3]
    );
    assert!(at("main", 1, -1).unwrap_err().to_string().contains("before the first version"));
    lake.delete_ref(RefKind::Branch, "side").unwrap();
    commit(&lake, |_| Ok(()));
    lake.create_ref(RefKind::Tag, "first", 1).unwrap();
    assert_eq!(expire(&lake, 1).unwrap(), [2, 3]);
    assert!(matches!(at("main", 2, 0), Err(Error::Expired(2))), "never the older survivor");
}

#[test]
fn diff_reads_only_changed_chunks() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| tx.write("x", &floats(&[1000], [1.0; 1000]), &chunked(&[5])).and(tx.copy("x", "gone")));
    commit(&lake, |tx| tx.write_at("x", &[501], &floats(&[2], [4.0, -9.0])).and(tx.remove("gone")));
    let lake = place.open();
    let diffs = lake.at(1).unwrap().diff(&lake.at(2).unwrap(), None).unwrap();
    let summary: Vec<_> = diffs
        .iter()
        .map(|diff| (&*diff.name, diff.new.is_some(), diff.cells_changed, diff.largest_difference))
        .collect();
    assert_eq!(summary, [("gone", false, None, None), ("x", true, Some(2), Some(10.0))]);
    assert_eq!(lake.stats().chunks_read, 2);
}

#[test]
fn a_commit_rewrites_few_pages_of_a_large_lake() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| {
        (0..2000).try_for_each(|index| {
            tx.write(&format!("t/{index}"), &floats(&[1], [index as f32 + 1.0]), &WriteOptions::default())
        })?;
        tx.write("x", &floats(&[20_000], noise(1, 20_000)), &chunked(&[1]))
    });
    let lake = place.open();
    commit(&lake, |tx| tx.write_at("x", &[777], &floats(&[1], [9.0])));
    assert!(lake.stats().bytes_written < 40_000, "{:?}", lake.stats());
    assert_eq!((read_floats(&lake, 2, "x", "777"), read_floats(&lake, 2, "t/1234", "")), (vec![9.0], vec![1235.0]));
    assert_sound(&lake);
}
