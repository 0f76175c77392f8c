//! Handles and transactions that outlive their lake.

use ndlake_core::{Error, Lake, RefKind, Transaction};
use ndlake_tests::store::{Record, TestStore};
use ndlake_tests::*;

/// Makes `count` versions of `x`, with values from `first` on.
fn grow(lake: &Lake, first: u16, count: u16) {
    for value in first..first + count {
        commit(lake, |tx| tx.write("x", &floats(&[1], [value.into()]), &Default::default()));
        lake.settle();
    }
}

fn lake_of(first: u16, count: u16) -> TestStore {
    let store = TestStore::default();
    grow(&store.place().open(), first, count);
    store
}

fn writing_y(lake: &Lake) -> Transaction {
    let mut tx = lake.begin().unwrap();
    tx.write("y", &floats(&[1], [-1.0]), &Default::default()).unwrap();
    tx
}

fn log_of(store: &TestStore) -> Vec<(String, Vec<u8>)> {
    let place = store.place();
    let listing = ndlake_core::Files::open(&place.location, &place.options).unwrap().list("_delta_log").unwrap();
    listing.files.into_iter().map(|(path, _)| (path.clone(), store.get(&path))).collect()
}

/// Nothing that `lake` or `tx` does may reach the lake that takes the place of theirs.
fn assert_shut_out(store: &TestStore, lake: &Lake, tx: Transaction, successor: &TestStore) {
    store.replace_by(successor);
    let refusals = [
        tx.commit("").map(drop),
        lake.refresh(),
        lake.begin().map(drop),
        lake.create_ref(RefKind::Tag, "tag", 1).map(drop),
        lake.restore(1, "main", "").map(drop),
        compact(lake).map(drop),
        expire(lake, 1).map(drop),
        vacuum(lake).map(drop),
    ];
    for refusal in refusals {
        assert!(refusal.as_ref().is_err_and(|error| error.to_string().contains("open it again")), "{refusal:?}");
    }
    lake.settle();
    assert!(log_of(store) == log_of(successor));
    assert_sound(&store.place().open());
}

#[test]
fn a_lake_made_anew_takes_no_commit_of_the_old_one() {
    // Shorter, as long and longer; with and without checkpoints; with its log whole or cleaned up.
    for (old, new) in [(3, 1), (3, 3), (3, 5), (3, 30), (10, 10), (11, 11), (12, 10), (30, 3)] {
        for is_cleaned in [false, true] {
            let store = lake_of(0, old);
            let successor = lake_of(100, new);
            if is_cleaned {
                vacuum(&successor.place().open()).unwrap();
            }
            let lake = store.place().open();
            assert_shut_out(&store, &lake, writing_y(&lake), &successor);
        }
    }
}

#[test]
fn a_backup_that_was_put_back_takes_no_commit_of_the_lost_history() {
    for (later, is_cleaned) in [(0, false), (1, false), (2, false), (3, false), (29, false), (29, true)] {
        let store = lake_of(0, 2);
        let backup = store.fork();
        let lake = store.place().open();
        grow(&lake, 2, 2);
        grow(&backup.place().open(), 100, later);
        if is_cleaned {
            assert!(vacuum(&backup.place().open()).unwrap().log_files_deleted > 5);
        }
        assert_shut_out(&store, &lake, writing_y(&lake), &backup);
    }
}

#[test]
fn a_commit_names_no_file_that_went_with_the_old_folder() {
    let store = lake_of(0, 2);
    let backup = store.fork();
    let lake = store.place().open();
    let receipt = writing_y(&lake).stage().unwrap();
    store.replace_by(&backup);
    let mut tx = lake.begin().unwrap();
    assert!(matches!(tx.absorb(receipt).and_then(|()| tx.commit("")), Err(Error::Stale(_))));
    // The history is the one that the handle knows, so the work can be done again.
    assert_eq!(writing_y(&lake).commit("").unwrap().number, 3);
    assert_sound(&store.place().open());
}

#[test]
fn a_log_file_that_lands_just_after_the_lake_was_replaced_is_taken_back() {
    for (ending, versions) in [(".json", 3), (".checkpoint.parquet", 9)] {
        let store = lake_of(0, versions);
        let successor = lake_of(100, 2);
        let lake = store.place().open();
        let conditions = Record { replacement: Some((ending, successor.inner.clone())), ..Record::default() };
        let (committed, record) = store.observe(conditions, || {
            let committed = writing_y(&lake).commit("");
            lake.settle();
            committed
        });
        assert!(record.replacement.is_none());
        assert_eq!(committed.is_ok(), ending != ".json", "{committed:?}");
        assert!(log_of(&store) == log_of(&successor));
    }
}

#[test]
fn a_tensor_of_a_replaced_lake_cannot_be_copied_into_its_successor() {
    let store = lake_of(0, 1);
    let backup = store.fork();
    let old = store.place().open();
    grow(&old, 1, 1);
    let tensor = old.head().unwrap().tensor("x").unwrap();
    store.replace_by(&backup);
    let new = store.place().open();
    grow(&new, 100, 1);
    assert!(matches!(new.begin().unwrap().copy_from(&tensor, "copy"), Err(Error::NotALake { .. })));
}

#[test]
fn on_a_disk_too() {
    for new in [1, 3, 12] {
        let place = TestLake::disk();
        let old = place.open();
        grow(&old, 0, 3);
        let tx = writing_y(&old);
        std::fs::remove_dir_all(&place.location).unwrap();
        grow(&place.open(), 100, new);
        let files = place.files("");
        assert!(tx.commit("").is_err() && old.begin().is_err());
        assert_eq!(place.files(""), files);
    }
}

#[test]
fn a_receipt_of_the_lost_history_is_refused() {
    for (later, is_cleaned) in [(0, false), (1, false), (2, false), (29, false), (29, true)] {
        let store = lake_of(0, 2);
        let backup = store.fork();
        let old = store.place().open();
        grow(&old, 2, 1);
        let mut worker = old.begin().unwrap();
        worker.copy("x", "copy").unwrap();
        let receipt = worker.stage().unwrap();
        store.replace_by(&backup);
        let new = store.place().open();
        grow(&new, 100, later);
        if is_cleaned {
            vacuum(&new).unwrap();
        }
        let refusal = new.begin().unwrap().absorb(receipt).unwrap_err();
        assert!(refusal.to_string().contains("backup"), "{refusal}");
    }
}

#[test]
fn a_receipt_outlives_the_log_that_it_read() {
    let lake = lake_of(0, 2).place().open();
    let mut worker = lake.begin().unwrap();
    worker.copy("x", "copy").unwrap();
    let receipt = worker.stage().unwrap();
    grow(&lake, 2, 29);
    assert!(vacuum(&lake).unwrap().log_files_deleted > 5);
    commit(&lake, |tx| tx.absorb(receipt));
    assert_sound(&lake);
}
