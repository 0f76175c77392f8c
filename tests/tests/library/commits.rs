//! Writers beside each other.

use ndlake_core::{DType, Error, WriteOptions};
use ndlake_tests::store::{Record, TestStore};
use ndlake_tests::*;

#[test]
fn thirty_two_writers_on_disjoint_chunks_upload_once() {
    for place in TestLake::all() {
        commit(&place.open(), |tx| tx.create("x", DType::Float32, &[32, 100], &chunked(&[1, 100])));
        let start = &std::sync::Barrier::new(32);
        let place = &place;
        std::thread::scope(|scope| {
            for row in 0..32 {
                scope.spawn(move || {
                    let mut tx = place.open().begin().unwrap();
                    tx.write_at("x", &[row, 0], &floats(&[1, 100], noise(row, 100))).unwrap();
                    start.wait();
                    tx.commit("").unwrap()
                });
            }
        });
        let lake = place.open();
        assert!(read_floats(&lake, 33, "x", "") == (0..32).flat_map(|row| noise(row, 100)).collect::<Vec<_>>());
        let stored =
            ndlake_core::Files::open(&place.location, &place.options).unwrap().list("kind=ftsf").unwrap().files;
        assert_eq!((stored.len(), lake.usage().unwrap().data_files), (32, 32));
        assert!(lake.versions().unwrap().is_sorted_by(|a, b| a.time < b.time));
    }
}

#[test]
fn a_lost_race_redoes_only_metadata() {
    let store = TestStore::default();
    let place = store.place();
    let mut loser = place.open().begin().unwrap();
    commit(&place.open(), |tx| tx.write("a", &floats(&[1], [1.0]), &WriteOptions::default()));
    let (version, record) = store.observe(Record::default(), || {
        loser.write("b", &floats(&[1], [2.0]), &WriteOptions::default()).and_then(|()| loser.commit(""))
    });
    let puts = |folder| record.puts.iter().filter(|path| path.starts_with(folder)).count();
    assert_eq!((version.unwrap().number, puts("kind=ftsf"), puts("kind=meta")), (2, 1, 2));
    assert_eq!(place.open().head().unwrap().tensors().unwrap().len(), 2, "both tried to create the lake");
}

#[test]
fn the_same_chunk_or_two_appends_conflict() {
    for place in TestLake::all() {
        let lake = place.open();
        let one = floats(&[1], [5.0]);
        commit(&lake, |tx| tx.write("x", &floats(&[8], [1.0; 8]), &chunked(&[4])));
        let [mut first, mut same, mut append, mut late_append, mut shrink] =
            [(); 5].map(|()| place.open().begin().unwrap());
        first.write_at("x", &[4], &one).and(same.write_at("x", &[7], &one)).and(shrink.resize("x", &[4])).unwrap();
        append.append("x", 0, &one).and(late_append.append("x", 0, &one)).unwrap();
        first.commit("").and(append.commit("")).unwrap();
        let Err(Error::Conflict(conflicts)) = same.commit("") else { panic!("no conflict") };
        assert_eq!(
            (&*conflicts[0].tensor, conflicts[0].region.as_ref().unwrap().to_string()),
            ("x", "[4:8]".to_owned())
        );
        assert!(
            matches!(late_append.commit(""), Err(Error::Conflict(_)))
                && matches!(shrink.commit(""), Err(Error::Conflict(_)))
        );
        assert_eq!(read_floats(&place.open(), "main", "x", "3:"), [1.0, 5.0, 1.0, 1.0, 1.0, 5.0]);
        assert_eq!(vacuum(&lake).unwrap().files_deleted, 0, "the losers cleaned up");
    }
}

#[test]
fn an_idempotency_key_makes_a_rerun_a_no_op() {
    for place in TestLake::all() {
        let lake = place.open();
        commit(&lake, |tx| tx.write("x", &floats(&[1], [1.0]), &WriteOptions::default()));
        let job = || {
            let mut tx = place.open().begin().unwrap();
            let known = tx.set_idempotency_key("day-2").unwrap();
            tx.append("x", 0, &floats(&[1], [2.0])).unwrap();
            (known, tx)
        };
        let first = job();
        let racing = job();
        assert_eq!([first, racing].map(|(known, tx)| (known, tx.commit("").unwrap().number)), [(None, 2); 2]);
        (0..12).for_each(|_| assert!(commit(&lake, |_| Ok(())) > 2));
        expire(&lake, 1).and_then(|_| compact(&lake)).and_then(|_| vacuum(&lake)).unwrap();
        let (known, tx) = job();
        assert_eq!((known, tx.commit("").unwrap().number), (Some(2), 2));
        assert_eq!(read_floats(&place.open(), "main", "x", ""), [1.0, 2.0]);
    }
}

#[test]
fn log_entries_stay_small_and_large_files_go_up_in_parts() {
    for place in TestLake::all() {
        let cells = noise(1, 5 << 20);
        commit(&place.open(), |tx| tx.write("x", &floats(&[5 << 20], cells.clone()), &WriteOptions::default()));
        assert!(read_floats(&place.open(), 1, "x", "") == cells);
        let log = ndlake_core::Files::open(&place.location, &place.options).unwrap().list("_delta_log").unwrap().files;
        assert!(log.len() == 1 && log[0].1.size < 16_000, "{log:?}");
    }
}

#[test]
fn a_store_that_ignores_conditions_is_refused() {
    let store = TestStore::default();
    let (result, record) = store
        .observe(Record { ignores_conditions: true, ..Record::default() }, || store.place().open().begin()?.commit(""));
    assert!(matches!(result, Err(Error::Unsupported(text)) if text.contains("conditional PUT")));
    assert!(!record.puts.iter().any(|path| path.starts_with("_delta_log")));
}

#[test]
fn clearing_conflicts_with_a_new_chunk_inside_the_region_only() {
    for (index, lands) in [(":", false), (":2", true)] {
        let place = TestLake::disk();
        let lake = place.open();
        commit(&lake, |tx| tx.write("x", &floats(&[4], [1.0, 1.0, 0.0, 0.0]), &chunked(&[2])));
        let mut clearing = lake.begin().unwrap();
        clearing.clear("x", &ndlake_core::Selection::parse(index, &[4]).unwrap()).unwrap();
        commit(&lake, |tx| tx.write_at("x", &[3], &floats(&[1], [5.0])));
        assert_eq!(clearing.commit("").is_ok(), lands);
    }
}
