//! What reads and commits cost in requests and in sequential round trips.

use std::time::Duration;

use ndlake_core::Lake;
use ndlake_tests::store::{Record, TestStore};
use ndlake_tests::*;

/// Long enough for parallel calls to overlap, unless the machine is busy.
fn slowly() -> Record {
    Record { latency: Duration::from_millis(80), ..Record::default() }
}

/// Asserts that `measure` takes at most `bound` round trips. A thread that starts late makes parallel calls look
/// sequential, and nothing makes sequential ones look parallel, so the least of several tries is the truth.
fn assert_round_trips(bound: u64, about: &str, mut measure: impl FnMut() -> u64) {
    let mut tries = Vec::new();
    while tries.last().is_none_or(|&trips| trips > bound) {
        assert!(tries.len() < 6, "{about}: {tries:?} round trips, and at most {bound} are allowed");
        tries.push(measure());
    }
}

/// The round trips of opening the lake and then doing `work`.
fn cold(store: &TestStore, work: impl FnOnce(&Lake)) -> u64 {
    let store = store.watched_anew();
    store.observe(slowly(), || work(&store.place().open())).1.round_trips
}

/// Changes one cell. Waiting for the housekeeping makes the log the same in every run.
fn change_cell(lake: &Lake, row: u64, column: u64, value: f32) -> u64 {
    let version = commit(lake, |tx| tx.write_at("x", &[row, column], &floats(&[1, 1], [value])));
    lake.settle();
    version
}

/// The requests and the round trips of a small commit on a warm handle, with no checkpoint due.
fn small_commit(store: &TestStore) -> (u64, u64) {
    let copy = store.fork();
    let lake = copy.place().open();
    let mut value = 1.0;
    while !copy.record.lock().unwrap().puts.iter().any(|path| path.ends_with(".checkpoint.parquet")) {
        value += 1.0;
        change_cell(&lake, 500, 0, value);
    }
    change_cell(&lake, 501, 0, 1.0);
    // The hint is written in the background: it is a request, and no round trip that the commit waits for.
    let (trips, record) = copy.observe(slowly(), || {
        commit(&lake, |tx| tx.write_at("x", &[502, 0], &floats(&[1, 1], [1.0])));
        let trips = copy.record.lock().unwrap().round_trips;
        lake.settle();
        trips
    });
    (record.calls, trips)
}

#[test]
fn round_trips_do_not_grow_with_history() {
    let store = TestStore::default();
    let cells = noise(1, 1024 * 256);
    let writer = store.place().open();
    let mut random = fastrand::Rng::with_seed(1);
    commit(&writer, |tx| tx.write("x", &floats(&[1024, 256], cells.clone()), &chunked(&[1, 256])));
    writer.settle();
    let mut requests = Vec::new();
    for target in [10, 2000, 2003] {
        while change_cell(&writer, random.u64(..4), random.u64(..256), random.f32()) < target {}
        if target == 2003 {
            compact(&writer).unwrap();
            writer.settle();
        }
        for row in ["1", "700"] {
            for (version, bound) in [(target, 4), (target / 2, 12), (target / 3, 12), (1, 12)] {
                let about = format!("row {row} at version {version} of {target}");
                assert_round_trips(bound, &about, || cold(&store, |lake| drop(read_floats(lake, version, "x", row))));
            }
        }

        // The latency lets the reads that the hint has started arrive before the record begins.
        let watched = store.watched_anew();
        let (lake, _) = watched.observe(slowly(), || {
            let lake = watched.place().open();
            read_floats(&lake, target, "x", "700");
            lake
        });
        let (found, further) = watched.observe(Record::default(), || read_floats(&lake, target, "x", "900"));
        assert_eq!((&found[..], further.calls), (&cells[900 * 256..][..256], 1));

        assert_round_trips(5, "a small commit", || small_commit(&store).1);
        requests.push(small_commit(&store).0);
    }
    assert_eq!(requests, [requests[0]; 3]);
}

#[test]
fn a_cold_read_among_thousands_of_tensors_takes_four_round_trips_and_is_never_stale() {
    let store = TestStore::default();
    let place = store.place();
    let writer = store.place().open();
    let write = |names: std::ops::Range<u32>, value: f32| {
        let version = commit(&writer, |tx| {
            names.clone().try_for_each(|name| tx.write(&format!("t{name}"), &floats(&[2], [value; 2]), &chunked(&[2])))
        });
        writer.settle();
        version
    };
    let cold = |version, name: &str, value: f32| {
        let read = |lake: &Lake| assert_eq!(read_floats(lake, version, name, "0"), [value]);
        assert_round_trips(4, &format!("{name} at version {version}"), || cold(&store, read));
    };
    cold(write(0..3000, 1.0), "t1500", 1.0);
    for name in 0..25 {
        let version = write(100 * name..100 * name + 1, 2.0);
        if name % 6 == 0 {
            [("t0", 2.0), ("t2999", 1.0)].into_iter().for_each(|(name, value)| cold(version, name, value));
        }
    }
    let saved = ["_ndlake/head", "_ndlake/pages"].map(|path| (path, store.get(path)));
    let newest = (3..15u8).map(|value| write(7..8, value.into())).max().unwrap();
    let expected = read_floats(&writer, newest, "t7", "0");
    for is_garbled in [false, true] {
        saved.iter().for_each(|(path, bytes)| store.put(path, &bytes[usize::from(is_garbled) * bytes.len() / 2..]));
        let lake = place.open();
        assert_eq!(lake.head().unwrap().version().number, newest);
        assert_eq!(read_floats(&lake, newest, "t7", "0"), expected);
    }
}
