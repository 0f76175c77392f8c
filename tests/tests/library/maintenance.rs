//! Compaction, expiry and vacuum, also beside readers and writers.

use ndlake_core::{CompactOptions, CompactReport, Error, RefKind, Selection};
use ndlake_tests::*;

use crate::history::evolving;

#[test]
fn a_thousand_small_writes_compact_to_few_files() {
    let place = TestLake::disk();
    let mut cells = noise(1, 8000);
    let lake = place.open();
    let mut random = fastrand::Rng::with_seed(2);
    let mut states = vec![cells.clone()];
    commit(&lake, |tx| tx.write("x", &floats(&[8000], cells.clone()), &chunked(&[2000])));
    for _ in 0..1000 {
        let at = random.usize(..8000);
        cells[at] = random.f32();
        commit(&lake, |tx| tx.write_at("x", &[at as u64], &floats(&[1], [cells[at]])));
        // Else the housekeeping that is done depends on how fast its thread is.
        lake.settle();
        states.push(cells.clone());
    }
    let mut dry = CompactOptions::default();
    let before = place.files("");
    dry.dry_run = true;
    assert!(lake.compact(&dry).unwrap().files_removed > 1000 && place.files("") == before);
    assert!(lake.usage().unwrap().metadata_files < 40 && lake.usage().unwrap().advice(&[]).is_some());
    compact(&lake).and_then(|_| vacuum(&lake)).unwrap();
    assert!(place.files("kind=ftsf").len() + place.files("kind=meta").len() <= 10);
    let lake = place.open();
    assert!(read_floats(&lake, "main", "x", "") == cells && lake.stats().max_chain == 0);
    assert!((1..).zip(&states).all(|(version, state)| read_floats(&lake, version, "x", "") == *state));
    assert!((2..=16).contains(&lake.stats().max_chain));
    // This one notes in its hint that the vacuum has committed.
    assert_eq!(compact(&lake).unwrap(), CompactReport::default());
    let lake = place.open();
    assert_eq!((compact(&lake).unwrap(), lake.stats().bytes_written), (CompactReport::default(), 0));
}

#[test]
fn expiring_a_base_keeps_the_others_and_erases_its_cells() {
    let place = TestLake::disk();
    // Noise in single bytes is stored as it is, so it can be searched for.
    let lake = place.open();
    let mut random = fastrand::Rng::with_seed(1);
    let mut cells: Vec<u8> = (0..4000).map(|_| random.u8(..)).collect();
    let secret = cells[100..132].to_vec();
    let write = |cells: &[u8]| {
        commit(&lake, |tx| {
            tx.write("x", &ndlake_core::Array::new(ndlake_core::DType::UInt8, &[4000], cells)?, &chunked(&[4000]))
        })
    };
    write(&cells);
    cells[100..132].fill(0);
    write(&cells);
    let holds_secret =
        || place.files("").iter().any(|file| std::fs::read(file).unwrap().windows(32).any(|window| window == secret));
    assert!(holds_secret() && lake.head().unwrap().tensor("x").unwrap().usage().unwrap().max_chain == 1);
    assert_eq!(expire(&lake, 1).unwrap(), [1]);
    assert_eq!(lake.vacuum(&Default::default()).unwrap().files_deleted, 0, "the grace period protects them");
    vacuum(&lake).unwrap();
    assert!(!holds_secret());
    assert_eq!(place.open().head().unwrap().tensor("x").unwrap().read(&Selection::all(&[4000])).unwrap(), cells);
}

#[test]
fn a_scan_survives_a_vacuum_or_says_that_its_version_expired() {
    for place in TestLake::all() {
        let lake = place.open();
        let states = evolving(&lake, 5000, 6);
        let readers = [2, 5].map(|version| place.open().at(version).unwrap().tensor("x").unwrap());
        let all = Selection::all(&[5000]);
        readers.iter().for_each(|tensor| drop(tensor.read(&all).unwrap()));
        expire(&lake, 2).and_then(|_| compact(&lake)).and_then(|_| vacuum(&lake)).unwrap();
        assert!(matches!(readers[0].read(&all), Err(Error::Expired(2))));
        assert!(
            readers[1].read(&all).unwrap() == states[4].iter().flat_map(|cell| cell.to_le_bytes()).collect::<Vec<_>>()
        );
    }
}

#[test]
fn a_writer_whose_base_was_recoded_or_expired_commits_whole() {
    for (place, keep) in [100, 1].into_iter().flat_map(|keep| TestLake::all().map(move |place| (place, keep))) {
        let mut cells = evolving(&place.open(), 5000, 8).pop().unwrap();
        // The eighth change of a chunk builds on its very first state.
        let mut tx = place.open().begin().unwrap();
        tx.write_at("x", &[0], &floats(&[1], [9.0])).unwrap();
        let lake = place.open();
        expire(&lake, keep).and_then(|_| compact(&lake)).unwrap();
        assert_eq!(tx.commit("").unwrap().number, 9);
        vacuum(&lake).unwrap();
        cells[0] = 9.0;
        assert!(read_floats(&place.open(), 9, "x", "") == cells);
        assert_sound(&lake);
    }
}

