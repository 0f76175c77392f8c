//! Workers that stage writes for one coordinator.

use ndlake_core::{DType, Error, LayoutChoice, Receipt, Result, Transaction, Version};
use ndlake_tests::*;

fn staged(place: &TestLake, change: impl FnOnce(&mut Transaction) -> Result<()>) -> Receipt {
    let mut tx = place.open().begin().unwrap();
    change(&mut tx).and_then(|()| tx.stage()).unwrap()
}

fn absorbed(mut tx: Transaction, receipts: impl IntoIterator<Item = Receipt>) -> Result<Version> {
    receipts.into_iter().try_for_each(|receipt| tx.absorb(receipt)).and_then(|()| tx.commit(""))
}

#[test]
fn receipts_of_workers_become_one_version() {
    for place in TestLake::all() {
        let work = |row: u64| {
            let mut tx = place.open().begin().unwrap();
            tx.create("x", DType::Float32, &[4, 5000], &chunked(&[1, 5000])).unwrap();
            tx.write_at("x", &[row, 0], &floats(&[1, 5000], noise(row, 5000))).unwrap();
            tx.stage().unwrap().to_bytes()
        };
        let receipts = [0, 1, 2, 3].map(work);
        let repeated = work(3);
        let lake = place.open();
        assert!(receipts[0].len() < 2000 && !lake.exists());
        let absorb = |receipts: &[&Vec<u8>]| {
            let mut tx = lake.begin()?;
            receipts.iter().try_for_each(|bytes| tx.absorb(Receipt::from_bytes(bytes)?))?;
            tx.commit("")
        };
        assert!(matches!(absorb(&[&receipts[3], &repeated]), Err(Error::Conflict(_))));
        assert_eq!(absorb(&receipts.each_ref()).unwrap().number, 1);
        assert!(absorb(&[&receipts[0]]).is_err() && absorb(&[&b"{}".to_vec()]).is_err());
        assert_eq!(vacuum(&lake).unwrap().files_deleted, 1, "the repeated task's file");
        assert!(
            read_floats(&place.open(), "main", "x", "") == (0..4).flat_map(|row| noise(row, 5000)).collect::<Vec<_>>()
        );
    }
}

#[test]
fn a_receipt_from_another_new_lake_is_refused() {
    let there = TestLake::disk();
    let here = TestLake::disk();
    let receipt = staged(&there, |tx| tx.write("x", &floats(&[1], [1.0]), &chunked(&[1])));
    let error = absorbed(here.open().begin().unwrap(), [receipt]).unwrap_err();
    assert!(error.to_string().contains("another lake") && !here.open().exists(), "{error}");
}

#[test]
fn two_workers_sparse_appends_are_not_blended() {
    let place = TestLake::disk();
    let mut options = chunked(&[1, 1]);
    options.layout = LayoutChoice::Bsgs;
    commit(&place.open(), |tx| tx.create("x", DType::Float32, &[1, 2], &options));
    let receipts = [[1.0, 0.0], [0.0, 2.0]].map(|row| staged(&place, |tx| tx.append("x", 0, &floats(&[1, 2], row))));
    assert!(matches!(absorbed(place.open().begin().unwrap(), receipts), Err(Error::Conflict(_))));
}

#[test]
fn a_coordinator_may_begin_before_the_version_of_its_workers() {
    let place = TestLake::disk();
    commit(&place.open(), |tx| tx.write("x", &floats(&[1], [1.0]), &chunked(&[1])));
    let coordinator = place.open().begin().unwrap();
    commit(&place.open(), |tx| tx.append("x", 0, &floats(&[1], [2.0])));
    absorbed(coordinator, [staged(&place, |tx| tx.write_at("x", &[1], &floats(&[1], [3.0])))]).unwrap();
    assert_eq!(read_floats(&place.open(), "main", "x", ""), [1.0, 3.0]);
}
