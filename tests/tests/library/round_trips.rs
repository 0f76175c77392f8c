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
                trips[0] <= 9 && trips.iter().all(|&trips| trips <= 12),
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
        let small_commits = [1.0, 2.0, 3.0].map(|value| {
            let counted = cost(&copy, || assert!(change(value) > target));
            lake.settle();
            counted
        });
        let small_commit = *small_commits.iter().min().unwrap();
        assert!(small_commit.1 <= 5, "{small_commits:?}");
        warm.push(small_commit);
    }
    assert_eq!(warm[0], warm[1]);
}
