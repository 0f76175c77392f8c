//! What reads and commits cost in requests and in sequential round trips.

use std::time::Duration;

use ndlake_tests::store::{Record, TestStore};
use ndlake_tests::*;

/// The requests and round trips of `work`. The latency only has to let parallel calls overlap.
fn cost(store: &TestStore, work: impl FnOnce()) -> (u64, u64) {
    let ((), record) = store.observe(Record { latency: Duration::from_millis(80), ..Record::default() }, work);
    (record.calls, record.round_trips)
}

#[test]
fn round_trips_do_not_grow_with_history() {
    let store = TestStore::default();
    let (place, cells) = (store.place(), noise(1, 1024 * 256));
    let (writer, mut random) = (place.open(), fastrand::Rng::with_seed(1));
    commit(&writer, |tx| tx.write("x", &floats(&[1024, 256], cells.clone()), &chunked(&[1, 256])));
    let mut warm = Vec::new();
    for target in [10, 2000, 2003] {
        while commit(&writer, |tx| {
            tx.write_at("x", &[random.u64(..4), random.u64(..256)], &floats(&[1, 1], [random.f32()]))
        }) < target
        {}
        writer.settle();
        if target == 2003 {
            compact(&writer).unwrap();
        }
        let cold = |version: u64, row: &str| cost(&store, || drop(read_floats(&place.open(), version, "x", row))).1;
        for row in ["1", "700"] {
            let trips = [target, target / 2, target / 3, 1].map(|version| cold(version, row));
            assert!(
                trips[0] <= 4 && trips.iter().all(|&trips| trips <= 12),
                "{trips:?} for row {row} of {target} versions"
            );
        }
        let lake = place.open();
        read_floats(&lake, target, "x", "700");
        let further = cost(&store, || assert_eq!(read_floats(&lake, target, "x", "900"), cells[900 * 256..][..256]));
        assert_eq!(further, (1, 1));

        // The first commit warms the handle, and one of the others may start the housekeeping.
        let copy = store.fork();
        let lake = copy.place().open();
        let change = |value| commit(&lake, |tx| tx.write_at("x", &[500, 0], &floats(&[1, 1], [value])));
        // The hint is written in the background: it is a request, and no round trip that the commit waits for.
        let small_commits = [1.0, 2.0, 3.0].map(|value| {
            let mut trips = 0;
            let (calls, _) = cost(&copy, || {
                assert!(change(value) > target);
                trips = copy.record.lock().unwrap().round_trips;
                lake.settle();
            });
            (calls, trips)
        });
        let small_commit = small_commits.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.min(b.1))).unwrap();
        assert!(small_commit.1 <= 5, "{small_commits:?}");
        warm.push(small_commit);
    }
    assert_eq!(warm[0], warm[1]);
}

#[test]
fn a_cold_read_among_thousands_of_tensors_takes_four_round_trips_and_is_never_stale() {
    let store = TestStore::default();
    let (place, writer) = (store.place(), store.place().open());
    let write = |names: std::ops::Range<u32>, value: f32| {
        let version = commit(&writer, |tx| {
            names.clone().try_for_each(|name| tx.write(&format!("t{name}"), &floats(&[2], [value; 2]), &chunked(&[2])))
        });
        writer.settle();
        version
    };
    let cold = |version, name: &str, value: f32| {
        let trips = cost(&store, || assert_eq!(read_floats(&place.open(), version, name, "0"), [value])).1;
        assert!(trips <= 4, "{trips} for {name} at version {version}");
    };
    cold(write(0..3000, 1.0), "t1500", 1.0);
    for name in 0..25 {
        let version = write(100 * name..100 * name + 1, 2.0);
        if name % 6 == 0 {
            [("t0", 2.0), ("t2999", 1.0)].into_iter().for_each(|(name, value)| cold(version, name, value));
        }
    }
    let saved = ["_ndlake/head", "_ndlake/pages"].map(|path| (path, store.get(path)));
    let newest = (0..12).map(|_| write(7..8, fastrand::f32() + 3.0)).max().unwrap();
    let expected = read_floats(&writer, newest, "t7", "0");
    for is_garbled in [false, true] {
        saved.iter().for_each(|(path, bytes)| store.put(path, &bytes[usize::from(is_garbled) * bytes.len() / 2..]));
        let lake = place.open();
        assert_eq!(lake.head().unwrap().version().number, newest);
        assert_eq!(read_floats(&lake, newest, "t7", "0"), expected);
    }
}
