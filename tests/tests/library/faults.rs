//! Every storage call fails in turn, before and after it takes effect.

use ndlake_core::{Error, Lake, Result};
use ndlake_tests::store::{Record, TestStore, Trouble};
use ndlake_tests::*;

use crate::history::evolving;

/// Runs `job` on a copy of the lake for each call that it makes, and gives `check` the outcome
/// with a new handle on what is left.
fn fail_each_call<T>(
    store: &TestStore,
    for_good: bool,
    job: impl Fn(&Lake) -> Result<T>,
    mut check: impl FnMut(Result<T>, Lake),
) {
    for after_effect in [false, true] {
        for call in 1.. {
            let copy = store.fork();
            let place = copy.place();
            let trouble = Trouble { call, after_effect, for_good };
            let (result, record) = copy.observe(Record { trouble, ..Record::default() }, || {
                job(&Lake::open_with("memory", place.options.clone())?)
            });
            if record.calls < call {
                assert!(result.is_ok() && call > 5);
                break;
            }
            check(result, copy.fork().place().open());
        }
    }
}

#[test]
fn a_commit_tells_the_truth_whatever_fails() {
    // With nine versions, the next commit also starts the housekeeping.
    for (versions, for_good) in [(0, false), (0, true), (9, false), (9, true)] {
        let store = TestStore::default();
        evolving(&store.place().open(), 2000, versions);
        let cells = noise(0, 2000);
        let mut outcomes = [0; 3];
        let job = |lake: &Lake| {
            let mut tx = lake.begin()?;
            tx.write("x", &floats(&[2000], cells.clone()), &Default::default())?;
            tx.write("y", &floats(&[1], [1.0]), &Default::default())?;
            tx.commit("")
        };
        fail_each_call(&store, for_good, job, |result, lake| {
            let found = if lake.exists() { lake.versions().unwrap().len() } else { 0 };
            match result {
                Ok(version) => {
                    (outcomes[0] += 1, assert_eq!((version.number as usize, found), (versions + 1, versions + 1)))
                }
                Err(Error::OutcomeUnknown(_)) => {
                    (outcomes[1] += 1, assert!(for_good && (versions..=versions + 1).contains(&found)))
                }
                Err(error) => (outcomes[2] += 1, assert_eq!(found, versions, "{error}")),
            };
            if found > versions {
                assert!(read_floats(&lake, "main", "x", "") == cells && read_floats(&lake, "main", "y", "") == [1.0]);
            }
            if found > 0 {
                assert_sound(&lake);
            }
        });
        // A lost reply alone is no reason to fail, and a dead store leaves the outcome open.
        assert!(outcomes[usize::from(for_good)] >= 2 && outcomes[2] > 0, "{outcomes:?}");
    }
}

#[test]
fn killed_maintenance_leaves_a_lake_that_verifies() {
    let store = TestStore::default();
    let states = evolving(&store.place().open(), 2000, 6);
    let finish = |lake: &Lake| expire(lake, 3).and_then(|_| compact(lake)).and_then(|_| vacuum(lake)).map(drop);
    let check = |_, lake: Lake| {
        assert_sound(&lake);
        finish(&lake).unwrap();
        assert!((4..=6).all(|version| read_floats(&lake, version, "x", "") == states[version as usize - 1]));
        assert_eq!(lake.usage().unwrap().data_files, 1);
    };
    fail_each_call(&store, true, |lake| compact(lake).map(drop), check);
    fail_each_call(&store, true, |lake| expire(lake, 3).map(drop), check);
    compact(&store.place().open()).unwrap();
    fail_each_call(&store, true, |lake| vacuum(lake).map(drop), check);
}