#[test]
fn what_clean_up_took_away_fails_a_commit_cleanly() {
    for place in TestLake::all() {
        let lake = place.open();
        evolving(&lake, 5000, 3);
        let mut restoring = place.open().begin().unwrap();
        let mut slow = place.open().begin().unwrap();
        restoring.copy_from(&lake.at(1).unwrap().tensor("x").unwrap(), "x").unwrap();
        slow.write("y", &floats(&[9], noise(1, 9)), &chunked(&[9])).unwrap();
        let receipt = slow.stage().unwrap();
        expire(&lake, 1).unwrap();
        assert!(matches!(restoring.commit(""), Err(Error::Stale(_))));
        assert!(
            matches!(lake.restore(1, "main", ""), Err(Error::Expired(1)))
                && matches!(lake.create_ref(RefKind::Tag, "t", 1), Err(Error::Expired(1)))
        );
        vacuum(&lake).unwrap();
        let mut tx = lake.begin().unwrap();
        assert!(matches!(tx.absorb(receipt).and_then(|()| tx.commit("")), Err(Error::Stale(_))));
        assert_eq!(place.open().versions().unwrap().len(), 3);
        assert_sound(&lake);
    }
}

#[test]
fn a_handle_from_before_a_log_clean_up_commits_for_real() {
    for place in TestLake::all() {
        let lake = place.open();
        evolving(&lake, 100, 2);
        let mut stale = place.open().begin().unwrap();
        for _ in 0..25 {
            commit(&lake, |_| Ok(()));
            lake.settle();
        }
        // S3 gives times in whole seconds, so the entries become old enough one second's worth at a time.
        let mut deleted = 0;
        for _ in 0..600 {
            deleted += vacuum(&lake).unwrap().log_files_deleted;
            if deleted > 5 {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        assert!(deleted > 5);
        stale.write("late", &floats(&[1], [1.0]), &chunked(&[1])).unwrap();
        assert_eq!(stale.commit("").unwrap().number, 28);
        assert_eq!(read_floats(&place.open(), "main", "late", ""), [1.0]);
        assert_sound(&lake);
    }
}

#[test]
fn two_compactions_and_a_writer_leave_a_sound_lake() {
    let place = TestLake::disk();
    evolving(&place.open(), 3000, 20);
    let states = std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..6).map(|_| compact(&place.open()).unwrap()).collect::<Vec<_>>());
        }
        evolving(&place.open(), 3000, 60)
    });
    let lake = place.open();
    assert!((21..).zip(states).all(|(version, state)| read_floats(&lake, version, "x", "") == state));
    assert_sound(&lake);
}

#[test]
fn maintenance_elsewhere_does_not_look_like_damage() {
    let place = TestLake::disk();
    let lake = place.open();
    commit(&lake, |tx| tx.write("x", &floats(&[400], noise(1, 400)), &chunked(&[1])));
    lake.create_ref(RefKind::Tag, "old", 1).unwrap();
    commit(&lake, |_| Ok(()));
    let reader = place.open();
    let mut writer = place.open().begin().unwrap();
    reader.head().unwrap();
    writer.clear("x", &ndlake_core::Selection::parse("0", &[400]).unwrap()).unwrap();
    let last = commit(&lake, |tx| tx.write_at("x", &[399], &floats(&[1], [2.0])));
    lake.move_tag("old", last).unwrap();
    expire(&lake, 1).and_then(|_| compact(&lake)).and_then(|_| vacuum(&lake)).unwrap();
    assert!(matches!(writer.commit(""), Err(Error::Stale(_))));
    assert_eq!(reader.at("old").unwrap().version().number, last);
}

#[test]
fn an_interrupted_compaction_keeps_its_progress() {
    let mut place = TestLake::disk();
    place.options.memory_budget = 1 << 20;
    let lake = place.open();
    let cells = noise(0, 6000);
    for tensor in 0..24 {
        commit(&lake, |tx| tx.write(&format!("t{tensor}"), &floats(&[6000], cells.clone()), &chunked(&[4])));
    }
    lake.settle();
    let files = lake.usage().unwrap().data_files;
    let watched = lake.clone();
    let commits = lake.stats().commits;
    let stopped = ndlake_core::with_interrupt(move || watched.stats().commits > commits, || compact(&lake));
    assert_eq!(stopped.unwrap_err().class(), ndlake_core::Class::Interrupted);
    let left = place.open().usage().unwrap().data_files;
    compact(&lake).unwrap();
    let finished = lake.usage().unwrap().data_files;
    assert!(files > left && left > finished, "{files} files, then {left}, then {finished}");
    assert!((0..24).all(|tensor| read_floats(&place.open(), "main", &format!("t{tensor}"), "") == cells));
    assert_sound(&lake);
}
